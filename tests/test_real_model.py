"""The real SmolVLM-256M-Instruct, from the hub."""

import json

import pytest
import reference
from harness import log_of
from toys import SMOLVLM
from transformers import AutoProcessor

import seetune
from seetune.commands.digits import digit_in, write_digits


@pytest.fixture
def digits(tmp_path):
    write_digits(tmp_path)
    rows = [json.loads(line) for line in (tmp_path / "train.jsonl").read_text().splitlines()]
    return [row | {"images": [str(tmp_path / row["images"][0])]} for row in rows]


def test_it_learns_and_starts_at_the_stock_models_loss(job, digits):
    rows = [*digits[:2], {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]}]
    settings = job(rows=rows, model_name_or_path=SMOLVLM, image_size=128, learning_rate=1e-3, max_steps=4)
    output = seetune.train(settings).output_dir
    losses = [line["loss"] for line in log_of(output)]
    stock = reference.step_loss(reference.load(SMOLVLM), AutoProcessor.from_pretrained(output), rows)
    assert losses[0] == pytest.approx(stock.item(), rel=1e-4)
    assert losses[-1] < 0.7 * losses[0]


def test_its_tiles_and_template_are_the_stock_processors(job, mixed_rows):
    processor = AutoProcessor.from_pretrained(SMOLVLM)
    shown = seetune.show(job(rows=mixed_rows[:3], model_name_or_path=SMOLVLM, cutoff_len=8192))
    for ours, row in zip(shown, mixed_rows[:3], strict=True):
        inputs, labels = reference.encode(processor, row)
        assert (ours.input_ids, ours.labels) == (inputs["input_ids"][0].tolist(), labels[0].tolist())


def test_the_demos_test_images_are_held_out(digits, tmp_path):
    held_out = {json.loads(line)["images"][0] for line in (tmp_path / "test.jsonl").read_text().splitlines()}
    assert len(held_out) == 100
    assert {str(tmp_path / name) for name in held_out}.isdisjoint(row["images"][0] for row in digits)


@pytest.mark.parametrize(
    ("answer", "digit"),
    [("7", 7), ("It is a Seven.", 7), ("This one is 3.", 3), ("1 or 7", None), ("Someone", None), ("17", 17)],
)
def test_the_demo_counts_a_digit_in_any_wording(answer, digit):
    assert digit_in(answer) == digit


def test_the_demos_steps_on_a_toy(checkpoint, tmp_path, monkeypatch):
    config = seetune.commands.digits.CONFIG.replace(SMOLVLM, str(checkpoint("smolvlm"))).replace(
        "size: 256", "size: 32"
    )
    monkeypatch.setattr(seetune.commands.digits, "CONFIG", config + "max_steps: 2\n")
    assert seetune.demo(tmp_path).test_rows == 100
    assert json.loads((tmp_path / "demo_results.json").read_text()).keys() >= {"accuracy_before", "accuracy_after"}
    assert (tmp_path / "report.html").read_text().count("<img") == 50


def test_the_demo_does_not_replace_a_file_that_was_edited(tmp_path):
    (tmp_path / "digits.yaml").write_text("dataset: mine.jsonl")
    with pytest.raises(seetune.ConfigError, match="would replace .*digits.yaml"):
        seetune.demo(tmp_path)
    assert (tmp_path / "digits.yaml").read_text() == "dataset: mine.jsonl"
