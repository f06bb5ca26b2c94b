"""The console of a command that loads transformers. It is apart from `console`, which is quick to import."""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers.utils import logging as transformers_logging

from seetune.reporting.console import ConsoleReporter


@contextmanager
def own_console() -> Iterator[ConsoleReporter]:
    """Opens the console, and keeps transformers' own bars and remarks off the screen while it is open."""
    verbosity, bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    console = ConsoleReporter()
    try:
        yield console
    finally:
        console.close()
        transformers_logging.set_verbosity(verbosity)
        if bars:
            transformers_logging.enable_progress_bar()
