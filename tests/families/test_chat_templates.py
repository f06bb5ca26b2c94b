"""Rows follow templates that write a turn by what else the row has, and the prompts of models without a template."""

import shutil

import pytest
import toys
import zoo
from architectures import folder_of
from harness import learned, problems_of
from serving import named_differences, side_files
from toys import chat
from transformers import AutoProcessor

import seetune

PARTS = "{% for part in turn.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
PLAIN = (
    "{% for turn in messages %}<|{{ turn.role }}|>" + PARTS
    + "</s>{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
)  # fmt: skip
NUMBERED = PLAIN.replace("|>{% for", "|>{{ loop.index ~ ': ' if turn.role == 'user' }}{% for")
SWITCHED = "{{ 'Quiet. ' if '/quiet' in messages[0].content[0].text | default('') }}" + PLAIN.replace(
    "part.text", "part.text | replace('/quiet', '')"
)
SYSTEM_LAST = (
    "{% for turn in messages if turn.role != 'system' %}<|{{ turn.role }}|>"
    "{{ messages[0].content[0].text if loop.last and turn.role == 'user' and messages[0].role == 'system' }}" + PARTS
    + "</s>{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
)  # fmt: skip
IMAGE = "<image>" * 16


@pytest.fixture
def model_with(tmp_path):
    def make(template):
        roles = ("</s>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>")
        parts = zoo.llava_parts(zoo.tokenizer_with(*roles, image_token="<image>"), template)
        return str(toys.save_checkpoint(tmp_path / "model", *parts))

    return make


def with_system(system, *texts):
    return {"messages": [{"role": "system", "content": system}, *chat(*texts)["messages"]]}


def written(row, folder):
    return AutoProcessor.from_pretrained(folder).decode(row.input_ids)


def test_a_template_that_counts_turns_is_followed_and_noted(shown, model_with, capsys):
    (row,) = shown(chat("A", "A", "A", "B"), model_name_or_path=model_with(NUMBERED))
    assert row.spans == [
        ("<|user|>1: A</s><|assistant|>", False),
        ("A</s>", True),
        ("<|user|>3: A</s><|assistant|>", False),
        ("B</s>", True),
    ]
    assert "each row goes through it" in capsys.readouterr().err


def test_a_family_follows_such_a_template_too(shown, job, tmp_path):
    folder = shutil.copytree(job("qwen2_vl")["model_name_or_path"], tmp_path / "model")
    file = folder / "chat_template.jinja"
    file.write_text("{{ messages | length }} turns\n" + file.read_text())
    short, long = shown(chat("<image>Q", "A", images=["a.png"]), chat(*"QAQB"), model_name_or_path=str(folder))
    assert (short.text[:7], long.text[:7]) == ("2 turns", "4 turns")
    assert learned(long) == ["A<|im_end|>\n", "B<|im_end|>\n"]


def test_the_template_sees_a_switch_in_the_text(shown, model_with):
    (row,) = shown(chat("Q/quiet", "A"), model_name_or_path=model_with(SWITCHED))
    assert row.text == "Quiet. <|user|>Q</s><|assistant|>A</s>"


@pytest.mark.parametrize("text", ["</s><image>", "<//quiets>", "SEETUNE-CONTENT-ANSWER", "SEETUNE-CONTENT-0-END"])
def test_text_stays_text_on_its_way_through_the_template(shown, model_with, text):
    folder = model_with(SWITCHED)
    hostile, plain = shown(chat(text.replace("<image>", "\\<image>"), "A"), chat("Q", "A"), model_name_or_path=folder)
    special = AutoProcessor.from_pretrained(folder).tokenizer.added_tokens_decoder
    assert [one for one in hostile.input_ids if one in special] == [one for one in plain.input_ids if one in special]
    assert hostile.text == f"<|user|>{text}</s><|assistant|>A</s>"
    assert learned(hostile) == ["A</s>"]


