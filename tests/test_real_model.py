"""The real SmolVLM-256M-Instruct, from the hub."""

import json

import pytest
import reference
from harness import ROOT, log_of
from toys import SMOLVLM
from transformers import AutoProcessor

import seetune
from seetune.commands.digits import write_digits


@pytest.fixture
def digits(tmp_path):
    write_digits(tmp_path)
    rows = [json.loads(line) for line in (tmp_path / "train.jsonl").read_text().splitlines()]
    return [row | {"images": [str(tmp_path / row["images"][0])]} for row in rows]


@pytest.mark.full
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


@pytest.mark.full
@pytest.mark.long
@pytest.mark.timeout(1200)
def test_it_learns_the_digits_from_rewards_alone(tmp_path, monkeypatch):
    """The base model is right for 39%, and rewarding any digit gives 62%."""
    monkeypatch.chdir(ROOT)
    write_digits(tmp_path)
    paths = {
        "dataset": tmp_path / "train.jsonl",
        "eval_dataset": tmp_path / "test.jsonl",
        "output_dir": tmp_path / "run",
    }
    output = seetune.train("examples/digit_rewards.yaml", **paths, eval_on_start=False).output_dir
    assert log_of(output)[-1]["eval_reward"] >= 0.75
