"""The estimate of a stage that samples, against the peak on a GPU."""

import pytest
from harness import ALL_FULL
from measuring import measured_peak
from sampling_runs import GRPO, sized_toy

import seetune

pytestmark = [pytest.mark.gpu, pytest.mark.full]
SETTINGS = {
    "the pack decides": {"num_generations": 4},
    "the keys and values decide": {"num_generations": 32, "pack_tokens": 250, "recompute_layers": 99},
    "a second model": ALL_FULL | {"num_generations": 2, "beta": 0.1, "recompute_layers": 99},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_the_estimate_is_within_a_tenth_of_the_peak(job, mixed_rows, name):
    sizes = {"max_completion_length": 4, "per_device_train_batch_size": 2, "max_steps": 1, "bf16": True}
    settings = job(rows=mixed_rows[:2], model_name_or_path=sized_toy(128, 6), **GRPO | sizes | SETTINGS[name])
    estimated, peak = seetune.estimate(settings, gpus=1).bytes["total"], measured_peak(settings)
    print(f"{name}: {estimated / peak:.3f}")
    assert estimated == pytest.approx(peak, rel=0.1)
