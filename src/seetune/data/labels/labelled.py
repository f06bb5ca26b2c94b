"""What a label file says about one picture, free of its format."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from seetune.core.digests import file_stamp
from seetune.core.errors import BadRow
from seetune.core.text import read_text
from seetune.data.sources.limits import MAX_ROW_BYTES

INVALID_LABEL = "invalid_label"
_IN_PLAIN_WORDS = {"model_type": "input should be an object", "string_pattern_mismatch": "a class needs a name"}

Coordinate = Annotated[float, Field(allow_inf_nan=False, ge=-1e9, le=1e9)]
Name = Annotated[
    str, StringConstraints(pattern=r"\S", max_length=1000), AfterValidator(lambda name: " ".join(name.split()))
]
Corners = tuple[float, float, float, float]


class Checked(BaseModel):
    """A piece of a label file whose values have been checked. Its other keys are passed over."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    @classmethod
    def read(cls, value: Any, what: str) -> Self:
        try:
            return cls.model_validate(value)
        except ValidationError as invalid:
            error = invalid.errors()[0]
        place = f"{what}, {'.'.join(map(str, error['loc'])):.100}".removesuffix(", ")
        if error["type"] == "missing":
            raise BadRow(INVALID_LABEL, f"{place} is missing; add it, or export the labels again")
        expected = _IN_PLAIN_WORDS.get(error["type"], error["msg"].lower())
        raise BadRow(INVALID_LABEL, f"{place} is {error['input']!r:.60} ({expected}); correct it")


class Shape(NamedTuple):
    """One object with its class."""

    name: str
    corners: Corners
    """x1, y1, x2 and y2, from the picture's top left corner."""
    ignored: Literal["difficult", "crowd"] | None = None


@dataclass
class Labelled:
    """One picture and its labels."""

    places: Sequence[str | bytes]
    """Where the picture may be, the likeliest first."""
    shapes: list[Shape] | None = None
    """None if the labels say nothing of objects."""
    in_fractions: bool = False
    size: tuple[float, float] | None = None
    """The width and height that the label file states."""
    classes: Sequence[str] = ()
    """Of the whole picture."""
    answer: Any = None
    """A caption, a list of captions that are all right, or an object of fields."""
    fields: dict[str, Any] = field(default_factory=dict)
    """The row's other fields."""
    warnings: list[tuple[str, str]] = field(default_factory=list)


@dataclass(frozen=True)
class LabelFile:
    """A file that labels one picture or many, and the way to read it."""

    path: str
    read: Callable[[], Iterable[Labelled | BadRow | dict[str, Any]]]
    """It may raise what a damaged file causes. A dict is a finished row."""
    pictures: tuple[str, ...] | None = None
    """If it labels one picture, the places that the files' names give for that."""
    basis: tuple[str, ...] = ()
    """What else its reading depends on, such as the folders that are searched."""
    has_text: bool = True
    """False if the path is that of the picture, whose folder is its label."""


def around(points: Sequence[Sequence[float]]) -> Corners:
    """Returns the smallest upright box that holds the points."""
    xs, ys = [point[0] for point in points], [point[1] for point in points]
    return min(xs), min(ys), max(xs), max(ys)


def stated_size(width: float | None, height: float | None) -> tuple[float, float] | None:
    """Tools write 0 for a size that they could not find."""
    return (width, height) if width and height and min(width, height) >= 1 else None


def by_picture(path: str | Path) -> tuple[str, str]:
    """The key by which every format orders its pictures."""
    return PureWindowsPath(path).stem, str(path)


def small_text(file: Path, encoding: str) -> str:
    require_small(file)
    return read_text(file, encoding)


def require_small(file: Path) -> None:
    if not file_stamp(file):
        raise BadRow(INVALID_LABEL, "the label file is missing; add it, or take its picture out of the split")
    if file.stat().st_size > MAX_ROW_BYTES:
        raise BadRow("limit", f"the labels of one picture are above the limit of {MAX_ROW_BYTES >> 20} MB; remove some")


def class_numbered(number: int, names: dict[int, str], where: str) -> str:
    """Without any names, the number is the name."""
    if number < 0 or (names and not names.get(number, "").strip()):
        raise BadRow(
            INVALID_LABEL, f"{where} has the class {number}, which has no name; correct it or the list of names"
        )
    return " ".join(names[number].split()) if names else str(number)
