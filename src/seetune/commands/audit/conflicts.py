"""Rows that ask the same about the same pictures, and have no right answer in common."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping

from seetune.core.results import Answer
from seetune.data.corpus import Corpus
from seetune.metrics.attempts import attempt_of
from seetune.metrics.fields import parsed

_SPACING = re.compile(r"(?<!\d) | (?!\d)")
"""A space between two digits sets two numbers apart."""


def conflicting(answers: Mapping[int, Answer], corpus: Corpus) -> list[list[int]]:
    """Returns the example ids of each such group of rows. Pictures are known by their content."""
    by_question = defaultdict(list)
    for example_id, answer in answers.items():
        shown = tuple(media.identity for media in corpus.example(example_id).sequences[0].media)
        by_question[_plain(answer.prompt), shown].append(example_id)
    repeated = (ids for ids in by_question.values() if len(ids) > 1)
    return [ids for ids in repeated if not set.intersection(*(_right_answers(answers[one]) for one in ids))]


def _right_answers(answer: Answer) -> set[str]:
    """Returns what the row accepts, whatever the order of its boxes or of its JSON keys."""
    if answer.label_boxes:
        return {
            repr(sorted((_plain(box["label"]), [round(value) for value in box["bbox"]]) for box in answer.label_boxes))
        }
    return {_plain(_with_sorted_keys(text)) for text in attempt_of(answer).right}


def _with_sorted_keys(text: str) -> str:
    value = parsed(text)
    return json.dumps(value, sort_keys=True, ensure_ascii=False) if isinstance(value, dict | list) else text


def _plain(text: str) -> str:
    return _SPACING.sub("", " ".join(unicodedata.normalize("NFC", text).casefold().split()))
