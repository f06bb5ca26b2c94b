"""A workbook stores a number and its format apart. Together they are what the user saw: 9.10, 12%, 007 or $1,200."""

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

from openpyxl.utils.escape import unescape

_TOKEN = re.compile(
    r"""
    "(?P<quoted>[^"]*)" | \\(?P<escaped>.) | \[\$(?P<currency>[^\]-]*)[^\]]*\]
    | (?P<unseen>\[[^\]]*\] | [_*].)  # colours and padding
    | (?P<digits>General | [\#?,]*0[0\#?,]*(?:\.[0\#?]*)?(?:E[+-]0+)? | [\#?,]*\.[0\#?]+ | [\#?][\#?,]*)
    | (?P<sign>.)
    """,
    re.VERBOSE | re.IGNORECASE,
)
_EXACT = Context(prec=1000, rounding=ROUND_HALF_UP)


def cell_text(value: Any, number_format: str | None) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return unescape(value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, date | time | timedelta):
        return _moment(value, re.sub(r'"[^"]*"|\[\$[^\]]*\]', "", number_format or "").lower())
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # Excel keeps 15 digits
    return _formatted(number, number_format or "General") if number.is_finite() else str(value)


def _moment(value: date | time | timedelta, number_format: str) -> str:
    """In ISO form, since Excel shows the usual date formats by the language of the machine."""
    if isinstance(value, timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        sign = "-" if value.days < 0 else ""
        text = f"{sign}{minutes // 60}:{minutes % 60:02}"
        return f"{text}:{seconds:02}" if "s" in number_format else text
    precision = "seconds" if "s" in number_format else "minutes"
    if isinstance(value, datetime):
        return value.isoformat(" ", precision) if "h" in number_format else value.date().isoformat()
    return value.isoformat(precision) if isinstance(value, time) else value.isoformat()


def _formatted(number: Decimal, number_format: str) -> str:
    """Fractions, conditions, scaling and digits in groups, as for telephones, give the plain number."""
    sections: list[list[re.Match[str]]] = [[]]
    for token in _TOKEN.finditer(number_format):
        if token["sign"] == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    own_sign = number < 0 and len(sections) > 1
    tokens = sections[1 if own_sign else 0]
    patterns = [token["digits"] for token in tokens if token["digits"]]
    if len(patterns) != 1 or re.search(r"\[[<>=]|[0#],(?![0#?])", number_format):
        return f"{number:f}"
    shown = abs(number).scaleb(2 * sum(token["sign"] == "%" for token in tokens))
    pieces = (
        _digits(shown, patterns[0]) if token["digits"] else token[token.lastgroup or 0]
        for token in tokens
        if not token["unseen"]
    )
    sign = "-" if number < 0 and not own_sign else ""
    return sign + "".join(pieces).strip()


def _digits(number: Decimal, pattern: str) -> str:
    if pattern.lower() == "general":
        return f"{number:f}"
    pattern, _, exponent = pattern.upper().partition("E")
    whole, _, fraction = pattern.partition(".")
    if exponent:
        return f"{float(number):.{len(fraction)}E}"
    rounded = number.quantize(Decimal(1).scaleb(-len(fraction)), context=_EXACT)
    before, _, after = format(rounded, ",f" if "," in whole else "f").partition(".")
    after = after.rstrip("0").ljust(fraction.count("0"), "0")
    before = before.zfill(whole.count("0"))
    return f"{before}.{after}" if after else before
