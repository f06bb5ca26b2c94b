"""The report: one HTML page with no script and no outside file, made from the output folder alone."""

import json
import sys
from collections import defaultdict
from contextlib import suppress
from itertools import count, pairwise
from pathlib import Path
from typing import Any

import xxhash
import yaml

from seetune.config.model_record import read_record
from seetune.config.paths import shareable
from seetune.config.stages.base import StageSettings
from seetune.core import VERSION, files
from seetune.core.lineage import is_on, line_of
from seetune.core.parts import PARTS
from seetune.reporting.charts import Chart, Points, chart, current_entries, series
from seetune.reporting.evaluations import current_evaluations, served_evaluations
from seetune.reporting.groups import shown_groups
from seetune.reporting.labels import metric_label
from seetune.reporting.log_file import THEIR_NAMES, stage_measures
from seetune.reporting.measures import labelled, stage_of, time_shares, trend_of
from seetune.reporting.step_lines import steps_in_common
from seetune.reporting.templates import templates

REPORT_FILE = "report.html"
SIGNATURE = b'<meta name="generator" content="seetune'
CHECKSUM = b"<!-- checksum "

_PAGES = templates()
_OUR_NAMES = {theirs: ours for ours, theirs in THEIR_NAMES.items()}


def write_report(folder: Path, path: Path | None = None) -> Path:
    """Writes the report, and returns its path. It carries its own checksum, so it needs no lock on the folder."""
    path = path or folder / REPORT_FILE
    if _is_foreign(path):
        path = _beside(path)
    files.check_writable(path.parent, "--to")
    entries, run, settings = _history(folder), _run_record(folder), _run_settings(folder)
    own_result, stage, records = _holds_its_result(folder), stage_of(settings), _records_of(folder)
    page = _PAGES.get_template("page.html.jinja").render(
        name=folder.resolve().name,
        version=VERSION,
        run=run,
        adapters=shareable(settings).get("adapter_name_or_path"),
        data_sets=[*(settings.get("dataset") or ()), *(settings.get("eval_dataset") or ())],
        last_step=max((entry["step"] for entry in entries), default=0),
        finished=own_result,
        earlier_result=bool(run) and not own_result,
        charts=_charts(entries, stage),
        trend=trend_of(stage, entries),
        time_shares=time_shares(entries),
        groups=shown_groups(records, steps_in_common(records, line_of(run), run.get("step", sys.maxsize))),
        skipped=[entry for entry in entries if entry.get("skipped")],
        accounts=files.read_json(records / files.ACCOUNTS_FILE),
        evaluations=current_evaluations(folder),
        served_evaluations=served_evaluations(folder),
        settings=yaml.safe_dump(shareable(settings), allow_unicode=True, sort_keys=False) if settings else "",
    )
    content = files.encoded(page)
    files.write_bytes(path, content + _checksum(content))
    return path


def _run_record(folder: Path) -> dict[str, Any]:
    """Returns the contents of run.json: for an output folder those of its last start, for a checkpoint its own."""
    run = files.read_versioned(folder / files.RUN_FILE)
    if run:
        return run
    record = read_record(folder)
    return record.run if record and "run_id" in record.run else {}


def _records_of(folder: Path) -> Path:
    """Returns the folder with the run's accounts. A checkpoint's are in the output folder while that is its run's."""
    home = folder.resolve().parent
    if not (folder / files.STATE_FILE).exists():
        return folder
    return home if files.read_json(home / files.RUN_FILE).get("run_id") == _run_record(folder).get("run_id") else folder


def _holds_its_result(folder: Path) -> bool:
    """Returns whether the folder's model is from the run that `_run_record` describes, and not from an earlier one."""
    record, line = read_record(folder), line_of(_run_record(folder))
    if record is None or not files.matching(folder, files.WEIGHT_FILES):
        return False
    return is_on(line, line_of(record.run), record.run.get("step", sys.maxsize))


def _run_settings(folder: Path) -> dict[str, Any]:
    run = files.read_versioned(folder / files.RUN_FILE)
    if "settings" in run:
        return run["settings"]
    record = read_record(folder)
    return record.settings if record else {}


