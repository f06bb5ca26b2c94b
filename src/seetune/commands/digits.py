"""The demo's task. The digits are E. Alpaydin's and C. Kaynak's (UCI, CC BY 4.0), as shipped with scikit-learn."""

import json
import re
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from seetune.core.errors import ConfigError
from seetune.core.files import write_text

TRAIN_PER_DIGIT, TEST_PER_DIGIT = 32, 10
MARGIN = 8
"""Blank pixels around the 8 by 8 digit. Without them the model sees only a blur."""
QUESTION = "<image>What digit is this?"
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


def write_new(path: Path, text: str) -> None:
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
        write_new(folder / f"{split}.jsonl", "".join(rows))
    write_new(folder / "CREDIT.txt", CREDIT)
