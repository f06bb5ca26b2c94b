"""Failures that a user can act on. Each has an exit code and is shown without a traceback."""

import difflib
import errno
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from seetune.core.conversation import Origin


class SeetuneError(Exception):
    """Base of every failure that seetune explains itself."""

    exit_code = 1
    shown_elsewhere = False
    """Another process of the same run prints this error."""
    on_all_ranks = False
    """The ranks have agreed on it, so they can still work together."""
    retry_with: dict[str, float] | None = None
    """Settings with which a new start may succeed."""


class ConfigError(SeetuneError):
    """A setting was refused."""

    exit_code = 2

    def __init__(self, reason: str, key: str | None = None) -> None:
        super().__init__(f"{key}: {reason}" if key else reason)
        self.reason, self.key = reason, key


class DataError(SeetuneError):
    """A data set was refused."""

    exit_code = 2


class NonFiniteError(SeetuneError):
    """Training stopped on NaN or infinite values."""

    exit_code = 3
    on_all_ranks = True
    undrawn: Mapping[int, Sequence["Origin"]] = {}
    """By rank, the rows that had no token to sample, if that is the cause."""


class RankError(SeetuneError):
    """A rank stalled or died."""

    exit_code = 4


class ResourceError(SeetuneError):
    """Memory or disk ran out."""

    exit_code = 5


class PushError(SeetuneError):
    """A push to the hub failed. The folder that was to be pushed is whole."""

    exit_code = 6


class Interrupted(SeetuneError):
    """A signal ended the run, after a checkpoint was saved. The exit code is 128 plus the signal's number."""


def model_error(reason: str) -> ConfigError:
    """Returns the refusal of a model. It names `model_name_or_path`, except inside `model_named_by`."""
    return ConfigError(reason, "model_name_or_path")


@contextmanager
def model_named_by(key: str) -> Iterator[None]:
    """Makes the refusals of a model name `key`, the setting that chose that model."""
    try:
        yield
    except ConfigError as error:
        if error.key != "model_name_or_path":
            raise
        renamed = ConfigError(error.reason, key)
        renamed.on_all_ranks = error.on_all_ranks
        raise renamed from None


def error_for(exit_code: int, message: str) -> SeetuneError:
    """Rebuilds an error that was raised in another process."""
    kind = next((kind for kind in SeetuneError.__subclasses__() if kind.exit_code == exit_code), Interrupted)
    error = kind(message)
    error.exit_code = exit_code
    return error


@contextmanager
def system_failures_explained() -> Iterator[None]:
    """Explains the failures of a file or of memory that nothing nearer has explained. It wraps a whole command."""
    try:
        yield
    except BrokenPipeError:  # the reader of our output has left, which the command line takes quietly
        raise
    except OSError as error:
        place = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM, errno.EMFILE, errno.EAGAIN):
            raise ResourceError(f"{place}. Free some of it, and start the same command again.") from error
        raise ConfigError(f"{place}. Check that file and its disk, and start the same command again.") from error
    except MemoryError as error:
        raise ResourceError("Host memory ran out. Close other programs, or lower memory_budget.") from error


class BadRow(Exception):
    """One row cannot be used. Whoever reads the file adds the row's place and applies `on_bad_row`."""

    def __init__(self, kind: str, text: str, of_row: bool = False) -> None:
        """With `of_row`, the text goes on from the words "the row"."""
        super().__init__(kind, text, of_row)
        self.kind = kind
        self._text, self._of_row = text, of_row
        self.message = self.about("the row")

    def about(self, subject: str) -> str:
        """Returns the message for something that is read like a row, such as "the prompt"."""
        return f"{subject} {self._text}" if self._of_row else self._text

    def __str__(self) -> str:
        return self.message


class LeftOut(BadRow):
    """A sound row that the settings exclude. It is counted, but it is no error."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence with a leading space that names the nearest choice, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, sorted(choices), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""
