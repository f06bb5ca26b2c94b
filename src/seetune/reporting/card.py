"""The model card of an export."""

import re
from pathlib import Path
from typing import Any

import yaml

from seetune.core import VERSION
from seetune.reporting.evaluations import Evaluation, heading
from seetune.reporting.labels import metric_label, metric_value

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
USAGE = """\
```python
from transformers import {0}, {1}

model = {0}.from_pretrained(folder)
{2} = {1}.from_pretrained(folder)
```"""


def _text(value: object) -> str:
    return re.sub(r"([\\`*_<>\[\]|#&])", r"\\\1", " ".join(str(value).split()))


def model_card(
    name: str,
    base: str | None,
    family: str,
    classes: tuple[str, str] | None,
    dtype: str,
    parts: list[dict[str, Any]],
    evaluations: list[Evaluation],
    serving: list[str],
    licence: dict[str, str],
) -> str:
    """Returns the text of the model card. It names no folder of this machine, since cards get published.

    `classes` are the stock ones that load the model and its processor, if there are any.
    """
    task = "text-generation" if classes and classes[1] == "AutoTokenizer" else "image-text-to-text"
    on_hub = bool(HUB_NAME.fullmatch(base or "")) and not Path(str(base)).exists()
    about = {"library_name": "transformers", "pipeline_tag": task, "tags": ["seetune"]} | licence
    origin = ""
    if on_hub:
        about["base_model"] = str(base)
        origin = f", fine-tuned from {_text(base)}"
    elif base:
        origin = f", fine-tuned from {_text(Path(base).name)}"
    lines = ["---", yaml.safe_dump(about).strip(), "---", ""]
    lines += [f"# {_text(name)}", "", f"A {family} model{origin}, in {dtype}. It was exported by seetune {VERSION}."]
    lines += ["The base model's licence applies.", "", "## Use", ""]
    lines += [
        USAGE.format(*classes, classes[1].removeprefix("Auto").lower())
        if classes
        else "It has the base model's layout and code. `seetune chat FOLDER` runs it without that code."
    ]
    lines += ["", "## Serving", "", *(f"- {sentences}" for sentences in serving)]
    if dtype == "float32":
        lines += ["- vLLM and SGLang cast the weights to half precision unless they get `--dtype float32`."]
    if parts:
        lines += ["", "## Training", "", "| Part | Trained | Trainable parameters |", "|---|---|--:|"]
        lines += [f"| {_text(part['part'])} | {_text(part['how'])} | {part['trainable']:,} |" for part in parts]
    for evaluation in evaluations:
        models = {name: evaluation["metrics"][name] for name in ("base", "tuned") if evaluation["metrics"].get(name)}
        lines += ["", f"## Results on {_text(heading(evaluation))}", ""]
        lines += [f"| | {' | '.join(map(str.title, models))} |", "|---|" + "--:|" * len(models)]
        for key in evaluation["metrics"]["tuned"]:
            values = " | ".join(metric_value(key, own.get(key)) for own in models.values())
            lines.append(f"| {_text(metric_label(key))} | {values} |")
    return "\n".join(lines) + "\n"
