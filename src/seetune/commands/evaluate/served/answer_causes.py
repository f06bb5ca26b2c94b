"""Why a server answers otherwise than the run, where its prompts have as many tokens."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from seetune.commands.evaluate.served.asking import Asked, Asker
from seetune.commands.evaluate.served.cures import Cures
from seetune.core.conversation import Visual
from seetune.core.errors import BadRow
from seetune.core.findings import counted
from seetune.core.results import Answer
from seetune.data.media.images import opened, read_orientation
from seetune.metrics.attempts import attempt_of

MOST_OPENED = 200
"""So many rows' pictures are looked at."""


@dataclass(frozen=True)
class AnswerExaminer:
    asker: Asker
    asked: Asked
    differing: Mapping[int, tuple[Answer, Answer]]
    """The run's answer and the server's, by example id."""
    cures: Cures

    def causes(self) -> dict[str, str]:
        """A cause is named if some rows show its sign. Those without a sign are named for the rows that are left."""
        causes, left = {}, list(self.differing)
        for kind, has_sign, text in self._signs():
            if found := list(filter(has_sign, left)):
                causes[kind] = f"{text} {self._seen_in(found)}"
                left = sorted(set(left) - set(found))
        if not left:
            return causes
        if self.asker.prepared.run.config.generation.samples:
            return causes | {"sampling": "The run samples, so answers differ by chance. Compare with do_sample=false."}
        if self._varies(left[0]):
            text = "The server gives other answers to one request, so it samples at temperature 0, or its batches round"
            causes["sampling"] = f"{text} otherwise. Switch its sampling off. {self._seen_in(left[:1])}"
        if resized := [one for one in left if any(m.size != m.canvas for m in self.asker.prompt(one).media)]:
            text = (
                "The server may resize or pad pictures with another filter. Send them at the size that the model sees"
            )
            causes["resizing"] = f"{text}, as `seetune show --pictures DIR` saves them. {self._seen_in(resized)}"
        text = (
            "The server may have quantized or rounded weights, a repetition penalty, or another model than this run's."
        )
        dtype = str(self.asker.prepared.models.precision.compute).removeprefix("torch.")
        return causes | {"weights": f"{text} {self.cures.precision(dtype)} {self._seen_in(left)}"}

    def _signs(self) -> Iterator[tuple[str, Callable[[int], bool], str]]:
        stripped = f"The server strips special tokens from its answers. {self.cures.special_tokens()}"
        yield "special_tokens", self._lacks_special_tokens, stripped
        endless = f"The server goes on where the run stops, so it may not know the end token. {self.cures.template()}"
        yield "end_token", self._goes_on, endless
        parsed = "The server takes whole answers for thoughts. Start it without its parser for reasoning."
        yield "reasoning_parser", self._is_all_thought, parsed
        yield "json_schema", self._breaks_json, "The server ignores the JSON schema in response_format."
        turned = "The server may not turn pictures upright by their EXIF tag. Turn them before you send them."
        yield "exif", self._in_pictures(lambda file: read_orientation(file) != 1), turned
        clear = "The server may not put transparent pictures on white, as training did. Do so before you send them."
        yield "transparency", self._in_pictures(_is_transparent), clear

    def _seen_in(self, ids: list[int]) -> str:
        return f"This fits {counted(len(ids), 'row')} with another answer, such as {self.asked.rows[ids[0]].origin}."

    def _lacks_special_tokens(self, example_id: int) -> bool:
        own, served = (attempt_of(one).text for one in self.differing[example_id])
        plain = own
        for token in self.asker.family.renderer.written_specials:
            plain = plain.replace(token, "")
        return plain != own and "".join(plain.split()) == "".join(served.split())

    def _goes_on(self, example_id: int) -> bool:
        own, served = map(attempt_of, self.differing[example_id])
        return own.stopped and not served.stopped and served.text.startswith(own.text)

    def _is_all_thought(self, example_id: int) -> bool:
        own, served = (attempt_of(one).text for one in self.differing[example_id])
        return not served and own == self.asked.replies[example_id].message.thought.strip()

    def _breaks_json(self, example_id: int) -> bool:
        served = attempt_of(self.differing[example_id][1])
        if not (self.asker.prepared.run.config.generation.json_schema and served.stopped):
            return False
        with suppress(ValueError, RecursionError):
            json.loads(served.text)
            return False
        return True

    def _in_pictures(self, has_sign: Callable[[str], bool]) -> Callable[[int], bool]:
        """Pictures that were converted before they were sent are upright and opaque."""
        looked_at = set(list(self.differing)[:MOST_OPENED]).difference(*self.asked.changed.values())

        def in_row(example_id: int) -> bool:
            items = (item for turn in self.asked.rows[example_id].turns[:-1] for item in turn.content)
            files = (item.files[0] for item in items if isinstance(item, Visual) and item.kind == "image")
            with suppress(BadRow):
                return example_id in looked_at and any(map(has_sign, files))
            return False

        return in_row

    def _varies(self, example_id: int) -> bool:
        again = self.asker.ask_again(self.asked.rows[example_id])
        return again is not None and again.message != self.asked.replies[example_id].message


def _is_transparent(file: str) -> bool:
    with opened(file) as image:
        return image.has_transparency_data and image.convert("RGBA").getchannel("A").getextrema()[0] != 255
