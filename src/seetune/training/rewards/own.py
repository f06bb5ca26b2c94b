"""The user's own rewards, inside their process: loading them, and calling each in its style."""

import asyncio
import copy
import inspect
import pickle
import sys
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial, reduce
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from seetune.config.reward_names import BUILT_IN_NAMES, name_of, unknown_reward
from seetune.core.errors import ConfigError, did_you_mean
from seetune.metrics.functions import REWARDS, loaded, place_and_name
from seetune.training.rewards import styles
from seetune.training.rewards.calls import Call, Fault, Loading, Values
from seetune.training.rewards.forms import Watch
from seetune.training.rewards.returned import Collector, as_list, fault_of
from seetune.training.rewards.styles import Function

WATCHED_CALLS = 5
"""Watching slows a function down. Only calls whose rewards differ count, since the others may have read nothing."""
Announce = Callable[[int | None], None]
"""Tells the rank that a call starts, for one sample or for all."""


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for the whole run, since a client that a function keeps is bound to its loop."""
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    return loop


def _awaited(returned: Any) -> Any:
    return _loop().run_until_complete(returned) if inspect.isawaitable(returned) else returned


class OwnReward:
    """A function with its style."""

    def __init__(self, name: str, function: Function, style: str) -> None:
        self._name, self.function = name, function
        self.style = styles.style_of(function) if style == "auto" else style
        self._at_once = styles.takes_all_at_once(function, self.style)
        self._watched_calls = WATCHED_CALLS if style == "auto" else 0
        self._wants_messages: bool | None = None

    def __call__(self, call: Call, announce: Announce) -> Values:
        if self.style == "trl":
            return self._as_trl(call, announce)
        call, collector = _copied(call), Collector(self._name, len(call.samples))
        if not self._at_once:
            return collector.finished(self._one_by_one(call, collector, announce))
        announce(None)
        if self.style == "swift":
            returned = self.function([one.text for one in call.samples], **styles.swift_arguments(self.function, call))
        elif self.style == "easyr1":
            returned = self.function(list(map(styles.easyr1_input, call.samples)))
        else:
            returned = self.function(**styles.verl_batch_arguments(call))
        return _of_list(returned, call, collector)

    def _as_trl(self, call: Call, announce: Announce) -> Values:
        """TRL's form follows from the prompts. A function that shows that it wants the other is called again."""
        as_messages = self._wants_messages
        if as_messages is None:
            as_messages = any(not isinstance(one.prompt, str) for one in call.samples)
        watch = Watch(as_messages) if self._watched_calls else None
        outcome = self._trl_call(call, as_messages, watch, announce)
        if watch and watch.wants_the_other:
            watch = Watch(not as_messages)
            again = self._trl_call(call, not as_messages, watch, announce)
            if watch.read_a_message or as_messages:
                outcome, self._wants_messages = again, not as_messages
        if isinstance(outcome, Fault):
            raise outcome
        if watch and watch.read_a_message:
            self._wants_messages, self._watched_calls = True, 0
        elif watch and len(set(outcome.rewards) - {None}) > 1:
            self._watched_calls -= 1
        return outcome

    def _trl_call(self, call: Call, as_messages: bool, watch: Watch | None, announce: Announce) -> Values | Fault:
        call, collector = _copied(call), Collector(self._name, len(call.samples))
        texts = [one.plain_text for one in call.samples]
        plain: list[Any] = [[{"role": "assistant", "content": text}] for text in texts] if as_messages else texts
        arguments = styles.trl_arguments(self.function, call, list(map(watch.completion, texts)) if watch else plain)
        arguments |= {"log_metric": collector.log_metric, "log_extra": collector.log_extra}
        announce(None)
        try:
            with watch.errors_seen() if watch else nullcontext():
                return _of_list(self.function(**arguments), call, collector)
        except Exception as error:  # it is the user's code
            return fault_of(error)

    def _one_by_one(self, call: Call, collector: Collector, announce: Announce) -> list[float | None]:
        """The calls of an async function all run at once. Of several accepted answers, the best counts."""
        calls: list[tuple[int, Any]] = []
        for number, sample in enumerate(call.samples):
            for label in dict.fromkeys(sample.labels if self.style == "plain" else ()) or [None]:
                announce(number)
                try:
                    calls.append((number, self._one(call, number, label)))
                except (Exception, SystemExit) as error:  # it is the user's code
                    raise fault_of(error, number) from None
        if any(inspect.isawaitable(returned) for _, returned in calls):
            announce(None)
            calls = _awaited(_gathered(calls))
        found: list[list[float]] = [[] for _ in call.samples]
        for number, returned in calls:
            if (reward := collector.add(returned, number)) is not None:
                found[number].append(reward)
        return [max(own, default=None) for own in found]

    def _one(self, call: Call, number: int, label: str | None) -> Any:
        function, sample = self.function, call.samples[number]
        if self.style == "easyr1":
            return function(styles.easyr1_input(sample))
        if self.style == "verl":
            return function(**styles.verl_arguments(sample))
        first = (sample.text, label) if styles.takes_a_label(function, call) else (sample.text,)
        return function(*first, **styles.columns_of(sample, function, call))


