"""Which classes each labelled set of a run is asked for."""

from collections.abc import Sequence

from seetune.config.datasets import DatasetSpec
from seetune.config.schema import RowSettings, RunConfig
from seetune.core.errors import DataError, did_you_mean
from seetune.core.events import Note, Reporter
from seetune.core.task import ClassList, Task
from seetune.data.labels.rows import Asking
from seetune.data.labels.sets import classes_in

MOST_LISTED = 100
_WHERE_NAMES_GO = {"YOLO": "data.yaml or classes.txt", "WebDataset": "classes.txt", "imagefolder": "its metadata file"}
"""The formats whose labels may be only the numbers of their classes."""


def with_classes(config: RunConfig, trained: Task | None, report: Reporter) -> list[DatasetSpec]:
    """Returns the training sets and then the evaluation sets, each labelled one with the classes of its question.

    Evaluation asks what training asked. For a model that is already trained, `trained` says what that was.
    """
    settings, specs, count = config.rows, [*config.train_sets, *config.eval_sets], len(config.train_sets)
    found = _own_classes(specs, report)
    in_training = list(trained.class_lists if trained else filter(None, found[:count]))
    in_training = [one for one in in_training if one.names]
    if settings.classes:
        _check_key(settings, [*filter(None, found), *in_training], bool(specs), report)
        found = [one and ClassList(for_boxes=one.for_boxes, names=tuple(sorted({*settings.classes}))) for one in found]
    elif not settings.prompt:
        if not trained and len({_question(one) for one in in_training}) > 1:
            text = "The training sets have different classes, so their questions differ."
            report(Note(f"{text} For one question, set classes or prompt.", warning=True))
        has_question = bool(in_training or (trained and trained.question))
        for number in range(0 if trained else count, len(specs)) if has_question else ():
            if (own := found[number]) and own.names:
                found[number] = _as_in_training(specs[number].name, own, in_training, report)
    return [
        spec.model_copy(update={"labels": spec.labels.model_copy(update={"classes": classes})}) if spec.labels else spec
        for spec, classes in zip(specs, found, strict=True)
    ]


def _own_classes(specs: Sequence[DatasetSpec], report: Reporter) -> list[ClassList | None]:
    """The splits of one set share its classes, which are looked for once."""
    known: dict[tuple[str, str], ClassList] = {}
    found = []
    for spec in specs:
        key = repr(spec.labels), spec.encoding
        if spec.labels and key not in known:
            own = known[key] = classes_in(spec.labels, spec.encoding, report)
            place = _WHERE_NAMES_GO.get(spec.labels.format)
            if place and own.names and not spec.labels.names and all(map(str.isdecimal, own.names)):
                text = f"The classes of {spec.name} are numbers, and are learned as such."
                report(Note(f"{text} If they have names, write those into {place}.", warning=True))
        found.append(known.get(key))
    return found


def _check_key(settings: RowSettings, lists: list[ClassList], has_data: bool, report: Reporter) -> None:
    real = sorted({name for one in lists for name in one.names})
    if has_data and not real:
        report(Note("classes: no effect, because no data set is made of pictures with classes or boxes.", True))
    elif real and (unknown := [name for name in settings.classes if name not in real]):
        hint = did_you_mean(unknown[0], real)
        raise DataError(f"classes: no label has the class '{unknown[0]}'.{hint} The classes are {_listed(real)}.")


def _as_in_training(name: str, own: ClassList, in_training: list[ClassList], report: Reporter) -> ClassList:
    """Returns the training list that is most like the set's own. One that shares no class is of another task."""
    names = set(own.names)
    alike = [one for one in in_training if one.for_boxes == own.for_boxes and not names.isdisjoint(one.names)]
    if not alike:
        text = f"{name} is asked {_question(own)!r}, since no labelled training set has any of its classes."
        report(Note(f"{text} To ask what the model was trained on, set prompt.", warning=True))
        return own
    nearest = min(alike, key=lambda one: (len(names.difference(one.names)), len(one.names)))
    if others := sorted(names.difference(nearest.names)):
        text = f"{name} is asked for the classes of training, so its labels of {_listed(others)} are left out."
        report(Note(f"{text} To score them too, name all classes under classes.", warning=True))
    return nearest


def _question(classes: ClassList) -> str:
    return Asking(classes.for_boxes, classes.names, None).question()


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - MOST_LISTED:,} more" if len(names) > MOST_LISTED else ""
    return ", ".join(names[:MOST_LISTED]) + more
