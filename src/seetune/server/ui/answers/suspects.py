"""The tab of suspect labels: the ranking that `audit` has stored, and its conflicts."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from seetune.config.model_record import ModelRecord, read_record
from seetune.core.events import Note, Reporter
from seetune.core.folders import Folders
from seetune.core.results import Answer, Suspect
from seetune.reporting.gallery import Gallery, ShownAnswers
from seetune.reporting.measures import stage_of
from seetune.reporting.words import _
from seetune.server.ui.answers.cards import Cards, Wish
from seetune.server.ui.answers.stored import WORKER, Stored, audit_in
from seetune.server.ui.visit import Visit

_OF_AN_ANSWER = {one.name for one in fields(Answer)} & {one.name for one in fields(Suspect)}


def results(visit: Visit, stored: Stored) -> dict[str, Any]:
    wish = Wish(visit.get("only"), visit.number("page", 1))
    job = visit.job(WORKER, _suspects, stored, wish, visit.folders) if stored.stamp else None
    return {"cards": job, "obstacle": _obstacle(read_record(stored.run))}


def _obstacle(record: ModelRecord | None) -> str:
    """Says why `audit` would refuse this run, if it would."""
    stage = stage_of(record.settings if record else {})()
    if not stage.has_answers:
        return _("This run has learned from plain texts, which have no labels.")
    if stage.main_measure != "loss":
        return _(
            "This run has learned from rewards and not from labels, so it cannot judge labels. "
            "Its answers are listed with the lowest rewards first."
        )
    return ""


def _suspects(report: Reporter, stored: Stored, wish: Wish, folders: Folders) -> Cards | None:
    """Each row has its `Suspect` and the number of its conflict as `more`. The audit's warnings are the job's notes."""
    record = read_record(stored.run)
    kind = (record.run.get("task") or {}).get("kind", "text") if record else "text"
    started_in = Path(record.working_directory if record else ".")
    with stored.damage_explained():
        if not (audit := audit_in(stored)):
            return None
        conflicts = {place: number for number, places in enumerate(audit["conflicts"], 1) for place in places}
        cards = Cards.chosen({"": range(len(audit["suspects"])), "conflicts": list(conflicts)}, wish)
        suspects = {place: Suspect(**audit["suspects"][place]) for place in cards.places}
        for warning in audit["warnings"]:
            report(Note(warning, warning=True))
        cards = replace(cards, more={place: (one, conflicts.get(place)) for place, one in suspects.items()})
        contents = audit.get("contents") or [None] * len(audit["suspects"])
        rows = [_as_row(one, contents[place], kind, started_in) for place, one in suspects.items()]
        return cards.showing(Gallery(kind, "", rows), stored.run, folders, report)


def _as_row(suspect: Suspect, content: str | None, kind: str, started_in: Path) -> ShownAnswers:
    answer = Answer(scores={}, **{name: getattr(suspect, name) for name in _OF_AN_ANSWER})
    data_sets = [suspect.dataset, str(started_in / suspect.dataset)]  # its pictures have whole paths
    return ShownAnswers(answer, None, [], bool(suspect.trained_on), kind, data_sets, content)
