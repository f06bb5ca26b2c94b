"""How `reward_funcs` names its rewards, and what can be refused before any of their code runs."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from os.path import expanduser, isfile
from typing import Annotated, Any

from pydantic import BeforeValidator

from seetune.config.values import parsed
from seetune.core.errors import did_you_mean
from seetune.metrics.functions import place_and_name

BUILT_IN_NAMES = (
    *("accuracy", "format", "box_iou", "box_f1", "point_in_box", "anls", "soft_overlong", "repetition"),
    *("exact_match", "class_accuracy", "vqa_accuracy", "relaxed_accuracy", "rouge-l"),
    *("field_f1", "all_fields_right", "valid_json"),
)
_OF_SWIFT = {"cosine": "CosineReward", "react_format": "ReActFormat", "toolbench": "ReactORM", "math": "MathORM"}
_UNFIT_METRICS = {
    **dict.fromkeys(("map", "map50"), "it scores a whole set, and spare boxes cost nothing. Use box_f1"),
    "box_precision": "one sure box would earn all of it. Use box_f1",
    "box_recall": "spare boxes would cost nothing. Use box_f1",
    "macro_f1": "it scores a whole set. Use class_accuracy",
}
_SECRET = re.compile(r"(api_?key|secret|password|(^|access_|auth_|api_|hf_)token)$", re.IGNORECASE)
_COMMA = re.compile("[,\uff0c]")


def _entries(value: Any) -> Any:
    """Splits a text at its commas, but not at one in the path of a file that exists."""
    value = parsed(value)
    if isinstance(value, list | tuple | dict):
        return value
    text, entries = str(value), []
    while text:
        ends = [*(comma.start() for comma in _COMMA.finditer(text)), len(text)]
        end = next((end for end in ends if _names_a_file(text[:end].strip())), ends[0])
        entries.append(text[:end].strip())
        text = text[end + 1 :]
    return list(filter(None, entries))


def _names_a_file(entry: str) -> bool:
    # pathlib would raise on a name that is too long, and on an unknown user's home.
    return any(isfile(expanduser(path)) for path in (entry, place_and_name(entry)[0]))  # noqa: PTH111, PTH113


Entries = Annotated[tuple[str, ...], BeforeValidator(_entries)]


def name_of(entry: str) -> str:
    """Returns the name under which a reward is logged. That of a method is without its class."""
    return place_and_name(entry)[1].rpartition(".")[2]


def unknown_reward(name: str, registered: Sequence[str] = ()) -> str:
    """Returns the refusal of a name without a file."""
    if name in _OF_SWIFT:
        return (
            f"reward_funcs: ms-swift's {name} is not built in. With ms-swift installed, write "
            f"swift.rewards.orm:{_OF_SWIFT[name]}, and put its flags into reward_function_kwargs."
        )
    if name in _UNFIT_METRICS:
        return f"reward_funcs: {name} is no reward, because {_UNFIT_METRICS[name]}."
    if name.endswith(".py"):
        return f"reward_funcs: {name} names no function. Write {name}:NAME."
    known = [*BUILT_IN_NAMES, *registered]
    return (
        f"reward_funcs: there is no reward '{name}'.{did_you_mean(name.lower(), known)} Name your own as file.py:name, "
        f"or choose from: {', '.join(dict.fromkeys(known))}."
    )


def faults_of_options(names: Iterable[str]) -> Iterator[str]:
    for name in filter(_SECRET.search, names):
        yield (
            f"reward_function_kwargs: {name} looks like a secret, and settings are stored with the run. Have the "
            "function read it from an environment variable."
        )


def faults_of(entries: Sequence[str], weights: Sequence[float], plugins: Sequence[str]) -> Iterator[str]:
    if not entries:
        yield "reward_funcs is missing. Name a built-in reward, such as accuracy, or your own as file.py:name."
    elif weights and len(weights) != len(entries):
        yield f"reward_weights has {len(weights)} values for the {len(entries)} of reward_funcs. Give one for each."
    elif weights and not any(weights):
        yield "reward_weights are all 0, so nothing would be learned. Raise one of them."
    for entry in entries:
        place, name = place_and_name(entry)
        if ":" not in entry or entry.endswith(".py"):
            if entry not in BUILT_IN_NAMES and not plugins:
                yield unknown_reward(entry)
        elif not place or not all(part.isidentifier() for part in name.split(".")):
            yield f"reward_funcs: '{entry}' must be file.py:name or module:name."
    for name in (name for name, count in Counter(map(name_of, entries)).items() if count > 1):
        yield (
            f"reward_funcs has two rewards that are called {name}, and each is logged by its name. Remove one, or give "
            f"it another name in its file, as in `other = {name}`."
        )
