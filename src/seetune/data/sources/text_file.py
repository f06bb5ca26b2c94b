"""A data file of text, compressed or not, in pieces of bounded size."""

import bz2
import gzip
import io
import lzma
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from seetune.core.text import Undecodable, decoded
from seetune.data.sources.limits import MAX_ROW_BYTES, TOO_LARGE

CHUNK_BYTES = 2**16
_UNPACKED: dict[str, Callable[[BinaryIO], Any]] = {
    "": lambda file: file,
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda file: pa.CompressedInputStream(file, "zstd"),
}


class TextFile:
    """A text file, perhaps compressed. Each call of `chunks` or `lines` starts at the top, and ends the one before."""

    def __init__(self, path: Path, compression: str, encoding: str) -> None:
        self._path, self._compression, self._encoding = path, compression, encoding
        self._file: BinaryIO = io.BytesIO()
        self.share_read = 0.0

    def close(self) -> None:
        self._file.close()

    def undecodable(self, what: str) -> Undecodable:
        return Undecodable(what, self._encoding)

    def chunks(self) -> Iterator[str]:
        return decoded(self._bytes(), self._encoding)

    def _bytes(self) -> Iterator[bytes]:
        self.close()
        self._file = self._path.open("rb")
        size, stream = self._path.stat().st_size, _UNPACKED[self._compression](self._file)
        start = 0
        while chunk := stream.read(CHUNK_BYTES):
            self.share_read = (start + self._file.tell()) / 2 / max(size, 1)  # the rows lie around the chunk's middle
            start = self._file.tell()
            yield chunk

    def lines(self) -> Iterator[str]:
        """With their ends, which may be LF, CRLF or CR."""
        line_ends = io.IncrementalNewlineDecoder(None, translate=False)  # never parts CR from LF
        started: list[str] = []
        size = 0
        for chunk in self.chunks():
            for piece in io.StringIO(line_ends.decode(chunk), newline=""):
                size += len(piece)
                if size > MAX_ROW_BYTES:
                    raise ValueError(TOO_LARGE)
                started.append(piece)
                if piece[-1] in "\r\n":
                    yield "".join(started)
                    started, size = [], 0
        if started:
            yield "".join(started)
