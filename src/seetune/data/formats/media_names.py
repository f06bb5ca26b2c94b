"""Whether a value stands for a picture, a video or a sound, told without opening anything."""

import re
from collections.abc import Iterable
from typing import Any, Literal

Medium = Literal["image", "video", "audio"]

_SUFFIXES: dict[Medium, str] = {
    "image": "jpg jpeg jfif png gif bmp webp tif tiff heic heif avif jp2 jxl ppm pgm pbm tga svg dcm pdf",
    "video": "mp4 m4v mov avi mkv webm mpg mpeg flv wmv 3gp",
    "audio": "wav mp3 flac ogg m4a aac opus",
}
_BY_SUFFIX = {suffix: medium for medium, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_DATA_URI = {f"data:{medium}/": medium for medium in _SUFFIXES}
_BASE64_STARTS = ("/9j/", "iVBORw0KGgo", "R0lGOD", "UklGR", "SUkqA", "TU0AK", "JVBERi0")
"""Of JPEG, PNG, GIF, WebP, TIFF and PDF."""
_URL = re.compile("https?://", re.IGNORECASE)
LONGEST_NAME = 8192
_MOST_FOLDERS = 16


def unwrapped(source: Any) -> Any:
    """Returns the bytes, path or URL in an object of `datasets` or OpenAI, and any other source as it is."""
    return source.get("bytes") or source.get("path") or source.get("url") if isinstance(source, dict) else source


def is_url(value: Any) -> bool:
    return isinstance(value, str) and _URL.match(value.lstrip()) is not None


def medium_of(value: Any) -> Medium | None:
    """By a name's suffix, or by how the content begins. Bytes count as a picture."""
    if not isinstance(value, str):
        return "image" if isinstance(value, bytes) else None
    text = value.strip()
    if text.startswith(_BASE64_STARTS) and " " not in text and "." not in text and len(text) > 32:
        return "image"
    if medium := _DATA_URI.get(text[:11].lower()):
        return medium
    if len(text) > LONGEST_NAME or "\n" in text:
        return None
    stem, _, suffix = (text.partition("?")[0].partition("#")[0] if "://" in text else text).rpartition(".")
    return _BY_SUFFIX.get(suffix.lower()) if stem else None


class Files:
    """Names of files, or their bytes. One name for a file may leave out folders that another has."""

    def __init__(self, sources: Iterable[Any]) -> None:
        spellings = [_spellings(source) for source in sources if isinstance(source, str | bytes)]
        self._whole = {names[0] for names in spellings}
        self._ends = {name for names in spellings for name in names}

    def __contains__(self, source: str | bytes) -> bool:
        names = _spellings(source)
        return names[0] in self._ends or not self._whole.isdisjoint(names)


def _spellings(source: str | bytes) -> list[str | bytes]:
    """The whole first, and then with fewer and fewer of its folders."""
    if isinstance(source, bytes) or len(source) > LONGEST_NAME:
        return [source]
    steps = source.strip().replace("\\", "/").removeprefix("./").rsplit("/", _MOST_FOLDERS)
    return ["/".join(steps[start:]) for start in range(len(steps))]
