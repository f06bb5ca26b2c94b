"""The boxes that an answer gives or tries to give, each with the class that it names."""

import json
import re
from functools import lru_cache
from typing import NamedTuple

import regex

from seetune.core.written_boxes import boxes_in

_NUMBER = r"\s*+-?[\d.]++\s*+"
# Also those with swapped corners, too few or too many numbers, or no end.
_ATTEMPT = re.compile(rf"\({_NUMBER},{_NUMBER}\),\s*\({_NUMBER},{_NUMBER}\)?|\[{_NUMBER}(?:,{_NUMBER}){{2,}}\]?")
_LOCATIONS = re.compile(r"(?:<loc\d{4}>){1,4}")
_AFTER_LOCATIONS = re.compile(r"(?:\s|<seg\d+>)*+(.*)")
_OPENS_REFERENCE = r"<ref>|<\|object_ref_start\|>"
_REFERENCE = re.compile(
    rf"(?:{_OPENS_REFERENCE})((?:(?!{_OPENS_REFERENCE}).)*?)(?:</ref>|<\|object_ref_end\|>)", re.DOTALL
)
_STRING = r'"(?:[^"\\]|\\.)*+"'
_FIELD = re.compile(rf"""["'](\w+)["']\s*:\s*({_STRING}|'[^']*+'|[\w.]+)""")
_CLASS_KEY = re.compile(r"(label|class|category|name|type)(_name|_id)?", re.IGNORECASE)
_MARKUP = re.compile(r"</?\|?\w+\|?>|```\w*")
_SENTENCE_END = re.compile(r"[.!?](?:\s|$)|[\n。]")
_WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+(?:[+#]|-(?!\w))*")
_FILLERS = {
    *("also", "and", "another", "are", "at", "be", "by", "can", "here", "in", "is", "it", "its", "of", "on", "the"),
    *("there", "these", "they", "this", "within", "和", "以及"),
    *("2d", "bbox", "bounding", "box", "boxes", "coordinates", "found", "image", "located", "location", "picture"),
}
"""Words around a class that do not change it."""
_FILLER_AS_CLASS = re.compile(r"[\s,;:*-]*(?:and )?(box|can|image|picture)[\s,;:*-]*", re.IGNORECASE)
"""When it is all that stands beside a box."""
_ITEM_MARK = re.compile(r"^[ \t]*(?:\d+[.)](?=\s)|[-*•](?= +[^\s\[]))", re.MULTILINE)
_PROSE = re.compile(r"\s(?:is|are)\b|(?:\sat|[:=*])$|^[\[{]", re.IGNORECASE)
_LINE_END = re.compile(r"[ \t\r]*(?:\n|$)")


class WrittenObject(NamedTuple):
    """A box in a text, with its class."""

    corners: list[float] | None
    """Its numbers in the order of the text, or None if it is malformed."""
    start: int
    end: int
    label: str
    """As it is written. It is empty if the text names no class."""


def objects_in(text: str) -> list[WrittenObject]:
    """Returns the boxes in order. The text may be prose, JSON or any family's format, and may be cut off."""
    sound = {(box.start, box.end): box.corners for box in boxes_in(text)}
    starts = {start for start, _ in sound}
    spans = sorted([*sound, *(match.span() for match in _ATTEMPT.finditer(text) if match.start() not in starts)])
    labels = _classes(text, spans)
    found = [WrittenObject(sound.get(span), *span, label) for span, label in zip(spans, labels, strict=True)]
    return sorted(found + _located(text), key=lambda one: one.start)


@lru_cache(maxsize=4096)
def for_a_line(label: str) -> str:
    """Quotes a class that would be taken for prose or a list's item, such as `1. Healthy`, so that it is read back."""
    if [one.label for one in objects_in(f"{label} [1, 2, 3, 4]")] == [label]:
        return label
    return json.dumps(label, ensure_ascii=False)


def class_words(label: str) -> tuple[str, ...]:
    """Returns the words that tell a class from others, in lower case."""
    words = list(_WORD.finditer(_MARKUP.sub(" ", label)))
    return tuple(word[0].casefold() for word in _without_fillers(words) or words)


def _located(text: str) -> list[WrittenObject]:
    """PaliGemma's boxes, each with its class after it."""
    matches = list(_LOCATIONS.finditer(text))
    found = []
    for match, end in zip(matches, [*(one.start() for one in matches[1:]), len(text)], strict=False):
        values = [float(number) for number in re.findall(r"\d+", match[0])]
        is_sound = len(values) == 4 and values[0] < values[2] and values[1] < values[3]
        label = _AFTER_LOCATIONS.match(text[match.end() : end])
        found.append(WrittenObject(values if is_sound else None, *match.span(), label[1].rstrip(" ;") if label else ""))
    return found


def _classes(text: str, spans: list[tuple[int, int]]) -> list[str]:
    """A box has the class in its JSON object, or else the last one that is named before it.

    If nothing names the first box and words follow the last, each class stands after its box. That is also so under a
    heading, if it holds within the lines of those two boxes.
    """
    if not spans:
        return []
    text = _blanked(_ITEM_MARK, text)
    borders = [0, *(border for span in spans for border in span), len(text)]
    gaps = [text[start:end] for start, end in zip(borders[::2], borders[1::2], strict=True)]
    lines = [_on_own_line(text, span, earliest) for span, earliest in zip(spans, borders[::2], strict=False)]
    ends = (gaps[0], gaps[-1]), (gaps[0].rpartition("\n")[2], gaps[-1].partition("\n")[0])
    follow = not lines[0] and any(not _named_in(before, -1) and _named_in(after, 0) for before, after in ends)
    if follow:
        named = [_named_in(gap, 0) for gap in gaps[:0:-1]]
    else:
        named = [line or _named_in(gap, -1) for line, gap in zip(lines, gaps, strict=False)]
    for number in range(1, len(named)):
        named[number] = named[number] or named[number - 1]
    without_fields = _blanked(_FIELD, text)  # a class may have braces
    objects = [_object_around(without_fields, span) for span in spans]
    of_object = {own: _class_of_object(text[own[0] : own[1]]) for own in set(objects) if own}  # one may hold many boxes
    in_json = [of_object[own] if own else None for own in objects]
    # Among objects that name their class, one that is cut off before its own must not get its neighbour's.
    has_fields = any(in_json)
    return [
        field if field is not None and has_fields else label
        for field, label in zip(in_json, named[::-1] if follow else named, strict=True)
    ]


def _blanked(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub(lambda match: " " * len(match[0]), text)


def _on_own_line(text: str, span: tuple[int, int], earliest: int) -> str:
    """In a line such as `can of beer [1, 2, 3, 4]`, every word belongs to the class."""
    _, line_break, before = text[earliest : span[0]].rpartition("\n")
    if (earliest and not line_break) or not before.endswith(" ") or not _LINE_END.match(text, span[1]):
        return ""
    before = before.strip()
    if re.fullmatch(_STRING, before):
        return _unquoted(before)
    return "" if _PROSE.search(before) or _REFERENCE.search(before) else before


def _object_around(without_fields: str, span: tuple[int, int]) -> tuple[int, int] | None:
    """Returns where the box's JSON object starts and ends. It need not be whole."""
    start, end = without_fields.rfind("{", 0, span[0]), without_fields.find("}", span[1])
    if start <= without_fields.rfind("}", 0, span[0]):
        return None
    return start, end if end >= 0 else len(without_fields)


def _class_of_object(text: str) -> str:
    """From a field with a usual name, or else from all that hold text."""
    fields = _FIELD.findall(text)
    values = [value for key, value in fields if _CLASS_KEY.fullmatch(key)]
    values = values or [value for _, value in fields if value[0] in "\"'" and not _ATTEMPT.search(value)]
    return " ".join(sorted(map(_unquoted, values)))


def _unquoted(value: str) -> str:
    if value[0] != '"':
        return value.strip("'")
    try:  # half of a surrogate pair could not be stored or printed
        return json.loads(value, strict=False).encode(errors="replace").decode()
    except ValueError:
        return value[1:-1]


def _named_in(gap: str, sentence: int) -> str:
    """By Qwen's reference tokens, or else by the words of the first or last sentence that has any."""
    if references := _REFERENCE.findall(gap):
        return references[sentence].strip()
    sentences = list(filter(None, map(_class_in, _SENTENCE_END.split(gap))))
    return sentences[sentence] if sentences else ""


def _class_in(sentence: str) -> str:
    if alone := _FILLER_AS_CLASS.fullmatch(sentence):
        return alone[1]
    sentence = _MARKUP.sub(" ", sentence)
    words = _without_fillers(list(_WORD.finditer(sentence)))
    return sentence[words[0].start() : words[-1].end()] if words else ""


def _without_fillers(words: list[regex.Match[str]]) -> list[regex.Match[str]]:
    # An article stands before a word. Alone, "A" may be a class.
    return [
        word
        for word in words
        if word[0].casefold() not in _FILLERS and (word[0].casefold() not in ("a", "an") or word is words[-1])
    ]
