"""evaluation.json: the newest evaluation of a folder's model and, under `earlier`, one for each other data set.

Those of `eval --endpoint` stand apart from them, under `served`, so that they replace none of the model's own.
"""

from pathlib import Path
from typing import Any

from seetune.config.model_record import read_record
from seetune.core import files
from seetune.core.digests import digest_of, remembered_digests
from seetune.core.findings import Problem
from seetune.core.output import OutputFolder
from seetune.core.results import Answer, EndpointResult, EvalResult
from seetune.metrics.functions import is_own
from seetune.metrics.verdict import WORSE
from seetune.reporting.words import _, _n

Evaluation = dict[str, Any]
SPLIT = "val_size of "
"""It begins the stored name of rows that were split off from the training data."""
MOST_SERVED = 5


def weights_in(folder: Path) -> str:
    """Returns a digest of the folder's weight files, which changes when it is trained into again."""
    return digest_of(sorted(remembered_digests(files.matching(folder, files.WEIGHT_FILES))))


def current_evaluations(folder: Path) -> list[Evaluation]:
    newest = files.read_versioned(folder / files.EVALUATION_FILE)
    if not newest:
        return []
    if newest["format_version"] == 1:
        return [newest] if newest.get("weights") == _stamp_of_format_1(folder) else []
    newest.pop("served", None)
    earlier = newest.pop("earlier", [])
    return [newest, *earlier] if newest.get("folder_weights") == weights_in(folder) else []


def served_evaluations(folder: Path) -> list[Evaluation]:
    """Returns the evaluations of servers beside the folder's model, the newest first."""
    stored = files.read_versioned(folder / files.EVALUATION_FILE)
    return stored["served"] if "served" in stored and stored["folder_weights"] == weights_in(folder) else []


def add_evaluation(output: OutputFolder, evaluation: Evaluation) -> None:
    """Stores the evaluation, in place of an earlier one on the same data set, whose scores it keeps if they hold."""
    stored = _of_same_model(current_evaluations(output.path), evaluation, output.path)
    if not evaluation["changed"] and any(
        _is_replaced(one, evaluation) and _shortens(one, evaluation) for one in stored
    ):
        evaluation = evaluation | {"changed": ["max_new_tokens"]}
    for one in stored:
        if evaluation["conditions"] and one.get("conditions") == evaluation["conditions"]:
            evaluation = _with_scores_of(one, evaluation)
    earlier = [one for one in stored if not _is_replaced(one, evaluation)]
    own: Evaluation = {"format_version": files.FORMAT_VERSION, "folder_weights": weights_in(output.path)}
    if served := _of_same_model(served_evaluations(output.path), evaluation, output.path):
        own["served"] = served
    output.write_json(files.EVALUATION_FILE, own | evaluation | {"earlier": earlier})


def add_served(output: OutputFolder, own: Evaluation, served: Evaluation) -> None:
    """Stores `served` in place of an earlier one of that server and model. `own` is only stored if it is the first."""

    def name(one: Evaluation) -> tuple[str, str, str]:
        return one["endpoint"]["url"], one["endpoint"]["model"], one["data_files"]

    current = _of_same_model(current_evaluations(output.path), own, output.path)
    if not current or "folder_weights" not in current[0]:  # a file of format 1 has no place for servers
        add_evaluation(output, own)
    stored = files.read_versioned(output.path / files.EVALUATION_FILE)
    others = [one for one in stored.get("served", ()) if name(one) != name(served)]
    output.write_json(files.EVALUATION_FILE, stored | {"served": [served, *others][:MOST_SERVED]})


def _of_same_model(stored: list[Evaluation], new: Evaluation, folder: Path) -> list[Evaluation]:
    """A folder without weights may have seen any model."""
    has_weights = files.matching(folder, files.WEIGHT_FILES)
    return [one for one in stored if has_weights or one.get("weights") == new["weights"]]


def _is_replaced(old: Evaluation, new: Evaluation) -> bool:
    """Returns whether `new` replaces `old`. A trial with another base or prompt, or on fewer rows, does not."""
    same_rows = old.get("data_files") == new["data_files"] or old.get("rows_digest") == new["rows_digest"]
    fewer = new["drawn"] and not old.get("drawn")
    return same_rows and not fewer and bool(old.get("changed")) == bool(new["changed"])


def _shortens(old: Evaluation, new: Evaluation) -> bool:
    """Returns whether `new` has a lower limit on its answers, and so knows less than `old`."""
    if "max_new_tokens" not in old:  # an older file
        return _stop_rate(new, "tuned") < _stop_rate(old, "tuned")
    lacks_base = "base" in old["metrics"] and "base" not in new["metrics"]
    return new["max_new_tokens"] < old["max_new_tokens"] and (_cuts_answers(new) or lacks_base)


def _stop_rate(evaluation: Evaluation, model: str) -> float:
    return evaluation["metrics"].get(model, {}).get("stop_rate", 1)


def _cuts_answers(evaluation: Evaluation) -> bool:
    return any(_stop_rate(evaluation, model) < 1 for model in ("tuned", "base"))


