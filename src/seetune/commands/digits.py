"""The demo's task. The digits are E. Alpaydin's and C. Kaynak's (UCI, CC BY 4.0), as shipped with scikit-learn."""

import json
import re
from dataclasses import asdict
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from seetune.commands.api import eval as evaluate
from seetune.commands.api import train
from seetune.core.errors import ConfigError, system_failures_explained
from seetune.core.files import check_writable, write_json, write_text
from seetune.core.results import DemoResult

TRAIN_PER_DIGIT, TEST_PER_DIGIT = 32, 10
MARGIN = 8
"""Blank pixels around the 8 by 8 digit. Without them the model sees only a blur."""
QUESTION = "<image>What digit is this?"
LONGEST_ANSWER = 12
WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")

CONFIG = """\
# Train on your own data by changing `dataset`. Paths are relative to where you run `seetune train`.
model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
dataset: {dataset}
output_dir: {output_dir}
overwrite_output_dir: true

image_size: 256  # one small tile per image; remove this for documents and photos
finetuning_type: lora
lora_rank: 8

per_device_train_batch_size: 8
num_train_epochs: 1
learning_rate: 1.0e-3
warmup_steps: 3
logging_steps: 1
save_strategy: "no"
"""
CREDIT = """\
Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak (1998).
UCI Machine Learning Repository, https://doi.org/10.24432/C50P49, CC BY 4.0.
Taken from scikit-learn's copy, inverted, and given a margin.
"""


def digit_in(text: str) -> int | None:
    """The digit that an answer names, in figures or in words. An answer that names several is not right."""
    figures = {int(figure) for figure in re.findall(r"\d+", text)}
    named = figures or {digit for digit, word in enumerate(WORDS) if re.search(rf"\b{word}\b", text.lower())}
    return named.pop() if len(named) == 1 else None


def _write_new(path: Path, text: str) -> None:
    """People go on from the demo by editing its files."""
    if path.exists() and path.read_text("utf-8", "replace") != text:
        raise ConfigError(f"The demo would replace {path}, which has other content. Give the demo another folder.")
    write_text(path, text)


def write_digits(folder: Path) -> None:
    """train.jsonl and test.jsonl, each with as many of every digit, and with no image in both."""
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    by_digit = [order[digits.target[order] == digit] for digit in range(10)]
    splits = {"test": slice(TEST_PER_DIGIT), "train": slice(TEST_PER_DIGIT, TEST_PER_DIGIT + TRAIN_PER_DIGIT)}
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for split, share in splits.items():
        rows = []
        for number in np.sort(np.concatenate([numbers[share] for numbers in by_digit])):
            ink = np.pad(digits.images[number], MARGIN) / 16
            if not (path := folder / f"images/{number}.png").exists():
                Image.fromarray((255 - 255 * ink).round().astype(np.uint8)).save(path)
            messages = [
                {"role": "user", "content": QUESTION},
                {"role": "assistant", "content": str(digits.target[number])},
            ]
            rows.append(json.dumps({"messages": messages, "images": [f"images/{number}.png"]}) + "\n")
        _write_new(folder / f"{split}.jsonl", "".join(rows))
    _write_new(folder / "CREDIT.txt", CREDIT)


@system_failures_explained()
def run_demo(output: Path) -> DemoResult:
    check_writable(output)
    data, config_file = output / "data", output / "digits.yaml"
    write_digits(data)
    paths = {"dataset": [str(data / "train.jsonl")], "output_dir": str(output)}
    text = CONFIG.format(**{key: json.dumps(value, ensure_ascii=False) for key, value in paths.items()})
    _write_new(config_file, text)

    train(config_file)

    evaluated = evaluate(
        output,
        eval_dataset=[str(data / "test.jsonl")],
        loss=False,
        max_new_tokens=LONGEST_ANSWER,
        per_device_eval_batch_size=20,
    )
    before, after = (
        sum(digit_in(answer.predict) == int(answer.label) for answer in answers) / len(answers)
        for answers in (evaluated.base_answers, evaluated.answers)
    )
    result = DemoResult(before, after, len(evaluated.answers))
    write_json(output / "demo_results.json", asdict(result))
    return result
