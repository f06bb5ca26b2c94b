"""Asks the run in a folder to save and stop, and waits for that."""

import time
from pathlib import Path

from seetune.core.errors import ConfigError, RankError, error_for
from seetune.core.status import ask_to_stop, read_status
from seetune.core.terminal import say

POLL_SECONDS = 0.2


def stop_run(folder: Path, wait: bool) -> str:
    asked = read_status(folder)
    if not (asked and asked.is_live(folder)):
        raise ConfigError(f"Nothing is training in {folder}. Name the output_dir of a run that is going on.")
    ask_to_stop(folder, asked)
    if not wait:
        return f"The run in {folder} has been asked to stop."
    say("The run has been asked to stop. Once it trains, it first ends its step and saves it.", stderr=True)
    seen, gone = asked, RankError(f"The run in {folder} has gone without saying that it has saved.")
    while (status := read_status(folder)) and status.process == asked.process and status.started >= asked.started:
        if status.ending and 0 < status.ending.exit_code <= 128:
            raise error_for(status.ending.exit_code, status.ending.message)
        if status.ending:
            return status.ending.message or "The run has finished."
        if not status.is_live(folder) and read_status(folder) == status:
            raise gone
        seen = status
        time.sleep(POLL_SECONDS)
    if seen.step is not None:  # only a start that has not trained takes its status back
        raise gone
    return "The run has ended before its first step."
