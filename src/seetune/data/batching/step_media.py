"""The media of one rank's rows, for a step that passes over them several times."""

from collections.abc import Iterable

from torch import Tensor

from seetune.core.errors import BadRow, DataError
from seetune.core.example import Identity, Media
from seetune.core.memory import host_memory_explained
from seetune.data.batching.loader import LoadedPack, Loader
from seetune.data.batching.shelf import Shelved


class StepMedia:
    """Each picture is decoded once and encoded once. Pictures and features both wait on the step's shelf.

    It is the `MediaSupply` of the step's sampling.
    """

    def __init__(self, loaded: LoadedPack, loader: Loader, step: int) -> None:
        self.loaded, self._loader, self._step = loaded, loader, step
        self.held: dict[Identity, Shelved] = {}
        """The features that the model with this step's first weights has made, or that the cache had."""
        pending = loaded.pending
        for identity in pending.media.keys() - pending.decoding.keys():
            features = loader.cache.read(pending.names[identity]) if loader.cache else None
            if features is not None:
                self.held[identity] = pending.shelf.put(features)

    def expect(self, media: Iterable[Media]) -> None:
        pass

    def features(self, media: Media) -> Tensor | None:
        return self.held[media.identity]() if media.identity in self.held else None

    def pixels(self, media: Media) -> Tensor:
        resized = self._loader.resized(self.loaded, media)
        if isinstance(resized, BadRow):
            raise DataError(f"{resized.message}. It failed to decode in the middle of a step. Fix it.")
        with host_memory_explained(f"resizing {media.source.files[0]}"):
            return self._loader.family.vision.expanded(media, resized())

    def keep(self, media: Media, features: Tensor) -> None:
        pending, cache = self.loaded.pending, self._loader.cache
        self.held[media.identity] = pending.shelf.put(features.to("cpu", copy=True))
        if cache and media.identity in pending.keep:
            cache.keep(pending.names[media.identity], features)
            cache.set_aside(self._step)
