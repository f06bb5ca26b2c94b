"""Rows, and what seetune reads from them, for the tests of data."""

import json

from harness import learned
from toys import chat

import seetune
from seetune.config.dialects.llamafactory import resolve
from seetune.data.corpus import Corpus
from seetune.families import load_family

QA = {"question": "What is it?", "answer": "A cat."}
ONE_PICTURE = [[1, 8, 8]]


def picture_row(name):
    return chat("<image>", "A", images=[str(name)])


def register(folder, **entries):
    (folder / "dataset_info.json").write_text(json.dumps(entries))
    return {"dataset": ",".join(entries), "dataset_dir": str(folder)}


def corpus_of(settings, family=None):
    config = resolve(settings)[0]
    return Corpus(config, family or load_family(config, lambda _: None), lambda _: None, language_trains=True)


def asked(row):
    return row.text.partition("user\n")[2].partition("<|im_end|>")[0].replace("<|image_pad|>", "")


def answers(rows):
    return [learned(row)[0].removesuffix("<|im_end|>\n") for row in rows]


def only_error(settings):
    result = seetune.check(settings)
    (problem,) = [problem for problem in result.problems if problem.severity == "error"]
    assert result.refusal
    return problem
