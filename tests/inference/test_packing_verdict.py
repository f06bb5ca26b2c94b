"""Whether a model without a family may be packed is decided on a small copy, whatever the precision and the weights."""

import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import reference
import torch
import toys
import transformers
import zoo
from faults import wrap_forward
from harness import (
    ALL_FULL,
    PLAIN_SGD,
    assert_matches_reference,
    assert_same_update,
    learned,
    modes,
    parameters,
    problems_of,
)
from ranks import train_on
from safetensors.torch import load_file, save_file
from torch.nn.modules.module import register_module_forward_hook
from toys import chat

import seetune
from seetune.config.dialects.llamafactory import resolve
from seetune.core.events import ignore
from seetune.families import load_family
from seetune.inference.exact_check import Comparison, batch_of, compare_small_copy, probe_row
from seetune.model import small_copy
from seetune.model.packed import PackedModel

ALONE, PACKED = "so each has a pass of its own", "so rows are packed"


def gemma3_parts():
    """With the published 256 tokens for an image, and the published window."""
    config, processor = zoo.gemma3_parts()
    config.mm_tokens_per_image, config.vision_config.patch_size, config.text_config.sliding_window = 256, 2, 1024
    return config, transformers.Gemma3Processor(processor.image_processor, processor.tokenizer, zoo.GEMMA_TEMPLATE, 256)


def lfm2_vl_parts():
    """Its short convolutions reach from one packed row into the next."""
    tiles = [f"<|img_row_{row}_col_{column}|>" for row in range(1, 5) for column in range(1, 5)]
    marks = ["<|im_start|>", "<|im_end|>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>", *tiles]
    tokenizer = zoo.tokenizer_with(*marks, image_token="<image>")
    sizes = {"encoder_patch_size": 8, "tile_size": 64, "min_image_tokens": 4, "max_image_tokens": 16, "max_tiles": 4}
    template = zoo.INTERNVL_TEMPLATE.replace("<IMG_CONTEXT>\\n", "<image>")
    processor = transformers.Lfm2VlProcessor(transformers.Lfm2VlImageProcessor(**sizes), tokenizer, template)
    text = {"model_type": "lfm2", "vocab_size": len(tokenizer), "num_key_value_heads": 2, "block_multiple_of": 8}
    vision = {"model_type": "siglip2_vision_model", "patch_size": 8, "num_patches": 16, "vision_use_head": False}
    config = transformers.Lfm2VlConfig(
        text_config=zoo.SMALL | text | {"layer_types": ["conv", "full_attention"]},
        vision_config=zoo.SMALL | vision,
        projector_hidden_size=32,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
    )
    return config, processor


PARTS = {"gemma3": gemma3_parts, "lfm2_vl": lfm2_vl_parts, "llava": zoo.llava_parts, "internvl": zoo.internvl_parts}


@pytest.fixture
def toy(tmp_path):
    return lambda name: str(toys.save_checkpoint(tmp_path / name, *PARTS[name]()))


@pytest.fixture
def bf16(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})
    return {"bf16": True}


def too_large_to_copy(change):
    change(transformers.LlavaForConditionalGeneration, "num_parameters", lambda *_, **__: 10**12)


def family_at(folder):
    return load_family(resolve({"model_name_or_path": str(folder), "do_train": False}, needs_data=False)[0], ignore)


@pytest.mark.parametrize("name", toys.FAMILIES)
def test_every_family_gives_the_stock_results(checkpoint, name):
    result = compare_small_copy(family_at(checkpoint(name)))
    assert result == Comparison(is_stock=True, is_causal=True, packs=name != "gemma3")


def test_the_comparison_finds_a_family_that_lets_rows_meet(checkpoint):
    family = family_at(checkpoint("qwen3_5"))
    family.decoder = replace(family.decoder, adapt=lambda model: None)  # its linear attention then knows no borders
    assert compare_small_copy(family) == Comparison(is_stock=True, is_causal=True, packs=False)


