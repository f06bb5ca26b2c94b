"""The report: one HTML page with no script and no outside file, made from the output folder alone."""

import sys
from itertools import count
from pathlib import Path

import xxhash
import yaml

from seetune.config.paths import shareable
from seetune.core import VERSION, files
from seetune.core.lineage import line_of
from seetune.reporting.curves import charts_of, curves_of
from seetune.reporting.evaluations import current_evaluations, served_evaluations
from seetune.reporting.groups import shown_groups
from seetune.reporting.measures import stage_of, time_shares, trend_of
from seetune.reporting.step_lines import steps_in_common
from seetune.reporting.stored_run import (
    data_sets_of,
    history_of,
    holds_its_result,
    records_of,
    run_record,
    run_settings,
)
from seetune.reporting.templates import templates

REPORT_FILE = "report.html"
SIGNATURE = b'<meta name="generator" content="seetune'
CHECKSUM = b"<!-- checksum "

_PAGES = templates()


def write_report(folder: Path, path: Path | None = None) -> Path:
    """Writes the report, and returns its path. It carries its own checksum, so it needs no lock on the folder."""
    path = path or folder / REPORT_FILE
    if _is_foreign(path):
        path = _beside(path)
    files.check_writable(path.parent, "--to")
    entries, run, settings = history_of(folder), run_record(folder), run_settings(folder)
    own_result, stage, records = holds_its_result(folder), stage_of(settings), records_of(folder)
    page = _PAGES.get_template("page.html.jinja").render(
        name=folder.resolve().name,
        version=VERSION,
        run=run,
        adapters=shareable(settings).get("adapter_name_or_path"),
        data_sets=data_sets_of(settings),
        last_step=max((entry["step"] for entry in entries), default=0),
        finished=own_result,
        earlier_result=bool(run) and not own_result,
        charts=charts_of(curves_of(entries, stage), entries),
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
