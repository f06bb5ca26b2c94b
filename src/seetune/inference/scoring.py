"""From generated tokens to scored answers, and to the controls that they are set against."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Protocol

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
from seetune.metrics.attempts import Attempt, Measured, among, attempt_of, rewards_among
from seetune.metrics.custom import OwnMetric
from seetune.metrics.table import (
    BY_NAME,
    OF_BOXES,
    REWARD,
    Metric,
    labelled_places,
    measured,
    measured_rewards,
    metrics_for,
    row_scores,
    summary,
)
from seetune.metrics.verdict import Contest


class Rewarder(Protocol):
    """What a stage scores answers with."""

    @property
    def names(self) -> tuple[str, ...]: ...

    def __call__(self, completions: Mapping[int, Completion], step: int) -> dict[int, dict[str, float]]:
        """Returns the scores that apply to each answer, by its row's example id. It calls no other rank."""


@dataclass(frozen=True)
class Scored:
    """What one model has made of some rows."""

    metrics: dict[str, float]
    answers: dict[int, Answer] = field(default_factory=dict)
    """By example id, in file order."""
    task: Task = field(default_factory=Task)
    measures: dict[str, Measured] = field(default_factory=dict)
    """Only on the first rank, which alone scores, so that the ranks agree even if the user's function is random."""
    completions: Mapping[int, Completion] = field(default_factory=dict)
    """The answers as they were generated, if they have rewards."""
    step: int = 0


@dataclass(frozen=True)
class Scoring:
    """What decides the scores, apart from the rows."""

    trained: Task | None
    """The task of the model's training rows, if it is known."""
    own: Sequence[OwnMetric] = ()
    best_metric: str = ""
    """It is measured whatever the task is, since it picks the best checkpoint."""
    rewarder: Rewarder | None = None

    def rewarded(self, answers: dict[int, Answer], said: Mapping[int, Completion], step: int) -> dict[int, Answer]:
        """Returns the answers with the rewards of what was `said`, in place of any that they had."""
        if self.rewarder is None:
            return answers
        rewards = self.rewarder({key: said[key] for key in answers}, step)

        def scores(key: int) -> dict[str, float]:
            own = answers[key].scores
            return {name: own[name] for name in own if name not in rewards_among(own)} | rewards[key]

        return {key: replace(answer, scores=scores(key)) for key, answer in answers.items()}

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
        chosen = {}
        if candidates := self._constants(tuned, constant, "training" if from_training else "evaluation"):
            source, constant, measures["constant"] = max(candidates, key=lambda one: _mean_reward(one[2]))
            chosen = {"constant_answer": constant.text, "constant_from": source}
        if shuffled:
            others = [attempt_of(shuffled.get(key, answer)) for key, answer in tuned.answers.items()]
            measures["shuffled"] = self._measured(task, answers, others, is_control=True)
        groups = groups_of_rows(corpus, tuned.answers)
        trained_on = known.count_trained(corpus, np.array(list(tuned.answers))) if known else None
        is_from_training = chosen.get("constant_from") == "training"
        return Contest(task, attempts, groups, measures, trained_on, is_from_training).judged() | chosen

    def _constants(
        self, tuned: Scored, label: ConstantAnswer | None, source: str
    ) -> list[tuple[str, ConstantAnswer, dict[str, Measured]]]:
        """Scores the answers that may be best if given to every row, and says where each is from.

        A bare label may earn little of a reward that asks for a form, so the model's commonest answer is tried too.
        """
        answers = list(tuned.answers.values())
        tried = [(source, label, Completion([], label.text, "stop"))] if label else []
        if self.rewarder:
            commonest = Counter(answer.predict for answer in answers).most_common(1)[0][0]
            key = next(key for key, answer in tuned.answers.items() if answer.predict == commonest)
            tried.append(("answers", _as_constant(tuned.answers[key]), tuned.completions[key]))
        found = []
        for name, constant, completion in tried:
            try:
                rewarded = self.rewarded(tuned.answers, dict.fromkeys(tuned.answers, completion), tuned.step)
            except ConfigError:  # the user's function need not cope with an answer that the model has not given
                continue
            always = [_said_always(constant, attempt_of(answer), answer) for answer in rewarded.values()]
            found.append((name, constant, self._measured(tuned.task, answers, always, is_control=True)))
        return found

    def _measured(
        self, task: Task, answers: Sequence[Answer], attempts: Sequence[Attempt], is_control: bool = False
    ) -> dict[str, Measured]:
        """The user's function may have no score for a control, as a correlation has none for a constant answer."""
        measures = measured_rewards(attempts) if self.rewarder else {}
        measures |= measured(attempts, task, self.metrics(task))
        places = labelled_places(attempts)
        origins = [Origin(one.dataset, one.file, one.row) for one in answers]
        for own in self.own if places else ():
            with suppress(ConfigError) if is_control else nullcontext():
                found = own.measure([attempts[place] for place in places], [origins[place] for place in places])
                measures |= {name: among(one, places, len(attempts)) for name, one in found.items()}
        return measures


def _mean_reward(measures: Mapping[str, Measured]) -> float:
    return summary({name: one for name, one in measures.items() if name == REWARD.name}).get(REWARD.name, -math.inf)


def _as_constant(answer: Answer) -> ConstantAnswer:
    size = answer.picture_size or [1, 1]
    boxes = [
        {**box, "bbox": [value / size[n % 2] for n, value in enumerate(box["bbox"])]} for box in answer.boxes or ()
    ]
    return ConstantAnswer(text=attempt_of(answer).text, boxes=boxes)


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
    clips = [list(source.clip or (0, 0)) for source in sources]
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
        clips=clips if any(map(any, clips)) else [],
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
