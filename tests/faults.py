"""Faults, put into a real run through PyTorch's hooks on the model's forward pass."""

import math
import os
import signal
from contextlib import contextmanager

import torch
from torch.nn.modules.module import register_module_forward_hook

from seetune.config.schema import RunConfig
from seetune.model.packed import PackedModel
from seetune.training.memory.planner import Planner


def on_row(row, act):
    """Calls `act(model, batch, log_probs)` whenever that row is trained on. It may return other log-probabilities."""

    def hook(module, arguments, output):
        if isinstance(module, PackedModel) and module.training and row in [o.row for o in arguments[0].rows]:
            changed = act(module, arguments[0], output.log_probs)
            return None if changed is None else output._replace(log_probs=changed)
        return None

    return register_module_forward_hook(hook)


def _loop_runs():
    """The rehearsal takes rows too. Only the loop handles signals."""
    return signal.getsignal(signal.SIGTERM) != signal.SIG_DFL


def in_step_of(row, act):
    """Like `on_row`, but not before the first step."""
    return on_row(row, lambda *given: act(*given) if _loop_runs() else None)


def in_step(step, act, ranks, rank):
    """For ranks that have one pack in each step."""
    passes = []

    def hook(module, *_):
        if isinstance(module, PackedModel) and module.training and _loop_runs():
            passes.append(None)
            if len(passes) == step and rank in ranks:
                act()

    register_module_forward_hook(hook)


def out_of_memory(*_):
    raise torch.OutOfMemoryError


def send(number):
    return lambda *_: os.kill(os.getpid(), number)


@contextmanager
def another_default(section, key, value):
    """As a later release would have it."""
    field = section.model_fields[key]

    def use(default):
        field.default = default
        section.model_rebuild(force=True)
        RunConfig.model_rebuild(force=True)

    before = field.default
    use(value)
    try:
        yield
    finally:
        use(before)


def nan_gradient(model, batch, log_probs):
    log_probs.register_hook(lambda gradient: gradient * math.nan)


def nan_gradient_on_fast_kernel(model, batch, log_probs):
    if model.kernel != "plain":
        nan_gradient(model, batch, log_probs)


def overflow_above(limit):
    def act(model, batch, log_probs):
        log_probs.register_hook(lambda gradient: gradient.masked_fill(gradient.abs() > limit, math.inf))

    return act


def nan_loss(row):
    def act(model, batch, log_probs):
        own = batch.target_rows == [origin.row for origin in batch.rows].index(row)
        return log_probs * own.float().masked_fill(own, math.nan).add(1)

    return act


def cpu_without_bfloat16():
    """So that `bf16: true` means the same in a test on every processor. A test that wants it says so."""
    torch.cpu.get_capabilities = dict


def always_frugal(_rank=None, change=setattr):
    """Toys are too small for a budget to force that plan."""
    for name in ("plainly_within", "fastest_within"):
        change(Planner, name, lambda self, _: [*self._plans(self._pack_sizes()[-1], last_resort=True)][-1])