async def _gathered(calls: list[tuple[int, Any]]) -> list[tuple[int, Any]]:
    async def result(number: int, returned: Awaitable[Any] | Any) -> tuple[int, Any]:
        try:
            return number, await returned if inspect.isawaitable(returned) else returned
        except (Exception, SystemExit) as error:  # it is the user's code
            raise fault_of(error, number) from None

    return await asyncio.gather(*(result(*one) for one in calls))


def _of_list(returned: Any, call: Call, collector: Collector) -> Values:
    listed = as_list(_awaited(returned), len(call.samples))
    return collector.finished([collector.add(one, number) for number, one in enumerate(listed)])


def _copied(call: Call) -> Call:
    """The completions of a row share its columns, and a function may change its arguments."""
    return replace(call, samples=[copy.deepcopy(one) for one in call.samples])


def load_rewards(request: Loading) -> dict[str, OwnReward]:
    """Returns the functions by their entries, less those that are built in."""
    sys.path += [folder for folder in (*_folders_of_files(request), *request.folders, "") if folder not in sys.path]
    _loop()
    load = cache(_module)
    registered = _registered([load("external_plugins", place) for place in request.plugins])
    rewards, makers = {}, []
    for entry in request.entries:
        place, name = place_and_name(entry)
        module: Mapping[str, Any] = {}
        if entry in request.objects:
            found = _explained(REWARDS, name, partial(pickle.loads, request.objects[entry]))[name]
        elif place:
            found = _found_in(module := load(REWARDS, place), place, name)
        elif entry in registered:
            found = registered[entry]
        elif entry in BUILT_IN_NAMES:
            continue
        else:
            raise ConfigError(unknown_reward(entry, list(registered)))
        is_of_swift = not place or styles.is_orm(found)
        if isinstance(found, type):
            makers.append(maker := Function(found, {}, {}))
            found = _explained(REWARDS, name, partial(_instance, maker, request, is_of_swift))
        function = Function(found, getattr(found, "__globals__", module), request.options)
        style = "swift" if is_of_swift else request.style
        try:
            rewards[entry] = OwnReward(name_of(entry), function, style)
        except Fault as fault:
            raise ConfigError(f"{name} {fault.what}. {fault.details}", REWARDS) from None
    takers = [*makers, *(one.function for one in rewards.values())]
    for option in () if any(one.style == "swift" for one in rewards.values()) else request.options:
        if not any(one.takes(option) for one in takers):
            hint = did_you_mean(option, (name for one in takers for name in one.names))
            raise ConfigError(f"reward_function_kwargs: no reward takes {option}.{hint or ' Remove it.'}")
    return rewards


def _folders_of_files(request: Loading) -> list[str]:
    """A file's neighbours come before the working directory, but after the libraries, since one may be math.py."""
    places = (*request.plugins, *(place_and_name(entry)[0] for entry in request.entries))
    return [str(Path(place).expanduser().absolute().parent) for place in places if place.endswith(".py")]


def _module(key: str, place: str) -> Mapping[str, Any]:
    if place.endswith(".py") and not Path(place).expanduser().is_file():
        raise ConfigError(f"there is no file {place}. A path starts at the working directory, {Path.cwd()}.", key)
    return _explained(key, place, partial(loaded, REWARDS, place))


def _explained(key: str, what: str, load: Callable[[], Any]) -> Any:
    try:
        return load()
    except (Exception, SystemExit) as error:  # it is the user's code
        fault = fault_of(error)
        fix = "\nInstall what it imports beside seetune." if isinstance(error, ModuleNotFoundError) else ""
        raise ConfigError(f"cannot load {what}: it {fault.what}\n{fault.details}".strip() + fix, key) from None


def _found_in(module: Mapping[str, Any], place: str, name: str) -> Any:
    first, *rest = name.split(".")
    found = module.get(first)
    if found is None and not place.endswith(".py"):  # a package may import its names only when they are asked for
        found = _explained(REWARDS, place, lambda: getattr(sys.modules.get(place), first, None))
    if not callable(found := reduce(lambda owner, part: getattr(owner, part, None), rest, found)):
        hint = did_you_mean(name, (name for name, one in module.items() if callable(one)))
        raise ConfigError(f"{place} has no function {name}.{hint}", REWARDS)
    return found


def _registered(plugins: list[Mapping[str, Any]]) -> dict[str, Any]:
    """Returns what the plug-ins have put into ms-swift's `orms`. Its own rewards give way to the built-in ones.

    Its `cosine` is left out too, since that reward's flags would not reach it.
    """
    places = (f"swift.{package}{module}" for package in ("plugin", "rewards") for module in ("", ".orm"))
    modules = [vars(sys.modules[place]) for place in places if place in sys.modules]
    tables = [one["orms"] for one in (*modules, *plugins) if isinstance(one.get("orms"), Mapping)]
    return {
        name: kind
        for table in tables
        for name, kind in table.items()
        if name not in (*BUILT_IN_NAMES, "cosine") or not getattr(kind, "__module__", "").startswith("swift.")
    }


def _instance(maker: Function, request: Loading, is_of_swift: bool) -> Any:
    """ms-swift gives a class its flags as `args`. Before its release 4, it gave those that the class names.

    To any other class, a `beta` or a `model` is its own.
    """
    flags = request.arguments | request.options
    if not is_of_swift:
        return maker(**request.options, **({"args": SimpleNamespace(**flags)} if "args" in maker.required else {}))
    named = {name: flags[name] for name in maker.names if name in flags}
    return maker(**named, args=SimpleNamespace(**flags))
