"""`make gpu-check`: architectures with unlike attention, in bfloat16 on CUDA, against the stock gradient in float32."""

import pytest
from architectures import folder_of, rows, runs
from cards import need_modern, on_the_host
from factors import tiers

import seetune

pytestmark = pytest.mark.gpu
UNLIKE = ("gemma3", "gemma3_256", "gemma4_e2b", "lfm2_vl", "llama4", "qwen3_text", "llama32_vision")


def train(job, name, settings):
    need_modern()
    with on_the_host():
        data, model = rows.mixed(name), str(folder_of(name))
    own = {"model_name_or_path": model, "per_device_train_batch_size": len(data), "bf16": True}
    return data, seetune.train(job(rows=data, **own, **settings)).output_dir


@pytest.mark.parametrize("name", tiers(quick=["gemma3"], full=UNLIKE))
def test_lora(job, name):
    data, output = train(job, name, runs.with_lora())
    with on_the_host():
        runs.assert_stock_adapter_gradient(name, data, output, runs.HALF_TOLERANCE)


@pytest.mark.full
@pytest.mark.parametrize("name", UNLIKE)
def test_all_parts_in_full(job, name):
    data, output = train(job, name, runs.in_full(name))
    with on_the_host():
        runs.assert_stock_gradient(name, data, output, runs.HALF_TOLERANCE)
