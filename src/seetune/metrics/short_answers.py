"""The scores of visual question answering, whose answers are a word or a number."""

import math
import re
import unicodedata
from collections.abc import Sequence

from seetune.metrics.text import words

ANNOTATORS = 10
RELAXED_TOLERANCE = 0.05
_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_DIGITS = {word: str(number) for number, word in enumerate(_NUMBER_WORDS)}
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")


def normalized(text: str) -> tuple[str, ...]:
    """Returns the words without letter case, punctuation or articles, and with digits for the numbers up to ten."""
    plain = _THOUSANDS.sub("", re.sub("['\u2019]", "", unicodedata.normalize("NFC", text)))
    found = words(plain)
    # An article stands before a word. Alone or last, "A" may be an option or a class.
    kept = (word for n, word in enumerate(found, 1) if word not in ("a", "an", "the") or n == len(found))
    return tuple(_DIGITS.get(word, word) for word in kept)


def vqa_accuracy(answer: str, labels: Sequence[str]) -> float:
    """With the answers of several annotators, three of them must agree for a full score. Otherwise any label does."""
    said = normalized(answer)
    matches = [said == normalized(label) for label in labels]
    are_votes = len(labels) >= ANNOTATORS or len(labels) > max(len(set(labels)), 3)
    if not are_votes:
        return float(any(matches))
    agreeing = sum(matches)
    return sum(min((agreeing - left_out) / 3, 1) for left_out in matches) / len(matches)


def relaxed_accuracy(answer: str, label: str) -> float:
    """A number may be 5% off, as in ChartQA. Other answers must be equal but for their letter case."""
    said, meant = _number(answer), _number(label)
    if said is None or meant is None:
        return float(answer.casefold() == label.casefold())
    return float(abs(said - meant) <= RELAXED_TOLERANCE * abs(meant) * (1 + 1e-9))


def _number(text: str) -> float | None:
    try:
        number = float(_THOUSANDS.sub("", text).removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None
    return number if math.isfinite(number) else None
