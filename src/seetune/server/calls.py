"""Calls of tools as a model writes them: how to read one, and the grammar that makes the model write one."""

import json
import re
from contextlib import suppress
from typing import Any, ClassVar, Protocol
from urllib.parse import unquote

from seetune.config.answer_schema import part_at
from seetune.core.conversation import Call
from seetune.core.errors import BadRow
from seetune.data.formats.message import as_json, parse_literal
from seetune.data.sources.json_values import parse_json
from seetune.families.chat.tools import call_style
from seetune.families.renderer import Renderer
from seetune.inference.json_grammar import literal
from seetune.server.errors import ApiError
from seetune.server.grammars import Grammar
from seetune.server.parameters import Function

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_UNREADABLE = (ValueError, BadRow)


class CallFormat(Protocol):
    """What stands between `OPEN` and `CLOSE`."""

    def read(self, text: str, functions: list[Function]) -> Call | None:
        """Returns None if the text is no call."""

    def rule(self, function: Function, grammar: Grammar) -> str:
        """Returns the right side of a rule for the calls of that function."""


class AsJson:
    """One JSON object with the name and the arguments, as Qwen2.5 and Qwen3 write it."""

    def read(self, text: str, functions: list[Function]) -> Call | None:
        with suppress(*_UNREADABLE):
            match parse_json(text):
                case {"name": str(name), **rest} if isinstance(arguments := rest.get("arguments", {}), dict):
                    return Call(name, as_json(arguments))
        return None

    def rule(self, function: Function, grammar: Grammar) -> str:
        start = literal(f'\n{{"name": {literal(function.name)}, "arguments":')
        schema = {"type": "object"} | (function.parameters or {"additionalProperties": False})
        end = literal("}\n")
        return f"{start} {_enforced(schema, function, grammar, {'type': 'object'})} {end}"


class AsTags:
    """A tag for the function and one for each argument, as Qwen3.5 writes them. Text has no quotes."""

    _END = "\n</parameter>\n"
    _FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>(.*)</function>\s*", re.DOTALL)
    _ARGUMENT = re.compile(r"\s*<parameter=([^<>\n]+)>\n?(.*?)\n?", re.DOTALL)
    _VALUES_OF: ClassVar[dict[str, list[Any]]] = {"boolean": [True, False], "null": [None]}
    _OF_TEXT = ("pattern", "format", "minLength", "maxLength")

    def read(self, text: str, functions: list[Function]) -> Call | None:
        if not (found := self._FUNCTION.fullmatch(text)):
            return None
        *pieces, rest = found[2].split("</parameter>")
        arguments = [one for one in map(self._ARGUMENT.fullmatch, pieces) if one]
        if rest.strip() or len(arguments) < len(pieces):
            return None
        root = next((function.parameters for function in functions if function.name == found[1]), {})
        values = {one[1]: self._value(one[2], _choices(_properties(root).get(one[1]), root)) for one in arguments}
        try:
            return Call(found[1], as_json(values))
        except BadRow:
            return None

    def _value(self, text: str, choices: list[dict[str, Any]]) -> Any:
        """The template prints numbers and switches as Python does, and only the schema tells them from text."""
        kinds = set().union(*map(_kinds, choices))
        if "null" in kinds and text in ("None", "null"):
            return None
        if "string" in kinds:
            return text
        with suppress(*_UNREADABLE):
            return parse_json(text)
        return values[0] if (values := parse_literal(f"[{text}]")) and len(values) == 1 else text

    def rule(self, function: Function, grammar: Grammar) -> str:
        root, members = function.parameters, []
        required = root["required"] if isinstance(root.get("required"), list) else []
        for name, schema in _properties(root).items():
            values = " | ".join(
                grammar.counted(self._written(one, function, grammar)) for one in _choices(schema, root)
            )
            start = literal(f"<parameter={name}>\n")
            members.append(f"({start} ({values})){'' if name in required else '?'}")
        return " ".join([literal(f"\n<function={function.name}>\n"), *members, literal("</function>\n")])

    def _written(self, schema: dict[str, Any], function: Function, grammar: Grammar) -> str:
        if listed := _listed(schema) or self._VALUES_OF.get(str(schema.get("type"))):
            return " | ".join(
                literal((as_json(one) if isinstance(one, dict | list) else str(one)) + self._END) for one in listed
            )
        if _kinds(schema) - {"string"}:
            shared = {key: value for key, value in function.parameters.items() if key in ("$defs", "definitions")}
            return f"{_enforced(schema | shared, function, grammar, {})} {literal(self._END)}"
        if function.strict and (keys := [key for key in self._OF_TEXT if key in schema]):
            text = f"this model does not quote text arguments, so {keys[0]} cannot be enforced. Remove it or strict."
            raise ApiError(text, "tools", "invalid_schema")
        return grammar.text_until(self._END)


def call_format(renderer: Renderer) -> CallFormat | None:
    """Returns the format in which training writes a call, if it is one of these."""
    tools = renderer.arranger.tools
    style = call_style(tools) if tools and not renderer.protected & {OPEN, CLOSE} else None
    return AsJson() if style == "json" else AsTags() if style == "xml" else None


def _enforced(schema: dict[str, Any], function: Function, grammar: Grammar, otherwise: dict[str, Any]) -> str:
    """Without `strict`, a schema that cannot be enforced is only a description."""
    try:
        return grammar.json(json.dumps(schema))
    except ApiError as error:
        if function.strict or error.code == "limit":
            raise
        return grammar.json(json.dumps(otherwise))


def _properties(root: dict[str, Any]) -> dict[str, Any]:
    return root["properties"] if isinstance(root.get("properties"), dict) else {}


def _listed(schema: dict[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else schema["enum"] if isinstance(schema.get("enum"), list) else []


def _kinds(schema: dict[str, Any]) -> set[str]:
    if listed := _listed(schema):
        return {"string" if isinstance(one, str) else "null" if one is None else "other" for one in listed}
    return {str(schema["type"])} if "type" in schema else set()


def _choices(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the alternatives of an argument's schema, each with one type at most."""

    def resolved(part: Any) -> dict[str, Any]:
        reference = part.get("$ref") if isinstance(part, dict) else None
        if isinstance(reference, str) and reference.startswith("#/"):
            part = part_at(root, unquote(reference))
        return part if isinstance(part, dict) else {}

    schema = resolved(schema)
    listed = schema.get("anyOf") or schema.get("oneOf")
    parts = map(resolved, listed) if isinstance(listed, list) else [schema]
    by_type = (
        [one | {"type": kind} for kind in one["type"]] if isinstance(one.get("type"), list) else [one] for one in parts
    )
    return [one for some in by_type for one in some] or [{}]
