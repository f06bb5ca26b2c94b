"""The second level of a GGUF export's checks: the installed llama-server is compared with the merged model."""

import math
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from PIL import Image
from torch import Tensor

from seetune.commands.export.engines import llama_server_flags
from seetune.commands.export.gguf.llama_server import ServerFailed, ServerUnfit, find_llama_server, llama_server
from seetune.commands.export.gguf.overview import Substitutes
from seetune.commands.export.gguf.probes import SIZES, Probe, picture_probe, text_probe, unresized_picture
from seetune.commands.export.gguf.reference import Reference
from seetune.commands.export.gguf.towers import IDEFICS3, QWEN3, tower_of
from seetune.commands.export.verify import QUESTION, first_difference
from seetune.core.errors import ConfigError, ResourceError
from seetune.core.events import Note
from seetune.core.memory import out_of_memory_explained
from seetune.core.results import ServerCheck
from seetune.families.base import Family

TOLERANCE = 0.01
"""For the level, no log-probability may differ by more."""
ROUNDING = {"f32": 0.1, "f16": 0.25, "bf16": 1.0, "q8_0": 2.5}
"""Up to here a difference may be the type's rounding, and beyond it the file is broken. K-quants have no bound."""
TEXT, PICTURE = "a conversation", "a picture that needs no resizing"
SKIP = "gguf_check_seconds=0 skips this check."
_MOST_TIMES = 2
"""Rounding a picture's size may add a row of tokens or tiles, but never as many again."""


@dataclass
class Replies:
    """What llama-server said of the probes, by their names, as far as it got."""

    text_ids: list[int] = field(default_factory=list)
    counts: dict[str, tuple[int, int]] = field(default_factory=dict)
    log_probs: dict[str, dict[int, float]] = field(default_factory=dict)
    unfit: str | None = None


@dataclass(frozen=True)
class Checked:
    """The figures of a comparison, and what is to be said of them."""

    figures: ServerCheck | None
    misses: list[str]
    """Why the level was not reached. It is empty if it was."""

    @property
    def differs(self) -> bool:
        return bool(self.figures and max(self.figures.log_prob_errors.values(), default=0) > TOLERANCE)

    def notes(self) -> list[Note]:
        """Returns the figures and the misses, for the console and the card."""
        if not self.figures:
            return [Note(miss) for miss in self.misses]
        counts = (f"{served:,} with {name} ({own:,})" for name, (served, own) in self.figures.prompt_tokens.items())
        text = f"The tokens of llama-server's prompts, with training's in brackets, were {', '.join(counts)}."
        if errors := [f"{error:.2g} with {name}" for name, error in self.figures.log_prob_errors.items()]:
            text += f" The first token's log-probabilities differed by at most {' and '.join(errors)}."
        return [Note(text), *(Note(miss, warning=True) for miss in self.misses)]


