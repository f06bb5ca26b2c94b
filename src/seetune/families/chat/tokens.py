"""Tokenizing a mix of our markup and users' text, so that the text can never become a role or media token."""

import json
import re
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from typing import Any

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

SHORT_TEXT = 64
"""Headers, line ends and system prompts are this short, and recur in every row."""
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class Markup(str):
    """Text from a template or a processor, whose role and media tokens are meant."""


class TokenWriter:
    """A tokenizer for which only markup can hold the `protected` tokens. It finds all others in text as usual."""

    def __init__(self, tokenizer: Any, protected: Collection[str]) -> None:
        # Only the added tokens are parsed, since a large vocabulary would take seconds. No JSON string holds this text.
        before, key, rest = tokenizer.backend_tokenizer.to_str().partition('"added_tokens":')
        added, end = json.JSONDecoder().raw_decode(rest)
        self.written_specials = [one["content"] for one in added if one["special"] and one["content"] not in protected]
        self._protected = {one["content"]: one["id"] for one in added if one["content"] in protected}
        self._protected_ids = set(self._protected.values())
        self._pattern = any_of(self._protected)
        for token in added:
            token["special"] = token["content"] in protected
        self._plain = Tokenizer.from_str(before + key + json.dumps(added) + rest[end:])
        self._plain.no_truncation()
        self._plain.no_padding()
        self._plain.encode_special_tokens = True
        self.lead = ""
        """What the tokenizer puts before a whole text. It must not come before each piece."""
        if getattr(self._plain.pre_tokenizer, "prepend_scheme", None) == "first":
            self._plain.pre_tokenizer.prepend_scheme, self.lead = "never", " "
        # An image's markup has thousands of tokens, and few different values.
        self._split_markup = lru_cache(maxsize=4096)(self._split)
        self._remembered = lru_cache(maxsize=4096)(self._tokenize)

    def write(self, pieces: Iterable[str]) -> list[int]:
        """Tokenizes the pieces. Text between two protected tokens is taken whole, as the stock tokenizer would."""
        ids: list[int] = []
        pending = ""
        for piece in pieces:
            for run in self._split_markup(piece) if isinstance(piece, Markup) else (piece,):
                if isinstance(run, str):
                    pending += run
                else:
                    ids += self._encode(pending) + run
                    pending = ""
        return ids + self._encode(pending)

    def forget(self) -> None:
        self._remembered.cache_clear()

    def read(self, ids: Iterable[int]) -> str:
        kept = [token for token in ids if token not in self._protected_ids]
        return self._plain.decode(kept, skip_special_tokens=False)

    def stream(self) -> Callable[[int], str]:
        """Returns a function that takes an answer's tokens one by one, and gives the text that each completes."""
        stream = DecodeStream(skip_special_tokens=False)
        pending: list[int] = []
        failed = False

        def step(token: int) -> str:
            nonlocal failed
            if failed or token in self._protected_ids:
                return ""
            pending.append(token)
            name = self._plain.id_to_token(token)
            if name is None or _BYTE_TOKEN.fullmatch(name):  # one broken byte would spoil all of their run
                return ""
            try:
                return stream.step(self._plain, pending) or ""
            except Exception:  # tokenizers has no narrower type for a decoder that changes text it has handed out
                failed = True
                return ""
            finally:
                pending.clear()

        return step

    def first_protected(self, text: str) -> str | None:
        found = self._pattern.search(text)
        return found[0] if found else None

    def marked(self, text: str) -> list[str]:
        """Splits a template's text into plain text and protected tokens, in turn."""
        return [Markup(part) if index % 2 else part for index, part in enumerate(self._pattern.split(text))]

    def _encode(self, text: str) -> list[int]:
        return self._remembered(text) if len(text) <= SHORT_TEXT else self._tokenize(text)

    def _tokenize(self, text: str) -> list[int]:
        return self._plain.encode(text, add_special_tokens=False).ids

    def _split(self, markup: str) -> list[str | list[int]]:
        """Runs of plain text, and runs of protected tokens' ids."""
        runs: list[str | list[int]] = []
        for index, part in enumerate(self._pattern.split(markup)):
            if index % 2 == 0:
                runs += [part] if part else []
            elif runs and isinstance(runs[-1], list):
                runs[-1].append(self._protected[part])
            else:
                runs.append([self._protected[part]])
        return runs


def any_of(words: Collection[str]) -> re.Pattern[str]:
    """Where one word starts another, the longer one wins, as in the tokenizer."""
    longest_first = sorted(words, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
