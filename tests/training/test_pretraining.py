"""`stage: pt`: the update against the stock model's own loss, the layouts of texts, and how long ones are split."""

import json
import math
import re
import shutil

import pytest
import reference
import torch
import toys
import transformers
from factors import in_turn, tiers
from harness import (
    ALL_FULL,
    assert_identical,
    assert_matches_reference,
    command,
    log_of,
    modes,
    problems_of,
)
from PIL import Image
from preferences import said
from ranks import ENGINES, train_on
from served import serving
from tokenizers.processors import TemplateProcessing
from toys import FAMILIES, chat

import seetune

LORA = modes("frozen", "full", "lora")
TEXTS = [{"text": f"Text {n}: " + "a tale of two cities, é. " * n} for n in range(6)]
CUTOFF = 48


def losses_of(result):
    return [line["loss"] for line in log_of(result.output_dir) if "loss" in line]


def swift(text, **fields):
    return {"messages": [said(text)], **fields}


@pytest.fixture
def texts(tmp_path):
    a, b = (str(toys.noise(tmp_path / name, 60, 90)) for name in ("a.png", "b.png"))
    pictured = swift("<image>is a puppy, and <image>is not.", images=[a, b]), swift("See <image>", images=[b])
    return [pictured[0], swift("Only words."), pictured[1], *(swift(row["text"]) for row in TEXTS[:4])]


def end_of(tokenizer):
    """Most toys' tokenizers name no end token, so the one that ends an answer stands in."""
    ends = "<|im_end|>", "<end_of_turn>", "<end_of_utterance>", "</s>"
    return tokenizer.eos_token or next(one for one in ends if one in tokenizer.get_vocab())


def stock_loss(model, processor, rows):
    """The stock model's mean loss on all tokens but the first and those that stand for pictures."""
    tokenizer, total, count = processor.tokenizer, 0, 0
    is_qwen = "<|vision_start|>" in tokenizer.get_vocab()
    slot = f"<|vision_start|>{processor.image_token}<|vision_end|>" if is_qwen else processor.image_token
    if re.search(
        rf"{re.escape(str(slot))}(\n|\\n)", processor.chat_template or ""
    ):  # as LLaVA's and InternVL's write it
        slot += "\n"
    end = end_of(tokenizer)
    for row in rows:
        text, images = row["messages"][0]["content"], [Image.open(path) for path in row.get("images", ())]
        text = text.replace("<image>", str(slot)) + end
        inputs = processor(text=[text], images=images or None, return_tensors="pt")
        ids = inputs["input_ids"][0]
        marks = [number for number in tokenizer.added_tokens_decoder if number != tokenizer.convert_tokens_to_ids(end)]
        learned = ~torch.isin(ids[1:], torch.tensor(marks))
        logits = model(**inputs, use_cache=False).logits[0, :-1]
        total = total + torch.nn.functional.cross_entropy(logits[learned], ids[1:][learned], reduction="sum")
        count += int(learned.sum())
    return total / count


def base_model(folder, with_start):
    """A text model without a chat template."""
    tokenizer = toys.byte_tokenizer(["<s>", "</s>"])
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    if with_start:
        starts = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)])
        tokenizer.backend_tokenizer.post_processor = starts
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes, **ends))
    for part in (toys.stirred(model), tokenizer):
        part.save_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    ("engine", "choice"),
    tiers(quick=[("alone", "lora"), ("fsdp3", "full")], full=[("alone", "full"), *in_turn(ENGINES, ("lora", "full"))]),
)
def test_the_update_is_the_stock_one(job, texts, engine, choice):
    """On two ranks, one of them has only text in each step."""
    settings = job(rows=texts, stage="pt", packing=False, **(ALL_FULL if choice == "full" else LORA))
    settings |= {} if engine == "alone" else ENGINES[engine] | {"per_device_train_batch_size": 1}
    run = seetune.train if engine == "alone" else train_on(2)
    assert_matches_reference(settings, texts, run, step_rows=2, loss_of=stock_loss)


