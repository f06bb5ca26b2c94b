"""Distillation: the divergence from a teacher's probabilities, on the model's own samples or on the rows' answers."""

import copy
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np
from torch import Tensor

from seetune.config.schema import ModelSettings, RunConfig, TuningSettings
from seetune.config.stages.base import StageSettings
from seetune.config.stages.distill import DistillSettings
from seetune.core.batch import Batch, Drawing, Prediction
from seetune.core.events import Note, Reporter, Working
from seetune.core.example import Example
from seetune.core.findings import counted
from seetune.data.batching.feature_cache import CachePolicy
from seetune.data.batching.loader import LoadedPack
from seetune.data.corpus import Corpus
from seetune.distributed.ranks import Ranks
from seetune.families.base import Family
from seetune.inference.evaluation import Evaluator
from seetune.model.loading import ModelSpec, inference_spec
from seetune.model.source import check_adapters
from seetune.training.rollouts import GAP_MEASURES, completion_measures, sample
from seetune.training.sampled_evaluation import sampled_loss
from seetune.training.stages.base import Setup, Stage, held_reference, read_other_family
from seetune.training.stages.sft import Supervised
from seetune.training.step_rows import StepRows
from seetune.training.step_source import StepSource, StepWork
from seetune.training.teacher import KEY, Teacher, about_the_teacher, require_same_rows


class Distill(Supervised):
    """The stage whose loss for each target is the divergence between the teacher's next token and the model's.

    A sampled example has its tokens' log-probabilities, as they were `sampled`, in its `extras`.
    """

    settings: DistillSettings
    _teacher: Teacher

    def __init__(self, settings: DistillSettings, loss_average: Literal["token", "sample"]) -> None:
        super().__init__(settings, loss_average)
        self.measure_names = GAP_MEASURES if settings.distill_on_policy else ()

    def check_reference(
        self, model: ModelSettings, family: Family, corpus: Corpus, ranks: Ranks, report: Reporter
    ) -> None:
        with about_the_teacher():
            teacher = read_other_family(model, KEY, family, corpus.config, ranks, report)
            inference_spec(model, corpus.config.prompt, teacher)  # it refuses adapters that do not fit
        require_same_rows(model, teacher, family, corpus, report)
        names = {"model_name_or_path", "adapter_name_or_path", "quantization_bit"}
        if model.model_dump(include=names) == corpus.config.model.model_dump(include=names):
            text = "teacher_model is the model that trains, so it has nothing to teach. Name a larger or a tuned model."
            report(Note(text, warning=True))

    def other_models(self, config: RunConfig, trained: ModelSpec) -> dict[str, ModelSettings]:
        return held_reference(config, trained)

    def setup(self, run: Setup) -> None:
        model, source, forced = run.start.reference, run.sources.reference, run.start.config.output.force_resume
        assert model
        assert source
        fix, report = "To use it as it is, set force_resume: true.", run.feed.report
        with about_the_teacher():
            run.feed.ranks.leader_only(lambda: check_adapters(model, source, lambda _: forced, fix, report))
        rows = run.model_spec.skeleton.get_output_embeddings().out_features
        beta, temperature = self.settings.distill_beta, self.settings.rollout_temperature
        self._teacher = Teacher(run.reference(), run.family, rows, beta, temperature)

    def completed(self, batch: Batch, loaded: LoadedPack) -> Batch:
        return self._teacher.taught(batch, loaded)

    def target_losses(self, prediction: Prediction, batch: Batch) -> Tensor:
        assert prediction.divergences is not None
        if batch.drawing or self.settings.row_kind == "prompt" or not self.settings.sft_alpha:
            return prediction.divergences
        return prediction.divergences - self.settings.sft_alpha * prediction.log_probs

    def loss(self, prediction: Prediction, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        log_probs = prediction.log_probs.detach()
        gap = (log_probs - batch.extras["sampled"]).abs() if "sampled" in batch.extras else log_probs[:0]
        return super().loss(prediction, batch)[0], dict.fromkeys(self.measure_names, gap)

    def steps(self, source: StepSource, steps: range) -> Iterator[StepWork]:
        share = self.settings.distill_on_policy
        if not share:
            yield from super().steps(source, steps)
            return
        for rows in source.rows(steps):
            # The steps that sample are spread evenly, and are the same on a resume.
            if math.ceil(round(rows.step * share, 6)) > math.ceil(round((rows.step - 1) * share, 6)):
                yield self._on_samples(rows)
            else:
                yield self._work(rows, [row.example for row in rows.rows], None)

    def _on_samples(self, rows: StepRows) -> StepWork:
        started = time.monotonic()
        drawing = self._teacher.drawing
        drawn = [(group, group.completions[0]) for group in sample(rows, self.settings, 1, drawing)]
        seconds = {"seconds/sampling": time.monotonic() - started}
        examples = [group.example(one, {"sampled": np.array(one.log_probs, np.float32)}) for group, one in drawn]
        work = self._work(rows, examples, drawing)
        completions = [one for theirs in rows.feed.ranks.gather([one for _, one in drawn]) for one in theirs]
        measures = completion_measures(completions) | seconds if completions else {}
        return replace(work, measures=measures, timed_as="seconds/training")

    def _work(self, rows: StepRows, examples: list[Example], drawing: Drawing | None) -> StepWork:
        targets = sum(int(example.sequences[0].learned.sum()) for example in examples)
        rows.feed.report(Working("waiting for the other ranks' rows", rows.step))
        divisor = sum(rows.feed.ranks.gather(targets if self.loss_average == "token" else len(examples)))
        return StepWork.of(rows.update(examples, drawing, divisor))

    def facts(self, step_size: int) -> dict[str, str]:
        settings, share = self.settings, self.settings.distill_on_policy
        named: dict[float, str] = {0: "forward KL", 1: "reverse KL"}
        loss = named.get(settings.distill_beta, f"Jensen-Shannon divergence with beta {settings.distill_beta:g}")
        sampled = f"sampled, of up to {counted(settings.max_completion_length, 'token')}"
        if share < 1:
            sampled += f", in {share:.0%} of the steps"
        return {
            "Teacher": " + ".join(map(str, (settings.teacher_model, *settings.teacher_adapters))),
            "Answers": sampled if share else "the rows' own",
            "Loss": f"{loss} at temperature {settings.rollout_temperature:g}",
        }

    def in_evaluation(self) -> Stage:
        stage = copy.copy(self)
        stage.measure_names = ()
        return stage

    def set_loss(self, evaluator: Evaluator, ids: np.ndarray, policy: CachePolicy) -> dict[str, float]:
        if self.settings.row_kind != "prompt":
            return {}
        return {"loss": sampled_loss(evaluator, ids, policy, self._teacher.drawing)}

    def without_setup(self) -> Stage:
        return Supervised(StageSettings(), self.loss_average)

    def alarming_loss(self, vocabulary: int) -> float:
        return math.inf  # a sure teacher can put a sound student at any distance

    def differences(self, tuning: TuningSettings) -> list[str]:
        return []
