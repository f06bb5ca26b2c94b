"""The rows that a folder with splits gives."""

from pathlib import Path

import datasets
import pytest
from harness import json_of
from reading import answers, register
from toys import chat, write_rows

import seetune


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lay_out(names):
    for name in names.split():
        write_rows(Path("set", name), [chat("Q", f"{name} {number}") for number in range(2)])


def test_only_the_files_of_a_saved_set_count(shown):
    def rows(*said):
        return datasets.Dataset.from_list([{"question": "Q", "answer": answer} for answer in said])

    splits = {"train_sft": rows("a", "b"), "validation": rows("c"), "test": rows("d")}
    datasets.DatasetDict(splits).save_to_disk("set")
    datasets.load_from_disk("set").map(lambda row: {"answer": "discarded"})
    assert list(Path("set/train_sft").glob("cache-*.arrow"))
    write_rows(Path("set/train_sft/dump.jsonl"), [chat("Q", "stray")])
    assert answers(shown(dataset="set/train_sft")) == ["a", "b"]
    assert answers(shown(dataset="set")) == ["a", "b", "c"]
    assert answers(shown(dataset="set", eval_dataset="set")) == ["a", "b", "d"]
    next(Path("set/train_sft").glob("data-*.arrow")).unlink()
    with pytest.raises(seetune.ConfigError, match="lists data-00000-of-00001.arrow, which is missing"):
        shown(dataset="set")


def test_a_run_evaluates_the_validation_split_then_and_later(job, tmp_path, monkeypatch, capsys):
    lay_out("train/a.jsonl valid/a.jsonl test/a.jsonl")
    run = seetune.train(job(dataset="set", encoding="gbk", max_steps=1, eval_strategy="epoch")).output_dir
    monkeypatch.chdir(tmp_path / "set/test")
    result = seetune.eval(run, base=False, max_new_tokens=1)
    assert sorted(answer.label for answer in result.answers) == ["valid/a.jsonl 0", "valid/a.jsonl 1"]
    assert result.tuned["loss"] == pytest.approx(json_of(run, "all_results.json")["eval_loss"], rel=1e-4)
    assert result.trained_on == 0
    assert "the run's encoding" not in capsys.readouterr().err
    result = seetune.eval(run, dataset="..", base=False, max_new_tokens=1)
    assert sorted(answer.label for answer in result.answers) == ["test/a.jsonl 0", "test/a.jsonl 1"]
    assert "the run's encoding, gbk" in capsys.readouterr().err


def test_a_split_of_local_files(shown):
    lay_out("train-0.json train-1.json val.json test.json")
    first = ["train-0.json 0", "train-0.json 1", "train-1.json 0"]
    assert answers(shown(**register(Path(), mine={"file_name": "set", "split": "train[:3]"}))) == first
    assert answers(shown(**register(Path(), mine={"file_name": "set/test.json", "split": "train[:1]"}))) == [
        "test.json 0"
    ]
    assert answers(shown(**register(Path(), mine={"file_name": "set", "split": "test"}))) == [
        "test.json 0",
        "test.json 1",
    ]
