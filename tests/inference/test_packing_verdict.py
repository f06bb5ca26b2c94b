"""A model without a file of its own proves itself on a small copy, whatever the run's precision and the weights."""

import random
import shutil

import faults
import numpy as np
import pytest
import torch
import toys
import transformers
from architectures import ARCHITECTURES, folder_of, rows, runs
from faults import wrap_forward
from harness import assert_matches_reference, learned, modes, problems_of
from ranks import ENGINES, train_on
from safetensors.torch import load_file, save_file
from torch.nn.modules.module import register_module_forward_hook
from toys import chat
from transformers.models.lfm2.modeling_lfm2 import Lfm2ShortConv

import seetune
from seetune.config.dialects.llamafactory import resolve
from seetune.core.device import CPU
from seetune.core.events import ignore
from seetune.distributed.ranks import Ranks
from seetune.families import load_family
from seetune.families.decoder import Reach
from seetune.inference import exact_check
from seetune.inference.lockstep import for_lockstep
from seetune.inference.probes import probes_for
from seetune.inference.self_check import prove
from seetune.model.packed import PackedModel
from seetune.model.small_copy import small_copy

ALONE, PACKED = "So each row has a pass of its own", "so rows are packed"


def too_large_to_copy(change):
    change(transformers.LlavaForConditionalGeneration, "num_parameters", lambda *_, **__: 10**12)


def family_at(folder, **settings):
    settings |= {"model_name_or_path": str(folder), "do_train": False}
    return load_family(resolve(settings, needs_data=False)[0], ignore)


def family_with(folder, name, text, vision=()):
    """Of a folder without weights, whose config differs from the toy's."""
    config, processor = ARCHITECTURES[name].parts()
    stored = config.to_dict()
    stored["text_config"] |= text
    stored["vision_config"] |= dict(vision)
    type(config).from_dict(stored).save_pretrained(folder)
    processor.save_pretrained(folder)
    return family_at(folder)


def assert_trains_as_the_stock_model(job, mixed_rows, capsys, says):
    assert_matches_reference(job("llava", mixed_rows[:4], **modes("frozen", "full", "full")), mixed_rows[:4])
    assert says in " ".join(capsys.readouterr().err.split())


def scaled(logits):
    return 0.99 * logits


def capped(logits):
    return 3 * (logits / 3).tanh()


def bent(logits):
    return logits + 0.1 * logits.square()


@pytest.mark.parametrize(("change", "says"), [(scaled, PACKED), (capped, PACKED), (bent, ALONE)])
def test_what_follows_the_head_is_measured_or_left_to_the_model(job, mixed_rows, monkeypatch, capsys, change, says):
    def changed(stock, *arguments, **options):
        output = stock(*arguments, **options)
        output.logits = change(output.logits)
        return output

    wrap_forward(monkeypatch, changed, transformers.LlavaForConditionalGeneration)
    assert_trains_as_the_stock_model(job, mixed_rows, capsys, says)


def with_a_gap_after_pixels(stock, self, input_ids, **options):
    if options.get("pixel_values") is not None:
        gap = (input_ids == self.config.image_token_id).cumsum(1).clamp(max=1)
        options |= {"position_ids": torch.arange(input_ids.shape[1]) + gap, "attention_mask": torch.ones_like(gap)}
    return stock(self, input_ids, **options)


def with_scaled_features(stock, self, *arguments, **options):
    with self.multi_modal_projector.register_forward_hook(lambda _, __, features: 0.9 * features):
        return stock(self, *arguments, **options)


@pytest.mark.parametrize("change", [with_a_gap_after_pixels, with_scaled_features])
def test_a_model_that_does_more_than_the_common_calls_runs_as_it_is(job, mixed_rows, monkeypatch, capsys, change):
    wrap_forward(monkeypatch, change)
    assert_trains_as_the_stock_model(job, mixed_rows, capsys, ALONE)


def test_other_gradients_are_found_where_the_results_agree(checkpoint, monkeypatch):
    def with_less_gradient(stock, self, *arguments, **options):
        with self.multi_modal_projector.register_forward_hook(
            lambda _, __, features: features.lerp(features.detach(), 0.5)
        ):
            return stock(self, *arguments, **options)

    wrap_forward(monkeypatch, with_less_gradient)
    assert prove(family_at(checkpoint("llava"))).fault == "packed rows give other gradients"


def test_rounded_pixels_are_no_fault(checkpoint, monkeypatch):
    def rounding(stock, *arguments, **options):
        if options.get("pixel_values") is not None:
            options["pixel_values"] = options["pixel_values"].bfloat16().float()
        return stock(*arguments, **options)

    wrap_forward(monkeypatch, rounding)
    assert prove(family_at(checkpoint("llava"))).decoder.packs


