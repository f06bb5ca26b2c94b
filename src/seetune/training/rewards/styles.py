"""The ways in which TRL, ms-swift, EasyR1 and verl call a reward, and which of them a function expects."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image

from seetune.core.errors import did_you_mean
from seetune.training.rewards.calls import Call, Fault, Sample

_OF_TRL = {"prompts", "completion_ids", "log_metric", "log_extra"}
_OF_SWIFT = {"response_token_ids", "is_truncated", "rollout_infos", "finish_reason", "request_id"}
_OF_VERL = {"solution_str", "solution_strs"}
_SOLUTION_NAMES = ("solution", "answer", "ground_truth", "label")
"""A parameter of such a name gets the row's solution, if the rows have no such column."""
_NO_ANSWERS = {*_SOLUTION_NAMES, "prompt", "question", "target", "reference", "gold", "truth", "gt", "row"} - {"answer"}
_NO_LABELS = {"completion", "response", "prediction", "pred", "output"}


@dataclass(frozen=True)
class Function:
    """A user's function, with the module that defines it."""

    call: Callable[..., Any]
    module: Mapping[str, Any]
    options: Mapping[str, Any]

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        try:
            return list(inspect.signature(self.call).parameters.values())
        except (TypeError, ValueError):  # some built-in functions have no signature
            return []

    @cached_property
    def names(self) -> list[str]:
        return [one.name for one in self._parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]

    @cached_property
    def required(self) -> list[str]:
        without_default = [one.name for one in self._parameters if one.default is one.empty]
        return [name for name in without_default if name in self.names and name not in self.options]

    def takes(self, name: str) -> bool:
        return name in self.names or any(one.kind == one.VAR_KEYWORD for one in self._parameters)

    def __call__(self, /, *first: Any, **offered: Any) -> Any:
        """Gives it those of the named arguments that it takes."""
        filled = self.names[: len(first)]
        offered = {name: value for name, value in {**offered, **self.options}.items() if name not in filled}
        if missing := [name for name in self.required if name not in offered and name not in filled]:
            fix = f"It can get: {', '.join(offered) or 'nothing else'}.{did_you_mean(missing[0], offered)}"
            raise Fault(f"needs {missing[0]}, which is no column and not in reward_function_kwargs", fix, of_rows=False)
        return self.call(*first, **{name: value for name, value in offered.items() if self.takes(name)})


def is_orm(function: object) -> bool:
    kind = function if isinstance(function, type) else type(function)
    return any(base.__name__ in ("ORM", "AsyncORM") for base in kind.__mro__)


def style_of(function: Function) -> str:
    """Tells the style from the function's class, signature and module, or raises a fault."""
    names, required = function.names, function.required
    first, second = [*required, "", ""][:2]
    if is_orm(function.call):
        return "swift"
    if _OF_VERL.intersection(names):
        return "verl"
    if _OF_TRL.intersection(names) or (not names and function.takes("completions")):
        return "trl"
    if "completions" in names:
        return "swift" if _OF_SWIFT.intersection(names) else "trl"
    if first in ("reward_input", "reward_inputs") or ("REWARD_TYPE" in function.module and len(required) == 1):
        return "easyr1"
    is_one_answer = first not in _NO_ANSWERS and not (first.endswith("s") and len(first) > 3)
    if is_one_answer and second not in _NO_LABELS and (second or first in ("answer", "text", *_NO_LABELS)):
        return "plain"
    fix = "Set reward_style to trl, swift, easyr1, verl or plain, or write it as (answer, label)."
    raise Fault(f"has the parameters ({', '.join(names)}), which do not tell how to call it", fix, of_rows=False)


def takes_all_at_once(function: Function, style: str) -> bool:
    if style == "easyr1":
        kind = function.module.get("REWARD_TYPE", "sequential" if "reward_input" in function.names else "batch")
        if kind not in ("batch", "sequential"):
            raise Fault(f"has the REWARD_TYPE {kind!r}", "Write batch or sequential.", of_rows=False)
        return bool(kind == "batch")
    return style in ("trl", "swift") or (style == "verl" and "solution_strs" in function.names)


