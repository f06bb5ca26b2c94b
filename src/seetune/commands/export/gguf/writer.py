"""Writes one GGUF file, a tensor at a time, and reads it back."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGML_QUANT_VERSION, GGUFReader, GGUFWriter, LlamaFileType, ReaderTensor, quants
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from seetune.core.errors import NonFiniteError, ResourceError
from seetune.core.files import writing

Tensors = Callable[[], Iterable[tuple[str, Tensor]]]
"""Gives a file's tensors by their GGUF names, in torch's shapes. It is called to plan, to write and to compare."""


@dataclass(frozen=True)
class NumberType:
    """What a value of `gguf_type` means."""

    of_matrices: Type
    of_file: LlamaFileType


TYPES = {
    "f32": NumberType(Type.F32, LlamaFileType.ALL_F32),
    "f16": NumberType(Type.F16, LlamaFileType.MOSTLY_F16),
    "bf16": NumberType(Type.BF16, LlamaFileType.MOSTLY_BF16),
    "q8_0": NumberType(Type.Q8_0, LlamaFileType.MOSTLY_Q8_0),
}
_ROUNDING = {Type.F32: 0.0, Type.F16: 2**-11, Type.BF16: 2**-8, Type.Q8_0: 1 / 254 + 2**-10}
"""The largest error, as a share of the largest value in a row. Q8_0 rounds its steps and its scale."""
_UNDERFLOW = {Type.F32: 0.0, Type.F16: 2**-25, Type.BF16: 2**-126, Type.Q8_0: 127 * 2**-25}
_IN_FLOAT32 = re.compile(r"ffn_gate_inp|ssm_conv1d|pos(ition)?_embd|patch_embd|input_projection")
"""A router's choices turn on small differences, and llama.cpp transposes the others or uses them in float32."""
_PIECE = 2**20
"""The values that are converted at once. An embedding in float32 would take gigabytes."""


@dataclass(frozen=True)
class Written:
    """The tensors of a file that has been read back."""

    types: dict[str, Type]
    fell_back: list[str]
    """The matrices that the asked type cannot hold."""


def write_gguf(path: Path, metadata: GGUFWriter, tensors: Tensors, gguf_type: str) -> Written:
    """Writes the file and compares it with the tensors. `metadata` is a `GGUFWriter(None, arch)` with its keys."""
    asked = TYPES[gguf_type]
    metadata.add_file_type(asked.of_file)
    metadata.add_quantization_version(GGML_QUANT_VERSION)
    types, fell_back = {}, []
    for name, tensor in tensors():
        is_matrix = tensor.ndim in (2, 3) and not _IN_FLOAT32.search(name)
        wanted = asked.of_matrices if is_matrix else Type.F32
        types[name] = _type_that_holds(name, tensor, wanted)
        fell_back += [name] * (types[name] != wanted)
        size = _bytes_of(tensor.numel(), types[name])
        metadata.add_tensor_info(name, tuple(tensor.shape), np.dtype(np.float32), size, raw_dtype=types[name])
    with writing(path), closing(metadata):
        metadata.write_header_to_file(path)
        metadata.write_kv_data_to_file()
        metadata.write_ti_data_to_file()
        for name, tensor in tensors():
            metadata.write_tensor_data(_encoded(tensor, types[name]))
    read_back(path, tensors)
    return Written(types, fell_back)


def _type_that_holds(name: str, tensor: Tensor, wanted: Type) -> Type:
    largest = float(torch.stack(tensor.aminmax()).abs().max())
    if not np.isfinite(largest):
        raise NonFiniteError(f"{name} has values that are not finite, so nothing was exported.")
    if wanted in (Type.F16, Type.Q8_0) and largest > torch.finfo(torch.float16).max:
        return Type.F32
    block, _ = GGML_QUANT_SIZES[wanted]
    return Type.F16 if tensor.shape[-1] % block else wanted


def _bytes_of(values: int, kind: Type) -> int:
    block, size = GGML_QUANT_SIZES[kind]
    return values // block * size


def _pieces(tensor: Tensor) -> Iterator[np.ndarray]:
    width = tensor.shape[-1]
    for rows in tensor.reshape(-1, width).split(max(_PIECE // width, 1)):
        yield rows.float().contiguous().numpy()


def _encoded(tensor: Tensor, kind: Type) -> np.ndarray:
    return np.concatenate([quants.quantize(piece, kind) for piece in _pieces(tensor)])


def read_back(path: Path, tensors: Tensors) -> list[ReaderTensor]:
    """Refuses a file unless it has just these tensors, with their values to within the rounding of each one's type."""
    stored = GGUFReader(path).tensors
    unseen = {one.name: one for one in stored}
    for name, tensor in tensors():
        if name not in unseen or not _holds(path, unseen.pop(name), tensor):
            raise _damaged(path, name)
    if unseen:
        raise _damaged(path, next(iter(unseen)))
    return stored


def _holds(path: Path, stored: ReaderTensor, tensor: Tensor) -> bool:
    if stored.shape.tolist()[::-1] != list(tensor.shape):
        return False
    kind = stored.tensor_type
    with path.open("rb") as file:  # the reader's own map would keep the whole file in memory
        file.seek(stored.data_offset)
        for piece in _pieces(tensor):
            raw = np.fromfile(file, np.uint8, _bytes_of(piece.size, kind)).reshape(len(piece), -1)
            if not _is_rounded(piece, quants.dequantize(raw, kind), kind):
                return False
    return True


def _is_rounded(rows: np.ndarray, stored: np.ndarray, kind: Type) -> bool:
    error, largest = np.abs(stored - rows), np.abs(rows).max(-1, keepdims=True)
    if kind in _ROUNDING:
        return bool((error <= largest * _ROUNDING[kind] + _UNDERFLOW[kind]).all())
    # llama-quantize fits its steps to most of a block's values, so only the mean error has a bound.
    bits = int(re.findall(r"\d", kind.name)[0])
    return bool(error.mean() <= largest.mean() / 2**bits + np.finfo(np.float16).tiny)


def _damaged(path: Path, name: str) -> ResourceError:
    return ResourceError(
        f"{name} does not read back from {path.name} as it was written, so nothing was exported. Check that disk."
    )