class Verifier:
    """Compares GGUF files of one merged export with it. It refuses broken files, and reports all lesser misses."""

    def __init__(self, merged: Path, family: Family, substitutes: Substitutes, seconds: float) -> None:
        self._merged, self._family, self._substitutes, self._seconds = merged, family, substitutes, seconds
        self._tower = tower_of(family.config)

    def check(self, model: Path, mmproj: Path | None, gguf_type: str) -> Checked:
        if not self._seconds:
            return Checked(None, ["The files were not compared with llama-server, since gguf_check_seconds is 0."])
        if not find_llama_server():
            return Checked(None, ["The files were not compared with llama-server, since it is not on the PATH."])
        probes = {TEXT: text_probe(self._family)}
        if mmproj:
            probes[PICTURE] = picture_probe(self._family, unresized_picture(self._family))
        replies = self._replies(model, mmproj, probes)
        misses = self._prompt_misses(replies, probes[TEXT])
        errors: dict[str, float] = {}
        try:
            with out_of_memory_explained("running the merged model", 0, ""):
                reference = cache(lambda: Reference(self._merged, self._family))
                for name, log_probs in replies.log_probs.items():
                    errors[name] = self._error(log_probs, reference().log_probs(probes[name]))
                    if errors[name] > TOLERANCE:
                        misses.append(self._miss(name, errors[name], log_probs, probes[name], reference(), gguf_type))
        except ResourceError:
            replies.unfit = "the merged model needs more memory than this machine has."
        if replies.unfit:
            misses.append(f"The comparison was not finished: {replies.unfit}")
        return Checked(ServerCheck(replies.counts, errors) if replies.counts else None, misses)

    def _replies(self, model: Path, mmproj: Path | None, probes: dict[str, Probe]) -> Replies:
        """Asks for the quick things first, so that a slow server still gives those."""
        replies, family, text = Replies(), self._family, probes[TEXT]
        context = 256 * math.ceil((max(len(probe.prompt) for probe in probes.values()) + 64) / 256)
        flags = [*llama_server_flags(family), "--ctx-size", str(context), "--parallel", "1", "--no-warmup"]
        pictures = {name: Image.new("RGB", size) for name, size in SIZES.items()} if mmproj else {}
        pictures |= {name: probe.picture for name, probe in probes.items() if probe.picture}
        try:
            with llama_server(model, mmproj, flags, self._seconds) as server:
                ids = server.prompt_ids(text.messages)
                replies.text_ids = [self._substitutes.read_as.get(token, token) for token in ids]
                replies.counts[TEXT] = len(ids), len(text.prompt)
                for name, picture in pictures.items():
                    # With filler beyond the context, the server counts the prompt without encoding the picture.
                    plain, filled = (picture_probe(family, picture, QUESTION + " a" * n) for n in (0, context))
                    filler = len(filled.prompt) - len(plain.prompt)
                    replies.counts[name] = server.prompt_tokens(filled.messages) - filler, len(plain.prompt)
                ids = [self._substitutes.swapped.get(token, token) for token in text.prompt.input_ids.tolist()]
                replies.log_probs[TEXT] = server.log_probs_after(ids)
                if mmproj and len(set(replies.counts[PICTURE])) == 1:
                    replies.log_probs[PICTURE] = server.first_token(probes[PICTURE].messages).log_probs
        except ServerUnfit as unfit:
            replies.unfit = str(unfit)
        except ServerFailed as failure:
            raise ConfigError(
                f"llama-server cannot run the files, so nothing was exported. {SKIP}\n{failure}"
            ) from None
        return replies

    def _prompt_misses(self, replies: Replies, text: Probe) -> list[str]:
        misses = []
        if replies.text_ids and replies.text_ids != (trained := text.prompt.input_ids.tolist()):
            ours, theirs = first_difference(trained, replies.text_ids, self._family)
            misses.append(f"For {TEXT}, training writes {ours} where llama-server writes {theirs}.")
        for name, (served, wanted) in replies.counts.items():
            if served == wanted or name == TEXT:
                continue
            miss = f"For {name}, llama-server's prompt has {served:,} tokens, and training's has {wanted:,}."
            # Later builds give SmolVLM a tile beside the overview, whatever the files say.
            if max(served, wanted) > _MOST_TIMES * min(served, wanted) and self._tower is not IDEFICS3:
                raise ConfigError(f"{miss} Nothing was exported. {SKIP}")
            misses.append(miss)
        return misses

    def _error(self, served: dict[int, float], wanted: Tensor) -> float:
        """Returns the largest difference among the server's likeliest tokens, and at each rank."""
        own = wanted[[self._substitutes.swapped.get(token, token) for token in served]]
        values = wanted.new_tensor(list(served.values()))
        by_rank = values.sort(descending=True).values - wanted.topk(len(values)).values
        return max(float(one.abs().max().nan_to_num(math.inf, math.inf)) for one in (values - own, by_rank))

    def _miss(
        self, name: str, error: float, served: dict[int, float], probe: Probe, reference: Reference, gguf_type: str
    ) -> str:
        """Explains a difference beyond the tolerance, or refuses the files if nothing explains it."""
        miss = f"For {name}, llama-server's log-probabilities differ from the merged model's by {error:.2g}"
        bound, rest = ROUNDING.get(gguf_type, math.inf), error
        if probe.picture and self._tower is QWEN3:
            with reference.with_older_positions(probe):
                rest = self._error(served, reference.log_probs(probe))
            if rest < error / 2 and rest <= bound:
                return (
                    f"{miss}. This build stretches the vision encoder's positions otherwise than training, which "
                    f"explains all but {rest:.2g} of that. Later builds of llama.cpp do it as training does."
                )
        if min(error, rest) > bound or math.isinf(error):
            raise ConfigError(
                f"{miss}, which rounding to {gguf_type} does not explain, so nothing was exported. Try a newer "
                f"llama.cpp, or gguf_type=f32. {SKIP}"
            )
        return f"{miss}, which is above {TOLERANCE}. Rounding to {gguf_type} may explain that."
