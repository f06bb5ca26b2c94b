"""The steps of a push: check the target before any work, and afterwards list the files and commit them."""

import shlex
import signal
import tempfile
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete
from rich.filesize import decimal

from seetune.commands.publish.contents import CARD, LOADED_FILES, STACKED, gather, matches, record_of
from seetune.commands.publish.repository import Listing, Repository
from seetune.config.schema import HubSettings, RunConfig
from seetune.core import files
from seetune.core.digests import file_digest
from seetune.core.errors import ConfigError, PushError, SeetuneError, error_for, system_failures_explained
from seetune.core.events import Note, Reporter
from seetune.core.hubs import is_licence_file
from seetune.core.manifest import MANIFEST
from seetune.core.results import PushResult
from seetune.core.terminal import harmless_output
from seetune.reporting.console import ConsoleReporter

_REPEATED = ("hub_private_repo", "hub_revision", "hub_overwrite", "hub_timeout", "commit_message")


def checked_target(settings: HubSettings, folder: Path, base: str | None = None) -> Repository:
    """Refuses all that can be known to stop a push, and creates nothing. `base` is given for an adapter."""
    try:
        repository = Repository(settings, folder)
        if base and base.lower() == repository.name.lower():
            raise ConfigError(
                f"the adapter would replace its own base, {base}. Name another repository.", repository.key
            )
        listing = repository.listing()
        _refuse_other_models(repository, listing.files.keys() - repository.pushed_earlier(listing))
    except PushError as error:
        raise ConfigError(f"Nothing can be pushed. {error} Check the network and HF_ENDPOINT.") from None
    return repository


def target_of_training(config: RunConfig) -> Repository:
    model, adapters = config.model, config.model.adapter_name_or_path
    if len(adapters) > (not model.create_new_adapter):
        raise ConfigError(STACKED, "push_to_hub")
    token = config.hub.hub_token or model.hf_hub_token
    settings = config.hub.model_copy(update={"hub_token": token, "export_hub_model_id": None})
    folder = Path(config.output.output_dir or ".").expanduser()
    return checked_target(settings, folder, model.model_name_or_path if config.tuning.uses_lora else None)


def push_folder(folder: Path, settings: HubSettings, of_base: Mapping[str, Any]) -> PushResult:
    source = record_of(folder).source
    base = source.base if source and (folder / files.ADAPTER_CONFIG).exists() else None
    return send(folder, checked_target(settings, folder, base), of_base)


def send(folder: Path, repository: Repository, of_base: Mapping[str, Any]) -> PushResult:
    """Pushes a complete run or export. A failure says how to push it again.

    `of_base` are the settings that reach a run's base, whose licence is sent too.
    """
    try:
        with (
            harmless_output(),
            system_failures_explained(),
            closing(ConsoleReporter()) as report,
            tempfile.TemporaryDirectory(prefix="seetune-") as scratch,
        ):
            name = repository.name + ("" if repository.branch == "main" else f"@{repository.branch}")
            return _commit(gather(folder, Path(scratch), name, of_base, report), repository, report)
    except SeetuneError as error:
        raise PushError(f"{error}\n{_how_to_repeat(folder, repository)}") from None
    except KeyboardInterrupt:
        raise error_for(128 + signal.SIGINT, f"The push was stopped. {_how_to_repeat(folder, repository)}") from None


def _how_to_repeat(folder: Path, repository: Repository) -> str:
    settings = repository.settings
    keys = [f"{key}={getattr(settings, key)}" for key in settings.changed(*_REPEATED)]
    command = shlex.join(["seetune", "push", str(folder), f"hub_model_id={repository.name}", *keys])
    token = ", with your token in HF_TOKEN" if settings.hub_token else ""
    return f"The model is saved in {folder}. To push it again{token}, run: {command}"


def _refuse_other_models(repository: Repository, foreign: set[str], replaced: frozenset[str] = frozenset()) -> set[str]:
    """Returns the foreign files that are in the way, if `hub_overwrite` gives them up."""
    in_the_way = {name for name in foreign if name in replaced or matches(name, (*LOADED_FILES, MANIFEST))}
    if in_the_way and not repository.settings.hub_overwrite:
        raise ConfigError(
            f"{repository.name} holds {min(in_the_way)}, which seetune did not push or which has changed since. Name "
            "another repository, or set hub_overwrite: true to replace its model.",
            repository.key,
        )
    return in_the_way


def _beside_theirs(sent: dict[str, Path], foreign: set[str], report: Reporter) -> dict[str, Path]:
    """Leaves the owner's card and licence as they are. The base's licence then gets another name."""
    if CARD in foreign:
        text = f"The repository keeps its own {CARD}, so name the base's licence there. hub_overwrite=true replaces it."
        report(Note(text, warning=True))
    taken = {name for name in foreign if is_licence_file(name)}
    kept = {name: file for name, file in sent.items() if name != CARD or name not in foreign}
    return {f"BASE_MODEL_{name}" if name in taken else name: file for name, file in kept.items()}


def _commit(sent: dict[str, Path], repository: Repository, report: Reporter) -> PushResult:
    listing = repository.create()
    ours = repository.pushed_earlier(listing)
    foreign = listing.files.keys() - ours
    if not repository.settings.hub_overwrite:
        sent = _beside_theirs(sent, foreign, report)
    given_up = _refuse_other_models(repository, foreign, frozenset(sent))
    stale = sorted((ours | given_up) - sent.keys() - {MANIFEST})
    _announce(sent, stale, repository, listing, report)
    added = {name: CommitOperationAdd(name, file) for name, file in sorted(sent.items())}
    added[MANIFEST] = CommitOperationAdd(MANIFEST, _manifest(sent, added))
    commit = repository.commit([*added.values(), *map(CommitOperationDelete, stale)], listing.head)
    if missing := added.keys() - repository.listing().files.keys():
        raise PushError(f"{repository.name} has left out {min(missing)}. Remove it from the .gitignore there.")
    report(Note(f"Pushed to {repository.url}"))
    return PushResult(repository.url, commit, bool(listing.private), list(added))


def _announce(sent: dict[str, Path], stale: list[str], to: Repository, listing: Listing, report: Reporter) -> None:
    lines = [f"Pushing to {to.name}, which is {'private' if listing.private else 'public'}:"]
    lines += [f"  {name} ({decimal(file.stat().st_size)})" for name, file in sorted(sent.items())]
    lines += [f"  {MANIFEST} (the list of these files)", *(f"  removing {name}" for name in stale)]
    report(Note("\n".join(lines)))
    if listing.private and not to.settings.hub_private_repo:
        report(Note("hub_private_repo: the repository was private already, and stays so. Its settings change that."))


def _manifest(sent: dict[str, Path], added: dict[str, CommitOperationAdd]) -> bytes:
    """Lists the files as a folder's manifest does, and with the checksum by which the hub knows a large file."""
    listed = {
        name: {"bytes": one.upload_info.size, "xxh128": file_digest(sent[name]), "sha256": one.upload_info.sha256.hex()}
        for name, one in added.items()
    }
    return files.json_bytes({"format_version": files.FORMAT_VERSION, "files": listed})
