"""A conversation with a model. Each prompt is written as a training row with the same turns would be."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

from torch import Tensor

from seetune.config.datasets import DatasetSpec
from seetune.config.runs import OpenedRun
from seetune.config.schema import MediaSettings, RunConfig
from seetune.core.conversation import Turn
from seetune.core.errors import BadRow, DataError, system_failures_explained
from seetune.core.events import Note, Reporter
from seetune.core.example import Media, TokenSequence
from seetune.core.memory import out_of_memory_explained
from seetune.core.task import Task
from seetune.core.terminal import say
from seetune.data.batching.collation import decode
from seetune.data.box_frames import with_boxes_in_questions
from seetune.data.conversations import to_conversation
from seetune.data.media.finder import PromptFinder
from seetune.inference.constraints import DEAD_END
from seetune.inference.generation import (
    PROMPT_ORIGIN,
    Completion,
    Request,
    Sampling,
    ignore_warning,
    longest_prompt,
    next_prompt,
)
from seetune.inference.loading import load_to_answer, open_to_answer
from seetune.inference.media_supply import HeldMedia
from seetune.inference.runner import Runner
from seetune.inference.slots import Slots


def read_question(
    text: str, images: Sequence[str], videos: Sequence[str], media: MediaSettings, finder: Any = None
) -> Turn:
    """Returns the user's turn, read as the question of a row would be. A `finder` is for media that are no files."""
    if not (text.strip() or images or videos):
        raise DataError("The prompt is empty. Give some text, an image or a video.")
    messages = [{"role": "user", "content": text}, {"role": "assistant", "content": "..."}]
    record = {"messages": messages, "images": list(images), "videos": list(videos)}
    spec = DatasetSpec(name="", files=(), media_roots=())
    finder = finder or PromptFinder(["."], media, ignore_warning)
    try:
        return to_conversation(record, PROMPT_ORIGIN, spec, finder, ignore_warning).turns[0]
    except BadRow as bad:
        raise DataError(bad.about("the prompt")) from None


@system_failures_explained()
def load_dialogue(run: OpenedRun, report: Reporter) -> "Dialogue":
    """Loads the run's model onto one device."""
    run, config, family, ranks = open_to_answer(run, report)
    return Dialogue(load_to_answer(run, config, family, ranks, report), config)


def opening_of(task: Task | None) -> list[Turn]:
    """Returns the system turn that nearly all training rows had, which no setting holds."""
    return [Turn("system", (task.system,))] if task and task.system else []


class Dialogue:
    """A conversation with a model: its turns so far, and what the model has computed of them."""

    def __init__(self, runner: Runner, config: RunConfig, pixels: Callable[[Media], Tensor] | None = None) -> None:
        """`pixels` decodes media that are no files."""
        self._runner, self._family, self._config = runner, runner.family, config
        self._pixels = pixels or self._from_file
        self._seeds = count(config.schedule.seed)
        """One for each answer, so that a question which is sampled twice can get two answers."""
        self._turns: list[Turn] = []
        self._media, self._slots = HeldMedia(), Slots(1)

    def clear(self) -> None:
        self._turns, self._media, self._slots = [], HeldMedia(), Slots(1)

    def ask(self, question: Turn, on_text: Callable[[str], object] | None) -> str:
        """Returns the answer. A question that fails leaves the conversation as it was."""
        answer = self.answer(self.prompt([*self._turns, question]), on_text)
        if answer.finish_reason != "stop":
            if on_text and answer.text:
                say(stderr=True)  # the streamed answer has left its line open
            limit = self._config.generation.max_new_tokens
            why = f"is cut off at max_new_tokens: {limit}" if answer.finish_reason == "length" else DEAD_END
            self._runner.report(Note(f"The answer {why}.", warning=True))
        self._turns += [question, Turn("assistant", (answer.text,))]
        return answer.text

    def prompt(self, turns: list[Turn]) -> TokenSequence:
        """Returns the tokens up to the answer to those turns, and decodes their media."""
        try:
            prompt = next_prompt(with_boxes_in_questions(turns, self._family, self._config.rows), self._family)
            limit = longest_prompt(self._family, self._config.rows)
            if len(prompt) > limit:
                raise DataError(
                    f"The conversation has {len(prompt):,} tokens, and the model takes {limit:,}. Shorten or clear it."
                )
            for media in prompt.media:
                if media.identity not in self._media.held:
                    self._media.held[media.identity] = self._pixels(media)
        except BadRow as bad:
            raise DataError(bad.about("the prompt")) from None
        return prompt

    def answer(self, prompt: TokenSequence, on_text: Callable[[str], object] | None) -> Completion:
        with out_of_memory_explained("answering", 0, "Clear the conversation, or set quantization_bit=4."):
            return self._generate(prompt, on_text)

    def _generate(self, prompt: TokenSequence, on_text: Callable[[str], object] | None) -> Completion:
        sampling = Sampling(self._config.generation, next(self._seeds))
        if on_text is None:
            return self._runner.generate([Request(prompt, sampling)], self._media, self._slots)[0]
        decode_next = self._family.renderer.text_stream()
        decoded = shown = ""

        def show(text: str) -> None:
            nonlocal shown
            if len(text) > len(shown):
                on_text(text[len(shown) :])
                shown = text

        def on_token(token: int) -> None:
            nonlocal decoded
            decoded += decode_next(token)
            show(decoded.strip())  # as the answer will be

        (answer,) = self._runner.generate([Request(prompt, sampling, on_token)], self._media, self._slots)
        show(answer.text)  # beams are not streamed, and nor is a last character that lacks some of its bytes
        return answer

    def _from_file(self, media: Media) -> Tensor:
        return self._family.vision.pixels(media, decode(media, self._config.media.media_timeout))
