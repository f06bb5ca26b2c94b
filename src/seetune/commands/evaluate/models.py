"""The models of one `eval`, with what they share: the loaded weights, and the features of the pictures."""

import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import xxhash

from seetune.config.schema import ModelSettings, RunConfig
from seetune.core.events import Reporter
from seetune.core.parts import Part
from seetune.data.batching.feature_cache import FeatureCache
from seetune.distributed.ranks import Ranks
from seetune.families.base import Family
from seetune.inference.loading import load_runner
from seetune.inference.runner import Runner
from seetune.model.adapter_use import adapter_off, merge_where_exact, only_adds
from seetune.model.adapters import is_adapter_weight, plain_name
from seetune.model.loading import inference_spec
from seetune.model.precision import Precision
from seetune.training.memory.planner import GB

Work = Callable[[str, Runner, bool], None]
"""Takes a model's name, its runner, and whether a model follows that may have the same vision encoder."""


@dataclass
class Models:
    """The tuned model and, if it is wanted, the base model. Only one is in memory at a time."""

    named: dict[str, tuple[ModelSettings, Family]]
    config: RunConfig
    precision: Precision
    ranks: Ranks
    report: Reporter
    trained_with: Mapping[str, Any]
    """The settings in the tuned model's record, if it has one."""
    _features: dict[str, FeatureCache] = field(default_factory=dict)
    """By the digest of the vision encoder that fills it."""

    def run_each(self, work: Work) -> None:
        try:
            if self._share_weights():
                runner = self._load("tuned")
                is_followed = not _has_adapter_on_encoder(runner)
                with adapter_off(runner.module):  # first, since merging cannot be undone exactly
                    work("base", self._with_features(runner, with_adapter=False), is_followed)
                self._run_merged(work, "tuned", runner, is_followed=False)
            else:
                for number, name in enumerate(self.named, start=1):
                    self._run_merged(work, name, self._load(name), is_followed=number < len(self.named))
        finally:
            self._drop_features()

    def _share_weights(self) -> bool:
        if "base" not in self.named or len(self.named["tuned"][0].adapter_name_or_path) != 1:
            return False
        tuned, base = (inference_spec(model, self.config.prompt, family) for model, family in self.named.values())
        return only_adds(tuned, base)

    def _load(self, name: str) -> Runner:
        return load_runner(*self.named[name], self.config, self.precision, self.ranks, self.report)

    def _run_merged(self, work: Work, name: str, runner: Runner, is_followed: bool) -> None:
        runner = self._with_features(runner, with_adapter=True)
        merge_where_exact(runner.module)
        work(name, runner, is_followed and self._may_have_base_encoder(runner))

    def _may_have_base_encoder(self, tuned: Runner) -> bool:
        """A guess, since the base model is not loaded yet. A wrong one costs only time, as the digests decide."""
        modes = {self.trained_with.get(f"train_{part}", "frozen") for part in _cached_parts(tuned.family)}
        return modes == {"frozen"} and not _has_adapter_on_encoder(tuned)

    def _with_features(self, runner: Runner, with_adapter: bool) -> Runner:
        """Gives the runner the cache of the model before it if that had the same vision encoder, or else a new one."""
        size, family = self.config.hardware.feature_cache_size * GB, runner.family
        if not (size and family.vision.kinds and family.decoder.packs):
            return runner
        digest = self.ranks.leader_only(lambda: _encoder_digest(runner, with_adapter) if len(self.named) > 1 else "")
        if digest not in self._features:
            self._drop_features()
            key = self.ranks.leader_only(lambda: uuid.uuid4().hex)
            self._features[digest] = FeatureCache(key, size, self.ranks, self.report, resumable=False)
        runner.model.share_features(self._features[digest].collect)
        return replace(runner, cache=self._features[digest])

    def _drop_features(self) -> None:
        while self._features:
            self._features.popitem()[1].remove()


def _cached_parts(family: Family) -> tuple[Part, ...]:
    return ("vision",) if family.vision.encodes_apart else ("vision", "projector")


def _has_adapter_on_encoder(runner: Runner) -> bool:
    family, names = runner.family, (name for name, _ in runner.model.stock.named_parameters())
    return any(is_adapter_weight(name) and family.part_of(name) in _cached_parts(family) for name in names)


def _encoder_digest(runner: Runner, with_adapter: bool) -> str:
    """Returns a digest of the weights that the cached features depend on."""
    family, digest = runner.family, xxhash.xxh3_128()
    parts = _cached_parts(family)
    for name, tensor in (*runner.model.stock.named_parameters(), *runner.model.stock.named_buffers()):
        if family.part_of(name) in parts and (with_adapter or not is_adapter_weight(name)):
            digest.update(plain_name(name).encode())
            digest.update(tensor.data.cpu().reshape(-1).view(torch.uint8).numpy())
    return digest.hexdigest()
