"""The results of the commands, as tables and text for people to read."""

import math
import re

from rich.table import Table
from rich.text import Text

from seetune.config.stored_yaml import to_yaml
from seetune.core.findings import counted, describe, gigabytes
from seetune.core.results import (
    CheckResult,
    DoctorResult,
    EndpointResult,
    EstimateResult,
    EvalResult,
    ShownRow,
    TriedReward,
    sequences_of,
)
from seetune.reporting.console import accounts_table, plain_console, plain_table
from seetune.reporting.evaluations import rows_described
from seetune.reporting.scores import detail_tables, distinct_answers, score_table, served_table

BAR_WIDTH = 30
LINE_CHARACTERS = 200
EXAMPLES = 10
STYLES = {"ok": "green", "warning": "bold yellow", "error": "bold red"}
_SLOT_RUN = re.compile(r"(<[^<>\s]+>)\1{2,}")


def one_line(text: str) -> str:
    """Returns the start of a label or an answer."""
    line = " ".join(text.split())
    return line if len(line) <= LINE_CHARACTERS else f"{line[:LINE_CHARACTERS]}…"


def print_check(result: CheckResult) -> None:
    console = plain_console(stderr=False)
    console.print(accounts_table(result.datasets))
    for title, bins in (("Tokens per row", result.lengths), ("Media tokens per row", result.media_tokens)):
        if bins:
            console.print(Text(title, "bold"), _bars(bins), "")
    console.print(f"The longest row has {result.cutoff_that_fits:,} tokens.\n")
    if result.augment:
        console.print(f"Augmented: {result.augment}.\n")
    if result.group_by_media_gain > 1.05:
        console.print(f"group_by_media: true would compute {result.group_by_media_gain:g} times fewer tokens.\n")
    if result.rewards:
        console.print(_tried_rewards(result.rewards), "")
    for problem in result.problems:
        if problem.severity == "warning" and not problem.row:
            console.print(Text.assemble(("warning: ", STYLES["warning"]), problem.message, "\n"), soft_wrap=True)
    for severity in ("warning", "error"):
        found = [problem for problem in result.problems if problem.severity == severity and problem.row]
        if found:
            heading = f"{severity.title()}s\n", STYLES[severity]
            console.print(Text.assemble(heading, describe(found, EXAMPLES), "\n"), soft_wrap=True)
    if not result.refusal:
        ready = f"Ready to train: {result.rows_kept:,} of {result.rows_read:,} rows are kept."
        console.print(Text(ready, "bold green"))


def _tried_rewards(rewards: list[TriedReward]) -> Table:
    table = Table("Reward", "Called as", "Rows", "Own solution", "Empty answer", box=None, pad_edge=False)
    for one in rewards:
        means = ("-" if mean is None else f"{mean:.3g}" for mean in (one.solution, one.empty))
        table.add_row(Text(one.name), one.style, str(one.rows), *means)
    return table


def _bars(bins: dict[int, int]) -> Table:
    table = Table.grid(padding=(0, 2))
    for justify in ("right", "right", "left"):
        table.add_column(justify=justify)
    for largest, count in bins.items():
        bar = "█" * math.ceil(count * BAR_WIDTH / max(bins.values()))
        table.add_row(f"up to {largest:,}", f"{count:,}", Text(bar, "cyan"))
    return table


def print_row(shown: ShownRow) -> None:
    for role, sequence in sequences_of(shown).items():
        plain_console(stderr=False).print(_marked(sequence, role), soft_wrap=True)


def _marked(shown: ShownRow, role: str) -> Text:
    learned = sum(label >= 0 for label in shown.labels)
    place = f"{shown.file} row {shown.row}"
    if role:
        place += f", {role}"
    text = Text()
    use = "which are the prompt; only completions are learned" if shown.is_prompt else f"{learned} learned, in ⟦ ⟧"
    text.append(f"{place}: {len(shown.labels)} tokens, {use}\n", "bold")
    if shown.media:
        text.append(f"media: {', '.join(shown.media)}\n", "dim")
    if shown.augmented:
        text.append(f"augmented: {shown.augmented}\n", "dim")
    for span, is_learned in shown.spans:
        span = _SLOT_RUN.sub(lambda run: f"{run[1]} x{len(run[0]) // len(run[1])} ", span)
        text.append(f"⟦{span}⟧" if is_learned else span, "bold green" if is_learned else None)
    if shown.is_prompt:
        text.append(
            "\nno solution" if shown.solution is None else f"\nsolution, not learned: {shown.solution!r}", "cyan"
        )
    return text.append("".join(f"\nsaved {picture}" for picture in shown.pictures) + "\n", "dim")


