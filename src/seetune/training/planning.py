"""What is decided before the weights are loaded: the steps, the rows that fit the memory, and where to begin."""

import uuid
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from seetune.config.schema import OutputSettings, RunConfig
from seetune.config.stages.base import StageSettings
from seetune.core.device import spec_of
from seetune.core.errors import ConfigError, did_you_mean, model_named_by
from seetune.core.events import Reporter, Working, ignore
from seetune.core.output import OutputFolder
from seetune.data.augmenter import Augmenter
from seetune.data.batching.load_balancing import Sizes
from seetune.data.batching.plan import Plan
from seetune.data.corpus import Corpus
from seetune.distributed.ranks import Ranks
from seetune.families import load_family
from seetune.families.base import Family
from seetune.inference.evaluation import TEACHER_FORCED, metric_name
from seetune.inference.scoring import Scoring
from seetune.inference.self_check import checked_family
from seetune.inference.tasks import label_of, true_boxes
from seetune.metrics.fields import fields_of
from seetune.metrics.functions import is_own, own_names
from seetune.metrics.table import BOX_IOU, BY_NAME, OF_BOXES, OF_JSON, REWARD, STOPS
from seetune.model.head import CHUNK_LOGITS
from seetune.model.loading import ModelSpec, inference_spec
from seetune.model.precision import Precision
from seetune.training.checkpoints.resume import Resume, differences, evaluation_digest, identity
from seetune.training.engines.sharding import Sharding
from seetune.training.memory.disk import check_disk, disk_need
from seetune.training.memory.fitter import MemoryFitter, RowLimits, budget_of, lowest, single_rows, workload_of
from seetune.training.memory.planner import OtherModel, Planner, Workload
from seetune.training.progress import Progress
from seetune.training.schedule import rate_schedule
from seetune.training.stages import REGISTRY
from seetune.training.stages.base import Stage
from seetune.training.start import Start

PER_NODE = {
    *("dataset", "eval_dataset", "dataset_dir", "media_dir", "cache_dir", "output_dir"),
    *("dataloader_num_workers", "preprocessing_num_workers"),
}
"""Nodes may keep their files in different places. The data itself is compared by its digest."""


@dataclass(frozen=True)
class Run:
    """All that one rank has read and chosen from the settings, the model's config and the data. It has no weights."""

    start: Start
    output: OutputFolder
    ranks: Ranks
    report: Reporter
    family: Family
    model_spec: ModelSpec
    corpus: Corpus
    augmenter: Augmenter
    sizes: Sizes
    stage: Stage
    scoring: Scoring
    best_metric: str
    precision: Precision
    sharding: Sharding

    @property
    def config(self) -> RunConfig:
        return self.start.config

    @property
    def keeps_features(self) -> bool:
        """Whether a picture's features stay the same while the model trains, and a batch can bring them."""
        making_parts = {"vision"} if self.family.vision.encodes_apart else {"vision", "projector"}
        return self.family.decoder.packs and not making_parts & self.model_spec.selection.parts

    def planner(self, workload: Workload) -> Planner:
        config, ranks, device = self.config, self.ranks.count, spec_of(self.ranks.device)
        model = self.family, self.model_spec, self.precision
        return Planner(config, *model, self.sharding, ranks, device, workload, self._others)

    @cached_property
    def _others(self) -> tuple[OtherModel, ...]:
        if not self.config.output.do_train:
            return ()
        return other_models(self.stage, self.start.asked, self.family, self.model_spec, self.ranks)

    def resume(self, plan: Plan) -> Resume | None:
        """Returns the checkpoint to go on from, beside this run's settings and plan, or None for a new run."""
        start = self.start
        if start.checkpoint is None:
            return None
        was_ungrouped = self.family.spec.generic and bool(self.sizes.first_media.any())
        return Resume(
            start.checkpoint, start.record, self.config, self.corpus, plan, self.ranks, self.report, was_ungrouped
        )


def other_models(
    stage: Stage, config: RunConfig, family: Family, trained: ModelSpec, ranks: Ranks
) -> tuple[OtherModel, ...]:
    """Reads the configs of the models that the stage holds beside the one that trains."""
    others = []
    for key, settings in stage.other_models(config, trained).items():
        with model_named_by(key):
            own = family
            if settings.model_name_or_path != config.model.model_name_or_path:
                own = load_family(config.with_model(settings), ignore, geometry_only=family.tokenizer is None)
                own = checked_family(own, ranks, ignore, quietly=True)
            others.append(OtherModel(own, inference_spec(settings, config.prompt, own)))
    return tuple(others)


