"""The real llama-server sees a GGUF export's pictures as the merged model does, and an export's check can tell."""

import base64
import json
import os
import shlex
import sys
from pathlib import Path

import psutil
import pytest
import torch
import toys
import transformers
from factors import tiers
from gguf import GGUFReader
from gguf_seeing_toys import FAMILIES, converted, make_checkpoint, parts_of
from gguf_toys import needs_server, text_toy
from PIL import Image
from safetensors.torch import load_file, save_file
from serving import opened

import seetune
from seetune.commands.export.engines import llama_server_flags
from seetune.commands.export.gguf.llama_server import ServerFailed, find_llama_server, llama_server
from seetune.commands.export.gguf.overview import substitutes_of
from seetune.commands.export.gguf.probes import unresized_picture
from seetune.commands.export.gguf.run import refuse_unconvertible
from seetune.commands.export.gguf.towers import tower_metadata, tower_of
from seetune.commands.export.gguf.verify import PICTURE, TEXT, Verifier
from seetune.core.errors import ConfigError
from seetune.core.events import ignore
from seetune.families import load_family

LIMITS = {"image_min_pixels": 56 * 56, "image_max_pixels": 224 * 224}
SETTINGS = {name: LIMITS if name.startswith("qwen") else {} for name in FAMILIES} | {
    "smolvlm, one tile": {"image_size": 32},
    "smolvlm, one smaller tile": {"image_size": 16},
    "smolvlm2, one tile": {"image_size": 32},
    "smolvlm, three tiles wide": {"image_size": 96},
}
UNCHECKED = {"gguf_check_seconds": 0}


def toy(name, folder, **settings):
    return converted(make_checkpoint(name.partition(",")[0], folder / "base"), folder, **SETTINGS[name] | settings)


def about(picture):
    url = f"data:image/png;base64,{base64.b64encode(picture.read_bytes()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Describe it."}]
    return [{"role": "user", "content": parts}]


def stock_answer(merged, picture):
    """The prompt's length and the first token's log-probabilities, from transformers alone."""
    processor = transformers.AutoProcessor.from_pretrained(merged)
    model = transformers.AutoModelForImageTextToText.from_pretrained(merged, dtype=torch.float32)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe it."}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    inputs = processor(text=[text], images=[[Image.open(picture)]], add_special_tokens=False, return_tensors="pt")
    with torch.no_grad():
        return inputs["input_ids"].shape[1], model(**inputs).logits[0, -1].log_softmax(-1)


def checked(files, gguf_type="f16"):
    verifier = Verifier(files.merged, files.family, substitutes_of(files.family), seconds=120)
    return verifier.check(files.model, files.mmproj, gguf_type)


def put_on_path(folder, monkeypatch, script):
    """A program named llama-server, in Python. `real` is the installed one."""
    program = folder / "programs" / "llama-server"
    program.parent.mkdir()
    body = f"import os, sys, time\nreal = {find_llama_server()!r}\n{script}"
    program.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-S", "-c", body])} "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")


@needs_server
@pytest.mark.parametrize("name", tiers(["qwen3_vl", "smolvlm, one tile"], SETTINGS))
def test_llama_server_counts_and_sees_pictures_as_transformers_does(name, tmp_path):
    files = toy(name, tmp_path)
    exact, black = tmp_path / "exact.png", tmp_path / "black.png"
    # Build 9222 stretches Qwen3-VL's positions in its own way, so that picture has the size of their table.
    toys.noise(exact, 96, 96) if name.startswith("qwen3") else unresized_picture(files.family).save(exact)
    Image.new("RGB", Image.open(exact).size).save(black)
    ids = substitutes_of(files.family).swapped
    with files.served(*llama_server_flags(files.family)) as server:
        for size in ((40, 30), (1280, 1707)):
            picture = toys.noise(tmp_path / "other.png", *size)
            assert server.first_token(about(picture)).prompt_tokens == stock_answer(files.merged, picture)[0]
        served = server.first_token(about(exact))

    def difference(picture):
        count, wanted = stock_answer(files.merged, picture)
        assert (served.prompt_tokens, len(served.log_probs)) == (count, 20)
        return max(abs(value - wanted[ids.get(token, token)].item()) for token, value in served.log_probs.items())

    assert difference(exact) < 0.01
    assert difference(black) > 0.1, "the picture does not matter to this toy"
    figures = files.outcome.server_check
    assert len(figures.prompt_tokens) == 4
    assert all(served == trained for served, trained in figures.prompt_tokens.values())
    if name.startswith("qwen3") and figures.log_prob_errors[PICTURE] > 0.01:
        (note,) = (note for note in files.outcome.notes if "stretches the vision encoder's positions" in note)
        assert float(note.partition("all but ")[2].split()[0]) < 0.01
        assert files.outcome.verified == "tensors"
    else:
        assert max(figures.log_prob_errors[probe] for probe in (TEXT, PICTURE)) < 0.01
        assert files.outcome.verified == "llama-server"


