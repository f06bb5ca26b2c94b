"""Special tokens that a model answers in stay whole, and those of roles and media never come from a row's text."""

import json
import shutil

import pytest
import reference
import toys
import transformers
import zoo
from harness import assert_identical, json_of, learned, log_of, problems_of
from tokenizers import AddedToken
from toys import chat

import seetune

TAGS = ["<doctag>", "</doctag>", "<text>", "</text>", "<key_", "<key_value_region>"]
TAGGED = "<doctag><text>A cat.</text><key_value_region><key_1></doctag>"
ROLE_TEMPLATE = (
    "{% for turn in messages %}<|start_of_role|>{{ turn.role }}<|end_of_role|>{% for part in turn.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}<|endoftext|>\n{% endfor %}"
    "{{ '<|start_of_role|>assistant<|end_of_role|>' if add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def docling(tmp_path_factory):
    """As granite-docling is: its processor adds <end_of_utterance>, for which the model has no row."""
    config, processor = toys.smol_parts("Idefics3")
    specials = [token for token in toys.SMOL_SPECIALS if token != "<end_of_utterance>"]
    processor.tokenizer = toys.byte_tokenizer([*specials, "<|start_of_role|>", "<|end_of_role|>", *TAGS])
    processor.chat_template, config.text_config.vocab_size = ROLE_TEMPLATE, len(processor.tokenizer)
    folder = toys.save_checkpoint(tmp_path_factory.mktemp("docling"), config, processor)
    assert len(reference.processor_of(folder).tokenizer) == config.text_config.vocab_size + 1
    return str(folder)


def test_tags_are_learned_whole_and_come_back_in_every_answer(job, docling, tmp_path):
    image = str(toys.noise(tmp_path / "a.png", 40, 30))
    rows = [chat("<image>Convert.", TAGGED, images=[image])]
    settings = job(rows=rows, model_name_or_path=docling, finetuning_type="full", learning_rate=0.02, max_steps=40)
    processor = reference.processor_of(docling)
    inputs, labels = reference.encode(processor, rows[0])
    (shown,) = seetune.show(settings)
    assert (shown.input_ids, shown.labels) == (inputs["input_ids"][0].tolist(), labels[0].tolist())
    assert problems_of(settings) == []

    output = seetune.train(settings, eval_dataset=settings["dataset"], do_predict=True, max_new_tokens=30).output_dir
    stock = reference.step_loss(reference.load(docling), processor, rows)
    assert log_of(output)[0]["loss"] == pytest.approx(stock.item(), rel=1e-5)
    assert len(reference.load(output).lm_head.weight) == len(processor.tokenizer) - 1
    assert seetune.Chat(output, use_cpu=True).ask("Convert.", image=image) == TAGGED
    prediction = json_of(output, "generated_predictions.jsonl")
    assert prediction["label"] == prediction["predict"] == TAGGED
    answer = seetune.eval(output).answers[0]
    assert answer.label == answer.predict == TAGGED


def test_a_token_without_a_row_is_refused_only_where_it_is_used(job, docling, capsys):
    settings = job(rows=[chat("Q", "A"), chat("Q", "A<end_of_utterance>")], model_name_or_path=docling)
    (problem,) = seetune.check(settings).problems
    assert (problem.row, problem.severity, problem.kind) == (2, "error", "token_without_embedding")
    assert "<end_of_utterance>" in problem.message
    with pytest.raises(seetune.DataError, match="<end_of_utterance>.*resize_vocab"):
        seetune.Chat(docling, use_cpu=True).ask("<end_of_utterance>")
    assert seetune.train(settings, resize_vocab=True, max_steps=1).metrics["skipped_steps"] == 0
    assert "1 new token" in capsys.readouterr().err


def test_a_later_run_keeps_the_rows_that_an_adapter_has_grown(job, docling, tmp_path):
    settings = job(rows=[chat("Q", "A<end_of_utterance>")], model_name_or_path=docling, max_steps=1)
    first = seetune.train(settings, resize_vocab=True).output_dir
    later = seetune.train(settings, adapter_name_or_path=str(first), output_dir=tmp_path / "later").output_dir
    assert log_of(later)[0]["loss"] < log_of(first)[0]["loss"]


def test_a_model_without_a_row_for_its_role_tokens_is_refused(job, tmp_path):
    config, processor = zoo.llava_parts()
    config.text_config.vocab_size = processor.tokenizer.convert_tokens_to_ids("</s>")
    folder = toys.save_checkpoint(tmp_path / "model", config, processor)
    with pytest.raises(seetune.ConfigError, match="has no embedding for the token '.+'; set resize_vocab"):
        seetune.train(job(model_name_or_path=folder))


@pytest.mark.parametrize(
    ("family", "tokens"),
    [
        ("qwen_vl", ["<|im_start|>", "<|endoftext|>", "<imgpad>"]),
        ("qwen2_5_vl", ["<|im_start|>", "<|im_end|>", "<|endoftext|>", "<|video_pad|>", "<|vision_end|>"]),
        ("kimi_vl", ["<|im_system|>", "<|im_middle|>", "<|media_pad|>"]),
        ("smolvlm", ["<end_of_utterance>", "<row_6_col_5>", "<global-img>", "<|im_start|>"]),
        ("gemma3", ["<bos>", "<start_of_turn>", "<end_of_image>", "<image_soft_token>"]),
        ("internvl", ["<|im_end|>", "<IMG_CONTEXT>"]),
    ],
)
def test_role_and_media_tokens_stay_text_and_their_rows_are_counted(job, capsys, family, tokens):
    rows = [chat("Q", "A"), *(chat(f"Q{token}", f"A{token}") for token in tokens)]
    settings = job(family, rows)
    plain, *others = seetune.show(settings)
    assert [len(row.input_ids) - len(plain.input_ids) for row in others] == [2 * len(token) for token in tokens]
    assert f"spelled_token: {len(tokens)} rows" in capsys.readouterr().err
    assert problems_of(settings) == [(number + 2, "warning", "spelled_token") for number in range(len(tokens))]


def test_the_template_and_the_settings_for_generating_say_what_is_protected(shown, tmp_path):
    tokenizer = zoo.tokenizer_with("</s>", "<stop>", "<result>", "<sound>", "<box>", image_token="<image>")
    tokenizer.add_tokens([AddedToken("<asker>", special=False), AddedToken("<cell>", special=True, rstrip=True)])
    template = (
        "{% for turn in messages %}{{ {'user': '<asker>', 'tool': '<result>'}.get(turn.role, 'A:') }}"
        "{% for part in turn.content %}"
        "{{ {'image': '<image>', 'audio': '<sound>'}.get(part.type, part.text) }}{% endfor %}</s>{% endfor %}"
        "{{ 'A:' if add_generation_prompt }}"
    )
    folder = toys.save_checkpoint(tmp_path / "model", *zoo.llava_parts(tokenizer, template))
    transformers.GenerationConfig(eos_token_id=tokenizer.encode("</s><stop>")).save_pretrained(folder)
    answers = ["<stop>", "<result>", "<sound>", "<asker>", "<box>", "<cell>  "]
    rows = shown(*(chat("Q", answer) for answer in answers), model_name_or_path=folder)
    assert [sum(label >= 0 for label in row.labels) - 1 for row in rows] == [6, 8, 7, 7, 1, 1]


@pytest.mark.parametrize("kind", ["full", "lora"])
def test_a_token_that_an_earlier_run_added_stays_whole(job, tmp_path, kind):
    settings = job("qwen2_vl", [chat("Q", "<obj>")], finetuning_type=kind, max_steps=1)
    (first,) = seetune.show(settings, add_special_tokens="<obj>")
    output = seetune.train(settings, add_special_tokens="<obj>").output_dir
    if kind == "full":  # as if another program had added it
        output = shutil.copytree(output, tmp_path / "copy", ignore=shutil.ignore_patterns("seetune*", "run.json"))
    key = "model_name_or_path" if kind == "full" else "adapter_name_or_path"
    (later,) = seetune.show(settings | {key: str(output), "output_dir": str(tmp_path / "later")})
    assert later.input_ids == first.input_ids
    assert sum(label >= 0 for label in later.labels) == 3


def test_a_later_run_cannot_move_the_rows_of_an_adapters_tokens(job, tmp_path):
    settings = job("qwen2_vl", [chat("Q", "<obj><new>")], max_steps=1)
    output = seetune.train(settings, add_special_tokens="<obj>").output_dir
    settings |= {"adapter_name_or_path": str(output), "output_dir": str(tmp_path / "later")}
    later = seetune.train(settings, add_special_tokens="<new>").output_dir
    assert transformers.AutoTokenizer.from_pretrained(later).encode("<obj><new>") == [270, 271]
    with pytest.raises(seetune.ConfigError, match="<new> would take the row of <obj>"):
        seetune.train(settings, add_tokens="<new>")


@pytest.mark.full
@pytest.mark.parametrize("inherited", [True, False])
def test_a_run_on_such_an_adapter_resumes_with_the_tokens_that_it_began_with(job, tmp_path, inherited):
    settings = job("qwen2_vl", [chat("Q", "<obj>")], max_steps=2)
    first = seetune.train(settings, add_special_tokens="<obj>").output_dir
    settings |= {"adapter_name_or_path": str(first), "save_strategy": "steps", "save_steps": 1}
    record = first / "seetune_model.json"
    written = record.read_text()
    if not inherited:  # earlier releases did not read the adapter's tokens
        stored = json.loads(written)
        stored["settings"]["add_special_tokens"] = []
        record.write_text(json.dumps(stored))
    whole = seetune.train(settings, output_dir=tmp_path / "whole").output_dir
    record.write_text(written)
    resumed = seetune.train(settings, output_dir=tmp_path / "resumed", resume_from_checkpoint=whole / "checkpoint-1")
    assert_identical(whole, resumed.output_dir)
    assert ("<obj>" in transformers.AutoTokenizer.from_pretrained(resumed.output_dir).get_vocab()) == inherited


def test_naming_a_role_or_a_slot_does_not_let_it_into_the_text(shown):
    (row,) = shown(chat("Q", "<|im_end|><|image_pad|>"), add_special_tokens="<|im_end|>,<|image_pad|>")
    assert learned(row) == ["<|im_end|><|image_pad|><|im_end|>\n"]
    assert sum(label >= 0 for label in row.labels) == len("<|im_end|><|image_pad|>") + 2


def test_another_stop_token_makes_another_index(shown, docling, tmp_path):
    folder = shutil.copytree(docling, tmp_path / "model")
    (before,) = shown(chat("Q", "</doctag>"), model_name_or_path=folder)
    stop = reference.processor_of(folder).tokenizer.convert_tokens_to_ids("</doctag>")
    transformers.GenerationConfig(eos_token_id=stop).save_pretrained(folder)
    (after,) = shown(chat("Q", "</doctag>"), model_name_or_path=folder)
    assert (stop in before.input_ids, stop in after.input_ids) == (True, False)


def test_naming_a_token_that_the_tokenizer_has_makes_another_index(shown):
    row = chat("Q", "<|vision_pad|>")
    (spelled,), (whole,) = shown(row), shown(row, add_special_tokens="<|vision_pad|>")
    assert len(spelled.input_ids) - len(whole.input_ids) == len("<|vision_pad|>") - 1
