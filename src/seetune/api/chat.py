"""`seetune chat`."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from PIL.Image import Image

from seetune.core.errors import DataError
from seetune.dialects.arguments import ConfigSource
from seetune.dialects.runs import open_run

Medium = str | os.PathLike[str] | bytes | Image
Files = Medium | Sequence[Medium]


def _listed(files: Files) -> list[Any]:
    return [
        _source(one)
        for one in (files if isinstance(files, Sequence) and not isinstance(files, str | bytes) else [files])
        if one is not None
    ]


def _source(medium: Any) -> Any:
    if isinstance(medium, str | os.PathLike):
        return os.path.expanduser(medium)  # noqa: PTH111 (or a URL)
    if isinstance(medium, bytes):
        return medium
    if isinstance(medium, list | tuple):  # the frames of one video
        return _listed(medium)
    if not isinstance(medium, Image):
        raise DataError(f"Media are paths, URLs, bytes or PIL images, not values of the type {type(medium).__name__}.")
    from seetune.data.pil_images import as_file

    try:
        return as_file(medium)
    except ValueError as error:
        raise DataError(f"The prompt: {error}.") from None


class Chat:
    """A conversation with a trained model, on one device. Answers are greedy unless the settings ask otherwise."""

    def __init__(self, run: ConfigSource = None, /, **overrides: Any) -> None:
        """The weights are loaded for the first question, once that is found to be sound."""
        self._run = open_run(run, overrides)
        self._dialogue: Any = None

    def ask(
        self, prompt: str, *, image: Files = (), video: Files = (), on_text: Callable[[str], object] | None = None
    ) -> str:
        """`on_text` gets each piece of the answer as it comes. Media go at their `<image>` or `<video>`, or first."""
        from seetune.api.chatting import open_dialogue
        from seetune.api.preparation import own_console
        from seetune.inference.dialogue import read_question

        question = read_question(prompt, _listed(image), _listed(video), self._run.tuned)
        with own_console() as console:
            self._dialogue = self._dialogue or open_dialogue(self._run, console)
            console.close()
            return self._dialogue.ask(question, on_text)

    def clear(self) -> None:
        """Forgets the conversation, and keeps the model."""
        if self._dialogue:
            self._dialogue.clear()


def chat(
    run: ConfigSource = None, /, prompt: str = "", *, image: Files = (), video: Files = (), **overrides: Any
) -> str:
    """One answer. For several, `Chat` loads the model only once."""
    return Chat(run, **overrides).ask(prompt, image=image, video=video)
