"""The one place where a user's file becomes text. A byte order mark decides, and otherwise the named encoding."""

import codecs
import io
from collections.abc import Iterable, Iterator
from pathlib import Path

import webencodings

_NO_TEXT = "\udcff"
"""Stands for bytes that the encoding does not have. It is a lone surrogate, which no valid text holds."""
codecs.register_error("seetune.mark", lambda error: (_NO_TEXT, getattr(error, "end", 0)))


class Undecodable(ValueError):
    """A file has bytes that are not text in its encoding."""

    def __init__(self, what: str, encoding: str) -> None:
        super().__init__(
            f"{what} is not {encoding} text; name the file's encoding with the key encoding, such as encoding: gbk or "
            "encoding: cp1252, or save it as UTF-8"
        )


def encoding_named(name: str) -> webencodings.Encoding:
    """Looks up an encoding by its name on the web or in Python. If both have the name, the web's is the wider."""
    known = webencodings.lookup(name) if name.isascii() else None
    if known and known.name != "replacement":
        return known
    try:
        io.TextIOWrapper(io.BytesIO(), name)  # refuses codecs such as hex
        codec = codecs.lookup(name)
    except (LookupError, ValueError):
        raise ValueError(
            "no encoding has that name. Examples are utf-8, utf-16, gbk, big5, shift_jis and cp1252. What Windows "
            "calls ANSI depends on its language: gbk in China, cp1252 in western Europe and America"
        ) from None
    return webencodings.Encoding(codec.name, codec)


def decoded(chunks: Iterable[bytes], encoding: str) -> Iterator[str]:
    """Decodes the chunks. Undecodable bytes are marked, so that the reader can name their row with `is_sound`."""
    return webencodings.iter_decode(chunks, encoding_named(encoding), "seetune.mark")[0]


def is_sound(text: str) -> bool:
    return _NO_TEXT not in text


def read_text(path: Path, encoding: str = "utf-8") -> str:
    """Reads a whole file, with every line end as a line feed. It raises `Undecodable`, which names the file."""
    text = "".join(decoded([path.read_bytes()], encoding))
    if not is_sound(text):
        raise Undecodable(str(path), encoding)
    return io.StringIO(text, newline=None).read()
