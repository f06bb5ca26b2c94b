"""The scores of answers that each name one class."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from seetune.metrics.attempts import Attempt, Measured, divided, mean_of
from seetune.metrics.short_answers import normalized


def class_key(name: str) -> str:
    """Is equal for the spellings of one class. A single letter keeps its case, as in sets of handwritten letters."""
    name = " ".join(name.split())
    return name if len(name) == 1 else name.casefold()


def distinct_classes(labels: Iterable[str]) -> tuple[str, ...]:
    """Returns each class in its first spelling, sorted with numbers by their value."""
    spellings: dict[str, str] = {}
    for label in labels:
        spellings.setdefault(class_key(label), label)
    return tuple(spellings[key] for key in sorted(spellings, key=lambda key: key.zfill(20) if key.isdigit() else key))


class _Names:
    """Finds the classes that a text names."""

    def __init__(self, classes: tuple[str, ...]) -> None:
        self._exact = {class_key(name): name for name in classes}
        self._by_words: dict[tuple[str, ...], set[str]] = {}
        for name in classes:
            self._by_words.setdefault(normalized(name), set()).add(name)
        self._lengths = sorted({len(words) for words in self._by_words if words}, reverse=True)

    def __call__(self, text: str) -> str | None:
        if class_key(text) in self._exact:
            return self._exact[class_key(text)]
        words, start = normalized(text), 0
        named: set[str] = set()
        while start < len(words):
            # The longest name wins, so that "hot dog" is not also "dog".
            runs = (words[start : start + length] for length in self._lengths)
            run = next((run for run in runs if run in self._by_words), ())
            if run and words[start - 1 : start] in (("no",), ("not",), ("non",)):
                return None
            named |= self._by_words[run] if run else set()
            start += len(run) or 1
        return named.pop() if len(named) == 1 else None


_names = lru_cache(maxsize=8)(_Names)


def named_in(text: str, classes: tuple[str, ...]) -> str | None:
    """Returns the class that the text is, or else the only one that it mentions and does not deny."""
    return _names(classes)(text)


def _pairs(attempts: Sequence[Attempt], classes: tuple[str, ...]) -> tuple[tuple[str, ...], np.ndarray, np.ndarray]:
    """Returns all classes, and each row's true and named one as its number. One past the last stands for no class."""
    classes = distinct_classes([*classes, *(attempt.right[0] for attempt in attempts)])
    name_in, numbers = _names(classes), {name: number for number, name in enumerate(classes)}
    true, named = [], []
    for attempt in attempts:
        said, right = name_in(attempt.text), [name_in(label) for label in attempt.right]
        is_accepted = class_key(attempt.text) in map(class_key, attempt.right) or (said is not None and said in right)
        true.append(numbers[right[0] or ""])
        named.append(true[-1] if is_accepted else len(classes) if said is None else numbers[said])
    return classes, np.array(true, dtype=np.int64), np.array(named, dtype=np.int64)


def accuracy(attempts: Sequence[Attempt], classes: tuple[str, ...]) -> Measured:
    _, true, named = _pairs(attempts, classes)
    return mean_of((true == named).astype(float).tolist())


def macro_f1(attempts: Sequence[Attempt], classes: tuple[str, ...]) -> Measured:
    """Averages over the classes that a label or an answer names, as scikit-learn does."""
    classes, true, named = _pairs(attempts, classes)

    def one(weights: np.ndarray) -> float:
        def by_class(numbers: np.ndarray, counts: np.ndarray) -> np.ndarray:
            return np.bincount(numbers, counts, len(classes) + 1)[:-1]

        mentions = by_class(true, weights) + by_class(named, weights)
        right = by_class(true, weights * (true == named))
        return float(np.mean(2 * right[mentions > 0] / mentions[mentions > 0]))

    return Measured([None] * len(attempts), lambda weights: np.array([one(line) for line in weights]))


def details(attempts: Sequence[Attempt], classes: tuple[str, ...]) -> dict[str, Any]:
    """Returns the scores of each class, and how often each label got each answer. None is an answer without a class."""
    classes, true, named = _pairs(attempts, classes)
    rows, said, right = (np.bincount(own, minlength=len(classes) + 1) for own in (true, named, true[true == named]))
    scores = {"precision": divided(right, said, 0), "recall": divided(right, rows, 0)}
    scores["f1"] = divided(2 * right, rows + said, 0)
    names = [*classes, None]
    return {
        "classes": [
            {"name": name, "count": int(rows[n])} | {key: float(values[n]) for key, values in scores.items()}
            for n, name in enumerate(classes)
            if rows[n] or said[n]
        ],
        "confusion": [
            {"label": names[label], "answer": names[answer], "count": count}
            for (label, answer), count in sorted(Counter(zip(true.tolist(), named.tolist(), strict=True)).items())
        ],
    }
