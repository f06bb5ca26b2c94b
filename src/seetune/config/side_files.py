"""Tells a file of rows from the notes, class maps, statistics and predictions that may lie beside labels."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise, zip_longest
from pathlib import Path

from seetune.config.label_files import FILES_TO_GLANCE_AT, PICTURE_SUFFIXES, format_of, glance
from seetune.core.digests import file_stamp

_CONVERSATIONS = {"messages", "conversation", "conversations", "texts"}
_QUESTIONS = {"instruction", "question", "prompt", "query", "input", "problem", "prefix"}
_ANSWERS = {"answer", "answers", "output", "response", "completion", "solution", "suffix", "caption", "captions"}
_ANSWERS |= {"label", "chosen", "chosen_messages", "chosen_response"}
_MEDIA_KEY = re.compile(r"((image|img|picture|photo|video)s?|file)[_ -]?((path|url|name|file|filename)s?|\d+)?")
_MEDIA_FILE = re.compile(rf"({'|'.join(map(re.escape, (*PICTURE_SUFFIXES, '.pdf', '.mp4')))})\b")
_KEY = re.compile(r'"([\w -]{1,40})\\?"\s*:(?=\s*(\{\s*"[^"]{0,200}"\s*:\s*)?(\\?"|\[\s*[^\s\d])?)')
"""Its last group starts a text or a list of more than numbers, which pandas nests under each row's index."""
_STAMP = re.compile(r'"stamp": ?"[0-9a-f]{8}-[0-9a-f]{8}-[0-9a-f]{8}"')
_NUMBERED = {"image", "file_name", "filename"}
"""In a table, a number under these is a picture's name and no count."""
_HEADER_WITHIN = 10

Fields = set[tuple[str, bool]]
"""The names of fields, each with whether it holds text. A class map or a count has numbers under any name."""


def holds_rows(files: Sequence[Path], encoding: str) -> bool:
    """Returns whether some of the data files hold rows, and neither labels nor notes about them."""
    if any(not is_side_file(file, encoding) for file in files if file.suffix.lower() != ".json"):
        return True
    # LabelMe writes a file for each picture, so a file of rows among them stands out by its size.
    files = [file for file in files if file.suffix.lower() == ".json"]
    largest = sorted(files, key=lambda file: -int(file_stamp(file).partition(":")[0] or 0))[:FILES_TO_GLANCE_AT]
    formats = {file: format_of(file, encoding) for file in largest}
    rows = [file for file in largest if not formats[file] and not is_side_file(file, encoding)]
    if "LabelMe" in formats.values():  # a damaged one of its files has a label and a picture too
        keys = {name for file in rows for name, _ in _of_json(glance(file, encoding).lower())}
        return not keys.isdisjoint(_CONVERSATIONS | _QUESTIONS)
    return bool(rows)


def is_side_file(file: Path, encoding: str) -> bool:
    """Returns whether a data file holds no rows. Only JSON and CSV are used for notes, and predictions have a stamp."""
    text, suffix = glance(file, encoding).lower(), file.suffix.lower()
    if _STAMP.search(text) and ('"predict":' in text or '"error":' in text):
        return True
    names_media = bool(_MEDIA_FILE.search(text))
    is_metadata = file.stem == "metadata" and (suffix != ".json" or names_media or "file_name" in text)
    if is_metadata or suffix not in (".json", ".csv", ".tsv"):
        return False
    return not any(
        _is_row(fields, names_media) for fields in ([_of_json(text)] if suffix == ".json" else _headers(text))
    )


def _is_row(fields: Fields, names_media: bool) -> bool:
    texts = {name for name, is_text in fields if is_text}
    asks, answers = bool(texts & _QUESTIONS), any(name in _ANSWERS for name, _ in fields)
    shows = names_media or any(map(_MEDIA_KEY.fullmatch, texts))
    return bool(texts & _CONVERSATIONS) or asks + answers + shows > 1


def _of_json(text: str) -> Fields:
    return {(found[1].strip(), bool(found[3])) for found in _KEY.finditer(text)}


def _headers(text: str) -> Iterator[Fields]:
    """Yields the fields of each line that may be a table's header."""
    lines = [line for line in text.splitlines() if line.strip(" ,;\t|")][: _HEADER_WITHIN + 1]
    cells = [[cell.strip(" \"'\ufeff") for cell in re.split(r"[,;\t|]", line)] for line in lines]
    for names, values in pairwise([*cells, []]):
        columns = zip_longest(names, values, fillvalue="")
        yield {(name, name in _NUMBERED or not value.isdecimal()) for name, value in columns}
