"""Linear attention on a whole pack, against transformers' layer on each row. The kernels are interpreted."""

import json
import os
import subprocess
import sys
from importlib.metadata import packages_distributions

import linear_layers
import pytest
import torch
from linear_layers import errors, layer_of, sharing
from torch.utils.checkpoint import checkpoint as recomputed

from seetune.core.batch import Segments
from seetune.model import linear_attention

PLAIN = frozenset({linear_attention.PACKING})
needs_the_extra = pytest.mark.skipif("fla" not in packages_distributions(), reason="needs flash-linear-attention")


def output_of(*arguments, **variables):
    done = subprocess.run([sys.executable, *arguments], env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]


@pytest.mark.parametrize("model_type", linear_layers.CLASSES)
@pytest.mark.parametrize("shares", [False, True])
def test_a_pack_gives_what_each_row_gives_alone(model_type, shares):
    layer, segments = layer_of(model_type, key_heads=2), sharing() if shares else Segments.of([70, 1, 2, 64])
    linear_attention.apply(layer, PLAIN)

    def run(hidden):
        return recomputed(layer, hidden, segments=segments, use_reentrant=False)

    assert max(errors(layer, segments, run)) < 1e-5


def test_a_row_that_is_not_finite_spoils_no_other():
    layer, hidden = layer_of(), torch.randn(1, 12, 16)
    linear_attention.apply(layer, PLAIN)
    hidden[0, 4:8] = torch.nan
    finite = layer(hidden, segments=Segments.of([4, 4, 4])).isfinite().all(-1)[0]
    assert finite.tolist() == [True] * 4 + [False] * 4 + [True] * 4


@needs_the_extra
@pytest.mark.long
def test_the_kernels_give_the_same():
    assert max(json.loads(output_of(linear_layers.__file__, TRITON_INTERPRET="1"))) < 1e-4


@needs_the_extra
@pytest.mark.long
def test_a_run_on_the_cpu_does_not_import_the_library(job):
    code = "import json, sys, seetune; seetune.train(json.loads(sys.argv[1])); print('fla' in sys.modules)"
    assert output_of("-c", code, json.dumps(job("qwen3_5", max_steps=1), default=str)) == "False"
