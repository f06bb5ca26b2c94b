"""Token for token against LLaMA-Factory, with Qwen's real vocabulary and chat template."""

import base64
import json
import re
import shutil
from functools import cache

import numpy as np
import pytest
import toys
import transformers
from factors import tiers
from PIL import Image
from tokenizers import AddedToken, Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

import seetune
from seetune.commands.inputs import read_inputs
from seetune.config.dialects.arguments import merge
from seetune.config.dialects.llamafactory import resolve

QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
FIRST_ADDED_ID = 151_643
CASES = [
    *("text_only", "system_prompt", "multi_turn", "one_image", "two_images_odd_sizes", "alpaca_history"),
    *("mask_history", "answer_starts_with_newline", "empty_default_system", "tools", "video"),
]


QWEN3_CASES = ["nothink_image", "nothink_tools", "nothink_video", "thinking_true", "thinking_false", "thinking_null"]
TOOLS = [{"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "number"}}}}, {"name": "猫"}]
CALLS = [
    {"function": {"name": "add", "arguments": {"a": 1.5, "b": ["二", None]}}},
    {"function": {"name": "猫", "arguments": {}}},
]


@pytest.fixture(scope="module")
def recorded(reference_folder):
    files = {version: reference_folder / f"tokens_{version}_vl.json" for version in ("qwen2", "qwen3")}
    return {version: json.loads(file.read_text()) for version, file in files.items()}


def qwen_ranks(reference_folder, text):
    """The lines of qwen.tiktoken for the tokens that occur in the text. No others take part in encoding it."""
    lines = (reference_folder / "qwen.tiktoken").read_bytes().splitlines(keepends=True)
    return [line for n, line in enumerate(lines) if n < 256 or not text or base64.b64decode(line.split()[0]) in text]


@pytest.fixture(scope="module")
def real(reference_folder, recorded, tmp_path_factory):
    """A published config, processor and template, without weights. Qwen3.5's own vocabulary is not at hand.

    The whole vocabulary takes seconds to load each time, so by default only the recorded cases' tokens are kept.
    """
    texts = {case["text"] for file in recorded.values() for case in file["cases"]}
    words = " ".join({line for text in texts for line in re.split(r"<\|\w+\|>", text)}).encode()

    @cache
    def plain_tokenizer(whole):
        file = tmp_path_factory.mktemp("ranks") / "qwen.tiktoken"
        file.write_bytes(b"".join(qwen_ranks(reference_folder, None if whole else words)))
        return TikTokenConverter(str(file), pattern=QWEN_SPLIT).converted().to_str()

    @cache
    def folder_of(name, whole=False):
        folder = tmp_path_factory.mktemp("qwen") / "model"
        shutil.copytree(reference_folder / "model-configs" / name, folder, copy_function=shutil.copyfile)
        folder.chmod(0o755)
        tokens = recorded["qwen2" if name.startswith("Qwen2") else "qwen3"]["added_tokens"]
        stored = json.loads(plain_tokenizer(whole))
        stored["model"]["vocab"] |= {token: number for number, token in enumerate(tokens, FIRST_ADDED_ID)}
        backend = Tokenizer.from_str(json.dumps(stored))
        backend.add_tokens([AddedToken(token, special=token.startswith("<|")) for token in tokens])
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
        config = (folder / "config.json").read_text()
        (folder / "config.json").write_text(config.replace("248056", "151655").replace("248057", "151656"))
        return folder

    return folder_of


def test_no_recorded_case_is_left_out(recorded):
    assert sorted(case["name"] for file in recorded.values() for case in file["cases"]) == sorted(CASES + QWEN3_CASES)


@pytest.mark.parametrize(
    ("name", "whole"),
    tiers(
        quick=[
            (name, False)
            for name in ("two_images_odd_sizes", "mask_history", "tools", "nothink_video", "thinking_true")
        ],
        full=[*((name, False) for name in CASES + QWEN3_CASES), ("tools", True)],
    ),
)
def test_ids_labels_and_positions(recorded, real, tmp_path, name, whole):
    recorded = recorded["qwen2" if name in CASES else "qwen3"]
    real_qwen = real("Qwen2-VL-7B-Instruct" if name in CASES else "Qwen3-VL-4B-Instruct", whole)
    case = next(case for case in recorded["cases"] if case["name"] == name)
    for file in case["row"].get("images", []):
        image = recorded["images"][file]
        Image.new("RGB", (image["width"], image["height"]), tuple(image["rgb"])).save(tmp_path / file)
    for file in case["row"].get("videos", []):
        video = recorded["videos"][file]
        toys.clip(tmp_path / file, video["frames"], video["fps"], (video["width"], video["height"]), video["codec"])
    (tmp_path / "rows.json").write_text(json.dumps([case["row"]]))
    entry = case["dataset_info_entry"] | {"file_name": "rows.json"}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"case": entry}))
    settings = {"model_name_or_path": str(real_qwen), "dataset": "case", "dataset_dir": str(tmp_path)}
    settings |= case["settings"]
    if name == "nothink_tools":
        # LLaMA-Factory puts two line breaks after a system prompt that is not there. The template does not.
        case = case | {"text": case["text"].replace("system\n\n\n#", "system\n#")}
        case["input_ids"] = [*case["input_ids"][:2], 198, *case["input_ids"][3:]]

    (shown,) = seetune.show(settings)

    for field in ("text", "input_ids", "labels", "image_grid_thw", "video_grid_thw"):
        assert getattr(shown, field) == case[field]
    family, _, corpus = read_inputs(*resolve(settings), lambda _: None)
    np.testing.assert_array_equal(family.vision.positions(corpus.example(0).sequences[0]), case["position_ids_thw"])