@needs_server
def test_a_tuned_run_is_exported_at_the_second_level_whatever_the_environment_says(job, tmp_path, monkeypatch):
    base = str(make_checkpoint("qwen2_5_vl", tmp_path / "base"))
    tuning = {"max_steps": 1, "learning_rate": 0.01, "freeze_vision_tower": False, "default_system": "Be brief."}
    seetune.train(job(model_name_or_path=base, **tuning | LIMITS))
    monkeypatch.setenv("LLAMA_ARG_CHAT_TEMPLATE", "gemma")
    monkeypatch.setenv("LLAMA_ARG_API_PREFIX", "/elsewhere")
    monkeypatch.setenv("ALL_PROXY", "unusable://")
    monkeypatch.delenv("NO_PROXY", raising=False)
    monkeypatch.delenv("no_proxy", raising=False)
    result = seetune.export(tmp_path / "run", tmp_path / "out", format="gguf")
    assert result.verified == "llama-server"
    assert result.server_check.log_prob_errors[PICTURE] < 0.01
    served, trained = result.server_check.prompt_tokens["a large picture"]
    assert f"{served} with a large picture ({trained})" in (result.folder / "README.md").read_text()
    fields = GGUFReader(result.folder / "mmproj.gguf").fields
    assert {key: fields[f"clip.vision.{key}"].contents() for key in LIMITS} == LIMITS
    assert not [child for child in psutil.Process().children() if child.name() == "llama-server"]


@needs_server
@pytest.mark.parametrize(
    ("name", "file", "one", "other"),
    tiers(
        [("qwen2_vl", "mmproj", "v.blk.0.attn_q.weight", "v.blk.0.attn_v.weight")],
        [
            ("qwen3_vl", "mmproj", "v.deepstack.1.fc1.weight", "mm.0.weight"),
            ("smolvlm", "mmproj", "v.blk.0.ffn_up.weight", "v.blk.1.ffn_up.weight"),
            ("gemma3", "model", "blk.0.ffn_up.weight", "blk.0.ffn_gate.weight"),
        ],
    ),
)
def test_swapped_tensors_are_refused(name, file, one, other, tmp_path):
    files = toy(name, tmp_path, **UNCHECKED)
    tensors = {tensor.name: tensor.data for tensor in GGUFReader(getattr(files, file), "r+").tensors}
    tensors[one][:], tensors[other][:] = tensors[other].copy(), tensors[one].copy()
    with pytest.raises(ConfigError, match="which rounding to f16 does not explain, so nothing was exported"):
        checked(files)


@needs_server
@pytest.mark.full
def test_a_dropped_pixel_limit_hands_over_no_file(tmp_path, monkeypatch):
    base = make_checkpoint("qwen2_vl", tmp_path / "base")
    script = "sys.argv[sys.argv.index('--image-max-tokens') + 1] = '4096'\nos.execv(real, [real, *sys.argv[1:]])"
    put_on_path(tmp_path, monkeypatch, script)
    with pytest.raises(ConfigError, match="For a large picture, llama-server's prompt has 2,7.. tokens"):
        seetune.export(None, tmp_path / "out", format="gguf", model_name_or_path=str(base), **LIMITS)
    assert not list(tmp_path.glob("out/**/*.gguf"))


