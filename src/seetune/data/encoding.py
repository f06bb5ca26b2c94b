"""A `Conversation` to an `Example`: what is learned, and what is cut if the row is too long."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import chain

import numpy as np

from seetune.config.schema import RowSettings
from seetune.core.conversation import Conversation, Warn
from seetune.core.errors import BadRow, LeftOut
from seetune.core.example import Example, Exchange, Passage, TokenSequence
from seetune.core.findings import counted
from seetune.data.boxes import with_boxes
from seetune.data.detections import true_objects
from seetune.data.sizes import name_unmet_sizes
from seetune.families.base import Family

SHRINK_FACTOR = 0.85
SHRINK_ATTEMPTS = 60


Rendering = tuple[Passage, list[Exchange]]


def limit_of(family: Family, settings: RowSettings) -> int:
    return settings.cutoff_len or family.context


def for_evaluation(family: Family, settings: RowSettings) -> RowSettings:
    """Returns the settings under which a row is whole or left out. Only a `cutoff_len` beyond the context counts."""
    extended = settings.cutoff_len if limit_of(family, settings) > family.context else None
    return settings.model_copy(update={"cutoff_len": extended, "on_overlong": "skip"})


def encode(
    conversation: Conversation, rendering: Rendering, family: Family, settings: RowSettings, warn: Warn, spare: int = 0
) -> Example:
    """Encodes one conversation. The prompt is cut or shrunk as if the last answer were `spare` tokens longer."""
    opening, exchanges = rendering
    name_unmet_sizes(opening, exchanges, family.name, warn)
    full_length, limit = length_of(opening, exchanges) + spare, limit_of(family, settings)
    last_answer, accepted, objects = exchanges[-1].answer, conversation.accepted, true_objects(conversation.turns[-1])
    if full_length > limit:
        name = "cutoff_len" if settings.cutoff_len else "the model's context"
        excess = f"the row has {full_length:,} tokens and {name} is {limit:,}"
        action = settings.on_overlong or ("trim" if settings.cutoff_len else "skip")
        if action in ("stop", "skip"):
            refusal = BadRow if action == "stop" else LeftOut
            raise refusal("overlong", f"{excess}; {_fix(settings)}, or for training set on_overlong to trim or shrink")
        if action == "shrink" and (
            shrunk := shrink(conversation, family, lambda one: length_of(*one) <= limit - spare)
        ):
            opening, exchanges = shrunk
            last_answer = exchanges[-1].answer
            warn("shrunk", f"{excess}, so its media were scaled down")
        else:
            kept = _trim(rendering, family, settings, spare, excess, warn)
            if len(kept) < len(exchanges) and not settings.mask_history:  # an earlier answer is the last one now
                last_answer, accepted, objects = exchanges[len(kept) - 1].answer, (), None
            exchanges = kept

    passages = [(opening, settings.train_on_prompt)]
    for exchange in exchanges:
        learn = exchange.learn and (not settings.mask_history or exchange is exchanges[-1])
        prompt = exchange.prompt
        if exchange.ends_answer:
            passages.append((Passage(prompt.ids[:1]), settings.train_on_prompt or passages[-1][1]))
            prompt = replace(prompt, ids=prompt.ids[1:])
        passages += [(prompt, settings.train_on_prompt), (exchange.answer, learn)]
    input_ids = np.fromiter(chain.from_iterable(passage.ids for passage, _ in passages), np.int32)
    learned = np.repeat([learn for _, learn in passages], [len(passage.ids) for passage, _ in passages])
    if any(learn and passage.media for passage, learn in passages):
        learned &= ~np.isin(input_ids, list(family.vision.media_ids))
    learned[0] = False
    if not learned.any():
        raise LeftOut("nothing_to_learn", "no answer of the row has its loss switched on")
    media = with_boxes(conversation, [item for passage, _ in passages for item in passage.media], family.vision, warn)
    for item in media:
        if item.canvas != (item.source.width, item.source.height):
            name = next(filter(None, item.source.urls), item.source.files[0])
            warn("padded", f"{name} is too thin for the model, so it is padded with white")
    answer_start = len(input_ids) - len(exchanges[-1].answer.ids)
    sequence = TokenSequence(conversation.origin, input_ids, learned, media, answer_start)
    label = input_ids[answer_start:] if last_answer is exchanges[-1].answer else np.array(last_answer.ids, np.int32)
    return Example((sequence,), label, accepted, objects)


def encode_versions(
    versions: Sequence[Conversation], renderings: Sequence[Rendering], family: Family, settings: RowSettings, warn: Warn
) -> Example:
    """Encodes a conversation and its variants.

    All lose the same part of their prompt, and from its start, since they differ in the answers at the end.
    """
    if (good := versions[0].good) is not None:  # a cut must spare the answer that the mark is about
        example = encode(versions[0], renderings[0], family, settings.model_copy(update={"mask_history": True}), warn)
        return replace(example, good=True) if good else Example(example.sequences, example.label[:0], good=False)
    if len(versions) == 1:
        return encode(versions[0], renderings[0], family, settings, warn)
    lengths = [length_of(*rendering) for rendering in renderings]
    limit = limit_of(family, settings)
    if max(lengths) > limit:
        settings = settings.model_copy(update={"mask_history": True})
    examples = [
        encode(version, rendering, family, settings, warn, spare=max(lengths) - length)
        for version, rendering, length in zip(versions, renderings, lengths, strict=True)
    ]
    first, *others = (example.sequences[0] for example in examples)
    if all(shared_tokens(first, other) == len(first) == len(other) for other in others):
        if max(lengths) <= limit or all(rendering == renderings[0] for rendering in renderings):
            raise LeftOut("identical_answers", "the answers to be compared are identical; change or remove one")
        raise LeftOut(
            "identical_after_cut",
            f"cut to {limit:,} tokens, the answers to be compared are identical; set cutoff_len: {max(lengths)}",
        )
    return replace(examples[0], sequences=(first, *others))


def shared_tokens(one: TokenSequence, other: TokenSequence) -> int:
    """Counts the tokens that both begin with. Sequences with different media share none."""
    if [media.identity for media in one.media] != [media.identity for media in other.media]:
        return 0
    shorter = min(len(one), len(other))
    return int(np.append(one.input_ids[:shorter] != other.input_ids[:shorter], True).argmax())


def tokens_in_common(example: Example, family: Family) -> int:
    """Counts the tokens that an example's variants take over from its first sequence."""
    first, *others = example.sequences
    return sum(shared_tokens(first, other) for other in others) if family.decoder.packs else 0