def _history(folder: Path) -> list[dict[str, Any]]:
    """Returns the logged entries. A checkpoint has no log file, but has the history up to its own step."""
    if not (folder / files.LOG_FILE).is_file():
        return files.read_json(folder / files.TRAINER_STATE).get("log_history", [])
    entries = []
    for line in (folder / files.LOG_FILE).read_bytes().splitlines():
        with suppress(ValueError):  # the last line may be half written
            entries.append({_OUR_NAMES.get(name, name): value for name, value in json.loads(line).items()})
    return entries


def _checksum(content: bytes) -> bytes:
    return CHECKSUM + xxhash.xxh3_128_hexdigest(content).encode() + b" -->\n"


def _is_foreign(path: Path) -> bool:
    """Returns whether the file is not a report of ours, or has been edited. Those of format 1 have no checksum."""
    if not path.is_file():
        return path.exists()
    content = path.read_bytes()
    if CHECKSUM not in content:
        return SIGNATURE not in content
    page = content.rpartition(CHECKSUM)[0]
    return content != page + _checksum(page)


def _beside(path: Path) -> Path:
    """Returns the first name beside the path that is free or holds a report of ours."""
    names = (f"seetune-{path.name}" if n == 1 else f"seetune-{n}-{path.name}" for n in count(1))
    return next(other for other in map(path.with_name, names) if not _is_foreign(other))


def _charts(log: list[dict[str, Any]], stage: type[StageSettings]) -> list[Chart]:
    """The first is that of the stage's main measure."""
    entries = [entry for entry in current_entries(log) if not entry.get("skipped")]
    evaluated = list(dict.fromkeys(key for entry in entries for key in entry if key.startswith("eval_")))

    def with_evaluation(name: str) -> dict[str, Points]:
        curves = {"training": series(entries, name)}
        for key in evaluated:
            if key.endswith(f"_{name}"):
                data_set = key.removesuffix(f"_{name}").removeprefix("eval").removeprefix("_")
                curves[f"evaluation {data_set}".strip()] = series(entries, key)
        return curves

    measures = stage_measures(entries)
    main, labels = stage.main_measure, labelled(stage.measure_labels, measures)
    labels = {main: metric_label(main)} | labels | {name: metric_label(name) for name in measures if name not in labels}
    by_title: dict[str, dict[str, Points]] = defaultdict(dict)
    for name, label in labels.items():
        title, _, curve = label.partition(": ")
        if label:
            by_title[title] |= {curve: series(entries, name)} if curve else with_evaluation(name)
    by_title.setdefault("Loss", {"training": series(entries, "loss")})  # the evaluation's is then of another kind
    skipped = [entry["step"] for entry in log if entry.get("skipped")]
    charts = [
        *(chart(title, curves, () if number else skipped) for number, (title, curves) in enumerate(by_title.items())),
        chart("Gradient norm", {part: series(entries, f"grad_norm_{part}") for part in PARTS}),
        chart("Learning rate", {"": series(entries, "learning_rate")}),
        chart("Tokens a second", {"": _speeds(entries)}),
    ]
    drawn_already = tuple(f"_{name}" for name in labels)
    for key in evaluated:
        points = series(entries, key)
        if len(points) > 1 and not key.endswith(drawn_already):
            charts.append(chart(metric_label(key.removeprefix("eval_")), {"evaluation": points}))
    return [one for one in charts if one]


def _speeds(entries: list[dict[str, Any]]) -> Points:
    """Returns the tokens per second between each logged step and the one before it."""
    timed = [entry for entry in entries if "loss" in entry and "seconds" in entry]
    speeds = []
    for before, now in pairwise([{"seconds": 0, "num_input_tokens_seen": 0}, *timed]):
        seconds = now["seconds"] - before["seconds"]
        if seconds > 0:
            speeds.append((now["step"], (now["num_input_tokens_seen"] - before["num_input_tokens_seen"]) / seconds))
    return speeds