@needs_server
def test_a_dropped_tiling_misses_the_level_and_a_file_that_does_not_load_is_refused(tmp_path):
    files = toy("smolvlm", tmp_path, **UNCHECKED)
    field = GGUFReader(files.mmproj, "r+").fields["clip.vision.preproc_image_size"]
    field.parts[field.data[0]][0] = 0
    outcome = checked(files)
    assert "For a large picture, llama-server's prompt has 39 tokens, and training's has 64." in outcome.misses
    assert PICTURE not in outcome.figures.log_prob_errors
    files.mmproj.write_bytes(b"GGUF")
    with pytest.raises(ConfigError, match="(?s)llama-server cannot run the files.*Its log ends:.*mmproj"):
        checked(files)


@needs_server
@pytest.mark.full
@pytest.mark.parametrize(("name", "gguf_type"), [("gemma3", "q8_0"), ("qwen2_5_vl", "q8_0"), ("smolvlm", "q4_k_m")])
def test_a_coarse_type_is_handed_over_with_its_figures_and_without_the_level(name, gguf_type, tmp_path):
    outcome = toy(name, tmp_path, gguf_type=gguf_type).outcome
    assert outcome.server_check.log_prob_errors[PICTURE] > 0.01
    assert outcome.verified == "tensors"
    assert any(f"Rounding to {gguf_type} may explain that" in note for note in outcome.notes)


@needs_server
@pytest.mark.full
@pytest.mark.parametrize(("settings", "missing"), [({"image_size": 32}, 0), ({}, 1)])
def test_a_vocabulary_without_a_blank_line_still_takes_pictures(checkpoint, settings, missing, tmp_path):
    outcome = converted(checkpoint("smolvlm"), tmp_path, **settings).outcome
    served, trained = outcome.server_check.prompt_tokens["a large picture"]
    assert (trained - served, outcome.verified) == (missing, "tensors" if missing else "llama-server")


@pytest.mark.parametrize(
    ("script", "seconds", "said"),
    [
        ("time.sleep(600)", 0.5, "did not finish within 0.5 s"),
        ("sys.exit(f\"{sys.argv[2]}: unknown model architecture: 'gemma3'\")", 60, "ended with the code 1"),
        ("os.kill(os.getpid(), 9)", 60, "ended with the code -9"),
        ("raise AssertionError", 0, "since gguf_check_seconds is 0"),
        (None, 60, "since it is not on the PATH"),
    ],
)
def test_a_server_that_cannot_judge_leaves_the_first_level(script, seconds, said, tmp_path, monkeypatch):
    put_on_path(tmp_path, monkeypatch, script) if script else monkeypatch.setenv("PATH", str(tmp_path))
    before = psutil.Process().children()
    files = toy("gemma3", tmp_path, gguf_check_seconds=seconds)
    assert (files.outcome.verified, files.outcome.server_check) == ("tensors", None)
    assert said in (card := " ".join(files.outcome.notes))
    assert str(tmp_path) not in card
    assert files.mmproj.exists()
    assert psutil.Process().children() == before


@needs_server
def test_a_context_that_is_shorter_than_the_probe_leaves_the_first_level(tmp_path):
    outcome = converted(text_toy("qwen2", tmp_path / "base", max_position_embeddings=64), tmp_path).outcome
    assert outcome.verified == "tensors"
    assert any("context is too short for a prompt of" in note for note in outcome.notes)


def test_a_failing_server_is_quoted(tmp_path, monkeypatch):
    put_on_path(tmp_path, monkeypatch, "print('early\\n' + 'more\\n' * 50 + 'the cause', flush=True)\nsys.exit(3)")
    with pytest.raises(ServerFailed, match="(?s)code 3.*the cause") as failure, llama_server(Path("model.gguf")):
        pass
    assert "early" not in str(failure.value)


@pytest.mark.parametrize(
    ("family", "encoder", "said"),
    [
        ("qwen2_5_vl", {"window_size": 56}, "window_size is 56, since it always takes 112"),
        ("qwen2_5_vl", {"fullatt_block_indexes": [1, 2]}, "fullatt_block_indexes is"),
        ("qwen2_vl", {"hidden_act": "relu"}, "the activation relu"),
        ("qwen3_vl", {"temporal_patch_size": 4}, "temporal_patch_size is 4"),
        ("qwen3_vl", {"rope_parameters": {"rope_theta": 100.0}}, "rope_theta is 100"),
        ("gemma3", {"image_size": 64}, "image size is"),
    ],
)
def test_an_encoder_that_differs_from_what_llama_cpp_assumes_is_refused(family, encoder, said):
    config, processor = parts_of(family)
    config.vision_config.update(encoder)
    with pytest.raises(ConfigError, match=f"llama.cpp cannot run .*{said}"):
        tower_metadata(tower_of(config), config, processor.image_processor)


