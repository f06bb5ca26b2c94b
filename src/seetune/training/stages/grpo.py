"""Learning from rewards: GRPO and its relatives, with the losses as TRL defines them."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from seetune.config.schema import ModelSettings, RunConfig
from seetune.config.stages.base import StageSettings
from seetune.config.stages.grpo import GrpoSettings
from seetune.core.batch import Batch, Prediction
from seetune.core.errors import ConfigError
from seetune.core.events import Reporter, Working
from seetune.core.example import Example
from seetune.core.findings import counted
from seetune.core.results import TriedReward
from seetune.data.batching.step_loader import StepBatches
from seetune.data.corpus import Corpus
from seetune.families.base import Family
from seetune.inference.generation import Completion
from seetune.model.loading import ModelSpec
from seetune.training.rewards.advantages import advantages, has_signal, leave_one_out
from seetune.training.rewards.evaluation import AnswerRewards
from seetune.training.rewards.scoring import Rewards
from seetune.training.rewards.step import RewardedStep, reward_step
from seetune.training.rewards.trial import try_rewards
from seetune.training.rollouts import GAP_MEASURES, Group, completion_measures, drawing_of, sample
from seetune.training.stages.base import Setup, Stage, Trial, held_reference
from seetune.training.stages.sft import Supervised
from seetune.training.step_rows import Scorer, StepRows
from seetune.training.step_source import StepSource, StepWork

BY_COMPLETION = ("grpo", "gspo", "rloo")
"""With these losses each completion weighs the same, and with the others each token."""


class Grpo(Stage):
    """The stage that samples a group of completions for each prompt, and makes the better ones likelier.

    Each completion is an example of its own. Its `extras` are its `advantage`, and its tokens' log-probabilities: as
    they were `sampled`, under the `reference` model and, from the second update on, the `old` ones of the first.
    """

    settings: GrpoSettings
    row_name = "prompt"
    _rewards: Rewards
    _reference: Scorer | None = None

    def __init__(self, settings: GrpoSettings, loss_average: Literal["token", "sample"]) -> None:
        super().__init__(settings, loss_average)
        self.patience = settings.max_steps_without_signal
        self.measure_names = ("clip_ratio/region_mean", *GAP_MEASURES, *["kl"] * bool(settings.beta))

    def try_out(self, trial: Trial) -> list[TriedReward]:
        trial.report(Working("trying the rewards", slow=True))
        rewards = Rewards(self.settings, trial.corpus, trial.family, trial.report, trial.plan)
        self._rewards = trial.until_the_end.enter_context(closing(rewards))
        group = self.settings.num_generations
        return try_rewards(rewards, trial.corpus, trial.plan, group, trial.thorough, trial.report)

    def setup(self, run: Setup) -> None:
        if self.settings.needs_reference and run.run_id:
            self._reference = run.reference()

    def other_models(self, config: RunConfig, trained: ModelSpec) -> dict[str, ModelSettings]:
        return held_reference(config, trained) if self.settings.needs_reference else {}

    def weight(self, batch: Batch) -> float:
        return self._divisor(len(batch.rows), len(batch.targets))

    def _divisor(self, completions: int, tokens: int) -> int:
        if self.settings.loss_type == "dr_grpo":
            return completions * self.settings.max_completion_length
        return completions if self.settings.loss_type in BY_COMPLETION else tokens

    def loss(self, prediction: Prediction, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        settings, log_probs, extras = self.settings, prediction.log_probs, batch.extras

        def over_completion(values: Tensor) -> Tensor:
            return batch.per_sequence(values)[batch.target_sequences]

        advantage, lengths = extras["advantage"][batch.target_sequences], over_completion(torch.ones_like(log_probs))
        old = extras.get("old", log_probs.detach())
        drift, gap = log_probs - old, old - extras["sampled"]
        if settings.loss_type == "rloo":
            ratio = over_completion(drift).exp()
        elif settings.loss_type == "gspo" or settings.importance_sampling_level == "sequence":
            ratio = (over_completion(drift) / lengths).exp()
        else:
            ratio = drift.exp()

        lowest, highest = settings.clip_range
        if settings.loss_type == "cispo":
            terms = -advantage * ratio.detach().clamp(max=highest) * log_probs
        else:
            raised = ratio.clamp(max=min(highest, settings.delta or highest))
            terms = -advantage * torch.where(advantage > 0, raised, ratio.clamp(lowest, settings.delta))
        clipped = ((advantage > 0) & (ratio > highest)) | ((advantage < 0) & (ratio < lowest))
        measures = {"clip_ratio/region_mean": clipped.float()} | dict.fromkeys(GAP_MEASURES, gap.abs())

        if settings.sampler_correction != "none":
            level, way = settings.sampler_correction.split("_")
            factor, cap = (gap if level == "token" else over_completion(gap)).exp(), settings.sampler_correction_cap
            terms = terms * (factor.clamp(max=cap) if way == "truncate" else factor.masked_fill(factor > cap, 0))
        if settings.beta:
            lead = log_probs - extras["reference"]
            measures["kl"] = (-lead).expm1() + lead
            if settings.loss_type == "rloo":  # its rewards have the divergence, but take NaN for "does not apply"
                terms = terms + 0 * extras["reference"]
            else:
                terms = terms + settings.beta * measures["kl"] * (drift.exp() if settings.use_bias_correction_kl else 1)
        return (terms / lengths if settings.loss_type in BY_COMPLETION else terms).sum(), measures

    def steps(self, source: StepSource, steps: range) -> Iterator[StepWork]:
        for rows in source.rows(steps):
            started = time.monotonic()
            groups = sample(rows, self.settings, self.settings.num_generations)
            sampled = time.monotonic()
            step = reward_step(rows, groups, self._rewards)
            if step is None:
                yield StepWork([], 0, 0)
                continue
            rewarded = time.monotonic()
            for note in step.warnings(source.remembered, is_last=rows.step == source.plan.total_steps):
                rows.feed.report(note)
            measures = step.measures(source.remembered) | completion_measures(step.completions)
            updates, without_signal = self._updates(rows, groups, step)
            measures |= {"seconds/sampling": sampled - started, "seconds/rewards": rewarded - sampled}
            measures["seconds/training"] = time.monotonic() - rewarded  # so far, the passes that only score
            yield StepWork(updates, len(step.groups), step.tokens, measures, without_signal, "seconds/training")

    def _learns(self, completion: Completion) -> bool:
        return not (self.settings.mask_truncated_completions and completion.finish_reason == "length")

    def _updates(self, rows: StepRows, groups: list[Group], step: RewardedStep) -> tuple[list[StepBatches], str]:
        """Returns the step's updates, and the reason if no completion that is learned has an advantage."""
        settings, drawing = self.settings, drawing_of(rows.policy.family, self.settings.rollout_temperature)
        learned = torch.tensor([[self._learns(one) for one in group.completions] for group in step.groups])
        advantage = advantages(step.rewards, step.weights, settings)
        advantage *= has_signal(step.rewards, step.weights, settings)[:, None]
        with_signal = learned & (advantage != 0)
        # Without a KL term, the others have no gradient. They stay in the divisor, so the update is the same.
        trained = learned if settings.beta else with_signal
        own = [(groups[group], number) for group, number in trained[step.own].nonzero().tolist()]
        drawn = [(group, group.completions[number]) for group, number in own]
        examples = [group.example(one, {"sampled": np.float32(one.log_probs)}) for group, one in drawn]

        if self._reference and trained.any():
            scores = rows.log_probs(examples, drawing, "running the reference model", self._reference)
            examples = _with(examples, "reference", scores)
            if settings.loss_type == "rloo":
                advantage += self._rloo_penalty(rows, examples, trained, step)
        rows.feed.report(step.event(advantage))
        without_signal = "" if with_signal.any() else self._why_without_signal(step, learned)
        if not trained.any():
            return [], without_signal

        examples = _with(examples, "advantage", list(advantage[step.own][trained[step.own]].float().numpy()))
        tokens = sum(len(one.token_ids) for one in step.completions if self._learns(one))
        divisor = self._divisor(len(step.completions), tokens)
        updates = [rows.update(examples, drawing, divisor)]
        if settings.num_iterations > 1:
            # The sampler's own would differ by rounding, which in half precision is far more than GSPO's clip range.
            examples = _with(examples, "old", rows.log_probs(examples, drawing, "scoring the completions"))
            updates += [rows.update(examples, drawing, divisor)] * (settings.num_iterations - 1)
        return updates, without_signal

    def _rloo_penalty(self, rows: StepRows, examples: list[Example], trained: Tensor, step: RewardedStep) -> Tensor:
        """Returns what the advantages change by when each completion's divergence is taken off its reward."""
        extras = (example.sequences[0].extras for example in examples)
        own = [float((one["sampled"] - one["reference"]).sum()) for one in extras]
        divergence = torch.zeros_like(step.total)
        divergence[trained] = divergence.new_tensor([one for theirs in rows.feed.ranks.gather(own) for one in theirs])
        return leave_one_out(-self.settings.beta * divergence.masked_fill(step.total.isnan(), torch.nan))

    def _why_without_signal(self, step: RewardedStep, learned: Tensor) -> str:
        if not learned.any() or has_signal(step.rewards, step.weights, self.settings).any():
            why = "mask_truncated_completions leaves no completion with an advantage. Raise max_completion_length"
        else:
            why = (
                f"All completions of a prompt get the same reward from {', '.join(step.names)}. If they are all right, "
                "use harder rows. If they are all wrong, check the reward with `seetune check`, ask for its format in "
                "the prompt, or start from a model that was tuned on some answers"
            )
        return f"{why}. Some answers of step {step.step}:\n{step.samples(list(range(len(step.names))))}"

    def facts(self, step_size: int) -> dict[str, str]:
        settings = self.settings
        each = f"{settings.num_generations} for each prompt, so {step_size * settings.num_generations:,} in a step"
        length = (
            f"up to {counted(settings.max_completion_length, 'token')} at temperature {settings.rollout_temperature:g}"
        )
        weighted = zip(self._rewards.names, self._rewards.weights, strict=True)
        divergence = f", KL weight {settings.beta:g}" if settings.beta else ""
        return {
            "Completions": f"{each}, of {length}",
            "Rewards": " + ".join(name if weight == 1 else f"{weight:g} x {name}" for name, weight in weighted),
            "Loss": f"{settings.loss_type}{divergence}, {counted(settings.num_iterations, 'update')} in a step",
        }

    def rewarder(self, corpus: Corpus, family: Family, report: Reporter, held: ExitStack) -> AnswerRewards | None:
        if not self.settings.reward_funcs:  # `eval` then has only the task's metrics
            return None
        if not hasattr(self, "_rewards"):  # nothing trains
            if faults := "\n".join(self.settings.faults_in_training()):
                raise ConfigError(faults)
            self._rewards = held.enter_context(closing(Rewards(self.settings, corpus, family, report)))
        in_a_step = corpus.config.schedule.per_device_train_batch_size * self.settings.num_generations
        return AnswerRewards(self._rewards, corpus, family, in_a_step)

    def in_evaluation(self) -> Stage:
        return Supervised(StageSettings(), "token")

    def without_setup(self) -> Stage:
        return self.in_evaluation()


def _with(examples: list[Example], name: str, values: list[np.ndarray]) -> list[Example]:
    """Adds one of the `extras` to each example."""
    sequences = (example.sequences[0] for example in examples)
    pairs = zip(sequences, values, strict=True)
    return [Example.of(replace(one, extras={**one.extras, name: value})) for one, value in pairs]
