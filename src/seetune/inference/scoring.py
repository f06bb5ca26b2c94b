"""From generated tokens to scored answers, and to the controls that they are set against."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import numpy as np

from seetune.core.conversation import Origin
from seetune.core.errors import ConfigError
from seetune.core.example import Example
from seetune.core.results import Answer
from seetune.core.task import ConstantAnswer, Task
from seetune.data.corpus import Corpus
from seetune.data.detections import read_boxes
from seetune.data.known_rows import KnownRows
from seetune.distributed.ranks import Ranks
from seetune.families.base import Family
from seetune.inference.generation import Completion, prompt_of
from seetune.inference.shuffling import pictures_id
from seetune.inference.tasks import label_of, picture_of, true_boxes
from seetune.metrics.attempts import Attempt, Measured, attempt_of
from seetune.metrics.custom import OwnMetric
from seetune.metrics.table import BY_NAME, OF_BOXES, Metric, measured, metrics_for, row_scores, summary
from seetune.metrics.verdict import Contest


@dataclass(frozen=True)
class Scored:
    """What one model has made of some rows."""

    metrics: dict[str, float]
    answers: dict[int, Answer] = field(default_factory=dict)
    """By example id, in file order."""
    task: Task = field(default_factory=Task)
    measures: dict[str, Measured] = field(default_factory=dict)
    """Only on the first rank, which alone scores, so that the ranks agree even if the user's function is random."""


@dataclass(frozen=True)
class Scoring:
    """What decides the scores, apart from the rows."""

    trained: Task | None
    """The task of the model's training rows, if it is known."""
    own: Sequence[OwnMetric] = ()
    best_metric: str = ""
    """It is measured whatever the task is, since it picks the best checkpoint."""

    def metrics(self, task: Task) -> list[Metric]:
        extra = [BY_NAME[self.best_metric]] if self.best_metric in BY_NAME else []
        own = [one.name for one in self.own]
        return [metric for metric in dict.fromkeys([*metrics_for(task), *extra]) if metric.name not in own]

    def reads_boxes(self, task: Task) -> bool:
        return any(metric in OF_BOXES for metric in self.metrics(task))

    def scored(self, task: Task, answers: Mapping[int, Answer], ranks: Ranks) -> Scored:
        measures: dict[str, Measured] = {}

        def score() -> tuple[dict[str, float], list[dict[str, float]]]:
            if answers:
                measures.update(self._measured(task, list(answers.values()), list(map(attempt_of, answers.values()))))
            return summary(measures), [row_scores(measures, row) for row in range(len(answers))]

        metrics, rows = ranks.leader_only(score)
        scored = {key: replace(answer, scores=own) for (key, answer), own in zip(answers.items(), rows, strict=True)}
        return Scored(metrics, scored, task, measures)

    def judged(
        self, models: Mapping[str, Scored], shuffled: Mapping[int, Answer], corpus: Corpus, known: KnownRows | None
    ) -> dict[str, Any]:
        """Sets the tuned model against its controls, and its base if that is among the models. Call it on rank 0."""
        tuned = models["tuned"]
        task, answers = tuned.task, list(tuned.answers.values())
        if not answers:
            return {}
        attempts = list(map(attempt_of, answers))
        measures = {name: one.measures for name, one in models.items() if one.answers.keys() == tuned.answers.keys()}
        from_training = self.trained.constant if self.trained and _is_alike(self.trained, task) else None
        constant = from_training or task.constant
        assert constant is not None
        always = [_said_always(constant, *row) for row in zip(attempts, answers, strict=True)]
        measures["constant"] = self._measured(task, answers, always, is_control=True)
        if shuffled:
            others = [attempt_of(shuffled.get(key, answer)) for key, answer in tuned.answers.items()]
            measures["shuffled"] = self._measured(task, answers, others, is_control=True)
        groups = groups_of_rows(corpus, tuned.answers)
        chosen = {"constant_answer": constant.text, "constant_from": "training" if from_training else "evaluation"}
        trained_on = known.count_trained(corpus, np.array(list(tuned.answers))) if known else None
        return Contest(task, attempts, groups, measures, trained_on, from_training is not None).judged() | chosen

    def _measured(
        self, task: Task, answers: Sequence[Answer], attempts: Sequence[Attempt], is_control: bool = False
    ) -> dict[str, Measured]:
        """The user's function may have no score for a control, as a correlation has none for a constant answer."""
        measures = measured(attempts, task, self.metrics(task))
        for own in self.own:
            with suppress(ConfigError) if is_control else nullcontext():
                measures |= own.measure(attempts, [Origin(one.dataset, one.file, one.row) for one in answers])
        return measures