@pytest.mark.parametrize(
    "family", tiers(quick=["gemma3"], full=[one for one in FAMILIES if one not in ("qwen_vl", "kimi_vl")])
)
def test_every_family_that_transformers_has(job, texts, family):
    assert_matches_reference(job(family, texts, stage="pt", packing=False, **LORA), texts, loss_of=stock_loss)


class TestLongTexts:
    @pytest.mark.parametrize("with_start", [False, True])
    def test_each_token_is_a_target_once(self, job, tmp_path, with_start):
        tokenizer = base_model(tmp_path / "base", with_start)
        rows = [{"text": "".join(chr(97 + n % 26) for n in range(length))} for length in range(1, 12)]
        for cutoff in (2, 5):
            settings = job(rows=rows, stage="pt", model_name_or_path=tmp_path / "base", cutoff_len=cutoff)
            pieces = list(seetune.show(settings))
            assert max(len(piece.input_ids) for piece in pieces) == cutoff
            for number, row in enumerate(rows, start=1):
                own, ids = [one for one in pieces if one.row == number], tokenizer(row["text"] + "</s>").input_ids
                assert [label for piece in own for label in piece.labels if label >= 0] == ids[1:]
                leads = [ids[0]] * len(own) if with_start else ids[: -1 : cutoff - 1]
                assert [piece.input_ids[0] for piece in own] == leads

    def test_packing_is_on_and_loses_nothing(self, job, capsys):
        settings = job(rows=TEXTS, stage="pt", cutoff_len=CUTOFF, num_train_epochs=1, per_device_train_batch_size=1)
        pieces = list(seetune.show(settings))
        packed = seetune.train(settings)
        assert "a long text is split, and no token is dropped" in " ".join(capsys.readouterr().err.split())
        packs = len(losses_of(packed))
        single = seetune.train(settings, packing=False, overwrite_output_dir=True)
        tokens = sum(len(piece.input_ids) for piece in pieces)
        assert packed.metrics["num_input_tokens_seen"] == single.metrics["num_input_tokens_seen"] == tokens
        assert math.ceil(tokens / CUTOFF) <= packs < len(pieces) == len(losses_of(single))

    def test_a_text_counts_as_one_row_and_stays_on_one_side(self, job):
        settings = job(rows=TEXTS[::-1], stage="pt", cutoff_len=CUTOFF, max_samples=4, val_size=1)
        whole = [
            piece for piece in seetune.show(job(rows=TEXTS[::-1], stage="pt", cutoff_len=CUTOFF)) if piece.row <= 4
        ]
        assert list(seetune.show(settings)) == whole
        checked = seetune.check(settings)
        (account,) = checked.datasets
        assert (account.read, account.kept, account.held_out, checked.problems) == (6, 4, 1, [])
        trained = seetune.train(settings, num_train_epochs=1).metrics["num_input_tokens_seen"]
        by_row = [sum(len(piece.input_ids) for piece in whole if piece.row == row) for row in range(1, 5)]
        assert sum(by_row) - trained in by_row

    def test_one_with_media_is_refused_and_not_cut(self, job, texts):
        rows = [texts[2] | {"messages": [said("<image>" + "x" * 100)]}, TEXTS[5]]
        assert problems_of(job(rows=rows, stage="pt", cutoff_len=CUTOFF)) == [(1, "error", "overlong_with_media")]

    @pytest.mark.full
    def test_a_resume_is_exact(self, job, tmp_path):
        settings = job(rows=TEXTS, stage="pt", cutoff_len=CUTOFF, per_device_train_batch_size=2, max_steps=6)
        whole = seetune.train(settings := settings | {"save_strategy": "steps", "save_steps": 3}).output_dir
        again = seetune.train(settings, resume_from_checkpoint=whole / "checkpoint-3", output_dir=tmp_path / "again")
        assert_identical(again.output_dir, whole)


