"""What stage 3 and DDP hold on real ranks, beside the estimate, and the updates that they make with it."""

from contextlib import contextmanager
from functools import partial
from itertools import product

import faults
import pytest
import reference
import shared
import toys
from factors import tiers
from harness import ALL_FULL, assert_matches_reference, json_of, modes
from measuring import write_peak
from ranks import ENGINES, train_on
from toys import chat

import seetune

CHOICES = {
    "all": ALL_FULL,
    "mixed": modes("lora", "frozen", "full"),
    "lora": modes("frozen", "frozen", "lora"),
}
FAMILIES = {"tied": "qwen2_5_vl", "untied": "qwen2_vl"}
SEVERAL_PACKS = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "pack_tokens": 1}


@pytest.mark.parametrize(
    ("engine", "head", "choice"),
    tiers(
        quick=[("fsdp3", "untied", "all")],
        full=[
            *product(["fsdp3", "ddp"], FAMILIES, ["all", "lora"]),
            ("fsdp3-offload", "untied", "all"),
            ("fsdp3", "untied", "mixed"),
        ],
    ),
)
def test_updates_equal_the_reference(job, tmp_path, engine, head, choice):
    # The steps: one image, so a rank without media; all text; and one row, so a rank without any.
    rows = toys.drawn_rows(tmp_path, [1, 0, 0, 0, 0, 0, 0, 0, 1])
    settings = job(FAMILIES[head], rows, recompute_layers=99, **CHOICES[choice], **ENGINES[engine]) | SEVERAL_PACKS
    settings["eval_dataset"] = str(toys.write_rows(tmp_path / "one.jsonl", rows[:1]))
    model, processor = assert_matches_reference(settings, rows, train_on(2), step_rows=4)
    wanted = reference.step_loss(model, processor, rows[:1]).item()
    assert json_of(settings["output_dir"], "eval_results.json")["eval_loss"] == pytest.approx(wanted, rel=1e-5)
    assert model.config.tie_word_embeddings == (head == "tied")


def write_wordy(head, folder):
    """As in a real model, the embedding is larger than a layer."""
    tokenizer = toys.byte_tokenizer(toys.QWEN_SPECIALS)
    config, processor = toys.qwen_parts(FAMILIES[head], tokenizer, width=256, layers=6)
    config.text_config.vocab_size = 6000
    toys.save_checkpoint(folder, config, processor)


@contextmanager
def write_peak_in_bfloat16(rank):
    with faults.cpu_with_bfloat16(), write_peak(rank):
        yield


@pytest.mark.parametrize(
    ("engine", "head", "choice"),
    tiers(
        quick=[("fsdp3", "untied", "all"), ("ddp", "untied", "all")],
        full=[("fsdp3", "tied", "all"), ("fsdp3", "untied", "lora"), ("zero1", "untied", "all")],
    ),
)
def test_the_measured_peak_is_the_estimated_one(job, tmp_path, engine, head, choice):
    """The rows are short and SGD has no state, so that a second copy of a large tensor shows."""
    model = shared.made_once(f"wordy {head}", partial(write_wordy, head))
    rows = [chat("<image>Q", "A", images=[str(toys.noise(tmp_path / "noise.png", 56, 56))]), *[chat("Q", "A")] * 7]
    settings = job(rows=rows, model_name_or_path=model, bf16=engine == "fsdp3", optim="sgd", max_steps=2)
    settings |= CHOICES[choice] | ENGINES[engine] | SEVERAL_PACKS
    train_on(2, write_peak_in_bfloat16)(settings)
    peak = max(int((tmp_path / f"peak{rank}").read_text()) for rank in range(2))
    with faults.cpu_with_bfloat16():
        estimated = seetune.estimate(settings, gpus=2)
    print(f"{engine}, {head}, {choice}: {peak:,} bytes, and {estimated.bytes['total']:,} estimated")
    assert estimated.bytes["total"] == pytest.approx(peak, rel=0.1)
    if engine != "fsdp3":
        assert estimated.bytes["gradients"] == 4 * estimated.trainable_parameters


@pytest.mark.full
@pytest.mark.parametrize("engine", ["fsdp3", "deepspeed3"])
def test_a_7b_model_on_eight_gpus_takes_at_most_19_bytes_a_parameter(reference_folder, engine):
    settings = {"model_name_or_path": reference_folder / "model-configs/Qwen2-VL-7B-Instruct", "bf16": True}
    settings |= {"cutoff_len": 512, "per_device_train_batch_size": 1} | ALL_FULL | ENGINES[engine]
    estimated = seetune.estimate(settings, gpus=8, gpu_memory=80)
    held = 8 * sum(estimated.bytes[kind] for kind in ("weights", "gradients", "optimizer"))
    assert estimated.trainable_parameters == estimated.parameters
    print(f"{held / estimated.parameters:.2f} bytes a parameter")
    assert 16 < held / estimated.parameters <= 19
