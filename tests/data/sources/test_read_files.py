"""What the readers give reaches the model, and so do their messages."""

import json
import pickle
import re

import datasets
import pandas as pd
import pytest
from reading import answers
from records import FRAME, ROWS, TEXTS, fault, records, workbook, written

import seetune


def test_the_encoding_reaches_the_rows_and_the_registry(shown, job, tmp_path):
    path = written(tmp_path / "图里.csv", TEXTS["rows.csv"].encode("gbk"))
    assert answers(shown(dataset=path, encoding="gbk"))[0] == "一只猫"
    (problem,) = seetune.check(job(dataset=path)).problems
    assert (problem.file, "line 2 is not utf-8 text" in problem.message) == (str(path), True)

    registered = {"dataset": "cats", "dataset_dir": str(tmp_path)}
    written(tmp_path / "dataset_info.json", '{"cats": {"file_name": "图里.csv"}}'.encode("gbk"))
    assert answers(shown(**registered, encoding="gbk"))[0] == "一只猫"
    (tmp_path / "a.csv").write_text(TEXTS["rows.csv"], "utf-8")
    assert len(shown(dataset=tmp_path / "a.csv", dataset_dir=tmp_path)) == 2
    assert re.search("dataset_info.json is not utf-8.*key encoding", seetune.check(job(**registered)).refusal)
    written(tmp_path / "dataset_info.json", '{"cats": {"file_name": "图里.csv", "encoding": "gbk"}}'.encode("utf-16"))
    assert answers(shown(**registered))[0] == "一只猫"


@pytest.mark.parametrize(("name", "frame"), [("a.json", "[{}]"), ("a.jsonl", "{}")])
def test_numbers_are_learned_as_written(shown, tmp_path, name, frame):
    numbers = ["9.10", "1e3", "1E-7", "0.0000001", "-0.50", "2.5", "7", "12345678901234567890.10"]
    rows = (",\n" if name == "a.json" else "\n").join(f'{{"question": "Q", "answer": {n}}}' for n in numbers)
    path = written(tmp_path / name, frame.format(rows))
    assert answers(shown(dataset=path)) == numbers
    assert pickle.loads(pickle.dumps(records(path)[1]["answer"])) == 1000


def test_nan_is_no_value(shown, tmp_path):
    rows = [{"question": "Q", "answer": "NaN", "image": float("nan")}]
    assert answers(shown(dataset=written(tmp_path / "a.json", json.dumps(rows)))) == ["NaN"]


@pytest.mark.parametrize(
    "outer", [{"dataset_name": "docvqa", "dataset_split": "val"}, {"label": "May"}, {"system": "Be brief."}]
)
def test_rows_under_a_key_are_learned(shown, tmp_path, outer):
    path = written(tmp_path / "a.json", json.dumps(outer | {"data": ROWS}))
    assert answers(shown(dataset=path)) == ["一只猫", 'Say "3"']


def test_a_picture_that_is_a_rows_key_is_never_passed_over(shown, job, tmp_path):
    path = written(tmp_path / "a.json", json.dumps({"a.png": ROWS[0]}))
    assert seetune.check(job(dataset=path)).refusal
    assert shown(dataset=path, columns={"images": "id"})[0].image_grid_thw == [[1, 8, 8]]


def test_a_header_of_other_names_is_shown_with_the_key_that_maps_it(shown, job, tmp_path):
    path = written(tmp_path / "a.csv", "Export of May\nFrage;Antwort\nWas?;Das, ja.\n")
    (problem,) = seetune.check(job(dataset=path)).problems
    assert "['Frage', 'Antwort']; map yours with the key columns" in problem.message
    assert answers(shown(dataset=path, columns={"prompt": "Frage", "response": "Antwort"})) == ["Das, ja."]


def test_a_workbook_as_pandas_writes_it_and_under_a_title(shown, tmp_path):
    FRAME.to_excel(tmp_path / "a.xlsx", index=False)
    assert answers(shown(dataset=tmp_path / "a.xlsx")) == ["一只猫", 'Say "3"']
    path = workbook(tmp_path / "b.xlsx", ["May"], [], [None, "question", "answer"], [], [None, "Q", "A"], [" "])
    assert records(path) == [{"column 1": "", "question": "Q", "answer": "A"}]


def test_one_of_several_sheets_is_named(shown, tmp_path):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as writer:
        pd.DataFrame().to_excel(writer, sheet_name="Empty")
        FRAME[:1].to_excel(writer, sheet_name="May", index=False)
        FRAME[1:].to_excel(writer, sheet_name="June 2", index=False)
    assert f"the sheets ['May', 'June 2']; name each one that you want, as in {path}@May" in fault(path)
    assert answers(shown(dataset=f"{path}@june 2")) == ['Say "3"']
    assert "no sheet 'July'" in fault(path, sheet="July")


def test_a_sheet_without_a_header_is_left_out_by_name(shown, tmp_path, capsys):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as writer:
        pd.DataFrame({"Column": ["question", "answer"]}).to_excel(writer, sheet_name="Remarks")
        FRAME.to_excel(writer, sheet_name="Rows", index=False)
    assert len(shown(dataset=path)) == 2
    assert "the sheets ['Remarks'] are not read" in " ".join(capsys.readouterr().err.split())


def test_a_class_from_the_hub_is_learned_by_name(shown, tmp_path):
    rows = datasets.Dataset.from_dict({"question": ["Q"], "answer": [1]}).cast_column(
        "answer", datasets.ClassLabel(names=["cat", "dog"])
    )
    rows.to_parquet(tmp_path / "repository/train.parquet")
    settings = {"dataset": str(tmp_path / "repository"), "dataset_dir": "ONLINE", "cache_dir": tmp_path / "hub"}
    assert answers(shown(**settings)) == ["dog"]