@pytest.mark.parametrize("name", toys.KNOWN)
def test_every_family_with_a_file_passes_the_same_proof(checkpoint, name):
    family = family_at(checkpoint(name))
    model, probes = small_copy(family).model, probes_for(family)
    stock = exact_check.stock_results(model, family, probes)
    assert stock.is_causal
    assert exact_check.packing_fault(model, family, probes, stock) == ""


def test_weights_that_would_hide_a_leak_do_not_change_the_verdict(job, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Lfm2ShortConv, "modules", lambda self: [self])  # a convolution that is not found
    file = shutil.copytree(folder_of("lfm2_vl"), tmp_path / "model") / "model.safetensors"
    save_file({name: one * (".conv." not in name) for name, one in load_file(file).items()}, file, {"format": "pt"})
    with faults.cpu_with_bfloat16():
        seetune.train(job(model_name_or_path=file.parent, max_steps=1, bf16=True))
    assert ALONE in capsys.readouterr().err


def test_gemma3_does_not_see_its_labels(job, tmp_path):
    """With transformers' own packing, the long row's text attends both ways wherever the other row has its image."""
    image, answer = str(toys.noise(tmp_path / "a.png", 40, 40)), "Rain. " * 20

    def log_probs(ending):
        found = {}

        def note(module, inputs, output):
            if isinstance(module, PackedModel) and hasattr(output, "log_probs") and module.training:
                for number, origin in enumerate(inputs[0].rows):
                    found[origin.row, len(inputs[0].rows)] = output.log_probs[inputs[0].target_rows == number].detach()

        data = [chat("<image>What?", "A cat.", images=[image]), chat("Tell me.", answer + "X" + ending)]
        settings = job(rows=data, model_name_or_path=folder_of("gemma3_256"), max_steps=1, disable_shuffling=True)
        with register_module_forward_hook(note), faults.cpu_with_bfloat16():
            seetune.train(settings, output_dir=tmp_path / ending, bf16=True)
        return found[1, 2], found[2, 2]

    one, other = log_probs("yes"), log_probs("not")
    assert torch.equal(one[0], other[0])
    assert torch.equal(one[1][: len(answer)], other[1][: len(answer)])
    assert not torch.equal(one[1], other[1])


@pytest.mark.parametrize(("share", "fault"), [(1e-1, "give other results"), (1e-7, "depends on another")])
def test_any_leak_between_rows_is_found_however_small(checkpoint, monkeypatch, share, fault):
    def leaking(stock, *arguments, **options):
        output = stock(*arguments, **options)
        output.last_hidden_state = output.last_hidden_state + share * output.last_hidden_state.cumsum(1)
        return output

    wrap_forward(monkeypatch, leaking)
    assert fault in prove(family_at(checkpoint("llava"))).fault


def test_check_and_train_refuse_a_model_whose_tokens_see_later_ones(job, monkeypatch):
    def peeking(stock, *arguments, **options):
        output = stock(*arguments, **options)
        output.last_hidden_state = output.last_hidden_state + 1e-7 * output.last_hidden_state[:, -1:]
        return output

    wrap_forward(monkeypatch, peeking)
    assert "see the text after them" in seetune.check(job("llava")).refusal
    with faults.no_loading(), pytest.raises(seetune.ConfigError, match="see the text after them"):
        seetune.train(job("llava"))


def test_without_a_small_copy_the_stock_model_runs_and_the_run_says_so(job, mixed_rows, monkeypatch, capsys):
    too_large_to_copy(monkeypatch.setattr)
    says = "no small copy of it could be tried (ValueError: it would still have"
    assert_trains_as_the_stock_model(job, mixed_rows, capsys, says)


def test_the_proof_leaves_the_random_state_alone(checkpoint):
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    family, before = family_at(checkpoint("llava")), states()
    assert prove(family).decoder.packs
    assert states() == before


def without_a_copy_beyond_rank_0(rank):
    if rank > 0:
        too_large_to_copy(setattr)


@pytest.mark.full
def test_all_ranks_take_one_verdict(job):
    said = train_on(2, without_a_copy_beyond_rank_0)(job("llava", max_steps=1, zero_stage=3, engine="torch"))
    assert PACKED in said
    assert "no small copy" not in said


