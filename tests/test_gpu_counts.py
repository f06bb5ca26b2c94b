"""Guards on a real model's step that have no noise: its launches and bytes, as the simulated H100 counts them."""

import json
import math
from collections import Counter

import pytest
import torch
import transformers
from cards import become, only_simulated
from simulated_cuda import costs, gpu
from torch.optim.optimizer import register_optimizer_step_post_hook
from toys import chat, noise
from watching import before_pass, once_loaded
from workloads import qwen_parts

import seetune

pytestmark = [pytest.mark.gpu, only_simulated]
ROWS, SIDE, TOKENS = 8, 756, 872


def write_without_values(folder, config, processor):
    """The weights are a hole in their file, which takes no room."""
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype="bfloat16")
    entries, end = {}, 0
    for name, parameter in model.named_parameters():
        span = [end, end := end + 2 * math.prod(parameter.shape)]
        entries[name] = {"dtype": "BF16", "shape": parameter.shape, "data_offsets": span}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    model.config.save_pretrained(folder)
    processor.save_pretrained(folder)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)


class CountedError(BaseException):
    """Ends the run, which has nothing worth saving."""


@pytest.mark.long
def test_a_step_of_the_3b_model(job, tmp_path):
    """Qwen2.5-VL-3B in bfloat16, with LoRA of rank 8, a frozen vision encoder and no recomputing."""
    become("H100")
    gpu.runs_triton = True
    write_without_values(tmp_path / "model", *qwen_parts("3B"))
    images = [str(noise(tmp_path / f"{number}.png", SIDE, SIDE)) for number in range(ROWS)]
    rows = [chat(f"<image>{' the' * 56}", " dog" * 64, images=[image]) for image in images]
    settings = job(rows=rows, model_name_or_path=tmp_path / "model", num_train_epochs=1, recompute_layers=0)
    uploads = Counter()

    def begin(_, batch):
        gpu.launches.clear()
        gpu.bytes.clear()
        uploads.clear()
        batch.map(lambda tensor: uploads.update(bytes=tensor.nbytes))
        uploads["tokens"] = sum(batch.segments.key_lengths)

    def end(*_):
        raise CountedError

    with (
        once_loaded(lambda _: setattr(gpu, "is_hollow", True)),
        before_pass(begin),
        register_optimizer_step_post_hook(end),
        pytest.raises(CountedError),
    ):
        seetune.train(settings)
    print(f"{gpu.launches.total():,} launches, {costs.elementwise_bytes() / 1e9:.1f} GB elementwise, {uploads}")
    print(*(f"{name}: {gpu.launches[name]}, {size / 1e9:.1f} GB" for name, size in gpu.bytes.most_common()), sep="\n")
    assert uploads["tokens"] == ROWS * TOKENS
    assert uploads["bytes"] < 30e6  # in float32, the pictures alone are 110 MB
    assert gpu.launches["gate_kernel"] == 2 * 36
    assert gpu.launches.total() <= 4000
    assert costs.elementwise_bytes() <= 150e9
