"""Faults, put into a real run from outside: through PyTorch's hooks, the libraries and the operating system."""

import math
import os
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from unittest.mock import patch

import psutil
import safetensors.torch
import torch
from PIL import ImageFile
from transformers import LlavaModel, PreTrainedModel
from watching import after_pass, before_pass, loop_runs


def on_row(row, act):
    """Calls `act(model, batch, log_probs)` whenever that row is trained on. It may return other log-probabilities."""

    def hook(model, batch, prediction):
        if model.training and row in [origin.row for origin in batch.rows]:
            changed = act(model, batch, prediction.log_probs)
            return None if changed is None else prediction._replace(log_probs=changed)
        return None

    return after_pass(hook)


def in_step_of(row, act):
    """Like `on_row`, but not before the first step."""
    return on_row(row, lambda *given: act(*given) if loop_runs() else None)


def in_step(step, act, ranks, rank):
    """For ranks that have one pack in each step."""
    passes = []

    def hook(model, *_):
        if model.training and loop_runs():
            passes.append(None)
            if len(passes) == step and rank in ranks:
                act()

    return after_pass(hook)


def _before(owner, name, act):
    """Calls `act` with the arguments of a library's function, and then the function."""
    plain = getattr(owner, name)

    def preceded(*arguments, **options):
        act(*arguments)
        return plain(*arguments, **options)

    return patch.object(owner, name, preceded)


def before_decoding(act):
    """Calls `act(file_name)` before the pixels of a picture are read."""

    def if_unread(picture):
        if picture.tile:
            act(Path(picture.filename or getattr(picture.fp, "name", "")).name)

    return _before(ImageFile.ImageFile, "load", if_unread)


def before_saving_weights(act):
    """Calls `act()` before a file of a model's or an adapter's weights is written."""

    def if_weights(_, path):
        if "model" in Path(path).name:
            act()

    return _before(safetensors.torch, "serialize_file", if_weights)


def around_loading(wrapper):
    """Has `wrapper(load)` load each model's weights."""
    plain = PreTrainedModel.from_pretrained.__func__

    def from_pretrained(*arguments, **options):
        return wrapper(lambda: plain(*arguments, **options))

    return patch.object(PreTrainedModel, "from_pretrained", classmethod(from_pretrained))


def no_loading():
    def refuse(_):
        raise AssertionError("the weights were loaded")

    return around_loading(refuse)


def out_of_memory(*_):
    raise torch.OutOfMemoryError


def out_of_memory_without_recomputing():
    """On rank 1, or in a process alone."""

    def hook(model, _):
        recomputes = any(getattr(module, "gradient_checkpointing", False) for module in model.modules())
        if os.environ.get("RANK", "1") == "1" and not recomputes:
            out_of_memory()

    return before_pass(hook)


def send(number):
    return lambda *_: os.kill(os.getpid(), number)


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


def cpu_with_bfloat16():
    return patch.object(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})


@contextmanager
def without_free_memory(_rank=None):
    """The machine reports no room, so a run takes its leanest plan. Nothing really runs out."""
    host = psutil.virtual_memory()._replace(total=1)
    with (
        patch.object(psutil, "virtual_memory", lambda: host),
        patch.object(torch.cuda, "mem_get_info", lambda device=None: (-torch.cuda.memory_reserved(device), 0)),
    ):
        yield


def wrap_forward(monkeypatch, wrapper, model=LlavaModel):
    """`wrapper` takes the stock forward pass before that pass's own arguments."""
    stock = model.forward
    monkeypatch.setattr(model, "forward", wraps(stock)(lambda *given, **options: wrapper(stock, *given, **options)))
