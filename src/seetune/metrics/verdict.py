"""Whether a model has learned to see: its score against two controls that cannot, in plain words."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from seetune.core.findings import counted
from seetune.core.task import Task
from seetune.metrics.attempts import Attempt, Measured
from seetune.metrics.bootstrap import FEWEST_GROUPS, interval_of, resampled
from seetune.metrics.table import BY_NAME, details_of, main_metric, summary

CONTROLS = ("constant", "shuffled")
SHARE_OF_ONE_ANSWER = 0.9
WORSE = "Tuning made the model worse"


@dataclass(frozen=True)
class Contest:
    """The scores of a model, its base and its controls, on the same rows."""

    task: Task
    attempts: Sequence[Attempt]
    """The tuned model's."""
    groups: Sequence[Hashable]
    """Equal for the rows that show the same pictures, and for equal rows without any."""
    measures: Mapping[str, Mapping[str, Measured]]
    """For `tuned`, and for those of `base`, `constant` and `shuffled` that there are."""
    trained_on: int | None = None
    """How many of the rows the model was trained on, if that is known."""
    constant_from_training: bool = False

    def judged(self) -> dict[str, Any]:
        """Returns the fields that a stored evaluation has about this."""
        scores = {model: summary(own) for model, own in self.measures.items()}
        wanted = {(model, name): self.measures[model][name] for model, own in scores.items() for name in own}
        draws = resampled(wanted, self.groups)
        intervals: dict[str, dict[str, Any]] = {model: {} for model in scores}
        for (model, name), values in draws.items():
            if interval := interval_of(values):
                intervals[model][name] = interval
        main = self._main
        leads = {
            model: interval_of(draws["tuned", main] - draws[model, main])
            for model in scores
            if model != "tuned" and ("tuned", main) in draws and (model, main) in draws
        }
        shown = {model: format(own[main], BY_NAME[main].number_format) for model, own in scores.items() if main in own}
        beaten = {model for model, lead in leads.items() if lead and lead[0] > 0}
        controls = [model for model in CONTROLS if model in leads]
        warnings = self._sameness()
        for control in controls:
            if control not in beaten:
                is_ahead = scores["tuned"][main] > scores[control][main]
                warnings.append(self._not_beaten(control, is_ahead, shown))
        if (lead := leads.get("base")) and lead[1] < 0 and self._has_enough_rows:
            warnings.append(f"{WORSE}: {self._against(shown, 'base')} before.")
        learned = self._learned(controls, beaten)
        if learned is None and controls and not self._has_enough_rows:
            warnings.append(f"These rows are too few to show that the model has learned. {self._more_rows}")
        if not any(attempt.has_label for attempt in self.attempts) and main not in scores["tuned"]:
            warnings.append("No row has an answer to compare the model's with. Evaluate on rows that have answers.")
        verdict = verdict_sentences(learned, self._score_name, shown, self.trained_on, self.constant_from_training)
        return {
            "task": self.task.model_dump(mode="json", exclude={"constant"}),
            "main_metric": main,
            "controls": {model: scores[model] for model in CONTROLS if model in scores},
            "intervals": intervals,
            "distinct_answers": len({attempt.text for attempt in self.attempts}),
            "learned": learned,
            "verdict": " ".join(verdict),
            "warnings": warnings,
            "details": details_of(self.attempts, self.task),
        }

    @cached_property
    def _main(self) -> str:
        return main_metric(self.task, summary(self.measures["tuned"]))

    @property
    def _has_enough_rows(self) -> bool:
        return len(set(self.groups)) >= FEWEST_GROUPS

    @property
    def _more_rows(self) -> str:
        return f"Evaluate on at least {FEWEST_GROUPS} different pictures or questions, and on 100 or more if you can."

    def _learned(self, controls: list[str], beaten: set[str]) -> bool | None:
        """Returns None if the rows cannot tell."""
        if not controls or not self._has_enough_rows:
            return None
        # One answer for all rows can beat training's constant one, if these rows have other labels more often.
        return beaten.issuperset(controls) and len({attempt.text for attempt in self.attempts}) > 1

    def _against(self, shown: Mapping[str, str], model: str) -> str:
        return f"its {self._score_name} is {shown['tuned']}, against {shown[model]}"

    @property
    def _score_name(self) -> str:
        label = BY_NAME[self._main].label
        return label if label[1].isupper() else label[0].lower() + label[1:]

    def _sameness(self) -> list[str]:
        """Warns of a model that nearly always gives one answer, where the labels differ."""
        rows = len(self.attempts)
        same = max(Counter(attempt.text for attempt in self.attempts).values())
        most_of_a_label = max(Counter(attempt.right[0] for attempt in self.attempts).values())
        if same == rows > most_of_a_label:
            return [f"The model gives one and the same answer to all {rows:,} rows."]
        if same >= SHARE_OF_ONE_ANSWER * rows and most_of_a_label <= rows / 2:
            return [f"The model gives one and the same answer to {same:,} of {counted(rows, 'row')}."]
        return []

    def _not_beaten(self, control: str, is_ahead: bool, shown: Mapping[str, str]) -> str:
        than = "one constant answer" if control == "constant" else "with shuffled pictures"
        if not is_ahead:
            return f"The model does no better than {than}: {self._against(shown, control)}."
        return (
            f"It is not proven that the model does better than {than}: {self._against(shown, control)}, but on these "
            "rows that lead can be chance. Evaluate on more rows, or train for longer."
        )


def verdict_sentences(
    learned: bool | None,
    score_name: str,
    shown: Mapping[str, str],
    trained_on: int | None,
    constant_from_training: bool,
    say: Callable[..., str] = str.format,
) -> list[str]:
    """`shown` has the main score of the model and of its controls. `say` fills a text in, and may translate it."""
    if learned is None:
        return [say("These rows cannot show whether the model has learned.")]
    against = {
        "constant": "{score} for the training rows' best constant answer"
        if constant_from_training
        else "{score} for the best constant answer",
        "shuffled": "{score} with the pictures shuffled",
    }
    beside, *other = (say(against[control], score=shown[control]) for control in CONTROLS if control in shown)
    if other:
        beside = say("{one} and {other}", one=beside, other=other[0])
    scores = [
        say("Its {metric} is {score}, against {controls}.", metric=score_name, score=shown["tuned"], controls=beside)
    ]
    if learned and trained_on:
        by_heart = "But it was trained on {n} of these rows, and may only know them by heart."
        scores.append(say(by_heart, n=f"{trained_on:,}"))
    if "shuffled" in shown:
        opening = "The model has learned to see." if learned else "Nothing shows that the model has learned to see."
        return [say(opening), *scores]
    opening = "The model beats a constant answer." if learned else "Nothing shows that the model has learned."
    return [say(opening), *scores, say("These rows have no pictures to shuffle.")]
