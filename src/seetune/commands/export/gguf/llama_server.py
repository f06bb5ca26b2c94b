"""Runs the installed llama-server for the length of a check: on loopback, with a deadline, and ended in any case."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2

from seetune.core.processes import die_with_parent

HOST = "127.0.0.1"
TOP_TOKENS = 20
SHOWN_LINES = 8


class ServerFailed(Exception):
    """llama-server ended, or refused a request. The message ends with the last lines of its log."""


class ServerTooSlow(ServerFailed):
    """The deadline passed."""


@dataclass(frozen=True)
class FirstToken:
    """What the server made of a conversation."""

    prompt_tokens: int
    log_probs: dict[int, float]
    """Those of the likeliest tokens, by id, before any sampling."""


class LlamaServer:
    """A server that `llama_server` has started."""

    def __init__(self, process: subprocess.Popen[bytes], client: httpx2.Client, log: Path, seconds: float) -> None:
        self._process, self._client, self._log = process, client, log
        self._seconds, self._deadline = seconds, time.monotonic() + seconds

    def wait_until_ready(self) -> None:
        while self._process.poll() is None:
            with suppress(httpx2.TransportError):
                if self._client.get("/health", timeout=self._seconds_left()).is_success:
                    return
            time.sleep(0.05)
        raise self._failure(f"ended with the code {self._process.returncode} while it loaded the model")

    def ask(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """Returns the JSON reply to a POST of `body`, or to a GET if there is none."""
        try:
            reply = self._client.request(
                "GET" if body is None else "POST", route, json=body, timeout=self._seconds_left()
            )
        except httpx2.TimeoutException:
            raise self._too_slow() from None
        except httpx2.TransportError:
            with suppress(subprocess.TimeoutExpired):  # it is still writing why
                self._process.wait(2)
            raise self._failure("ended while it answered") from None
        if not reply.is_success:
            raise self._failure(f"answered {route} with {reply.status_code}: {reply.text[:400]}")
        return reply.json()

    def first_token(self, messages: Sequence[dict[str, Any]], **request: Any) -> FirstToken:
        """Asks the chat endpoint for one token. `request` has further fields, such as `tools`."""
        # The server reports no probabilities for a token that is only part of a character, so the grammar makes it
        # pick a whole one. That does not change the probabilities that it reports.
        whole = {} if "tools" in request else {"grammar": "root ::= [a-z]+"}
        one_token = {"max_tokens": 1, "logprobs": True, "top_logprobs": TOP_TOKENS, "cache_prompt": False}
        reply = self.ask("/v1/chat/completions", {"messages": list(messages)} | one_token | whole | request)
        tokens = (reply["choices"][0].get("logprobs") or {}).get("content") or [{"top_logprobs": []}]
        log_probs = {one["id"]: one["logprob"] for one in tokens[0]["top_logprobs"]}
        return FirstToken(reply["usage"]["prompt_tokens"], log_probs)

    def _seconds_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise self._too_slow()
        return left

    def _too_slow(self) -> ServerTooSlow:
        return ServerTooSlow(f"llama-server did not finish within {self._seconds:g} s.")

    def _failure(self, what: str) -> ServerFailed:
        lines = self._log.read_text("utf-8", errors="replace").strip().splitlines()[-SHOWN_LINES:]
        return ServerFailed("\n  ".join([f"llama-server {what}. Its log ends:", *(line[:300] for line in lines)]))


def find_llama_server() -> str | None:
    return shutil.which("llama-server")


@contextmanager
def llama_server(
    model: Path, mmproj: Path | None = None, flags: Sequence[str] = (), seconds: float = 300
) -> Iterator[LlamaServer]:
    """Starts llama-server on the files, and yields it once it is ready. `seconds` count from its start."""
    key, port = secrets.token_hex(16), _free_port()
    files = ["--model", str(model.absolute()), *(["--mmproj", str(mmproj.absolute())] if mmproj else [])]
    command = [find_llama_server() or "llama-server", *files, *flags, "--host", HOST, "--port", str(port)]
    headers = {"Authorization": f"Bearer {key}"}
    with (
        tempfile.TemporaryDirectory(prefix="seetune-") as scratch,
        Path(scratch, "log").open("wb") as log,
        httpx2.Client(base_url=f"http://{HOST}:{port}", headers=headers, trust_env=False) as client,
    ):
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=_environment() | {"LLAMA_API_KEY": key},
                preexec_fn=die_with_parent if sys.platform == "linux" else None,
            )
        except OSError as error:
            raise ServerFailed(f"llama-server does not start: {error}") from None
        try:
            server = LlamaServer(process, client, Path(log.name), seconds)
            server.wait_until_ready()
            yield server
        finally:
            process.kill()  # asked politely, it would first finish the picture that it is encoding
            process.wait()


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


def _environment() -> dict[str, str]:
    """Leaves out what llama-server reads as flags, with which it would load, fetch or listen elsewhere."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("LLAMA_", "AIP_")) and not name.lower().endswith("_proxy")
    }
