import sys
from contextlib import suppress
from functools import partial
from typing import Annotated

import typer

from seetune.cli.arguments import Run
from seetune.commands.api import Chat
from seetune.config.dialects.arguments import split_arguments
from seetune.core.errors import DataError
from seetune.core.terminal import say

HELP = "/image PATH and /video PATH attach to the next question. `clear` forgets the conversation, and `exit` ends it."


def command(
    run: Run = None,
    image: Annotated[list[str] | None, typer.Option(help="A path or URL. Repeat it for more.")] = None,
    video: Annotated[list[str] | None, typer.Option(help="A path or URL. Repeat it for more.")] = None,
    prompt: Annotated[str | None, typer.Option(help="Answer this and end.")] = None,
) -> None:
    """Ask the tuned model once, or talk to it.

    Answers are greedy. temperature=0.7 samples, and default_system=TEXT sets the system prompt.
    """
    source, overrides = split_arguments(run or [], options=("image", "video", "prompt"))
    chat = Chat(source, **overrides)
    attached = {"image": image or [], "video": video or []}
    if prompt is not None:
        _answer(chat, prompt, attached)
        return
    say(HELP, stderr=True)
    with suppress(EOFError):
        while True:
            line = _next_line()
            order = line.lstrip("/").lower()
            if order in ("exit", "quit"):
                return
            word, _, path = line.partition(" ")
            if word in ("/image", "/video"):
                attached[word[1:]].append(path.strip().strip("'\""))  # terminals quote a file that is dropped on them
            elif order == "clear":
                chat.clear()
            elif line:
                _answer_or_explain(chat, line, attached)
                attached = {"image": [], "video": []}


def _next_line() -> str:
    if not sys.stdin.isatty():
        return input().strip().removeprefix("\ufeff")
    with suppress(ImportError):
        import readline  # noqa: F401 (it gives `input` editing and a history)
    return input("> ").strip()


def _answer(chat: Chat, prompt: str, attached: dict[str, list[str]]) -> None:
    chat.ask(prompt, image=attached["image"], video=attached["video"], on_text=partial(say, end=""))
    say()


def _answer_or_explain(chat: Chat, prompt: str, attached: dict[str, list[str]]) -> None:
    """Answers one question. At a terminal, a wrong path or Ctrl-C ends only this question."""
    try:
        _answer(chat, prompt, attached)
    except (DataError, KeyboardInterrupt) as error:
        if not sys.stdin.isatty():
            raise
        say(f"error: {error}" if str(error) else "", stderr=True)
