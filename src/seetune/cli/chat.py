"""A conversation with a model in the terminal."""

import sys
from contextlib import suppress
from functools import partial

from seetune.commands.api import Chat
from seetune.core.errors import DataError
from seetune.core.terminal import say

HELP = "/image PATH and /video PATH attach to the next question. `clear` forgets the conversation, and `exit` ends it."


def converse(chat: Chat, attached: dict[str, list[str]]) -> None:
    """Answers each line of standard input. The media in `attached` go with the first question."""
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


def answer(chat: Chat, prompt: str, attached: dict[str, list[str]]) -> None:
    chat.ask(prompt, image=attached["image"], video=attached["video"], on_text=partial(say, end=""))
    say()


def _answer_or_explain(chat: Chat, prompt: str, attached: dict[str, list[str]]) -> None:
    """Answers one question. At a terminal, a wrong path or Ctrl-C ends only this question."""
    try:
        answer(chat, prompt, attached)
    except (DataError, KeyboardInterrupt) as error:
        if not sys.stdin.isatty():
            raise
        say(f"error: {error}" if str(error) else "", stderr=True)
