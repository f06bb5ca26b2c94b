"""How well the boxes of an answer cover those of its label, class by class."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import regex

from seetune.core.written_boxes import boxes_in

_NUMBER = r"\s*+-?[\d.]++\s*+"
# Also those with swapped corners, too few or too many numbers, or no end.
_ATTEMPT = re.compile(rf"\({_NUMBER},{_NUMBER}\),\s*\({_NUMBER},{_NUMBER}\)?|\[{_NUMBER}(?:,{_NUMBER}){{2,}}\]?")
_REFERENCE = re.compile(r"(?:<ref>|<\|object_ref_start\|>)(.*?)(?:</ref>|<\|object_ref_end\|>)", re.DOTALL)
_FIELD = re.compile(r"""["'](\w+)["']\s*:\s*("(?:[^"\\]|\\.)*+"|'[^']*+'|[\w.]+)""")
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
_ITEM_NUMBER = re.compile(r"^[ \t]*\d+[.)](?=\s)", re.MULTILINE)


class _Found(NamedTuple):
    corners: list[float] | None
    """None if it is malformed."""
    written: str
    kind: tuple[str, ...]
    """The words of its class. It is empty if the text names none."""


def best_box_iou(answer: str, labels: Sequence[str]) -> float | None:
    """Returns the best overlap with any label, or None if it is right to give no box and the answer gives none."""
    overlaps = [box_iou(answer, label) for label in labels]
    if None in overlaps and not any(overlaps):
        return None
    return max(overlap or 0.0 for overlap in overlaps)


def box_iou(answer: str, label: str) -> float | None:
    """Returns the mean IoU of the best matching. A box that is missing, extra, malformed or of another class is 0.

    None if neither text has a box, since a right answer to a question of another kind says nothing about boxes.
    """
    from scipy.optimize import linear_sum_assignment  # only here, since its import takes a while

    in_label = _boxes(label)
    wanted = [box for box in in_label if box.corners]
    excused = {box.written for box in in_label if not box.corners}
    found = [box for box in _boxes(answer) if box.written not in excused]
    if not wanted:  # a list of numbers is then a box only if it has four
        return 0.0 if any(box.written.count(",") == 3 for box in found) else None
    if not found:
        return 0.0
    overlaps = [[_overlap(one, other) for other in wanted] for one in found]
    matches = zip(*linear_sum_assignment(overlaps, maximize=True), strict=True)
    return sum(overlaps[row][column] for row, column in matches) / max(len(found), len(wanted))


def _overlap(found: _Found, wanted: _Found) -> float:
    # torchvision has this too, but scoring must not need torch.
    def area(box: Sequence[float]) -> float:
        return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)

    one, other = found.corners, wanted.corners
    if not (one and other) or (wanted.kind and _core(wanted.kind) != _core(found.kind)):
        return 0.0
    common = area([*map(max, one[:2], other[:2]), *map(min, one[2:], other[2:])])
    return common / (area(one) + area(other) - common)


def _core(kind: tuple[str, ...]) -> tuple[str, ...]:
    return _without_fillers(kind) or kind


def _boxes(text: str) -> list[_Found]:
    sound = {(box.start, box.end): box.corners for box in boxes_in(text)}
    starts = {start for start, _ in sound}
    spans = sorted([*sound, *(match.span() for match in _ATTEMPT.finditer(text) if match.start() not in starts)])
    kinds = _classes(text, spans)
    return [
        _Found(sound.get(span), "".join(text[slice(*span)].split()), kind)
        for span, kind in zip(spans, kinds, strict=True)
    ]


def _classes(text: str, spans: list[tuple[int, int]]) -> list[tuple[str, ...]]:
    """A box has the class in its JSON object, or else the last one that is named before it.

    If nothing names the first box and words follow the last, each class stands after its box. That is also so under a
    heading, if it holds within the lines of those two boxes.
    """
    if not spans:
        return []
    text = _ITEM_NUMBER.sub(lambda number: " " * len(number[0]), text)
    borders = [0, *(border for span in spans for border in span), len(text)]
    gaps = [text[start:end] for start, end in zip(borders[::2], borders[1::2], strict=True)]
    ends = (gaps[0], gaps[-1]), (gaps[0].rpartition("\n")[2], gaps[-1].partition("\n")[0])
    follow = any(not _named_in(before, -1) and _named_in(after, 0) for before, after in ends)
    named = [_named_in(gap, 0) for gap in gaps[:0:-1]] if follow else [_named_in(gap, -1) for gap in gaps[:-1]]
    for number in range(1, len(named)):
        named[number] = named[number] or named[number - 1]
    beside = named[::-1] if follow else named
    return [_in_object(text, span) or kind for span, kind in zip(spans, beside, strict=True)]


def _in_object(text: str, span: tuple[int, int]) -> tuple[str, ...]:
    """From a field with a usual name, or else from all that hold text. The JSON need not be whole."""
    start, end = text.rfind("{", 0, span[0]), text.find("}", span[1])
    if start <= text.rfind("}", 0, span[0]):
        return ()
    fields = _FIELD.findall(text[start : end if end >= 0 else None])
    values = [value for key, value in fields if _CLASS_KEY.fullmatch(key)]
    values = values or [value for _, value in fields if value[0] in "\"'"]
    return tuple(word for value in sorted(map(_unescaped, values)) for word in _words(value))


def _unescaped(value: str) -> str:
    return re.sub(r"\\u([0-9a-fA-F]{4})", lambda match: chr(int(match[1], 16)), value)


def _named_in(gap: str, sentence: int) -> tuple[str, ...]:
    """By Qwen's reference tokens, or else by the words of the first or last sentence that has any."""
    if references := _REFERENCE.findall(gap):
        return _words(references[sentence])
    sentences = list(filter(None, map(_class_in, _SENTENCE_END.split(gap))))
    return sentences[sentence] if sentences else ()


def _class_in(sentence: str) -> tuple[str, ...]:
    alone = _FILLER_AS_CLASS.fullmatch(sentence)
    return _words(alone[1]) if alone else _without_fillers(_words(sentence))


def _words(text: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(unicodedata.normalize("NFC", _MARKUP.sub(" ", text).casefold())))


def _without_fillers(words: tuple[str, ...]) -> tuple[str, ...]:
    # An article stands before a word. Alone, "A" may be a class.
    return tuple(w for n, w in enumerate(words, 1) if w not in _FILLERS and (w not in ("a", "an") or n == len(words)))
