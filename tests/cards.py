"""What the tests for GPUs ask of the device, real or simulated."""

import pytest
import torch
from simulated_cuda import gpu

CUDA = torch.device("cuda")
only_simulated = pytest.mark.skipif(not gpu.installed, reason="it asks what only the simulated device counts or varies")
only_real = pytest.mark.skipif(gpu.installed, reason="the simulated device cannot run it")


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
