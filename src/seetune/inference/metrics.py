"""How near an answer is to its label."""

import math
import re
import runpy
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from statistics import fmean
from typing import Any

from rapidfuzz.distance import LCSseq, Levenshtein
from scipy.optimize import linear_sum_assignment

from seetune.core.answers import Answer
from seetune.core.errors import ConfigError
from seetune.data.boxes import boxes_in

GENERATED = ("exact_match", "anls", "cer", "bleu-4", "rouge-1", "rouge-2", "rouge-l", "box_iou", "stop_rate")
ANLS_THRESHOLD = 0.5
# Han, kana and Thai are written without spaces, so each of their characters counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")

Metric = Callable[[str, str], float]


def score(answer: str, label: str) -> dict[str, float]:
    """BLEU and ROUGE run to 100, as in LLaMA-Factory, and the others to 1. `cer` has no upper limit."""
    distance = Levenshtein.normalized_distance(*(" ".join(text.casefold().split()) for text in (answer, label)))
    # Texts without any word, such as "+", are compared whole.
    said, meant = (_WORD.findall(text.casefold()) or text.split() for text in (answer, label))
    scores = {
        "exact_match": float(answer == label),
        "anls": 1 - distance if distance < ANLS_THRESHOLD else 0.0,
        "cer": Levenshtein.distance(answer, label) / max(len(label), 1),
        "bleu-4": min(_bleu().sentence_score(" ".join(said), [" ".join(meant)]).score, 100.0),
        "rouge-1": _rouge(said, meant, 1),
        "rouge-2": _rouge(said, meant, 2),
        "rouge-l": 200 * LCSseq.similarity(said, meant) / max(len(said) + len(meant), 1),
    }
    if wanted := boxes_in(label):
        scores["box_iou"] = _overlap([box.corners for box in boxes_in(answer)], [box.corners for box in wanted])
    return scores


@cache
def _bleu() -> Any:
    from sacrebleu import BLEU  # only here, since training has no use for it

    return BLEU(tokenize="none", effective_order=True)


def _rouge(said: list[str], meant: list[str], size: int) -> float:
    one, other = (Counter(zip(*(words[n:] for n in range(size)), strict=False)) for words in (said, meant))
    return 200 * (one & other).total() / total if (total := one.total() + other.total()) else 100.0 * (said == meant)


def _overlap(found: list[list[float]], wanted: list[list[float]]) -> float:
    """Of the best matching. A box that is missing or too many counts as 0."""
    if not found:
        return 0.0
    overlaps = [[_intersection_over_union(one, other) for other in wanted] for one in found]
    matches = zip(*linear_sum_assignment(overlaps, maximize=True), strict=True)
    return sum(overlaps[row][column] for row, column in matches) / max(len(found), len(wanted))


def _intersection_over_union(one: list[float], other: list[float]) -> float:
    def area(box: Sequence[float]) -> float:
        return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)

    common = area([*map(max, one[:2], other[:2]), *map(min, one[2:], other[2:])])
    return common / (area(one) + area(other) - common)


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
