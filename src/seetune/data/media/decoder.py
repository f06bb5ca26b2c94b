"""Videos and PDFs, read in a helper process so that a decoder that hangs can be killed."""

import os
import pickle
import subprocess
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from PIL.Image import Image

from seetune.core.conversation import Levels
from seetune.core.errors import BadRow, ResourceError
from seetune.core.processes import child_environment, python_command
from seetune.data.media.frame_sampling import Probe, Sampling

T = TypeVar("T")
WORKER = python_command("seetune.data.media.decoder_worker")
START_SECONDS = 60

_threads = threading.local()


class _Worker:
    """One for each thread that reads such files, kept for its next file. It ends with that thread."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(WORKER, **pipes, env=child_environment(), start_new_session=True)
        weakref.finalize(self, _close, self.process.stdin, self.process.stdout)
        try:
            self.ask(("greet",), START_SECONDS)
        except (TimeoutError, EOFError):
            raise ResourceError(
                "The decoder did not start. Check the free memory, and `import av, pypdfium2`."
            ) from None

    def ask(self, request: tuple[Any, ...], timeout: float) -> Any:
        """Raises `TimeoutError`, or `EOFError` if the process has died. Either way it is gone then."""
        process, late = self.process, threading.Event()
        assert process.stdin is not None
        assert process.stdout is not None

        def give_up() -> None:
            late.set()
            process.kill()

        alarm = threading.Timer(timeout, give_up)
        alarm.daemon = True
        alarm.start()
        try:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except BaseException as error:
            process.kill()
            process.wait()
            if isinstance(error, EOFError | OSError | pickle.UnpicklingError):
                raise TimeoutError if late.is_set() else EOFError from None
            raise
        finally:
            alarm.cancel()
            alarm.join()
            if late.is_set():  # perhaps just after the answer came, and the next file must not be blamed
                process.wait()


def _close(*pipes: Any) -> None:
    for pipe in pipes:
        with suppress(OSError):  # the process is gone already
            pipe.close()


def _own_worker() -> _Worker:
    worker = getattr(_threads, "worker", None)
    if worker is None or worker.owner != os.getpid() or worker.process.poll() is not None:
        worker = _threads.worker = _Worker()
    return worker


def call_apart(function: Callable[..., T], *arguments: Any, timeout: float) -> T:
    """Calls a module's function in the helper. It raises `TimeoutError`, or `EOFError` if the helper has crashed."""
    answer = _own_worker().ask((function, *arguments), timeout)
    if isinstance(answer, BadRow | MemoryError):
        raise answer
    return answer


def _ask(task: str, path: str, *arguments: Any, timeout: float) -> Any:
    worker = _own_worker()
    try:
        # The helper stays in the folder in which it was started, and a notebook may have left that.
        answer = worker.ask((task, str(Path(path).absolute()), *arguments), timeout)
    except TimeoutError:
        message = f"{path} takes over media_timeout, {timeout:g} s, to decode; re-encode or shorten it"
        raise BadRow("timeout", message) from None
    except EOFError:
        raise BadRow("damaged_media", f"{path} crashes its decoder; re-encode it or leave it out") from None
    if isinstance(answer, MemoryError):
        remedy = "Lower video_maxlen or video_max_pixels." if task == "decode" else "Give the job more memory."
        raise ResourceError(f"Host memory ran out while decoding {path}. {remedy}")
    if isinstance(answer, BadRow):
        raise answer
    return answer


def probe_video(path: str, sampling: Sampling, timeout: float) -> Probe:
    return _ask("probe", path, sampling, timeout=timeout)


def decode_video(
    path: str,
    times: Sequence[float],
    canvas: tuple[int, int],
    size: tuple[int, int],
    timeout: float,
    levels: Levels | None = None,
) -> list[Image]:
    return _ask("decode", path, times, canvas, size, levels, timeout=timeout)


def pdf_page_sizes(path: str, timeout: float) -> list[tuple[int, int]]:
    return _ask("page_sizes", path, timeout=timeout)


def render_pdf_page(path: str, number: int, timeout: float) -> Image:
    return _ask("render", path, number, timeout=timeout)