def test_a_base_model_without_a_template_from_training_to_export(job, tmp_path):
    tokenizer = base_model(base := tmp_path / "base", with_start=True)
    settings = job(rows=TEXTS, stage="pt", model_name_or_path=base, cutoff_len=CUTOFF, max_steps=2, learning_rate=0.01)
    result = seetune.train(settings, eval_dataset=settings["dataset"], metric_for_best_model="perplexity")
    exported = tmp_path / "exported"
    seetune.export(result.output_dir, to=exported)

    def perplexity(folder):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        sums = []
        for piece in seetune.show(settings):
            ids = torch.tensor([piece.input_ids])
            sums.append((model(ids, labels=ids).loss.item() * (ids.numel() - 1), ids.numel() - 1))
        return math.exp(sum(loss for loss, _ in sums) / sum(count for _, count in sums))

    evaluated = seetune.eval(result.output_dir)
    found = [result.metrics["eval_perplexity"], evaluated.tuned["perplexity"], evaluated.base["perplexity"]]
    assert found == pytest.approx([perplexity(exported), perplexity(exported), perplexity(base)], rel=1e-4)
    assert (evaluated.answers, found[1] < found[2]) == ([], True)
    printed = command("eval", result.output_dir).stdout
    assert "Perplexity" in printed
    assert "6 rows, 6 of which the model was trained on" in " ".join(printed.split())

    model = transformers.AutoModelForCausalLM.from_pretrained(exported, dtype=torch.float32)
    prompt = tokenizer("Text 3:", return_tensors="pt").input_ids
    continued = tokenizer.decode(model.generate(prompt, max_new_tokens=4)[0, prompt.numel() :])
    for folder in (result.output_dir, exported):
        assert seetune.chat(folder, "Text 3:", max_new_tokens=4) == continued.strip()
    toys.write_rows(tmp_path / "asked.jsonl", [{"prompt": "Text 3:"}])
    seetune.predict(result.output_dir, input=tmp_path / "asked.jsonl", to=tmp_path / "said.jsonl", max_new_tokens=4)
    assert json.loads((tmp_path / "said.jsonl").read_text())["predict"] == continued.strip()
    with pytest.raises(seetune.ConfigError, match="pre-trained without a chat template"):
        seetune.train(job(rows=[chat("Q", "A")], model_name_or_path=exported, output_dir=tmp_path / "sft"))
    with pytest.raises(seetune.ConfigError, match="texts that ask nothing"):
        seetune.audit(result.output_dir)


