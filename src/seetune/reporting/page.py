"""The report: one HTML page with no script and no outside file, made from the output folder alone."""

from itertools import pairwise
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from seetune.core import VERSION, files
from seetune.core.errors import ConfigError
from seetune.core.parts import PARTS
from seetune.reporting import charts
from seetune.reporting.labels import metric_label, metric_value
from seetune.reporting.records import current_evaluation, history, run_record

REPORT_FILE = "report.html"
SIGNATURE = '<meta name="generator" content="seetune'
MOST_LISTED = 50
LONGEST_TEXT = 2000

_PAGES = Environment(
    loader=PackageLoader(__package__, "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_PAGES.filters |= {"label": metric_label, "shortened": lambda text: _shortened(str(text))}
_PAGES.globals |= {"value_of": metric_value, "width": charts.WIDTH, "height": charts.HEIGHT, "most": MOST_LISTED}


def write_report(folder: Path, path: Path | None = None) -> Path:
    path = path or folder / REPORT_FILE
    if _is_foreign(path):
        path = _beside(path)
    files.check_writable(path.parent, "--to")
    entries, home = history(folder), files.records_of(folder)
    config = home / files.CONFIG_FILE
    page = _PAGES.get_template("page.html.jinja").render(
        name=folder.resolve().name,
        version=VERSION,
        run=run_record(folder),
        last_step=max((entry["step"] for entry in entries), default=0),
        finished=(folder / files.MANIFEST).exists(),
        charts=list(filter(None, _charts(entries))),
        skipped=[entry for entry in entries if entry.get("skipped")],
        accounts=files.read_json(home / files.ACCOUNTS_FILE),
        evaluation=current_evaluation(folder),
        settings=config.read_text("utf-8") if config.exists() else "",
    )
    files.write_text(path, page)
    return path


def _is_foreign(path: Path) -> bool:
    return path.exists() and not (path.is_file() and SIGNATURE.encode() in path.read_bytes())


def _beside(path: Path) -> Path:
    other = path.with_name(f"seetune-{path.name}")
    if _is_foreign(other):
        raise ConfigError(f"{path} and {other.name} are not reports of seetune's. Move one of them away.")
    return other


def _shortened(text: str) -> str:
    """The end of a prompt is its question, so both ends stay."""
    half = LONGEST_TEXT // 2
    return (
        text if len(text) <= LONGEST_TEXT else f"{text[:half]}\n[{len(text) - 2 * half:,} characters]\n{text[-half:]}"
    )


def _charts(entries: list[dict[str, Any]]) -> list[charts.Chart | None]:
    sound = [entry for entry in entries if not entry.get("skipped")]

    def series(name: str) -> charts.Points:
        return [(entry["step"], entry[name]) for entry in sound if name in entry]

    def with_held_out(name: str) -> dict[str, charts.Points]:
        groups = [key for key in evaluated if key.endswith(f"_{name}")]
        return {"training": series(name)} | {
            "held out" + key[4 : -len(name) - 1].replace("_", " ", 1): series(key) for key in groups
        }

    evaluated = list(dict.fromkeys(name for entry in sound for name in entry if name.startswith("eval_")))
    clock = [
        (0, 0, 0),
        *((e["step"], e["seconds"], e["num_input_tokens_seen"]) for e in sound if "loss" in e and "seconds" in e),
    ]
    speed = [(now[0], (now[2] - then[2]) / (now[1] - then[1])) for then, now in pairwise(clock) if now[1] > then[1]]
    rewards = ("rewards/margins", "rewards/accuracies", "preference_accuracy")
    others = [name for name in evaluated if not name.endswith(("_loss", *rewards)) and "rewards/" not in name]
    return [
        charts.chart("Loss", with_held_out("loss"), [entry["step"] for entry in entries if entry.get("skipped")]),
        *(charts.chart(metric_label(name), with_held_out(name)) for name in rewards),
        charts.chart("Gradient norm", {part: series(f"grad_norm_{part}") for part in PARTS}),
        charts.chart("Learning rate", {"": series("learning_rate")}),
        charts.chart("Tokens a second", {"": speed}),
        *(charts.chart(metric_label(name[5:]), {"held out": series(name)}) for name in others if len(series(name)) > 1),
    ]
