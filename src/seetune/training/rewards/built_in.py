"""The built-in rewards: the task metrics, for one completion and with no reward for gaming them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from seetune.config.stages.grpo import GrpoSettings
from seetune.core.example import Example, Media
from seetune.core.results import Detection
from seetune.core.task import Task
from seetune.core.written_objects import objects_in
from seetune.data.corpus import Corpus
from seetune.data.detections import BoxReading, read_boxes
from seetune.data.points import points_as_boxes
from seetune.families.base import Family
from seetune.inference.generation import Completion
from seetune.inference.tasks import SHORT_WORDS, label_of, picture_of, task_of
from seetune.metrics import detection, fields
from seetune.metrics.attempts import Attempt
from seetune.metrics.classes import distinct_classes
from seetune.metrics.final_answer import denies_alike, final_answers, is_any_right, listed_options, only, tagged_answers
from seetune.metrics.table import BY_NAME
from seetune.metrics.text import words

THINK, END_THINK = "<think>", "</think>"
_FORMAT = re.compile(rf"{THINK}(.*){END_THINK}\s*+<answer>(.*)</answer>", re.DOTALL)
LONGEST_SHORT_ANSWER = 3 * SHORT_WORDS
"""In words. A longer solution is a transcription, in which "the answer is" means nothing."""


class Judge:
    """What the built-in rewards know of a run."""

    def __init__(self, settings: GrpoSettings, corpus: Corpus, family: Family) -> None:
        self.settings, self.family, self._corpus = settings, family, corpus

    @cached_property
    def task(self) -> Task:
        corpus = self._corpus
        return task_of(corpus, corpus.train if len(corpus.train) else corpus.held_out(), self.family)

    @cached_property
    def classes(self) -> tuple[str, ...]:
        return distinct_classes(final_answers(name)[-1] for name in self.task.classes)

    def with_usual_marks(self, text: str) -> str:
        marks = self.family.renderer.marks
        return text.replace(marks.start.strip(), THINK).replace(marks.end.strip(), END_THINK)

    def without_thought(self, text: str) -> str:
        """A thought that never ends leaves nothing."""
        return self.with_usual_marks(text).rpartition(END_THINK)[2].partition(THINK)[0].strip()


@dataclass(frozen=True)
class Row:
    """A prompt's row, with what its completions are checked against."""

    example: Example
    judge: Judge

    @cached_property
    def solutions(self) -> list[str]:
        """The solution, and then the other accepted answers, without their thoughts."""
        if not len(self.example.label):
            return []
        texts = [label_of(self.example, self.judge.family), *self.example.accepted]
        return [self.judge.without_thought(text) or text for text in texts]

    @cached_property
    def _around_header(self) -> tuple[str, str]:
        """The prompt since the answer before, and what follows the header of the open answer."""
        family, sequence = self.judge.family, self.example.sequences[0]
        framing, ids = family.renderer.framing, sequence.input_ids[: sequence.answer_start].tolist()
        prompt = family.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        headers = (framing.frames["assistant"].header.strip(), framing.generation_prompt.strip())
        header = next((one for one in headers if one and one in prompt), None)
        before, after = prompt.split(header)[-2:] if header else (prompt, "")
        return before, after.lstrip()

    @cached_property
    def options(self) -> dict[str, str]:
        return listed_options(self._around_header[0])

    @property
    def has_empty_thought(self) -> bool:
        """Whether the prompt tells the model not to think."""
        empty = self.judge.family.renderer.marks.empty.strip()
        return bool(empty) and self._around_header[1].startswith(empty)

    @cached_property
    def begun(self) -> str:
        """The start of the turn that the prompt has already, such as the mark that opens a thought."""
        return self._around_header[1].removeprefix(self.judge.family.renderer.marks.empty.strip()).lstrip()

    def turn(self, completion: Completion) -> "Turn":
        space = ""
        if self.begun:  # a completion's text has lost the space that it starts with
            whole = self.judge.family.renderer.text_of(completion.token_ids)
            space = whole[: len(whole) - len(whole.lstrip())]
        return Turn(self.begun + space + completion.text, len(completion.token_ids), self)

    @cached_property
    def picture(self) -> Media | None:
        return picture_of(self.example, self.judge.family)

    def read_boxes(self, text: str) -> BoxReading:
        """Without a picture, as in a row with a video, the numbers stay as they are written."""
        if self.picture:
            return read_boxes(text, self.picture, self.judge.family.vision)
        written = objects_in(text)
        boxes = [Detection(label=one.label, bbox=one.corners) for one in written if one.corners]
        return BoxReading(boxes, len(written) - len(boxes))

    @cached_property
    def boxes(self) -> list[Detection]:
        if self.example.objects is not None or not self.solutions:
            return list(self.example.objects or ())
        return self.read_boxes(tagged_answers(self.solutions[0])[-1]).detections

    @property
    def largest_coordinate(self) -> float:
        if self.picture:
            return max(self.judge.family.vision.box_scale(self.picture))
        return max(value for box in self.boxes for value in box["bbox"])

    @cached_property
    def records(self) -> list[str]:
        """The solutions that are JSON."""
        return [text for one in self.solutions if fields.parsed(text := tagged_answers(one)[-1]) is not None]

    def asks_for_boxes(self) -> bool:
        """A row without boxes does so if it belongs to a set of boxes. Its right answer is then to give none."""
        if self.boxes or not (self.picture and self.solutions):
            return bool(self.boxes)
        return self.example.objects is not None or self.judge.task.kind == "boxes"


