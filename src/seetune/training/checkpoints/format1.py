"""The migration from format 1, whose state is a PyTorch distributed checkpoint and whose rows are known by sizes."""

import hashlib
import io
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from seetune.config.schema import ModelSettings
from seetune.data.corpus import Corpus


class _Fields:
    """A replacement for every class and function that the pickle names. It only keeps the values that it is given."""

    def __init__(self, *_: Any) -> None:
        self.values: Any = None

    def __setstate__(self, values: Any) -> None:
        self.values = values


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Fields


def read_piece(folder: Path) -> dict[str, Tensor]:
    """Reads each tensor at the place that the metadata gives. PyTorch's own reader would run whatever that names."""
    tensors = {}
    try:
        metadata = _DataOnly(io.BytesIO((folder / ".metadata").read_bytes())).load()
        for index, place in metadata.values["storage_data"].items():
            with (folder / Path(place.values["relative_path"]).name).open("rb") as file:
                file.seek(place.values["offset"])
                stored = io.BytesIO(file.read(place.values["length"]))
            tensors[index.values["fqn"]] = torch.load(stored, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        raise OSError(f"it is damaged ({type(error).__name__})") from None
    return tensors


def row_digests(corpus: Corpus, ids: np.ndarray) -> np.ndarray:
    """Returns a digest of each row's tokens, and its media's shapes and file sizes."""
    distinct, places = np.unique(ids, return_inverse=True)
    digests = []
    for example in map(corpus.example, distinct.tolist()):
        first = example.sequences[0].media
        shown = set(first)
        media = [*first, *(item for item in example.media if item not in shown)]
        shapes = [
            (item.canvas, item.grid, item.source.times, [str(Path(file).stat().st_size) for file in item.source.files])
            for item in media
        ]
        tokens = [sequence.input_ids.tobytes() for sequence in example.sequences]
        learned = [sequence.learned.tobytes() for sequence in example.sequences]
        digests.append(xxhash.xxh3_64_intdigest(b"".join([*tokens, *learned, repr(shapes).encode()])))
    return np.array(digests, dtype=np.uint64)[places]


def data_digest(corpus: Corpus, ids: np.ndarray) -> str:
    return hashlib.sha256(row_digests(corpus, ids).tobytes()).hexdigest()[:16]


def regroups(corpus: Corpus) -> bool:
    """Returns whether rows group otherwise than in format 1, which knew their first media by name and size."""
    identities = set()
    for example in map(corpus.example, np.unique(corpus.train).tolist()):
        for media in example.sequences[0].media[:1]:
            files = tuple((Path(file).name, Path(file).stat().st_size) for file in media.source.files)
            identities.add(((files, media.identity[1:]), media.identity))
    return not len(identities) == len({then for then, _ in identities}) == len({now for _, now in identities})


def reference_key(run_id: str | None, model: ModelSettings) -> str:
    return repr((run_id, model.model_name_or_path, model.adapter_name_or_path, model.quantization_bit))
