"""A model's tokenizer, as the keys from which llama.cpp gives the same tokens."""

import json
import re
from collections.abc import Sequence
from typing import Any

from gguf import GGUFWriter, Keys, TokenType

from seetune.commands.export.gguf.overview import substitutes_of
from seetune.commands.export.gguf.splitting import SPACE, prefix_scheme, splitter_of
from seetune.core.conversation import Turn
from seetune.core.files import encoded
from seetune.families.base import Family
from seetune.families.chat.template import message
from seetune.inference.generation import next_prompt

_STOP_KEYS = (
    *(Keys.Tokenizer.EOS_ID, Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID),
    *(Keys.Tokenizer.FIM_PAD_ID, Keys.Tokenizer.FIM_REP_ID, Keys.Tokenizer.FIM_SEP_ID),
)
"""llama.cpp reads no list of stop tokens. It stops at the token of each of these keys."""
_ALL_STOPS = "tokenizer.ggml.eos_token_ids"
"""The list that Ollama reads."""
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_READ_INTO_A_NAME = re.compile("phi-?3|modern-bert", re.IGNORECASE)
"""For a model with such a name, llama.cpp drops white space beside special tokens, or fails if it lacks some."""


def described(family: Family) -> dict[str, Any]:
    """Returns tokenizer.json as training used it. transformers rebuilds some tokenizers, so the file may differ."""
    return json.loads(family.tokenizer.backend_tokenizer.to_str())


def adds_bos(family: Family) -> bool:
    """Returns whether llama.cpp is to put the first token before a text. It then drops the one of the template."""
    bos = family.tokenizer.bos_token_id
    prompt = next_prompt([Turn("user", ("a",))], family).input_ids
    return bool(prompt[0] == bos and family.tokenizer("a").input_ids[0] == bos)


def add_name(metadata: GGUFWriter, name: str) -> None:
    if not _READ_INTO_A_NAME.search(name):
        metadata.add_name(encoded(name).decode())


def lead_of(family: Family) -> str:
    """Returns the start of a template that writes the space which a tokenizer puts only before a whole text."""
    stored = described(family)
    if splitter_of(stored) or prefix_scheme(stored) != "first":
        return ""
    needs_none = (" ", *(one["content"] for one in stored["added_tokens"]))
    return "" if family.renderer.template([message("user")]).startswith(needs_none) else "{{ ' ' }}"


def token_notes(family: Family, stops: Sequence[int]) -> list[str]:
    """Returns sentences for the card on the texts that llama.cpp reads in other tokens."""
    stored, notes = described(family), []
    if "NFC" in json.dumps(stored["normalizer"]):
        notes.append("Send text in the Unicode form NFC. Training converted it to that form, and llama.cpp does not.")
    if splitter_of(stored) in ("tekken", "gpt-4o"):
        notes.append(
            "llama.cpp cuts words with combining marks, as in Hindi and Thai, into other tokens than training."
        )
    stripping = {one["content"] for one in stored["added_tokens"] if one["lstrip"] or one["rstrip"]}
    if token := min(stripping - family.renderer.protected, default=None):
        notes.append(f"Training dropped the white space beside tokens such as `{token}`, and llama.cpp keeps it.")
    if unheld := _stops_in_order(family, stops)[len(_STOP_KEYS) :]:
        tokens = ", ".join(f"`{token}`" for token in family.tokenizer.convert_ids_to_tokens(unheld))
        notes.append(f"llama.cpp reads only {len(_STOP_KEYS)} stop tokens, and may go on after {tokens}.")
    return notes


def _stops_in_order(family: Family, stops: Sequence[int]) -> list[int]:
    """The first is what a template writes for `eos_token`."""
    return sorted(dict.fromkeys([family.stop_id, *stops]), key=lambda stop: stop != family.tokenizer.eos_token_id)


def add_tokenizer(metadata: GGUFWriter, family: Family, rows: int, stops: Sequence[int]) -> None:
    """`rows` are those of the embedding. llama.cpp wants one token for each."""
    stored, tokenizer = described(family), family.tokenizer
    splitter = splitter_of(stored)
    tokens, types = _vocabulary(stored, rows, family.renderer.protected)
    for number, (token, kind) in substitutes_of(family).renamed.items():
        tokens[number], types[number] = token, kind
    metadata.add_tokenizer_model("gpt2" if splitter else "llama")
    metadata.add_tokenizer_pre(splitter or "default")
    metadata.add_token_list(tokens)
    metadata.add_token_types(types)
    merges = stored["model"]["merges"]
    if splitter:
        # The key is required, and GGUF has no empty lists. No two pieces match a lone space.
        metadata.add_token_merges([" ".join(pair) for pair in merges] or [" "])
    else:
        # llama.cpp joins the two pieces whose token has the highest score.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        metadata.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        metadata.add_add_space_prefix(prefix_scheme(stored) == "always")
    named = {"bos": Keys.Tokenizer.BOS_ID, "unk": Keys.Tokenizer.UNK_ID, "pad": Keys.Tokenizer.PAD_ID}
    for role, key in named.items():
        if (token := getattr(tokenizer, f"{role}_token_id")) is not None and token < rows:
            metadata.add_uint32(key, token)
    metadata.add_add_bos_token(adds_bos(family))
    metadata.add_add_eos_token(False)
    ordered = _stops_in_order(family, stops)
    for key, stop in zip(_STOP_KEYS, ordered, strict=False):
        metadata.add_uint32(key, stop)
    metadata.add_array(_ALL_STOPS, ordered)


def _vocabulary(stored: dict[str, Any], rows: int, protected: set[str]) -> tuple[list[str], list[TokenType]]:
    in_pieces = stored["model"]["byte_fallback"]
    known = {
        number: (token, TokenType.BYTE if in_pieces and _BYTE.fullmatch(token) else TokenType.NORMAL)
        for token, number in stored["model"]["vocab"].items()
    }
    for added in stored["added_tokens"]:
        token = added["content"]
        if in_pieces and set(token) == {SPACE}:
            continue  # Gemma's runs of spaces, which transformers reaches by merges
        # llama.cpp leaves control tokens out of an answer, as seetune does with the protected ones.
        known[added["id"]] = token, TokenType.CONTROL if token in protected else TokenType.USER_DEFINED
    entries = [known.get(number, (f"[PAD{number}]", TokenType.UNUSED)) for number in range(rows)]
    return [token for token, _ in entries], [kind for _, kind in entries]