@pytest.mark.full
@pytest.mark.parametrize("name", ["gemma3", "lfm2_vl"])
def test_bfloat16_gives_the_update_of_float32(job, toy, bf16, mixed_rows, tmp_path, capsys, name):
    base = toy(name)
    settings = job(rows=mixed_rows[:4], model_name_or_path=base, max_steps=1, **PLAIN_SGD, **ALL_FULL)
    results = []
    for number, precision in enumerate(({}, bf16)):
        output = seetune.train(settings | precision, output_dir=tmp_path / str(number)).output_dir
        said = capsys.readouterr().err
        assert ALONE in said
        assert ("in bfloat16" in said) == bool(precision)
        results.append(parameters(reference.load(output)))
    assert_same_update(parameters(reference.load(base)), results[1], results[0], tolerance=0.05)


def test_gemma3_does_not_see_its_labels(job, toy, bf16, tmp_path):
    """Packed, the long row's text would attend both ways wherever the other row has its image."""
    base, image, answer = toy("gemma3"), str(toys.noise(tmp_path / "a.png", 40, 40)), "The sea was calm. " * 6

    def log_probs(ending):
        found = {}

        def note(module, inputs, output):
            if isinstance(module, PackedModel) and hasattr(output, "log_probs") and torch.is_grad_enabled():
                for number, origin in enumerate(inputs[0].rows):
                    found[origin.row] = output.log_probs[inputs[0].target_rows == number].detach()

        rows = [chat("<image>What?", "A cat.", images=[image]), chat("Tell me.", answer + ending)]
        settings = job(rows=rows, model_name_or_path=base, max_steps=1, disable_shuffling=True, **bf16)
        with register_module_forward_hook(note):
            seetune.train(settings, output_dir=tmp_path / ending)
        return found

    one, other = log_probs("yes"), log_probs("not")
    assert torch.equal(one[1], other[1])
    assert torch.equal(one[2][: len(answer)], other[2][: len(answer)])
    assert not torch.equal(one[2], other[2])


def test_weights_that_would_hide_a_leak_do_not_change_the_verdict(job, toy, capsys):
    file = f"{toy('lfm2_vl')}/model.safetensors"
    save_file({name: one * (".conv." not in name) for name, one in load_file(file).items()}, file, {"format": "pt"})
    seetune.train(job(model_name_or_path=file.removesuffix("/model.safetensors"), max_steps=1))
    assert ALONE in capsys.readouterr().err


@pytest.mark.parametrize("share", [1e-1, 1e-7])
def test_any_leak_between_rows_is_found_however_small(checkpoint, monkeypatch, share):
    def leaking(stock, *arguments, **options):
        output = stock(*arguments, **options)
        output.last_hidden_state = output.last_hidden_state + share * output.last_hidden_state[:, :1]
        return output

    wrap_forward(monkeypatch, leaking)
    assert compare_small_copy(family_at(checkpoint("llava"))) == Comparison(is_stock=True, is_causal=True, packs=False)


def test_a_model_whose_tokens_see_later_ones_is_refused(job, monkeypatch):
    def peeking(stock, *arguments, **options):
        output = stock(*arguments, **options)
        output.last_hidden_state = output.last_hidden_state + 1e-7 * output.last_hidden_state[:, -1:]
        return output

    wrap_forward(monkeypatch, peeking)
    with pytest.raises(seetune.ConfigError, match="see the text after them"):
        seetune.train(job("llava"))


@pytest.mark.parametrize("has_copy", [True, False])
def test_a_high_cap_on_the_logits_is_refused_in_bfloat16(job, bf16, monkeypatch, has_copy):
    def capped(stock, *arguments, **options):
        output = stock(*arguments, **options)
        output.logits = 300 * (output.logits.float() / 300).tanh()
        return output

    wrap_forward(monkeypatch, capped, transformers.LlavaForConditionalGeneration)
    if not has_copy:
        too_large_to_copy(monkeypatch.setattr)
    with pytest.raises(seetune.ConfigError, match="one by one gives other logits"):
        seetune.train(job("llava", **bf16))


def test_without_a_small_copy_rows_are_not_packed_and_the_run_says_so(job, monkeypatch, capsys):
    too_large_to_copy(monkeypatch.setattr)
    seetune.train(job("llava", max_steps=1, pack_tokens=100_000))
    said = capsys.readouterr().err
    assert "no small copy of it could be tried (ValueError: it would still have" in said
    assert "up to 100,000 tokens" not in said


