"""A file of plain texts, one to a line."""

from collections.abc import Collection, Iterator

from seetune.core.text import is_sound
from seetune.data.sources.text_file import TextFile


def text_lines(file: TextFile, known_fields: Collection[str]) -> Iterator[dict[str, str]]:
    for number, line in enumerate(file.lines(), start=1):
        if not is_sound(line) or "\0" in line:
            raise file.undecodable(f"line {number}")
        if line.strip():
            yield {"text": line.rstrip("\r\n")}
