"""What the tests for GPUs ask of the device, real or simulated."""

from contextlib import contextmanager, nullcontext

import harness
import pytest
import torch
from simulated_cuda import gpu, modes

import seetune

CUDA = torch.device("cuda")
only_simulated = pytest.mark.skipif(not gpu.installed, reason="it asks what only the simulated device counts or varies")
only_real = pytest.mark.skipif(gpu.installed, reason="the simulated device cannot run it, or would take minutes")


def is_modern():
    """Whether the card has bfloat16 and flash attention, which came together."""
    return torch.cuda.get_device_capability() >= (8, 0)


def need_modern():
    if not is_modern():
        pytest.skip(f"the {torch.cuda.get_device_name()} has neither bfloat16 nor flash attention")


def become(card):
    """A real card stands for the simulated ones of its generation."""
    if gpu.installed:
        gpu.become(card)
    elif is_modern() == (card == "T4"):
        pytest.skip(f"the {torch.cuda.get_device_name()} is not like the {card}")


@contextmanager
def on_the_host():
    """The simulation is not to see the stock model's work."""
    with modes.paused() if gpu.installed else nullcontext():
        yield


def assert_matches_reference(settings, rows, **options):
    """As the harness does it, but the simulation sees only seetune's run. The reference trainer works on the host."""
    if not gpu.installed:
        return harness.assert_matches_reference(settings, rows, **options)
    with modes.paused() as resumed:

        def train(given):
            with resumed():
                seetune.train(given)

        return harness.assert_matches_reference(settings, rows, train, **options)
