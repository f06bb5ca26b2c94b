"""A conversation with a model in the terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from seetune.commands.api import Chat
from seetune.core.errors import DataError
from seetune.core.terminal import say

HELP = (
    "/image PATH and /video PATH attach to the next question, and /detach undoes that. `clear` forgets the "
    "conversation, and `exit` ends it."
)


def converse(chat: Chat, given: dict[str, list[str]]) -> None:
    """Answers each line of standard input. The media in `given` go with the first question."""
    say(HELP, stderr=True)
    attached: dict[str, list[str]] = {"image": [], "video": []}

    def attach(kind: str, path: str) -> None:
        with _survived_at_a_terminal(attached):
            chat.check(**{kind: path})
            attached[kind].append(path)

    for kind, paths in given.items():
        for path in paths:
            attach(kind, path)
    with suppress(EOFError):
        while True:
            line = _next_line()
            order = line.lstrip("/").lower()
            if order in ("exit", "quit"):
                return
            word, _, path = line.partition(" ")
            if word in ("/image", "/video"):
                attach(word[1:], path.strip().strip("'\""))  # terminals quote a file that is dropped on them
            elif order == "clear":
                chat.clear()
            elif line.lower() == "/detach":
                attached = {"image": [], "video": []}
            elif line:
                with _survived_at_a_terminal(attached):
                    answer(chat, line, attached)
                    attached = {"image": [], "video": []}


def _next_line() -> str:
    if not sys.stdin.isatty():
        return input().strip().removeprefix("\ufeff")
    with suppress(ImportError):
        import readline  # noqa: F401 (it gives `input` editing and a history)
    return input("> ").strip()


def answer(chat: Chat, prompt: str, attached: dict[str, list[str]]) -> None:
    chat.ask(prompt, image=attached["image"], video=attached["video"], on_text=partial(say, end=""))
    say()


@contextmanager
def _survived_at_a_terminal(attached: dict[str, list[str]]) -> Iterator[None]:
    """At a terminal, bad input or Ctrl-C ends only this line, and what is attached waits for the next question."""
    try:
        yield
    except (DataError, KeyboardInterrupt) as error:
        if not sys.stdin.isatty():
            raise
        say(f"error: {error}" if str(error) else "", stderr=True)
        if waiting := [*attached["image"], *attached["video"]]:
            say(f"Still attached: {', '.join(waiting)}. Type /detach to drop them.", stderr=True)
