"""A conversation with a model. Each prompt is written as a training row with the same turns would be."""

from collections.abc import Callable, Sequence
from itertools import count

from torch import Tensor

from seetune.config.datasets import DatasetSpec
from seetune.config.schema import RowSettings, RunConfig
from seetune.core.conversation import Conversation, Origin, Turn
from seetune.core.errors import BadRow, DataError
from seetune.core.events import Note, Reporter
from seetune.core.example import Identity, TokenSequence
from seetune.core.memory import out_of_memory_explained
from seetune.data.batching.collation import decode
from seetune.data.box_frames import question_with_boxes
from seetune.data.conversations import to_conversation
from seetune.data.encoding import encode
from seetune.data.media.finder import PromptFinder
from seetune.families.base import Family
from seetune.inference.generation import Sampling, prompt_of
from seetune.inference.runner import Runner

_ORIGIN = Origin("", "the prompt", 1)
_ANY_LENGTH = RowSettings(cutoff_len=2**31)


def _silent(kind: str, message: str) -> None:
    pass


def next_prompt(turns: Sequence[Turn], family: Family) -> TokenSequence:
    row = family.renderer.arrange(Conversation(_ORIGIN, (*turns, Turn("assistant", ("...",)))), _silent)
    return prompt_of(encode(row, family.renderer.render(row), family, _ANY_LENGTH, _silent).sequences[0], family)


def read_question(text: str, images: Sequence[str], videos: Sequence[str], config: RunConfig) -> Turn:
    if not (text.strip() or images or videos):
        raise DataError("The prompt is empty. Give some text, an image or a video.")
    messages = [{"role": "user", "content": text}, {"role": "assistant", "content": "..."}]
    record = {"messages": messages, "images": list(images), "videos": list(videos)}
    spec, finder = DatasetSpec(name="", files=(), media_roots=()), PromptFinder(["."], config.media, _silent)
    try:
        return to_conversation(record, _ORIGIN, spec, finder, _silent).turns[0]
    except BadRow as bad:
        raise DataError(bad.about("the prompt")) from None


class Dialogue:
    def __init__(self, runner: Runner, config: RunConfig, report: Reporter) -> None:
        self._runner, self._family, self._config, self._report = runner, runner.family, config, report
        self._seeds = count(config.schedule.seed)
        self._turns: list[Turn] = []
        self._pixels: dict[Identity, Tensor] = {}

    def clear(self) -> None:
        self._turns, self._pixels = [], {}

    def ask(self, question: Turn, on_text: Callable[[str], object] | None) -> str:
        """A question that fails leaves the conversation as it was."""
        family, shown = self._family, ""
        try:
            question = question_with_boxes(self._turns, question, family, self._config.rows)
            prompt = next_prompt([*self._turns, question], family)
            self._refuse_if_too_long(prompt)
            for media in prompt.media:
                if media.identity not in self._pixels:
                    self._pixels[media.identity] = family.vision.pixels(
                        media, decode(media, self._config.media.media_timeout)
                    )
        except BadRow as bad:
            raise DataError(str(bad)) from None

        def show(text: str) -> None:
            nonlocal shown
            if on_text and len(text) > len(shown):
                on_text(text[len(shown) :])
                shown = text

        ids: list[int] = []

        def show_so_far(token: int) -> None:
            ids.append(token)
            show(
                family.renderer.text_of(ids).rstrip("\ufffd").strip()
            )  # the last character may still lack some of its bytes

        with out_of_memory_explained("answering", 0, "Clear the conversation, or set quantization_bit=4."):
            (reply,) = self._runner.generate(
                [prompt],
                [self._pixels[media.identity] for media in prompt.media],
                Sampling(self._config.generation, next(self._seeds)),
                show_so_far,
            )
        show(reply.text)
        if reply.finish_reason == "length":
            self._report(
                Note(f"The answer is cut off at max_new_tokens: {self._config.generation.max_new_tokens}.", True)
            )
        self._turns += [question, Turn("assistant", (reply.text,))]
        return reply.text

    def _refuse_if_too_long(self, prompt: TokenSequence) -> None:
        limit = max(self._family.context, self._config.rows.cutoff_len or 0)
        if len(prompt) > limit:
            raise DataError(
                f"The conversation has {len(prompt):,} tokens, and the model takes {limit:,}. Shorten or clear it."
            )
