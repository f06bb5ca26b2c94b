"""Qwen-VL and Kimi-VL against their published configs and names, and the outputs of their original code."""

import json
import math
import shutil

import numpy as np
import published
import pytest
import reference
import tiktoken
import torch
import toys
from harness import ALL_FULL, assert_matches_reference, json_of, learned, modes, stored_tensors
from PIL import Image
from safetensors.torch import load_file, save_file
from toys import chat
from transformers.core_model_loading import revert_weight_conversion

import seetune
from seetune.config.dialects.llamafactory import resolve
from seetune.core.conversation import Origin, Visual
from seetune.core.example import Example, Media, TokenSequence
from seetune.data.batching.collation import collate
from seetune.families import kimi_vl, load_family, qwen_vl
from seetune.families.published import PublishedFolder, build_tokenizer
from seetune.model.packed import Kernels, PackedModel
from seetune.model.precision import Precision
from seetune.model.weights import BaseWeights


@pytest.fixture
def original(reference_folder, checkpoint, job, tmp_path):
    """The tiny original checkpoint with a tokenizer that fits it: its family, base weights and expected outputs."""

    def load(name):
        folder = shutil.copytree(reference_folder / "original-outputs" / name, tmp_path / name)
        folder.chmod(0o755)
        for file in ("tokenizer_config.json", "preprocessor_config.json", "tiktoken.model"):
            text = (checkpoint("kimi_vl") / file).read_text()
            (folder / file).write_text(text.replace('"277"', '"300"'))
        # With 86 ranks, the special tokens put <img> at 300.
        (folder / "qwen.tiktoken").write_bytes(b"\n".join(published.BYTE_RANKS.splitlines()[:86]))
        config, _ = resolve(job(model_name_or_path=str(folder)))
        family = load_family(config, print)
        return family, BaseWeights(config.model, family), load_file(folder / "expected.safetensors")

    return load


def assert_close(got, wanted):
    assert (got - wanted.reshape(got.shape)).norm() / wanted.norm() < 1e-5


