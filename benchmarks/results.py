"""The speed benchmark's results as Markdown tables and as a chart."""

from matplotlib.figure import Figure

COLOURS = {"ours": "#0b6bcb", "lean": "#8bbbe8", "shipped": "#b9bec6", "best": "#6b7280"}


def lead(result, flags):
    """Over the fastest of those peers, with the lowest and highest lead in any one step."""
    ours, *others = result["trainers"]
    peer = min((one for one in others if one["flags"] in flags), key=lambda one: one["seconds"], default=None)
    if peer is None:
        return "not measured"
    steps = [theirs / own for theirs, own in zip(peer["step_seconds"], ours["step_seconds"], strict=True)]
    return f"{peer['seconds'] / ours['seconds']:.2f}x ({min(steps):.2f} to {max(steps):.2f})"


def tables(results):
    lines = ["| Workload | Lead, as shipped | Lead, best flags |", "|---|--:|--:|"]
    for result in results:
        leads = lead(result, ("shipped",)), lead(result, ("shipped", "best"))
        lines.append(f"| {result['title']} | {' | '.join(leads)} |")
    for result in results:
        peak = f"{result['peak_flops'] / 1e9:,.0f} GFLOP/s"
        lines += [
            "",
            f"### {result['title']}",
            "",
            f"{result['tokens']:,} tokens a step, on {result['device']} ({peak}).",
        ]
        lines += ["", "| Trainer | Tokens/s | Start | GFLOP | Of peak | Step tensors | Memory | Gradient error |"]
        lines += ["|---|--:|--:|--:|--:|--:|--:|--:|"]
        for one in result["trainers"]:
            slowest, fastest = (result["tokens"] / pick(one["step_seconds"]) for pick in (max, min))
            cells = (
                one["name"],
                f"{result['tokens'] / one['seconds']:,.0f} ({slowest:,.0f} to {fastest:,.0f})",
                f"{one['start_seconds']:.0f} s",
                f"{one['flops'] / 1e9:,.0f}",
                f"{one['flops'] / one['first_epoch_seconds'] / result['peak_flops']:.0%}",
                f"{one['step_bytes'] / 2**20:,.0f} MB",
                f"{one['peak_bytes'] / 2**30:.1f} GB",
                f"{one['gradient_error']:.0e}" if one["flags"] != "ours" else "",
            )
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def write_results(results, renderers, folder):
    """`results` are by workload. One that has no function in `renderers` times training steps."""
    training = [result for key, result in results.items() if key not in renderers]
    others = [renderers[key](result) for key, result in results.items() if key in renderers]
    (folder / "results.md").write_text("\n".join([tables(training), *others] if training else others))
    if training:
        draw_chart(training, folder / "speed.png")


def draw_chart(results, path):
    shown = [[one for one in result["trainers"] if one["flags"] in COLOURS] for result in results]
    figure = Figure(figsize=(8, 0.5 + sum(0.45 + 0.2 * len(some) for some in shown)), layout="constrained")
    panels = figure.subplots(len(results), squeeze=False, height_ratios=list(map(len, shown)))[:, 0]
    for axes, result, trainers in zip(panels, results, shown, strict=True):
        trainers = sorted(trainers, key=lambda one: -one["seconds"])
        speeds = [result["tokens"] / one["seconds"] for one in trainers]
        bars = axes.barh([one["name"] for one in trainers], speeds, color=[COLOURS[one["flags"]] for one in trainers])
        axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=8)
        axes.set_title(result["title"], loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xlim=(0, 1.08 * max(speeds)))
        axes.tick_params(length=0, labelsize=8)
        axes.spines[:].set_visible(False)
    figure.supxlabel(f"Tokens a second, on {results[0]['device']}", fontsize=9)
    figure.savefig(path, dpi=110)
