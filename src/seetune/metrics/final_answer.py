"""The one final answer of a text, and whether it is the solution. No answer is right for two different solutions."""

import re
import unicodedata
from fractions import Fraction

from seetune.metrics.classes import class_key, named_in
from seetune.metrics.fields import parsed
from seetune.metrics.short_answers import normalized

_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_BRACES = re.compile(r"\\(?:boxed|fbox) ?\{|\\.|[{}]", re.DOTALL)
_GLM_BOX = re.compile(r"<\|begin_of_box\|>([^<]*+)<\|end_of_box\|>")
_HASHES = re.compile(r"^#### *+(.+)\s*+\Z|^#### *+([-$]?\d[\d,./]*+) *+$", re.MULTILINE)
"""GSM8K's last line. Further up, only a number is no heading."""
_PHRASE = re.compile(r"\banswer\**(?: is\b\**:?| ?[:=])|答案(?:是|为|[:\uff1a])", re.IGNORECASE)
_SENTENCE_END = re.compile(r"(?<!\b[A-Z][a-z])[.!] (?=[A-Z][a-z])(?!Or|Maybe|Perhaps)|。|,? (?:because|since) ")
_DRESSING = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*+)\}")
_MARKUP = re.compile(r"\*\*|[$`]|\\[()\[\]!,;$]|\\(?=%)|\\(?:left|right)\b|\^\{?\\circ\}?")
_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d++)\}\{(\d++)\}")
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})++(?!\d)|\d++|(?<![\w.])(?=\.\d))(?:\.\d++|/\d++)?")
_SPELLED = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen twenty"
)
_VALUES = {word: Fraction(value) for value, word in enumerate(_SPELLED.split())}
_HEDGE = re.compile(
    r"\b(?:not|no|never|or|either|neither|except|than|at least|at most|between)\b|n['\u2019]t\b|不|或", re.IGNORECASE
)
_OTHER_VALUE = re.compile(
    r"[\\^√π<>≤≥≠±]|[A-Za-z]\d|\d[a-fi-kn-rtx-z]\b|\b(?:minus|negative|dozen|hundred|thousand|[mb]illion)\b"
)
"""Signs that the number in a text is only a part of what it says."""
_OPTION = re.compile(r"\(?([A-Z])(?:[.):]+(?:\s.*)?)?", re.DOTALL)
_LETTER = re.compile(r"(?<![A-Za-z0-9'\u2019])(?![AI] (?!or\b|and\b|is\b)[a-z]|I['\u2019])[A-Z](?![A-Za-z0-9])")
_FORMULA = re.compile(r"[\\^_=+*\[\]{}]|\([^ (),]*+,|\b[a-z]-[a-z]\b")
LONGEST_NUMBER = 100
YES_OR_NO = ("yes", "no")


def tagged_answers(text: str) -> list[str]:
    """Returns what the text's <answer> tags hold, or else the whole text. One that is left open holds the rest."""
    found = _TAGGED.findall(text)
    if "<answer>" in (rest := text.rpartition("</answer>")[2]):
        found.append(rest.rpartition("<answer>")[2])
    return [one.strip() for one in found or [text]]


def final_answers(text: str) -> list[str]:
    """Returns each answer that a text without its thought marks as final, or the whole text if it marks none."""
    return [
        answer.strip()
        for part in tagged_answers(unicodedata.normalize("NFC", text))
        for answer in _boxed(part) or _GLM_BOX.findall(part) or _after_hashes(part) or _announced(part) or [part]
    ]


def only(answers: list[str]) -> str | None:
    """Returns the answer if all of them are the same one, since a list of guesses must earn nothing."""
    return answers[0] if len({_bare(one).casefold() for one in answers}) == 1 else None


def _boxed(text: str) -> list[str]:
    found, start, depth = [], 0, 0
    for mark in _BRACES.finditer(text):
        if len(mark[0]) > 2 and not depth:
            start, depth = mark.end(), 1
        elif depth and (mark[0] == "{" or len(mark[0]) > 2):
            depth += 1
        elif depth and mark[0] == "}" and not (depth := depth - 1):
            found.append(text[start : mark.start()])
    return [one for one in found if one.strip()]  # an empty one only repeats the prompt


def _after_hashes(text: str) -> list[str]:
    return [last or number for last, number in _HASHES.findall(text)]


def _announced(text: str) -> list[str]:
    lines = (rest.lstrip("*: \n").partition("\n")[0] for rest in _PHRASE.split(text)[1:])
    return [_SENTENCE_END.split(line, maxsplit=1)[0] for line in lines if line]


def _bare(text: str) -> str:
    text = _MARKUP.sub("", _DRESSING.sub(r"\1", text)).replace("\u2212", "-").replace("{,}", ",")
    text = _FRACTION.sub(r"\1/\2", text).replace("\\dfrac", "\\frac")
    return " ".join(text.split()).rstrip(".。").strip("\"' ") or text.strip()


def is_right(answer: str, solution: str, classes: tuple[str, ...] = ()) -> bool:
    """Compares two final answers as numbers, as options, as JSON, as a formula, as one of the `classes` or as words."""
    said, meant = _bare(answer), _bare(solution)
    if not said or said == meant:
        return bool(said)
    if (value := _as_number(meant)) is not None:
        return _numbers_in(said) == {value} and not (_HEDGE.search(said) or _OTHER_VALUE.search(said))
    if option := _OPTION.fullmatch(meant):
        return _is_option(said, option[1], classes) or normalized(said) == (normalized(meant[option.end(1) :]) or None)
    if (record := parsed(solution)) is not None:
        return bool(parsed(answer) == record)
    if _FORMULA.search(meant):
        return said.replace(" ", "") == meant.replace(" ", "")
    if said in classes:  # two classes may differ only by their case or punctuation
        return class_key(said) == class_key(meant)
    if normalized(said) == normalized(meant):
        return True
    named = named_in(said, YES_OR_NO if meant.casefold() in YES_OR_NO else classes)
    is_hedged = meant.casefold() not in YES_OR_NO and _HEDGE.search(said) and not _HEDGE.search(meant)
    return named is not None and class_key(named) == class_key(meant) and not is_hedged


def denies_alike(answer: str, solution: str) -> bool:
    """Returns whether both or neither have a word such as "not", which changes few letters and the whole meaning."""
    return bool(_HEDGE.search(answer)) == bool(_HEDGE.search(solution))


def _is_option(said: str, letter: str, classes: tuple[str, ...]) -> bool:
    if len(alone := said.strip("()")) == 1:
        return alone == letter or (alone.upper() == letter and alone not in classes)
    return set(_LETTER.findall(said)) == {letter} and not _HEDGE.search(said)


def _as_number(text: str) -> Fraction | None:
    text = text.removesuffix("%").strip()
    return _value(text) if _NUMBER.fullmatch(text) else _VALUES.get(text.casefold())


def _numbers_in(text: str) -> set[Fraction | None]:
    spelled = {_VALUES[word] for word in re.findall("[a-z]+", text.casefold()) if word in _VALUES}
    return {*map(_value, _NUMBER.findall(text)), *spelled}


def _value(written: str) -> Fraction | None:
    try:
        return Fraction(written.replace(",", "")) if len(written) <= LONGEST_NUMBER else None
    except (ValueError, ZeroDivisionError):
        return None