def print_estimate(result: EstimateResult) -> None:
    console = plain_console(stderr=False)
    console.print(f"{result.parameters:,} parameters, {result.trainable_parameters:,} trainable\n")
    table = Table.grid(padding=(0, 2))
    table.add_column()
    table.add_column(justify="right")
    for name, size in result.bytes.items():
        table.add_row(
            f" {name.replace('_', ' ').capitalize()}", gigabytes(size), style="bold" if name == "total" else None
        )
    console.print(Text(f"On each of {counted(result.gpus, 'device')}", "bold"), table, "")
    if result.completions_at_once:
        console.print(
            f"Sampling takes the place of gradients and activations. It draws "
            f"{counted(result.completions_at_once, 'completion')} at once, with {gigabytes(result.key_value_bytes)} of "
            "keys and values."
        )
    disk = f", and {gigabytes(result.disk_bytes)} for the whole run" if result.disk_bytes else ""
    console.print(f"Disk: {gigabytes(result.checkpoint_bytes)} per checkpoint{disk}.")
    budget = f"the {gigabytes(result.budget_bytes)} that tensors may use"
    if result.fits:
        packs = f"packs of {result.pack_tokens:,} tokens" if result.pack_tokens > 1 else "one row at a time"
        plan = f"{packs} and {counted(result.recomputed_layers, 'layer')} recomputed"
        least = f"It would run, more slowly, in as little as {gigabytes(result.least_bytes)}."
        console.print(Text.assemble(("It fits", "bold green"), f" in {budget}, with {plan}.\n{least}"))
        return
    after = "These do, fastest first:" if result.alternatives else "Lower image_max_pixels, or set a lower cutoff_len."
    console.print(Text.assemble(("It does not fit", "bold red"), f" in {budget}. {after}"))
    for one in result.alternatives:
        console.print(Text(f"\n# {gigabytes(one.total)} on each of {counted(one.gpus, 'device')}", "dim"))
        console.print(to_yaml(one.settings).strip())


def print_doctor(result: DoctorResult) -> None:
    console = plain_console(stderr=False)
    console.print(", ".join(f"{name} {release}" for name, release in result.versions.items() if release))
    console.print("\n".join(result.devices), "\n")
    table = Table.grid(padding=(0, 2))
    for finding in result.findings:
        source = f"\nSource: {finding.source}" if finding.source and finding.status != "ok" else ""
        status = Text(finding.status, STYLES[finding.status])
        table.add_row(status, finding.name, finding.detail.splitlines()[-1] + source)
    console.print(table)


def print_eval(result: EvalResult) -> None:
    console = plain_console(stderr=False)
    title = f"On {rows_described(result.texts or len(result.answers), result.trained_on)}"
    tables = [score_table(result, title), *detail_tables(result.details)]
    if result.endpoint:
        tables.append(served_table(result, "On the same rows"))
    for table in tables:
        shown = plain_table(*table.header, numeric=slice(1, None))
        for row in table.rows:
            shown.add_row(*row)
        console.print(shown)
        if table.note:
            console.print(Text(table.note, "dim"), soft_wrap=True)
    if result.texts:
        return
    console.print(f"\nThe task is {result.task}. {distinct_answers(result)}")
    console.print(Text(result.verdict, "bold green" if result.learned else "bold"), soft_wrap=True)
    causes = result.endpoint.causes.values() if result.endpoint else ()
    for warning in result.warnings:
        if warning not in causes:
            console.print(Text.assemble(("warning: ", STYLES["warning"]), warning), soft_wrap=True)
    if result.endpoint:
        _print_endpoint(result.endpoint)


def _print_endpoint(endpoint: EndpointResult) -> None:
    console = plain_console(stderr=False)
    style = {False: "bold green", True: STYLES["error"], None: "bold"}[endpoint.lost]
    console.print(Text(f"\n{endpoint.verdict}", style), soft_wrap=True)
    if endpoint.failed:
        console.print(Text(describe(endpoint.failed, EXAMPLES)), soft_wrap=True)
    for cause in endpoint.causes.values():
        console.print(Text.assemble(("warning: ", STYLES["warning"]), cause), soft_wrap=True)
    for note in endpoint.notes:
        console.print(Text(f"note: {note}"), soft_wrap=True)
