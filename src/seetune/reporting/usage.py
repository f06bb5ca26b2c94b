"""What a model card says about using the model: its question, a call that answers it, and the units of its boxes."""

import json
import re
from dataclasses import dataclass
from typing import Any

from seetune.core.task import Task

FILES = {"image": "picture.jpg", "video": "clip.mp4"}
_PICTURE = f'load_image("{FILES["image"]}")'
"""Unlike a path in a message, this turns a photo upright."""
_TAG = re.compile(r"(?<!\\)<(image|video)>")
_STOCK_CALL = """\
from transformers import {model_class}, {processor_class}
{imports}
folder = {folder}
model = {model_class}.from_pretrained(folder)
{processor} = {processor_class}.from_pretrained(folder)

{inputs}
output = model.generate(**inputs.to({placed}), max_new_tokens={max_new_tokens})
answer = {processor}.decode(output[0, inputs["input_ids"].shape[1] :])
print(answer.removesuffix({end}).strip())"""
_FROM_MESSAGES = """\
{content}
inputs = {processor}.apply_chat_template(
    messages,
    add_generation_prompt=True,
    tokenize=True,
    return_dict=True,
    return_tensors="pt",
)"""


@dataclass(frozen=True)
class Interface:
    """What a caller must know of an exported model's family."""

    classes: tuple[str, str] | None
    """The stock ones that load the model and its processor, if there are any."""
    end: str
    """The token that ends an answer."""
    max_new_tokens: int
    plain_roles: tuple[str, ...] = ()
    """The roles whose content the chat template takes only as a string."""
    request: tuple[str, ...] | None = None
    """For a processor without a chat template, the text before the question. It is empty if it takes no question."""
    box_example: str = ""
    box_units: str = ""

    @property
    def reads_only_text(self) -> bool:
        return bool(self.classes and self.classes[1] == "AutoTokenizer")


def question_of(task: Task) -> list[str]:
    """Returns the lines that state training's question and system prompt."""
    lines = []
    if task.question is not None and (asked := _without_tags(task.question)):
        lines += ["The model was trained on this question, so ask it in the same words:", "", *_fenced(asked), ""]
    elif task.question is not None:
        lines += ["The model was trained on media without a question, so ask it none.", ""]
    if task.system:
        lines += ["Its system prompt was:", "", *_fenced(task.system), ""]
    return lines


def usage(name: str, task: Task, interface: Interface) -> list[str]:
    """Returns the lines of the card's section."""
    lines = question_of(task)
    example = "What is the capital of France?" if interface.reads_only_text else "<image>What is in this picture?"
    question = example if task.question is None else task.question
    # Stock processors sample a video in their own ways, and seetune does so as in training.
    if interface.classes and "video" not in _TAG.findall(question):
        lines += ["This call answers with stock transformers:", ""]
        lines += _fenced(_stock_call(name, task.system, question, interface), "python")
    else:
        layout = "" if interface.classes else "It has the base model's layout and code, which seetune does not need. "
        lines += [f"{layout}This call answers with seetune:", ""]
        lines += _fenced(_our_call(name, task.system, question), "python")
    if task.kind == "boxes":
        lines += ["", "### Boxes", ""]
        if task.lists_objects:
            lines += ["An answer lists the objects in this form:", "", *_fenced(interface.box_example), ""]
            lines += [f"The numbers of a box are {interface.box_units}."]
        else:
            lines += [f"Boxes are worded as in training. seetune takes their numbers as {interface.box_units}."]
        lines += ["`seetune predict` gives the boxes as x1, y1, x2, y2 in pixels of the file."]
    return lines


def _stock_call(name: str, system: str | None, question: str, interface: Interface) -> str:
    assert interface.classes
    model_class, processor_class = interface.classes
    processor = processor_class.removeprefix("Auto").lower()
    if interface.request is None:
        turns = {"system": system} if system else {}
        messages = _messages(turns | {"user": question}, interface)
        inputs = _FROM_MESSAGES.format(content=messages, processor=processor)
    else:
        text = "".join(f"text={_literal(before + _without_tags(question))}, " for before in interface.request)
        inputs = f'inputs = processor({text}images={_PICTURE}, return_tensors="pt")'
    return _STOCK_CALL.format(
        imports="from transformers.image_utils import load_image\n" * (_PICTURE in inputs),
        model_class=model_class,
        processor_class=processor_class,
        folder=_literal(name),
        processor=processor,
        inputs=inputs,
        placed="model.device" if interface.reads_only_text else "model.device, model.dtype",
        max_new_tokens=interface.max_new_tokens,
        end=_literal(interface.end),
    )


def _messages(turns: dict[str, str], interface: Interface) -> str:
    lines = ["messages = ["]
    for role, text in turns.items():
        if interface.reads_only_text or (role == "system" and role in interface.plain_roles):
            lines.append(f"    {_literal({'role': role, 'content': text})},")
            continue
        lines.append(f'    {{"role": "{role}", "content": [')
        for number, piece in enumerate(_TAG.split(text)):
            if number % 2:
                lines.append(f'        {{"type": "image", "image": {_PICTURE}}},')
            elif piece:
                lines.append(f'        {{"type": "text", "text": {_literal(piece)}}},')
        lines.append("    ]},")
    return "\n".join([*lines, "]"])


def _our_call(name: str, system: str | None, question: str) -> str:
    kinds = _TAG.findall(question)
    options: dict[str, Any] = {kind: [FILES[kind]] * kinds.count(kind) for kind in kinds}
    options |= {"default_system": system} if system else {}
    arguments = [_literal(name), _literal(question), *(f"{key}={_literal(value)}" for key, value in options.items())]
    return f"import seetune\n\nprint(seetune.chat({', '.join(arguments)}))"


def _without_tags(question: str) -> str:
    return _TAG.sub("", question).strip()


def _literal(value: Any) -> str:
    """JSON's strings, lists and objects are Python's too."""
    return json.dumps(value, ensure_ascii=False)


def _fenced(text: str, language: str = "text") -> list[str]:
    """The fence is longer than any that the text holds."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return [fence + language, text, fence]