def _with_scores_of(old: Evaluation, new: Evaluation) -> Evaluation:
    """Adds what only `old` has measured, under the same conditions. `kept` names those metrics, by model."""

    def lasting(scores: dict[str, Any]) -> dict[str, Any]:
        """The user's own metric may have been edited since."""
        return {name: value for name, value in scores.items() if not is_own(name, old["custom_metric"].split(","))}

    metrics, kept, rows = dict(new["metrics"]), dict(new.get("kept", {})), new["rows"]
    then, now = old["max_new_tokens"], new["max_new_tokens"]
    same_answers = then == now or (then < now and _stop_rate(old, "base") == 1)
    if "base" in old["metrics"] and "base" not in metrics and same_answers:
        said = {place_of_row(row): row["base"] | {"scores": lasting(row["base"]["scores"])} for row in old["rows"]}
        metrics["base"], rows = {}, [row | {"base": said[place_of_row(row)]} for row in rows]
        if "base" in old.get("intervals", ()):
            intervals = new["intervals"] | {"base": lasting(old["intervals"]["base"])}
            about_the_base = [warning for warning in old["warnings"] if warning.startswith(WORSE)]
            new = new | {"intervals": intervals, "warnings": new["warnings"] + about_the_base}
    for model, own in metrics.items():
        missing = {name: value for name, value in lasting(old["metrics"].get(model, {})).items() if name not in own}
        metrics[model], kept[model] = missing | own, [*kept.get(model, ()), *missing]
    return new | {"metrics": metrics, "kept": kept, "rows": rows}


def place_of_row(row: dict[str, Any]) -> tuple[str, str, int]:
    return row["tuned"]["dataset"], row["tuned"]["file"], row["tuned"]["row"]


def measured_metrics(evaluation: Evaluation, model: str) -> dict[str, float]:
    """Returns the model's metrics, less those that are kept from an earlier evaluation."""
    kept = evaluation.get("kept", {}).get(model, ())
    return {name: value for name, value in evaluation.get("metrics", {}).get(model, {}).items() if name not in kept}


def result_of(evaluation: Evaluation, with_base: bool) -> EvalResult:
    """Returns what `eval` has just measured. The evaluation is empty on a node that does not see rank 0's folder."""
    rows, base = evaluation.get("rows", []), measured_metrics(evaluation, "base")
    intervals = {
        model: {name: (low, high) for name, (low, high) in own.items()}
        for model, own in evaluation.get("intervals", {}).items()
        if model != "base" or base
    }
    as_stored = ("trained_on", "shared_pictures", "controls", "distinct_answers", "learned", "verdict", "details")
    endpoint = _endpoint_of(evaluation["endpoint"]) if "endpoint" in evaluation else None
    return EvalResult(
        tuned=measured_metrics(evaluation, "tuned"),
        base=base,
        answers=[Answer(**row["tuned"]) for row in rows if "tuned" in row],
        base_answers=[Answer(**row["base"]) for row in rows if with_base and "base" in row],
        task=evaluation.get("task", {}).get("kind", "text"),
        intervals=intervals.pop("tuned", {}),
        other_intervals=intervals,
        warnings=[*evaluation.get("warnings", ()), *(endpoint.causes.values() if endpoint else ())],
        served=measured_metrics(evaluation, "served"),
        served_answers=[Answer(**row["served"]) for row in rows if "served" in row],
        endpoint=endpoint,
        texts=evaluation.get("texts", 0),
        **{name: evaluation[name] for name in as_stored if name in evaluation},
    )


def _endpoint_of(stored: dict[str, Any]) -> EndpointResult:
    read: dict[str, Any] = {"failed": [Problem(**problem) for problem in stored["failed"]]}
    for key in ("intervals", "difference_intervals"):
        read[key] = {name: tuple(ends) for name, ends in stored[key].items()}
    return EndpointResult(**stored | read)


def whole_result(evaluation: Evaluation) -> EvalResult:
    """Returns all that is stored, also the scores that are kept from an earlier evaluation."""
    return result_of(evaluation | {"kept": {}}, with_base=True)


def rows_described(rows: int, trained_on: int | None) -> str:
    """Describes the rows. They are "held out" only if it is known that the model was trained on none of them."""
    if trained_on == 0:
        return _n("{n} held-out row", "{n} held-out rows", rows)
    counted = _n("{n} row", "{n} rows", rows)
    if trained_on is None:
        return counted
    return _("{rows}, {n} of which the model was trained on", rows=counted, n=f"{trained_on:,}")


def _data_name(evaluation: Evaluation) -> tuple[str, bool]:
    """Also returns whether the rows are only those that `val_size` has taken from that data."""
    return evaluation["data"].removeprefix(SPLIT), evaluation["data"].startswith(SPLIT)


def data_described(evaluation: Evaluation) -> str:
    name, is_split = _data_name(evaluation)
    return _("the rows split off from {name}", name=name) if is_split else name


def heading(evaluation: Evaluation) -> str:
    described = rows_described(evaluation.get("texts", len(evaluation["rows"])), evaluation.get("trained_on"))
    shared = len(evaluation.get("shared_pictures", ()))
    if shared and not evaluation.get("trained_on"):
        pictures = _n("{n} picture", "{n} pictures", shared)
        described = _("{rows}, with {pictures} that the model was trained on", rows=described, pictures=pictures)
    if evaluation.get("data"):
        name, is_split = _data_name(evaluation)
        if evaluation.get("drawn"):
            name = _("drawn from {name}", name=name)
        elif is_split:
            name = _("split off from {name}", name=name)
        described = _("{rows} ({source})", rows=described, source=name)
    if "max_new_tokens" in evaluation and _cuts_answers(evaluation):
        tokens = _n("{n} token", "{n} tokens", evaluation["max_new_tokens"])
        described = _("{rows}, with answers cut off at {tokens}", rows=described, tokens=tokens)
    return described


def _stamp_of_format_1(folder: Path) -> list[Any] | None:
    """Returns the run's id and its last step, by which format 1 identified the weights."""
    record = read_record(folder)
    if record and record.format_version > 1:
        return None
    run_id = record.run.get("run_id") if record else None
    return [run_id, files.read_json(folder / files.TRAINER_STATE).get("global_step")]
