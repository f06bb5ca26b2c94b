"""The one final answer of a text, and whether it is the solution. No answer is right for two different solutions."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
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
_LEAD_IN = re.compile(r"(?:\W*+\b(?:so|thus|therefore|the|my|final|correct|right|best)\b)*+\W*+", re.IGNORECASE)
"""What stands between two phrases that announce one answer, as in "Answer: The correct answer is"."""
_SENTENCE_END = re.compile(r"(?<!\b[A-Z][a-z])[.!] (?=[A-Z][a-z])(?!Or|Maybe|Perhaps)|。|,? (?:because|since) ")
_DRESSING = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*+)\}")
_MARKUP = re.compile(r"\*\*|[$`]|\\[()\[\]!,;$]|\\(?=%)|\\(?:left|right)\b|\^\{?\\circ\}?")
_FRACTION = re.compile(r"(?<!\d)(?<!\d )\\frac ?\{ ?(-?\d++) ?\} ?\{ ?(\d++) ?\}")
_POWER_OF_UNIT = re.compile(r"(?<![A-Za-z])([cmk]m|ft|units?) ?\^\{?[23]\}?")
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})++(?!\d)|\d++|(?<![\w.])(?=\.\d))(?:\.\d++|/\d++)?")
_SPELLED = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_VALUES = {word: Fraction(value) for value, word in enumerate(_SPELLED.split())}
_VALUES |= {word: Fraction(10 * value) for value, word in enumerate(_TENS, 2)}
_WORD = re.compile(rf"({'|'.join(_TENS)})[- ]({'|'.join(_SPELLED.split()[1:10])})\b|([a-z]+)")
_HEDGE = re.compile(
    r"\b(?:not|no|never|or|either|neither|except|than|at least|at most|between)\b|n['\u2019]t\b|不|或", re.IGNORECASE
)
_OTHER_VALUE = re.compile(
    r"[\\^√π<>≤≥≠±]|[A-Za-z]\d|\d[a-fi-kn-rtx-z]\b"
    r"|\b(?:minus|negative|half|thirds|quarters|dozen|hundred|thousand|[mb]illion)\b"
)
"""Signs that the number in a text is only a part of what it says."""
_OPTION = re.compile(r"\(?([A-Z])(?:[.):]+(?:(?<=[A-J].)\s(.*))?)?", re.DOTALL)
"""With its text. A later letter before a word is an initial, as in "S. aureus"."""
_LISTED_OPTION = re.compile(r"^ *+\(?([A-Z])[.):] ++(.+?)(?=</?\|?\w+\|?>|$)", re.MULTILINE)
_FURTHER_OPTION = re.compile(r"(?:^|\bor )\(?[A-Z]\b(?! [a-z]|['\u2019-])|(?<!\S)\(?[A-Z][.):] ")
_LETTER = re.compile(r"(?<![A-Za-z0-9'\u2019°])(?![AI] (?!or\b|and\b|is\b)[a-z]|I['\u2019])[A-Z](?![A-Za-z0-9])")
_FORMULA = re.compile(r"[\\^=+*\[\]{}]|\b[A-Za-z]_|\([^ (),]*+,|\b[a-z]-[a-z]\b|^-?\d++(?:, ?-?\d++)++$")
_SPACE_OR_SPARE_BRACES = re.compile(r" |(?<!\\)\{ ?(\w) ?\}")
LONGEST_NUMBER = 100
LONGEST_OPTION = 4
"""In words. A longer text after a solution's letter may be a reason, which an answer need not repeat."""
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
    barest = min(answers, key=len)
    are_alike = (_folded(one) == _folded(barest) or is_right(one, barest) for one in answers)
    return barest if all(are_alike) else None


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
    rests = _PHRASE.split(text)[1:]
    rests = [*(rest for rest in rests[:-1] if not _LEAD_IN.fullmatch(rest)), *rests[-1:]]
    lines = (rest.lstrip("*: \n").partition("\n")[0] for rest in rests)
    return [_SENTENCE_END.split(line, maxsplit=1)[0] for line in lines if line]


def _bare(text: str) -> str:
    text = _MARKUP.sub("", _DRESSING.sub(r"\1", text)).replace("\u2212", "-").replace("{,}", ",")
    text = _FRACTION.sub(r"\1/\2", " ".join(text.split()).replace("\\dfrac", "\\frac").replace("\\tfrac", "\\frac"))
    return text.rstrip(".。").strip("\"' ") or text


