"""What the generic family does where a model is unlike the others, and what it refuses."""

import json
import re

import pytest
import torch
import toys
import transformers
import zoo
from architectures import folder_of, text_only
from architectures import rows as architecture_rows
from harness import ALL_FULL, learned, problems_of, saved
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from toys import chat

import seetune

LORA_STEP = {"finetuning_type": "lora", "max_steps": 1}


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


def text_model(tmp_path, config_class, **sizes):
    config, tokenizer = text_only.in_chatml(config_class, **sizes)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


MAMBA_SIZES = {"mamba_n_heads": 4, "mamba_d_ssm": 32, "mamba_d_state": 8, "mamba_chunk_size": 16}


@pytest.mark.parametrize(
    ("config_class", "sizes"), [(transformers.MambaConfig, {}), (transformers.FalconH1Config, MAMBA_SIZES)]
)
def test_lora_leaves_out_the_layers_that_mambas_kernel_passes_over(job, tmp_path, capsys, config_class, sizes):
    folder = text_model(tmp_path, config_class, **sizes)
    trained = saved(seetune.train(job(rows=[chat("Q", "A")], model_name_or_path=folder, **LORA_STEP)).output_dir)
    assert any(".in_proj.lora_B" in name and tensor.any() for name, tensor in trained.items())
    assert not any("out_proj" in name for name in trained)
    said = " ".join(capsys.readouterr().err.split())
    assert "layers get no LoRA" in said
    assert "never uses" not in said


def test_a_model_without_linear_layers_is_told_to_train_in_full(job, tmp_path):
    settings = job(rows=[chat("Q", "A")], model_name_or_path=text_model(tmp_path, transformers.GPT2Config), **LORA_STEP)
    assert "Set finetuning_type: full" in seetune.check(settings).refusal


def test_a_name_of_qwen_vls_script_is_not_translated_where_the_model_has_it(job, tmp_path):
    settings = job(rows=[chat("Q", "A")], model_name_or_path=text_model(tmp_path, transformers.Starcoder2Config))
    trained = saved(seetune.train(settings, **LORA_STEP, lora_target="c_proj").output_dir)
    assert {name.split(".lora_")[0].rpartition(".")[2] for name in trained} == {"c_proj"}


def test_a_text_model_that_names_no_base_model_trains(job, tmp_path):
    sizes = {"head_dim": 8, "intermediate_size_mlp": 32, "num_local_experts": 2}
    folder = text_model(tmp_path, transformers.Llama4TextConfig, **sizes)
    trained = saved(seetune.train(job(rows=[chat("Q", "A")], model_name_or_path=folder, **LORA_STEP)).output_dir)
    assert any("q_proj.lora_B" in name and tensor.any() for name, tensor in trained.items())


def test_a_head_with_several_states_for_each_token_is_refused(job, tmp_path):
    config, tokenizer = text_only.qwen3_text()
    sizes = {"hidden_size": 32, "num_decoder_layers": 1, "num_decoder_attention_heads": 2, "decoder_ffn_dim": 32}
    config = transformers.ProphetNetConfig(vocab_size=config.vocab_size, **sizes)
    for part in (transformers.AutoModelForCausalLM.from_config(config), tokenizer):
        part.save_pretrained(tmp_path / "model")
    with pytest.raises(seetune.ConfigError, match="several states for each token"):
        seetune.train(job(rows=[chat("Q", "A")], model_name_or_path=tmp_path / "model", **LORA_STEP))


def test_a_folder_without_a_tokenizer_is_named_as_such(job, tmp_path):
    text_only.qwen3_text()[0].save_pretrained(tmp_path / "model")
    with pytest.raises(seetune.ConfigError, match="has no tokenizer. Copy"):
        seetune.train(job(rows=[chat("Q", "A")], model_name_or_path=tmp_path / "model"))


def test_moved_images_are_counted_and_video_is_refused(job, tmp_path):
    image, clip = str(toys.noise(tmp_path / "a.png", 40, 40)), str(toys.clip(tmp_path / "a.mp4", 10))
    rows = [chat("See <image>", "A", images=[image]), chat("<video>", "A", videos=[clip])]
    assert problems_of(job("llava", rows)) == [(1, "warning", "moved_media"), (2, "error", "unsupported_media")]


