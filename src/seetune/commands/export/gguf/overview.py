"""Changes to SmolVLM's vocabulary, with which llama.cpp writes the tokens of training before an image's overview.

llama.cpp always puts the token of a blank line there, which it finds by its text. Training has one only after tiles.
Without tiles, that token is therefore given the embedding of the colon that ends "User:", and the template leaves the
colon out. Real blank lines move to the place of a tile's marker, which such a model never sees.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from string import digits

import torch
from gguf import TokenType
from torch import Tensor

from seetune.commands.export.gguf.towers import IDEFICS3, tiled_side, tower_of
from seetune.commands.export.gguf.writer import Tensors
from seetune.families.base import Family

BLANK, BREAK = "ĊĊ", "Ċ"
"""Two line breaks and one, as a vocabulary of bytes spells them."""
OWN_BREAK = "<line_break>"
"""A second token for one line break. Without it llama.cpp would join all pairs, which the tokenizer keeps apart."""
_SPARE = "<row_6_col_5>", "<row_6_col_6>"
_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"


@dataclass(frozen=True)
class Substitutes:
    """The tokens of model.gguf that are not the model's own. All are named by their ids in the file."""

    renamed: dict[int, tuple[str, TokenType]] = field(default_factory=dict)
    read_as: dict[int, int] = field(default_factory=dict)
    """The model's token whose embedding each has."""
    swapped: dict[int, int] = field(default_factory=dict)
    """The model's token whose logit each has, and the other way round."""
    absorbed: str = ""
    """The text before an image that llama.cpp's own token stands for."""
    joined_before: tuple[str, ...] = ()
    """What follows the pairs of line breaks that the tokenizer joins. It is empty if `OWN_BREAK` is not needed."""

    def applied(self, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
        embedding, has_head = None, False
        for name, tensor in tensors():
            if name == _EMBEDDING:
                embedding = tensor
                yield name, _with_rows(tensor, self.read_as)
            elif name == _HEAD:
                has_head = True
                yield name, _with_rows(tensor, self.swapped)
            else:
                yield name, tensor
        if self.read_as and not has_head and embedding is not None:  # the two are no longer equal
            yield _HEAD, _with_rows(embedding, self.swapped)


def _with_rows(table: Tensor, sources: dict[int, int]) -> Tensor:
    return table.index_copy(0, torch.tensor(list(sources)), table[list(sources.values())]) if sources else table


def substitutes_of(family: Family) -> Substitutes:
    if tower_of(family.config) is not IDEFICS3:
        return Substitutes()
    tokenizer, framing = family.tokenizer, family.renderer.framing
    vocabulary, is_tiled = tokenizer.get_vocab(), tiled_side(family.processor.image_processor)

    def ids_of(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False)

    colon = ids_of(framing.frames["user"].header.removesuffix(framing.header_gap))[-1]
    absorbed = "" if is_tiled else tokenizer.decode([colon])
    if BLANK not in vocabulary:  # llama-server would refuse every image
        slot = family.config.image_token_id
        stands_for = ids_of("\n")[-1] if is_tiled else colon
        return Substitutes({slot: (BLANK, TokenType.NORMAL)}, {slot: stands_for}, absorbed=absorbed)
    blank = vocabulary[BLANK]
    # Llama 3 joins a blank line with the full stop before it, which llama.cpp would then cut apart.
    if is_tiled or blank in ids_of("a\n\nb") or not all(token in vocabulary for token in _SPARE):
        return Substitutes()
    moved, own_break = (vocabulary[token] for token in _SPARE)
    followers = (*" \t\r\n", *digits, framing.frames["user"].footer, "<__media_")
    return Substitutes(
        renamed={moved: ("\n\n", TokenType.USER_DEFINED), own_break: (OWN_BREAK, TokenType.CONTROL)},
        read_as={blank: colon, moved: blank, own_break: vocabulary[BREAK]},
        swapped={blank: moved, moved: blank},
        absorbed=absorbed,
        joined_before=tuple(one for one in followers if not one.isdigit() or blank in ids_of(f"a\n\n{one}")),
    )
