"""The interface of a training method."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Literal

import numpy as np
from torch import Tensor

from seetune.config.schema import ModelSettings, RunConfig, TuningSettings
from seetune.config.stages.base import StageSettings
from seetune.core.batch import Batch, Prediction
from seetune.core.errors import ConfigError, model_named_by
from seetune.core.events import Reporter
from seetune.core.example import Example
from seetune.core.output import OutputFolder
from seetune.core.results import TriedReward
from seetune.core.source import ModelSource
from seetune.data.batching.feature_cache import CachePolicy, FeatureCache
from seetune.data.batching.load_balancing import Sizes
from seetune.data.batching.loader import LoadedPack, Loader
from seetune.data.batching.plan import Plan
from seetune.data.batching.step_loader import StepLoader
from seetune.data.corpus import Corpus
from seetune.distributed.ranks import Ranks
from seetune.families.base import Family
from seetune.inference.evaluation import Evaluator
from seetune.inference.loading import load_runner, read_family
from seetune.inference.runner import Runner
from seetune.inference.scoring import Rewarder
from seetune.inference.self_check import checked_family
from seetune.model.adapter_use import adapter_off, is_start_without_adapter
from seetune.model.loading import ModelSpec
from seetune.model.pinning import TrainingSources
from seetune.model.precision import Precision
from seetune.model.source import settings_for
from seetune.training.start import Start, reference_model
from seetune.training.step_rows import Scorer
from seetune.training.step_source import StepSource, StepWork


def read_other_family(
    model: ModelSettings, key: str, trained: Family, config: RunConfig, ranks: Ranks, report: Reporter
) -> Family:
    """Returns the family of a model that is to score the trained one's examples. It reads no weights."""
    with model_named_by(key):
        family = read_family(model, config, report)
        fewer, more = sorted((one.tokenizer.get_vocab() for one in (family, trained)), key=len)
        if config.stage.reference_role.stands_alone:  # its stage compares the rows, and leaves further tokens out
            if not fewer.items() <= more.items():
                raise ConfigError(f"{family.source} has another vocabulary than the model. Both need the same.", key)
        elif family.name != trained.name or fewer != more:
            raise ConfigError(f"{family.source} must be a {trained.name} with the model's own vocabulary.", key)
        if trained.decoder.packs:  # both get the same packs
            if "video" in trained.vision.kinds_in_run:
                family = family.replaced(vision=family.vision.with_video())
            family = checked_family(family, ranks, report, quietly=True)
            if not family.decoder.packs:
                raise ConfigError(f"{family.source} must take packed rows, as the model does.", key)
    return family


@dataclass(frozen=True)
class Setup:
    """What a run offers its stage before step 1."""

    start: Start
    sources: TrainingSources
    family: Family
    model_spec: ModelSpec
    precision: Precision
    feed: StepLoader
    sizes: Sizes
    ids: np.ndarray
    """The examples that the run will train on or evaluate."""
    output: OutputFolder
    run_id: str | None
    """None if the run only evaluates. It then keeps nothing for a resume."""
    load_policy: Callable[[], tuple[Runner, int]]
    """Loads the model that will train, with its starting weights, and returns it with the tokens that a pack may hold.

    The model then stays in memory. So load, use and free any other model before this is called.
    """
    until_the_end: ExitStack
    """Closes what is put on it when the run ends."""

    def load(self, source: ModelSource, key: str) -> Runner:
        """Loads another model with the same vocabulary. Refusals name `key`, the setting that chose it."""
        config, ranks, report = self.start.config, self.feed.ranks, self.feed.report
        model = settings_for(source, config.model)
        family = read_other_family(model, key, self.family, config, ranks, report)
        with model_named_by(key):
            return load_runner(model, family, config, self.precision, ranks, report)

    def scorer(self, source: ModelSource, key: str) -> Scorer:
        """Loads another model, which stays in memory beside the one that trains."""
        runner, config, feed = self.load(source, key), self.start.config, self.feed
        loader = Loader(feed.corpus.example, runner.family, config.media, config.data, feed.ranks.device, feed.report)
        return Scorer(runner, replace(feed, loader=self.until_the_end.enter_context(closing(loader))))

    def reference(self) -> Scorer:
        """Returns the reference model, for a stage that runs it in every step."""
        if self.sources.reference or not is_start_without_adapter(self.model_spec):
            key = self.start.config.stage.reference_role.model
            return self.scorer(self.sources.reference or self.sources.start, key)
        policy, _ = self.load_policy()
        return Scorer(policy, switched=partial(adapter_off, policy.module))


