"""Which tokens a row's text may never become: those of roles and media, and those that begin, end or pad a sequence.

Every other special token is one that the model may answer in, such as a tag of a table, a box or a thought.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from seetune.families.chat.template import MARKER, TEMPLATE_ERRORS, Framing, Template, message
from seetune.families.chat.tokens import any_of

_TAG = re.compile(r"<\S+>|\[\S+\]")
"""Some tokenizers do not call their role tokens special, and some add line breaks as tokens too."""
_PROTECTED_KEY = re.compile(r"(bos|eos|pad|[be]o[iav]|.*(image|img|video|vision|audio|slice).*)_token(_id|_index)?")
_IN_A_QUESTION = {"<tool_response>", "</tool_response>"}
"""A tool's result reaches us as the text of a question, between these."""


class Tags:
    """The added tokens of a tokenizer that could stand for a role or a medium."""

    def __init__(self, tokenizer: Any) -> None:
        added = tokenizer.added_tokens_decoder.items()
        self._by_id = {number: one.content for number, one in added if one.special or _TAG.fullmatch(one.content)}
        self._pattern = any_of(self._by_id.values())

    def in_text(self, text: str) -> set[str]:
        return set(self._pattern.findall(text))

    def in_media(self, markup: Iterable[str]) -> set[str]:
        """Returns the markup's tags. One with numbers, such as a tile's, stands for the same one with any numbers."""
        shapes = {re.sub(r"\d+", "0", token) for token in self.in_text(" ".join(markup))}
        return {token for token in self._by_id.values() if re.sub(r"\d+", "0", token) in shapes}

    def named_in(self, settings: Mapping[str, Any]) -> set[str]:
        """Returns the tags under keys such as `eos_token_id`, which hold a token, an id or a list of ids."""
        found = set()
        for value in (value for key, value in settings.items() if _PROTECTED_KEY.fullmatch(key)):
            for one in value if isinstance(value, list) else [value]:
                found |= self.in_text(self._by_id.get(one, "") if isinstance(one, int) else str(one))
        return found


def protected_tokens(
    tokenizer: Any, template: Template, framing: Framing, settings: Iterable[Mapping[str, Any]]
) -> set[str]:
    """Returns the tokens that text may not become. `settings` are those of model, processor and generation."""
    tags = Tags(tokenizer)
    protected = tags.in_text(" ".join(_around_content(template, framing))) - _IN_A_QUESTION
    protected = protected.union(*map(tags.named_in, [tokenizer.special_tokens_map, *settings]))
    return protected - tags.in_text(framing.marks.start + framing.marks.end if framing.marks else "")


def _around_content(template: Template, framing: Framing) -> Iterator[str]:
    yield from (framing.opening, framing.without_system, framing.after_system, framing.image)
    yield from (text for frame in framing.frames.values() for text in (frame.header, frame.footer))
    # A row has no such role or part for this model, but an engine would still take their tokens for one.
    result = {"role": "tool", "content": MARKER}
    with suppress(*TEMPLATE_ERRORS):
        yield template([message("user"), message("assistant"), result]).split(MARKER, 2)[-1]
    for kind in ("video", "audio"):
        with suppress(*TEMPLATE_ERRORS):
            yield template([message("user", MARKER, {"type": kind})]).partition(MARKER)[2]