def test_such_an_encoder_is_refused_before_any_weight_is_read(checkpoint):
    run = opened(checkpoint("qwen2_5_vl"))
    with pytest.raises(ConfigError, match="window_size is 56"):
        refuse_unconvertible(load_family(run.config, ignore), run.config)


@needs_server
@pytest.mark.full
@pytest.mark.parametrize("activation", ["gelu", "quick_gelu", "silu"])
def test_each_activation_reaches_llama_cpp(activation, tmp_path):
    base = make_checkpoint("qwen2_vl", tmp_path / "base", hidden_act=activation)
    assert converted(base, tmp_path).outcome.verified == "llama-server"


@needs_server
@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "encoder"),
    [
        ("qwen2_vl", {"mlp_ratio": 1}),
        ("qwen2_5_vl", {"hidden_size": 16, "intermediate_size": 16}),
        ("smolvlm", {"hidden_size": 16, "intermediate_size": 16}),
    ],
)
def test_square_feed_forward_layers_are_not_taken_for_those_of_an_old_file(family, encoder, tmp_path):
    base = make_checkpoint(family, tmp_path / "base", **encoder)
    assert converted(base, tmp_path, **SETTINGS[family]).outcome.verified == "llama-server"


@pytest.mark.parametrize(("family", "fed"), [("qwen3_vl", [1, 2]), ("qwen3_vl_moe", [1])])
def test_a_merger_that_feeds_the_last_layer_is_left_out(family, fed, tmp_path):
    files = toy(family, tmp_path, **UNCHECKED)
    mmproj = GGUFReader(files.mmproj)
    assert sorted({int(one.name.split(".")[2]) for one in mmproj.tensors if ".deepstack." in one.name}) == fed
    assert mmproj.fields["clip.vision.is_deepstack_layers"].contents() == [layer in fed for layer in range(3)]
    assert GGUFReader(files.model).fields[f"{family.replace('_', '')}.n_deepstack_layers"].contents() == len(fed)


@pytest.mark.parametrize("traits", [{"video": True}, {"video": False}, {}])
def test_a_run_that_saw_video_is_told_that_the_engines_take_none(traits, tmp_path):
    notes = toy("qwen2_vl", tmp_path, record={"traits": traits}, **UNCHECKED).outcome.notes
    assert any("trained on video" in note for note in notes) == traits.get("video", False)


def test_a_tensor_of_the_encoder_that_has_no_place_is_refused(tmp_path):
    file = make_checkpoint("gemma3", tmp_path / "base") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(tensors | {"vision_tower.extra.weight": torch.ones(2)}, file)
    with pytest.raises(ConfigError, match="no place for 1 of the model's tensors, such as vision_tower.extra.weight"):
        converted(file.parent, tmp_path, **UNCHECKED)


def test_the_published_qwen_encoders_are_taken(reference_folder):
    patterns = {}
    for folder in sorted((reference_folder / "model-configs").glob("Qwen[23]*")):
        config = transformers.AutoConfig.from_pretrained(folder)
        keys = tower_metadata(tower_of(config), config, transformers.Qwen2VLImageProcessor()).kv_data[0]
        encoder = json.loads((folder / "config.json").read_text())["vision_config"]
        assert keys["clip.vision.projection_dim"].value == encoder.get("out_hidden_size", encoder["hidden_size"])
        patterns[folder.name] = getattr(keys.get("clip.vision.n_wa_pattern"), "value", None)
    assert (patterns["Qwen2.5-VL-7B-Instruct"], patterns["Qwen3-VL-4B-Instruct"]) == (8, None)


@needs_server
@pytest.mark.full
def test_a_tied_head_keeps_its_logits_when_smolvlms_tokens_move(tmp_path):
    config, processor = parts_of("smolvlm")
    config.tie_word_embeddings = config.text_config.tie_word_embeddings = True
    files = converted(toys.save_checkpoint(tmp_path / "base", config, processor), tmp_path, image_size=32)
    assert "lm_head.weight" not in load_file(files.merged / "model.safetensors")
    assert files.outcome.verified == "llama-server"
