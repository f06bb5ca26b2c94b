"""Values that remember how a file wrote them."""


class Number(float):
    """Shown as it was written, such as 9.10 or 1e3. `json.dumps` ignores that, so write it with `str`."""

    __slots__ = ("_written",)

    def __init__(self, written: str) -> None:
        self._written = written

    def __repr__(self) -> str:
        return self._written

    def __reduce__(self) -> tuple[type["Number"], tuple[str]]:
        return Number, (self._written,)


def as_written(text: str) -> float:
    """For `parse_float`. Most numbers are written as Python would write them, and stay plain floats."""
    number = float(text)
    return number if repr(number) == text else Number(text)