@pytest.mark.parametrize("family", tiers(quick=["qwen2_5_vl"], full=["smolvlm", "llava", "gemma3"]))
def test_a_vision_model_without_a_template(job, texts, checkpoint, tmp_path, family):
    base = shutil.copytree(checkpoint(family), tmp_path / "base", ignore=shutil.ignore_patterns("chat_template.*"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.eos_token = end_of(tokenizer)
    tokenizer.save_pretrained(base)
    settings = job(rows=texts, stage="pt", model_name_or_path=base, max_steps=1)
    wanted = stock_loss(reference.load(base), reference.processor_of(base), texts).item()
    assert seetune.train(settings).metrics["train_loss"] == pytest.approx(wanted, rel=1e-5)


@pytest.mark.full
def test_a_pre_trained_base_model_is_served_converted_and_tuned_on_conversations(job, tmp_path):
    base_model(base := tmp_path / "base", with_start=True)
    output = seetune.train(job(rows=TEXTS, stage="pt", model_name_or_path=base, max_steps=1)).output_dir
    with serving(output) as server:
        client, asked = server.client(), [{"role": "user", "content": "Text 3:"}]
        answer = client.chat.completions.create(model=client.models.list().data[0].id, messages=asked, max_tokens=4)
    assert answer.choices[0].message.content.strip() == seetune.chat(output, "Text 3:", max_new_tokens=4)

    converted = seetune.export(output, to=tmp_path / "converted", format="gguf").folder
    assert b"Plain text without roles" in (converted / "model.gguf").read_bytes()

    exported = seetune.export(output, to=tmp_path / "exported").folder
    turns = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    (exported / "chat_template.jinja").write_text(turns + "{% if add_generation_prompt %}<s>assistant\n{% endif %}")
    settings = job(rows=[chat("Q", "A")], model_name_or_path=exported, output_dir=tmp_path / "sft", max_steps=1)
    assert next(seetune.show(settings)).text == "<s>user\nQ</s><s>assistant\nA</s>"
    assert len(losses_of(seetune.train(settings))) == 1


def test_eval_draws_whole_texts_and_compare_asks_for_no_second_evaluation(job):
    settings = job(rows=TEXTS[4:], stage="pt", cutoff_len=CUTOFF, max_steps=1)
    output = seetune.train(settings, eval_dataset=settings["dataset"]).output_dir
    drawn, both = (seetune.eval(output, rows=rows, base=False) for rows in (1, 2))
    compared = seetune.compare(output, output / ".." / output.name)
    assert (compared.commands, "is on texts" in compared.warnings[0]) == ([], True)
    assert (drawn.texts, both.texts) == (1, 2)
    assert both.tuned == seetune.eval(output, base=False).tuned


@pytest.mark.full
def test_a_pre_trained_model_is_scored_on_questions(job, tmp_path):
    output = seetune.train(job(rows=TEXTS, stage="pt", max_steps=1)).output_dir
    questions = toys.write_rows(tmp_path / "questions.jsonl", [chat("Q", "A"), chat("R", "B")])
    evaluated = seetune.eval(output, stage="sft", eval_dataset=questions, max_new_tokens=2)
    assert sorted(answer.label for answer in evaluated.answers) == ["A", "B"]


class TestTextsInFiles:
    def test_every_layout_gives_the_same(self, shown):
        text = ' [1] An <image> tag, a <bbox>, <img>a.png</img> and\n"quotes" '
        layouts = [{"text": text, "url": "page"}, {"Content": text}, {"prompt": text}, {"response": text}, swift(text)]
        rows = shown(*layouts, stage="pt")
        assert [row.text for row in rows] == [text + "<|im_end|>"] * len(layouts)
        assert [row.labels[1:] for row in rows] == [row.input_ids[1:] for row in rows]

    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
    def test_a_text_file_has_a_text_on_each_line(self, job, tmp_path, encoding):
        (tmp_path / "wiki.txt").write_bytes('question,answer\r\n\r\n  "Él said\r\n \r\nlast'.encode(encoding))
        entry = {"file_name": "wiki.txt", "columns": {"prompt": "text"}}
        (tmp_path / "dataset_info.json").write_text(json.dumps({"wiki": entry}))
        for dataset in ("wiki", tmp_path / "wiki.txt"):
            rows = seetune.show(job(stage="pt", dataset=dataset, dataset_dir=tmp_path))
            assert [row.text.removesuffix("<|im_end|>") for row in rows] == ["question,answer", '  "Él said', "last"]

    def test_a_table_with_one_column(self, job, tmp_path):
        (tmp_path / "texts.csv").write_text('text\n"One, two\nthree"\nFour; five\n')
        rows = seetune.show(job(stage="pt", dataset=tmp_path / "texts.csv"))
        assert [row.text.removesuffix("<|im_end|>") for row in rows] == ["One, two\nthree", "Four; five"]

    def test_nothing_is_dropped_in_silence(self, job, texts):
        picture = texts[2]["images"][0]
        rows = [
            {"text": "Fine"},
            chat("Q", "A"),
            {"instruction": "Q", "output": "A"},
            {"body": "Words"},
            {"text": " "},
            {"text": "A puppy", "thumbnail": picture},
            swift("<image>and no other", images=[picture, picture]),
            {"text": "A puppy", "image": picture},
            {"text": "The end<|im_end|>is spelled"},
        ]
        assert problems_of(job(rows=rows, stage="pt")) == [
            *((row, "error", "not_a_text") for row in (2, 3)),
            (4, "error", "unknown_format"),
            (5, "warning", "empty_text"),
            (6, "error", "unread_media"),
            (7, "error", "placeholder_count"),
            (8, "warning", "placeholder_added"),
            (9, "warning", "spelled_token"),
        ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"predict_with_generate": True}, "predict_with_generate does not go with stage: pt"),
        ({"do_predict": True}, "do_predict does not go with stage: pt"),
        ({"metric_for_best_model": "exact_match"}, "this run has no 'eval_exact_match'"),
    ],
)
def test_what_is_refused(job, settings, message):
    with pytest.raises(seetune.ConfigError, match=re.escape(message)):
        seetune.train(job(rows=TEXTS, stage="pt", val_size=1) | settings)
