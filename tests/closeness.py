"""A module's output and gradients against another's."""

import torch


def with_gradients(output, *inputs):
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.dtype)
    return output, *torch.autograd.grad(output, inputs, upstream)


def assert_close(got, wanted, tolerance):
    assert [tensor.dtype for tensor in got] == [tensor.dtype for tensor in wanted]
    assert max((a.float() - b.float()).norm() / b.float().norm() for a, b in zip(got, wanted, strict=True)) < tolerance
