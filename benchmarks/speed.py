"""`make bench`: training speed beside other tools, on the same weights, rows, order and precision.

All trainers of a workload are started, and then take turns, one optimizer step each, while the others are stopped. So a
change in the machine's speed hits all alike. On a GPU they would not fit side by side, and run one after another.
"""

import argparse
import json
import os
import platform
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean

import generation
import grpo
import startup
import torch
import workloads
from contenders import PEERS, contenders
from peers import is_installed
from results import tables, write_results
from sizing import Fit, fit
from turns import gradient_error, started

import seetune
from seetune.core.processes import usable_cores

CUDA = torch.cuda.is_available()
DTYPE = ("bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16") if CUDA else "float32"
TOLERANCE = 1e-1 if CUDA else 1e-3
"""Of the relative error between two tools' gradients. Other rows, labels or positions give far more."""
OTHER_WORKLOADS = {
    "startup": (startup.measure, startup.render),
    "answers": (generation.measure_answers, generation.render_answers),
    "evaluation": (generation.measure_evaluation, generation.render_evaluation),
    **{key: (partial(grpo.measure, workload), grpo.render) for key, workload in grpo.WORKLOADS.items()},
}
"""Those with a method of their own. They run on a CPU only, and choose their own tools and sizes.

The first function takes an empty folder, and returns a dict for JSON. The second gets that dict, with the machine's
description under `device`, and returns Markdown.
"""


def matrix_peak():
    """FLOPs a second of the device, on large square matrices."""
    side, device = (8192, "cuda") if CUDA else (2048, "cpu")
    matrix, best = torch.randn(side, side, device=device, dtype=getattr(torch, DTYPE)), 0
    for _ in range(10):
        start = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        best = max(best, 2 * side**3 / (time.perf_counter() - start))
    return best


def measure(workload, model, folder, tools, shapes):
    scale = workloads.GPU_SCALE if CUDA else 1
    folder.mkdir()
    workloads.write_rows(folder, workload, scale)
    rows, steps = len(workload.step) * scale, workload.steps_per_epoch * workload.epochs
    ours = next(contenders(workload, folder, model, rows, 0, DTYPE, shapes))
    tokens = (
        sum(
            len(row.input_ids) + len(row.rejected.input_ids if row.rejected else ())
            for row in seetune.show(ours.settings)
        )
        // workload.steps_per_epoch
    )
    chosen = [one for one in contenders(workload, folder, model, rows, tokens, DTYPE, shapes) if one.tool in tools]
    trainers, errors = [], []
    for group in [[one] for one in chosen] if CUDA else [chosen]:
        with ExitStack() as running:
            for contender in group:
                trainers.append(running.enter_context(started(contender, folder / str(len(trainers)))))
                errors.append(gradient_error(trainers[0].gradients(), trainers[-1].gradients()))
                print(f"{contender.name}: gradients differ by {errors[-1]:.1e}", flush=True)
                assert errors[-1] < TOLERANCE or contender.flags == "other loss", "that is not the same work"
            for step in range(2, steps + 1):
                for trainer in trainers[-len(group) :]:
                    if step == steps:
                        (trainer.folder / "measure memory").touch()
                    trainer.turn()
    title = workload.title + f", {shapes.depth:.0%} of the layers" * (shapes.depth < 1)
    summaries = [summary(trainer, error, workload) for trainer, error in zip(trainers, errors, strict=True)]
    return {"title": title, "tokens": tokens, "trainers": summaries}


def summary(trainer, error, workload):
    """Each epoch weighs the same, though the first and the last step are not timed. Work before step 1 that a peer does
    in its steps, the reference model's pass, is spread over the steps."""
    start, _, *timed, _ = trainer.seconds
    counts = json.loads((trainer.folder / "counts.json").read_text())
    steps = workload.steps_per_epoch * workload.epochs
    timed = [seconds + counts["seconds_ahead"] / steps for seconds in timed]
    epochs = [[s for n, s in enumerate(timed, 1) if n // workload.steps_per_epoch == e] for e in range(workload.epochs)]
    return {
        "name": trainer.contender.name,
        "flags": trainer.contender.flags,
        "gradient_error": error,
        "start_seconds": start,
        "step_seconds": timed,
        "first_epoch_seconds": mean(epochs[0]),
        "seconds": mean(map(mean, epochs)),
        "flops": counts["flops"],
        "step_bytes": counts["peak"],
        "peak_bytes": int((trainer.folder / "peak").read_text()),
    }


def measure_training(key, folder, options):
    workload = workloads.WORKLOADS[key]
    workload = replace(workload, steps_per_epoch=options.steps or workload.steps_per_epoch)
    shapes = fit(workload, options.size, torch.cuda.mem_get_info()[0]) if CUDA else Fit()
    model = folder / f"{workload.model}-model-{shapes.depth}"
    if not model.exists():
        workloads.WRITERS[workload.model](model, options.size, shapes.depth)
    result = {"peak_flops": matrix_peak()}
    torch.cuda.empty_cache()
    return result | measure(workload, model, folder / key, {"seetune", *options.tools}, shapes)


def main():
    offered = [name for name, workload in workloads.WORKLOADS.items() if workload.on_gpu or not CUDA]
    offered += [] if CUDA else OTHER_WORKLOADS
    present = [tool for tool, (_, requirement, *_) in PEERS.items() if not CUDA or is_installed(requirement)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=offered, default=offered)
    parser.add_argument("--tools", nargs="*", choices=[*PEERS, "plain"], default=present + ["plain"] * CUDA)
    parser.add_argument("--size", choices=workloads.SHAPES, default="3B" if CUDA else "3B/8")
    parser.add_argument("--steps", type=int, help="per epoch; more of them even out a busy machine")
    parser.add_argument("--output", type=Path, default=Path("saves/bench"))
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    processor = next((line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line), "")
    cpu = f"{usable_cores()} cores of {processor.partition(': ')[2] or platform.processor()}"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["SEETUNE_CACHE"] = str(folder / "cache")
        for key in options.workloads:
            result = {"device": f"{torch.cuda.get_device_name()} in {DTYPE}" if CUDA else cpu}
            if key in OTHER_WORKLOADS:
                measure_other, render = OTHER_WORKLOADS[key]
                (folder / key).mkdir()
                result |= measure_other(folder / key)
            else:
                result |= measure_training(key, folder, options)
            (options.output / f"{key}.json").write_text(json.dumps(result, indent=1))
            print(render(result) if key in OTHER_WORKLOADS else tables([result]), flush=True)
    # With those of earlier calls, so that the workloads can be measured one at a time.
    results = {
        key: json.loads(file.read_text()) for key in offered if (file := options.output / f"{key}.json").exists()
    }
    write_results(results, {key: render for key, (_, render) in OTHER_WORKLOADS.items()}, options.output)


if __name__ == "__main__":
    main()
