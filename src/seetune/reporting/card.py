"""The model card of an export."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from seetune.config.model_record import ModelRecord
from seetune.core import VERSION
from seetune.core.files import TRAINER_STATE, read_json
from seetune.core.task import Task
from seetune.reporting.evaluations import Evaluation, heading, whole_result
from seetune.reporting.measures import stage_of, trend_of
from seetune.reporting.scores import distinct_answers, score_table
from seetune.reporting.usage import Interface, fenced, usage
from seetune.reporting.verdict import verdict_of

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
CONTROLS = {
    "constant": "The constant answer is the best single answer, given to every row.",
    "shuffled": "With shuffled pictures, the tuned model gets each question with the picture of another row.",
}


@dataclass(frozen=True)
class Serving:
    """What the card says of serving engines."""

    commands: dict[str, str]
    """By engine. They name the export's folder, but not its place."""
    notes: list[str]


def plain(value: object) -> str:
    return re.sub(r"([\\`*_<>\[\]|#&])", r"\\\1", " ".join(str(value).split()))


def training_described(record: ModelRecord | None, folder: Path | None) -> str:
    """Returns the sentences on how the model in that folder was trained. A run of an earlier release has none."""
    if not (record and folder and "method" in record.run):
        return ""
    history = read_json(folder / TRAINER_STATE).get("log_history", [])
    last_step = record.run.get("step", math.inf)
    trend = trend_of(stage_of(record.settings), (entry for entry in history if entry["step"] <= last_step))
    return f"It was trained by {plain(record.run['method'])}." + (f" {trend.sentence}" if trend else "")


def model_card(
    name: str,
    base: str | None,
    family: str,
    task: Task,
    interface: Interface,
    dtype: str,
    parts: list[dict[str, Any]],
    evaluations: list[Evaluation],
    serving: Serving,
    licence: dict[str, str],
    training: str = "",
) -> str:
    """Returns the text of the model card. It has no row and no folder of this machine, since cards get published."""
    pipeline = "text-generation" if interface.reads_only_text else "image-text-to-text"
    on_hub = bool(HUB_NAME.fullmatch(base or "")) and not Path(str(base)).exists()
    library = "gguf" if interface.served_as else "transformers"
    about = {"library_name": library, "pipeline_tag": pipeline, "tags": ["seetune"]} | licence
    origin = ""
    if on_hub:
        about["base_model"] = str(base)
        origin = f", fine-tuned from {plain(base)}"
    elif base:
        origin = f", fine-tuned from {plain(Path(base).name)}"
    lines = ["---", yaml.safe_dump(about).strip(), "---", ""]
    lines += [f"# {plain(name)}", "", f"A {family} model{origin}, in {dtype}. It was exported by seetune {VERSION}."]
    lines += ["The base model's licence applies."]
    if not evaluations:
        lines += [
            "",
            "> **These weights and settings have not been evaluated.** Nothing here shows that the model learned.",
        ]
    elif interface.served_as:
        lines += ["", "> The scores on this card are the run's. They were not measured on these GGUF files."]
    for evaluation in evaluations:
        lines += _verdict(evaluation)
    lines += ["", "## Use", "", *usage(name, task, interface)]
    lines += ["", "## Serving", "", "Run one of these commands in the folder that holds this model's folder.", ""]
    for engine, command in serving.commands.items():
        lines += [f"With {engine}:", "", *fenced(command, "sh"), ""]
    lines += [f"- {sentences}" for sentences in serving.notes]
    if parts:
        lines += ["", "## Training", "", *([training, ""] if training else [])]
        lines += ["| Part | Trained | Trainable parameters |", "|---|---|--:|"]
        lines += [f"| {plain(part['part'])} | {plain(part['how'])} | {part['trainable']:,} |" for part in parts]
    for evaluation in evaluations:
        lines += ["", f"## Results on {plain(heading(evaluation))}", "", *_scores(evaluation)]
    return "\n".join(lines) + "\n"


def _verdict(evaluation: Evaluation) -> list[str]:
    """It stands first, so that nobody takes the scores without it."""
    if not (verdict := verdict_of(evaluation)):
        return []
    result = whole_result(evaluation)
    lines = ["", f"> **{verdict.question} {verdict.answer}** This was measured on {plain(heading(evaluation))}.", ">"]
    lines += [f"> {plain(result.verdict)} {distinct_answers(result)}"]
    return lines + [">"] * bool(result.warnings) + [f"> - {plain(warning)}" for warning in result.warnings]


def _scores(evaluation: Evaluation) -> list[str]:
    result = whole_result(evaluation)
    table = score_table(result)
    header, *rows = (f"| {' | '.join(map(plain, cells))} |" for cells in (table.header, *table.rows))
    notes = [table.note, *(CONTROLS[control] for control in result.controls)]
    return [header, "|---|" + "--:|" * (len(table.header) - 1), *rows, *(["", " ".join(notes)] if any(notes) else [])]
