"""The peak of tensor bytes in a real run, by the allocator's own record. It shares no code with the estimate."""

import gc
import time
from bisect import bisect_left, bisect_right
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from watching import after_pass, once_loaded

import seetune


def allocations(events):
    for event in events:
        if event.name == "[memory]":
            yield event.start_time_ns, event.extra_fields.ptr, event.extra_fields.alloc_size
        inside = list(allocations(event.children))
        yield from inside
        if event.name.startswith("c10d::"):  # gloo's scratch copies end with the collective
            yield from ((event.end_time_ns, address, -size) for _, address, size in inside if size > 0)


def peak_of(profile, until_ns):
    """By address. A free on one of gloo's threads goes unrecorded, and shows when its place is given out again."""
    starts, ends, held, peak = [], [], 0, 0
    for moment, address, size in sorted(allocations(profile.kineto_results.experimental_event_tree())):
        if moment > until_ns:
            break
        end = address + abs(size)
        gone = slice(bisect_right(ends, address), bisect_left(starts, end))
        held += max(size, 0) - (sum(ends[gone]) - sum(starts[gone]))
        starts[gone], ends[gone] = ([address], [end]) if size > 0 else ([], [])
        peak = max(peak, held)
    return peak


def _own_copies(stock):
    """Mapped weights go unrecorded. Returns the old tensors, which would count if they were freed now."""
    older = [parameter.data for parameter in stock.parameters()]
    for parameter in stock.parameters():
        parameter.data = parameter.data.clone()
    return older


def _blind_profile(**_):
    """One profile cannot run inside another, so the run's own sees nothing."""
    return nullcontext(SimpleNamespace(kineto_results=SimpleNamespace(events=list)))


@contextmanager
def recording_on_host(found):
    """Fills in `peak`, from the loaded model to the end of the last pass, which follows the last step."""
    profile = torch.autograd.profiler.profile(profile_memory=True)
    record_operations = torch._C._autograd._enable_record_function
    held, ends = [], []
    with ExitStack() as stack:

        def begin(stock):
            gc.collect()
            stack.enter_context(profile)
            stack.enter_context(patch.object(torch.autograd.profiler, "profile", _blind_profile))
            stack.enter_context(patch.object(torch._C._autograd, "_enable_record_function", lambda _: None))
            record_operations(torch.distributed.is_initialized())  # they take time, and only collectives matter
            stack.callback(record_operations, True)
            held.extend(_own_copies(stock))

        with once_loaded(begin), after_pass(lambda *_: ends.append(time.time_ns())):
            yield
    found["peak"] = peak_of(profile, ends[-1])


@contextmanager
def recording_on_gpu(found):
    held, before = [], []
    with ExitStack() as stack:

        def begin(stock):
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
            stack.enter_context(patch.object(torch.cuda, "reset_peak_memory_stats", lambda *_: None))
            before.append(torch.cuda.memory_allocated())
            held.extend(_own_copies(stock))

        def note(*_):
            found["peak"] = torch.cuda.max_memory_allocated() - before[-1]

        with once_loaded(begin), after_pass(note):
            yield


def measured_peak(settings):
    found = {}
    with (recording_on_host if settings["use_cpu"] else recording_on_gpu)(found):
        seetune.train(settings)
    return found["peak"]


@contextmanager
def write_peak(rank):
    found = {}
    with recording_on_host(found):
        yield
    Path(f"peak{rank}").write_text(str(found["peak"]))