def length_of(opening: Passage, exchanges: list[Exchange]) -> int:
    return len(opening.ids) + sum(map(len, exchanges))


def prefix_length(sequence: TokenSequence, family: Family) -> int:
    """Counts the tokens up to the end of the first image or video, if other rows can share them."""
    if not (sequence.media and family.decoder.packs):
        return 0
    is_slot = reduce(np.logical_or, (sequence.input_ids == slot for slot in family.vision.slot_ids))
    return int(np.flatnonzero(is_slot)[sequence.media[0].tokens - 1]) + 1


def _fix(settings: RowSettings) -> str:
    return "raise cutoff_len" if settings.cutoff_len else "shorten it or lower image_max_pixels"


def shrink(conversation: Conversation, family: Family, fits: Callable[[Rendering], bool]) -> Rendering | None:
    """Returns the most detailed rendering that fits, or none if the text alone is too long."""
    if not fits(family.renderer.render(conversation, SHRINK_FACTOR**SHRINK_ATTEMPTS)):
        return None
    details = (SHRINK_FACTOR**attempt for attempt in range(1, SHRINK_ATTEMPTS + 1))
    renderings = (family.renderer.render(conversation, detail) for detail in details)
    return next(filter(fits, renderings))


def _trim(
    rendering: Rendering, family: Family, settings: RowSettings, spare: int, excess: str, warn: Warn
) -> list[Exchange]:
    opening, exchanges = rendering
    room = limit_of(family, settings) - len(opening.ids)
    # With mask_history the last answer is the only one learned, so the oldest turns go instead.
    order = -1 if settings.mask_history else 1
    ends = np.cumsum([len(exchange) for exchange in exchanges[::order]])
    fitting = int(np.searchsorted(ends, room - spare, side="right"))
    if fitting:
        dropped = counted(len(exchanges) - fitting, "exchange")
        warn("trimmed_turns", f"{excess}, so it lost {dropped} at its {'start' if settings.mask_history else 'end'}")
        return exchanges[::order][:fitting][::order]
    only = exchanges[::order][0]
    answer_room = room - len(only.prompt.ids)
    if answer_room < 1 or not family.vision.media_ids.isdisjoint(only.answer.ids[answer_room:]):
        raise LeftOut(
            "overlong",
            f"{excess}, and no cut spares its prompt and media; {_fix(settings)}, or set on_overlong: shrink",
        )
    warn("trimmed_answer", f"{excess}, so an answer lost its end and teaches no stopping; {_fix(settings)}")
    return [replace(only, answer=replace(only.answer, ids=only.answer.ids[:answer_room]))]
