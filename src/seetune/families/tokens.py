"""Tokenizing a mix of our markup and users' text, so that the text can never become a role or media token."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any

from tokenizers import Tokenizer

SHORT_TEXT = 64
"""Headers, line ends and system prompts are this short, and recur in every row."""


class Markup(str):
    """Text from a template or a processor, whose special tokens are meant."""


class TokenWriter:
    def __init__(self, tokenizer: Any, allowed_in_text: Collection[str]) -> None:
        self._plain = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._plain.no_truncation()
        self._plain.no_padding()
        self._plain.encode_special_tokens = True
        self.lead = ""
        """What the tokenizer puts before a whole text. It must not come before each piece."""
        if getattr(self._plain.pre_tokenizer, "prepend_scheme", None) == "first":
            self._plain.pre_tokenizer.prepend_scheme, self.lead = "never", " "
        added = self._plain.get_added_tokens_decoder()
        self._special = {token.content: index for index, token in added.items() if token.special}
        self._in_markup = _any_of(self._special)
        self.written_specials = sorted(self._special.keys() & allowed_in_text)
        self._in_text = _any_of(self.written_specials)
        self._unwritable = {index for token, index in self._special.items() if token not in allowed_in_text}
        # An image's markup has thousands of tokens, and few different values.
        self._split_markup = lru_cache(maxsize=4096)(lambda markup: self._split(markup, self._in_markup))
        self._remembered = lru_cache(maxsize=4096)(self._tokenize)

    def write(self, pieces: Iterable[str]) -> list[int]:
        """Text between two special tokens is tokenized whole, as the stock tokenizer would."""
        ids: list[int] = []
        pending = ""
        for piece in pieces:
            for run in self._split_markup(piece) if isinstance(piece, Markup) else self._split(piece, self._in_text):
                if isinstance(run, str):
                    pending += run
                else:
                    ids += self._encode(pending) + run
                    pending = ""
        return ids + self._encode(pending)

    def read(self, ids: Iterable[int]) -> str:
        return self._plain.decode([token for token in ids if token not in self._unwritable], skip_special_tokens=False)

    def first_special(self, markup: str) -> int | None:
        return next((run[0] for run in self._split_markup(markup) if isinstance(run, list)), None)

    def _encode(self, text: str) -> list[int]:
        return self._remembered(text) if len(text) <= SHORT_TEXT else self._tokenize(text)

    def _tokenize(self, text: str) -> list[int]:
        return self._plain.encode(text, add_special_tokens=False).ids

    def _split(self, text: str, specials: re.Pattern[str]) -> list[str | list[int]]:
        """Runs of plain text, and runs of special tokens' ids."""
        runs: list[str | list[int]] = []
        for index, part in enumerate(specials.split(text)):
            if index % 2 == 0:
                runs += [part] if part else []
            elif runs and isinstance(runs[-1], list):
                runs[-1].append(self._special[part])
            else:
                runs.append([self._special[part]])
        return runs


def _any_of(words: Collection[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, words)) or '(?!)'})")
