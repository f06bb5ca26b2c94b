"""Tools and calls as text: by the checkpoint's chat template if it knows them, else as Qwen2.5 was trained on them."""

import json
from collections.abc import Sequence
from typing import Any, Literal

from seetune.core.conversation import Call
from seetune.core.errors import BadRow
from seetune.families.chat.template import MARKER, TEMPLATE_ERRORS, Framing, Template, message

# The wording is Qwen's, to the letter.
_OFFER = (
    "\n\n# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
    "You are provided with function signatures within <tools></tools> XML tags:\n<tools>\n%s\n</tools>\n\n"
    "For each function call, return a json object with function name and arguments within <tool_call></tool_call> "
    'XML tags:\n<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>'
)


class QwenTools:
    """Tools and calls in Qwen2.5's format, for a template that knows none."""

    def offer(self, system: str, tools: Sequence[str]) -> str:
        """Returns the whole system prompt."""
        return system + _OFFER % "\n".join(tools)

    def write_calls(self, calls: Sequence[Call], text_before: str) -> str:
        named = [(json.dumps(call.name, ensure_ascii=False), call.arguments) for call in calls]
        written = [f'<tool_call>\n{{"name": {name}, "arguments": {given}}}\n</tool_call>' for name, given in named]
        gap = "\n" if text_before and not text_before.endswith("\n") else ""
        return gap + "\n".join(written)


class TemplateTools:
    """Tools and calls as the chat template writes them. Each row's go through it, and their text is cut out."""

    def __init__(self, template: Template, framing: Framing) -> None:
        self._template, self._framing = template, framing

    def offer(self, system: str, tools: Sequence[str]) -> str:
        frames = self._framing.frames
        messages = [message("system", system), message("user")] if system else [message("user")]
        text = self._render(messages, tools=[json.loads(tool) for tool in tools])
        rest = frames["system"].footer + frames["user"].header + MARKER + frames["user"].footer
        return text.removeprefix(self._framing.opening + frames["system"].header).removesuffix(rest)

    def write_calls(self, calls: Sequence[Call], text_before: str) -> str:
        user, answer = self._framing.frames["user"], self._framing.frames["assistant"]
        functions = [{"name": call.name, "arguments": json.loads(call.arguments)} for call in calls]
        content = MARKER if text_before else ""
        calling = {"role": "assistant", "content": content, "tool_calls": [{"function": f} for f in functions]}
        text = self._render([message("user"), calling, message("user")])
        before = self._render([message("user")]) + answer.header + content
        return text.removeprefix(before).removesuffix(answer.footer + user.header + MARKER + user.footer)

    def _render(self, messages: list[dict[str, Any]], **options: Any) -> str:
        try:
            return self._template(messages, **options)
        except TEMPLATE_ERRORS as error:
            raise BadRow("invalid_tool", f"the chat template refuses a tool or call ({error}); use objects") from None


def tool_format(template: Template, framing: Framing) -> QwenTools | TemplateTools | None:
    """Returns None if the template has a tool format of its own, since Qwen's would teach the model a wrong one."""
    tool = {"type": "function", "function": {"name": "SEETUNE-TOOL", "description": "", "parameters": {}}}
    try:
        if "SEETUNE-TOOL" not in template([message("user")], tools=[tool]):
            return QwenTools()
        result = template([message("user"), message("assistant"), {"role": "tool", "content": MARKER}])
    except TEMPLATE_ERRORS:
        return None
    like_qwen = f"{framing.frames['user'].header}<tool_response>\n{MARKER}\n</tool_response>" in result
    return TemplateTools(template, framing) if like_qwen and "system" in framing.frames else None


def call_style(tools: QwenTools | TemplateTools) -> Literal["json", "xml"] | None:
    """Tells whether calls are written as Qwen2.5 or as Qwen3.5 writes them."""
    calls = [Call("look", '{"at": "it"}')]
    try:
        written = tools.write_calls(calls, "")
    except BadRow:
        return None
    if written == QwenTools().write_calls(calls, ""):
        return "json"
    return "xml" if "<tool_call>\n<function=look>\n<parameter=at>" in written else None