@dataclass(frozen=True)
class Trial:
    """What `check` and a run offer a stage before any weights are loaded."""

    corpus: Corpus
    family: Family
    plan: Plan
    report: Reporter
    until_the_end: ExitStack
    thorough: bool
    """True for `check`. A run should start soon."""


def held_reference(config: RunConfig, trained: ModelSpec) -> dict[str, ModelSettings]:
    """Returns the model that `Setup.reference` loads, if it loads one, as `Stage.other_models` names it."""
    other = reference_model(config, config.model)
    key = config.stage.reference_role.model
    return {key: other or trained.settings} if other or not is_start_without_adapter(trained) else {}


class Stage(ABC):
    """A training method: the loss of a batch, and what that loss needs beside the model's output.

    To add one:

    1. In a new file of `config/stages`, add a subclass of `StageSettings` with its `name` and its keys.
    2. In a new file of this folder, add a subclass of `Stage`, and annotate `settings` with that class. Write `loss`
       and `weight`. For a loss per target, extend `sft.Supervised` and write only `target_losses`.
    3. Add it to `REGISTRY` in this folder's `__init__.py`.

    The loss of a step is the sum of `loss` over all batches of all ranks, divided by the sum of `weight`. The update
    is then the same under every engine, number of ranks and packing, as long as each row adds a term of its own to
    both sums. So never take a mean over a batch. Neither method calls other ranks or `backward`.

    A stage that samples, or that needs a value of the whole step before its first batch, also writes `steps`.
    """

    measure_names: tuple[str, ...] = ()
    """The measures that `loss` returns. They are logged, drawn and evaluated, and can choose the best checkpoint."""
    derived_names: ClassVar[tuple[str, ...]] = ()
    """The measures that `derived` may return."""
    needs_mean_log_probs: ClassVar[bool] = False
    """Whether `loss` reads `Prediction.mean_log_probs`, which is None otherwise."""
    row_name: ClassVar[str] = "row"
    """What messages call one row."""
    patience: float = math.inf
    """So many steps in a row without a signal end the run."""

    def __init__(self, settings: StageSettings, loss_average: Literal["token", "sample"]) -> None:
        self.settings = settings
        self.loss_average = loss_average
        """The key of that name: whether each target or each row weighs the same, for a stage that has the choice."""

    @abstractmethod
    def loss(self, prediction: Prediction, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the batch's summed loss as a scalar, and a 1-D tensor for each of `measure_names`.

        A measure has one value per target, sequence or row, and its mean over the step is logged. It is NaN where it
        does not apply. The prediction has one value per target, which `batch.per_sequence` sums by sequence. The batch
        is on the device and has at least one row. This also runs without gradients, for `eval_loss`. Do not wait for
        the device, as `.item()` does.
        """

    @abstractmethod
    def weight(self, batch: Batch) -> float:
        """Returns what the batch adds to the divisor of its step's loss, such as its number of targets or rows.

        The batch is on the host, and may have no rows.
        """

    def check_reference(  # noqa: B027
        self, model: ModelSettings, family: Family, corpus: Corpus, ranks: Ranks, report: Reporter
    ) -> None:
        """Refuses a reference `model` that does not suit the rows. `check` asks, and a run before it loads any."""

    def try_out(self, trial: Trial) -> list[TriedReward]:
        """Tries its rewards on a few rows, and raises their faults. It precedes `setup`, and calls no other rank."""
        return []

    def setup(self, run: Setup) -> None:  # noqa: B027
        """Does the work that comes before step 1, such as running a reference model. All ranks call it.

        It is called at each start of a run, also on a resume.
        """

    def other_models(self, config: RunConfig, trained: ModelSpec) -> dict[str, ModelSettings]:
        """Returns the models that stay in memory beside the one that trains, each by the key that chooses it.

        The memory planner counts their weights, which are whole on every rank, and a pass without gradients. It asks
        before `setup`, and so does `seetune estimate`.
        """
        return {}

    def example(self, corpus: Corpus, example_id: int) -> Example:
        """Returns an example as it is to be batched. Override it to add `extras`, but leave the tokens as they are.

        It runs in a background thread, up to a step ahead of the weights. `augment` changes the example afterwards, so
        a stage that adds `extras` lists that key in its settings' `refused_keys`.
        """
        return corpus.example(example_id)

    def completed(self, batch: Batch, loaded: LoadedPack) -> Batch:
        """Returns the batch with what another model makes of it. All ranks call it together, just before its pass."""
        return batch

    def steps(self, source: StepSource, steps: range) -> Iterator[StepWork]:
        """Yields the work of each step. It is asked for the next only when the weights have been updated.

        All ranks run it together. What it does lies outside the retries of an update, so those use the same batches.
        As on a resume, it may be called for any range of steps: a step that cannot be sampled is asked for again.
        """
        return map(StepWork.of, source.batches(steps))

    def derived(self, means: Mapping[str, float]) -> dict[str, float]:
        """Returns the measures that follow from the means of the others. In an evaluation, these include `loss`."""
        return {}

    def set_loss(self, evaluator: Evaluator, ids: np.ndarray, policy: CachePolicy) -> dict[str, float]:
        """Returns the `loss` and the measures of held-out rows, unless those are plain means over the rows' answers."""
        return {}

    def in_evaluation(self) -> "Stage":
        """Returns the stage whose loss a run's own evaluations report."""
        return self

    def rewarder(self, corpus: Corpus, family: Family, report: Reporter, held: ExitStack) -> Rewarder | None:
        """Returns what gives an evaluation's answers their rewards, for a stage whose `main_measure` is that.

        `seetune eval` calls it too, and then neither `try_out` nor `setup` has run. `held` closes what is put on it.
        """
        return None

    def facts(self, step_size: int) -> dict[str, str]:
        """Returns its lines of the overview that a run shows before step 1, by their headings."""
        return {}

    def without_setup(self) -> "Stage":
        """Returns the stage whose loss `seetune eval` reports. That command does not call `setup`."""
        return self

    def alarming_loss(self, vocabulary: int) -> float:
        """Returns the loss of a step above which the run warns that the weights may be diverging."""
        return math.inf

    def differences(self, tuning: TuningSettings) -> list[str]:
        """Returns the ways in which this run differs from LLaMA-Factory's, as clauses for a note at the start."""
        return []

    def batch_loss(self, prediction: Prediction, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns `loss` for any batch, also for the filler of a rank without rows. Do not override it."""
        if batch.rows or prediction.divergences is not None:  # filler must reach the same of the two outputs
            loss, measures = self.loss(prediction, batch)
        else:  # the empty sum is zero, and still leads the backward pass through the model
            loss, measures = prediction.log_probs.sum(), dict.fromkeys(self.measure_names, prediction.log_probs)
        if measures.keys() != set(self.measure_names):
            raise TypeError(f"{type(self).__name__}.measure_names must be those that `loss` returns: {list(measures)}.")
        if prediction.mean_log_probs is not None:
            # ZeRO-3 counts the outputs that the backward pass reaches, and hangs if the ranks count differently.
            loss = loss + (prediction.log_probs + prediction.mean_log_probs)[:0].sum()
        return loss, {name: measures[name].detach() for name in self.measure_names}


@contextmanager
def open_feed(
    stage: Stage,
    corpus: Corpus,
    family: Family,
    ranks: Ranks,
    report: Reporter,
    broken_rows: list[str],
    cache: FeatureCache | None = None,
) -> Iterator[StepLoader]:
    """Opens a step loader with the stage's examples, weights and requests. Its threads end with the block."""
    example_of = partial(stage.example, corpus)
    media, data = corpus.config.media, corpus.config.data
    loader = Loader(example_of, family, media, data, ranks.device, report, cache, stage.needs_mean_log_probs)
    with closing(loader):
        yield StepLoader(corpus, loader, stage.weight, ranks, report, broken_rows, stage.completed)