@pytest.mark.parametrize("model_type", ["qwen2_audio", "internvl_chat"])
def test_a_model_that_transformers_does_not_run_on_text_and_images_is_refused(job, tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(seetune.ConfigError, match=f"'{model_type}', which is no text or image-text model"):
        seetune.train(job(model_name_or_path=tmp_path))


def test_a_text_model_names_the_rows_with_media_and_the_settings_without_effect(job, tmp_path, capsys):
    rows = [chat("Q", "A"), chat("<image>", "A", images=[str(toys.noise(tmp_path / "a.png", 40, 40))])]
    settings = job(rows=rows, model_name_or_path=folder_of("llama3_text"), train_vision="lora", image_max_pixels=4096)
    assert problems_of(settings) == [(2, "error", "unsupported_media")]
    said = capsys.readouterr().err
    assert "has no vision part" in said
    assert "image_max_pixels: no effect" in said
    assert "has a picture" not in said


def test_clips_of_two_lengths_are_refused_where_the_stock_processor_stacks_them(job, tmp_path):
    clips = [str(toys.clip(tmp_path / f"{frames}.mp4", frames)) for frames in (10, 30)]
    settings = job(rows=[chat("<video><video>", "A", videos=clips)], model_name_or_path=folder_of("llava_onevision"))
    assert (1, "error", "unsupported_media") in problems_of(settings)


def test_images_beside_video_are_refused_where_the_stock_model_cannot_tell_them_apart(job, tmp_path):
    media = {
        "images": [str(toys.noise(tmp_path / "a.png", 60, 60))],
        "videos": [str(toys.clip(tmp_path / "a.mp4", 20))],
    }
    settings = job(rows=[chat("<image><video>", "A", **media)], model_name_or_path=folder_of("glm41v"))
    assert (1, "error", "unsupported_media") in problems_of(settings)


def test_an_audio_encoder_is_neither_trained_nor_counted(job, capsys):
    base = folder_of("gemma4_e2b")
    output = seetune.train(
        job(rows=architecture_rows.single_image_rows(), model_name_or_path=base, **ALL_FULL)
    ).output_dir
    before, after = saved(base), saved(output)
    changed = {name for name in before if not torch.equal(before[name].float(), after[name].float())}
    assert any("embed_vision" in name for name in changed)
    assert any("audio" in name for name in before.keys() - changed)
    assert not any("audio" in name for name in changed)
    assert re.search(r"projector +full +([\d,]+) +\1 ", capsys.readouterr().err)


BOXED = {"objects": {"ref": ["cat"], "bbox": [[10, 20, 50, 80]]}}


@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("gemma4_12b", "cat[200, 100, 800, 500]"),
        ("paligemma", "cat<loc0205><loc0102><loc0819><loc0512>"),
        ("glm41v", "cat<|begin_of_box|>[[100,200,500,800]]<|end_of_box|>"),
        ("internvl", "<ref>cat</ref><box>[[100, 200, 500, 800]]</box>"),
        ("llava15", "cat[100, 200, 500, 800]"),
    ],
)
def test_boxes_are_written_as_the_makers_document(shown, tmp_path, name, own):
    row = chat("<image>Where?", "<ref-object><bbox>", images=[str(toys.noise(tmp_path / "b.png", 100, 100))], **BOXED)
    assert own in shown(row, model_name_or_path=folder_of(name))[0].text
    assert "cat[100, 200, 500, 800]" in shown(row, model_name_or_path=folder_of(name), box_format="list")[0].text


def test_named_corners_keep_their_order_where_a_list_has_y_first(shown, tmp_path):
    answer = '{"box_2d": [10, 20, 50, 80]} {"x1": 10, "y1": 20, "x2": 50, "y2": 80}'
    row = chat("<image>Where?", answer, images=[str(toys.noise(tmp_path / "b.png", 100, 100))])
    (written,) = shown(row, model_name_or_path=folder_of("gemma4_12b"), box_frame="pixels")
    assert '{"box_2d": [200, 100, 800, 500]} {"x1": 100, "y1": 200, "x2": 500, "y2": 800}' in written.text


def test_a_template_of_its_own_name_is_noted_and_another_familys_refused(job, capsys):
    assert seetune.check(job("gemma3", template="gemma3")).refusal is None
    assert "template: no effect" in capsys.readouterr().err
    assert "template: qwen2_vl is not for" in seetune.check(job("gemma3", template="qwen2_vl")).refusal
