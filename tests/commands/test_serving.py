"""An export serves as it was trained and scored. Most tests write only the files beside the weights, which is quick."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import older_transformers
import pytest
import torch
import toys
import transformers
import yaml
import zoo
from factors import tiers
from harness import ALL_FULL, json_of, stored_tensors
from safetensors.torch import save_file
from serving import BASE_SAMPLING, named_differences, opened, side_files, template_in
from toys import chat

import seetune
from seetune.commands.chat import read_question
from seetune.commands.export.engines import video_flags
from seetune.commands.export.licence import licence_of
from seetune.commands.export.rounding import export_dtype
from seetune.commands.inputs import read_inputs
from seetune.config.dialects.llamafactory import resolve
from seetune.core.conversation import Turn
from seetune.core.events import ignore
from seetune.core.task import Task
from seetune.families import load_family
from seetune.inference.generation import next_prompt
from seetune.inference.traits import traits_of
from seetune.model.loading import inference_spec
from seetune.reporting.card import Serving, model_card
from seetune.reporting.usage import Interface

ONE_STEP = {"max_steps": 1, "learning_rate": 1e-2, "use_cpu": True, "save_strategy": "no", "plot_loss": False}
THOUGHT = "<think>\nHm.\n</think>\n\n"
AWKWARD = 'Say "{{ 7 }}" -%}\n #} \\n 猫🐈.'


def as_messages(texts, system=None, plain=False):
    turns = [("system", system)] if system else []
    turns += [(("user", "assistant")[number % 2], text) for number, text in enumerate(texts)]
    messages = [{"role": role, "content": text if plain else [{"type": "text", "text": text}]} for role, text in turns]
    return messages, [Turn(role, (text,)) for role, text in turns]


@pytest.fixture(scope="module")
def base(checkpoint, tmp_path_factory, request):
    """A toy. After a plus sign comes a published model whose chat template it gets, or the name of one made here."""

    @cache
    def folder_of(name):
        family, _, other = name.partition("+")
        if not other:
            return checkpoint(family)
        folder = shutil.copytree(checkpoint(family), tmp_path_factory.mktemp("base") / "model")
        if other == "no end":
            template = zoo.LLAVA_TEMPLATE.replace("{{ '</s>' if turn.role == 'assistant' }}", "")
            tokenizer = json_of(folder, "tokenizer_config.json") | {"eos_token": "</s>"}
            (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
        elif other == "no system":
            template = "{{ raise_exception('no') if messages[0].role == 'system' }}" + toys.QWEN3_TEMPLATE
        else:
            published = request.getfixturevalue("reference_folder") / "model-configs" / other.removesuffix(" thinking")
            template = template_in(published)
            if other.endswith(" thinking"):  # the larger releases think unless they are told not to
                template, old = template.replace("is defined and enable_thinking is true", "is not false"), template
                assert template != old
        (folder / "chat_template.jinja").write_text(template)
        return folder

    return folder_of


THINKERS = ("qwen3_5", "qwen3_5+Qwen3.5-0.8B", "qwen3_5+Qwen3.5-0.8B thinking")
QWENS = ("qwen2_vl", "qwen2_vl+Qwen2-VL-7B-Instruct", "qwen2_5_vl+Qwen2.5-VL-3B-Instruct")
INSTRUCT = "qwen3_vl+Qwen3-VL-4B-Instruct"
PROMPT_SETTINGS = {
    "none": {},
    "system": {"default_system": AWKWARD},
    "no system": {"default_system": ""},
    "strip": {"strip_text": True, "default_system": " Be brief. "},
    "think": {"enable_thinking": True},
    "never think": {"enable_thinking": False, "preserve_thinking": True},
    "preserve": {"preserve_thinking": True},
    "qwen3_5": {"template": "qwen3_5"},
    "masked": {"template": "qwen3_5", "mask_history": True},
    "nothink": {"template": "qwen3_5_nothink"},
    "qwen3_vl": {"template": "qwen3_vl"},
    "kimi_vl": {"template": "kimi_vl", "enable_thinking": False},
}
FOR_ALL = ("none", "system", "no system", "strip")
OTHERS = ("smolvlm", "llava", "llava+no end", "gemma3", "internvl", "qwen3_vl+no system")
KIMI = "kimi_vl+Kimi-VL-A3B-Instruct"
PROMPT_CASES = [
    *((name, key) for name in (*QWENS, INSTRUCT, *THINKERS, *OTHERS, KIMI) for key in FOR_ALL),
    *((name, key) for name in THINKERS for key in ("think", "never think", "preserve", "qwen3_5", "masked", "nothink")),
    *((INSTRUCT, "qwen3_vl"), (KIMI, "kimi_vl")),
]
QUICK_PROMPTS = [
    *(("qwen2_vl", "no system"), ("qwen2_vl", "strip"), ("llava+no end", "none"), ("gemma3", "system")),
    *(("qwen3_5", "think"), ("qwen3_5", "preserve"), ("qwen3_5", "nothink"), (THINKERS[2], "none")),
    *((INSTRUCT, "qwen3_vl"), (KIMI, "system")),
]


@pytest.mark.parametrize(("name", "key"), tiers(quick=QUICK_PROMPTS, full=PROMPT_CASES))
def test_the_saved_template_writes_trainings_prompts(base, tmp_path, name, key):
    settings = PROMPT_SETTINGS[key]
    family, _ = side_files(base(name), tmp_path / "first", **settings)
    template = (tmp_path / "first/chat_template.jinja").read_text()
    # seetune reads its own export with the run's settings, or with none as the base of another run.
    again, _ = side_files(tmp_path / "first", tmp_path / "second", **settings)
    assert (tmp_path / "second/chat_template.jinja").read_text() == template
    unset = load_family(opened(tmp_path / "first").config, ignore)

    talks = [
        [" Q\n"],
        ["Q", THOUGHT + "A ", "R", "B", "S"],
        ["Q", THOUGHT + "A", "<tool_response>\n1\n</tool_response>"],
    ]
    for texts in talks:
        for system in (None,) if "no system" in name else (None, "Mine."):
            for plain in (False, True) if name.endswith(("B", "Instruct", "thinking")) else (False,):
                messages, turns = as_messages(texts, system, plain)
                text = family.tokenizer.apply_chat_template(
                    messages, chat_template=template, add_generation_prompt=True, tokenize=False
                )
                wanted = next_prompt(turns, family).input_ids.tolist()
                assert text == family.tokenizer.decode(wanted)
                assert next_prompt(turns, again).input_ids.tolist() == wanted
                if key in FOR_ALL:
                    assert next_prompt(turns, unset).input_ids.tolist() == wanted
    if family.stock:
        assert named_differences(tmp_path / "first", family) == []


@pytest.mark.parametrize("name", THINKERS[:2])
def test_a_request_may_switch_thinking(base, tmp_path, name):
    side_files(base(name), tmp_path)
    processor, (messages, _) = transformers.AutoProcessor.from_pretrained(tmp_path), as_messages(["Q"])
    for thinks, end in ((True, "assistant\n"), (False, "assistant\n<think>\n\n</think>\n\n")):
        assert processor.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=thinks).endswith(end)


def test_tools_pass_through_the_saved_template(base, tmp_path):
    side_files(base(THINKERS[1]), tmp_path, strip_text=True)
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]}
    messages = [{"role": "user", "content": "Q"}, call | {"reasoning_content": "Hm."}, {"role": "tool", "content": "1"}]
    ours, theirs = (
        transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
            messages, tools=[{"name": "add"}], add_generation_prompt=True, tokenize=False
        )
        for folder in (tmp_path, base(THINKERS[1]))
    )
    assert "Hm." in ours
    assert ours == theirs


@pytest.mark.parametrize(("answers", "end"), [((THOUGHT, THOUGHT), "assistant\n"), ((THOUGHT, ""), "</think>\n\n")])
def test_rows_that_all_think_make_thinking_the_default(job, checkpoint, tmp_path, answers, end):
    family, _, corpus = read_inputs(
        resolve(job("qwen3_5", [chat("Q", thought + "A") for thought in answers]))[0], [], ignore
    )
    traits = traits_of(corpus, family, [])
    assert not traits["video"]
    side_files(checkpoint("qwen3_5"), tmp_path / "out", {"traits": traits})
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "out")
    assert processor.apply_chat_template(as_messages(["Q"])[0], add_generation_prompt=True).endswith(end)


def test_traits_miss_no_kind_of_row_in_a_large_file(job, tmp_path):
    rows = [chat("Q", THOUGHT + "A"), chat("Q", "A")] * 500
    rows[1] = chat("<video>Q", "A", videos=[str(toys.clip(tmp_path / "a.mp4", 4))])
    family, _, corpus = read_inputs(resolve(job("qwen3_5", rows))[0], [], ignore)
    longest = len(corpus.example(1).sequences[0])
    assert traits_of(corpus, family, []) == {"video": True, "always_thinks": False, "longest_row": longest}


def test_video_of_an_earlier_stage_counts(job, tmp_path):
    rows = [chat("<video>Q", "A", videos=[str(toys.clip(tmp_path / "a.mp4", 4))])]
    first = seetune.train(job(rows=rows, max_steps=1), output_dir=tmp_path / "first").output_dir
    second = seetune.train(job(rows=[chat("Q", "A")], max_steps=1), adapter_name_or_path=first).output_dir
    assert json_of(second, "run.json")["traits"]["video"]


def test_the_check_names_what_differs(checkpoint, tmp_path):
    family, _ = side_files(checkpoint("qwen3_5"), tmp_path, enable_thinking=True)
    # The base's prompt starts with all of training's, and goes on.
    shutil.copyfile(checkpoint("qwen3_5") / "chat_template.jinja", tmp_path / "chat_template.jinja")
    image, conversation, video = named_differences(tmp_path, family)
    assert conversation.startswith("For a conversation")
    for text in (image, video):
        assert "assistant\\n' where the saved processor writes" in text
        assert "assistant\\n<think>" in text
    family, _ = side_files(checkpoint("qwen2_vl"), tmp_path)
    shutil.copyfile(checkpoint("qwen2_vl") / "processor_config.json", tmp_path / "processor_config.json")
    image, video = named_differences(tmp_path, family)
    assert image.startswith(
        "For a large image, training writes 720 tokens of media where the saved processor writes 2,"
    )
    assert video.startswith("For a video")


VIDEO_SETTINGS = {"usual": {}, "few": {"video_maxlen": 3}, "slow": {"video_fps": 0.3, "video_max_pixels": 20000}}


@pytest.mark.parametrize("key", VIDEO_SETTINGS)
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
def test_the_saved_processor_samples_video_as_training_did(checkpoint, tmp_path, name, key):
    settings, folder = VIDEO_SETTINGS[key], tmp_path / "out"
    family, _ = side_files(checkpoint(name), folder, **settings)
    clip = toys.clip(tmp_path / "a.mp4", 40, size=(640, 360))
    (media,) = next_prompt([read_question("Q", [], [str(clip)], opened(folder, **settings).config.media)], family).media
    frames = {
        "videos": [np.zeros((40, 360, 640, 3), np.uint8)],
        "video_metadata": [{"total_num_frames": 40, "fps": 10}],
    }
    assert transformers.AutoProcessor.from_pretrained(folder).video_processor(**frames)["video_grid_thw"].tolist() == [
        list(media.grid)
    ]
    vllm, sglang = (json.loads(flags[1])["video"] for flags in video_flags(family).values())
    assert vllm["fps"] == sglang["fps"] == settings.get("video_fps", 2)
    assert sglang["max_pixels"] == pytest.approx(settings.get("video_max_pixels", 65536), abs=1024)


def test_a_model_that_saw_no_video_takes_the_frames_that_engines_hand_it(checkpoint, tmp_path):
    side_files(checkpoint("qwen2_vl"), tmp_path, {"traits": {"video": False}})
    videos = transformers.AutoProcessor.from_pretrained(tmp_path).video_processor
    assert videos(videos=[np.zeros((8, 56, 56, 3), np.uint8)])["video_grid_thw"].tolist() == [[4, 4, 4]]


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({}, {"do_sample": False, "temperature": 0, "repetition_penalty": 1}),
        ({"repetition_penalty": 1.2}, {"do_sample": False, "temperature": 0, "repetition_penalty": 1.2}),
        ({"temperature": 0.3}, {"do_sample": True, "temperature": 0.3, "top_k": 50, "top_p": 0.7}),
        ({"top_k": 0}, {"do_sample": True, "temperature": 0.95, "top_k": 298, "top_p": 0.7}),
    ],
)
def test_engines_decode_as_eval_did(checkpoint, tmp_path, settings, wanted):
    _, notes = side_files(checkpoint("smolvlm"), tmp_path, **settings)
    neutral = {"num_beams": 1, "length_penalty": 1, "repetition_penalty": 1}
    assert json_of(tmp_path, "generation_config.json") == neutral | wanted
    assert not any("skip_special_tokens" in note for note in notes)


@pytest.mark.parametrize(("name", "added"), [("smolvlm", "<new>"), ("qwen2_vl", None)])
def test_special_tokens_that_answers_hold_are_kept(checkpoint, tmp_path, name, added):
    _, notes = side_files(checkpoint(name), tmp_path, add_special_tokens=added)
    assert json_of(tmp_path, "generation_config.json")["skip_special_tokens"] is False
    assert any('SGLang needs `"skip_special_tokens": false`' in note for note in notes)


def test_a_results_files_have_the_keys_that_transformers_4_reads(checkpoint, tmp_path):
    qwen = shutil.copytree(checkpoint("qwen2_vl"), tmp_path / "base")
    as_published = json_of(qwen, "tokenizer_config.json") | {"additional_special_tokens": ["<|vision_start|>"]}
    (qwen / "tokenizer_config.json").write_text(json.dumps(as_published))
    load_family(opened(qwen, image_max_pixels=9000).config, ignore).save_side_files(tmp_path)
    assert json_of(tmp_path, "preprocessor_config.json").items() >= {"min_pixels": 3136, "max_pixels": 9000}.items()
    assert json_of(tmp_path, "video_preprocessor_config.json")["max_pixels"] == 65536
    tokenizer = json_of(tmp_path, "tokenizer_config.json")
    assert tokenizer["additional_special_tokens"] == ["<|vision_start|>"]
    assert isinstance(tokenizer.get("extra_special_tokens", {}), dict)
    load_family(opened(checkpoint("gemma3")).config, ignore).save_side_files(tmp_path)
    tokenizer = json_of(tmp_path, "tokenizer_config.json")
    assert tokenizer["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert tokenizer["extra_special_tokens"]["boi_token"] == "<start_of_image>"


@pytest.mark.parametrize(
    ("card", "wanted"),
    [
        ("---\nlicense: mit\ntags: [a]\n---\n", {"license": "mit"}),
        (
            "---\nlicense: other\nlicense_name: q\nlicense_link: LICENSE\n---\n",
            {"license": "other", "license_name": "q"},
        ),
        *((text, {}) for text in ("# A model", "---\n: [\n---\n", "---\n- a\n---\n", None)),
    ],
)
def test_the_bases_licence(tmp_path, card, wanted):
    if card:
        (tmp_path / "README.md").write_text(card)
    assert licence_of(opened(tmp_path)) == wanted


@pytest.mark.parametrize(("settings", "noted"), [({}, True), ({"bf16": True, "infer_dtype": "float32"}, False)])
def test_only_a_float32_run_is_called_one(checkpoint, settings, noted):
    run, notes = opened(checkpoint("qwen2_vl", torch.bfloat16), **settings), []
    run = replace(run, config=run.config.with_changes(bf16=False))  # as infer_dtype leaves it
    family = load_family(run.config, ignore)
    assert (
        export_dtype(run, family, inference_spec(run.config.model, run.config.prompt, family, ignore), notes.append)
        == torch.float32
    )
    assert any("as the run was" in note.text for note in notes) == noted


def test_the_card_names_no_base_folder_that_is_gone():
    interface = Interface(classes=None, end="</s>", max_new_tokens=8)
    assert "/home" not in model_card(
        "mine", "/home/me/gone", "SmolVLM", Task(), interface, "float32", [], [], Serving({}, []), {}
    )


def exported(base, folder, **settings):
    image = str(toys.noise(folder / "a.png", 90, 60))
    rows = str(toys.write_rows(folder / "rows.jsonl", [chat("<image>What?", "A <new> one", images=[image])]))
    settings |= {"model_name_or_path": str(base), "dataset": rows, "eval_dataset": rows}
    run = seetune.train(ONE_STEP | settings, output_dir=folder / "run").output_dir
    return run, seetune.export(run, folder / "out", export_size=5e-5 if Path(base).is_dir() else 5).folder


@pytest.fixture(scope="module")
def made(checkpoint, tmp_path_factory):
    """A run of SmolVLM on tiles of half the size, and its export."""
    folder = tmp_path_factory.mktemp("small")
    base = shutil.copytree(checkpoint("smolvlm"), folder / "base")
    config = json_of(base, "config.json")
    config["text_config"]["_name_or_path"] = config["_name_or_path"] = str(base)
    (base / "config.json").write_text(json.dumps(config))
    (base / "generation_config.json").write_text(json.dumps(BASE_SAMPLING))
    (base / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    return exported(base, folder, image_size=16, add_special_tokens="<new>", **ALL_FULL)


class TestSmallTiles:
    def test_the_vision_encoder_has_the_tiles_size_and_the_runs_logits(self, made):
        run, folder = made
        name = "model.vision_model.embeddings.position_embedding.weight"
        assert torch.equal(stored_tensors(folder)[name], stored_tensors(run)[name][[0, 2, 8, 10]])
        assert json_of(folder, "config.json")["vision_config"]["image_size"] == 16
        assert json_of(folder, "preprocessor_config.json")["max_image_size"] == {"longest_edge": 16}
        sizes = sum(tensor.nbytes for tensor in stored_tensors(folder).values())
        assert json_of(folder, "model.safetensors.index.json")["metadata"]["total_size"] == sizes
        before, after = (older_transformers.read(one, True) for one in made)
        assert after["logits"] == pytest.approx(before["logits"], abs=1e-5)

    def test_stock_generate_is_greedy(self, made):
        model = transformers.AutoModelForImageTextToText.from_pretrained(made[1])
        ids = torch.tensor([[5, 6, 7]])
        greedy = model.generate(ids, max_new_tokens=20, do_sample=False, repetition_penalty=1.0)
        assert torch.equal(model.generate(ids, max_new_tokens=20), greedy)

    @pytest.mark.full
    def test_seetune_runs_and_trains_it_as_the_run(self, made, tmp_path):
        rows, image = (str(made[0].parent / name) for name in ("rows.jsonl", "a.png"))
        assert len({seetune.chat(one, prompt="What?", image=image, max_new_tokens=8) for one in made}) == 1
        losses = [
            seetune.train(ONE_STEP, model_name_or_path=str(one), dataset=rows, output_dir=tmp_path / one.name).metrics
            for one in made
        ]
        assert losses[0]["train_loss"] == pytest.approx(losses[1]["train_loss"], rel=1e-6)
        both = made[0], shutil.copytree(made[1], tmp_path / "copy")  # eval writes into the folder
        scores = [seetune.eval(one, eval_dataset=rows, max_new_tokens=4).tuned for one in both]
        assert scores[0] == pytest.approx(scores[1], rel=1e-6)

    def test_the_card_and_no_local_path(self, made):
        card = (made[1] / "README.md").read_text()
        assert yaml.safe_load(card.split("---")[1])["license"] == "apache-2.0"
        assert "send its frames as images" in card
        assert "--dtype float32" in card
        place = str(made[1].parent).encode()
        assert [file.name for file in made[1].iterdir() if place in file.read_bytes()] == []


def other_versions():
    folders = os.environ.get("SEETUNE_OTHER_TRANSFORMERS")
    if not folders:
        pytest.skip("SEETUNE_OTHER_TRANSFORMERS names no folders with other versions; see `make test-transformers`")
    return folders.split()


def in_published_layout(base, folder):
    """The toys are in the layout of transformers 5, and the releases in that of 4."""
    config, tensors = json_of(shutil.copytree(base, folder), "config.json"), stored_tensors(base)
    if "qwen" in config["model_type"]:
        rotary = config["text_config"].pop("rope_parameters")
        config["text_config"] |= {"rope_theta": rotary.pop("rope_theta"), "rope_scaling": rotary}
        config["text_config"]["tie_word_embeddings"] = config["tie_word_embeddings"]
        config["vision_config"].pop("rope_parameters", None)
    if config["model_type"] in ("llava", "gemma3"):
        tensors = {name.replace("vision_tower.", "vision_tower.vision_model."): t for name, t in tensors.items()}
    if config["model_type"] == "qwen3_vl_moe":
        config["text_config"]["num_experts"] = config["text_config"].pop("num_local_experts")
        tensors = {name: t.mT.contiguous() if ".experts." in name else t for name, t in tensors.items()}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.full
@pytest.mark.parametrize("name", [*toys.FAMILIES[1:7], *toys.FAMILIES[8:], "smolvlm2", "real"])
def test_other_versions_of_transformers_read_the_same(checkpoint, tmp_path, request, capsys, name):
    versions, settings = other_versions(), {"add_special_tokens": "<new>", "default_system": "Hm.", "strip_text": True}
    if name == "real":
        base, settings = request.getfixturevalue("real_smolvlm"), {"image_size": 256}
    else:
        base = in_published_layout(checkpoint(name), tmp_path / "base")
        settings |= {"image_max_pixels": 200704} if "qwen" in name else {}
    _, folder = exported(base, tmp_path, **settings)
    # For a video, SmolVLM2's processor takes a template of its own, which lacks the run's system prompt.
    differing = re.findall(r"For (.+), training writes", capsys.readouterr().err)
    assert differing == ["a video"] * (name == "smolvlm2")
    wanted = older_transformers.read(folder, True)
    logits, answer = torch.tensor(wanted.pop("logits")), wanted.pop("answer")
    for version in versions:
        is_4 = any(Path(version).glob("transformers-4*"))
        if is_4 and name.startswith("qwen3_5"):  # it came later
            continue
        command = [sys.executable, older_transformers.__file__, str(folder), "model"]
        result = subprocess.run(command, env=os.environ | {"PYTHONPATH": version}, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        found = json.loads(result.stdout.splitlines()[-1])
        assert found["version"] != wanted["version"]
        if found["version"].startswith("5.19") and name.startswith("qwen3"):
            # That processor puts one more pair of marks around a video, for the base too.
            start, end = (json_of(folder, "config.json")[f"vision_{side}_token_id"] for side in ("start", "end"))
            (ids,) = found["video"]
            del ids[ids.index(start)], ids[-1 - ids[::-1].index(end)]
        assert {key: found[key] for key in wanted} == wanted | {"version": found["version"]}
        # transformers 4 numbers the positions of SmolVLM's vision encoder otherwise, for the base too.
        if not (is_4 and name.startswith(("smolvlm", "real"))):
            assert (torch.tensor(found["logits"]) - logits).norm() < 1e-4 * logits.norm()
            assert found["answer"] == answer