def takes_a_label(function: Function, call: Call) -> bool:
    """Whether the second parameter of a plain function is the label, and not a column or an option."""
    if len(function.names) < 2:
        return not function.names
    second = function.names[1]
    if second in _SOLUTION_NAMES:
        return True
    return second not in call.columns and (second in function.required or second in _NO_ANSWERS)


def columns_of(sample: Sample, function: Function, call: Call) -> dict[str, Any]:
    """Returns the row's columns, with None for those that only other rows have."""
    named = [name for name in _SOLUTION_NAMES if name in function.required and name not in call.columns]
    return dict.fromkeys(call.columns) | dict.fromkeys(("solution", *named), sample.solution) | sample.fields


def _by_column(rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}


def _as_messages(prompt: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def trl_arguments(function: Function, call: Call, completions: list[Any]) -> dict[str, Any]:
    content_of = cache(Path.read_bytes)

    def opened(value: Any, sample: Sample) -> Any:
        """A picture that the data set holds itself is a PIL image in TRL. Its pixels are decoded on their first use."""
        if isinstance(value, list):
            return [opened(one, sample) for one in value]
        with suppress(OSError):  # such as a PDF, which stays a path
            if value in sample.embedded:
                return Image.open(BytesIO(content_of(Path(value))))
        return value

    def row(sample: Sample) -> dict[str, Any]:
        own = {name: opened(value, sample) for name, value in columns_of(sample, function, call).items()}
        of_vlm_r1 = {"image_path": sample.images, "image_grid_thw": sample.grid and np.array(sample.grid)}
        return own | {name: value for name, value in of_vlm_r1.items() if sample.images and own.get(name) is None}

    columns = _by_column([row(sample) for sample in call.samples])
    for name in ("prompt", "completion"):
        if name not in function.names:
            columns.pop(name, None)
    as_texts = isinstance(completions[0], str)
    return columns | {
        "prompts": [one.prompt if as_texts else _as_messages(one.prompt) for one in call.samples],
        "completions": completions,
        "completion_ids": [one.token_ids for one in call.samples],
        "trainer_state": SimpleNamespace(**call.state),
    }


def swift_arguments(function: Function, call: Call) -> dict[str, Any]:
    def row(number: int, sample: Sample) -> dict[str, Any]:
        own = columns_of(sample, function, call) | {
            "messages": [*map(_with_tags, _as_messages(sample.prompt)), {"role": "assistant", "content": sample.text}],
            "prompt_id": sample.prompt_id,
            "request_id": f"{sample.prompt_id}:{call.state['global_step']}:{number}",
            "finish_reason": sample.finish_reason,
            "is_truncated": sample.finish_reason == "length",
            "rollout_infos": {},
            "response_token_ids": sample.token_ids,
        }
        return own | ({"images": [{"bytes": None, "path": path} for path in sample.images]} if sample.images else {})

    columns = _by_column([row(*one) for one in enumerate(call.samples)])
    columns.pop("completions", None)
    return columns | {"trainer_state": SimpleNamespace(**call.state)}


def _with_tags(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(parts := message.get("content"), list):
        return message
    texts = (part if isinstance(part, str) else part.get("text") or f"<{part.get('type')}>" for part in parts)
    return message | {"content": "".join(texts)}


def easyr1_input(sample: Sample) -> dict[str, Any]:
    return {"response": sample.plain_text, "response_length": len(sample.token_ids), "ground_truth": sample.solution}


def verl_arguments(sample: Sample) -> dict[str, Any]:
    extra = sample.fields.get("extra_info") or {}
    return {
        "data_source": sample.fields.get("data_source"),
        "solution_str": sample.plain_text,
        "ground_truth": sample.solution,
        "extra_info": {"num_turns": None, "rollout_reward_scores": {}} | extra if isinstance(extra, dict) else extra,
    }


def verl_batch_arguments(call: Call) -> dict[str, Any]:
    return {f"{name}s": values for name, values in _by_column(list(map(verl_arguments, call.samples))).items()}
