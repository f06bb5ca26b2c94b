"""Which model is the reference of a preference run, and when it runs."""

import gc
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from seetune.config.schema import ModelSettings, RunConfig
from seetune.config.stages import ReferenceSettings
from seetune.core.events import Note
from seetune.core.files import FORMAT_VERSION
from seetune.core.findings import counted
from seetune.core.output import OutputFolder
from seetune.core.source import ModelSource
from seetune.data.batching.feature_cache import CachePolicy
from seetune.data.batching.load_balancing import Sizes
from seetune.data.batching.loader import Loader
from seetune.data.batching.step_loader import StepLoader
from seetune.inference.runner import Runner
from seetune.training.stages.reference import read_scores, score_rows, write_scores


def reference_model(reference: ReferenceSettings, model: ModelSettings) -> ModelSettings | None:
    """Returns None if the reference is the model as it starts to train."""
    if reference.changed("ref_model", "ref_model_adapters", "ref_model_quantization_bit"):
        names = {
            "model_name_or_path": reference.ref_model or model.model_name_or_path,
            "adapter_name_or_path": reference.ref_model_adapters,
            "adapter_folder": None,
            "quantization_bit": reference.ref_model_quantization_bit,
        }
        return model.model_copy(update=names)
    if model.adapter_name_or_path and not model.create_new_adapter:
        return model.model_copy(update={"adapter_name_or_path": model.adapter_name_or_path[:-1]})
    return None


@dataclass
class Referencing:
    """Fills in `Corpus.reference` for the pairs that need it, from an earlier start of the same run if it can."""

    config: RunConfig
    other: ModelSource | None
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

    def before_loading(self, load: Callable[[ModelSource], Runner]) -> None:
        """Another model is loaded, run and freed before the one that trains takes its memory."""
        other, feed = self.other, self.feed
        if other is None or not len(self._missing):
            return
        if not self.config.reference.changed("ref_model", "ref_model_adapters"):
            feed.report(
                Note("As in LLaMA-Factory, the reference lacks the adapter that trains. See ref_model_adapters.")
            )
        runner = load(other)
        with closing(Loader(feed.corpus, runner.family, self.config, feed.ranks.device, feed.report)) as loader:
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
