"""Files as other programs write them give the records that their authors meant."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
from contextlib import contextmanager
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from zipfile import ZipFile

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl.drawing.image import Image as SheetPicture
from PIL import Image
from records import FRAME, ROWS, TEXTS, fault, records, workbook, written

import seetune
from seetune.config.dialects.arguments import merge
from seetune.config.dialects.llamafactory import resolve


class TestEncodings:
    @pytest.mark.parametrize("name", TEXTS)
    @pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be"])
    def test_a_byte_order_mark_wins(self, tmp_path, name, codec):
        assert records(written(tmp_path / name, f"\ufeff{TEXTS[name]}".encode(codec)), encoding="gbk") == ROWS

    @pytest.mark.parametrize("name", TEXTS)
    @pytest.mark.parametrize("codec", ["gbk", "utf-16-le"])
    def test_without_one_the_key_decides(self, tmp_path, name, codec):
        path = written(tmp_path / name, TEXTS[name].encode(codec))
        assert records(path, encoding=codec) == ROWS
        message = records(path)[0].message
        assert "is not utf-8 text; name the file's encoding with the key encoding" in message
        assert "\\x" not in message

    @pytest.mark.parametrize(
        ("names", "codec", "text"),
        [
            ("GBK gb2312 GB18030 cp936 936", "gbk", "镕猫"),
            ("cp1252 Windows-1252 1252 latin1", "cp1252", "café €"),
            ("UTF8 utf_8 utf-8-sig", "utf-8", "é猫"),
            ("Shift-JIS cp932 sjis", "cp932", "①猫"),
            ("mac_roman macintosh", "mac-roman", "café"),
        ],
    )
    def test_usual_spellings(self, tmp_path, names, codec, text):
        path = written(tmp_path / "a.csv", f"question,answer\nQ,{text}".encode(codec))
        assert {records(path, encoding=name)[0]["answer"] for name in names.split()} == {text}

    @pytest.mark.parametrize("name", ["ANSI", "hex", "国标"])
    def test_an_unknown_name_is_refused(self, name):
        with pytest.raises(seetune.ConfigError, match=f"encoding: '{name}' is not allowed.*gbk in China"):
            resolve({"model_name_or_path": "m", "dataset": "d", "encoding": name})

    def test_one_damaged_line_leaves_the_others(self, tmp_path):
        first, bad, last = records(written(tmp_path / "a.jsonl", b'{"answer": "a"}\n{"answer": "\xff"}\n{"answer": 1}'))
        assert (first, bad.kind, bad.message[:6], last) == ({"answer": "a"}, "invalid_json", "line 2", {"answer": 1})

    def test_settings_as_notepad_saves_unicode(self, tmp_path):
        stage = written(tmp_path / "ds.json", '{"zero_optimization": {"stage": 2}}'.encode("utf-16"))
        lines = f"model_name_or_path: m\r\ndefault_system: 你好\r\ndeepspeed: {stage}\r\n"
        config, _ = resolve(merge(written(tmp_path / "run.yaml", lines.encode("utf-16")), {}), needs_data=False)
        assert (config.prompt.default_system, config.hardware.zero_stage) == ("你好", 2)


@contextmanager
def short_reads(most):
    """Files give at most that many bytes at a time, so that a reader's chunks end anywhere."""
    cut, plain = [], Path.open

    class Slow(io.BufferedReader):
        def read(self, size=-1):
            cut.append(size > most)
            return super().read(min(size, most))

    def opened(path, mode="r", *arguments, **options):
        return Slow(io.FileIO(path)) if mode == "rb" else plain(path, mode, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "open", opened)
        yield
    assert any(cut)


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("end", ["\r", "\r\n"])
def test_line_ends(tmp_path, name, end):
    with short_reads(5):
        rows = records(written(tmp_path / name, TEXTS[name].replace("\r", "").replace("\n", end)))
    assert [row["answer"] for row in rows] == ["一只猫", 'Say "3"']


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(
    ("suffix", "pack"),
    [("gz", gzip.compress), ("bz2", bz2.compress), ("XZ", lzma.compress), ("zst", lambda b: pa.compress(b, "zstd"))],
)
def test_compressed_files_whole_and_cut(tmp_path, name, suffix, pack):
    packed = bytes(pack(TEXTS[name].encode()))
    assert records(written(tmp_path / f"{name}.{suffix}", packed)) == ROWS
    assert records(written(tmp_path / f"{name}.{suffix}", packed[:-6]))[-1].kind == "unreadable_file"


