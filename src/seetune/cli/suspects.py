"""The result of `audit`, for people to read."""

from rich.text import Text

from seetune.cli.printing import STYLES, one_line
from seetune.core.findings import counted
from seetune.core.results import AuditResult, Suspect
from seetune.reporting.console import plain_console

PARTS = {True: "training", False: "held out", None: "perhaps trained on"}
SHOWN_CONFLICTS = 10
ROWS_PER_CONFLICT = 4


def print_audit(result: AuditResult, top: int) -> None:
    console = plain_console(stderr=False)
    shown = result.suspects[:top]
    console.print(Text(f"The {len(shown):,} most doubtful of {counted(len(result.suspects), 'label')}\n", "bold"))
    for rank, one in enumerate(shown, start=1):
        lines = [*one.media, f"label: {one_line(one.label)}", f"model: {one_line(one.predict)}", one.reason]
        heading = Text.assemble((f"{rank}. {_place(one)}", "bold"), f"  score {one.score:.2f}, loss {one.loss:.2f}")
        console.print(heading, *(f"   {line}" for line in lines), "", sep="\n", soft_wrap=True)
    if result.conflicts:
        console.print(Text(f"{counted(len(result.conflicts), 'question')} with different answers\n", "bold"))
    for rows in result.conflicts[:SHOWN_CONFLICTS]:
        # A row for each answer comes first, so that a large group shows its difference.
        first = list({one.label: one for one in reversed(rows)}.values())[::-1][:ROWS_PER_CONFLICT]
        lines = [*rows[0].media, *(f"   {_place(one)}: {one_line(one.label)}" for one in first)]
        if len(first) < len(rows):
            lines.append(f"   and {counted(len(rows) - len(first), 'further row')}")
        console.print(*lines, "", sep="\n", soft_wrap=True)
    for warning in result.warnings:
        console.print(Text(warning, STYLES["warning"]), soft_wrap=True)
    if result.file:
        console.print(f"All rows are in {result.file}.", soft_wrap=True)


def _place(suspect: Suspect) -> str:
    return f"{suspect.file} row {suspect.row} ({PARTS[suspect.trained_on]})"
