"""The peak of tensor bytes in a real run, by the allocator's own record. It shares no code with the estimate."""

import gc
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

import torch

import seetune
from seetune.api import fitting, training_run


@contextmanager
def recording(found):
    """From the start of loading to the end of the last step. Weights are copied, since mapped ones go unrecorded."""
    tuned, run = training_run.Tuned, training_run.Loop.run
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
        events = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
        found["peak"] = max(accumulate(size for _, size in events))
        if "file" in found:
            found["file"].write_text(str(found["peak"]))

    own_meter = fitting.peak_during
    training_run.Tuned, training_run.Loop.run = load, run_then_stop
    fitting.peak_during = lambda work, _: work() or 0  # one profile cannot run inside another
    try:
        yield
    finally:
        training_run.Tuned, training_run.Loop.run, fitting.peak_during = tuned, run, own_meter


def measured_peak(settings):
    found = {"cuda": not settings["use_cpu"]}
    with recording(found):
        seetune.train(settings)
    return found["peak"]


def write_peak(rank):
    write_peak.open = recording({"file": Path(f"peak{rank}")})
    write_peak.open.__enter__()
