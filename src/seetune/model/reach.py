"""Attention that is not plainly causal, as a few calls of a kernel that knows only segments and a window."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from seetune.core.batch import Segments
from seetune.families.decoder import Reach

FEWEST_QUERIES = 512
"""Of one piece of a windowed segment. Smaller pieces would cost more calls than they save scores."""
WORTH_CUTTING = 0.25
"""The share of a pack's queries that the causal call must be spared. The cut costs a copy of all the others."""

Attend = Callable[[Tensor, Tensor, Tensor, Segments, bool], Tensor]
"""Query, key and value as [tokens, heads, width], the segments, and causal."""
Piece = tuple[int, int, int, int]
"""A row's number and, as places in that row, the first key, the first query and the end of both."""


def attend_within(
    reach: Reach, window: int | None, attend: Attend, query: Tensor, key: Tensor, value: Tensor, rows: Segments
) -> Tensor:
    """Attends causally within each row, or each chunk of it. Media that see both ways then get their own results."""

    def run(queries: Tensor, segments: Segments, causal: bool, window: int | None) -> Tensor:
        places = segments.key_places
        shared = (key, value) if places is None else (key.index_select(0, places), value.index_select(0, places))
        binding = window if window and window < max(segments.key_lengths) else None
        return attend(queries, *shared, replace(segments, window=binding), causal)

    def cut(name: str, pieces: Iterable[Piece]) -> tuple[Tensor, Segments] | None:
        if (name := f"{name} {window}") not in rows.cuts:
            rows.cuts[name] = _as_segments(rows, list(pieces), query.device)
        return rows.cuts[name]

    chunks = cut("chunks", _chunks(rows, reach.chunk)) if 0 < reach.chunk < max(rows.key_lengths) else None
    media = cut("media", _media(rows, window)) if reach.media_both_ways else None
    if media and not chunks and (rest := cut("rest", _around_large_media(rows, window))):
        output = run(query.index_select(0, rest[0]), rest[1], True, window)
        output = output.new_zeros(len(query), *output.shape[1:]).index_copy(0, rest[0], output)
    else:
        output = run(query, chunks[1] if chunks else rows, True, window)
    if media:
        output = output.index_copy(0, media[0], run(query.index_select(0, media[0]), media[1], False, window))
    if reach.media_past_window and window and (ends := cut("ends", _ends_of_media(rows, window))):
        output = output.index_copy(0, ends[0], run(query.index_select(0, ends[0]), ends[1], False, None))
    return output


def _chunks(rows: Segments, chunk: int) -> Iterator[Piece]:
    for row, (own, length) in enumerate(zip(rows.lengths, rows.key_lengths, strict=True)):
        shared = length - own
        for start in range(shared // chunk * chunk, length, chunk):
            yield row, start, max(start, shared), min(start + chunk, length)


def _media(rows: Segments, window: int | None) -> Iterator[Piece]:
    for row, start, end in rows.slot_runs:
        yield row, _first_key(start, window), start, end


def _around_large_media(rows: Segments, window: int | None) -> Iterator[Piece]:
    """Yields the rows without the media that fill most of them, or nothing if that spares too little.

    For the longer text after a smaller medium, SDPA would compute the whole row anyway.
    """
    large = {row: (start, end) for row, start, end in rows.slot_runs if 2 * (end - start) > rows.key_lengths[row]}
    if sum(end - start for start, end in large.values()) < WORTH_CUTTING * sum(rows.lengths):
        return
    for row, (own, length) in enumerate(zip(rows.lengths, rows.key_lengths, strict=True)):
        before, after = large.get(row, (length, length))
        for start, end in ((length - own, before), (after, length)):
            if start < end:
                yield row, _first_key(start, window), start, end


def _first_key(query: int, window: int | None) -> int:
    return max(query - window + 1, 0) if window else 0


def _ends_of_media(rows: Segments, window: int) -> Iterator[Piece]:
    """Yields the slots whose window starts inside their own medium. They see all of it, and nothing else."""
    return ((row, start, start + window, end) for row, start, end in rows.slot_runs if end - start > window)


def _as_segments(rows: Segments, pieces: list[Piece], device: torch.device) -> tuple[Tensor, Segments] | None:
    """Returns the places of the pieces' queries in the pack, and the pieces as segments."""
    if not pieces:
        return None
    row_starts = np.cumsum([0, *rows.key_lengths])
    # A row's queries are the last of its keys.
    shifts = np.cumsum(rows.lengths) - rows.key_lengths
    queries = np.concatenate([shifts[row] + np.arange(start, end) for row, _, start, end in pieces])
    keys = np.concatenate([row_starts[row] + np.arange(start, end) for row, start, _, end in pieces])
    segments = Segments.of((end - start for _, _, start, end in pieces), (end - start for _, start, _, end in pieces))
    key_places = torch.from_numpy(keys).to(device, non_blocking=True)
    key_places = key_places if rows.key_places is None else rows.key_places[key_places]
    return torch.from_numpy(queries).to(device, non_blocking=True), replace(segments.to(device), key_places=key_places)


def in_window(
    attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, causal: bool, window: int
) -> Tensor:
    """Calls `attend` with a mask on pieces of [batch, heads, length, width], so that no mask grows with the row."""
    outputs, start = [], key.shape[2] - query.shape[2]
    for piece in query.split(max(window, FEWEST_QUERIES), dim=2):
        first, end = max(start - window + 1, 0), start + piece.shape[2] if causal else key.shape[2]
        mask = torch.ones(piece.shape[2], end - first, dtype=torch.bool, device=query.device)
        mask = mask.triu(start - first - window + 1)
        mask = mask.tril(start - first) if causal else mask
        outputs.append(attend(piece, key[:, :, first:end], value[:, :, first:end], mask))
        start += piece.shape[2]
    return torch.cat(outputs, dim=2)
