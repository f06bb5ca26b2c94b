"""Why a server counts other tokens in a prompt than training had.

A few of the rows that differ are sent again, each time with one part less: without their media, with a plain question,
without their tools, and with a plain system prompt. The part that takes some of the difference with it is a cause.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from seetune.commands.evaluate.served.asking import Asked, Asker
from seetune.commands.evaluate.served.cures import Cures
from seetune.commands.evaluate.served.replies import Reply
from seetune.core.conversation import Conversation, Turn, Visual
from seetune.core.errors import BadRow
from seetune.core.example import Media
from seetune.core.findings import counted
from seetune.data.encoding import length_of
from seetune.inference.generation import ignore_warning

MOST_EXAMINED = 8
MOST_MARKERS = 4
"""The tokens that an engine may write around a picture, or leave out there."""
QUESTION, SYSTEM = "What is this?", "Be brief."
Cause = tuple[str, str, str]
"""Its kind, what the server does, and the cure."""


class Counts(NamedTuple):
    """The tokens of one prompt."""

    own: int
    served: int

    @property
    def excess(self) -> int:
        return self.served - self.own


@dataclass
class PromptExaminer:
    asker: Asker
    asked: Asked
    counts: dict[int, Counts]
    cures: Cures
    _probed: dict[str, int | None] = field(default_factory=dict)
    _is_silent: bool = False

    def causes(self) -> dict[str, str]:
        differing = [one for one, counts in self.counts.items() if counts.excess]
        # Of each sort of row, the one that differs most is examined.
        examined = {self._sort_of(one): one for one in sorted(differing, key=lambda one: abs(self.counts[one].excess))}
        causes: dict[str, str] = {}
        for example_id in list(examined.values())[-MOST_EXAMINED:]:
            own, served = self.counts[example_id]
            origin = self.asked.rows[example_id].origin
            example = f"It counts {counted(served, 'token')} where training had {own:,}, in {origin}."
            for kind, text, cure in self._causes_in(example_id):
                causes.setdefault(kind, f"{text} {example} {cure}")
        if "no_template" in causes:
            causes.pop("picture_markers", None)
        return causes

    def _sort_of(self, example_id: int) -> tuple[object, ...]:
        row, media = self.asked.rows[example_id], self.asker.prompt(example_id).media
        kinds = frozenset((one.source.kind, _has_own_size(one), *self._scaled(one)) for one in media)
        shape = row.turns[0].role, bool(row.tools), _has_history(row), self._own_tokens(_with_question(row, None))
        return kinds, self.counts[example_id].excess > 0, *shape

    def _causes_in(self, example_id: int) -> Iterator[Cause]:
        row, counts, cures = self.asked.rows[example_id], self.counts[example_id], self.cures
        if media := self.asker.prompt(example_id).media:
            row = replace(row, turns=tuple(map(_without_media, row.turns)))
            # A model that answers no plain text has no template that could be wrong.
            before, counts = counts, self._counted(row) or Counts(0, 0)
            if excess := before.excess - counts.excess:
                yield self._of_media(media, excess)
        if not counts.excess:
            return
        bare = self._counted(_with_question(replace(row, tools=()), None))
        if bare and bare.excess < 0 and bare.served <= self._tokens_in(QUESTION) + 2:
            yield "no_template", "The server applies no chat template, so the model gets bare text.", cures.template()
            return
        system = row.turns[0] if row.turns[0].role == "system" else None
        plain = _with_question(row, system)
        steps = [
            (plain, self._of_turns(row)),
            (replace(plain, tools=()), self._of_tools()),
            (_with_question(replace(row, tools=()), Turn("system", (SYSTEM,))), self._of_system(system is None)),
        ]
        for simpler, cause in steps:
            before, counts = counts, self._counted(simpler) or counts
            if before.excess != counts.excess:
                yield cause
            if not counts.excess:
                return
        yield self._of_frame(row, counts.excess)

    def _of_media(self, media: tuple[Media, ...], excess: int) -> Cause:
        cures, tokens = self.cures, sum(one.tokens for one in media)
        if any(one.source.kind == "video" for one in media):
            return "video", "The server takes other frames from a video, or scales them otherwise.", cures.video()
        if excess <= -tokens:
            return "no_pictures", "The server leaves the pictures out.", cures.projector()
        if any(map(_has_own_size, media)):
            text = "Rows give their pictures sizes or pixel limits of their own, for which a request has no place."
            return "row_sizes", text, "Scale those pictures before you send them."
        if self._are_markers(excess / len(media), tokens / len(media)):
            return "picture_markers", "The server writes other tokens around a picture.", cures.template()
        if self.asker.family.vision.image_areas() is None:
            amount = "more or larger" if excess > 0 else "fewer or smaller"
            return "tiling", f"The server cuts a picture into {amount} tiles than training did.", cures.pixels()
        shrunk, enlarged = map(any, zip(*map(self._scaled, media), strict=True))
        limit = "upper" if (shrunk if excess > 0 else not enlarged) else "lower"
        wrong, size = ("high", "larger") if excess > 0 else ("low", "smaller")
        text = f"The server's {limit} pixel limit is too {wrong}, so the model sees {size} pictures than in training."
        return f"{limit}_pixel_limit_too_{wrong}", text, cures.pixels()

    def _are_markers(self, excess: float, tokens: float) -> bool:
        """Both are for one picture. Markers are few, and the same for a picture of any size."""
        alike = [(self.asker.prompt(one).media, counts) for one, counts in self.counts.items()]
        if abs(excess) > MOST_MARKERS or any(media and not counts.excess for media, counts in alike):
            return False
        single = [(media[0].tokens, counts.excess) for media, counts in alike if len(media) == 1]
        is_constant = len({size for size, _ in single}) > 1 and len({more for _, more in single}) == 1
        return is_constant or abs(excess) <= tokens / MOST_MARKERS

    def _scaled(self, media: Media) -> tuple[bool, bool]:
        """Returns whether the run's limits have shrunk the picture, and whether they have enlarged it."""
        areas, area = self.asker.family.vision.image_areas(), media.source.width * media.source.height
        return (area > areas.max_pixels, area < areas.min_pixels) if areas else (False, False)

    def _of_turns(self, row: Conversation) -> Cause:
        cure = f"Check the size of its context, and its template. {self.cures.template()}"
        if _has_history(row):
            text = "The server writes earlier turns, with their thoughts and calls, otherwise, or cuts long prompts."
            return "earlier_turns", text, cure
        text = "The server strips or tokenizes a question otherwise, or cuts it to fit its context."
        return "question", text, cure

    def _of_tools(self) -> Cause:
        cure = (
            "If the model's own template has no tools, write them into the system prompt as `seetune show` prints it."
        )
        return "tools", "The server leaves the tools out, or describes them in other words.", cure

    def _of_system(self, is_default: bool) -> Cause:
        how = "Where a row has no system prompt, the server's differs from training's."
        text = how if is_default else "The server leaves a row's system prompt out, or changes it."
        return "system_prompt", text, self.cures.template()

    def _of_frame(self, row: Conversation, excess: int) -> Cause:
        renderer = self.asker.family.renderer
        start, empty = self._tokens_in(renderer.marks.start), self._tokens_in(renderer.marks.empty)
        may_think = renderer.own_framing.thinks != "never" or renderer.arranger.thinking.active
        if may_think and abs(excess) in (start, empty, empty - start):
            is_wanted = not renderer.arrange(row, ignore_warning).turns[-1].given
            text = "The server ends the prompt with another thinking block than training did."
            return "thinking", text, self.cures.thinking(is_wanted)
        return "template", "The server's chat template is not training's.", self.cures.template()

    def _tokens_in(self, text: str) -> int:
        return len(self.asker.family.tokenizer.encode(text, add_special_tokens=False))

    def _own_tokens(self, row: Conversation) -> int | None:
        renderer = self.asker.family.renderer
        try:
            opening, exchanges = renderer.render(renderer.arrange(row, ignore_warning))
        except BadRow:
            return None
        return length_of(opening, exchanges) - len(exchanges[-1].answer.ids)

    def _counted(self, row: Conversation) -> Counts | None:
        """Returns None if this model or the server does not take such a row."""
        if (own := self._own_tokens(row)) is None:
            return None
        body = self.asker.body(row, 0) | {"max_tokens": 1}
        body.pop("response_format", None)
        if (key := json.dumps(body)) not in self._probed and not self._is_silent:
            reply = self.asker.client.answer(body)
            self._probed[key] = reply.prompt_tokens if isinstance(reply, Reply) else None
            self._is_silent = not isinstance(reply, Reply) and reply.is_silence
        served = self._probed.get(key)
        return None if served is None else Counts(own, served)


def _has_own_size(media: Media) -> bool:
    return bool(media.source.resized_from or media.source.max_pixels or media.source.min_pixels)


def _has_history(row: Conversation) -> bool:
    return any(turn.role == "assistant" for turn in row.turns[:-1])


def _without_media(turn: Turn) -> Turn:
    return replace(
        turn, content=tuple(item for item in turn.content if item and not isinstance(item, Visual)) or ("?",)
    )


def _with_question(row: Conversation, system: Turn | None) -> Conversation:
    """The row's own answer stays, since its thought decides how the prompt ends."""
    turns = Turn("user", (QUESTION,)), _without_media(row.turns[-1])
    return replace(row, turns=(system, *turns) if system else turns)
