"""How strongly a model speaks against a row's label, as a score and in words."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from seetune.core.findings import counted
from seetune.core.results import Answer, Detection, Suspect
from seetune.metrics import fields
from seetune.metrics.attempts import attempt_of

LOSS_SHARE = 0.1
"""The loss alone orders the rows whose answer the model repeats. It is small, since hard rows have a high loss too."""
SURE = 0.5
"""From this margin on, the model puts most of its probability on another token."""
AGREEING = 0.5
"""Up to this disagreement, the answer would pass as right: it is the usual threshold of IoU."""
SHOWN_CHARACTERS = 40
SHOWN_FIELDS = 3


def suspect_of(answer: Answer, trained_on: bool | None, has_conflict: bool) -> Suspect:
    """Scores a row highly only if the answer differs in substance, and the model is sure of the difference.

    Either alone is common in sound rows. A model that cannot read a picture gives another answer, and one that puts an
    edge at 199 is sure of its first digit although the label says 200.
    """
    assert answer.loss is not None
    assert answer.margin is not None
    disagreement = _disagreement(answer.scores)
    score = (1 - LOSS_SHARE) * disagreement * answer.margin + LOSS_SHARE * -math.expm1(-answer.loss)
    reason = _reason(answer, disagreement, is_sure=answer.margin >= SURE)
    if has_conflict:
        reason += " Another row asks the same and has another answer."
    copied = {name: value for name, value in vars(answer).items() if name in Suspect.__dataclass_fields__}
    return Suspect(**copied, trained_on=trained_on, score=score, reason=reason, disagreement=disagreement)


def _disagreement(scores: dict[str, float]) -> float:
    for name in ("box_iou", "box_f1", "class_accuracy", "field_f1", "all_fields_right"):
        if name in scores:
            return 1 - scores[name]
    return 1 - max(scores["exact_match"], scores["rouge-l"] / 100, scores.get("vqa_accuracy", 0))


def _reason(answer: Answer, disagreement: float, is_sure: bool) -> str:
    if disagreement == 0:
        # The token may be in an earlier answer of the row, or in a spelling that the scores ignore.
        return f"The model agrees with the label{', but expects other wording in the row' if is_sure else ''}."
    if not answer.scores["stop_rate"]:
        return "The model's answer was cut off at max_new_tokens, so it says little about the label."
    return f"{_difference(answer, disagreement)} It is {'sure' if is_sure else 'not sure'} of the difference."


def _difference(answer: Answer, disagreement: float) -> str:
    attempt = attempt_of(answer)
    if attempt.malformed_boxes:
        return "The model's answer has a malformed box."
    if attempt.boxes is not None:
        said, meant = _boxes_counted(attempt.boxes), _boxes_counted(attempt.true_boxes)
        if said != meant:
            return f"The model finds {said}, where the label has {meant}."
        return f"The model's boxes overlap the label's by {1 - disagreement:.0%}."
    if "valid_json" in answer.scores:
        if not answer.scores["valid_json"]:
            return "The model's answer is not valid JSON."
        wrong = [field for field in fields.compared(attempt.text, attempt.right[0]) if not field.right]
        told = [f"{one.path} as {_quoted(*one.answer)}, not {_quoted(*one.label)}" for one in wrong[:SHOWN_FIELDS]]
        more = f"; and {counted(len(wrong) - len(told), 'further field')} otherwise" if len(wrong) > len(told) else ""
        return f"The model reads {'; '.join(told)}{more}."
    if max(len(attempt.text), len(attempt.right[0])) > SHOWN_CHARACTERS:
        return f"The model's answer has {1 - disagreement:.0%} in common with the label."
    return f"The model answers {_quoted(attempt.text)}, where the label is {_quoted(attempt.right[0])}."


def _boxes_counted(boxes: Sequence[Detection]) -> str:
    counts = sorted(Counter(box["label"] for box in boxes if box.get("ignored") != "crowd").items())
    told = (f"{count} {name}" if name else f"{count} {'box' if count == 1 else 'boxes'}" for name, count in counts)
    return " and ".join(told) or "no box"


def _quoted(*texts: str) -> str:
    text = ", ".join(texts)
    return f'"{text[:SHOWN_CHARACTERS]}{"…" * (len(text) > SHOWN_CHARACTERS)}"' if text else "nothing"


def cautions(suspects: Sequence[Suspect], cut_off: int) -> Iterator[str]:
    """Yields the reasons for which this model may be a poor judge of these rows."""
    differing = sum(one.disagreement > AGREEING for one in suspects)
    if differing > len(suspects) / 2:
        yield (
            f"The model disagrees with {differing:,} of {counted(len(suspects), 'label')}, so the first rows may only "
            "be hard for it. Audit with a model that has learned the task."
        )
    trained = [one for one in suspects if one.trained_on]
    if trained and not any(one.disagreement for one in trained):
        yield (
            "The model repeats every training label, so it may have learned wrong ones by heart. Audit an earlier "
            "checkpoint too."
        )
    if cut_off:
        yield f"The model's answer was cut off in {counted(cut_off, 'row')}. Raise max_new_tokens."
