"""A request's failure, in the shape of OpenAI's errors."""

import json
import traceback
from typing import Any

from starlette.responses import Response

from seetune.core.errors import BadRow
from seetune.core.terminal import say

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 500: {"X-Should-Retry": "false"}}
"""OpenAI's clients would try twice more after a 500, and the model would fail in the same way."""


class ApiError(Exception):
    """It ends one request. `param` is the place in the request that is at fault, and starts the message."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.param, self.code, self.status = param, code, status

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return json_response(self.body(), self.status, _HEADERS.get(self.status))


def as_json(value: Any) -> str:
    """In ASCII, since some readers of events also end a line at Unicode's separators."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(as_json(value), status, headers, "application/json")


def refusal(bad: BadRow, param: str | None) -> ApiError:
    return ApiError(f"{bad.message.replace('the row', 'the request')}.", param, bad.kind)


def unexpected(error: Exception) -> ApiError:
    """Prints where it happened, but not its message, which may quote the prompt."""
    name = type(error).__name__
    say(f"A request failed with {name}:\n{''.join(traceback.format_tb(error.__traceback__))}", stderr=True, end="")
    return ApiError(f"The request failed with {name}. The server's log says where.", code="internal_error", status=500)