class TestJson:
    @pytest.mark.parametrize("orient", ["records", "columns", "index", "table"])
    @pytest.mark.parametrize(("name", "indent"), [("a.json", 0), ("a.jsonl", 2)])
    def test_as_pandas_writes_it(self, tmp_path, orient, name, indent):
        FRAME.to_json(tmp_path / name, orient=orient, indent=indent)
        assert [{key: row[key] for key in FRAME} for row in records(tmp_path / name)] == ROWS

    def test_an_array_on_one_line_of_jsonl(self, tmp_path):
        assert records(written(tmp_path / "a.jsonl", json.dumps(ROWS) + "\n")) == ROWS

    def test_ids_and_the_keys_beside_the_rows_become_fields(self, tmp_path):
        keyed = {"a.png": ROWS[0], "b": ROWS[1] | {"id": 7}}
        assert records(written(tmp_path / "a.json", json.dumps(keyed))) == [
            ROWS[0] | {"id": "a.png"},
            ROWS[1] | {"id": 7, "key": "b"},
        ]
        wrapped = {"licenses": [{"name": "CC"}], "data": ROWS, "version": 1}
        beside = {"licenses": "...", "version": 1}
        assert records(written(tmp_path / "a.json", json.dumps(wrapped))) == [row | beside for row in ROWS]

    @pytest.mark.parametrize(
        "row", [{"notes": ROWS, "question": "Q", "answer": "A"}, {"images": [{"path": "a"}], "q": "Q"}]
    )
    def test_one_row_stays_one(self, tmp_path, row):
        assert records(written(tmp_path / "a.json", json.dumps(row))) == [row]

    def test_the_limits_are_those_of_a_row_and_not_of_the_object_around_it(self, tmp_path):
        wrapped = {"data": [{"question": "Q", "answer": [0] * 1000}] * 1200}
        assert records(written(tmp_path / "a.json", json.dumps(wrapped))) == wrapped["data"]

    @pytest.mark.parametrize(
        ("content", "cause"),
        [
            (json.dumps({"train": ROWS, "test": ROWS}), "each of the keys ['train', 'test']"),
            (json.dumps({"images": [{"id": 1}], "annotations": [{"id": 1}], "categories": []}), "COCO annotations"),
            (json.dumps({"shapes": [{"label": "a"}], "imagePath": "a.png"}), "LabelMe annotations"),
            ('[\n{"question": "Q"},\n{"question": \'Q\'}]', "line 3 is not JSON"),
            ('[{"question": "Q"}', "ends in the middle"),
        ],
    )
    def test_what_is_no_rows_is_named(self, tmp_path, content, cause):
        assert cause in fault(written(tmp_path / "a.json", content))

    single = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
    values = st.recursive(single, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8)

    @given(st.lists(values), st.integers(1, 9), st.booleans())
    def test_chunks_may_end_anywhere(self, tmp_path_factory, rows, size, escaped):
        path = written(tmp_path_factory.getbasetemp() / "drawn.json", json.dumps(rows, ensure_ascii=escaped))
        with short_reads(size):
            assert records(path) == rows


