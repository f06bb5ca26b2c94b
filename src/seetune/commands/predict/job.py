"""What `predict` is asked to do: its model, its pictures or rows, and its question. No torch is needed for this."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from seetune.config.dialects.arguments import ConfigSource, key_of
from seetune.config.dialects.data_files import matches_of
from seetune.config.label_files import entries_of
from seetune.config.own_code import CODE_KEYS
from seetune.config.runs import NOT_RUN, OpenedRun, open_run
from seetune.config.schema import SECTION_OF
from seetune.config.stored_yaml import escaped
from seetune.config.values import as_word
from seetune.core.errors import ConfigError
from seetune.core.events import Note
from seetune.core.findings import counted
from seetune.core.task import TaskKind
from seetune.data.formats.media_names import medium_of

NAMED_IN_A_NOTE = 4
_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_ONLY_FOR_EVAL = {
    *("on_bad_row", "max_bad_share", "max_samples", "on_overlong", "train_on_prompt", "loss_average"),
    *("custom_metric", "memory_budget", "feature_cache_size", "preprocessing_num_workers", "overwrite_cache"),
    *("split_by", "eval_on_each_dataset", "mix_strategy", "group_by_media", "augment", "disable_shuffling"),
    *("data_seed", "dataloader_drop_last", *CODE_KEYS, "reward_weights", "reward_style", "reward_timeout"),
}
"""Rows are opened as `eval` opens them, so nothing else would say that these keys do nothing here."""


@dataclass(frozen=True)
class Job:
    """One call of `predict`."""

    run: OpenedRun
    """If the input is rows, they are its `eval_sets`."""
    files: Sequence[str]
    """The pictures or videos, if the input is those."""
    prompt: str | None
    kind: TaskKind | None
    """The kind of the answers, if the key `task` names it."""
    given_keys: frozenset[str]
    to: Path


def open_job(
    source: ConfigSource, inputs: Sequence[str], prompt: str | None, to: Path, overrides: Mapping[str, Any]
) -> Job:
    given = {key_of(key): value for key, value in overrides.items()}
    if named := sorted(given.keys() & {"dataset", "eval_dataset", "val_size", "interleave_probs", "output_dir"}):
        raise ConfigError(f"{named[0]}: predict reads --input and writes to --to. Remove the key.")
    if prompt is not None and not prompt.strip():
        raise ConfigError("--prompt is empty. Give a question, or leave it out to ask the one from training.")
    kind: Any = as_word(given.pop("task", None) or "auto")
    if kind not in ("auto", *get_args(TaskKind)):
        raise ConfigError(f"task: {kind!r} is not allowed. Write auto, {', '.join(get_args(TaskKind))}.")
    files, notes = _media_files(inputs, to)
    run = open_run(source, given) if files else _with_rows(source, inputs, given)
    if any(Path(file).resolve() == to.resolve() for spec in run.config.eval_sets for file in spec.files):
        raise ConfigError(f"--to: {to} is also read as --input. Choose a file that lies elsewhere.")
    run = replace(run, notes=[*run.notes, *notes])
    return Job(run, files, prompt, None if kind == "auto" else kind, frozenset(given), to)


def _with_rows(source: ConfigSource, inputs: Sequence[str], given: dict[str, Any]) -> OpenedRun:
    try:
        run = open_run(source, given | escaped({"eval_dataset": list(inputs)}), with_data=True)
    except ConfigError as error:
        raise ConfigError(str(error).replace("eval_dataset: ", "--input: ")) from None
    notes = [note for note in run.notes if not note.text.startswith(NOT_RUN)]
    if idle := sorted(given.keys() & _ONLY_FOR_EVAL & SECTION_OF.keys()):
        notes.append(Note(f"{', '.join(idle)}: no effect on this command."))
    for spec in run.config.eval_sets:
        if spec.num_samples or spec.share < 1:
            notes.append(Note(f"All rows of {spec.name} are answered, since predict draws none.", warning=True))
    return replace(run, notes=notes)


def _media_files(inputs: Sequence[str], to: Path) -> tuple[list[str], list[Note]]:
    """Returns the pictures and videos, or none if the input is rows."""
    files, notes = [], []
    for written in inputs:
        path = Path(os.path.expanduser(written))  # noqa: PTH111 (Path raises on an unknown user)
        places = [path] if os.path.exists(path) else matches_of(path)  # noqa: PTH110 (Path raises on long text)
        if not places and _is_media(path.name) and not set("*?[") & set(written):
            raise ConfigError(f"--input: {written} does not exist.")
        found = list(dict.fromkeys(file for place in places for file in _files_in(place)))
        own = [file for file in found if _is_media(file)]
        has_metadata = os.path.isdir(path) and any(Path(file).name in _METADATA for file in found)  # noqa: PTH112
        if not own or has_metadata:
            return [], []
        others = (file for file in found if not _is_media(file))
        if strays := [file for file in others if Path(file).resolve() != to.resolve()]:
            names = ", ".join(strays[:NAMED_IN_A_NOTE]) + (" and more" if strays[NAMED_IN_A_NOTE:] else "")
            text = f"Leaving out {counted(len(strays), 'file')} without the name of a picture or video: {names}."
            notes.append(Note(f"{text} To answer the rows of a data file, name that file as --input."))
        files += own
    return files, notes


def _is_media(name: str) -> bool:
    return medium_of(name) in ("image", "video")


def _files_in(place: Path, above: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Yields the files at any depth, in the order of their paths. A link to a folder above is not followed."""
    if not place.is_dir():
        yield str(place)
    elif (real := place.resolve()) not in above:
        folders, files = entries_of(place)
        inner = set(folders)
        for name in sorted([*folders, *files]):
            yield from _files_in(place / name, above | {real}) if name in inner else [str(place / name)]
