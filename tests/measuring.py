"""The peak of tensor bytes in a real run, by the allocator's own record. It shares no code with the estimate."""

import gc
from bisect import bisect_left, bisect_right
from contextlib import contextmanager
from pathlib import Path

import torch

import seetune
from seetune.training import run as training_run
from seetune.training.memory import fitter as fitting


def allocations(events):
    for event in events:
        if event.name == "[memory]":
            yield event.start_time_ns, event.extra_fields.ptr, event.extra_fields.alloc_size
        inside = list(allocations(event.children))
        yield from inside
        if event.name.startswith("c10d::"):  # gloo's scratch copies end with the collective
            yield from ((event.end_time_ns, address, -size) for _, address, size in inside if size > 0)


def peak_of(profile):
    """By address. A free on one of gloo's threads goes unrecorded, and shows when its place is given out again."""
    starts, ends, held, peak = [], [], 0, 0
    for _, address, size in sorted(allocations(profile.kineto_results.experimental_event_tree())):
        end = address + abs(size)
        gone = slice(bisect_right(ends, address), bisect_left(starts, end))
        held += max(size, 0) - (sum(ends[gone]) - sum(starts[gone]))
        starts[gone], ends[gone] = ([address], [end]) if size > 0 else ([], [])
        peak = max(peak, held)
    return peak


@contextmanager
def recording(found):
    """From the start of loading to the end of the last step. Weights are copied, since mapped ones go unrecorded."""
    tuned, run = training_run.TrainableModel, training_run.Loop.run
    profile = torch.autograd.profiler.profile(profile_memory=True)
    cuda = torch.cuda.is_available() and found.get("cuda")

    def load(*arguments, **options):
        loaded = tuned(*arguments, **options)
        gc.collect()
        found["older"] = [parameter.data for parameter in loaded.stock.parameters()]  # freed now, they would count
        if cuda:
            torch.cuda.reset_peak_memory_stats()
            found["before"] = torch.cuda.memory_allocated()
        else:
            profile.__enter__()
        for parameter in loaded.stock.parameters():
            parameter.data = parameter.data.clone()
        return loaded

    def run_then_stop(loop, stop):
        run(loop, stop)
        if cuda:
            found["peak"] = torch.cuda.max_memory_allocated() - found["before"]
            return
        profile.__exit__(None, None, None)
        found["peak"] = peak_of(profile)
        if "file" in found:
            found["file"].write_text(str(found["peak"]))

    own_meter = fitting.peak_during
    training_run.TrainableModel, training_run.Loop.run = load, run_then_stop
    fitting.peak_during = lambda work, _: work() or 0  # one profile cannot run inside another
    try:
        yield
    finally:
        training_run.TrainableModel, training_run.Loop.run, fitting.peak_during = tuned, run, own_meter


def measured_peak(settings):
    found = {"cuda": not settings["use_cpu"]}
    with recording(found):
        seetune.train(settings)
    return found["peak"]


def write_peak(rank):
    write_peak.open = recording({"file": Path(f"peak{rank}")})
    write_peak.open.__enter__()
