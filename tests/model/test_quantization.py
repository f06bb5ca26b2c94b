"""QLoRA against transformers' own quantized loading, and the 8-bit optimizer."""

import pytest
import reference
from factors import tiers
from harness import assert_identical, assert_matches_reference, assert_same_update, log_of, modes, saved
from ranks import ENGINES, train_on
from reference import NF4, stock_quantized
from watching import before_pass

import seetune
from seetune.core.outside_code import preload_bitsandbytes


@pytest.mark.parametrize(
    "engine",
    [None, "fsdp3", *(pytest.param(e, marks=pytest.mark.full) for e in ("ddp", "fsdp2", "deepspeed2", "deepspeed3"))],
)
def test_four_bits(job, mixed_rows, monkeypatch, engine):
    preload_bitsandbytes()
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)  # the harder case, on any processor
    settings = job("qwen2_vl", quantization_bit=4, **modes("lora", "full", "lora"))
    settings |= ENGINES[engine] | {"per_device_train_batch_size": 2} if engine else {}
    run = train_on(2) if engine else seetune.train
    assert_matches_reference(settings, mixed_rows, run, load=stock_quantized(4, **NF4))


def test_eight_bits(job, mixed_rows):
    """Its scales depend on which tokens share a pass, so each row has its own, as in the reference."""
    settings = job("qwen2_vl", quantization_bit="8", pack_tokens=1, **modes("frozen", "frozen", "lora"))
    assert_matches_reference(settings, mixed_rows, load=stock_quantized(8), tolerance=2e-2)


@pytest.mark.parametrize("family", tiers(quick=["kimi_vl"], full=["qwen_vl", "qwen3_5_moe"]))
def test_the_language_layers_are_quantized_with_their_experts_and_the_vision_encoder_is_not(job, family):
    held = {}

    def look(model, _):
        held.update({name: p.numel() * p.element_size() for name, p in model.stock.named_parameters()})

    settings = job(family, max_steps=2, learning_rate=0.01)
    with before_pass(look):
        plain_loss = seetune.train(settings).metrics["train_loss"]
        plain, _ = held.copy(), held.clear()
        loss = seetune.train(settings, quantization_bit=4, overwrite_output_dir=True).metrics["train_loss"]

    def size(sizes, wanted):
        return sum(size for name, size in sizes.items() if wanted(name) and "lora_" not in name)

    def is_visual(name):
        return reference.part_of(name) != "language"

    def in_mlp(name):
        return ".mlp." in name and ".mlp.gate." not in name and not is_visual(name)

    assert size(held, is_visual) == size(plain, is_visual)
    assert size(held, in_mlp) == size(plain, in_mlp) / 8
    assert loss != plain_loss
    assert loss == pytest.approx(plain_loss, rel=0.05)


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({"quantization_bit": 4, "finetuning_type": "full"}, "Set finetuning_type: lora"),
        ({"quantization_bit": 3}, "quantization_bit: 3 is not allowed"),
        ({"quantization_bit": 4, "quantization_method": "hqq"}, "Use bnb"),
        ({"quantization_bit": 8, "zero_stage": 3}, "Use 4 bits"),
        ({"optim": "adamw_8bit", "zero_stage": 2}, "cannot be sharded"),
    ],
)
def test_what_cannot_work_is_refused(job, settings, fix):
    with pytest.raises(seetune.ConfigError, match=fix):
        seetune.train(job(**settings))


@pytest.mark.full
def test_8_bit_adamw_follows_adamw_and_resumes(job, checkpoint, tmp_path):
    settings = job("qwen_vl", finetuning_type="full", learning_rate=1e-3, max_steps=4, per_device_train_batch_size=2)
    exact = seetune.train(settings, output_dir=tmp_path / "exact").output_dir
    settings |= {"optim": "adamw_bnb_8bit", "save_strategy": "steps", "save_steps": 2}
    whole = seetune.train(settings).output_dir
    resumed = seetune.train(settings, resume_from_checkpoint=whole / "checkpoint-2", output_dir=tmp_path / "resumed")
    start = saved(whole / "checkpoint-2")
    assert_same_update(start, saved(resumed.output_dir), saved(whole), tolerance=1e-2)
    assert [line["loss"] for line in log_of(whole)] == pytest.approx([line["loss"] for line in log_of(exact)], rel=1e-2)
    with pytest.raises(AssertionError):
        assert_identical(whole, exact)
