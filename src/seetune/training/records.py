"""The small files of the output folder that say what ran and how it ended."""

import os
import socket
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from seetune.config.model_record import run_of_format_1
from seetune.config.schema import RunConfig
from seetune.config.stored_yaml import to_yaml
from seetune.core import files
from seetune.core.events import Note, Reporter
from seetune.core.findings import counted
from seetune.core.output import OutputFolder
from seetune.data.corpus import Corpus
from seetune.data.known_rows import KnownRows, read_known_rows, trained_in
from seetune.distributed.ranks import Ranks
from seetune.training.progress import Progress
from seetune.training.start import Start


def write_run(
    output: OutputFolder, config: RunConfig, description: dict[str, Any], ranks: Ranks, report: Reporter
) -> list[int]:
    """Writes run.json and the settings. Returns the ranks that can see them, and so share rank 0's disk."""
    run = {"format_version": files.FORMAT_VERSION, **description, "working_directory": str(Path.cwd())}
    run["settings"] = config.flat()
    run["ranks"] = ranks.gather({"rank": ranks.rank, "host": socket.gethostname(), "pid": os.getpid()})

    def write() -> None:
        _keep_format_1(output)
        if output.is_foreign(files.CONFIG_FILE):  # people edit it and run it
            report(Note(f"{output.path / files.CONFIG_FILE} has been edited, so it is left as it is."))
        else:
            output.write(files.CONFIG_FILE, files.encoded(to_yaml(config.flat())))
        output.write_json(files.RUN_FILE, run)

    ranks.leader_only(write)
    sees = ranks.gather(files.read_json(output.path / files.RUN_FILE).get("ranks") == run["ranks"])
    return [rank for rank in range(ranks.count) if sees[rank]]


def _keep_format_1(output: OutputFolder) -> None:
    """Keeps the record of a run of format 1. Its models have none of their own, and the folder's is to be replaced."""
    if record := run_of_format_1(output.path):
        output.write_json(files.FORMAT_1_RUN, record.model_dump(mode="json"))


def known_rows(corpus: Corpus, used: np.ndarray, start: Start, report: Reporter) -> KnownRows:
    """Returns the rows of this run and of the models that it goes on from. Warns of evaluation rows among them."""
    content = corpus.column("content")
    own = np.unique(content[used])
    held_out = content[corpus.set_aside]
    before = trained_in(start.earlier_folders())
    if seen := int(np.isin(held_out, np.setdiff1d(before.trained, own)).sum()):
        text = f"The model was trained on {counted(seen, 'evaluation row')} before, so its scores are too good."
        report(Note(text, warning=True))
    then = read_known_rows(start.checkpoint.folder) if start.checkpoint else None
    moved = int(np.isin(then.held_out, np.setdiff1d(own, then.trained)).sum()) if then else 0
    if moved:
        text = f"Training now takes {moved:,} of the rows that were held out, since the split has changed."
        report(Note(text, warning=True))
    places = np.union1d(corpus.column("place")[used], before.places)
    pictures = np.union1d(corpus.pictures(used)[1], before.pictures)
    return KnownRows(np.union1d(own, before.trained), places, pictures, held_out, before.complete)


def mark_finished(output: OutputFolder, step: int, asked: str) -> None:
    """Notes in run.json that the command with the digest `asked` has finished."""
    run = files.read_json(output.path / files.RUN_FILE)
    output.write_json(files.RUN_FILE, run | {"finished": {"step": step, "asked": asked}})


def write_accounts(output: OutputFolder, corpus: Corpus, broken_rows: list[str]) -> None:
    """Writes what became of each data set's rows. `broken_rows` failed to decode during the run."""
    output.write_json(
        files.ACCOUNTS_FILE,
        {
            "datasets": [asdict(account) for account in corpus.accounts_without(broken_rows)],
            "problems": [asdict(problem) for problem in corpus.problems()],
            "failed_to_decode": broken_rows,
        },
    )


def train_results(progress: Progress, steps_per_epoch: int, waited: float) -> dict[str, Any]:
    seconds = max(progress.seconds, 1e-9)
    return {
        "epoch": progress.step / steps_per_epoch,
        "train_loss": progress.loss_sum / max(progress.updates, 1),
        "train_runtime": round(seconds, 3),
        "train_samples_per_second": round(progress.rows / seconds, 3),
        "train_steps_per_second": round(progress.step / seconds, 3),
        "train_tokens_per_second": round(progress.tokens / seconds, 3),
        "num_input_tokens_seen": progress.tokens,
        "data_wait_seconds": round(waited, 3),
        "skipped_steps": progress.step - progress.updates,
    }


def write_results(output: OutputFolder, **phases: dict[str, Any]) -> None:
    """Writes a file for each phase that has results, and all_results.json."""
    union = {name: value for results in phases.values() for name, value in results.items()}
    for phase, results in (*phases.items(), ("all", union)):
        if results:
            output.write_json(f"{phase}_results.json", results)