@pytest.mark.parametrize("name", ["qwen-vl", "kimi-vl"])
@torch.no_grad()
def test_the_original_outputs_and_a_round_trip(original, name, tmp_path):
    family, base, expected = original(name)
    if name == "qwen-vl":
        image = Image.open(tmp_path / name / "image.png").convert("RGB")
        media = [family.vision.measure(Visual("image", (), *image.size), 1)[0]]
        pixels = [family.vision.pixels(media[0], [image])]
    else:
        grids = [(1, *grid) for grid in expected["image_grid_hws"].tolist()]
        media, pixels = (
            [
                Media(Visual("image", (str(n),), 0, 0), None, None, grid, math.prod(grid) // 4)
                for n, grid in enumerate(grids)
            ],
            expected["pixel_values"].split([math.prod(grid) for grid in grids]),
        )
    input_ids = expected["input_ids"].reshape(1, -1)
    sample = TokenSequence(Origin("", "", 1), input_ids[0].numpy(), np.arange(input_ids.shape[1]) > 0, tuple(media))
    model = base.load().float()

    assert_close(
        model(input_ids, **family.vision.stock_inputs(sample.media, input_ids, pixels)).logits, expected["logits"]
    )

    family.decoder.adapt(model)
    packed, batch = (
        PackedModel(model, family, Precision(torch.float32), Kernels("sdpa")),
        collate([Example.of(sample)], pixels, family),
    )
    assert_close(
        family.vision.project(model, family.vision.encode(model, batch.encoder_inputs), media),
        expected["image_features"],
    )
    wanted = expected["logits"].flatten(0, -2)[:-1].log_softmax(-1).gather(1, input_ids[0, 1:, None])
    assert_close(packed(batch).log_probs, wanted)

    model = base.load()
    base.save(tmp_path / "saved", model, model.state_dict())
    stored = load_file(tmp_path / name / "model.safetensors")
    torch.testing.assert_close(stored_tensors(tmp_path / "saved"), stored, atol=0, rtol=0, check_dtype=False)


def published_tensors(folder):
    with torch.device("meta"):
        model = published.build(published.config_of(folder))
    return revert_weight_conversion(model, model.state_dict())


def test_the_real_qwen_vl_has_the_published_names_and_shapes(reference_folder):
    folder = reference_folder / "model-configs/Qwen-VL-Chat"
    tensors = published_tensors(folder)
    assert {name: list(tensor.shape) for name, tensor in tensors.items()} == json_of(folder, "weight_shapes.json")
    assert sum(tensor.numel() for tensor in tensors.values()) == 9_656_935_168


def test_the_real_kimi_vl_has_the_published_names_and_size(reference_folder):
    folder = reference_folder / "model-configs/Kimi-VL-A3B-Instruct"
    tensors = published_tensors(folder)
    assert tensors.keys() == {n for n in (folder / "weight_names.txt").read_text().split() if "inv_freq" not in n}
    assert sum(tensor.numel() for tensor in tensors.values()) == 16_407_656_048


@pytest.mark.parametrize("module", [qwen_vl, kimi_vl])
def test_the_tokenizer_splits_as_tiktoken_does(reference_folder, job, module):
    """Kimi's own ranks are not at hand, so both patterns run on Qwen's."""
    config = resolve(job())[0]
    ranks = PublishedFolder(str(reference_folder), config.model, config.prompt).read_ranks("qwen.tiktoken")
    text = "I'LL paint 12345 camelCaseHTTP words:\r\n\n  这是一只猫，ok? ÉtéS 🙂 </end>   "
    # No other token takes part in encoding the text, and all of them would take seconds to load.
    kept = [token for token in sorted(ranks, key=ranks.get) if len(token) == 1 or token in text.encode()]
    ranks = {token: rank for rank, token in enumerate(kept)}
    wanted = tiktoken.Encoding("test", pat_str=module.SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens={})
    assert build_tokenizer(ranks, module.SPLIT_PATTERN, {1700: "<s>"})(text + "<s>").input_ids == [
        *wanted.encode(text),
        1700,
    ]


@pytest.mark.full
def test_the_published_folders_give_the_published_ids(reference_folder, tmp_path):
    row = chat("<image>Hi", "Yes", images=[str(toys.noise(tmp_path / "a.png", 1920, 1080))])
    shown = {}
    for name, file in (("Qwen-VL-Chat", "qwen.tiktoken"), ("Kimi-VL-A3B-Instruct", "tiktoken.model")):
        folder = shutil.copytree(reference_folder / "model-configs" / name, tmp_path / name)
        folder.chmod(0o755)
        shutil.copyfile(reference_folder / "qwen.tiktoken", folder / file)
        data = toys.write_rows(tmp_path / "rows.jsonl", [row])
        (shown[name],) = seetune.show(model_name_or_path=folder, dataset=data, image_max_pixels=10**7)
    qwen, kimi = shown.values()
    assert [token for token in qwen.input_ids if token > 151_645] == [151_857, *[151_859] * 256, 151_858]
    assert kimi.input_ids[0] == 163_594
    assert kimi.input_ids.count(163_605) == 1032
    assert kimi.text.replace("<|media_pad|>", "") == (
        "<|im_system|>system<|im_middle|>You are a helpful assistant<|im_end|><|im_user|>user<|im_middle|>"
        "<|media_start|>image<|media_content|><|media_end|>Hi<|im_end|><|im_assistant|>assistant<|im_middle|>Yes<|im_end|>"
    )


@pytest.mark.parametrize("family", ["qwen_vl", "kimi_vl"])
def test_a_save_has_the_published_side_files(job, checkpoint, family):
    base = checkpoint(family)
    output = seetune.train(job(family, finetuning_type="full", max_steps=1)).output_dir
    assert json_of(output, "config.json") == json_of(base, "config.json")
    copied = [file for pattern in ("*.py", "*tiktoken*", "tokenizer_config.json") for file in base.glob(pattern)]
    assert len(copied) > 1
    assert all((output / file.name).read_bytes() == file.read_bytes() for file in copied)


class TestQwenVL:
    def test_its_own_notation_and_the_common_one_agree(self, shown):
        answer = "<ref>dog</ref><box>(100,200),(500,999)</box>"
        objects = {"ref": ["dog"], "bbox": [[0.1, 0.2, 0.5, 1]], "bbox_type": "norm1"}
        rows = shown(
            chat("Picture 1: <img>a.png</img>\nWhere?", answer),
            chat("<image>Where?", "<ref-object><bbox>", images=["a.png"], objects=objects),
            chat("Picture 1: <image>\nWhere?", answer, images=["a.png"]),
            chat("<img>a.png</img>Where?", answer),
            family="qwen_vl",
        )
        assert rows[0].input_ids == rows[1].input_ids == rows[2].input_ids
        assert learned(rows[0]) == [answer + "<|im_end|>\n"]
        assert 464 in rows[0].labels  # <ref>, as one token
        assert "Picture" not in rows[3].text

    @pytest.mark.full
    def test_image_size_works_is_saved_and_warns(self, job, checkpoint, mixed_rows, tmp_path, capsys):
        settings = job("qwen_vl", image_size=84, max_steps=1, **modes("frozen", "full", "frozen"))
        output = seetune.train(settings, learning_rate=0).output_dir
        said = capsys.readouterr().err
        assert "stays 256 tokens" in said
        assert "frozen vision encoder was trained at 56" in said
        assert json_of(output, "config.json")["visual"]["image_size"] == 84
        resized = job("qwen_vl", model_name_or_path=str(output), output_dir=str(tmp_path / "again"), **ALL_FULL)
        assert_matches_reference(resized, mixed_rows)
        with pytest.raises(seetune.ConfigError, match="image_size: 90 is not a multiple of 14. Use 84"):
            seetune.train(settings, image_size=90)

    def test_a_bin_file_that_holds_code_is_not_run(self, job, checkpoint, tmp_path):
        folder = shutil.copytree(checkpoint("qwen_vl"), tmp_path / "model")
        torch.save({"weight": shutil.rmtree}, next(folder.glob("*.bin")))
        with pytest.raises(seetune.ConfigError, match="holds more than tensors"):
            seetune.train(job(model_name_or_path=folder))

    def test_an_adapter_of_the_original_script_loads(self, job, checkpoint, mixed_rows, tmp_path):
        base, merged = checkpoint("qwen_vl"), shutil.copytree(checkpoint("qwen_vl"), tmp_path / "merged")
        tensors, adapter = {name: tensor.float() for name, tensor in stored_tensors(base).items()}, {}
        for layer in (f"transformer.h.1.{name}" for name in ("attn.c_attn", "attn.c_proj", "mlp.w1", "mlp.w2")):
            b, a = (0.1 * torch.randn(size, 2) for size in tensors[f"{layer}.weight"].shape)
            adapter |= {f"base_model.model.{layer}.lora_{n}.weight": m for n, m in (("A", a.T.contiguous()), ("B", b))}
            tensors[f"{layer}.weight"] += 3 * b @ a.T
        save_file(tensors, merged / "model.safetensors")
        config = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "target_modules": ["c_attn", "attn.c_proj", "w1", "w2"]}
        folder = published.write_files(tmp_path / "adapter", {"adapter_config.json": config})
        save_file(adapter, folder / "adapter_model.safetensors")
        settings = job("qwen_vl", adapter_name_or_path=str(folder), max_steps=1, per_device_train_batch_size=11)
        wanted = reference.step_loss(reference.load(merged), reference.processor_of(base), mixed_rows).item()
        assert seetune.train(settings).metrics["train_loss"] == pytest.approx(wanted, rel=1e-5)

    def test_a_gptq_checkpoint_is_refused_with_the_way_forward(self, job, checkpoint, tmp_path):
        config = json_of(checkpoint("qwen_vl"), "config.json") | {"quantization_config": {"quant_method": "gptq"}}
        (tmp_path / "config.json").write_text(json.dumps(config))
        with pytest.raises(seetune.ConfigError, match=r"already quantized \(GPTQ\).*quantization_bit: 4"):
            seetune.train(job(model_name_or_path=tmp_path))