def _folded(text: str) -> str:
    return _bare(text).casefold()


def listed_options(question: str) -> dict[str, str]:
    """Returns the texts of the options that stand on lines of their own, by their letters."""
    options = dict(_LISTED_OPTION.findall(question))
    are_letters = any(_folded(text).upper() in options for text in options.values())  # such as blood groups
    return options if options.keys() >= {"A", "B"} and not are_letters else {}


def is_any_right(answer: str, solutions: Sequence[str], options: Mapping[str, str], classes: tuple[str, ...]) -> bool:
    """An option counts by its letter or its text. The letter decides, or one answer could choose two options."""
    meant = set(map(_folded, solutions))
    right = {letter for letter, text in options.items() if meant & {letter.casefold(), _folded(text)}}
    chosen = {letter for letter, text in options.items() if _folded(text) == _folded(answer)}
    chosen = chosen or {letter for letter in options if _is_option(_bare(answer), letter, classes)}
    if right and chosen:
        return chosen <= right
    return any(is_right(answer, one, classes) for one in (*solutions, *(options[letter] for letter in right)))


def is_right(answer: str, solution: str, classes: tuple[str, ...] = ()) -> bool:
    """Compares two final answers as numbers, as options, as JSON, as a formula, as one of the `classes` or as words."""
    said, meant = _bare(answer), _bare(solution)
    if not said or said == meant:
        return bool(said)
    if (value := _as_number(meant)) is not None:
        said = _POWER_OF_UNIT.sub(r"\1", said)
        return _numbers_in(said) == {value} and not (_HEDGE.search(said) or _OTHER_VALUE.search(said))
    if option := _OPTION.fullmatch(meant):
        text, own = normalized(option[2] or ""), _OPTION.fullmatch(said)
        has_another_text = own and own[2] and len(text) <= LONGEST_OPTION and set(text) - set(normalized(own[2]))
        return (_is_option(said, option[1], classes) and not has_another_text) or normalized(said) == (text or None)
    if (record := parsed(solution)) is not None:
        return bool(parsed(answer) == record)
    if _FORMULA.search(meant):
        return _SPACE_OR_SPARE_BRACES.sub(r"\1", said) == _SPACE_OR_SPARE_BRACES.sub(r"\1", meant)
    if said in classes:  # two classes may differ only by their case or punctuation
        return class_key(said) == class_key(meant)
    if normalized(said) == (normalized(meant) or None):
        return True
    if meant.casefold() in YES_OR_NO:
        if said.casefold().startswith(("yes,", "yes.")):  # in "Yes, there is no fracture", the word is no answer
            said = re.sub(r"\bno (?=\w)", "", said)
        return named_in(said, YES_OR_NO) == meant.casefold()
    named, is_hedged = named_in(said, classes), _HEDGE.search(said) and not _HEDGE.search(meant.replace("_", " "))
    return named is not None and class_key(named) == class_key(meant) and not is_hedged


def denies_alike(answer: str, solution: str) -> bool:
    """Returns whether both or neither have a word such as "not", which changes few letters and the whole meaning."""
    return bool(_HEDGE.search(answer)) == bool(_HEDGE.search(solution))


def _is_option(said: str, letter: str, classes: tuple[str, ...]) -> bool:
    if len(alone := said.strip("()")) == 1:
        return alone == letter or (alone.upper() == letter and alone not in classes)
    if (option := _OPTION.fullmatch(said)) and option[2]:  # its text may have any words, as in "B. Not at all"
        return option[1] == letter and not _FURTHER_OPTION.search(option[2])
    return set(_LETTER.findall(said)) == {letter} and not _HEDGE.search(said)


def _as_number(text: str) -> Fraction | None:
    text = text.removesuffix("%").strip()
    return _value(text) if _NUMBER.fullmatch(text) else _VALUES.get(text.casefold())


def _numbers_in(text: str) -> set[Fraction | None]:
    found = ([_VALUES[word] for word in words if word in _VALUES] for words in _WORD.findall(text.casefold()))
    spelled = {Fraction(sum(values)) for values in found if values}
    return {*map(_value, _NUMBER.findall(text)), *spelled}


def _value(written: str) -> Fraction | None:
    try:
        return Fraction(written.replace(",", "")) if len(written) <= LONGEST_NUMBER else None
    except (ValueError, ZeroDivisionError):
        return None
