"""Finds out which weights the settings stand for, and whether they are those that an adapter was trained on."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download
from transformers.utils.hub import cached_file

from seetune.config.model_record import read_record
from seetune.config.schema import ModelSettings
from seetune.core.digests import digest_of, remembered_digest, remembered_digests
from seetune.core.errors import ConfigError
from seetune.core.events import Note, Reporter
from seetune.core.files import ADAPTER_CONFIG, EXPORT_FILE, MODEL_FILE, read_json
from seetune.core.hubs import uses_modelscope
from seetune.core.manifest import MANIFEST, read_manifest
from seetune.core.processes import leads_node
from seetune.core.source import AdapterSource, Difference, ModelSource
from seetune.model.adapters import adapter_folder, adapter_weight_files
from seetune.model.read_ahead import weights_at_hand
from seetune.model.weights import weight_files

SIDE_FILES = (
    *("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "chat_template.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)
_ONLY_DESCRIBE = ("base_model_name_or_path", "revision", "peft_version", "inference_mode")
"""Keys of an adapter's config that do not change what it computes."""


def _on_the_hub(name: str, settings: ModelSettings) -> bool:
    return not Path(name).expanduser().is_dir() and not uses_modelscope(settings.model_hub)


def _is_commit(revision: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}", revision))


def _commit_of(name: str, file: str, revision: str, settings: ModelSettings) -> str:
    """Returns the revision's commit. If the hub cannot say, the revision stays, and loading explains why."""
    with suppress(OSError, ValueError):
        path = Path(
            hf_hub_download(name, file, revision=revision, cache_dir=settings.cache_dir, token=settings.hf_hub_token)
        )
        return path.parents[file.count("/")].name
    return revision


def pinned(settings: ModelSettings, earlier: ModelSource | None = None) -> ModelSettings:
    """Puts a commit in place of each hub branch: that of `earlier`, if it has the same repository, or today's."""
    then = [re.sub(r"(@[0-9a-f]{40})/.*", r"\1", adapter.name) for adapter in earlier.adapters] if earlier else []
    config_file = Path(settings.adapter_folder or "", ADAPTER_CONFIG).as_posix()
    adapters = []
    for name in settings.adapter_name_or_path:
        repository, _, revision = name.partition("@")
        if _on_the_hub(name, settings) and not _is_commit(revision[:40]):
            known = next((other for other in then if other.startswith(f"{repository}@") and not revision), None)
            commit = _commit_of(repository, config_file, revision or "main", settings)
            name = known or (f"{repository}@{commit}" if _is_commit(commit) else name)
        adapters.append(name)
    base, revision = settings.model_name_or_path, settings.model_revision
    if _on_the_hub(base, settings) and not _is_commit(revision):
        if earlier and earlier.commit and earlier.base == base and revision in ("main", earlier.revision):
            revision = earlier.commit
        else:
            revision = _commit_of(base, "config.json", revision, settings)
    return settings.model_copy(update={"model_revision": revision, "adapter_name_or_path": tuple(adapters)})


def pinned_for_its_adapters(settings: ModelSettings) -> ModelSettings:
    """Pins the settings. A base without a named revision gets the commit that its first adapter was trained on."""
    if not settings.adapter_name_or_path:
        return pinned(settings)
    folder = adapter_folder(settings.adapter_name_or_path[0], settings)
    record = read_record(folder)
    if record and record.source:
        return pinned(settings, record.source.with_first(0))
    stated = read_json(folder / ADAPTER_CONFIG)
    same_base = stated.get("base_model_name_or_path") == settings.model_name_or_path
    if same_base and isinstance(stated.get("revision"), str) and not settings.changed("model_revision"):
        settings = settings.model_copy(update={"model_revision": stated["revision"]})
    return pinned(settings)


def base_folder(settings: ModelSettings) -> Path:
    """Returns where the base would keep seetune's record of it. For a hub's model, that record is fetched."""
    source = settings.base_location(with_weights=False)
    for name in (MODEL_FILE, EXPORT_FILE):
        with suppress(OSError):
            if file := cached_file(source, name, **settings.hub_options):
                return Path(file).parent
    return Path(source)


def digest_ahead(settings: ModelSettings) -> Callable[[], None]:
    """Starts to digest the weights that are on this machine. Returns a function that waits until that is done."""
    if not leads_node():
        return lambda: None
    files = weights_at_hand(settings)

    def read() -> None:
        with suppress(OSError, RuntimeError):  # `identify` meets it again, or the process is ending
            remembered_digests(files)

    thread = threading.Thread(target=read, name="seetune-digest", daemon=True)
    thread.start()
    return thread.join


