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

_SERVED_CALL = """\
{imports}from openai import OpenAI
{picture}
{messages}
client = OpenAI(base_url="http://127.0.0.1:8080/v1", api_key="none")
reply = client.chat.completions.create(model={name}, messages=messages, max_tokens={max_new_tokens})
print(reply.choices[0].message.content.strip())"""
_BASE64 = f'\npicture = "data:image/jpeg;base64," + base64.b64encode(open("{FILES["image"]}", "rb").read()).decode()'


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
    served_as: str | None = None
    """For GGUF files, the model's name in a request to llama-server."""

    @property
    def reads_only_text(self) -> bool:
        return bool(self.classes and self.classes[1] == "AutoTokenizer")


def question_of(task: Task) -> list[str]:
    """Returns the lines that state training's question and system prompt."""
    lines = []
    if task.question is not None and (asked := _without_tags(task.question)):
        lines += ["The model was trained on this question, so ask it in the same words:", "", *fenced(asked), ""]
    elif task.question is not None:
        lines += ["The model was trained on media without a question, so ask it none.", ""]
    if task.system:
        lines += ["Send it the system prompt that it was trained with:", "", *fenced(task.system), ""]
    return lines


def usage(name: str, task: Task, interface: Interface) -> list[str]:
    """Returns the lines of the card's section."""
    lines = question_of(task)
    example = "What is the capital of France?" if interface.reads_only_text else "<image>What is in this picture?"
    question = example if task.question is None else task.question
    # Stock processors sample a video in their own ways, and seetune does so as in training.
    if interface.served_as:
        lines += ["This call asks llama-server, once it is started as below:", ""]
        lines += fenced(_served_call(task.system, question, interface), "python")
    elif interface.classes and "video" not in _TAG.findall(question):
        lines += ["This call answers with stock transformers:", ""]
        lines += fenced(_stock_call(name, task.system, question, interface), "python")
    else:
        layout = "" if interface.classes else "It has the base model's layout and code, which seetune does not need. "
        lines += [f"{layout}This call answers with seetune:", ""]
        lines += fenced(_our_call(name, task.system, question), "python")
    if task.kind == "boxes":
        lines += ["", "### Boxes", ""]
        if task.lists_objects:
            lines += ["An answer lists the objects in this form:", "", *fenced(interface.box_example), ""]
            lines += [f"The numbers of a box are {interface.box_units}."]
        else:
            lines += [f"Boxes are worded as in training. seetune takes their numbers as {interface.box_units}."]
        if not interface.served_as:
            lines += ["`seetune predict` gives the boxes as x1, y1, x2, y2 in pixels of the file."]
    return lines


def _stock_call(name: str, system: str | None, question: str, interface: Interface) -> str:
    assert interface.classes
    model_class, processor_class = interface.classes
    processor = processor_class.removeprefix("Auto").lower()
    if interface.request is None:
        messages = _messages(system, question, interface, f'{{"type": "image", "image": {_PICTURE}}}')
        inputs = _FROM_MESSAGES.format(content=messages, processor=processor)
    else:
        text = "".join(f"text={literal(before + _without_tags(question))}, " for before in interface.request)
        inputs = f'inputs = processor({text}images={_PICTURE}, return_tensors="pt")'
    return _STOCK_CALL.format(
        imports="from transformers.image_utils import load_image\n" * (_PICTURE in inputs),
        model_class=model_class,
        processor_class=processor_class,
        folder=literal(name),
        processor=processor,
        inputs=inputs,
        placed="model.device" if interface.reads_only_text else "model.device, model.dtype",
        max_new_tokens=interface.max_new_tokens,
        end=literal(interface.end),
    )


def _served_call(system: str | None, question: str, interface: Interface) -> str:
    has_picture = bool(_TAG.search(question))
    return _SERVED_CALL.format(
        imports="import base64\n\n" * has_picture,
        picture=_BASE64 * has_picture,
        messages=_messages(system, question, interface, '{"type": "image_url", "image_url": {"url": picture}}'),
        name=literal(interface.served_as),
        max_new_tokens=interface.max_new_tokens,
    )


def _messages(system: str | None, question: str, interface: Interface, picture: str) -> str:
    turns = ({"system": system} if system else {}) | {"user": question}
    lines = ["messages = ["]
    for role, text in turns.items():
        if interface.reads_only_text or (role == "system" and role in interface.plain_roles):
            lines.append(f"    {literal({'role': role, 'content': text})},")
            continue
        lines.append(f'    {{"role": "{role}", "content": [')
        for number, piece in enumerate(_TAG.split(text)):
            if number % 2:
                lines.append(f"        {picture},")
            elif piece:
                lines.append(f'        {{"type": "text", "text": {literal(piece)}}},')
        lines.append("    ]},")
    return "\n".join([*lines, "]"])


def _our_call(name: str, system: str | None, question: str) -> str:
    kinds = _TAG.findall(question)
    options: dict[str, Any] = {kind: [FILES[kind]] * kinds.count(kind) for kind in kinds}
    options |= {"default_system": system} if system else {}
    arguments = [literal(name), literal(question), *(f"{key}={literal(value)}" for key, value in options.items())]
    return f"import seetune\n\nprint(seetune.chat({', '.join(arguments)}))"


def _without_tags(question: str) -> str:
    return _TAG.sub("", question).strip()


def literal(value: Any) -> str:
    """JSON's strings, lists and objects are Python's too."""
    return json.dumps(value, ensure_ascii=False)


def fenced(text: str, language: str = "text") -> list[str]:
    """The fence is longer than any that the text holds."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return [fence + language, text, fence]
