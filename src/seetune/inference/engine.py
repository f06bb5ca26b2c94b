"""Continuous batching on the training path. Each pass gives every running row a token, and reads those that join."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, islice

import torch
from torch import Tensor

from seetune.core.batch import Batch, Drawing, Prediction
from seetune.core.conversation import Origin
from seetune.distributed.ranks import Ranks
from seetune.families.base import Family
from seetune.inference.constraints import Constraints, restrict
from seetune.inference.generation import Choice, Completion, Progress, Request, completion_of
from seetune.inference.media_supply import MediaSupply
from seetune.inference.rows import Row, batch_of, with_media
from seetune.inference.sampling import NO_TOKEN, Sampler, choices_of, choose, draw, penalize
from seetune.inference.slots import Slots, Tokens
from seetune.model.kv_cache import Joining


@dataclass
class Engine:
    """The rows that wait and those that run. Requests may be added between any two steps."""

    forward: Callable[[Batch], Prediction]
    family: Family
    stops: Sequence[int]
    ranks: Ranks
    in_lockstep: bool
    media: MediaSupply
    constraints: Constraints
    slots: Slots
    pack_tokens: int
    """The most tokens that join in one pass, unless one row has more."""
    on_progress: Progress
    drawing: Drawing | None = None
    """If given, it alone shapes the choice. Of a request's settings, only `max_new_tokens` then counts.

    Neighbours whose prompt is the same object then share one slot, and all work, for as long as they draw alike.
    """
    finished: dict[int, Completion] = field(default_factory=dict)
    """By the numbers that their requests were added under."""
    undrawn: list[Origin] = field(default_factory=list)
    """The rows that had no token to sample. All rows are then given up, and steps only keep sharded ranks together."""
    _waiting: deque[tuple[int, Request]] = field(default_factory=deque)
    _running: list[Row] = field(default_factory=list)

    def add(self, number: int, request: Request) -> None:
        self._waiting.append((number, request))

    def drop(self, number: int) -> None:
        """Gives up a request, whether it waits or runs."""
        self._waiting = deque(entry for entry in self._waiting if entry[0] != number)
        self._running = [row for row in self._running if row.number != number]

    def forget_ended(self) -> None:
        """Keeps later prompts from taking over any tokens of the rows that have ended."""
        self.slots.tokens = {row.place.slot: self.slots.tokens[row.place.slot] for row in self._running}

    def step(self) -> bool:
        """Makes one pass, or returns False if there is no work. Sharded ranks go on until none of them has any."""
        if self._waiting and not self._running:
            self._expect_media()
        admitted = self._admit()
        rows = [*self._running, *admitted]
        running, joining = ([same[0] for same in _by_slot(some)] for some in (self._running, admitted))
        has_work, encodes = bool(rows), False
        if self.in_lockstep:
            needs = self.ranks.gather((has_work, any(row.slots_to_fill() for row in joining)))
            has_work, encodes = map(any, zip(*needs, strict=True))
        if not has_work:
            return False
        batch = batch_of(running, joining, self.slots.cache, self.family, self.ranks.device)
        if joining or encodes:
            self.on_progress(batch.rows, len(self.finished))
            batch = with_media(batch, joining, self.media, self.family, encodes)
            self._expect_media()
        prediction = self.forward(batch.to(self.ranks.device))
        for media, features in zip(batch.media, prediction.features, strict=False):
            self.media.keep(media, features)
        if rows:
            self._hand_out_scores(joining, prediction)
            assert prediction.logits is not None
            self._advance(rows, prediction.logits)
        if self.drawing:
            self._rearrange()
        return True

    def _rearrange(self) -> None:
        """Parts the rows that have drawn unlike tokens, and leaves no gap, since attention spans all slots in use."""
        branches = defaultdict(list)
        for row in self._running:
            branches[row.place.slot, row.answer[-1]].append(row)
        free, moving = set(range(len(branches))), []
        for (slot, _), rows in branches.items():
            if slot in free:
                free.remove(slot)
            else:
                moving.append(rows)
        if moving:
            self.slots.copy([rows[0].place.slot for rows in moving], sorted(free), self.ranks.device)
            for rows, slot in zip(moving, sorted(free), strict=True):
                for row in rows:
                    row.place = replace(row.place, slot=slot)
            self._running.sort(key=lambda row: row.place.slot)

    def _expect_media(self) -> None:
        upcoming = islice(self._waiting, self.slots.count)
        self.media.expect(media for _, request in upcoming for media in request.sequence.media)

    def _admit(self) -> list[Row]:
        """Gives the free slots to the rows that have waited longest."""
        taken, room = {row.place.slot for row in self._running}, self.pack_tokens
        joining: list[Row] = []
        while self._waiting and len(self._running) + len(joining) < self.slots.count:
            number, request = self._waiting[0]
            if self.drawing and joining and request.prompt is joining[-1].request.prompt:
                tokens, place = joining[-1].tokens, joining[-1].place
            else:
                tokens, prompt_end = Tokens.of(request.sequence, self.family.vision), len(request.prompt)
                slot, source, start = self.slots.place_for(tokens, request.first_read, taken)
                room -= len(tokens) - start
                if joining and room < 0:
                    break
                taken.add(slot)
                self.slots.tokens[slot] = tokens.first(prompt_end)
                place = Joining(slot, source, start, prompt_end, len(tokens))
            self._waiting.popleft()
            constraint = None if self.drawing else self.constraints.start(request)
            joining.append(Row(number, request, tokens, place, Sampler(request.sampling, request.begun), constraint))
        return joining

    def _hand_out_scores(self, joining: list[Row], prediction: Prediction) -> None:
        if scored := [row for row in joining if row.request.scored]:
            assert prediction.hits is not None
            assert prediction.margins is not None
            counts = [len(row.targets) for row in scored]
            pieces = [one.cpu().split(counts) for one in (prediction.log_probs, prediction.hits, prediction.margins)]
            for row, log_probs, hits, margins in zip(scored, *pieces, strict=True):
                row.scores = Prediction(log_probs, hits=hits, margins=margins)

    def _advance(self, rows: list[Row], logits: Tensor) -> None:
        """Gives each row its next token, and frees the slots of those that end with it."""
        choices = self._drawn(rows, logits, self.drawing) if self.drawing else self._chosen(rows, logits)
        chosen, self._running = [choice.token for choice in choices], []
        if NO_TOKEN in chosen:
            self.undrawn.append(rows[chosen.index(NO_TOKEN)].sequence.origin)
            self._waiting.clear()
            return
        for row, token, choice in zip(rows, chosen, choices, strict=True):
            row.answer.append(token)
            row.log_probs.append(choice.log_prob)
            if row.constraint:
                row.constraint.advance(token)
            if row.request.on_choice:
                row.request.on_choice(choice)
            if token not in self.stops and row.request.on_token:
                row.request.on_token(token)
            if token in self.stops or len(row.answer) == row.request.sampling.settings.max_new_tokens:
                self._finish(row)
            else:
                self._running.append(row)
        self._running.sort(key=lambda row: row.place.slot)

    def _drawn(self, rows: list[Row], logits: Tensor, drawing: Drawing) -> list[Choice]:
        samplers = [[row.sampler for row in same] for same in _by_slot(rows)]
        tokens, log_probs, entropies = draw(logits, drawing, samplers)
        for row, entropy in zip(rows, entropies, strict=True):
            row.entropies.append(entropy)
        return list(map(Choice, tokens, log_probs))

    def _chosen(self, rows: list[Row], logits: Tensor) -> list[Choice]:
        asked = any(row.request.sampling.with_log_probs for row in rows)
        log_softmax = logits.log_softmax(1) if asked else None
        tokens = choose(self._scores(rows, logits), [row.sampler for row in rows])
        chosen = tokens.tolist()
        if log_softmax is None or NO_TOKEN in chosen:
            return [Choice(token, 0.0) for token in chosen]
        return choices_of([row.request for row in rows], tokens, log_softmax)

    def _scores(self, rows: list[Row], logits: Tensor) -> Tensor:
        """Applies the penalties and the schemas to the logits, in place."""
        vocabulary = logits.shape[1]
        for row, scores in zip(rows, logits, strict=True):
            if (penalty := row.request.sampling.settings.repetition_penalty) != 1:
                seen = torch.cat([torch.tensor(row.request.prompt.input_ids).long(), torch.tensor(row.answer).long()])
                penalize(scores, seen[seen < vocabulary].to(logits.device, non_blocking=True), penalty)
        for slot_id in self.family.vision.slot_ids:  # the model would take one for the place of an image
            if slot_id < vocabulary:
                logits[:, slot_id].fill_(-math.inf)
        return restrict(logits, [row.constraint for row in rows])

    def _finish(self, row: Row) -> None:
        if not self.drawing:  # other rows may go on in its slot
            slot = row.place.slot
            self.slots.tokens[slot] = self.slots.tokens[slot].followed_by(row.answer[:-1])
        log_probs = row.log_probs if row.request.sampling.with_log_probs else None
        completion = completion_of(row.answer, self.stops, self.family, log_probs, row.scores)
        completion = replace(completion, entropies=row.entropies or None)
        self.finished[row.number] = row.constraint.judged(completion) if row.constraint else completion


def _by_slot(rows: list[Row]) -> list[list[Row]]:
    return [list(same) for _, same in groupby(rows, lambda row: row.place.slot)]
