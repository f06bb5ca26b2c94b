"""What the generic family does where a model is unlike the others, and what it refuses."""

import json

import pytest
import torch
import toys
import transformers
import zoo
from factors import pairwise, tiers
from faults import wrap_forward
from harness import ALL_FULL, learned, problems_of
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from toys import chat

import seetune


def test_a_tokenizer_that_adds_the_first_token_and_a_template_without_an_end(shown, tmp_path, capsys):
    """As LLaVA 1.5 has them."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace()
    words = ["USER: What is this? ASSISTANT: A Be brief. Why? Hello. Hi.\nWhat"]
    backend.train_from_iterator(words, trainers.BpeTrainer(special_tokens=["<unk>", "<s>", "</s>", "<image>"]))
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    config, processor = zoo.llava_parts(tokenizer, zoo.LLAVA_TEMPLATE.replace("'</s>'", "''"))
    folder = toys.save_checkpoint(tmp_path / "model", config, processor)

    (row,) = shown(chat("<image>What is this?", "A", images=["a.png"]), model_name_or_path=str(folder))

    prompt = processor(text="USER: <image>\nWhat is this? ASSISTANT: A", images=[str(tmp_path / "a.png")])
    assert row.input_ids == [*prompt["input_ids"][0], 2]
    assert row.input_ids[0] == 1
    assert learned(row) == ["A</s>"]
    assert "</s> is added" in capsys.readouterr().err


def test_layers_that_the_model_never_uses_are_left_out_and_named(job, capsys):
    seetune.train(job("llava", max_steps=1, **ALL_FULL))
    assert "the model never uses them; model.vision_tower.encoder.layers.1." in capsys.readouterr().err


def test_moved_images_are_counted_and_video_is_refused(job, tmp_path):
    image, clip = str(toys.noise(tmp_path / "a.png", 40, 40)), str(toys.clip(tmp_path / "a.mp4", 10))
    rows = [chat("See <image>", "A", images=[image]), chat("<video>", "A", videos=[clip])]
    assert problems_of(job("llava", rows)) == [(1, "warning", "moved_media"), (2, "error", "unsupported_media")]


PRECISIONS = pytest.mark.parametrize(
    "precision", [pytest.param({}, marks=pytest.mark.full), {"fp16": True}], ids=["float32", "float16"]
)


def assert_refused(settings):
    with pytest.raises(seetune.ConfigError, match="one by one gives other logits"):
        seetune.train(settings)


@PRECISIONS
@pytest.mark.parametrize("factor", [0.9, 0.99])
def test_a_model_that_does_more_than_the_common_calls_is_refused(job, monkeypatch, precision, factor):
    def with_scaled_logits(stock, *arguments, **options):
        output = stock(*arguments, **options)
        output.logits *= factor
        return output

    wrap_forward(monkeypatch, with_scaled_logits, transformers.LlavaForConditionalGeneration)
    assert_refused(job("llava", **precision))


@PRECISIONS
def test_a_model_whose_positions_depend_on_the_pixels_is_refused(job, monkeypatch, precision):
    def with_a_gap(stock, self, input_ids, **options):
        gap = (input_ids == self.config.image_token_id).cumsum(1).clamp(max=1)
        places = torch.arange(input_ids.shape[1]) + gap * (options.get("pixel_values") is not None)
        return stock(self, input_ids, **options | {"position_ids": places, "attention_mask": torch.ones_like(gap)})

    wrap_forward(monkeypatch, with_a_gap)
    assert_refused(job("llava", **precision))


@PRECISIONS
def test_a_model_that_changes_the_features_on_their_way_is_refused(job, monkeypatch, precision):
    def with_scaled_features(stock, self, *arguments, **options):
        with self.multi_modal_projector.register_forward_hook(lambda _, __, features: 0.9 * features):
            return stock(self, *arguments, **options)

    wrap_forward(monkeypatch, with_scaled_features)
    assert_refused(job("llava", **precision))


@PRECISIONS
def test_a_model_with_positions_of_its_own_is_not_packed(job, monkeypatch, capsys, precision):
    def with_own_positions(stock, self, input_ids, **options):
        if options.get("position_ids") is None:
            slots = input_ids == self.config.image_token_id
            places = torch.arange(input_ids.shape[1]) - slots * (slots.cumsum(1) % 2)
            options |= {"position_ids": places, "attention_mask": torch.ones_like(places)}
        return stock(self, input_ids, **options)

    wrap_forward(monkeypatch, with_own_positions)
    seetune.train(job("llava", max_steps=1, **precision))
    assert "each has a pass of its own" in capsys.readouterr().err


def test_rounding_alone_refuses_no_model(job, monkeypatch):
    def rounding_otherwise(stock, *arguments, **options):
        if options.get("pixel_values") is not None:
            options["pixel_values"] = options["pixel_values"].bfloat16().float()
        return stock(*arguments, **options)

    wrap_forward(monkeypatch, rounding_otherwise)
    assert seetune.train(job("llava", fp16=True, max_steps=1)).metrics["skipped_steps"] == 0


@pytest.mark.parametrize(
    ("precision", "kernel", "family"),
    tiers(
        quick=[("fp16", "auto", "llava"), ("fp16", "disabled", "gemma3")],
        full=pairwise(["fp16", "float32"], ["auto", "disabled"], ["llava", "internvl", "gemma3"]),
    ),
)
def test_whether_rows_are_packed_does_not_depend_on_the_precision(job, capsys, precision, kernel, family):
    seetune.train(job(family, max_steps=1, flash_attn=kernel, fp16=precision == "fp16"))
    assert ("so rows are packed" if family != "gemma3" else "each has a pass of its own") in capsys.readouterr().err


@pytest.mark.parametrize("model_type", ["llama", "internvl_chat"])
def test_a_model_that_transformers_cannot_show_an_image_to_is_refused(job, tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(seetune.ConfigError, match=f"'{model_type}', which is no image-text model"):
        seetune.train(job(model_name_or_path=tmp_path))


def test_a_template_of_its_own_name_is_noted_and_another_familys_refused(job, capsys):
    assert seetune.check(job("gemma3", template="gemma3")).refusal is None
    assert "template: no effect" in capsys.readouterr().err
    assert "template: qwen2_vl is not for" in seetune.check(job("gemma3", template="qwen2_vl")).refusal
