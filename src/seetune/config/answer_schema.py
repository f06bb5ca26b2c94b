"""The value of `json_schema`. It is the schema's own text, so a stored run needs no file and names no folder."""

import json
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import unquote

from pydantic import BeforeValidator, WithJsonSchema

from seetune.core.folders import require_readable
from seetune.core.text import Undecodable, read_text

MAX_BYTES = 1_000_000
MAX_DEPTH = 1000
"""The levels of a schema, with each `$ref` followed. From about twice as many, llguidance overflows its stack."""
_SAY_SOMETHING = {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}


def texts_under(key: str, value: Any) -> Iterator[str]:
    """Yields each text that has this key, at any depth."""
    if isinstance(value, dict) and isinstance(value.get(key), str):
        yield value[key]
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from texts_under(key, inner)


def part_at(schema: Any, pointer: str) -> Any:
    """Returns the part that a JSON Pointer names. One that is not written allows everything."""
    part = schema
    for step in pointer.split("/")[1:]:
        if isinstance(part, list) and step.isdecimal() and int(step) < len(part):
            part = part[int(step)]
        else:
            part = part.get(step.replace("~1", "/").replace("~0", "~"), {}) if isinstance(part, dict) else {}
    return part


def _depth(schema: dict[str, Any]) -> int:
    """Like llguidance, it follows each reference once, and reaches a definition only by a reference."""
    pending: list[tuple[Any, int]] = [(schema | {"$defs": {}, "definitions": {}}, 1)]
    followed, deepest = set(), 0
    while pending:
        part, depth = pending.pop()
        deepest = max(deepest, depth)
        inner = list(part.values() if isinstance(part, dict) else part)
        if isinstance(part, dict) and isinstance(place := part.get("$ref"), str) and place not in followed:
            followed.add(place)
            inner.append(part_at(schema, unquote(place)) if "/" in place else None)
        pending += [(one, depth + 1) for one in reversed(inner) if isinstance(one, dict | list)]
    return deepest


def _schema_text(given: Any) -> str:
    """Takes a file, a mapping or JSON text."""
    try:
        if not isinstance(given, str):
            return checked_schema(json.dumps(given))
        return checked_schema(given if given.lstrip().startswith("{") else _read(Path(given).expanduser()))
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error}). Check its quotes, commas and brackets") from None
    except RecursionError:
        raise ValueError("it is nested too deeply. Name its inner parts under $defs") from None


def _read(path: Path) -> str:
    require_readable(path, "json_schema")
    try:
        if not path.is_file():
            raise ValueError("there is no such file. Name a file that holds a JSON Schema")
        if path.stat().st_size > MAX_BYTES:
            raise ValueError("it is above the limit of 1 MB for a schema")
        return read_text(path)
    except OSError as error:
        raise ValueError(f"it cannot be read: {error.strerror}") from None
    except Undecodable:
        raise ValueError("it is not UTF-8 text. Save it as UTF-8") from None


@lru_cache(maxsize=8)
def checked_schema(text: str) -> str:
    from llguidance import LLMatcher  # only here, since few runs need it

    schema = json.loads(text)
    # Unknown keywords mean nothing, so an example of an answer would be a schema that allows everything.
    if not isinstance(schema, dict) or (schema and _SAY_SOMETHING.isdisjoint(schema)):
        raise ValueError('it is no JSON Schema. Begin it as in {"type": "object", "properties": {...}}')
    if "x-guidance" in schema:
        raise ValueError("x-guidance is not read, since seetune sets llguidance's options. Remove it")
    if outside := [place for place in texts_under("$ref", schema) if not place.startswith("#")]:
        raise ValueError(f"the $ref {outside[0]!r:.200} leaves the file, and nothing is fetched. Copy it under $defs")
    if _depth(schema) > MAX_DEPTH:
        raise ValueError(f"its chain of $ref is above the limit of {MAX_DEPTH:,} levels. Shorten it")
    compact = json.dumps(schema, ensure_ascii=False, allow_nan=False)
    failed, messages = LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_json_schema(compact))
    if failed or messages:
        reason = " ".join(messages[0].split()).partition(". Enable ")[0].rstrip(".")
        raise ValueError(f"answers cannot be held to it: {reason:.300}. Correct or remove that part")
    return compact


def asks_for_structure(text: str) -> bool:
    """Returns whether every answer under this schema is an object or a list, which its first sign tells."""
    from llguidance import LLMatcher, LLTokenizer

    matcher = LLMatcher(LLTokenizer("byte"), LLMatcher.grammar_from_json_schema(text), log_level=0)
    return not any(matcher.validate_tokens([sign]) for sign in b'"-0123456789tfn')


SchemaText = Annotated[str, BeforeValidator(_schema_text), WithJsonSchema({"type": ["string", "object"]})]
