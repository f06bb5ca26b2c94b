"""Recognises how a tokenizer cuts up a text. llama.cpp has each way built in, and is told only its name."""

import json
import re
from typing import Any

from seetune.commands.export.gguf.architectures import no_table
from seetune.core.errors import ConfigError

SPACE = "▁"
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = f"{_BEFORE}{_UPPER}*{_LOWER}+", f"{_BEFORE}{_UPPER}+{_LOWER}*"
_QWEN2 = _ENDINGS + "|" + _BEFORE + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES
_QWEN3_5 = _ENDINGS + "|" + _BEFORE + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _SPACES
_GPT4 = _QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_TEKKEN = "|".join(_CASED) + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES
_GPT4O = "|".join(f"{word}{_ENDINGS}?" for word in _CASED) + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES
SPLITTERS: dict[tuple[tuple[str | None, ...], bool], str] = {
    (("words as GPT-2 has them",), False): "gpt-2",
    (("single digits", "words as GPT-2 has them"), False): "smollm",
    ((_QWEN2, "bytes"), False): "qwen2",
    ((_QWEN3_5, "bytes"), False): "qwen35",
    ((_GPT4, "bytes"), False): "dbrx",
    ((_GPT4, "bytes"), True): "llama-bpe",
    ((_TEKKEN, "bytes"), True): "tekken",
    ((_GPT4O, "bytes"), False): "gpt-4o",
}
"""By the pre-tokenizer's steps, and by whether a word that is a token skips the merges."""
_WHOLE_IN_QWEN2 = re.compile("Ċ+|Ġ[A-Za-z]+")
"""Line breaks, or a space and letters, as a vocabulary of bytes spells them."""
_ESCAPE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_PREPEND = {"type": "Prepend", "prepend": SPACE}
_AT_SPACES = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
"""Gemma's. It cuts nothing, since no space is left by then."""


def splitter_of(stored: dict[str, Any]) -> str | None:
    """Returns llama.cpp's name for the pre-tokenizer of tokenizer.json, or None for a SentencePiece vocabulary."""
    model = stored["model"]
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise no_table(f"this kind of {model['type']} tokenizer")
    if model["byte_fallback"]:
        prefix_scheme(stored)
        return None
    if _steps(stored, "normalizer") not in ([], [{"type": "NFC"}]):
        raise _unknown(stored, "normalizer")
    steps = tuple(map(_meaning, _steps(stored, "pre_tokenizer")))
    # llama.cpp always cuts a text. A tokenizer that does not is served if no token could span such a cut.
    if steps == ("bytes",) and all(_WHOLE_IN_QWEN2.fullmatch("".join(pair)) for pair in model["merges"]):
        steps = (_QWEN2, "bytes")
    if (steps, model["ignore_merges"]) not in SPLITTERS:
        raise _unknown(stored, "pre_tokenizer")
    return SPLITTERS[steps, model["ignore_merges"]]


def prefix_scheme(stored: dict[str, Any]) -> str:
    """Returns where a SentencePiece vocabulary puts a space: `never`, `first`, or `always` after a special token."""
    normalizers, splitters = _steps(stored, "normalizer"), _steps(stored, "pre_tokenizer")
    if normalizers not in ([], [_ESCAPE], [_PREPEND, _ESCAPE]):
        raise _unknown(stored, "normalizer")
    if normalizers and splitters in ([], [_AT_SPACES]):
        return "always" if _PREPEND in normalizers else "never"
    match normalizers, splitters:
        case [], [{"type": "Metaspace", "replacement": "▁", "split": False, "prepend_scheme": scheme}]:
            return scheme
    raise _unknown(stored, "pre_tokenizer")


def _steps(stored: dict[str, Any], key: str) -> list[dict[str, Any]]:
    step = stored[key]
    if step and step["type"] == "Sequence":
        return step.get("normalizers") or step.get("pretokenizers") or []
    return [step] if step else []


def _meaning(step: dict[str, Any]) -> str | None:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "words as GPT-2 has them" if step["use_regex"] else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "single digits"
        case {"type": "Split", "behavior": "Isolated"} | {"type": "Split", "behavior": "Removed", "invert": True}:
            return step["pattern"].get("Regex")
    return None


def _unknown(stored: dict[str, Any], key: str) -> ConfigError:
    return no_table(f"a tokenizer with the {key} {json.dumps(stored[key], ensure_ascii=False)[:400]}")
