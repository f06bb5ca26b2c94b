"""Where the server is, as the user has named it, and which parts of that must never be shown."""

import base64
import math
import os
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from seetune.core.errors import ConfigError
from seetune.core.urls import without_secrets

KEY_VARIABLE = "OPENAI_API_KEY"
MOST_REQUESTS = 256
SHORTEST_SECRET = 4
"""Hiding a shorter text would spoil the words of a message, and so give it away."""
_ROUTES = ("/chat/completions", "/completions", "/models")
_EXAMPLE = "http://127.0.0.1:8000/v1"


@dataclass(frozen=True)
class Endpoint:
    """The options of `eval` that are about the server."""

    given: str = field(repr=False)
    """The URL, with any password or query."""
    model: str | None
    timeout: float
    requests: int

    def __post_init__(self) -> None:
        if not 0 < self.timeout < math.inf:
            raise ConfigError("--endpoint-timeout must be a number of seconds above 0.")
        if not 1 <= self.requests <= MOST_REQUESTS:
            raise ConfigError(f"--endpoint-requests must be from 1 to {MOST_REQUESTS}.")
        if not (self.key.isascii() and self.key.isprintable()):
            raise ConfigError(f"{KEY_VARIABLE} has a character that no header can carry. Set it again.")
        for route in _ROUTES:
            if self.url.endswith(route):
                raise ConfigError(f"the URL must end before {route}. Use {self.url.removesuffix(route)}", "--endpoint")

    @cached_property
    def _parts(self) -> SplitResult:
        from httpx2 import URL, InvalidURL

        text = self.given.strip()
        if not text.lower().startswith(("http://", "https://")):
            raise ConfigError(f"the URL must begin with http:// or https://, as in {_EXAMPLE}", "--endpoint")
        try:
            parts, host = urlsplit(text), URL(text).host.encode("idna")
            is_login_cut = "@" in (parts.path or parts.query) + parts.fragment
            if host and parts.port != 0 and " " not in text and not is_login_cut:
                return parts
        except (ValueError, InvalidURL):  # its message would quote what may be a password
            pass
        raise ConfigError(
            f"the URL has no valid host and port. Write it as in {_EXAMPLE}, with a password's signs percent-encoded.",
            "--endpoint",
        )

    @property
    def url(self) -> str:
        """It has no secret, so it may be printed and stored."""
        return without_secrets(self._parts.geturl()).rstrip("/")

    @property
    def is_behind_proxy(self) -> bool:
        """Clusters often set a proxy for all hosts, which then gets the requests for this machine too."""
        from urllib.request import getproxies, proxy_bypass

        is_set = not getproxies().keys().isdisjoint((self._parts.scheme, "all"))
        return is_set and not proxy_bypass(self._parts.netloc.rpartition("@")[2])

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self._parts.query, keep_blank_values=True))

    @property
    def key(self) -> str:
        return os.environ.get(KEY_VARIABLE, "").strip()

    @property
    def _login(self) -> str:
        user, password = (unquote(part or "") for part in (self._parts.username, self._parts.password))
        return base64.b64encode(f"{user}:{password}".encode()).decode() if user or password else ""

    @property
    def authorization(self) -> str:
        """The value of that header. A login in the URL wins over the key, as it does in the OpenAI client."""
        return f"Basic {self._login}" if self._login else f"Bearer {self.key}" if self.key else ""

    def hidden_in(self, message: str) -> str:
        """For what a server says, since some quote the key that they refuse."""
        password = self._parts.password or self._parts.username or ""
        secrets = {self.key, self._login, password, unquote(password), self._parts.query, *self.query.values()}
        for secret in sorted(secrets, key=len, reverse=True):
            message = message.replace(secret, "***") if len(secret) >= SHORTEST_SECRET else message
        return message
