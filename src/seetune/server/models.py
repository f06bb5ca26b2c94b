"""The models that a server has: the tuned one, and beside an adapter its base."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from seetune.config.runs import OpenedRun
from seetune.config.schema import RunConfig
from seetune.core.device import allocated_bytes, is_gpu, usable_bytes
from seetune.core.errors import ConfigError, ResourceError
from seetune.core.events import Note, Reporter
from seetune.families.base import Family
from seetune.inference.generation import longest_prompt
from seetune.inference.loading import load_to_answer, open_to_answer, read_family
from seetune.inference.runner import Runner
from seetune.model.adapter_use import adapter_off, only_adds
from seetune.model.kv_cache import CAPACITY_STEP, GROWTH
from seetune.model.loading import inference_spec
from seetune.model.pinning import check_base
from seetune.model.states import bytes_per_token
from seetune.server import limits
from seetune.server.calls import CallFormat, call_format

BASE_NAME = "base"
AT_ONCE_ON_GPU, AT_ONCE_ON_CPU = 32, 8
FEWEST_TOKENS = 4096
"""A request of this length is tried, however little memory there seems to be."""
CACHE_SHARE = 0.4
"""Of the memory that the weights leave, for the keys and values of one model. The other may take as much."""


@dataclass(frozen=True, eq=False)
class Model:
    """A model under the name that requests give."""

    name: str
    runner: Runner
    in_use: Callable[[], AbstractContextManager[None]]
    """The runner is this model only within it."""
    on_engine: bool
    """If not, the stock `generate` answers one request at a time."""
    at_once: int
    cache_tokens: int
    """The places of all slots together that the memory holds."""
    most_tokens: int
    """Of a prompt and its answer."""
    calls: CallFormat | None
    writing: threading.Lock = field(repr=False)
    """Held while a prompt is written, since tokenizers and processors are not made for several threads."""

    @property
    def family(self) -> Family:
        return self.runner.family

    def slots_for(self, tokens: int) -> int:
        """Returns how many rows can run beside one of that length, since every slot is as long as the longest."""
        return max(min(int(self.cache_tokens / (GROWTH * tokens + CAPACITY_STEP)), self.at_once), 1)


def path_of(run: OpenedRun) -> str:
    """Returns the folder of the last adapter or else of the model, or its name on the hub."""
    model = run.config.model
    return str(Path((model.model_name_or_path, *model.adapter_name_or_path)[-1]).expanduser())


def name_of(path: str) -> str:
    """Returns only the last part of a folder, so that no client learns a path."""
    return Path(path).resolve().name if Path(path).is_dir() else path


def load_models(
    run: OpenedRun, name: str, with_base: bool, at_once: int | None, report: Reporter, any_base: bool = False
) -> tuple[list[Model], RunConfig]:
    """Returns the tuned model first, and the settings that all of them answer with.

    With `any_base`, a model without an adapter gets its base too, which takes as much memory again.
    """
    run, config, family, ranks = open_to_answer(run, report)
    has_adapter = bool(config.model.adapter_name_or_path)
    base = config.model.without_adapters() if with_base and has_adapter else run.base if any_base else None
    base_name = BASE_NAME if name != BASE_NAME else f"{BASE_NAME}-model"
    base_family, shares = None, False
    if base:
        with _base_is_optional(report):
            check_base(run, ranks, report)
            base_family = read_family(base, config, report)
            base_spec = inference_spec(base, config.prompt, base_family)
            shares = only_adds(inference_spec(config.model, config.prompt, family), base_spec)
    tuned = load_to_answer(run, config, family, ranks, report, merged=not shares)
    runners: dict[str, tuple[Runner, Callable[[], AbstractContextManager[None]]]] = {name: (tuned, nullcontext)}
    if shares:
        runners[base_name] = tuned, partial(adapter_off, tuned.module)
    elif base and base_family:
        if not any_base:
            report(Note("This adapter cannot be switched off, so the base is loaded beside it. --no-base saves that."))
        with _base_is_optional(report):
            runners[base_name] = load_to_answer(run, config.with_model(base), base_family, ranks, report), nullcontext

    weights = {id(weight): weight.nbytes for runner, _ in runners.values() for weight in runner.module.parameters()}
    free = usable_bytes(ranks.device) - (allocated_bytes(ranks.device) or sum(weights.values()))
    at_once = at_once or (AT_ONCE_ON_GPU if is_gpu(ranks.device) else AT_ONCE_ON_CPU)
    writing, models = threading.Lock(), []
    for own_name, (runner, in_use) in runners.items():
        on_engine, own = runner.runs_on_engine(config.generation), runner.family
        cache_tokens = int(CACHE_SHARE * free / _bytes_per_token(runner)) if on_engine else limits.TOKENS
        most = min(longest_prompt(own, config.rows), limits.TOKENS, max(cache_tokens, FEWEST_TOKENS))
        calls = call_format(own.renderer)
        models.append(
            Model(own_name, runner, in_use, on_engine, at_once if on_engine else 1, cache_tokens, most, calls, writing)
        )
    return models, config


def _bytes_per_token(runner: Runner) -> int:
    family, model = runner.family, runner.model
    return bytes_per_token(family.config.get_text_config(), family.decoder.layers(model.stock), model.compute_dtype)


@contextmanager
def _base_is_optional(report: Reporter) -> Iterator[None]:
    try:
        yield
    except (ConfigError, ResourceError) as error:
        report(Note(f"The base model is not served. {error}", warning=True))
