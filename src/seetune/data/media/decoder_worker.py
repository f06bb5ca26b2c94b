"""The helper process behind `decoder.py`."""

import os
import pickle
import sys
from contextlib import suppress
from typing import Any

from seetune.core.errors import BadRow
from seetune.core.processes import die_with_parent
from seetune.data.media import pdf, video


def serve() -> None:
    """Answers the requests on standard input, until that is closed."""
    tasks: dict[str, Any] = {"greet": lambda: None, "probe": video.probe, "decode": video.decode}
    tasks |= {"page_sizes": pdf.page_sizes, "render": pdf.render}
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a decoder prints must not get between the answers
    with suppress(EOFError, ConnectionError), answers:
        while True:
            task, *arguments = pickle.load(sys.stdin.buffer)
            try:
                answer = (task if callable(task) else tasks[task])(*arguments)
            except BadRow as bad:
                answer = bad
            except MemoryError:
                answer = MemoryError()
            pickle.dump(answer, answers)
            answers.flush()


if __name__ == "__main__":
    die_with_parent()
    serve()