@dataclass(frozen=True)
class Turn:
    """A completion, after any start that the prompt has for it."""

    text: str
    tokens: int
    row: Row

    @cached_property
    def answer(self) -> str:
        return self.row.judge.without_thought(self.text)


@dataclass(frozen=True)
class BuiltIn:
    """A reward, and the rows that it applies to."""

    score: Callable[[Turn], float]
    applies: Callable[[Row], object] = lambda row: row.solutions
    needs: str = "a solution"
    """What those rows have."""
    compares: bool = True
    """Whether it sets an answer against the solution, which then scores higher than an empty answer."""


def _accuracy(turn: Turn) -> float:
    row, said = turn.row, only(final_answers(turn.answer)) or ""
    solutions = [final_answers(one)[-1] for one in row.solutions]
    return float(turn.answer in row.solutions or is_any_right(said, solutions, row.options, row.judge.classes))


def _format(turn: Turn) -> float:
    text = turn.row.judge.with_usual_marks(turn.text).strip()
    if any(text.count(tag) != 1 for tag in (THINK, END_THINK, "<answer>", "</answer>")):
        return 0.0
    parts = _FORMAT.fullmatch(text)
    return float(bool(parts and re.search(r"[^\W_]", parts[1]) and parts[2].strip()))


def _on_text(metric: str, scale: float = 1) -> BuiltIn:
    def score(turn: Turn) -> float:
        solutions = turn.row.solutions
        is_short = len(words(tagged_answers(solutions[0])[-1])) <= LONGEST_SHORT_ANSWER
        answers_in = final_answers if is_short or metric.endswith("accuracy") else tagged_answers
        said, right = only(answers_in(turn.answer)), [answers_in(one)[-1] for one in solutions]
        if not said or (is_short and not any(denies_alike(said, one) for one in right)):
            return 0.0
        return _measured(metric, Attempt(said, right)) / scale

    return BuiltIn(score)


def _measured(metric: str, attempt: Attempt) -> float:
    return _or_right(BY_NAME[metric].measure([attempt], Task()).rows[0])


def _or_right(score: float | None) -> float:
    """A metric has no score where there was nothing to find and nothing was given, which is the right answer."""
    return 1.0 if score is None else score


def _on_boxes(measure: Callable[[Attempt], float | None], with_points: bool = False) -> BuiltIn:
    def score(turn: Turn) -> float:
        row, text = turn.row, "\n".join(tagged_answers(turn.answer))  # the boxes of a second answer are spare ones
        boxes, malformed = row.read_boxes(points_as_boxes(text, row.largest_coordinate) if with_points else text)
        return _or_right(measure(Attempt(text, row.solutions, True, boxes, row.boxes, malformed))) if text else 0.0

    return BuiltIn(score, Row.asks_for_boxes, "a box in its solution")


def _on_json(metric: str) -> BuiltIn:
    def score(turn: Turn) -> float:
        said = only(tagged_answers(turn.answer)) or ""
        return _measured(metric, Attempt(said, turn.row.records)) * _valid_json(turn)

    return BuiltIn(score, lambda row: row.records, "a solution in JSON")


def _valid_json(turn: Turn) -> float:
    """An empty object is valid, but would be a free reward unless it is the solution."""
    said = only(tagged_answers(turn.answer)) or ""
    may_be_empty = not all(map(fields.fields_of, turn.row.records))
    return float(fields.parsed(said) is not None and (may_be_empty or bool(fields.fields_of(said))))


def _soft_overlong(turn: Turn) -> float:
    """It is 0 until near the limit, so that giving up early earns nothing."""
    longest, margin = turn.row.judge.settings.overlong_range
    return max(min((longest - margin - turn.tokens) / margin, 0), -1)


def _repetition(turn: Turn) -> float:
    settings, said = turn.row.judge.settings, words(turn.text)
    size = settings.repetition_n_grams
    runs = [tuple(said[start : start + size]) for start in range(len(said) - size + 1)]
    repeated = len(runs) - len(set(runs))
    return settings.repetition_max_penalty * repeated / len(runs) if repeated else 0.0


def _of_any_row(score: Callable[[Turn], float]) -> BuiltIn:
    return BuiltIn(score, lambda _: True, compares=False)


BUILT_IN = {
    "accuracy": BuiltIn(_accuracy),
    "format": _of_any_row(_format),
    "box_iou": _on_boxes(detection.mean_iou),
    "box_f1": _on_boxes(lambda attempt: detection.f1([attempt]).rows[0]),
    "point_in_box": _on_boxes(detection.share_of_hits, with_points=True),
    "anls": _on_text("anls"),
    "soft_overlong": _of_any_row(_soft_overlong),
    "repetition": _of_any_row(_repetition),
    "exact_match": _on_text("exact_match"),
    "class_accuracy": BuiltIn(_accuracy, lambda row: row.solutions and row.judge.classes, "a class as its solution"),
    "vqa_accuracy": _on_text("vqa_accuracy"),
    "relaxed_accuracy": _on_text("relaxed_accuracy"),
    "rouge-l": _on_text("rouge-l", scale=100),
    "field_f1": _on_json("field_f1"),
    "all_fields_right": _on_json("all_fields_right"),
    "valid_json": _of_any_row(_valid_json),
}
