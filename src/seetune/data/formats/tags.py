"""The mark that says whether a row's answer is good or bad, as sets for KTO have it."""

import re

from seetune.core.errors import BadRow
from seetune.data.formats.columns import Row

GOOD = ("true", "1", "1.0", "+1", "yes", "y", "t", "good", "desirable", "up", "like", "positive", "👍")
BAD = ("false", "0", "0.0", "-1", "no", "n", "f", "bad", "undesirable", "down", "dislike", "negative", "👎")


def is_good(row: Row) -> bool:
    """Reads the mark, which LLaMA-Factory calls `kto_tag`, and TRL and ms-swift `label`."""
    paths = row.paths("kto_tag")
    if not paths and "kto_tag" not in row.mapped and row.is_free("label"):
        paths = ["label"]
    if not paths:
        raise BadRow(
            "missing_tag",
            f"stage: kto needs to know whether the answer is good, and no such mark is among the filled fields "
            f"{row.listing()}; add label with true or false, or name your own under columns, as in {{kto_tag: ...}}",
        )
    name, value = row.written(paths[0]), row.take(paths[0], "kto_tag")
    row.reserve([name])  # `label` is also a name for an answer
    if _word(value) not in (*GOOD, *BAD):
        raise BadRow(
            "unclear_tag",
            f"the field '{name:.100}' must say whether the answer is good, with true or false, 1 or 0, or yes or no, "
            f"but it is {value!r:.60}; correct it, or name another field under columns, as in {{kto_tag: ...}}",
        )
    return _word(value) in GOOD


def refuse_bad_answer(row: Row) -> None:
    """Keeps another stage from learning an answer that is marked as bad."""
    paths = row.paths("kto_tag")
    if not paths and row.fields.find("label") in row.fields.unread:
        paths = ["label"] if _word(row.peek("label")) in ("true", "false") else []
    if paths and _word(row.take(paths[0], "kto_tag")) not in GOOD:
        name = row.written(paths[0])
        raise BadRow(
            "bad_answer",
            f"the field '{name}' is not true, which in sets for KTO marks a bad answer (kto_tag); set stage: kto to "
            f"learn from both kinds, remove such rows or set on_bad_row: skip, or else set ignore_columns: {name}",
        )


def _word(value: object) -> str:
    return re.sub("^thumbs?[ _-]?", "", str(value).strip().casefold())