class TestKimiVL:
    def test_lora_reaches_its_attention(self, job):
        config = json_of(seetune.train(job("kimi_vl", max_steps=1)).output_dir, "adapter_config.json")
        attention = {path.split(".")[-1] for path in config["target_modules"] if "self_attn" in path}
        assert attention == {"q_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"}
        with pytest.raises(seetune.ConfigError, match="'v_proj' is in the vision part"):
            seetune.train(job("kimi_vl", lora_target="q_proj,v_proj"))

    def test_the_router_stays_in_float32(self, job, checkpoint):
        model = reference.load(checkpoint("kimi_vl"))
        load_family(resolve(job("kimi_vl"))[0], print).decoder.adapt(model)
        with torch.autocast("cpu", torch.bfloat16):
            assert model.model.language_model.layers[1].mlp.gate(torch.ones(1, 32))[0].dtype == torch.float32

    def test_boxes_are_fractions_and_thoughts_have_its_marks(self, shown):
        row = chat("<image>", "<bbox>", images=["a.png"], objects={"bbox": [[28, 56, 112, 84]]})
        row["messages"][1]["reasoning_content"] = "Hmm."
        assert learned(*shown(row, family="kimi_vl")) == ["◁think▷Hmm.◁/think▷[0.25, 0.5, 1.0, 0.75]<|im_end|>"]
