"""The named values of a row, a message or a part, and a record of which ones were read."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from seetune.core.errors import BadRow
from seetune.data.formats.message import is_blank, unquoted

IGNORED, LEFT_OUT, SEEN, FOR_REWARDS = "ignored", "ignore_columns", "seen", "for the rewards"
"""The uses of a field that are no column. A field is only seen if it is blank, or if its row fails before its turn."""


def plain_path(path: str) -> str:
    """A path names the fields from the row down, with dots between. Lists add nothing to it."""
    return path.replace("[]", "").strip().casefold()


def last_name(path: str) -> str:
    return plain_path(path).rpartition(".")[2]


def names_in(setting: str) -> list[str]:
    return [name.strip() for name in setting.split(",")]


class Ledger:
    """The use that was made of each field of one row, at any depth."""

    def __init__(self, left_out: Collection[str] = ()) -> None:
        self.left_out = set(map(plain_path, left_out))
        self.uses: dict[tuple[str, str], None] = {}
        """Paths, each with its column or another use."""
        self.objects: list[Fields] = []
        self.mapped: set[str] = set()
        """The plain paths that `columns` or `split_by` reached below the row's own fields."""
        self.media: list[Any] = []
        """All that the row calls the media that it is fed with."""
        self.passed_over: list[tuple[str, Any]] = []
        """Values that were read and then found no place, by path."""

    def note(self, path: str, use: str) -> None:
        self.uses[path, use] = None

    def read_as(self, column: str) -> list[str]:
        return [path for path, use in self.uses if use == column]

    def summary(self) -> tuple[tuple[str, str], ...]:
        """Of a row that has failed too, whose own fields exist although some were not reached."""
        own = self.objects[0].unread if self.objects else ()
        return (
            *self.uses,
            *((name, SEEN) for name in own if {(name, IGNORED), (name, FOR_REWARDS)}.isdisjoint(self.uses)),
        )


class Place(NamedTuple):
    """Where in a row a value stands, so that the objects within it are accounted for too."""

    ledger: Ledger
    path: str = ""
    column: str = ""


class Fields:
    """The fields of one JSON object. Names match in any letter case, and a blank field counts as absent."""

    def __init__(self, record: Any, what: str, place: Place, strict: bool = False) -> None:
        """An unread key of a `strict` object, such as a message, was meant to have an effect."""
        record = unquoted(record, what)
        if not isinstance(record, dict):
            raise BadRow("invalid_row", f"{what} must be an object with named fields, not {record!r:.60}")
        ledger, path, self.column = place
        self.record, self.ledger, self.strict = record, ledger, strict
        self.prefix = f"{path}." if path else ""
        self.values = {str(name).strip(): value for name, value in record.items() if not is_blank(value)}
        if ledger.left_out:
            for name in [name for name in self.values if plain_path(self.prefix + name) in ledger.left_out]:
                ledger.note(self.prefix + name, LEFT_OUT)
                del self.values[name]
        self.names = {name.casefold(): name for name in self.values}
        """As they are written, by their lower case."""
        self.unread = dict(self.values)
        ledger.objects.append(self)

    def find(self, *names: str) -> str | None:
        """The first of them that is filled, as it is written. This does not count as reading it."""
        for name in names:
            if written := name if name in self.values else self.names.get(name.casefold()):
                return written
        return None

    def take(self, *names: str, column: str = "") -> Any:
        """The value of the first of them that is filled, which then counts as read."""
        name = self.find(*names)
        if name is None:
            return None
        self.unread.pop(name, None)
        self.ledger.note(self.prefix + name, column or self.column or "media settings")
        return self.values[name]

    def declares(self, *names: str) -> bool:
        """Whether one of them is there, even if it is blank."""
        return not keys_of(self.record).isdisjoint(names)

    def place(self, name: str | None) -> Place:
        return Place(self.ledger, self.prefix + (name or ""), self.column)


def keys_of(value: Any) -> set[str]:
    return {str(name).strip().casefold() for name in value} if isinstance(value, dict) else set()


def values_at(value: Any, path: str) -> Iterator[Any]:
    """All that a path leads to, blank or not. A field's own name may have dots."""
    value = unquoted(value, path, strict=False)
    if isinstance(value, list):
        for item in value:
            yield from values_at(item, path)
    elif isinstance(value, dict):
        if path in value:
            yield value[path]
            return
        wanted = plain_path(path)
        for name, inner in value.items():
            name = plain_path(str(name))
            if name == wanted:
                yield inner
            elif wanted.startswith(f"{name}."):
                yield from values_at(inner, wanted[len(name) + 1 :])