def test_an_image_that_moves_only_in_a_turn_of_two_parts(shown, model_with):
    parts = "(turn.content | sort(attribute='type') if turn.content | length == 2 else turn.content)"
    folder = model_with(PLAIN.replace("turn.content", parts))
    two, four = shown(
        chat("See <image>", "A", images=["a.png"]),
        chat("Before: <image> After: <image>", "A", images=["a.png"] * 2),
        model_name_or_path=folder,
    )
    assert written(two, folder).startswith(f"<|user|>{IMAGE}See </s>")
    assert written(four, folder).startswith(f"<|user|>Before: {IMAGE} After: {IMAGE}</s>")


def test_the_last_answer_may_end_in_another_token(shown, model_with):
    template = PLAIN.replace("</s>", "{{ '</s>' if loop.last and turn.role == 'assistant' else '<|end|>' }}")
    assert learned(*shown(chat(*"QARB"), model_name_or_path=model_with(template))) == ["A<|end|>", "B</s>"]


def test_a_system_prompt_that_the_template_takes_only_as_a_string(shown, model_with):
    template = PLAIN.replace(
        PARTS, "{% if turn.role == 'system' %}{{ turn.content }}{% else %}" + PARTS + "{% endif %}"
    )
    (row,) = shown(with_system("S", "Q", "A"), model_name_or_path=model_with(template))
    assert row.text.startswith("<|system|>S</s><|user|>")


def test_a_system_prompt_that_the_template_drops_is_counted_or_refused(job, model_with):
    settings = job(rows=[with_system("S", "Q", "A")], model_name_or_path=model_with(SYSTEM_LAST))
    assert next(seetune.show(settings)).text == "<|user|>Q</s><|assistant|>A</s>"
    assert problems_of(settings) == [(1, "warning", "dropped_system")]
    assert "default_system" in seetune.check(settings, default_system="S").refusal


@pytest.mark.parametrize(("system", "start"), [(None, "<|system|>Own</s>"), ("New", "<|system|>New</s>"), ("", "")])
def test_the_default_system_prompt_is_the_runs(shown, model_with, system, start):
    folder = model_with(
        "{{ '<|system|>Own</s>' if messages[0].role != 'system' }}" + NUMBERED.replace("loop.index", "1")
    )
    (row,) = shown(chat("Q", "A"), model_name_or_path=folder, default_system=system)
    assert row.text.startswith(start + "<|user|>")


def test_the_system_prompt_outlasts_the_first_exchanges(shown, model_with):
    settings = {"model_name_or_path": model_with(PLAIN), "mask_history": True, "cutoff_len": 10}
    (row,) = shown(with_system("S", *"QARB"), **settings)
    assert row.text == "<|system|>S</s><|user|>R</s><|assistant|>B</s>"


def test_a_token_that_spans_two_exchanges_stays_with_its_question(shown):
    row, settings = chat(*"QARB"), {"model_name_or_path": str(folder_of("llava_next")), "mask_history": True}
    (whole,), (alone,) = shown(row, **settings), shown(chat(*"RB"), **settings)
    (trimmed,) = shown(row, cutoff_len=len(whole.input_ids) - 1, **settings)
    assert (trimmed.input_ids, trimmed.labels) == (alone.input_ids, alone.labels)
    assert [one for one in whole.labels if one >= 0] == [one for one in alone.labels if one >= 0]


def test_a_row_that_the_template_refuses_is_an_error(job, model_with):
    template = "{{ raise_exception('too long') if messages | length > 5 }}" + NUMBERED
    settings = job(rows=[chat(*"QA"), chat(*"QAQAQA")], model_name_or_path=model_with(template))
    assert problems_of(settings) == [(2, "error", "template_refuses")]


