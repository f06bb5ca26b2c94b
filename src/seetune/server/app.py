"""The Starlette application: its routes, behind the guards."""

import time
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Mount, Route

from seetune.server.completions import Completions
from seetune.server.errors import ApiError, json_response
from seetune.server.guards import Guards
from seetune.server.options import Options
from seetune.server.service import Service


def make_app(service: Service, options: Options) -> Starlette:
    created = int(time.time())

    def card(name: str | None) -> dict[str, Any]:
        model = service.model(name)
        about = {"id": model.name, "object": "model", "created": created, "owned_by": "seetune"}
        return about | {"max_model_len": model.most_tokens}

    async def models(request: Request) -> Response:
        return json_response({"object": "list", "data": list(map(card, service.models))})

    async def model(request: Request) -> Response:
        return json_response(card(request.path_params["name"]))

    async def health(request: Request) -> Response:
        return json_response({"status": "ok", "requests": service.requests, "running": service.scheduler.running})

    routes: list[BaseRoute] = [
        Route("/health", health),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/v1/chat/completions", Completions(service), methods=["POST"]),
    ]
    under_root = [Mount(options.root_path, routes=routes)] if options.root_path else []
    guards = Middleware(Guards, options.key, options.host, {"/health", f"{options.root_path}/health"})
    handlers = dict.fromkeys((ApiError, HTTPException), _refused)
    return Starlette(routes=[*routes, *under_root], middleware=[guards], exception_handlers=handlers)


async def _refused(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        text = f"{error.detail}. This server has POST /v1/chat/completions, GET /v1/models and GET /health."
        error = ApiError(text, code="unknown_route", status=error.status_code)
    assert isinstance(error, ApiError)
    return error.response()