def test_rows_that_cannot_be_packed_are_padded_with_the_stop_token(checkpoint):
    family = family_at(checkpoint("llava")).with_packing("none")
    model, seen = small_copy.small_copy(family.model_class, family.config), []
    model.base_model.register_forward_pre_hook(lambda _, __, given: seen.append(given["input_ids"]), with_kwargs=True)
    row, pixels = probe_row(family, 0)
    shorter = replace(row, input_ids=row.input_ids[:-5], learned=row.learned[:-5])
    batch = batch_of(family, (row, pixels), (shorter, pixels))
    family.decoder.forward(model, batch, None)
    assert seen[0][1, -5:].tolist() == [family.stop_id] * 5 != [0] * 5


def test_the_check_leaves_the_random_state_alone(checkpoint):
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    family, before = family_at(checkpoint("llava")), states()
    assert compare_small_copy(family).packs
    assert states() == before


def without_a_copy_beyond_rank_0(rank):
    if rank > 0:
        too_large_to_copy(setattr)


@pytest.mark.full
def test_all_ranks_take_one_verdict(job):
    said = train_on(2, without_a_copy_beyond_rank_0)(job("llava", max_steps=1, zero_stage=3, engine="torch"))
    assert PACKED in said
    assert "no small copy" not in said


def sized(width, inner, layers, heads, **others):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    return sizes | {"num_attention_heads": heads} | others


GEMMA_LAYERS = [f"{'sliding' if (number + 1) % 6 else 'full'}_attention" for number in range(62)]
LARGE = {
    "gemma3": (
        sized(5376, 21504, 62, 32, num_key_value_heads=16, head_dim=128, layer_types=GEMMA_LAYERS, vocab_size=262208),
        sized(1152, 4304, 27, 16),
    ),
    "internvl": (sized(5120, 27648, 64, 40, num_key_value_heads=8, vocab_size=151674), sized(3200, 12800, 45, 25)),
}


def test_a_wide_model_has_a_narrow_copy(tmp_path):
    (config, processor), (text, vision) = PARTS["internvl"](), LARGE["internvl"]
    config.text_config.update(text | {"num_hidden_layers": 2})
    config.vision_config.update(vision | {"num_hidden_layers": 2})
    config.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    family = family_at(tmp_path)
    copy = small_copy.small_copy(family.model_class, family.config)
    assert copy.num_parameters() < 5e6
    assert compare_small_copy(family) == Comparison(is_stock=True, is_causal=True, packs=True)


@pytest.mark.long
@pytest.mark.full
@pytest.mark.parametrize(("name", "packs"), [("gemma3", False), ("internvl", True)])
def test_a_model_of_30_billion_parameters_has_a_small_copy_with_all_its_layers(tmp_path, name, packs):
    (config, processor), (text, vision) = PARTS[name](), LARGE[name]
    config.text_config.update(text)
    config.vision_config.update(vision)
    if name == "internvl":
        config.text_config.layer_types = ["full_attention"] * 64
    config.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    family = family_at(tmp_path)
    with torch.device("meta"):
        assert family.model_class._from_config(family.config).num_parameters() > 27e9
    copy = small_copy.small_copy(family.model_class, family.config)
    assert copy.num_parameters() < 50e6
    assert copy.config.text_config.layer_types == config.text_config.layer_types
    assert compare_small_copy(family) == Comparison(is_stock=True, is_causal=True, packs=packs)


def test_an_idefics3_with_a_window_is_checked_like_any_unknown_model(job, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("smolvlm"), tmp_path / "model")
    config = transformers.AutoConfig.from_pretrained(folder)
    config.text_config = transformers.MistralConfig(**config.text_config.to_diff_dict() | {"sliding_window": 8})
    config.text_config.model_type = "mistral"
    config.save_pretrained(folder)
    rows = [chat("Q", "A long answer, which is longer than the window."), chat("Why?", "Because it is so.")]
    assert_matches_reference(job(rows=rows, model_name_or_path=folder, **modes("frozen", "frozen", "full")), rows)


def test_the_markers_of_all_tiles_are_protected(job, toy):
    settings = job(rows=[chat("Q", "<|img_row_4_col_3|>")], model_name_or_path=toy("lfm2_vl"))
    assert problems_of(settings) == [(1, "warning", "spelled_token")]
    assert learned(*seetune.show(settings)) == ["<|img_row_4_col_3|><|im_end|>\n"]
