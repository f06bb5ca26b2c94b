"""Where the server listens and whom it answers: from its options, or else from LLaMA-Factory's variables."""

import os
import re
import socket
from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import Any

from seetune.core.errors import ConfigError
from seetune.core.events import Note
from seetune.core.hubs import switched_on

KEY_VARIABLES = ("SEETUNE_API_KEY", "API_KEY")
MOST_AT_ONCE = 256


@dataclass(frozen=True)
class Options:
    """What the server does beside running the model."""

    host: str
    port: int
    name: str | None
    any_name: bool
    """Whether the tuned model answers to names that are not listed."""
    max_concurrent: int | None
    root_path: str
    """A prefix under which the routes are served too."""
    notes: list[Note]
    key: str | None = field(repr=False)


def read_options(
    host: str | None, port: int | None, name: str | None, any_name: bool, max_concurrent: int | None
) -> Options:
    taken: list[str] = []

    def setting(given: object, variable: str) -> str | None:
        if given is not None:
            return str(given)
        if found := os.environ.get(variable, "").strip():
            taken.append(variable)
        return found or None

    def number(given: int | None, variable: str, option: str, allowed: range) -> int | None:
        text = setting(given, variable)
        if text is not None and not (re.fullmatch("[0-9]{1,9}", text) and int(text) in allowed):
            wanted = f"a whole number from {allowed[0]} to {allowed[-1]}"
            raise ConfigError(f"{text!r:.40} is not {wanted}.", variable if given is None else option)
        return None if text is None else int(text)

    host, name = setting(host, "API_HOST") or "127.0.0.1", setting(name, "API_MODEL_NAME")
    port = number(port, "API_PORT", "--port", range(2**16))
    max_concurrent = number(max_concurrent, "MAX_CONCURRENT", "--max-concurrent", range(1, MOST_AT_ONCE + 1))
    root = (setting(None, "FASTAPI_ROOT_PATH") or "").strip("/")
    if not re.fullmatch(r"[\w./~-]*", root, re.ASCII):
        raise ConfigError(f"{root!r:.80} is no plain path, such as /models/mine.", "FASTAPI_ROOT_PATH")
    key = next(filter(None, (setting(None, variable) for variable in KEY_VARIABLES)), None)
    if key and not (key.isascii() and key.isprintable()):
        raise ConfigError("a header cannot carry this key. Use only letters, digits and ASCII's signs.", taken[-1])
    notes = [Note(f"Read from the environment: {', '.join(taken)}.")] if taken else []
    port = 8000 if port is None else port
    return Options(host, port, name, any_name, max_concurrent, root and f"/{root}", notes + _idle_variables(), key)


def _idle_variables() -> list[Note]:
    notes = []
    if switched_on("API_VERBOSE"):
        notes.append(Note("API_VERBOSE: no effect, because requests are never logged."))
    files = {
        "SAFE_MEDIA_PATH": os.environ.get("SAFE_MEDIA_PATH"),
        "ALLOW_LOCAL_FILES": switched_on("ALLOW_LOCAL_FILES"),
    }
    if named := ", ".join(name for name, is_set in files.items() if is_set):
        text = f"{named}: no effect, because a request never opens a local file. Send media as data: URLs."
        notes.append(Note(text, warning=True))
    return notes


def is_loopback(host: str) -> bool:
    """Takes an address or a name. Names are not looked up, since their owner may point them anywhere."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def listening_socket(options: Options) -> socket.socket:
    """Takes the port. Clients that connect before the model is loaded wait for it."""
    try:
        found = socket.getaddrinfo(options.host.strip("[]"), options.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise ConfigError(
            f"{options.host!r:.80} is no address or known name. Give it without a port.", "--host"
        ) from None
    family, *_, address = min(found, key=lambda one: one[0] != socket.AF_INET)
    if not (options.key or is_loopback(str(address[0]))):
        raise ConfigError(
            f"other machines can reach {options.host}, so the server needs a key. Put a long random one into the "
            f"variable {KEY_VARIABLES[0]}, or listen on 127.0.0.1.",
            "--host",
        )
    return bound(address, family)


def bound(address: tuple[Any, ...], family: socket.AddressFamily = socket.AF_INET) -> socket.socket:
    try:
        return socket.create_server(address, family=family, backlog=1024)
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {address[0]}, port {address[1]}: {os.strerror(error.errno or 0)}. Choose another "
            "--port. With --port 0, a free one is taken."
        ) from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