def test_the_saved_limits_win_over_those_in_the_published_processor(real, tmp_path):
    real_qwen = real("Qwen2-VL-7B-Instruct")
    toys.write_rows(tmp_path / "rows.jsonl", [toys.chat("Q", "A")])
    settings = {"model_name_or_path": str(real_qwen), "dataset": str(tmp_path / "rows.jsonl")}
    family, _, _ = read_inputs(
        *resolve(settings | {"image_max_pixels": 262144, "video_max_pixels": 16384}), lambda _: None
    )
    family.save_side_files(tmp_path / "saved")
    stock = transformers.AutoProcessor.from_pretrained(tmp_path / "saved")
    photo = Image.new("RGB", (1920, 1080))
    assert stock.image_processor(photo)["image_grid_thw"].tolist() == [[1, 26, 48]]
    assert stock.video_processor([photo] * 2)["video_grid_thw"].tolist() == [[1, 6, 12]]


@pytest.mark.parametrize("name", ["Qwen3-VL-4B-Instruct", "Qwen3.5-0.8B"])
def test_tools_thoughts_and_spacing_are_as_the_published_template_has_them(real, tmp_path, name):
    def turn(role, content, **more):
        return {"role": role, "content": content, **more}

    results = [turn("tool", "3"), turn("tool", "4")]
    thinking = toys.chat(" Q\n", "<think>\nOld.\n</think>\n\nA ", "R", "<think>\nNew.\n</think>\n\nB")["messages"]
    rows = [
        {"messages": thinking},
        {"messages": [turn("system", "S"), *thinking[:3], turn("assistant", "B")]},
        *(
            {
                "messages": [
                    *system,
                    turn("user", "Q"),
                    turn("assistant", text, tool_calls=CALLS),
                    *results,
                    turn("assistant", "7"),
                ],
                "tools": TOOLS,
            }
            for system, text in (([], ""), ([turn("system", "S")], "Let me see."))
        ),
    ]
    shown = seetune.show(model_name_or_path=real(name), dataset=toys.write_rows(tmp_path / "rows.jsonl", rows))
    processor = transformers.AutoProcessor.from_pretrained(real(name))
    for ours, row in zip(shown, rows, strict=True):
        tools = [{"type": "function", "function": tool} for tool in row.get("tools", [])]
        text = processor.apply_chat_template(row["messages"], tools=tools or None)
        assert ours.text == text
        assert ours.input_ids == processor.tokenizer(text).input_ids
        assert "<think>\n\n</think>" not in "".join(text for text, learned in ours.spans if learned)


def test_a_saved_qwen3_processor_keeps_the_limit_per_frame(real, tmp_path):
    rows = [toys.chat("<video>", "A", videos=[str(toys.clip(tmp_path / "a.mp4", 30, size=(640, 360)))])]
    settings = {
        "model_name_or_path": real("Qwen3-VL-4B-Instruct"),
        "dataset": toys.write_rows(tmp_path / "r.jsonl", rows),
    }
    for scope, grid in (("frame", [3, 12, 20]), ("model", [3, 4, 8])):
        family, _, corpus = read_inputs(*resolve(merge(settings, {"video_pixels_per": scope})), lambda _: None)
        family.save_side_files(tmp_path / scope)
        stock = transformers.AutoProcessor.from_pretrained(tmp_path / scope).video_processor
        assert stock([Image.new("RGB", (640, 360))] * 6, do_sample_frames=False)["video_grid_thw"].tolist() == [grid]
        assert list(corpus.example(0).media[0].grid) == grid


@pytest.mark.full
@pytest.mark.parametrize(
    ("teacher", "with_box", "refusal"),
    [
        ("Qwen2.5-VL-7B-Instruct", True, None),
        ("Qwen2-VL-7B-Instruct", False, None),
        ("Qwen2-VL-7B-Instruct", True, "does not for 1 row"),
        ("Qwen3-VL-4B-Instruct", False, "it sees the media at"),
    ],
)
def test_which_published_models_can_teach_the_3b(real, job, mixed_rows, teacher, with_box, refusal):
    boxed = toys.chat("<image>Where?", "<bbox>", images=mixed_rows[0]["images"], objects={"bbox": [[1, 2, 20, 25]]})
    models = {"model_name_or_path": str(real("Qwen2.5-VL-3B-Instruct")), "teacher_model": str(real(teacher))}
    found = seetune.check(job(rows=mixed_rows + [boxed] * with_box, stage="distill", **models)).refusal
    assert refusal in found if refusal else found is None, found
