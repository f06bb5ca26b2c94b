"""WebDataset: a tar file whose neighbouring members share a key. Members are read as bytes, and never unpacked."""

import tarfile
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from seetune.config.datasets import LabelSet
from seetune.config.label_files import is_picture, split_member
from seetune.core.errors import BadRow
from seetune.core.text import Undecodable, decoded, is_sound
from seetune.data.formats.columns import FIELDS
from seetune.data.formats.media_names import is_url, medium_of
from seetune.data.labels.labelled import INVALID_LABEL, Checked, LabelFile, Labelled, Name, class_numbered
from seetune.data.sources.json_values import parse_json
from seetune.data.sources.limits import MAX_ROW_BYTES, TOO_LARGE

_TEXTS = ("txt", "text", "caption")
_ASKING = {*FIELDS["messages"], *FIELDS["prompt"], *FIELDS["response"]}


class _Label(Checked):
    label: Name


def label_files(part: Path, labels: LabelSet, encoding: str) -> Iterator[LabelFile]:
    yield LabelFile(str(part), partial(_read, part, labels, encoding))


def _read(file: Path, labels: LabelSet, encoding: str) -> Iterator[Labelled | BadRow | dict[str, Any]]:
    with tarfile.open(file, "r:") as archive:
        members = (member for member in archive if member.isfile() and split_member(member.name)[0])
        for key, sample in groupby(members, key=lambda member: split_member(member.name)[0]):
            own = {split_member(member.name)[1]: member for member in sample}
            try:
                if sum(member.size for member in own.values()) > MAX_ROW_BYTES:
                    raise BadRow("limit", TOO_LARGE)
                content = {suffix: _bytes(archive, member) for suffix, member in own.items()}
                yield _sample(content, labels, encoding)
            except (BadRow, ValueError) as bad:
                yield BadRow(getattr(bad, "kind", INVALID_LABEL), f"in the sample {key!r:.200}, {bad}")
        # tarfile takes a damaged or missing header for the end of the archive.
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise ValueError("the archive is damaged or cut off; copy it again")


def _bytes(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    stream = archive.extractfile(member)
    return stream.read() if stream else b""


def _sample(content: dict[str, bytes], labels: LabelSet, encoding: str) -> Labelled | dict[str, Any]:
    def text(suffix: str) -> str:
        if not is_sound(found := "".join(decoded([content.pop(suffix)], encoding))):
            raise Undecodable(f"its .{suffix}", encoding)
        return found.strip()

    pictures = [content.pop(suffix) for suffix in list(content) if is_picture(f".{suffix}")]
    fields = parse_json(text("json")) if "json" in content else {}
    if not isinstance(fields, dict):
        raise ValueError("its .json holds no object; put its fields into one")
    # Names and addresses in there say where the picture came from.
    fields = {key: value for key, value in fields.items() if not (medium_of(value) or is_url(value))}
    if pictures and fields.keys() & _ASKING:
        return fields | {"images": pictures}
    if len(pictures) != 1:
        raise ValueError(f"there are {len(pictures)} pictures; give each sample one, next to its labels in the archive")
    labelled = Labelled(pictures, fields=fields)
    if "cls" in content:
        name = _Label.read({"label": text("cls")}, "its .cls").label
        labelled.classes = [class_numbered(int(name), labels.names, "its .cls") if name.isdecimal() else name]
        labelled.classes = [] if name == "-1" else labelled.classes
    elif suffix := next((one for one in _TEXTS if one in content), None):
        labelled.answer = text(suffix)
    elif "label" in fields:
        labelled.classes = [_Label.read({"label": fields.pop("label")}, "its .json").label]
    else:
        labelled.answer = fields.pop("caption", None)
    labelled.warnings += [("unused_label", f"the sample's .{suffix:.40} is not read") for suffix in content]
    return labelled
