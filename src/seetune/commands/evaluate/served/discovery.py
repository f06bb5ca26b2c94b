"""Which engine answers at an endpoint, and which of its models is the run's."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from seetune.commands.evaluate.served.client import Client, Failure
from seetune.commands.evaluate.served.endpoint import KEY_VARIABLE, Endpoint
from seetune.commands.evaluate.served.replies import ListedModel
from seetune.commands.export.engines import LLAMA_CPP, OLLAMA, SEETUNE, SGLANG, VLLM, served_name
from seetune.core.errors import ConfigError

TRANSFORMERS = "transformers"
OLLAMA_FINGERPRINT = "fp_ollama"
MOST_NAMED = 10
NOT_READY = (429, 502, 503, 504)
THROUGH_A_PROXY = "The request went through a proxy, which NO_PROXY=HOST would avoid."
_OWNERS = {"seetune": SEETUNE, "vllm": VLLM, "sglang": SGLANG, "llamacpp": LLAMA_CPP, "library": OLLAMA}


@dataclass(frozen=True)
class Server:
    """What an endpoint has said about itself."""

    model: str
    engine: str | None
    listed: tuple[str, ...] = ()


def discover(client: Client, folder: Path | None) -> Server:
    """Raises `ConfigError` if no server of the OpenAI API answers there."""
    endpoint, listing = client.endpoint, client.models()
    if not isinstance(listing, Failure):
        models = listing.data or []
        engine = next(filter(None, map(_engine_of, models)), None)
        model = endpoint.model or _chosen(models, engine, folder, endpoint)
        return Server(model, engine, tuple(one.id for one in models))
    # A small server or a gateway may have nothing but /chat/completions.
    is_in_the_way = listing.is_silence or listing.status in (401, *NOT_READY)
    if not is_in_the_way and (endpoint.model or (listing.status and endpoint.url.endswith("/v1"))):
        return Server(endpoint.model or (served_name(folder) if folder else "model"), None)
    advice = advice_on(listing, endpoint)
    if endpoint.is_behind_proxy:
        advice = f"{THROUGH_A_PROXY} {advice}"
    raise ConfigError(f"at {endpoint.url}/models, {listing.message}. {advice}", "--endpoint")


def advice_on(failure: Failure, endpoint: Endpoint) -> str:
    if failure.status in (401, 403):
        if not endpoint.authorization:
            return f"Set {KEY_VARIABLE} to the server's key."
        return f"Check {KEY_VARIABLE if endpoint.authorization.startswith('Bearer') else 'the login in the URL'}."
    if failure.kind == "unreachable":
        return "Check that the server runs, and the URL's scheme, host and port."
    if failure.kind == "timed_out" or failure.status in NOT_READY:
        return "Wait until the server is ready, or see its log."
    if not endpoint.url.endswith("/v1"):
        return f"The URL usually ends in /v1, as in {endpoint.url}/v1"
    return "Check that this is the port of the OpenAI API. If the server lists no models, give --endpoint-model NAME."


def models_named(ids: Sequence[str]) -> str:
    more = f", and {len(ids) - MOST_NAMED:,} more" if len(ids) > MOST_NAMED else ""
    return ", ".join(f"{one!r:.200}" for one in ids[:MOST_NAMED]) + more


def _engine_of(model: ListedModel) -> str | None:
    """transformers names the model's owner on the hub, which may be anyone."""
    if model.status is not None and model.owned_by != "llamacpp":
        return TRANSFORMERS
    return _OWNERS.get(model.owned_by or "")


def _chosen(models: list[ListedModel], engine: str | None, folder: Path | None, endpoint: Endpoint) -> str:
    if not models:
        raise ConfigError(f"{endpoint.url} lists no model. Load one, or give --endpoint-model NAME.", "--endpoint")
    names = (folder.resolve().name, served_name(folder)) if folder else ()
    guesses = [
        models[:1] if engine == SEETUNE else models,  # it lists the base model second
        [one for one in models if PurePosixPath(one.id).name.removesuffix(":latest") in names],
        [one for one in models if one.is_loaded],
        [one for one in models if one.parent],
    ]
    if guess := next((guess for guess in guesses if len(guess) == 1), None):
        return guess[0].id
    named = models_named([one.id for one in models])
    raise ConfigError(f"{endpoint.url} has several models: {named}. Choose with --endpoint-model NAME.", "--endpoint")
