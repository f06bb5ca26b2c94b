"""The proof that a model without a file of its own gives before any of its weights is read.

A small copy decides, in float32, so that neither the run's precision nor its weights play a part. A model that fails it
goes through the stock forward pass one row at a time, which needs no proof. The families with a file of their own get
the same comparison in the tests, so their runs do not wait for it. The verdict is kept in the cache.
"""

from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from seetune.core.errors import ConfigError, SeetuneError
from seetune.core.events import Note, Reporter, Working, ignore
from seetune.core.memory import is_shortage
from seetune.core.remembering import remembered
from seetune.distributed.ranks import Ranks
from seetune.families.base import Family, Usage
from seetune.families.decoder import Decoder, Reach
from seetune.families.features import Level
from seetune.families.generic import GenericFamily, refuse
from seetune.families.own_forward import PackDecoder, StockDecoder
from seetune.families.processor_vision import TILED
from seetune.inference import exact_check
from seetune.inference.exact_check import StockResults
from seetune.inference.measuring import measured_decoder
from seetune.inference.probes import Probe, made, probes_for
from seetune.model.code import code_digest
from seetune.model.small_copy import SmallCopy, small_copy


@dataclass(frozen=True)
class Proof:
    """What a small copy has shown."""

    decoder: Decoder
    usage: Usage = field(default_factory=Usage)
    fault: str = ""
    """Why rows are not packed."""
    has_copy: bool = True
    lasts: bool = True
    """Whether another try would give the same. It may not after an error of the machine's."""


def checked_family(family: Family, ranks: Ranks, report: Reporter, quietly: bool = False) -> Family:
    """Returns the family with the decoder that a small copy proves right. All ranks take rank 0's result."""
    return _checked(family, ranks, report, ignore if quietly else report)


def checked_for_video(family: Family, has_video: bool, ranks: Ranks, report: Reporter) -> Family:
    """Returns a checked family for a run whose rows may have video. Only then does it have to prove itself on that."""
    if not any(ranks.gather(has_video and isinstance(family, GenericFamily))):
        return family
    notes: list[Any] = []
    checked = _checked(family.replaced(vision=family.vision.with_video()), ranks, report, notes.append)
    if checked.decoder.packs != family.decoder.packs:
        report(Note(f"With video, that is different. {notes[0].text}"))
    return checked


def _checked(family: Family, ranks: Ranks, report: Reporter, tell: Reporter) -> Family:
    if isinstance(family, GenericFamily):
        report(Working("comparing with the stock model", slow=True))
    # Every rank joins in, since nothing has yet made sure that all of them have the same model.
    proof = ranks.leader_only(lambda: _remembered_proof(family) if isinstance(family, GenericFamily) else None)
    if proof is None or not isinstance(family, GenericFamily):
        return family
    if proof.fault:
        text = f"This model runs on its stock forward pass, since {proof.fault}. So each row has a pass of its own."
        tell(Note(text, warning=not proof.has_copy))
    else:
        tell(Note("A small copy of this model gives the stock loss and gradients on packs, so rows are packed."))
    return family.replaced(decoder=proof.decoder, usage=proof.usage)


def _remembered_proof(family: GenericFamily) -> Proof:
    key = None
    if code := code_digest(_skeleton(family)):
        model = code, family.config.to_json_string(), family.fingerprint
        # The processor's instructions decide the rounding, and the proof compares within a tolerance.
        key = *model, family.vision.kinds_in_run, family.goes_beyond_context, torch.backends.cpu.get_cpu_capability()
    classes = Proof, Usage, PackDecoder, StockDecoder, Reach, Level
    return remembered("proofs", key, lambda: prove(family), classes, lambda proof: proof.lasts)


def _skeleton(family: Family) -> Any:
    with torch.device("meta"):
        return family.model_class._from_config(deepcopy(family.config))


def prove(family: GenericFamily) -> Proof:
    """Raises `ConfigError` if even the stock model must not be trained."""
    family = family.replaced(decoder=family.spec.decoder)
    # A config's validators and a model's code raise errors of any type.
    try:
        copy = small_copy(family)
        fault = _unfit_for_packs(copy.model, family)
        probes, stock = _on_the_stock_model(copy, family, to_compare=not fault)
    except Exception as error:
        fault = f"no small copy of it could be tried ({_first_line(error)})"
        return Proof(family.decoder, fault=fault, has_copy=False, lasts=False)
    if not stock.is_causal:
        refuse(family.source, "its tokens see the text after them, and so their own labels")

    with_media = [reached for probe, reached in zip(probes, stock.reached, strict=True) if probe.row.media]
    by_text = frozenset().union(*(one for probe, one in zip(probes, stock.reached, strict=True) if not probe.row.media))
    seldom = {name for name in stock.gradients if any(name not in reached for reached in with_media)}
    usage = Usage(copy.everywhere([*_unreached(copy, stock), *stock.uncalled]), copy.everywhere(seldom))
    lasts = True
    try:
        if not fault:
            decoder = measured_decoder(copy.model, family)
            fault = exact_check.packing_fault(copy.model, family.replaced(decoder=decoder, usage=usage), probes, stock)
    except ConfigError as error:
        fault = error.reason.partition(". ")[0]
    except Exception as error:
        fault = f"it takes no packed rows ({_first_line(error)})"
        lasts = not (is_shortage(error) or isinstance(error, OSError | SeetuneError))
    if not fault:
        reaches = {one: reach for path, reach in decoder.reaches.items() for one in copy.everywhere([path])}
        return Proof(replace(decoder, reaches=reaches), usage)
    skips = any(family.part_of(name) == "language" for name in stock.gradients.keys() - by_text)
    return Proof(replace(family.decoder, text_skips_weights=skips), usage, fault, lasts=lasts)


def _on_the_stock_model(copy: SmallCopy, family: Family, to_compare: bool) -> tuple[list[Probe], StockResults]:
    """Returns the probes with their results. Unless they are `to_compare`, one for each mix of media is enough."""
    probes = probes_for(family)
    if not to_compare:
        mixes = [{media.source.kind for media in probe.row.media} for probe in probes]
        probes = [probe for number, probe in enumerate(probes) if mixes[number] not in mixes[:number]]
    stock = exact_check.stock_results(copy.model, family, probes)
    # A large image is slow, so it is tried only where it may find a use for some weight.
    idle = (name for name in _unreached(copy, stock) if not name.startswith(family.audio_paths))
    if any(family.part_of(name) != "language" for name in idle):
        large = made(family, [[(TILED, "What is here?")]])
        probes, stock = probes + large, stock.joined(exact_check.stock_results(copy.model, family, large))
    return probes, stock


def _unreached(copy: SmallCopy, stock: StockResults) -> list[str]:
    return [name for name, _ in copy.model.named_parameters() if name not in stock.gradients]


def _unfit_for_packs(model: Any, family: GenericFamily) -> str:
    if family.vision.kinds and not hasattr(model.base_model, "get_image_features"):
        return "its image features cannot be computed apart from the text"
    if not family.vision.sizes_alike:
        return "its processor sizes an image by how many its row has"
    if family.goes_beyond_context and "dynamic" in str(getattr(family.config.get_text_config(), "rope_parameters", "")):
        return "a row beyond its context would stretch the positions of all rows in its pack"
    if family.decoder.answer_types:
        return "its prompt attends both ways"
    return "" if model.get_output_embeddings().bias is None else "its output head has a bias"


def _first_line(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
