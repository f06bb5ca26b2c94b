"""The split that the name of a file or folder tells."""

import re
from pathlib import Path

from seetune.core.folders import may_read

SPLIT_WORDS = {
    "train": "train|training|训练",
    "validation": "validation|valid|val|dev|验证",
    "test": "test|testing|eval|evaluation|测试",
}
_ANY_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_WORDS.values())})(?=(set|data)?(?![a-z]))")


def split_of(name: str) -> str:
    """Returns the split that a name tells. It is empty if the name tells none, or several, as train_val does."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    named = [s for s, known in SPLIT_WORDS.items() if re.search(rf"(?<![a-z])({known})(set|data)?(?![a-z])", words)]
    if named == ["validation", "test"]:
        return "test"
    return named[0] if len(named) == 1 else ""


def is_named(name: str, split: str) -> bool:
    for usual, words in SPLIT_WORDS.items():
        if re.fullmatch(words, split.lower()):
            return split_of(name) == usual
    return bool(re.search(rf"(?<![a-z]){re.escape(split.lower())}(?![a-z0-9])", name.lower()))


def in_other_splits(path: Path) -> list[Path]:
    """Returns the paths that differ from it only in the word for a split, as valid/a.json does from train/a.json.

    Shards may differ in their numbers too.
    """

    def pattern(one: Path) -> str:
        name = _ANY_WORD.sub("*", one.name.lower())
        return re.sub("[0-9]+", "#", name) if one.suffix == ".tar" else name

    path = path.absolute()
    named = next((one for one in (path, *path.parents[:2]) if split_of(one.name)), path)
    if not may_read(named.parent):
        return []
    try:
        wanted = pattern(named)
        twins = [one for one in sorted(named.parent.iterdir()) if one != named and pattern(one) == wanted]
        return [other for one in twins if (other := one / path.relative_to(named)).exists()]
    except OSError:  # a folder above the data need not be readable
        return []
