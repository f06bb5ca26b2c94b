"""Two rows in files of each kind, and the records that are read from a file. It imports no torch."""

import json

import openpyxl
import pandas as pd

from seetune.core.errors import BadRow
from seetune.data.sources.files import read_records

KNOWN = {"question", "answer", "image", "images", "messages"}
ROWS = [{"question": "图里是什么?", "answer": "一只猫"}, {"question": "How many,\nroughly?", "answer": 'Say "3"'}]
FRAME = pd.DataFrame(ROWS)
TEXTS = {
    "rows.json": json.dumps(ROWS, ensure_ascii=False, indent=1),
    "rows.jsonl": FRAME.to_json(orient="records", lines=True, force_ascii=False),
    "rows.csv": FRAME.to_csv(index=False),
    "rows.txt": FRAME.to_csv(index=False, sep="\t", lineterminator="\r\n"),
}


def records(path, **options):
    return [record for record, _ in read_records(str(path), KNOWN, **options)]


def written(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def fault(path, **options):
    last = records(path, **options)[-1]
    assert isinstance(last, BadRow)
    return last.message


def workbook(path, *rows, change=lambda sheet: None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    change(book.active)
    book.save(path)
    return path
