"""The parts of a server's replies that are read. Engines add fields of their own, and leave others out."""

from typing import Any

from pydantic import BaseModel, Field


class ListedModel(BaseModel):
    id: str
    owned_by: str | None = None
    parent: str | None = None
    """For an adapter on vLLM or SGLang, its base."""
    status: Any = None
    """`transformers serve` and llama.cpp's router say whether the model is loaded."""

    @property
    def is_loaded(self) -> bool:
        return isinstance(self.status, dict) and self.status.get("value") == "loaded"


class Listing(BaseModel):
    data: list[ListedModel] | None
    """Ollama has null while it has no model."""


class Function(BaseModel):
    name: str
    arguments: Any = None


class ToolCall(BaseModel):
    function: Function


class Part(BaseModel):
    text: str = ""


class Message(BaseModel):
    content: str | list[Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    """The name in Ollama and in newer vLLM."""
    tool_calls: list[ToolCall] | None = None

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content or ""

    @property
    def thought(self) -> str:
        return self.reasoning_content or self.reasoning or ""


class Choice(BaseModel):
    message: Message
    finish_reason: str | None = None


class Usage(BaseModel):
    prompt_tokens: int | None = None


class Reply(BaseModel):
    """A chat completion."""

    choices: list[Choice] = Field(min_length=1)
    usage: Usage | None = None
    system_fingerprint: str | None = None

    @property
    def message(self) -> Message:
        return self.choices[0].message

    @property
    def is_cut_off(self) -> bool:
        return self.choices[0].finish_reason == "length"

    @property
    def prompt_tokens(self) -> int | None:
        """None if the server does not count them. Some then write 0."""
        return (self.usage.prompt_tokens or None) if self.usage else None
