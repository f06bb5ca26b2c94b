"""Linear attention's layers for tests. As a program, it runs the library's kernels in Triton's interpreter."""

import json
from importlib import import_module

import torch

from seetune.core.batch import Segments
from seetune.core.outside_code import plain_linear_attention
from seetune.model import linear_attention
from seetune.model.linear_attention import OPERATIONS, PACKING
from seetune.model.linear_attention_check import narrow_layer

CLASSES = {
    "qwen3_5": ("Qwen3_5GatedDeltaNet", "Qwen3_5TextConfig"),
    "qwen3_5_moe": ("Qwen3_5MoeGatedDeltaNet", "Qwen3_5MoeTextConfig"),
    "qwen3_next": ("Qwen3NextGatedDeltaNet", "Qwen3NextConfig"),
}
EVERYTHING = frozenset({PACKING, *OPERATIONS})
EIGHT_ROWS = [872] * 8
MOST_LAUNCHES = 300


def layer_of(model_type="qwen3_5", key_heads=1, width=16):
    with plain_linear_attention():
        code = import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    stock, config = (getattr(code, name) for name in CLASSES[model_type])
    heads = {"linear_num_key_heads": key_heads, "linear_num_value_heads": 2 * key_heads}
    return narrow_layer(stock, config(linear_key_head_dim=width, linear_value_head_dim=width, **heads), 0)


def sharing():
    """Four rows. The first three share 66 tokens, which is more than a chunk, and the last has one token."""
    prefix = [*range(66)]
    places = [*prefix, *range(66, 70), *prefix, 70, *prefix, *range(71, 76), 76]
    return Segments.of([70, 1, 5, 1], [70, 67, 71, 1], torch.tensor(places))


def each_row_alone(layer, hidden, segments):
    """transformers' layer on each whole row."""
    whole = hidden if segments.key_places is None else hidden[:, segments.key_places]
    rows = zip(whole.split(list(segments.key_lengths), 1), segments.lengths, strict=True)
    return torch.cat([layer(row)[:, -own:] for row, own in rows], dim=1)


def errors(layer, segments, run):
    """Returns the relative error of the output of `run(hidden)`, and of each gradient."""
    torch.manual_seed(0)
    hidden, upstream = torch.randn(2, 1, sum(segments.lengths), layer.hidden_size)
    inputs = [hidden.requires_grad_(), *layer.parameters()]
    got, wanted = (
        [output.detach(), *torch.autograd.grad(output, inputs, upstream)]
        for output in (run(hidden), each_row_alone(layer, hidden, segments))
    )
    return [float((one - other).norm() / other.norm()) for one, other in zip(got, wanted, strict=True)]


def main():
    from triton import language
    from triton.runtime.autotuner import Autotuner

    # The interpreter can time nothing, and gives a loop's counter as a plain number.
    Autotuner._bench = lambda *_, **__: [1.0] * 3
    Autotuner.check_disk_cache = lambda _, __, ___, tune: tune()
    states = linear_attention.library("ops.common.chunk_delta_h")
    states.range = lambda *limits: (language.full((), number, language.int32) for number in range(*limits))
    layer, segments = layer_of(), sharing()
    linear_attention.apply(layer, EVERYTHING)
    print(json.dumps(errors(layer, segments, lambda hidden: layer(hidden, segments=segments))))


if __name__ == "__main__":
    main()
