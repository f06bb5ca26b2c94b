"""Changes one key of a config file's text, and leaves its comments, its order and its other lines as they are."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import yaml

from seetune.config.dialects.arguments import MAX_FILE_BYTES, key_of, parsed
from seetune.core.errors import ConfigError
from seetune.core.files import encoded

_LINE_END = re.compile(r"\r?\n|\Z")
_QUOTE = '"'
"""Only between these can a line break be written in one line."""
_FOLLOWS = {"dataset": "model_name_or_path", "eval_dataset": "dataset", "output_dir": "dataset"}
"""Other new keys go to the end."""


@dataclass(frozen=True)
class Entry:
    """Where a key and its value stand in the text."""

    key: str
    line: int
    """It counts from 1."""
    start: int
    end: int
    plain: str | None = None
    """The value as it is written, if it has neither quotes nor brackets."""
    has_alias: bool = False


def written_in(text: str) -> dict[str, Any]:
    """Returns the settings with their interpolations unresolved."""
    return {key_of(key): value for key, value in as_spelled(text).items()}


def as_spelled(text: str) -> dict[Any, Any]:
    if len(encoded(text)) > MAX_FILE_BYTES:
        raise ConfigError("The YAML is above the limit of 1 MB for a config file. Data goes under the key dataset.")
    try:
        return parsed(text, "The YAML")
    except ValueError as error:  # half a character, or a value that its tag does not allow
        raise ConfigError(f"The YAML is not valid: {error}") from None


def entries(text: str) -> list[Entry]:
    """Returns those of the top level, up to the first fault. Events tell where an alias stands, and nodes do not."""
    found: list[Entry] = []
    depth, is_key = 0, True
    with suppress(yaml.YAMLError):
        for event in yaml.parse(text):
            assert event.start_mark
            assert event.end_mark
            start, end = event.start_mark.index, event.end_mark.index
            if depth == 1 and isinstance(event, yaml.NodeEvent):
                if is_key:
                    found.append(Entry(key_of(getattr(event, "value", "")), event.start_mark.line + 1, start, end))
                elif isinstance(event, yaml.ScalarEvent) and event.style is None:
                    found[-1] = replace(found[-1], plain=event.value)
                is_key = not is_key
            depth -= isinstance(event, yaml.CollectionEndEvent)
            # A block's end is empty, and lies after the comments that follow it.
            if depth and (end > start or isinstance(event, yaml.ScalarEvent)):
                has_alias = found[-1].has_alias or isinstance(event, yaml.AliasEvent)
                found[-1] = replace(found[-1], end=start + len(text[start:end].rstrip()), has_alias=has_alias)
            depth += isinstance(event, yaml.CollectionStartEvent)
    return found


def changed(text: str, key: str, value: Any, spelling: str | None = None) -> str:
    """Returns the text in which the key reads as the value, or is gone for None. `spelling` is tried first.

    Each way to write it is read back, and only one that gives the wanted settings is returned.
    """
    others = {name: own for name, own in written_in(text).items() if name != key}
    wanted = others if value is None else others | {key: value}
    lines = [""] if value is None else [f"{key}: {form}" for form in _forms(value, spelling)]
    for result in _attempts(text, key, lines, others):
        with suppress(ConfigError):
            read = as_spelled(result)
            # To `==`, true is 1.
            if len(read) == len(wanted) and all(
                repr(own) == repr(wanted.get(key_of(k), ...)) for k, own in read.items()
            ):
                return result
    raise ConfigError(f"{value!r:.80} cannot be written into the YAML.", key)


def in_one_line(value: Any, style: str | None = None) -> str:
    options: dict[str, Any] = {"allow_unicode": True, "sort_keys": False, "width": float("inf")}
    return yaml.safe_dump([value], default_flow_style=True, default_style=style, **options).strip()[1:-1]


def line_of(key: str, value: Any) -> str:
    """Returns the plainest line that reads as that value, also between braces."""
    for form in _forms(value, None):
        with suppress(ConfigError):
            if repr(as_spelled(f"{{a: {form}}}")) == repr({"a": value}):
                return f"{key if key.isidentifier() else in_one_line(key, _QUOTE)}: {form}"
    raise ConfigError(f"{value!r:.80} cannot be written into the YAML.", key)


def _forms(value: Any, spelling: str | None) -> list[str]:
    bare = spelling or (value if isinstance(value, str) else "")
    forms = (bare, in_one_line(value), in_one_line(value, _QUOTE))
    return [form for form in forms if len(form.splitlines()) == 1]


def _attempts(text: str, key: str, lines: list[str], others: dict[str, Any]) -> Iterator[str]:
    """Yields the least changed texts first."""
    for line in lines:
        yield from _with_line(text, key, line)
    whole = {name: line_of(name, own) for name, own in others.items()}
    comments = re.findall(r"^[ \t]*(#.*?)\r?$", text, re.MULTILINE)
    for entry in reversed(entries(text)):  # the old value may be the anchor of others
        if entry.has_alias and entry.key in whole:
            text = text[: entry.start] + whole[entry.key] + text[entry.end :]
    for line in lines:
        yield from _with_line(text, key, line)
    for line in lines:  # as for a key that `<<` has merged in
        yield "".join(f"{one}\n" for one in (*comments, *whole.values(), line) if one)


def _with_line(text: str, key: str, line: str) -> Iterator[str]:
    found = entries(text)
    own = [entry for entry in found if entry.key == key]
    for entry in reversed(own[1:] if line else own):
        text = _without(text, entry)
    newline = "\r\n" if "\r\n" in text else "\n"
    if not line:
        yield text
    elif own:
        yield text[: own[0].start] + line + text[own[0].end :]
    else:
        indent = re.sub(r"[^ ]", "", text[: found[0].start].rpartition("\n")[2]) if found else ""
        after = [entry for entry in found if entry.key == _FOLLOWS.get(key)]
        for place in (*(entry.end for entry in after), len(text.rstrip()), *(entry.end for entry in found[-1:])):
            end = _line_end(text, place).start()
            yield (text[:end] + newline if end else "") + indent + line + (text[end:] or newline)
        for last in found[-1:]:  # between braces
            yield f"{text[: last.end]}, {line}{text[last.end :]}"


def _without(text: str, entry: Entry) -> str:
    """Removes its lines with their comment or, if it shares a line between braces, itself with its comma."""
    before, after = text[: entry.start], re.sub(r"^[ \t]*,[ \t]*", "", text[entry.end :])
    end = _line_end(after, 0)
    if before.rpartition("\n")[2].strip(" \ufeff") or after[: end.start()].strip()[:1] not in ("", "#"):
        return before + after
    return before.rstrip(" ") + after[end.end() :]


def _line_end(text: str, place: int) -> re.Match[str]:
    found = _LINE_END.search(text, place)
    assert found
    return found
