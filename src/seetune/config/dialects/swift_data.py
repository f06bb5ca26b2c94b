"""ms-swift's flags about the data: its sets, their fields, the held-out rows, their order and their length."""

import os
import re
from pathlib import PurePath

from seetune.config.datasets import COMPRESSIONS, DATA_SUFFIXES
from seetune.config.dialects.dataset_names import DatasetName, parse_name
from seetune.config.dialects.reading import Reading
from seetune.config.dialects.stage_names import SWIFT_COLUMNS
from seetune.config.dialects.swift_stages import drops_long_rows
from seetune.config.values import Fraction, Names, Options, as_switch, as_type
from seetune.core.events import Note

_NAMES = {
    "messages": "messages conversation conversations",
    "prompt": "query prompt instruction question problem",
    "query": "input",
    "response": "response answer answers output target targets solution",
    "system": "system system_prompt",
    "images": "images image",
    "videos": "videos video",
    "audios": "audios audio",
    **{same: same for same in ("history", "tools", "objects")},
    **SWIFT_COLUMNS,
}
COLUMN_OF = {name: column for column, names in _NAMES.items() for name in names.split()}
"""Our column for each name that ms-swift reads."""
DROPPED = ("_", "-")
"""Users of ms-swift rename a field to one of these to leave it out."""
MIX_STRATEGIES = {"first_exhausted": "interleave_under", "all_exhausted": "interleave_over"}
_OF_FILES = (*DATA_SUFFIXES, *COMPRESSIONS, ".tar", ".xml", ".yaml", ".yml")
_HUB_NAME = re.compile(r"[\w-]+/[\w.-]+")


def take_data(reading: Reading, use_hf: bool) -> None:
    for key in ("dataset", "eval_dataset"):
        if key in reading.settings:
            names = as_type(reading.written_as.get(key, f"--{key}"), Names, reading.settings[key])
            reading.settings[key] = [own for name in names for own in _own_names(reading, name, use_hf)]
    _take_columns(reading)
    _take_split(reading)
    _take_order(reading)
    _take_length(reading)
    reading.default(on_bad_row="stop" if reading.switch("strict", False) else "skip")


def _own_names(reading: Reading, written: str, use_hf: bool) -> list[str]:
    """Returns our names for a data set, one for each subset. They name the hub, so that a stored run finds it."""
    place = re.sub(r"(:[^:#]*)?(#[0-9]+)?$", "", written, count=1)
    on_a_hub = _HUB_NAME.fullmatch(place) and PurePath(place).suffix.lower() not in _OF_FILES
    if on_a_hub and not (os.path.exists(place) or os.path.exists(written)):  # noqa: PTH110 (Path raises on long text)
        written = f"{'hf' if use_hf else 'ms'}::{written}"
    name = parse_name(written)
    if name.hub is None:
        return [written]
    subsets = (name.subset or "").split("/")
    if name.place.endswith("/self-cognition"):
        reading.refuse("dataset", name.place, "only ms-swift fills in its names; write those rows into a file")
    elif name.rows and len(subsets) > 1:
        reading.refuse("dataset", written, "name each subset on its own, with its own number of rows")
    text = f"{name.place} is read as its hub stores it, without ms-swift's own preprocessing for it."
    reading.notes.append(Note(f"{text} `seetune show` prints what is learned."))
    return [str(DatasetName(name.place, name.hub, subset or None, name.rows)) for subset in subsets]


def _take_columns(reading: Reading) -> None:
    """Translates `--columns`. ms-swift maps a field to a column, and our key maps a column to a field."""
    if "columns" not in reading.settings:
        return
    columns: dict[str, str] = {}
    ignored = list(as_type("ignore_columns", Names, reading.settings.get("ignore_columns", ())))
    for field, name in as_type("--columns", Options, reading.settings.pop("columns")).items():
        column = COLUMN_OF.get(str(name))
        if name in DROPPED:
            ignored.append(field)
        elif column is None:
            fix = 'map a field to a column, as in {"caption": "response"}, or to "_" to leave it out'
            reading.refuse("columns", f"{field}: {name}", f"{name} is no column; {fix}")
        elif columns.setdefault(column, field) != field:
            reading.refuse("columns", f"{field}: {name}", f"{columns[column]} is that column already")
    reading.settings |= {"columns": columns, "ignore_columns": ignored}


def _take_split(reading: Reading) -> None:
    if reading.settings.get("eval_dataset"):
        reading.note_idle({"split_dataset_ratio": "--val_dataset has the rows to evaluate on"})
        return
    ratio = as_type("--split_dataset_ratio", Fraction, reading.settings.pop("split_dataset_ratio", 0))
    if ratio:
        reading.put("split_dataset_ratio", "val_size", ratio)


def _take_order(reading: Reading) -> None:
    if "interleave_probs" not in reading.settings:
        reading.note_idle({"stopping_strategy": "--interleave_prob is not set"})
    elif (stopping := reading.word("stopping_strategy", "first_exhausted")) in MIX_STRATEGIES:
        reading.default(mix_strategy=MIX_STRATEGIES[stopping])
    else:
        reading.refuse("stopping_strategy", stopping, f"write {' or '.join(MIX_STRATEGIES)}")
    unshuffled = [flag for flag in ("dataset_shuffle", "train_dataloader_shuffle") if not reading.switch(flag, True)]
    if len(unshuffled) == 2:
        reading.default(disable_shuffling=True)
    elif unshuffled:
        reason = "rows keep their order only if --dataset_shuffle and --train_dataloader_shuffle are off"
        reading.notes.append(Note(f"--{unshuffled[0]}: no effect, because {reason}."))
    if "dataset_shuffle" in unshuffled and any(parse_name(name).rows for name in reading.settings.get("dataset", ())):
        reading.refuse("dataset_shuffle", "false", "a number after # draws at random; --max_samples takes the first")


def _take_length(reading: Reading) -> None:
    if "cutoff_len" in reading.settings:
        reading.note_idle({"max_model_len": "--max_length is the limit"})
    reading.rename("max_model_len", "cutoff_len")
    limit = reading.settings.get("cutoff_len")
    if not as_switch("--packing", reading.settings.get("packing", False)):
        reading.note_idle({"packing_length": "--packing is off"})
    elif (length := reading.word("packing_length", str(limit))) != str(limit).lower():
        reading.refuse("packing_length", length, "a pack is as long as --max_length; give that flag alone")
    elif limit is None:
        reading.notes.append(Note("--packing: packs are shorter than in ms-swift unless --max_length is set.", True))
    if limit is None or not drops_long_rows(reading):
        reading.note_idle({"truncation_strategy": "without --max_length nothing is cut"})
        return
    strategies = {"delete": "skip", "right": "trim"}
    if reading.settings.get("mask_history"):  # `trim` then drops the oldest turns
        strategies["left"] = "trim"
    strategy = reading.word("truncation_strategy", "delete")
    if strategy in strategies:
        reading.default(on_overlong=strategies[strategy])
    else:
        fix = "use delete or right, or left beside --loss_scale last_round; --on_overlong shrink scales media down"
        reading.refuse("truncation_strategy", strategy, f"no cut goes through a prompt; {fix}")
