"""The model card of an export."""

import re
from pathlib import Path
from typing import Any

import yaml

from seetune.core import VERSION
from seetune.core.task import Task
from seetune.reporting.evaluations import Evaluation, heading, whole_result
from seetune.reporting.scores import distinct_answers, score_table
from seetune.reporting.usage import Interface, usage
from seetune.reporting.verdict import verdict_of

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
CONTROLS = {
    "constant": "The constant answer is the best single answer, given to every row.",
    "shuffled": "With shuffled pictures, the tuned model gets each question with the picture of another row.",
}


def _text(value: object) -> str:
    return re.sub(r"([\\`*_<>\[\]|#&])", r"\\\1", " ".join(str(value).split()))


def model_card(
    name: str,
    base: str | None,
    family: str,
    task: Task,
    interface: Interface,
    dtype: str,
    parts: list[dict[str, Any]],
    evaluations: list[Evaluation],
    serving: list[str],
    licence: dict[str, str],
) -> str:
    """Returns the text of the model card. It has no row and no folder of this machine, since cards get published."""
    pipeline = "text-generation" if interface.reads_only_text else "image-text-to-text"
    on_hub = bool(HUB_NAME.fullmatch(base or "")) and not Path(str(base)).exists()
    about = {"library_name": "transformers", "pipeline_tag": pipeline, "tags": ["seetune"]} | licence
    origin = ""
    if on_hub:
        about["base_model"] = str(base)
        origin = f", fine-tuned from {_text(base)}"
    elif base:
        origin = f", fine-tuned from {_text(Path(base).name)}"
    lines = ["---", yaml.safe_dump(about).strip(), "---", ""]
    lines += [f"# {_text(name)}", "", f"A {family} model{origin}, in {dtype}. It was exported by seetune {VERSION}."]
    lines += ["The base model's licence applies."]
    for evaluation in evaluations:
        lines += _verdict(evaluation)
    lines += ["", "## Use", "", *usage(name, task, interface)]
    lines += ["", "## Serving", "", *(f"- {sentences}" for sentences in serving)]
    if dtype == "float32":
        lines += ["- vLLM and SGLang cast the weights to half precision unless they get `--dtype float32`."]
    if parts:
        lines += ["", "## Training", "", "| Part | Trained | Trainable parameters |", "|---|---|--:|"]
        lines += [f"| {_text(part['part'])} | {_text(part['how'])} | {part['trainable']:,} |" for part in parts]
    for evaluation in evaluations:
        lines += ["", f"## Results on {_text(heading(evaluation))}", "", *_scores(evaluation)]
    return "\n".join(lines) + "\n"


def _verdict(evaluation: Evaluation) -> list[str]:
    """It stands first, so that nobody takes the scores without it."""
    if not (verdict := verdict_of(evaluation)):
        return []
    result = whole_result(evaluation)
    lines = ["", f"> **{verdict.question} {verdict.answer}** This was measured on {_text(heading(evaluation))}.", ">"]
    lines += [f"> {_text(result.verdict)} {distinct_answers(result)}"]
    return lines + [">"] * bool(result.warnings) + [f"> - {_text(warning)}" for warning in result.warnings]


def _scores(evaluation: Evaluation) -> list[str]:
    result = whole_result(evaluation)
    table = score_table(result)
    header, *rows = (f"| {' | '.join(map(_text, cells))} |" for cells in (table.header, *table.rows))
    notes = [table.note, *(CONTROLS[control] for control in result.controls)]
    return [header, "|---|" + "--:|" * (len(table.header) - 1), *rows, *(["", " ".join(notes)] if any(notes) else [])]
