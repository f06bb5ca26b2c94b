"""The seconds from the launch of a real command to the end of its first step, with empty caches and with full ones.

Nothing is added to a command that counts or times. A step has ended when its loss stands in the tool's own log.
"""

import compileall
import json
import math
import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import workloads
from contenders import contenders
from peers import environment_with
from sizing import Fit

import seetune

REPEATS = 3
RUNS = {"first": "First run", "second": "Second run"}
PATIENCE = 600
SWIFT_PLUGIN = """from swift.template.templates.qwen import Qwen2VLTemplate

Qwen2VLTemplate.image_token_id, Qwen2VLTemplate.video_token_id = {image_token_id}, {video_token_id}
"""
"""ms-swift has the published vocabulary's ids built in."""


def seetune_command(contender, folder):
    """Returns the command, and the log that it writes."""
    (folder / "run.yaml").write_text(json.dumps(contender.settings | {"output_dir": str(folder / "run")}))
    return [contender.python, "-m", "seetune", "train", folder / "run.yaml"], folder / "run/trainer_log.jsonl"


def swift_command(contender, folder):
    config = json.loads(Path(contender.settings["model"], "config.json").read_text())
    (folder / "plugin.py").write_text(SWIFT_PLUGIN.format_map(config))
    own = {"output_dir": folder / "run", "add_version": False, "external_plugins": folder / "plugin.py"}
    command = [contender.python, "-m", "swift.cli.main", "sft"]
    for key, value in (contender.settings | own).items():
        command += [f"--{key}", *map(str, value if isinstance(value, list) else [value])]
    return command, folder / "run/logging.jsonl"


COMMANDS = {"seetune": seetune_command, "swift": swift_command}


def first_loss(log):
    with suppress(FileNotFoundError):
        *whole_lines, _ = log.read_text().split("\n")
        return next((float(line["loss"]) for line in map(json.loads, whole_lines) if "loss" in line), None)
    return None


def until_step_1(contender, folder, cache):
    """Runs the command until its first step has ended. Returns the seconds, and that step's loss."""
    folder.mkdir()
    command, log = COMMANDS[contender.tool](contender, folder)
    environment = environment_with(cache) | {"VIDEO_MIN_TOKEN_NUM": "4"}  # else ms-swift scales small frames up
    with (folder / "output").open("w") as output:
        start = time.perf_counter()
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    try:
        while (loss := first_loss(log)) is None:
            if process.poll() is not None or time.perf_counter() - start > PATIENCE:
                raise RuntimeError(f"{contender.name} made no step:\n{(folder / 'output').read_text()[-3000:]}")
            time.sleep(0.02)
        return time.perf_counter() - start, loss
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def measure(folder):
    workload, model = workloads.WORKLOADS["mixed"], folder / "model"
    workloads.WRITERS[workload.model](model, "3B/8")
    workloads.write_rows(folder, workload)
    offered = contenders(workload, folder, model, len(workload.step), 0, "float32", Fit())
    chosen = [one for one in offered if one.tool in COMMANDS and one.flags in ("ours", "shipped")]
    compileall.compile_dir(Path(seetune.__file__).parent, quiet=2)  # as pip does, and has done for the peer
    seconds, losses = {one.name: {run: [] for run in RUNS} for one in chosen}, []
    for repeat in range(REPEATS):
        for run in RUNS:
            for one in chosen:
                place = folder / f"{one.tool}-{repeat}"
                took, loss = until_step_1(one, Path(f"{place}-{run}"), cache=Path(f"{place}-cache"))
                print(f"{one.name}: {took:.1f} s to the end of step 1 on the {run} run", flush=True)
                seconds[one.name][run].append(took)
                losses.append(loss)
                # A new adapter changes nothing, so the same rows give the same loss.
                assert math.isclose(loss, losses[0], rel_tol=1e-4), f"that is not the same work: {losses}"
    return {"title": workload.title, "seconds": seconds}


def render(result):
    lines = [
        "### From launch to the end of step 1",
        "",
        f"{result['title']}, on {result['device']}. Each figure is the median of {REPEATS} runs, with their range.",
        "The first run has empty caches, and the second has what the first has left.",
        "",
        f"| Trainer | {' | '.join(RUNS.values())} |",
        "|---|--:|--:|",
    ]
    for name, runs in result["seconds"].items():
        cells = (f"{median(runs[run]):.1f} s ({min(runs[run]):.1f} to {max(runs[run]):.1f})" for run in RUNS)
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"
