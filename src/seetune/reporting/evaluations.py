"""evaluation.json: the newest evaluation of a folder's model and, under `earlier`, one for each other data set."""

from pathlib import Path
from typing import Any

from seetune.config.model_record import read_record
from seetune.core import files
from seetune.core.digests import digest_of, remembered_digests
from seetune.core.findings import counted
from seetune.core.output import OutputFolder

Evaluation = dict[str, Any]


def weights_in(folder: Path) -> str:
    """Returns a digest of the folder's weight files, which changes when it is trained into again."""
    return digest_of(sorted(remembered_digests(files.matching(folder, files.WEIGHT_FILES))))


def current_evaluations(folder: Path) -> list[Evaluation]:
    newest = files.read_versioned(folder / files.EVALUATION_FILE)
    if not newest:
        return []
    if newest["format_version"] == 1:
        return [newest] if newest.get("weights") == _stamp_of_format_1(folder) else []
    earlier = newest.pop("earlier", [])
    return [newest, *earlier] if newest.get("folder_weights") == weights_in(folder) else []


def add_evaluation(output: OutputFolder, evaluation: Evaluation) -> None:
    """Stores the evaluation, in place of an earlier one on the same data set."""
    earlier = [one for one in current_evaluations(output.path) if not _is_replaced(one, evaluation)]
    if not files.matching(output.path, files.WEIGHT_FILES):  # a folder of its own has seen any model
        earlier = [one for one in earlier if one.get("weights") == evaluation["weights"]]
    own = {"format_version": files.FORMAT_VERSION, "folder_weights": weights_in(output.path)}
    output.write_json(files.EVALUATION_FILE, own | evaluation | {"earlier": earlier})


def _is_replaced(old: Evaluation, new: Evaluation) -> bool:
    """Returns whether `new` replaces `old`. A trial with another base or prompt, or on fewer rows, does not."""
    same_rows = old.get("data_files") == new["data_files"] or old.get("rows_digest") == new["rows_digest"]
    fewer = new["drawn"] and not old.get("drawn")
    return same_rows and not fewer and bool(old.get("changed")) == bool(new["changed"])


def rows_described(rows: int, trained_on: int | None) -> str:
    """Describes the rows. They are "held out" only if it is known that the model was trained on none of them."""
    if trained_on is None:
        return counted(rows, "row")
    if trained_on:
        return f"{counted(rows, 'row')}, {trained_on:,} of which the model was trained on"
    return counted(rows, "held-out row")


def heading(evaluation: Evaluation) -> str:
    described = rows_described(len(evaluation["rows"]), evaluation.get("trained_on"))
    shared = len(evaluation.get("shared_pictures", ()))
    if shared and not evaluation.get("trained_on"):
        described += f", with {counted(shared, 'picture')} that the model was trained on"
    if not evaluation.get("data"):
        return described
    drawn = "drawn from " if evaluation.get("drawn") else ""
    return f"{described} ({drawn}{evaluation['data']})"


def _stamp_of_format_1(folder: Path) -> list[Any] | None:
    """Returns the run's id and its last step, by which format 1 identified the weights."""
    record = read_record(folder)
    if record and record.format_version > 1:
        return None
    run_id = record.run.get("run_id") if record else None
    return [run_id, files.read_json(folder / files.TRAINER_STATE).get("global_step")]