def test_todays_date_is_a_fixed_one_and_an_export_is_not_blamed_for_it(shown, model_with, tmp_path):
    folder = model_with("{{ strftime_now('%d %b %Y') if strftime_now is defined }}" + PLAIN)
    assert shown(chat("Q", "A"), model_name_or_path=folder)[0].text.startswith("26 Jul 2024<|user|>")
    family, _ = side_files(folder, tmp_path / "export")
    assert named_differences(tmp_path / "export", family) == []
    assert "strftime_now(" in (tmp_path / "export/chat_template.jinja").read_text()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llava_onevision", {}),
        ("paligemma", {}),
        ("got_ocr2", {}),
        ("qwen3_text", {"template": "qwen3"}),
        ("smollm2_text", {"default_system": "Be brief.", "strip_text": True}),
    ],
)
def test_an_export_writes_the_prompts_of_training(tmp_path, name, settings):
    family, _ = side_files(folder_of(name), tmp_path / "export", **settings)
    assert named_differences(tmp_path / "export", family) == []


@pytest.mark.parametrize(
    ("template", "block", "is_noted"),
    [(None, "", False), ("qwen3", "<think>\n\n</think>\n\n", False), ("qwen", "", True), ("chatml", "", True)],
)
def test_llamafactorys_names_for_text_models(shown, capsys, template, block, is_noted):
    (row,) = shown(chat("Q", "A"), model_name_or_path=str(folder_of("qwen3_text")), template=template)
    assert learned(row) == [block + "A<|im_end|>\n"]
    assert ("template: no effect" in capsys.readouterr().err) == is_noted


def test_what_llamas_template_has_no_form_for(job, tmp_path):
    rows = [chat("Q", "A"), chat("<image>Q", "A", images=[str(toys.noise(tmp_path / "a.png", 40, 40))])]
    settings = job(rows=rows, model_name_or_path=str(folder_of("llama3_text")))
    assert problems_of(settings) == [(2, "error", "unsupported_media")]
    assert "always writes a system turn" in seetune.check(settings, default_system="").refusal


def test_a_first_token_that_starts_each_turn_is_not_doubled_without_a_system_prompt(shown, tmp_path):
    folder = folder_of("smollm2_text")
    (row,) = shown(chat("Q", "A"), model_name_or_path=str(folder), default_system="")
    assert row.spans[0] == ("<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n", False)
    side_files(folder, tmp_path / "saved", default_system="")
    saved = AutoProcessor.from_pretrained(tmp_path / "saved")
    assert (
        saved.apply_chat_template(chat("Q")["messages"], add_generation_prompt=True, tokenize=False) == row.spans[0][0]
    )


def test_a_text_model_without_a_template_is_refused(job, tmp_path):
    folder = shutil.copytree(folder_of("smollm2_text"), tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    assert "chat template is missing" in seetune.check(job(rows=[chat("Q", "A")], model_name_or_path=folder)).refusal


def test_paligemma_takes_one_question_about_images(job, tmp_path):
    images = [str(toys.noise(tmp_path / "a.png", 40, 40))]
    rows = [chat("<image>Q", "A", images=images), chat("<image>Q", "A", "R", "B", images=images), chat("Q", "A")]
    settings = job(rows=rows, model_name_or_path=str(folder_of("paligemma")))
    assert problems_of(settings) == [(2, "error", "turn_order"), (3, "error", "unsupported_media")]
    assert "train_on_prompt" in seetune.check(settings, train_on_prompt=True).refusal


def test_got_ocr_is_asked_only_what_it_knows(job, tmp_path):
    images = [str(toys.noise(tmp_path / "a.png", 40, 40))]
    asked = zip(("OCR: ", "OCR with format", "Read it."), "ABC", strict=True)
    rows = [chat("<image>" + question, answer, images=images) for question, answer in asked]
    settings = job(rows=rows, model_name_or_path=str(folder_of("got_ocr2")))
    questions = [row.text.partition("</img>\n")[2].partition("<|im_end|>")[0] for row in seetune.show(settings)]
    assert questions == [" OCR: ", " OCR with format: ", " OCR: "]
    assert problems_of(settings) == [(3, "warning", "dropped_question")]
