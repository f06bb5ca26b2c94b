"""Which task a set of rows is: classes, boxes, JSON or any other text."""

import re
from collections.abc import Sequence
from statistics import median

import numpy as np

from seetune.config.model_record import ModelRecord
from seetune.core.example import Example, Media, TokenSequence
from seetune.core.results import Detection
from seetune.core.task import Task, TaskKind
from seetune.data.corpus import Corpus
from seetune.data.detections import detections_in
from seetune.families.base import Family
from seetune.inference.generation import completion_of, prompt_of
from seetune.metrics.classes import class_key, distinct_classes
from seetune.metrics.constant import best_constant
from seetune.metrics.fields import fields_of, parsed
from seetune.metrics.text import words

ROWS_LOOKED_AT = 1000
NEARLY_ALL = 0.9
SHORT_WORDS = 5
DENIAL_WORDS = 20
LONGEST_CLASS = 200
FEWEST_ROWS_OF_CLASSES = 6
MOST_CLASSES = 50_000
_DENIAL = re.compile(r"\b(no|none|not|nothing)\b|n't\b|^\W*(json)?\W*$|没有|无", re.IGNORECASE)


def trained_task(record: ModelRecord | None) -> Task | None:
    """Returns the task of a model's training rows, if its record has one."""
    stored = record.run.get("task") if record else None
    return Task.model_validate(stored) if stored else None


def label_of(example: Example, family: Family) -> str:
    return completion_of(example.label.tolist(), [family.stop_id], family).text


def picture_of(example: Example, family: Family) -> Media | None:
    """Returns the picture that the row's boxes are on: the last one that it shows before its answer."""
    return last_picture(prompt_of(example.sequences[0], family))


def last_picture(prompt: TokenSequence) -> Media | None:
    return next((media for media in reversed(prompt.media) if media.source.kind == "image"), None)


def true_boxes(example: Example, label: str, family: Family) -> list[Detection]:
    if example.objects is not None:
        return list(example.objects)
    picture = picture_of(example, family)
    return detections_in(label, picture, family.vision) if picture else []


def task_of(corpus: Corpus, ids: np.ndarray, family: Family, trained: Task | None = None) -> Task:
    """Returns the task of those rows, with their own best constant answer. The key `task` may name its kind.

    A few rows cannot show that their answers are classes, so they count as such if the `trained` task has them.
    """
    ids = np.unique(ids)
    drawn = np.random.default_rng(0).permutation(ids)[:ROWS_LOOKED_AT]
    ids = ids[corpus.column("label_tokens")[ids] > 0]
    if not len(ids):  # prompts without solutions
        system, question = (_shared(corpus, column, drawn) for column in ("system", "question"))
        return Task(question=question, system=system, class_lists=corpus.class_lists)
    drawn = np.random.default_rng(0).permutation(ids)[:ROWS_LOOKED_AT]
    examples = [corpus.example(example_id) for example_id in drawn.tolist()]
    labels = [family.renderer.without_thought(label_of(example, family)) for example in examples]
    boxes = [true_boxes(example, label, family) for example, label in zip(examples, labels, strict=True)]
    system, question = (_shared(corpus, column, drawn) for column in ("system", "question"))
    is_short = median(len(words(label[:LONGEST_CLASS])) for label in labels) <= SHORT_WORDS

    asked = corpus.config.output.task
    kind = _structure(examples, labels, boxes, trained) if asked == "auto" else asked
    classes: tuple[str, ...] = ()
    could_be_classes = kind == "text" and max(map(len, labels)) <= LONGEST_CLASS and is_short and asked == "auto"
    if kind == "classes" or (could_be_classes and question is not None):
        classes = _classes(corpus, ids, family)
        if len(ids) >= FEWEST_ROWS_OF_CLASSES and 2 <= len(classes) <= min(len(ids) / 2, MOST_CLASSES):
            kind = "classes"
    if trained and trained.kind == "classes" and (kind == "classes" or asked == "auto"):
        known = set(map(class_key, trained.classes))
        if _nearly_all([class_key(label) in known for label in labels]):
            kind, classes = "classes", distinct_classes([*trained.classes, *_classes(corpus, ids, family)])

    task = Task(
        kind=kind,
        classes=classes if kind == "classes" else (),
        lists_objects=_nearly_all([example.objects is not None for example in examples]),
        short_answers=is_short and kind == "text",
        question=question,
        system=system,
        class_lists=corpus.class_lists,
    )
    fractions = [_in_fractions(own, picture_of(one, family)) for one, own in zip(examples, boxes, strict=True)]
    return task.model_copy(update={"constant": best_constant(task, labels, fractions)})


def _shared(corpus: Corpus, column: str, ids: np.ndarray) -> str | None:
    """Returns the text that nearly all rows have in that column. One row's is its own, and is not published."""
    text, rows = corpus.counts(column, ids).most_common(1)[0]
    return text if rows >= max(NEARLY_ALL * len(ids), 2) else None


def _nearly_all(facts: Sequence[bool]) -> bool:
    return sum(facts) >= NEARLY_ALL * len(facts)


def _structure(
    examples: list[Example], labels: list[str], boxes: list[list[Detection]], trained: Task | None
) -> TaskKind:
    """Tells boxes and JSON from other text. In a set of boxes, some answers may say that there is none."""
    has_boxes = [bool(own) or example.objects is not None for example, own in zip(examples, boxes, strict=True)]
    fits = [has or _says_none(label) for has, label in zip(has_boxes, labels, strict=True)]
    if _nearly_all(fits) and (any(has_boxes) or (trained and trained.kind == "boxes")):
        return "boxes"
    return "json" if _nearly_all([parsed(label) is not None for label in labels]) else "text"


def _says_none(label: str) -> bool:
    """A report or a form may have the word "no" in it too, so the label must have little else."""
    if parsed(label) is not None:
        return not fields_of(label)
    return bool(_DENIAL.search(label)) and len(words(label)) <= DENIAL_WORDS


def _classes(corpus: Corpus, ids: np.ndarray, family: Family) -> tuple[str, ...]:
    """Returns the different answers of all those rows, each in its most frequent spelling."""
    labels = corpus.counts("label", ids).most_common(MOST_CLASSES + 1)
    tokens = (np.frombuffer(label, np.int32).tolist() for label, _ in labels)
    texts = (completion_of(own, [family.stop_id], family).text for own in tokens)
    return distinct_classes(map(family.renderer.without_thought, texts))


def _in_fractions(boxes: list[Detection], picture: Media | None) -> list[Detection]:
    size = picture.source.file_size if picture else (1, 1)
    return [box | {"bbox": [value / size[n % 2] for n, value in enumerate(box["bbox"])]} for box in boxes]
