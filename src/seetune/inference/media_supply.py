"""Where generation gets the pixels of its prompts, or the features that they have given before."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from seetune.core.errors import BadRow
from seetune.core.example import Identity, Media
from seetune.core.memory import host_memory_explained
from seetune.data.batching.collation import blank_pixels, decode
from seetune.data.batching.feature_cache import CachePolicy, FeatureCache
from seetune.families.vision import Vision


class MediaSupply(Protocol):
    """The media of the prompts of one call of `Runner.generate`."""

    def expect(self, media: Iterable[Media]) -> None:
        """Names all that are needed soon. Those that were named before and are not now have been used."""

    def features(self, media: Media) -> Tensor | None:
        """Returns what `keep` was given, if that is at hand."""

    def pixels(self, media: Media) -> Tensor:
        """Returns what `Vision.pixels` makes of it."""

    def keep(self, media: Media, features: Tensor) -> None:
        """Offers what the vision encoder has made of it."""


@dataclass
class HeldMedia:
    """Media that are decoded beforehand and stay in memory with their features, as those of a conversation do."""

    held: dict[Identity, Tensor] = field(default_factory=dict)
    _features: dict[Identity, Tensor] = field(default_factory=dict)

    def expect(self, media: Iterable[Media]) -> None:
        pass

    def features(self, media: Media) -> Tensor | None:
        return self._features.get(media.identity)

    def pixels(self, media: Media) -> Tensor:
        return self.held[media.identity]

    def keep(self, media: Media, features: Tensor) -> None:
        self._features[media.identity] = features


@dataclass
class StreamedMedia:
    """Media that are decoded in the background shortly before their row joins, and dropped once it has."""

    vision: Vision
    timeout: float
    pool: Executor
    cache: FeatureCache | None
    policy: CachePolicy
    needed_later: Callable[[Media], bool]
    broken: dict[Identity, BadRow] = field(default_factory=dict)
    """Those that failed to decode. Their rows were answered on blank pixels, so that the ranks stayed in step."""
    _decoding: dict[Identity, Future[Tensor | BadRow]] = field(default_factory=dict)

    def expect(self, media: Iterable[Media]) -> None:
        wanted = {item.identity: item for item in media}
        self._decoding = {
            identity: self._decoding.get(identity) or self.pool.submit(self._resized, item)
            for identity, item in wanted.items()
            if not (self.cache and self.cache.has_by_now(self.cache.name(item, self.policy), self.policy.step))
        }

    def features(self, media: Media) -> Tensor | None:
        return self.cache.read_by_now(self.cache.name(media, self.policy), self.policy.step) if self.cache else None

    def pixels(self, media: Media) -> Tensor:
        resized = (self._decoding.get(media.identity) or self.pool.submit(self._resized, media)).result()
        with host_memory_explained(f"resizing {media.source.files[0]}"):
            if isinstance(resized, BadRow):
                self.broken[media.identity] = resized
                return blank_pixels(media, self.vision)
            return self.vision.expanded(media, resized)

    def keep(self, media: Media, features: Tensor) -> None:
        if self.cache and self.needed_later(media) and media.identity not in self.broken:
            self.cache.keep(self.cache.name(media, self.policy), features)
            self.cache.set_aside(self.policy.step)

    def failure_in(self, media: Iterable[Media]) -> BadRow | None:
        """Returns why the first of them that is broken could not be decoded."""
        return next((self.broken[one.identity] for one in media if one.identity in self.broken), None)

    def _resized(self, media: Media) -> Tensor | BadRow:
        try:
            with host_memory_explained(f"resizing {media.source.files[0]}"):
                return self.vision.resized(media, decode(media, self.timeout))
        except BadRow as bad:  # a copy, since its traceback would keep the frames alive
            return BadRow(bad.kind, bad.message)