def test_an_engine_that_would_hang_on_a_models_calls_is_refused():
    """PaddleOCR-VL calls its projector once for each image, but its encoder's layers once for all."""
    family = family_at(folder_of("paddleocr_vl"))
    family = family.replaced(decoder=prove(family).decoder)
    assert for_lockstep(family, True, Ranks(CPU), ignore) is family
    with pytest.raises(seetune.ConfigError, match=r"calls model\.projector.* Set engine: torch"):
        for_lockstep(family, False, Ranks(CPU), ignore)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "engine"),
    [
        ("llava_next", "deepspeed3"),
        ("llama32_vision", "deepspeed3"),
        ("gemma3", "deepspeed3"),
        ("deepseek_ocr2", "ddp"),
    ],
)
def test_other_engines_get_every_gradient(job, name, engine):
    """LLaVA reads an inner layer's output, Llama 3.2 makes dummy passes, and only DeepSeek's tiles reach one weight."""
    data = rows.mixed(name)
    settings = job(rows=data, model_name_or_path=str(folder_of(name)), **runs.in_full(name), **ENGINES[engine])
    train_on(2)(settings | {"per_device_train_batch_size": len(data) // 2, "pack_tokens": 1, "cutoff_len": 8192})
    runs.assert_stock_gradient(name, data, settings["output_dir"])


def test_the_layers_after_the_one_that_gives_the_features_are_unused(tmp_path):
    family = family_with(tmp_path, "llava15", {}, {"num_hidden_layers": 7})
    family.config.vision_feature_layer = -4
    never = prove(family).usage.never
    idle = [f"model.vision_tower.encoder.layers.{number}.mlp.fc1.weight" in never for number in range(7)]
    assert idle == [False] * 4 + [True] * 3


def test_positions_that_stretch_with_the_longest_row_are_not_packed_beyond_the_context(tmp_path):
    stretching = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}}
    assert prove(family_with(tmp_path, "internvl", stretching)).decoder.packs
    assert "beyond its context" in prove(family_at(tmp_path, cutoff_len=10**6)).fault


def sized(width, inner, layers, heads, **others):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    return sizes | {"num_attention_heads": heads} | others


def gemma_layers(count):
    return [f"{'sliding' if (number + 1) % 6 else 'full'}_attention" for number in range(count)]


def test_each_of_many_layers_gets_the_reach_of_its_kind(tmp_path):
    """Gemma 4's images see both ways in the sliding layers alone. That shows only if a layer follows a full one."""
    text = {"num_hidden_layers": 18, "layer_types": gemma_layers(18), "per_layer_config": None}
    proof = prove(family_with(tmp_path, "gemma4_31b", text))
    assert proof.fault == ""
    paths = [f"model.language_model.layers.{number}.self_attn" for number in range(18)]
    both_ways = [proof.decoder.reaches.get(path, Reach()).media_both_ways for path in paths]
    assert both_ways == [kind == "sliding_attention" for kind in gemma_layers(18)]


@pytest.mark.parametrize(
    ("name", "text", "vision"),
    [
        (
            "gemma3",
            sized(5376, 21504, 62, 32, num_key_value_heads=16, head_dim=128, layer_types=gemma_layers(62)),
            sized(1152, 4304, 27, 16),
        ),
        (
            "internvl",
            sized(5120, 27648, 64, 40, num_key_value_heads=8, layer_types=["full_attention"] * 64),
            sized(3200, 12800, 45, 25),
        ),
    ],
    ids=["gemma3", "internvl"],
)
def test_a_model_of_25_billion_parameters_has_a_small_copy(tmp_path, name, text, vision):
    family = family_with(tmp_path, name, text, vision)
    with torch.device("meta"):
        assert family.model_class._from_config(family.config).num_parameters() > 25e9
    assert small_copy(family).model.num_parameters() < 5e6
    assert prove(family).fault == ""


@pytest.fixture
def windowed_idefics3(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("smolvlm"), tmp_path / "model")
    config = transformers.AutoConfig.from_pretrained(folder)
    config.text_config = transformers.MistralConfig(**config.text_config.to_diff_dict() | {"sliding_window": 8})
    config.text_config.model_type = "mistral"
    config.save_pretrained(folder)
    return folder


def test_an_idefics3_with_a_window_is_checked_like_any_unknown_model(job, windowed_idefics3):
    rows = [chat("Q", "A long answer, which is longer than the window."), chat("Why?", "Because it is so.")]
    settings = job(rows=rows, model_name_or_path=windowed_idefics3, **modes("frozen", "frozen", "full"))
    assert_matches_reference(settings, rows)


@pytest.mark.parametrize(
    ("given", "advice"),
    [({}, "pack_tokens and recompute_layers to"), ({"recompute_layers": 0}, "set pack_tokens to")],
)
def test_a_run_says_that_its_memory_figure_lacks_activations(job, windowed_idefics3, mixed_rows, capsys, given, advice):
    """The stock Idefics3 picks its tiles by their pixels, which a tensor without data does not have."""
    seetune.train(job(rows=mixed_rows[:4], model_name_or_path=windowed_idefics3, memory_budget=1, max_steps=1, **given))
    said = " ".join(capsys.readouterr().err.split())
    assert "its activations are left out" in said
    assert advice in said


def test_the_markers_of_all_tiles_are_protected(job):
    settings = job(rows=[chat("Q", "<|img_row_4_col_3|>")], model_name_or_path=folder_of("lfm2_vl"))
    assert problems_of(settings) == [(1, "warning", "spelled_token")]
    assert learned(*seetune.show(settings)) == ["<|img_row_4_col_3|><|im_end|>\n"]
