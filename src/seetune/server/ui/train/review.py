"""All that the view has to say about a draft before it is started."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from seetune.core.errors import SeetuneError
from seetune.reporting.words import _
from seetune.server.ui.data import tasks
from seetune.server.ui.data.inputs import inputs_of
from seetune.server.ui.draft import FIRST_DRAFT, FIRST_MODEL, settings_of, with_key
from seetune.server.ui.train import checking, destination
from seetune.server.ui.train.opening import last_start, trusted
from seetune.server.ui.train.remarks import Places, Remark
from seetune.server.ui.train.secrets import secrets_in
from seetune.server.ui.visit import Visit
from seetune.server.ui.yaml_text import written_in

_QUICK_START = next(line for line in FIRST_DRAFT.splitlines() if line.startswith("#"))
"""It tells the first draft from a file that has the same values on purpose."""


@dataclass
class Review:
    draft: str
    settings: dict[str, Any] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)
    """The values that the keys which are not written have with these settings."""
    remarks: list[Remark] = field(default_factory=list)
    is_waiting: bool = False
    run: Path | None = None
    """It is known once the settings are accepted."""
    is_named: bool = False
    """Whether the draft names that very folder. Else it is a free one, or a version in ms-swift's manner."""

    def stored_for(self, name: str) -> str:
        """Returns the YAML that trains into the folder of that name."""
        if self.is_named:
            return self.draft
        text = with_key(self.draft, "output_dir", name)
        return with_key(text, "add_version", False) if self.settings.get("model") else text


def reviewed(visit: Visit, turn: str) -> Review:
    """Checks the draft as the command would. The same `turn` gets the same job."""
    review, places = Review(visit.draft), Places(visit.draft)
    try:
        review.remarks = secrets_in(visit.draft)
        if not review.remarks:
            _check(visit, review, places, turn)
    except SeetuneError as error:
        review.remarks += places.of_error(error)
    return review


def _check(visit: Visit, review: Review, places: Places, turn: str) -> None:
    given = settings_of(visit.draft)
    review.settings = {key: value for key, value in given.items() if value is not None}
    named = review.settings.get("output_dir")
    asked = destination.usual_name(visit.folders, review.settings) if named is None else named
    # The turn stands for the tab, so that Start's job and the fields' job do not replace each other.
    job = visit.site.workers.job("settings", turn, checking.check, given | {"output_dir": asked}, turn)
    checked = job.value or checking.Checked()
    values = checked.values | {"output_dir": asked}
    review.defaults = {key: value for key, value in values.items() if key not in review.settings}
    review.is_waiting = not job.done
    if job.error:
        raise job.error
    if job.done:
        review.run = visit.folders.inside(checked.folder, "output_dir")
        review.is_named = named is not None and review.run == visit.folders.inside(str(named), "output_dir")
        review.remarks += places.of_notes(job.notes) + _advice(visit.draft, checked)


def _advice(draft: str, checked: checking.Checked) -> list[Remark]:
    """Says what the fields alone would hide."""
    found, values = [], checked.values
    if checked.own_validation:
        text = _("The data has its own validation split, which a held-out share leaves unused.")
        found.append(Remark(text, "warning", "val_size", button=_("Use that split"), changes={"val_size": ""}))
    is_other_model = Path(FIRST_MODEL).name not in values["model_name_or_path"]
    trains_in_full = "full" in (values["train_vision"], values["train_language"])
    first = written_in(FIRST_DRAFT)
    for key, is_unsuited in (("image_max_pixels", is_other_model), ("learning_rate", is_other_model or trains_in_full)):
        if is_unsuited and values[key] == first[key] and _QUICK_START in draft:
            text = _("`{key}` was chosen for a quick start with LoRA on SmolVLM-256M.", key=key)
            found.append(Remark(text, "warning", key, button=_("Use the default"), changes={key: ""}))
    if values["image_size"] and values["image_max_pixels"]:
        text = _("`image_size` in the YAML limits the pictures too.")
        found.append(Remark(text, "", "image_max_pixels", button=_("Remove it"), changes={"image_size": ""}))
    if (times := values["gradient_accumulation_steps"]) > 1:
        rows = times * values["per_device_train_batch_size"]
        text = _("With `gradient_accumulation_steps`, a step has {n} rows on each device.", n=rows)
        found.append(Remark(text, "", "per_device_train_batch_size"))
    return found


def in_the_way(visit: Visit, review: Review) -> list[Remark]:
    """Says what the command would do to a run that lies in the folder, and offers a free one."""
    if not (review.run and destination.is_taken(review.run)):
        return []
    name = visit.folders.name_of(review.run)
    free = destination.free_name(visit.folders, name)
    if str(review.settings.get("overwrite_output_dir")).lower() == "true":
        text = _("{run} holds a run, which a start would replace.", run=name)
    else:
        text = _("{run} holds a run, which a start would resume or replace.", run=name)
    link = _("See that run"), visit.link("runs", run=name)
    line = Places(visit.draft).lines.get("output_dir", 0)
    return [Remark(text, "error", "output_dir", line, _("Use {name}", name=free), {"output_dir": free}, link)]


def damaged_media(visit: Visit, review: Review) -> list[Remark]:
    """Returns what the Data view has found by decoding. The command would meet it only in the middle of the run."""
    if not review.run:
        return []
    checked = visit.site.workers["check"].result_of(tasks.check, inputs_of(visit.draft, visit.folders))
    if not (checked and checked.result.refusal and any(group.kind == "damaged_media" for group in checked.groups)):
        return []
    text = _("Some pictures or videos cannot be opened, so the run would fail. Mend them, or skip their rows.")
    link = _("See the rows"), visit.link("data", only="error:damaged_media")
    return [Remark(text, "error", "dataset", link=link)]


def earlier_refusal(visit: Visit, review: Review) -> list[Remark]:
    """Returns why the command has refused these very settings, for as long as they are unchanged."""
    if not review.run or destination.is_taken(review.run) or not (started := last_start(visit.folders, review.run)):
        return []
    command, text = started
    if not (failure := command.failure()) or written_in(trusted(visit.folders, text)) != written_in(visit.draft):
        return []
    remarks = Places(visit.draft).of_refusal(failure)
    return [replace(one, text=_("The last start failed: {reason}", reason=one.text)) for one in remarks]
