"""How near an answer is to its label."""

import math
import runpy
import sys
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from statistics import fmean
from typing import Any

import regex
from rapidfuzz.distance import LCSseq, Levenshtein

from seetune.core.answers import Answer
from seetune.core.errors import ConfigError
from seetune.inference.box_overlap import box_iou

GENERATED = ("exact_match", "anls", "cer", "bleu-4", "rouge-1", "rouge-2", "rouge-l", "box_iou", "stop_rate")
ANLS_THRESHOLD = 0.5
# These scripts are written without spaces, so each of their characters, with its marks, counts as a word.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\u30fc]"
_LETTER = rf"[[\p{{L}}\p{{N}}]--{_UNSPACED}][\p{{M}}\u200c\u200d]*"
_WORD = regex.compile(
    rf"""
    </?\|?\w+\|?>                                               # a model's tag
    | (?: (?<![\w)]) -? (?:\.(?=\d))? (?=\d) )?                 # a number's sign
      (?:{_LETTER})+ (?: (?<=\d) \p{{P}} (?=\d) (?:{_LETTER})+ )*  # a word, or a number with its separators
    | [{_UNSPACED}--\p{{P}}] \p{{M}}*
    | [\p{{S}}%\#&@/‰--`] \p{{M}}*                               # signs that carry meaning
    | (?<=\w) - (?!\w) | (?<=\d\x20) - (?=\x20\d)               # as in "A-" and "3 - 2"
    """,
    regex.VERBOSE | regex.VERSION1,
)

Metric = Callable[[str, str], float]


def score(answer: str, label: str, accepted: Sequence[str] = ()) -> dict[str, float]:
    """BLEU and ROUGE run to 100, as in LLaMA-Factory, and the others to 1. `cer` has no upper limit.

    Each score is the best against the label or an accepted answer. BLEU takes them all as its references.
    """
    answer, *labels = (unicodedata.normalize("NFC", text) for text in (answer, label, *accepted))
    each = [_against(answer, one) for one in labels]
    scores = {name: (min if name == "cer" else max)(one[name] for one in each) for name in each[0]}
    said, *meant = (" ".join(_words(text)) for text in (answer, *labels))
    scores["bleu-4"] = min(_bleu().sentence_score(said, meant).score, 100.0)
    overlaps = [box_iou(answer, one) for one in labels]
    if None not in overlaps or any(overlaps):  # else no box is a right answer, and none was given
        scores["box_iou"] = max(overlap or 0.0 for overlap in overlaps)
    return {name: scores[name] for name in GENERATED if name in scores}


def _against(answer: str, label: str) -> dict[str, float]:
    distance = Levenshtein.normalized_distance(*(" ".join(text.casefold().split()) for text in (answer, label)))
    said, meant = _words(answer), _words(label)
    return {
        "exact_match": float(answer == label),
        "anls": 1 - distance if distance < ANLS_THRESHOLD else 0.0,
        "cer": Levenshtein.distance(answer, label) / max(len(label), 1),
        "rouge-1": _rouge(said, meant, 1),
        "rouge-2": _rouge(said, meant, 2),
        "rouge-l": 200 * LCSseq.similarity(said, meant) / max(len(said) + len(meant), 1),
    }


def _words(text: str) -> list[str]:
    """A text without any, such as "?", is compared whole."""
    return _WORD.findall(text.casefold().replace("\u2212", "-")) or text.split()


@cache
def _bleu() -> Any:
    from sacrebleu import BLEU  # only here, since training has no use for it

    return BLEU(tokenize="none", effective_order=True)


def _rouge(said: list[str], meant: list[str], size: int) -> float:
    one, other = (Counter(zip(*(words[n:] for n in range(size)), strict=False)) for words in (said, meant))
    if total := one.total() + other.total():
        return 200 * (one & other).total() / total
    return 100.0 * (said == meant != [])


def summary(answers: Sequence[Answer]) -> dict[str, float]:
    """Means over the rows that have each score. For `cer`, a row weighs as much as its label is long."""
    names = dict.fromkeys(name for answer in answers for name in answer.scores)
    means = {name: fmean(answer.scores[name] for answer in answers if name in answer.scores) for name in names}
    if answers:
        means["cer"] = fmean([one.scores["cer"] for one in answers], [max(len(one.label), 1) for one in answers])
    return means


def custom_metrics(written: str | None) -> dict[str, Metric]:
    """The user's function by its name, wrapped so that its faults are explained."""
    if not written:
        return {}
    place, _, name = written.rpartition(":")
    if not place or name in (*GENERATED, "loss"):
        raise ConfigError(f"custom_metric: '{written}' must be file.py:function or module:function, with a new name.")
    try:
        found = _loaded(place)
    except Exception as error:  # it is the user's code
        raise ConfigError(f"custom_metric: cannot load {place}: {type(error).__name__}: {error}") from None
    if not callable(function := found.get(name)):
        raise ConfigError(f"custom_metric: {place} has no function {name}. Write `def {name}(answer, label):`.")

    def metric(answer: str, label: str) -> float:
        try:
            value = function(answer, label)
        except Exception as error:
            raise ConfigError(f"custom_metric: {name} raised {type(error).__name__}: {error}") from None
        with suppress(TypeError, ValueError):
            if not isinstance(value, str) and math.isfinite(value):
                return float(value)
        raise ConfigError(f"custom_metric: {name} returned {value!r:.60}, where a finite number is needed")

    return {name: metric}


def metric_file(written: str | None) -> Path | None:
    """Where the function of a `custom_metric` that has been loaded is written."""
    place = (written or "").rpartition(":")[0]
    file = place if place.endswith(".py") else getattr(sys.modules.get(place), "__file__", None)
    return Path(file).expanduser() if file and Path(file).expanduser().is_file() else None


def _loaded(place: str) -> dict[str, Any]:
    sys.path.append("")  # the working directory, as under `python -m`
    try:
        return runpy.run_path(str(Path(place).expanduser())) if place.endswith(".py") else vars(import_module(place))
    finally:
        sys.path.pop()