class TestCsv:
    def test_no_cell_is_lost_to_a_repeated_or_empty_name(self, tmp_path):
        path = written(tmp_path / "a.csv", ",question,answer,note,Note,\n0,Q,A,x,y,z\n")
        assert list(records(path)[0].items()) == [
            *(("column 1", "0"), ("question", "Q"), ("answer", "A")),
            *(("note", "x"), ("Note column 5", "y"), ("column 6", "z")),
        ]
        assert "two columns are named 'Answer'" in fault(written(path, "question,answer,Answer\nQ,A,B\n"))

    def test_files_that_were_joined(self, tmp_path):
        assert records(written(tmp_path / "a.csv", f"\ufeff{TEXTS['rows.csv']}" * 2)) == ROWS * 2

    def test_a_name_that_is_wrapped_in_its_cell(self, tmp_path):
        with (tmp_path / "a.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["seen\nby", "question", "answer"], ["me", "Q", "A"]])
        assert records(tmp_path / "a.csv") == [{"seen\nby": "me", "question": "Q", "answer": "A"}]


def with_xml_changed(path, changes):
    with ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with ZipFile(path, "w") as archive:
        for name, content in members.items():
            for old, new in changes.items():
                content = re.sub(old, new, content)
            archive.writestr(name, content)
    return path


class TestWorkbooks:
    HEADER = ("question", "answer")

    CELLS = (
        *((7, "General", "7"), (7.0, "General", "7"), (0.1 + 0.2, "General", "0.3"), (1e-7, "General", "0.0000001")),
        *((9.1, "0.00", "9.10"), (2.675, "0.00", "2.68"), (1.5, "0.0#", "1.5"), (42, "00000", "00042"), (3, "@", "3")),
        *((0.125, "0.0%", "12.5%"), (0.07, "0%", "7%"), (12345, "0.00E+00", "1.23E+04"), (-4, "0.0", "-4.0")),
        *((1200, '"$"#,##0.00', "$1,200.00"), (5, "#,##0.00\\ [$€-407]", "5.00 €"), (3, 'General" kg"', "3 kg")),
        *((-5, "#,##0_);[Red](#,##0)", "(5)"), (5, '_($* #,##0.00_);_($* (#,##0.00);_($* "-"??_)', "$5.00")),
        *((0.5, "# ?/?", "0.5"), (1234567, "#,##0,", "1234567"), (True, "General", "TRUE")),
        *((date(2024, 2, 1), "mm-dd-yy", "2024-02-01"), (time(9, 5), "h:mm", "09:05")),
        (datetime(2024, 2, 1, 9, 5, 7), "yyyy-mm-dd h:mm:ss", "2024-02-01 09:05:07"),
        *((timedelta(hours=30), "[h]:mm:ss", "30:00:00"), ("a_x000D_\nb", "General", "a\r\nb")),
    )

    def test_a_cell_is_what_it_shows(self, tmp_path):
        def format_cells(sheet):
            for cell, (_, number_format, _) in zip(sheet["B"][1:], self.CELLS, strict=True):
                cell.number_format = number_format

        path = workbook(tmp_path / "a.xlsx", self.HEADER, *(("Q", c[0]) for c in self.CELLS), change=format_cells)
        assert [row["answer"] for row in records(path)] == [text for *_, text in self.CELLS]

    def test_a_merged_cell_stands_in_each_of_its_rows(self, tmp_path):
        rows = [(*self.HEADER, "image"), ("Q", "A", "a.png"), ("Q", "B"), (), ("Q", "C")]
        path = workbook(tmp_path / "a.xlsx", *rows, change=lambda sheet: sheet.merge_cells("C2:C4"))
        assert [row.get("image", "") for row in records(path)] == ["a.png", "a.png", ""]

    def test_formulas_and_errors(self, tmp_path):
        path = workbook(tmp_path / "a.xlsx", (*self.HEADER, "sum"), ("Q", "=1+1"), ("Q", "#N/A"), ("Q", "A", "=2+2"))
        formula, error, unused = records(path)
        assert formula.message.startswith("the cell B2 is a formula without a result")
        assert error.message.startswith("the cell B3 holds the error #N/A")
        assert unused["answer"] == "A"
        result = rb"(<f>1\+1</f>)<v[^>]*>[0-9]?(</v>)?"
        assert "without a result" in records(with_xml_changed(path, {result: rb"\1<v>0</v>"}))[0].message
        assert records(with_xml_changed(path, {b'fullCalcOnLoad="1"': b""}))[0]["answer"] == "0"
        assert records(with_xml_changed(path, {result: rb"\1<v>2</v>"}))[0]["answer"] == "2"

    def test_a_wrong_size_in_the_sheet_loses_no_row(self, tmp_path):
        FRAME.to_excel(path := tmp_path / "a.xlsx", index=False)
        assert records(with_xml_changed(path, {b'ref="A1:B3"': b'ref="A1:A1"'})) == ROWS

    def test_what_cannot_be_read_is_named(self, tmp_path):
        Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
        picture = SheetPicture(tmp_path / "a.png")
        path = workbook(tmp_path / "a.xlsx", self.HEADER, ("Q", "A"), change=lambda s: s.add_image(picture, "C2"))
        assert "embedded pictures" in fault(path)
        assert "is damaged" in fault(with_xml_changed(workbook(path, self.HEADER), {b"</sheetData>": b""}))
        with ZipFile(path, "a") as archive:
            archive.writestr("large", "")
            archive.getinfo("large").file_size = 2**31
        assert "above the limit" in fault(path)
        assert "no workbook" in fault(written(path, "question,answer"))

    @given(st.floats(0, 1), st.binary(max_size=3), st.booleans())
    def test_damage_is_never_a_crash(self, tmp_path_factory, where, inserted, in_xml):
        def damaged(content):
            start = int(where * len(content))
            return content[:start] + inserted + content[start + 2 :]

        FRAME.to_excel(path := tmp_path_factory.getbasetemp() / "drawn.xlsx", index=False)
        if in_xml:
            with_xml_changed(path, {rb"(?s)<sheetData>.*": lambda found: damaged(found[0])})
        else:
            written(path, damaged(path.read_bytes()))
        assert 1 <= len(records(path)) <= 3


class TestArrow:
    CLASSES = datasets.ClassLabel(names=["cat", "dog"])

    @pytest.fixture
    def labelled(self):
        features = {"answer": self.CLASSES, "all": [self.CLASSES], "objects": [{"kind": self.CLASSES}]}
        columns = {"answer": [1, -1], "all": [[0, 1], None], "objects": [[{"kind": 0}], []]}
        return datasets.Dataset.from_dict(columns, datasets.Features(features))

    NAMED = (
        {"answer": "dog", "all": ["cat", "dog"], "objects": [{"kind": "cat"}]},
        {"answer": None, "all": None, "objects": []},
    )

    def test_a_class_is_its_name(self, labelled, tmp_path):
        labelled.to_parquet(tmp_path / "a.parquet")
        labelled.save_to_disk(tmp_path / "saved")
        for path in (tmp_path / "a.parquet", next((tmp_path / "saved").glob("*.arrow"))):
            assert tuple(records(path)) == self.NAMED

    def test_as_older_releases_describe_a_list_of_objects(self, tmp_path):
        kinds = {"_type": "Sequence", "feature": {"kind": {"_type": "ClassLabel", "names": ["cat", "dog"]}}}
        metadata = {"huggingface": json.dumps({"info": {"features": {"objects": kinds}}})}
        table = pa.table({"objects": [{"kind": [1, 0]}, {"kind": [2]}]}, metadata=metadata)
        pq.write_table(table, tmp_path / "a.parquet")
        good, bad = records(tmp_path / "a.parquet")
        assert (good, bad.message[:22]) == ({"objects": {"kind": ["dog", "cat"]}}, "the class 2 is none of")

    def test_other_types_keep_their_meaning(self, tmp_path):
        columns = {
            "single": pa.array([[9.1, None]], pa.list_(pa.float32())),
            "half": pa.array(np.array([0.1], np.float16)),
            "price": [Decimal("9.10")],
            "day": [datetime(2024, 2, 1)],
            "map": pa.array([[("total", 0.3)]], pa.map_(pa.string(), pa.float32())),
        }
        pq.write_table(pa.table(columns), tmp_path / "a.parquet")
        wanted = "[{'single': [9.1, None], 'half': 0.1, 'price': 9.10, 'day': '2024-02-01', 'map': {'total': 0.3}}]"
        assert repr(records(tmp_path / "a.parquet")) == wanted
