"""Scores that compare an answer's text with a label's."""

from collections import Counter
from collections.abc import Sequence

import regex
from rapidfuzz.distance import LCSseq, Levenshtein

ANLS_THRESHOLD = 0.5
# These scripts are written without spaces, so each of their characters, with its marks, counts as a word.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\u30fc]"
_LETTER = rf"[[\p{{L}}\p{{N}}]--{_UNSPACED}][\p{{M}}\u200c\u200d]*"
_WORD = regex.compile(
    rf"""
    </?\|?\w+\|?>                                               # a model's tag
    | (?: (?<![\w)]) -? (?:\.(?=\d))? (?=\d) )?                 # a number's sign
      (?:{_LETTER})+ (?: (?<=\d) \p{{P}} (?=\d) (?:{_LETTER})+ )*  # a word, or a number with its separators
    | [{_UNSPACED}--\p{{P}}] \p{{M}}*
    | [\p{{S}}%\#&@/‰--`] \p{{M}}*                               # signs that carry meaning
    | (?<=\w) - (?!\w) | (?<=\d\x20) - (?=\x20\d)               # as in "A-" and "3 - 2"
    """,
    regex.VERBOSE | regex.VERSION1,
)


def exact_match(answer: str, label: str) -> float:
    return float(answer == label)


def anls(answer: str, label: str) -> float:
    """Returns 1 minus the normalised edit distance, or 0 beyond the threshold. Letter case and spacing do not count."""
    distance = Levenshtein.normalized_distance(*(" ".join(text.casefold().split()) for text in (answer, label)))
    return 1 - distance if distance < ANLS_THRESHOLD else 0.0


def character_error_rate(answer: str, label: str) -> float:
    """Returns the edits for each character of the label. It has no upper limit."""
    return Levenshtein.distance(answer, label) / max(len(label), 1)


def bleu(answer: str, labels: Sequence[str]) -> float:
    """Returns BLEU-4 from 0 to 100, as LLaMA-Factory does. All labels are its references."""
    from sacrebleu import BLEU  # only here, since training has no use for it

    scorer = BLEU(tokenize="none", effective_order=True)
    references = [" ".join(words(label)) for label in labels]
    return min(scorer.sentence_score(" ".join(words(answer)), references).score, 100.0)


def rouge_n(answer: str, label: str, size: int) -> float:
    """Returns the F1 of the runs of `size` words, from 0 to 100."""
    said, meant = words(answer), words(label)
    one, other = _ngrams(said, size), _ngrams(meant, size)
    if total := one.total() + other.total():
        return 200 * (one & other).total() / total
    return 100.0 if said and said == meant else 0.0


def rouge_l(answer: str, label: str) -> float:
    """Returns the F1 of the longest common subsequence of words, from 0 to 100."""
    said, meant = words(answer), words(label)
    return 200 * LCSseq.similarity(said, meant) / max(len(said) + len(meant), 1)


def _ngrams(words: list[str], size: int) -> Counter[tuple[str, ...]]:
    return Counter(tuple(words[start : start + size]) for start in range(len(words) - size + 1))


def words(text: str) -> list[str]:
    """Returns the words in lower case. A text without any, such as "?", is compared whole."""
    return _WORD.findall(text.casefold().replace("\u2212", "-")) or text.split()
