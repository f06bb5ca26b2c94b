"""The process behind `process.py`. Functions run in its main thread, where they may use signals."""

import faulthandler
import os
import pickle
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from seetune.core.errors import ConfigError
from seetune.core.processes import STOP_SIGNALS, die_with_parent
from seetune.training.rewards.calls import Loading, Started
from seetune.training.rewards.own import OwnReward, load_rewards
from seetune.training.rewards.returned import fault_of

GUARD_SECONDS = 0.2


def serve(stack_file: Path, timeout: float) -> None:
    """Answers the requests on standard input, until that is closed. A crash or a hang leaves its stack in the file."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what a function prints must not get between the replies, nor into the run's results
    sys.stdout = sys.stderr
    stack = stack_file.open("a")
    with suppress(OSError):  # the rank has it open too, and may be killed before it can remove it
        stack_file.unlink()
    faulthandler.enable(stack, all_threads=False)

    def send(message: Any) -> None:
        sys.stderr.flush()
        pickle.dump(message, replies)
        replies.flush()

    def announce(sample: int | None) -> None:
        faulthandler.dump_traceback_later(timeout, file=stack)
        stack.truncate(0)
        send(Started(sample))

    rewards: dict[str, OwnReward] = {}
    with suppress(EOFError, BrokenPipeError), replies:
        while True:
            request, reply = pickle.load(requests), None
            try:
                if isinstance(request, Loading):
                    rewards = load_rewards(request)
                    send({entry: one.style for entry, one in rewards.items()})
                    continue
                reply = rewards[request.entry](request, announce)
            except BaseException as error:  # it is the user's code
                is_ours = isinstance(error, ConfigError) and isinstance(request, Loading)
                send(error if is_ours else fault_of(error))
            else:
                send(reply)
            faulthandler.cancel_dump_traceback_later()


def _guard_children() -> None:
    """Ends all that the functions have started once this process is gone, even if nobody is left to do so."""
    worker = os.getpid()
    if hasattr(os, "fork") and not os.fork():
        os.closerange(0, 3)
        while os.getppid() == worker:
            time.sleep(GUARD_SECONDS)
        os.killpg(0, signal.SIGKILL)


def _outlast_stop_signals() -> None:
    """A scheduler signals every process of a job, and the rank still needs this step's rewards to save it."""
    worker = os.getpid()

    def handle(number: int, _: object) -> None:
        if os.getpid() != worker:  # a function ends the processes that it forks in this way
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    for number in STOP_SIGNALS:
        signal.signal(number, handle)


if __name__ == "__main__":
    die_with_parent()
    _outlast_stop_signals()
    _guard_children()
    stack_file, timeout = Path(sys.argv.pop(1)), float(sys.argv.pop(1))  # a file may parse the arguments itself
    serve(stack_file, timeout)
