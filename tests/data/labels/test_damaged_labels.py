"""Damaged label files give a named problem, and never a traceback."""

import json
import random
import re
from pathlib import Path

import pytest
from labelled_sets import WRITERS, picture, picture_bytes, put, read, shard

import seetune
from seetune.config.dialects.llamafactory import resolve
from seetune.core.errors import BadRow

ODD_VALUES = [None, True, "", "x", "\0", "\ud800", "../..", "x" * 5000, -1, 1e308, 10**400, float("nan"), [], [[]], {}]
ODD_WORDS = ["", "nan", "-1", "1e999", "9" * 5000, "0,5", "<", "&", "\0", "\n", "/", "..", "[" * 3000, "*a", "é"]


def write_captions(folder):
    for name in "ab":
        picture(folder / f"{name}.jpg")
        put(folder / f"{name}.txt", "A dog on 2 legs.")


def write_shard(folder):
    labels = {"0.cls": b"1", "0.json": b'{"id": 1}', "0.jpg": picture_bytes(size=(8, 8))}
    shard(folder / "train.tar", labels | {name.replace("0", "1"): content for name, content in labels.items()})
    put(folder / "classnames.txt", "cat\ndog")


def with_an_odd_value(value, draw):
    if not isinstance(value, dict | list) or not value or draw.random() < 0.15:
        return draw.choice(ODD_VALUES)
    key = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if draw.random() < 0.1:
        del value[key]
    else:
        value[key] = with_an_odd_value(value[key], draw)
    return value


def damaged(file, draw):
    content = file.read_bytes()
    size = len(content.rstrip(b"\0"))
    at, way = draw.randrange(size), draw.randrange(6)
    if way == 0:
        return content[:at]
    if way == 1 or file.suffix == ".tar":
        return content[:at] + draw.randbytes(3) + content[at + 3 :]
    if way > 2 and file.suffix in (".json", ".jsonl"):
        return "\n".join(
            json.dumps(with_an_odd_value(json.loads(line), draw)) for line in content.splitlines()
        ).encode()
    word = draw.choice(list(re.finditer(rb"[\w.]+", content)))
    return content[: word.start()] + draw.choice(ODD_WORDS).encode() + content[word.end() :]


def damages(folder, count, seed):
    """Damages one label file at a time, and yields it."""
    draw = random.Random(seed)
    files = sorted(file for file in folder.rglob("*.*") if file.suffix != ".jpg" and "dog_" not in file.name)
    for file in draw.choices(files, k=count):
        sound = file.read_bytes()
        file.write_bytes(damaged(file, draw))
        yield file
        file.write_bytes(sound)


ALL = WRITERS | {"captions": write_captions, "WebDataset": write_shard}


@pytest.mark.parametrize("write", ALL.values(), ids=ALL)
def test_a_reader_names_the_damaged_file(tmp_path, write):
    write(tmp_path)
    named, refusals = 0, []
    for file in damages(tmp_path, 30, seed=19):
        try:
            if not resolve({"model_name_or_path": "m", "dataset": str(tmp_path)})[0].train_sets[0].labels:
                continue  # it is taken for rows, whose readers have such tests of their own
            splits = ["", "@val", "@test"] if write in WRITERS.values() else [""]
            found = [one for split in splits for one in read(f"{tmp_path}{split}")]
        except seetune.SeetuneError as error:
            found, refusals = [], [*refusals, str(error)]
        for row, place, _ in found:
            if isinstance(row, BadRow) and row.kind != "unlabelled":
                named += 1
                # A damaged list of pictures or of classes shows in the files that it leads to.
                is_a_list = file.suffix == ".yaml" or file.parent.name == "Main" or file.name == "classnames.txt"
                assert Path(place) == file or is_a_list
    assert named >= 3
    assert all(str(tmp_path) in refusal for refusal in refusals)


@pytest.mark.parametrize("count", [2, pytest.param(30, marks=pytest.mark.full)])
@pytest.mark.parametrize("write", ALL.values(), ids=ALL)
def test_check_gives_rows_or_a_reason(job, tmp_path, write, count):
    write(tmp_path / "set")
    for _ in damages(tmp_path / "set", count, seed=count):
        result = seetune.check(
            job(
                dataset=str(tmp_path / "set"), eval_dataset=str(tmp_path / "set") + "@val" * (write in WRITERS.values())
            )
        )
        assert result.refusal or all(account.kept for account in result.datasets)
        assert all(problem.file and problem.message for problem in result.problems)
