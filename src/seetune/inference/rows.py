"""A row on its way from prompt to completion, and the packed batch of one pass over such rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from seetune.core.batch import Batch, Prediction, Segments
from seetune.core.example import Media, TokenSequence
from seetune.data.batching.collation import feature_starts, filler_row, indices, runs_of, with_pixels
from seetune.families.base import Family
from seetune.inference.constraints import Constraint
from seetune.inference.generation import Request
from seetune.inference.media_supply import MediaSupply
from seetune.inference.sampling import Sampler
from seetune.inference.slots import TEXT, Tokens
from seetune.model.kv_cache import CachedPass, Joining, KeyValueCache


@dataclass
class Row:
    """A request that has a slot."""

    number: int
    request: Request
    tokens: Tokens
    """Of `sequence`."""
    place: Joining
    sampler: Sampler
    constraint: Constraint | None
    answer: list[int] = field(default_factory=list)
    """Its last token is not in the cache yet."""
    log_probs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    scores: Prediction | None = None

    @property
    def sequence(self) -> TokenSequence:
        return self.request.sequence

    @property
    def targets(self) -> np.ndarray:
        """The places of the tokens that are to be scored."""
        return np.flatnonzero(self.sequence.learned) if self.request.scored else np.zeros(0, dtype=np.int64)

    def slots_to_fill(self) -> list[tuple[Media, np.ndarray]]:
        """Returns each image or video that the cache does not hold whole, with the rows of features that it lacks."""
        held, wanted = int((self.tokens.media[: self.place.start] != TEXT).sum()), []
        for media in self.sequence.media:
            if held < media.tokens:
                wanted.append((media, np.arange(held, media.tokens)))
            held = max(held - media.tokens, 0)
        return wanted


def batch_of(
    running: Sequence[Row], joining: Sequence[Row], cache: KeyValueCache, family: Family, device: torch.device
) -> Batch:
    """Packs the last token of each running row, and then what the cache lacks of each joining one. It has no media yet.

    Without any row, the batch is filler.
    """
    lengths = [row.place.prompt_end + len(row.answer) - 1 for row in running]
    ids = [np.array([row.answer[-1] for row in running], dtype=np.int64)]
    positions = [row.tokens.positions[..., row.place.prompt_end - 1, None] + len(row.answer) for row in running]
    answering, slot_runs = list(range(len(running))), []
    media_slots, predictors, targets = [], [], []
    filled = len(running)
    for number, row in enumerate(joining):
        start, in_slots = row.place.start, row.tokens.media[row.place.start :] != TEXT
        ids.append(row.tokens.ids[start:])
        positions.append(row.tokens.positions[..., start:])
        answering.append(filled + row.place.prompt_end - 1 - start)
        media_slots.append(filled + np.flatnonzero(in_slots))
        predictors.append(filled + row.targets - 1 - start)
        targets.append(row.tokens.ids[row.targets])
        slot_runs += [(number, first, end) for first, end in runs_of(in_slots, start)]
        filled += len(in_slots)

    places = [row.place for row in joining]
    prompts = Segments.of((one.end - one.start for one in places), (one.end for one in places))
    segments = Segments.of([1] * len(running) + [*prompts.lengths], [*(n + 1 for n in lengths), *prompts.key_lengths])
    if not filled:
        filler = filler_row(family)
        ids, positions, segments = [filler.input_ids], [family.vision.positions(filler)], Segments.of([len(filler)])
    prompts = replace(prompts, slot_runs=tuple(slot_runs)).to(device)
    own = CachedPass(cache, [row.place.slot for row in running], lengths, places, prompts, device)
    joined = torch.from_numpy(np.concatenate(positions, axis=-1))
    return Batch(
        rows=tuple(row.sequence.origin for row in (*running, *joining)),
        input_ids=indices(*ids),
        positions=joined.float() if joined.is_floating_point() else joined.long(),
        segments=replace(segments, cache=own),
        media_slots=indices(*media_slots),
        slot_rows=indices(),
        media=(),
        fresh=0,
        encoder_inputs={},
        predictors=indices(*predictors),
        targets=indices(*targets),
        target_sequences=indices(*[np.full(len(row.targets), n) for n, row in enumerate(joining, len(running))]),
        sequence_rows=torch.arange(len(answering)),
        extras={},
        answering=torch.tensor(answering, dtype=torch.long),
    )


def with_media(batch: Batch, joining: Sequence[Row], supply: MediaSupply, family: Family, encodes: bool) -> Batch:
    """Adds the features or else the pixels that the joining rows need. `encodes` runs the vision encoder anyway."""
    wanted = [pair for row in joining for pair in row.slots_to_fill()]
    distinct = {media.identity: media for media, _ in wanted}
    known = {identity: found for identity, media in distinct.items() if (found := supply.features(media)) is not None}
    fresh = [media for identity, media in distinct.items() if identity not in known]
    ordered = (*fresh, *(distinct[identity] for identity in known))
    starts = dict(zip((media.identity for media in ordered), feature_starts(ordered), strict=False))
    batch = replace(
        batch,
        slot_rows=indices(*[starts[media.identity] + rows for media, rows in wanted]),
        media=ordered,
        fresh=len(fresh),
        cached=torch.cat(list(known.values())) if known else None,
    )
    return with_pixels(batch, list(map(supply.pixels, fresh)), family) if fresh or encodes else batch
