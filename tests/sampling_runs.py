"""Settings and hooks for tests of a stage that samples."""

import json
from contextlib import contextmanager
from pathlib import Path

import arbitrary_rewards
import shared
import toys
from harness import PLAIN_SGD
from watching import before_pass, loop_runs

REWARD = f"{arbitrary_rewards.__file__}:scattered"
GRPO = PLAIN_SGD | {"stage": "grpo", "reward_funcs": REWARD, "num_train_epochs": 1}


def sized_toy(width, layers, vocabulary=None):
    def write(folder):
        config, processor = toys.qwen_parts(
            "qwen2_5_vl", toys.byte_tokenizer(toys.QWEN_SPECIALS), width=width, layers=layers
        )
        config.text_config.vocab_size = vocabulary or config.text_config.vocab_size
        toys.save_checkpoint(folder, config, processor)

    return str(shared.made_once(f"sized-{width}-{layers}-{vocabulary}", write))


def completions_of(folder):
    return list(map(json.loads, Path(folder, "completions.jsonl").read_bytes().splitlines()))


def drawn_tokens(folder):
    return [line["token_ids"] for line in completions_of(folder)]


def samples(batch):
    return batch.answering is not None


@contextmanager
def rows_in_sampling():
    """The number of rows in each pass of the steps' sampling."""
    counts = []
    with before_pass(lambda _, batch: counts.append(len(batch.rows)) if loop_runs() and samples(batch) else None):
        yield counts
