"""What reaches a model, seen through torch's hooks."""

from contextlib import contextmanager

import torch
from torch.nn.modules.module import register_module_forward_pre_hook


@contextmanager
def _first_inputs(is_wanted):
    found = []

    def note(module, inputs):
        if is_wanted(module) and inputs and not inputs[0].is_meta:
            found.append(inputs[0].detach().clone())

    with register_module_forward_pre_hook(note):
        yield found


def pixels_fed():
    """A list that gets the patches of each call of a Qwen's vision encoder."""
    return _first_inputs(lambda module: type(module).__name__.endswith("PatchEmbed"))


def tokens_fed():
    """A list that gets the ids of each call of an embedding."""
    return _first_inputs(lambda module: isinstance(module, torch.nn.Embedding))


def pixels_of_answer(talk, **media):
    """The patches that a new conversation feeds for those media."""
    talk.clear()
    with pixels_fed() as calls:
        talk.ask("What?", **media)
    return calls[-1].tolist()