def plan_training(run: Run) -> tuple[Plan, MemoryFitter, Progress]:
    """Returns the steps, the first choice of a memory plan, and the progress to begin with.

    Rows that are beyond the memory are taken out of `run.corpus`.
    """
    config, corpus, ranks, report = run.config, run.corpus, run.ranks, run.report
    plan = make_plan(config, run.model_spec, corpus, run.sizes, ranks.count)
    _require_agreement(run, identity(config, plan, corpus) | {"the steps": plan.total_steps})

    report(Working("planning the memory", slow=True))
    limits = RowLimits(corpus, config, budget_of(config.hardware, ranks), report)
    planner = run.planner(workload_of(plan, corpus, run.family))
    training_limit = _limit_training_rows(run, limits, planner)
    if training_limit:
        plan = make_plan(config, run.model_spec, corpus, run.sizes, ranks.count)
        planner = run.planner(workload_of(plan, corpus, run.family))
    resume = run.resume(plan)
    need = disk_need(config, run.model_spec, plan, resume.checkpoint.progress.step if resume else 0)
    ranks.leader_only(lambda: check_disk(need, run.output.path, report))
    fitter = MemoryFitter(planner, limits.budget, ranks, report)

    held_out = corpus.held_out()
    limit = limits.for_evaluation(planner, held_out, fitter.choice.chunk_logits, known_to_fit=planner.workload.longest)
    if resume:
        limit = lowest(limit, resume.checkpoint.progress.evaluation_limit)
    evaluation_limit = limits.apply(limit, held_out, ranks)

    start_id = ranks.leader_only(lambda: uuid.uuid4().hex)
    best_by = f"the {'largest' if config.output.seeks_largest else 'smallest'} {run.best_metric}"
    progress = Progress(start_id, [(start_id, 0)], measured_with=evaluation_digest(config, corpus), best_by=best_by)
    if resume:
        progress = resume.continued(progress)
    return plan, fitter, replace(progress, training_limit=training_limit, evaluation_limit=evaluation_limit)


def plan_evaluation(run: Run) -> None:
    """Takes the rows that are beyond the memory out of `run.corpus`, for a run that does not train."""
    _require_agreement(run, {})
    held_out = run.corpus.held_out()
    limits = RowLimits(run.corpus, run.config, budget_of(run.config.hardware, run.ranks), run.report)
    planner = run.planner(single_rows(run.corpus, held_out))
    limits.apply(limits.for_evaluation(planner, held_out, CHUNK_LOGITS), held_out, run.ranks)


def make_plan(config: RunConfig, model_spec: ModelSpec, corpus: Corpus, sizes: Sizes, ranks: int) -> Plan:
    """Returns the steps of a run. It refuses settings that do not fit the data."""
    media_parts = sorted(model_spec.selection.parts - {"language"})
    if media_parts and not corpus.patches[corpus.train].any():
        raise ConfigError(
            f"The {media_parts[0]} part is to train, but no training row has media, so it would learn nothing. "
            f"Add such rows, or set train_{media_parts[0]}: frozen."
        )
    plan = Plan(corpus.train, sizes, config, ranks)
    rate_schedule(config.schedule, config.optimizer.learning_rate, plan.total_steps)  # for its refusals
    return plan


def sizes_of(corpus: Corpus, family: Family, trained: ModelSpec | None) -> Sizes:
    """Returns the sizes by which rows are balanced. If no model is `trained`, a row costs as much as it is long."""
    costs = trained.row_costs(corpus.lengths, corpus.patches, family) if trained else corpus.lengths
    first_media = corpus.column("first_media")
    if not family.decoder.packs:  # only the rows of one pack can share an image
        first_media = np.zeros_like(first_media)
    prefix_tokens = corpus.column("prefix_tokens")
    if corpus.config.data.augment:  # each row changes its picture in its own way, so a pack cannot count on sharing
        prefix_tokens[corpus.train] = 0
    return Sizes(corpus.lengths, costs, first_media, corpus.column("prefix"), prefix_tokens)


