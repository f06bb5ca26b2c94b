"""The peak of tensor bytes in a real run, by the allocator's own record. It shares no code with the estimate."""

import ctypes
import gc
import json
import math
import os
import threading
import time
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from watching import after_pass, before_pass, once_loaded

import seetune

AMPLE_BUDGET = {"memory_budget": 100}
"""With a budget, a CPU too rehearses the case that is estimated: the heaviest pack, beside another's gradients."""


@dataclass
class Block:
    size: int
    start: int
    last_use: int
    in_collective: bool
    end: float = math.inf


def _in_order(events, collective=None):
    """Each event, with the collective that it is or lies in."""
    for event in events:
        own = collective or (event if event.name.startswith("c10d::") else None)
        yield event, own
        yield from _in_order(event.children, own)


def _addresses(inputs):
    for one in inputs:
        if isinstance(one, list):
            yield from _addresses(one)
        elif hasattr(one, "storage_data_ptr"):
            yield one.storage_data_ptr


def blocks_of(profile):
    """The profiler sees no free on gloo's threads, and under load one of them may be the last to hold a tensor.

    So a block that a collective has touched, and whose free is not recorded, ends with its last use.
    """
    blocks, live = [], {}
    events = _in_order(profile.kineto_results.experimental_event_tree())
    for event, collective in sorted(events, key=lambda found: found[0].start_time_ns):
        moment, fields = event.start_time_ns, event.extra_fields
        if event.name != "[memory]":
            for block in filter(None, map(live.get, _addresses(getattr(fields, "inputs", ())))):
                block.last_use = max(block.last_use, event.end_time_ns)
                block.in_collective |= collective is not None
            continue
        if before := live.pop(fields.ptr, None):
            before.end = moment if fields.alloc_size < 0 else before.last_use
        if fields.alloc_size > 0:
            last_use = collective.end_time_ns if collective else moment
            live[fields.ptr] = Block(fields.alloc_size, moment, last_use, collective is not None)
            blocks.append(live[fields.ptr])
    for block in live.values():
        if block.in_collective:
            block.end = block.last_use
    return blocks


def peak_of(profile, until_ns=math.inf):
    changes = [change for one in blocks_of(profile) for change in ((one.start, one.size), (one.end, -one.size))]
    return max(accumulate(size for moment, size in sorted(changes) if moment <= until_ns))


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
    profile = torch.autograd.profiler.profile(profile_memory=True, record_shapes="RANK" in os.environ)
    record_operations = torch._C._autograd._enable_record_function
    held, ends = [], []
    with ExitStack() as stack:

        def begin(stock):
            if held:  # the old tensors of a second model have been recorded, so they are freed
                _own_copies(stock)
                return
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
            if held:  # a second model
                return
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
    if settings["use_cpu"]:
        settings = AMPLE_BUDGET | settings
    with (recording_on_host if settings["use_cpu"] else recording_on_gpu)(found):
        seetune.train(settings)
    return found["peak"]


@contextmanager
def write_peak(rank):
    found = {}
    with recording_on_host(found):
        yield
    Path(f"peak{rank}").write_text(str(found["peak"]))


@contextmanager
def write_peak_while_gloo_frees(rank):
    """As on a busy machine, where gloo's threads let go of each reduced tensor after the training thread has."""
    held, reduce = [], torch.distributed.all_reduce

    def holding(tensor, *arguments, **options):
        held.append(tensor)
        return reduce(tensor, *arguments, **options)

    def free_elsewhere(*_):
        thread = threading.Thread(target=held.clear)
        thread.start()
        thread.join()

    with patch.object(torch.distributed, "all_reduce", holding), before_pass(free_elsewhere), write_peak(rank):
        yield


@contextmanager
def write_heap(rank):
    """The bytes that malloc has given out, before each pass. It sees the frees of all threads."""
    fields = [(f"field{number}", ctypes.c_size_t) for number in range(10)]
    ask = ctypes.CDLL(None).mallinfo2
    ask.restype = type("Info", (ctypes.Structure,), {"_fields_": fields})
    sizes = []
    with before_pass(lambda *_: sizes.append(ask().field4 + ask().field7)):  # hblkhd and uordblks
        yield
    Path(f"heap{rank}").write_text(json.dumps(sizes))
