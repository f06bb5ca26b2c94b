"""Values that remember how a file wrote them."""


class Number(float):
    """A float that is shown as it was written, such as 9.10 or 1e3. Write it with `str`, not `json.dumps`."""

    __slots__ = ("_written",)

    def __init__(self, written: str) -> None:
        self._written = written

    def __repr__(self) -> str:
        return self._written

    def __reduce__(self) -> tuple[type["Number"], tuple[str]]:
        return Number, (self._written,)


def as_written(text: str) -> float:
    """Parses a JSON float. One that is written as Python would write it stays a plain float."""
    number = float(text)
    return number if repr(number) == text else Number(text)
