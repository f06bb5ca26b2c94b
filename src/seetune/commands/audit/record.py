"""audit.json: the whole ranking of the last audit of a folder's model."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from seetune.core import files
from seetune.core.output import OutputFolder
from seetune.core.results import AuditResult, Suspect
from seetune.reporting.evaluations import weights_in


def write_audit(
    output: OutputFolder,
    suspects: Mapping[int, Suspect],
    contents: Mapping[int, int],
    conflicts: list[list[int]],
    warnings: list[str],
    weights: str,
) -> None:
    """Takes the suspects, their rows' hashes and the conflicts by example id. `weights` is the model's fingerprint."""
    ranked = sorted(suspects, key=lambda example_id: -suspects[example_id].score)
    places = {example_id: place for place, example_id in enumerate(ranked)}
    stored = {
        "format_version": files.FORMAT_VERSION,
        "folder_weights": weights_in(output.path),
        "weights": weights,
        "warnings": warnings,
        "conflicts": sorted(sorted(places[example_id] for example_id in ids) for ids in conflicts),
        "suspects": [asdict(suspects[example_id]) for example_id in ranked],
        "contents": [f"{contents[example_id]:x}" for example_id in ranked],
    }
    output.write_json(files.AUDIT_FILE, stored)


def read_audit(folder: Path) -> AuditResult:
    """The result is empty on a node that does not see rank 0's folder."""
    stored = files.read_versioned(folder / files.AUDIT_FILE)
    suspects = [Suspect(**one) for one in stored.get("suspects", ())]
    conflicts = [[suspects[place] for place in places] for places in stored.get("conflicts", ())]
    return AuditResult(suspects, conflicts, stored.get("warnings", []), folder / files.AUDIT_FILE)