def identify(settings: ModelSettings, revision: str = "main") -> ModelSource:
    """Digests the files that pinned settings name, and fetches them if need be. `revision` is the unpinned one."""
    name = settings.model_name_or_path
    weights = weight_files(settings.base_location(with_weights=True), settings)
    folder = weights[0].parent
    local = Path(name).expanduser().is_dir()
    quantization = f"{settings.quantization_bit} bits" if settings.quantization_bit else None
    if settings.quantization_bit == 4:
        quantization = f"4 bits {settings.quantization_type} {settings.double_quantization}"
    return ModelSource(
        base=str(folder.resolve()) if local else name,
        revision=revision,
        commit=settings.model_revision if not local and _is_commit(settings.model_revision) else None,
        weights=_digest_of_weights(weights, local),
        side_files={file: _digest_of_side_file(folder / file) for file in SIDE_FILES if (folder / file).is_file()},
        adapters=tuple(_identified_adapters(settings)),
        quantization=quantization,
    )


def settings_for(source: ModelSource, like: ModelSettings) -> ModelSettings:
    """Returns the settings that load `source`. The hub, its cache and the 4-bit format are those of `like`."""
    adapters = tuple(adapter.name for adapter in source.adapters)
    # A name on ModelScope has no commit, and so does not hold its sub-folder.
    lacks_folder = all(name in like.adapter_name_or_path and not Path(name).is_dir() for name in adapters)
    names = {
        "model_name_or_path": source.base,
        "model_revision": source.commit or source.revision,
        "adapter_name_or_path": adapters,
        "adapter_folder": like.adapter_folder if lacks_folder else None,
        "quantization_bit": source.bits,
    }
    return like.model_copy(update=names)


def _identified_adapters(settings: ModelSettings) -> Iterator[AdapterSource]:
    for name in settings.adapter_name_or_path:
        folder = adapter_folder(name, settings)
        local = Path(name).expanduser().is_dir()
        config = {key: value for key, value in read_json(folder / ADAPTER_CONFIG).items() if key not in _ONLY_DESCRIBE}
        digest = digest_of([_digest_of_weights(adapter_weight_files(folder), local), config])
        if local:
            name = str(folder.resolve())
        elif settings.adapter_folder and _is_commit(name.partition("@")[2]):
            name = f"{name}/{settings.adapter_folder}"
        yield AdapterSource(name=name, digest=digest)


def _digest_of_side_file(path: Path) -> str:
    """Digests a config by its values, since it may be laid out anew and stay the same."""
    parsed = read_json(path) if path.name.endswith("config.json") else None
    return digest_of(parsed) if parsed else remembered_digest(path)


def _digest_of_weights(files: list[Path], local: bool) -> str:
    digests = remembered_digests(files)
    listed = read_manifest(files[0].parent) if files and local else {}
    for file, digest in zip(files, digests, strict=True):
        # A broken copy keeps the size, or cannot be loaded. A file of another size was written anew on purpose.
        entry = listed.get(file.name)
        if entry and entry.bytes == file.stat().st_size and entry.xxh128 not in (None, digest):
            raise ConfigError(
                f"{file} has changed since seetune wrote it. Copy it again, or name another checkpoint. If you have "
                f"changed it on purpose, delete the {MANIFEST} beside it."
            )
    return digest_of(sorted(digests))


def check_adapters(
    settings: ModelSettings, source: ModelSource, meant: Callable[[Difference], bool], fix: str, report: Reporter
) -> None:
    """Refuses an adapter on other weights than it was trained on, unless those are `meant`."""
    for number, name in enumerate(settings.adapter_name_or_path):
        record = read_record(adapter_folder(name, settings))
        if record and record.rests_on:
            now = source.with_first(number)
            if record.settings.get("model_name_or_path") == settings.model_name_or_path and not now.commit:
                now = now.model_copy(update={"base": record.rests_on.base})  # the same name, though a link has moved
            check_source(name, record.rests_on, now, meant, fix, report)


def check_source(
    name: str, then: ModelSource, now: ModelSource, meant: Callable[[Difference], bool], fix: str, report: Reporter
) -> None:
    """Refuses each difference between the two models, or only warns of it if it is `meant`."""
    for difference in then.differences(now):
        text = f"{name} was trained on another model: {difference.text}."
        if not meant(difference):
            raise ConfigError(f"{difference.key}: {text} Put it back, or name a copy. {fix.format(key=difference.key)}")
        report(Note(text, warning=True))