def find_best_metric(output: OutputSettings, stage: StageSettings, corpus: Corpus, family: Family) -> tuple[str, str]:
    """Returns the logged name of `metric_for_best_model`, and that name without its data set.

    It refuses one that is needed and that the run lacks.
    """
    own = own_names(output.custom_metric)
    of_stage = *REGISTRY[stage.name].measure_names, *REGISTRY[stage.name].derived_names
    of_loss = ("loss", TEACHER_FORCED, *of_stage) if stage.main_measure == "loss" else ()
    of_answers = [name for name in BY_NAME if stage.has_answers and (name != REWARD.name or not of_loss)]
    metrics = (*of_loss, *of_answers, *own)
    names = {metric_name(group, metric): (group, metric) for group in corpus.evaluation for metric in metrics}
    written = output.metric_for_best_model.removeprefix("eval_")
    wanted = f"eval_{written}"
    # LLaMA-Factory's name, unless it is the user's metric.
    if written == "accuracy" and of_loss and "accuracy" not in metrics:
        wanted = f"eval_{TEACHER_FORCED}"
    for group in corpus.evaluation:  # the keys of a function's mapping are known only once it has run
        metric = wanted.removeprefix(metric_name(group, "") + "_")
        if is_own(metric, own) or (not of_loss and metric.startswith("rewards/")):  # so are the names of rewards
            names.setdefault(wanted, (group, metric))
    if wanted in names:
        group, metric = names[wanted]
        if metric not in own:
            _require_labels_for(metric, corpus, corpus.evaluation[group], family)
        return wanted, metric
    if (
        output.load_best_model_at_end
        or output.early_stopping_steps
        or output.metric_for_best_model != stage.main_measure
    ):
        raise ConfigError(
            f"metric_for_best_model: this run has no '{wanted}'.{did_you_mean(wanted, names)} "
            f"It can report: {', '.join(names) or 'nothing, without rows to evaluate on'}."
        )
    return next(iter(names), wanted), stage.main_measure


def _require_labels_for(metric: str, corpus: Corpus, ids: np.ndarray, family: Family) -> None:
    needs_labels = metric == TEACHER_FORCED or BY_NAME.get(metric) not in (None, REWARD, STOPS)
    if needs_labels and corpus.config.stage.row_kind == "prompt" and not corpus.column("label_tokens")[ids].any():
        instead = corpus.config.stage.main_measure
        raise ConfigError(f"metric_for_best_model: {metric} needs evaluation rows with a solution. Use {instead}.")
    labelled = ((example, label_of(example, family)) for example in map(corpus.example, ids.tolist()))
    if BY_NAME.get(metric) in (*OF_BOXES, BOX_IOU) and not any(true_boxes(*row, family) for row in labelled):
        raise ConfigError(f"metric_for_best_model: {metric} needs evaluation rows with a box in their answer.")
    if BY_NAME.get(metric) in OF_JSON and not any(fields_of(family.renderer.without_thought(x)) for _, x in labelled):
        raise ConfigError(f"metric_for_best_model: {metric} needs evaluation rows whose answer is JSON.")


def _require_agreement(run: Run, planned: dict[str, Any]) -> None:
    """Refuses ranks that differ. They would run different collectives, or silently train on different things."""
    own = {key: value for key, value in run.config.flat().items() if key not in PER_NODE} | planned
    own["the tokenizer and processor"] = run.family.fingerprint[:16]
    own["the precision"] = str(run.precision)
    own["the evaluation rows"] = [run.corpus.digest(ids) for ids in run.corpus.evaluation.values()]
    run.report(Working("waiting for the other ranks to read the data"))
    by_rank = run.ranks.gather(own)
    for rank, theirs in enumerate(by_rank):
        if found := "\n".join(differences(by_rank[0], theirs, "on rank 0", f"on rank {rank}")):
            raise ConfigError(f"rank {rank} differs from rank 0:\n{found}\nUse the same files on every node.")


def _limit_training_rows(run: Run, limits: RowLimits, planner: Planner) -> int | None:
    """Leaves out the rows that are too long, and returns the limit. A resume leaves out the same ones."""
    checkpoint = run.start.checkpoint
    limit = None
    if checkpoint and not run.config.rows.cutoff_len:
        limit = checkpoint.progress.training_limit
    if checkpoint is None or run.config.output.force_resume:
        limit = lowest(limit, limits.for_training(planner, run.sizes))
    return limits.apply(limit, run.corpus.train, run.ranks)