def groups_of_rows(corpus: Corpus, ids: Iterable[int]) -> list[Hashable]:
    """Returns what the bootstrap draws: one value for the rows that show the same pictures, or that are equal."""
    content = corpus.column("content")
    return [pictures_id(corpus.example(one)) or int(content[one]) for one in ids]


def _is_alike(trained: Task, task: Task) -> bool:
    """Whether the training rows' constant answer is a fair control. On rows of another task it is too easy to beat."""
    if task.kind == "classes":
        return bool(trained.constant and trained.constant.text.casefold() in map(str.casefold, task.classes))
    return (trained.kind, trained.short_answers) == (task.kind, task.short_answers)


def _said_always(constant: ConstantAnswer, attempt: Attempt, answer: Answer) -> Attempt:
    boxes = None if attempt.boxes is None else constant.boxes_on(answer.picture_size) if answer.picture_size else []
    return attempt._replace(text=constant.text, stopped=True, boxes=boxes, malformed_boxes=0)


def confidence_of(completion: Completion) -> float | None:
    return math.exp(fmean(completion.log_probs)) if completion.log_probs else None


def answer_of(example: Example, completion: Completion, family: Family, with_boxes: bool) -> Answer:
    """Returns the answer with all that its scores are made from. Of the scores, it has only `stop_rate`."""
    renderer, prompt, origin = family.renderer, prompt_of(example.sequences[0], family), example.origin
    texts = [completion.text, label_of(example, family), *example.accepted]
    said, label, *_ = plain = list(map(renderer.without_thought, texts))
    sources = [media.source for media in prompt.media]
    answer = Answer(
        dataset=origin.dataset,
        file=origin.file,
        row=origin.row,
        prompt=renderer.text_of(prompt.input_ids.tolist()),
        label=texts[1],
        predict=completion.text,
        scores={"stop_rate": float(completion.finish_reason == "stop")},
        accepted=list(example.accepted),
        media=[next(filter(None, source.urls), source.files[0]) for source in sources],
        confidence=confidence_of(completion),
        without_thoughts=plain if plain != texts else [],
    )
    if not with_boxes:
        return answer
    picture = picture_of(example, family)
    if picture is None:
        return replace(answer, boxes=[], label_boxes=[])
    spans = renderer.token_spans(completion.token_ids, completion.log_probs or (), said)
    boxes, malformed = read_boxes(said, picture, family.vision, spans)
    true, size = true_boxes(example, label, family), list(picture.source.file_size)
    return replace(answer, boxes=boxes, malformed_boxes=malformed, label_boxes=true, picture_size=size)


def said_to(answer: Answer, other: Answer) -> Answer:
    """Returns the row of `answer` with what the model said to `other`. Boxes keep their place on the picture."""
    if other.predict == answer.predict:  # fixed pixels would else move with the picture's size, and seem to be seen
        return answer
    boxes = other.boxes
    if boxes and answer.picture_size and other.picture_size:
        scales = [own / theirs for own, theirs in zip(answer.picture_size, other.picture_size, strict=True)]
        boxes = [box | {"bbox": [value * scales[n % 2] for n, value in enumerate(box["bbox"])]} for box in boxes]
    plain = [attempt_of(other).text, *attempt_of(answer).right]
    said = {"predict": other.predict, "scores": other.scores, "malformed_boxes": other.malformed_boxes}
    return replace(answer, boxes=boxes, without_thoughts=plain, **said)  # type: ignore[arg-type]
