"""What stands for a set of weights: where they were found, and what they were."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import BaseModel, ConfigDict

from seetune.core.cache import cache_folder
from seetune.core.digests import digest_of
from seetune.core.errors import SeetuneError
from seetune.core.files import read_json, write_json


class Difference(NamedTuple):
    """One way in which a model is not the one that was trained on."""

    key: str
    """The setting that names what differs."""
    text: str
    renamed: bool
    """Whether that setting now says something else."""


class AdapterSource(BaseModel):
    """An adapter's place and the digest of its files."""

    model_config = ConfigDict(frozen=True)

    name: str
    """An absolute folder, or a hub name with `@`, its commit and any sub-folder."""
    digest: str


class ModelSource(BaseModel):
    """A set of weights: a base model with the adapters on it, each with its place and its digests."""

    model_config = ConfigDict(frozen=True)

    base: str
    """An absolute folder, or a hub name."""
    revision: str = "main"
    """As the settings named it."""
    commit: str | None = None
    """What that was on the Hugging Face hub."""
    weights: str
    """The digest of the base's weight files."""
    side_files: dict[str, str] = {}
    """The digests of its config, tokenizer and processor, by file."""
    adapters: tuple[AdapterSource, ...] = ()
    quantization: str | None = None

    def fingerprint(self) -> str:
        """Returns a digest of the files, not of their names or places."""
        adapters = [adapter.digest for adapter in self.adapters]
        return digest_of([self.weights, self.side_files.get("config.json"), adapters, self.quantization])

    def with_first(self, adapters: int) -> Self:
        """Returns the model with only that many of its adapters. A negative number drops the last ones."""
        return self.model_copy(update={"adapters": self.adapters[:adapters]})

    def differences(self, now: Self) -> Iterator[Difference]:
        """Yields what differs in `now`. A missing side file is no difference: a hub's cache holds only some."""
        changed = [name for name, digest in self.side_files.items() if now.side_files.get(name, digest) != digest]
        if self.weights != now.weights or changed:
            what = "other weights" if self.weights != now.weights else f"another {changed[0]}"
            renamed = (self.base, self.commit) != (now.base, now.commit)
            text = f"{now.label} has {what} than {self.label} had" if renamed else f"{now.label} has {what} by now"
            yield Difference("model_name_or_path", text, renamed)
        if [one.digest for one in self.adapters] != [one.digest for one in now.adapters]:
            then, since = (", ".join(one.name for one in source.adapters) or "none" for source in (self, now))
            text = f"the adapters under it were {then}, and are now {since}" if then != since else f"{then} has changed"
            yield Difference("adapter_name_or_path", text, then != since)

    @property
    def bits(self) -> int | None:
        return int(self.quantization.split()[0]) if self.quantization else None

    @property
    def label(self) -> str:
        return f"{self.base} at commit {self.commit}" if self.commit else self.base


def remember_place(source: ModelSource, base: str) -> None:
    """Notes the base's folder in this machine's cache, since an export must not name it."""
    with suppress(OSError, SeetuneError):
        write_json(cache_folder("models") / source.weights, {"base": base})


def last_seen_at(source: ModelSource) -> str | None:
    """Returns the folder that `remember_place` has noted for the base."""
    with suppress(OSError, SeetuneError):
        return read_json(cache_folder("models") / Path(source.weights).name).get("base")
    return None
