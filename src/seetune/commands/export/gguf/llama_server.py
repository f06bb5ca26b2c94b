"""Runs the installed llama-server for the length of a check: on loopback, with a deadline, and ended in any case."""

import math
import os
import re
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
CHAT = "/v1/chat/completions"
_ONE_LETTER = {"grammar": "root ::= [a-z]+", "cache_prompt": False}
"""The server reports no probabilities with a token that is only part of a character. The grammar makes it pick a whole
one, and does not change the probabilities."""
_UNFIT = re.compile(
    r"unknown (model architecture|projector type|pre-tokenizer type)|invalid argument:|couldn't bind"
    r"|error while loading shared libraries|Library not loaded|out of memory|failed to allocate"
)
_KILLED_OR_ILLEGAL = (-9, -4)
"""The system ended it for its memory, or it was built for another processor."""

Messages = list[dict[str, Any]]


class ServerFailed(Exception):
    """llama-server ended, or refused a request. The message ends with the last lines of its log."""


class ServerUnfit(ServerFailed):
    """The failure says nothing of the files: the server is too slow, too old, not whole or short of memory."""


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
        return self._accepted(self._sent(route, body))

    def _sent(self, route: str, body: dict[str, Any] | None) -> httpx2.Response:
        try:
            return self._client.request(
                "GET" if body is None else "POST", route, json=body, timeout=self._seconds_left()
            )
        except httpx2.TimeoutException:
            raise self._too_slow() from None
        except httpx2.TransportError:
            with suppress(subprocess.TimeoutExpired):  # it is still writing why
                self._process.wait(2)
            raise self._failure("ended while it answered") from None

    def _accepted(self, reply: httpx2.Response) -> Any:
        if tokens := _beyond_context(reply):
            raise ServerUnfit(f"the model's context is too short for a prompt of {tokens:,} tokens.")
        if not reply.is_success:
            raise self._failure(f"answered {reply.url.path} with {reply.status_code}: {reply.text[:400]}")
        return reply.json()

    def first_token(self, messages: Messages) -> FirstToken:
        """Asks the chat endpoint for one token."""
        request = {"messages": messages, "max_tokens": 1, "logprobs": True, "top_logprobs": TOP_TOKENS}
        reply = self.ask(CHAT, request | _ONE_LETTER)
        return FirstToken(reply["usage"]["prompt_tokens"], _by_id(reply["choices"][0]["logprobs"]["content"]))

    def log_probs_after(self, ids: list[int]) -> dict[int, float]:
        """Returns those of the likeliest next tokens. Neither the template nor the tokenizer has a part in them."""
        reply = self.ask("/completion", {"prompt": ids, "n_predict": 1, "n_probs": TOP_TOKENS} | _ONE_LETTER)
        return _by_id(reply["completion_probabilities"])

    def prompt_ids(self, messages: Messages, **request: Any) -> list[int]:
        """Returns the tokens of a conversation without images. `request` has further fields, such as `tools`."""
        text = self.ask("/apply-template", {"messages": messages} | request)["prompt"]
        return self.ask("/tokenize", {"content": text, "add_special": True})["tokens"]

    def prompt_tokens(self, messages: Messages) -> int:
        """Counts a prompt's tokens. One that is beyond the context is counted at once, since nothing is computed."""
        reply = self._sent(CHAT, {"messages": messages, "max_tokens": 1} | _ONE_LETTER)
        return _beyond_context(reply) or self._accepted(reply)["usage"]["prompt_tokens"]

    def _seconds_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise self._too_slow()
        return left

    def _too_slow(self) -> ServerUnfit:
        return ServerUnfit(f"llama-server did not finish within {self._seconds:g} s.")

    def _failure(self, what: str) -> ServerFailed:
        log = self._log.read_text("utf-8", errors="replace")
        is_unfit = _UNFIT.search(log) or self._process.poll() in _KILLED_OR_ILLEGAL
        lines = [line[:300] for line in log.strip().splitlines()[-SHOWN_LINES:]]
        message = "\n  ".join([f"llama-server {what}.\nIts log ends:", *lines])
        return ServerUnfit(message) if is_unfit else ServerFailed(message)


def _beyond_context(reply: httpx2.Response) -> int:
    """Returns the tokens of a prompt that was refused for its length, or else 0."""
    found = reply.is_client_error and re.search(r'"n_prompt_tokens": *(\d+)', reply.text)
    return int(found[1]) if found else 0


def _by_id(generated: list[dict[str, Any]]) -> dict[int, float]:
    """JSON has no number for a probability of 0, or for what is no number."""
    likeliest = generated[0]["top_logprobs"]
    return {one["id"]: -math.inf if one["logprob"] is None else one["logprob"] for one in likeliest}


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
            raise ServerUnfit(f"llama-server does not start: {error.strerror}.") from None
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
