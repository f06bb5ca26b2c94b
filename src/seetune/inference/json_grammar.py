"""A JSON Schema as a grammar of llguidance, in which an object's keys may come in any order.

llguidance's own translation fixes their order, which would push a tuned model away from the answers that it has
learned. So plain objects, and the arrays, choices and references that lead to them, are written here. All else is left
to llguidance.
"""

import json
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from llguidance import LLMatcher

from seetune.config.answer_schema import part_at, texts_under

SPACE = r"[ \t]{1,4}|[ \t]?(\r?\n){1,2}[ \t]{0,40}"
"""What may stand between two signs. It is enough for an indented answer, and it ends."""
MOST_KEYS = 64
"""llguidance gives a rule this many bits, and each key that has been written takes one."""
_KEY = r'"([^"\\\x00-\x1F]|\\["\\bfnrt])*"'
"""Each name has only one such spelling, so a further key cannot be a listed one in disguise."""
_OPTIONS = {"x-guidance": {"whitespace_pattern": SPACE, "json_allow_general_unicode_escapes": True}}
_OF_OBJECTS = {"properties", "required", "additionalProperties"}
_OF_ARRAYS = {"items", "minItems", "maxItems"}
_DEMANDS = {
    *(*_OF_OBJECTS, *_OF_ARRAYS, "type", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"),
    *("patternProperties", "minProperties", "maxProperties", "prefixItems", "additionalItems"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("not", "if", "contains", "uniqueItems", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
}
"""The keywords that demand something of a value. llguidance refuses those that it cannot enforce."""
_EMPTY_OBJECT = '"{" SPACE? "}"'
_COPY = "#/$defs/root"
"""Where a part that is left to llguidance finds the whole schema, if it refers to it."""
MOST_COPIED = 2_000_000
"""The characters of all those copies. Beyond that, the whole schema is left to llguidance."""


class Around(NamedTuple):
    """The marks around a thought."""

    start: str
    end: str


def grammar_of(schema_text: str, thought: Around | None) -> str:
    """Returns the grammar of a whole answer. With `thought`, it may begin with a thought between those marks."""
    schema = json.loads(schema_text)
    # Forcing would allow only one way to cut a known text into tokens, and the model may have learned another.
    head = ['%llguidance {"no_forcing": true}', f"SPACE: /{SPACE}/", f"KEY: /{_KEY}/", 'comma: "," SPACE?']
    if thought:
        start, end = (literal(mark.strip()) for mark in (thought.start, thought.end))
        head += ["start: SPACE? (thought SPACE?)? answer SPACE?", f"thought[lazy]: {start} /(?s:.*)/ {end}"]
    else:
        head.append("start: SPACE? answer SPACE?")
    # Under an $id of its own, a part's references start there.
    inner_ids = [name for name in texts_under("$id", list(schema.values())) if not name.startswith("#")]
    if not (inner_ids and any(texts_under("$ref", schema))):
        with suppress(RecursionError, OverflowError):  # from hundreds of references
            rules = _Rules(schema)
            grammar = "\n".join([*head, f"answer: {rules.name_of('')}", *rules.lines])
            if not LLMatcher.validate_grammar(grammar):  # it fails for an optional part that nothing can satisfy
                return grammar
    return "\n".join([*head, f"answer: %json {json.dumps(schema | _OPTIONS)}"])


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _spellings(name: str) -> str:
    """A model writes a key with or without escapes, as its training rows did."""
    return " | ".join(map(literal, dict.fromkeys([literal(name), json.dumps(name)])))


class _Rules:
    """The rules for the parts of one schema. A part is known by its JSON Pointer."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._names: dict[str, str] = {}
        self._copied = 0
        self.lines: list[str] = []

    def name_of(self, pointer: str) -> str:
        if pointer not in self._names:
            name = self._names[pointer] = f"part_{len(self._names)}"
            body = self._body(pointer, name)
            self.lines.append(f"{name}: {body}")
        return self._names[pointer]

    def _body(self, pointer: str, name: str) -> str:
        part = part_at(self._root, pointer)
        demands = _DEMANDS.intersection(part) if isinstance(part, dict) else set()
        if demands == {"$ref"} and part["$ref"][:2] in ("#", "#/"):
            return self.name_of(unquote(part["$ref"][1:]))
        # llguidance has refused a oneOf whose choices may overlap.
        if demands in ({"anyOf"}, {"oneOf"}) or (demands == {"allOf"} and len(part["allOf"]) == 1):
            (keyword,) = demands
            return " | ".join(self.name_of(f"{pointer}/{keyword}/{number}") for number in range(len(part[keyword])))
        if demands and demands <= {"type", *_OF_OBJECTS, *_OF_ARRAYS} and not isinstance(part.get("items"), list):
            kinds = part.get("type", "object" if demands & _OF_OBJECTS else "array")
            listed = dict.fromkeys([kinds] if isinstance(kinds, str) else kinds)
            if "object" not in listed or len({*part.get("properties", ()), *part.get("required", ())}) <= MOST_KEYS:
                return " | ".join(self._of_type(kind, pointer, name) for kind in listed)
        if any(texts_under("$ref", part)):
            copy = json.dumps(self._root)
            self._copied += len(copy)
            if self._copied > MOST_COPIED:
                raise OverflowError
            moved = json.loads(copy.replace('"$ref": "#', f'"$ref": "{_COPY}'))
            part = {"$ref": _COPY + quote(pointer), "$defs": {"root": moved}}
        return self._left_to_llguidance(part)

    def _left_to_llguidance(self, part: Any) -> str:
        whole = part if isinstance(part, dict) else {"allOf": [part]}
        return f"%json {json.dumps(whole | _OPTIONS)}"

    def _of_type(self, kind: str, pointer: str, name: str) -> str:
        if kind == "object":
            return self._object(pointer, name)
        return self._array(pointer) if kind == "array" else self._left_to_llguidance({"type": kind})

    def _array(self, pointer: str) -> str:
        part = part_at(self._root, pointer)
        fewest, most = int(part.get("minItems", 0)), part.get("maxItems")
        if most is not None and most < max(fewest, 1):
            return self._left_to_llguidance({"type": "array", "minItems": fewest, "maxItems": most})
        item = f"SPACE? {self.name_of(f'{pointer}/items')} SPACE?"
        further = f"{{{max(fewest - 1, 0)},{'' if most is None else int(most) - 1}}}"
        items = item if most == 1 else f'{item} ("," {item}){further}'
        return f'"[" {items} "]"' if fewest else f'"[" ({items} | SPACE?) "]"'

    def _object(self, pointer: str, name: str) -> str:
        """The parameter of its two rules has a bit for each listed key that has been written, the required first."""
        part, other = part_at(self._root, pointer), f"{pointer}/additionalProperties"
        required, properties = list(dict.fromkeys(part.get("required", ()))), part.get("properties", {})
        named = list(dict.fromkeys([*required, *properties]))
        keys = [key for key in named if key in required or properties[key] is not False]
        members = []
        for bit, key in enumerate(keys):
            place = f"{pointer}/properties/{key.replace('~', '~0').replace('/', '~1')}" if key in properties else other
            self.lines.append(f'{name}_{bit}: ({_spellings(key)}) SPACE? ":" {self._spaced(place)}')
            members.append(f"{name}_{bit} {name}_rest::set_bit({bit}) %if bit_clear({bit})")
        is_open = part_at(self._root, other) is not False
        if is_open:
            unlisted = f" & ~({' | '.join(map(_spellings, named))})" if named else ""
            self.lines.append(f"{name.upper()}_KEY: KEY{unlisted}")
            self.lines.append(f'{name}_other: {name.upper()}_KEY SPACE? ":" {self._spaced(other)}')
            members.append(f"{name}_other {name}_rest::_")
        if not members:
            return _EMPTY_OBJECT
        if_complete = f" %if is_ones([0:{len(required)}])" if required else ""
        if_keys_are_left = "" if is_open else f" %if not(is_ones([0:{len(keys)}]))"
        self.lines.append(f"{name}_member::_ : {' | '.join(members)}")
        self.lines.append(f'{name}_rest::_ : "}}"{if_complete} | comma {name}_member::_{if_keys_are_left}')
        filled = f'"{{" SPACE? {name}_member::0x0'
        return filled if required else f"{filled} | {_EMPTY_OBJECT}"

    def _spaced(self, pointer: str) -> str:
        return f"SPACE? {self.name_of(pointer)} SPACE?"
