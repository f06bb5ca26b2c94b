"""The report: one HTML page with no script and no outside file, made from the output folder alone."""

from itertools import count, pairwise
from pathlib import Path
from typing import Any

import xxhash
import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from seetune.config.paths import entry_without_folders, name_only, shareable, without_folders
from seetune.core import VERSION, files
from seetune.core.parts import PARTS
from seetune.reporting import charts
from seetune.reporting.evaluations import current_evaluations, heading
from seetune.reporting.labels import metric_label, metric_value
from seetune.reporting.log_file import stage_measures
from seetune.reporting.records import history, holds_its_result, records_of, run_record, run_settings

REPORT_FILE = "report.html"
SIGNATURE = b'<meta name="generator" content="seetune'
CHECKSUM = b"<!-- checksum "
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
_PAGES.filters |= {"heading": heading, "name_only": name_only, "without_folders": without_folders}
_PAGES.globals |= {"value_of": metric_value, "width": charts.WIDTH, "height": charts.HEIGHT, "most": MOST_LISTED}


def write_report(folder: Path, path: Path | None = None) -> Path:
    """The page carries its own checksum, so it needs no lock and can be written while the run goes on."""
    path = path or folder / REPORT_FILE
    if _is_foreign(path):
        path = _beside(path)
    files.check_writable(path.parent, "--to")
    entries, run, settings = history(folder), run_record(folder), run_settings(folder)
    own_result = holds_its_result(folder)
    page = _PAGES.get_template("page.html.jinja").render(
        name=folder.resolve().name,
        version=VERSION,
        run=run,
        last_step=max((entry["step"] for entry in entries), default=0),
        finished=own_result,
        earlier_result=bool(run) and not own_result,
        charts=list(filter(None, _charts(entries))),
        skipped=[entry for entry in entries if entry.get("skipped")],
        accounts=files.read_json(records_of(folder) / files.ACCOUNTS_FILE),
        evaluations=current_evaluations(folder),
        settings=yaml.safe_dump(shareable(settings), allow_unicode=True, sort_keys=False) if settings else "",
    )
    content = files.encoded(page)
    files.write_bytes(path, content + _checksum(content))
    return path


def _checksum(content: bytes) -> bytes:
    return CHECKSUM + xxhash.xxh3_128_hexdigest(content).encode() + b" -->\n"


def _is_foreign(path: Path) -> bool:
    """Also a report that somebody has edited. Those of format 1 have no checksum."""
    if not path.is_file():
        return path.exists()
    content = path.read_bytes()
    if CHECKSUM not in content:
        return SIGNATURE not in content
    page = content.rpartition(CHECKSUM)[0]
    return content != page + _checksum(page)


def _beside(path: Path) -> Path:
    names = (f"seetune-{path.name}" if n == 1 else f"seetune-{n}-{path.name}" for n in count(1))
    return next(other for name in names if not _is_foreign(other := path.with_name(name)))


def _shortened(text: str) -> str:
    """The end of a prompt is its question, so both ends stay."""
    half = LONGEST_TEXT // 2
    return (
        text if len(text) <= LONGEST_TEXT else f"{text[:half]}\n[{len(text) - 2 * half:,} characters]\n{text[-half:]}"
    )


def _charts(entries: list[dict[str, Any]]) -> list[charts.Chart | None]:
    sound = [
        entry_without_folders(entry) for entry in entries if not entry.get("skipped") and not entry.get("outdated")
    ]

    def series(name: str) -> charts.Points:
        return [(entry["step"], entry[name]) for entry in sound if name in entry]

    def with_evaluation(name: str) -> dict[str, charts.Points]:
        groups = [key for key in evaluated if key.endswith(f"_{name}")]
        return {"training": series(name)} | {
            "evaluation" + key[4 : -len(name) - 1].replace("_", " ", 1): series(key) for key in groups
        }

    evaluated = list(dict.fromkeys(name for entry in sound for name in entry if name.startswith("eval_")))
    clock = [
        (0, 0, 0),
        *((e["step"], e["seconds"], e["num_input_tokens_seen"]) for e in sound if "loss" in e and "seconds" in e),
    ]
    speed = [(now[0], (now[2] - then[2]) / (now[1] - then[1])) for then, now in pairwise(clock) if now[1] > then[1]]
    measures = stage_measures(sound)
    others = [key for key in evaluated if not key.endswith(tuple(f"_{name}" for name in ("loss", *measures)))]
    return [
        charts.chart("Loss", with_evaluation("loss"), [entry["step"] for entry in entries if entry.get("skipped")]),
        *(charts.chart(metric_label(name), with_evaluation(name)) for name in measures),
        charts.chart("Gradient norm", {part: series(f"grad_norm_{part}") for part in PARTS}),
        charts.chart("Learning rate", {"": series("learning_rate")}),
        charts.chart("Tokens a second", {"": speed}),
        *(
            charts.chart(metric_label(name[5:]), {"evaluation": series(name)})
            for name in others
            if len(series(name)) > 1
        ),
    ]
