"""Which model is the reference of a preference run, and when it runs."""

import gc
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from seetune.config.schema import RunConfig
from seetune.core.errors import ConfigError
from seetune.core.events import Note
from seetune.core.files import FORMAT_VERSION
from seetune.core.findings import counted
from seetune.core.output import OutputFolder
from seetune.core.protocols import Family
from seetune.data.batching.feature_cache import CachePolicy
from seetune.data.batching.load_balancing import Sizes
from seetune.data.batching.loader import Loader
from seetune.data.batching.step_loader import StepLoader
from seetune.inference.loading import family_of, load_runner
from seetune.inference.runner import Runner
from seetune.inference.self_check import packs_exactly
from seetune.model.precision import Precision
from seetune.training.stages.reference import read_scores, score_rows, write_scores


def other_reference(config: RunConfig) -> RunConfig | None:
    """None if the reference is the model as it starts to train."""
    reference, model = config.reference, config.model
    if reference.changed("ref_model", "ref_model_adapters", "ref_model_quantization_bit"):
        return config.with_changes(
            model_name_or_path=reference.ref_model or model.model_name_or_path,
            adapter_name_or_path=reference.ref_model_adapters,
            adapter_folder=None,
            quantization_bit=reference.ref_model_quantization_bit,
        )
    if model.adapter_name_or_path and not model.create_new_adapter:
        return config.with_changes(adapter_name_or_path=model.adapter_name_or_path[:-1])
    return None


@dataclass
class Referencing:
    """Fills in `Corpus.reference` for the pairs that need it, from an earlier start of the same run if it can."""

    config: RunConfig
    other: RunConfig | None
    feed: StepLoader
    sizes: Sizes
    ids: np.ndarray
    keys: dict[int, str]
    """What stands for the run and the reference model, by format."""
    folders: list[Path]
    """Where to look."""

    def __post_init__(self) -> None:
        self._scores = self.feed.ranks.leader_only(lambda: read_scores(self.folders, self.feed.corpus, self.keys))
        self._missing = self.ids[np.isnan(self._scores[self.ids, 0])]

    def before_loading(self, family: Family, precision: Precision) -> None:
        """Another model is loaded, run and freed before the one that trains takes its memory."""
        other, feed = self.other, self.feed
        if other is None or not len(self._missing):
            return
        if not self.config.reference.changed("ref_model", "ref_model_adapters"):
            feed.report(
                Note("As in LLaMA-Factory, the reference lacks the adapter that trains. See ref_model_adapters.")
            )
        try:
            own = family_of(other, feed.report)
        except ConfigError as error:
            raise ConfigError(str(error).replace("model_name_or_path", "ref_model")) from None
        if own.name != family.name or own.tokenizer.get_vocab() != family.tokenizer.get_vocab():
            raise ConfigError(f"ref_model: {own.source} must be a {family.name} with the model's own vocabulary.")
        with closing(Loader(feed.corpus, own, other, feed.ranks.device, feed.report)) as loader:
            runner = load_runner(other, own, precision, feed.ranks, feed.report)
            packs_exactly(runner, own, precision.compute)
            self._score(runner, replace(feed, loader=loader), int(self.sizes.tokens[self._missing].max()))
        del runner
        gc.collect()

    def after_loading(self, runner: Runner, pack_tokens: int) -> None:
        """While the weights are still those of the start."""
        feed = self.feed
        if len(self._missing):
            self._score(runner, feed, pack_tokens)
        else:
            feed.report(Note(f"The reference log-probabilities of {counted(len(self.ids), 'pair')} are ready."))
        feed.corpus.reference = self._scores

    def keep(self, output: OutputFolder) -> None:
        write_scores(output, self._scores, self.feed.corpus, self.keys[FORMAT_VERSION])

    def _score(self, runner: Runner, feed: StepLoader, pack_tokens: int) -> None:
        trains = set(feed.corpus.train.tolist())
        use = CachePolicy(0, "training", trains.__contains__)
        self._scores[self._missing] = score_rows(runner, feed, self._missing, self.sizes, pack_tokens, use)
        self._missing = self._missing[:0]
