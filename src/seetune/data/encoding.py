"""A `Conversation` to a `Sample`: what is learned, and what is cut if the row is too long."""

from dataclasses import replace
from functools import reduce
from itertools import chain

import numpy as np

from seetune.config.schema import DataSettings
from seetune.core.conversation import Conversation, Warn
from seetune.core.errors import BadRow
from seetune.core.findings import counted
from seetune.core.protocols import Family
from seetune.core.sample import Exchange, Passage, Sample
from seetune.data.boxes import with_boxes
from seetune.data.sizes import name_unmet_sizes

SHRINK_FACTOR = 0.85
SHRINK_ATTEMPTS = 60


class LeftOut(BadRow):
    """A sound row that the settings exclude. It is counted, but it is no error."""


Rendering = tuple[Passage, list[Exchange]]


def limit_of(family: Family, data: DataSettings) -> int:
    return data.cutoff_len or family.context


def for_evaluation(family: Family, data: DataSettings) -> DataSettings:
    """The settings under which a row is whole or left out. Only a `cutoff_len` beyond the context still counts."""
    extended = data.cutoff_len if limit_of(family, data) > family.context else None
    return data.model_copy(update={"cutoff_len": extended, "on_overlong": "skip"})


def encode(
    conversation: Conversation, rendering: Rendering, family: Family, data: DataSettings, warn: Warn, spare: int = 0
) -> Sample:
    """The prompt is cut or shrunk as if the last answer were `spare` tokens longer."""
    opening, exchanges = rendering
    name_unmet_sizes(opening, exchanges, family.name, warn)
    full_length, limit = length_of(opening, exchanges) + spare, limit_of(family, data)
    if full_length > limit:
        name = "cutoff_len" if data.cutoff_len else "the model's context"
        excess = f"the row has {full_length:,} tokens and {name} is {limit:,}"
        action = data.on_overlong or ("trim" if data.cutoff_len else "skip")
        if action in ("stop", "skip"):
            refusal = BadRow if action == "stop" else LeftOut
            raise refusal("overlong", f"{excess}; {_fix(data)}, or for training set on_overlong to trim or shrink")
        if action == "shrink" and (shrunk := _shrink(conversation, family, limit - spare)):
            opening, exchanges = shrunk
            warn("shrunk", f"{excess}, so its media were scaled down")
        else:
            exchanges = _trim(opening, exchanges, family, data, spare, excess, warn)

    passages = [(opening, data.train_on_prompt)]
    for exchange in exchanges:
        learn = exchange.learn and (not data.mask_history or exchange is exchanges[-1])
        passages += [(exchange.prompt, data.train_on_prompt), (exchange.answer, learn)]
    input_ids = np.fromiter(chain.from_iterable(passage.ids for passage, _ in passages), np.int32)
    learned = np.repeat([learn for _, learn in passages], [len(passage.ids) for passage, _ in passages])
    if any(learn and passage.media for passage, learn in passages):
        learned &= ~np.isin(input_ids, list(family.media_ids))
    learned[0] = False
    if not learned.any():
        raise LeftOut("nothing_to_learn", "no answer of the row has its loss switched on")
    media = with_boxes(conversation, [item for passage, _ in passages for item in passage.media], family, warn)
    for item in media:
        if item.canvas != (item.source.width, item.source.height):
            name = next(filter(None, item.source.urls), item.source.files[0])
            warn("padded", f"{name} is too thin for the model, so it is padded with white")
    answer_start = len(input_ids) - len(exchanges[-1].answer.ids)
    return Sample(conversation.origin, input_ids, learned, media, answer_start, accepted=conversation.accepted)


def encode_pair(
    conversations: list[Conversation], renderings: list[Rendering], family: Family, data: DataSettings, warn: Warn
) -> Sample:
    """Both sides lose the same of their prompt, and from its start, since the answers are at the end."""
    lengths = [length_of(*rendering) for rendering in renderings]
    limit = limit_of(family, data)
    if max(lengths) > limit:
        data = data.model_copy(update={"mask_history": True})
    chosen, rejected = (
        encode(conversation, rendering, family, data, warn, spare=max(lengths) - length)
        for conversation, rendering, length in zip(conversations, renderings, lengths, strict=True)
    )
    if shared_tokens(chosen, rejected) == len(chosen) == len(rejected):
        if renderings[0] == renderings[1] or max(lengths) <= limit:
            raise LeftOut("identical_answers", "the chosen and the rejected answer are identical; change or remove one")
        raise LeftOut(
            "identical_after_cut",
            f"cut to {limit:,} tokens, the two answers are identical; set cutoff_len: {max(lengths)}",
        )
    return replace(chosen, rejected=rejected)


def shared_tokens(one: Sample, other: Sample) -> int:
    """How many they begin with alike, if they have the same media."""
    if [media.identity for media in one.media] != [media.identity for media in other.media]:
        return 0
    shorter = min(len(one), len(other))
    return int(np.append(one.input_ids[:shorter] != other.input_ids[:shorter], True).argmax())


def length_of(opening: Passage, exchanges: list[Exchange]) -> int:
    return len(opening.ids) + sum(map(len, exchanges))


def prefix_length(sample: Sample, family: Family) -> int:
    """The tokens up to the end of the first image or video, if other rows can share them."""
    if not (sample.media and family.shares_prefixes):
        return 0
    is_slot = reduce(np.logical_or, (sample.input_ids == slot for slot in family.slot_ids))
    return int(np.flatnonzero(is_slot)[sample.media[0].tokens - 1]) + 1


def _fix(data: DataSettings) -> str:
    return "raise cutoff_len" if data.cutoff_len else "shorten it or lower image_max_pixels"


def _shrink(conversation: Conversation, family: Family, limit: int) -> Rendering | None:
    """The most detailed rendering that fits, or none if the text alone is too long."""
    if length_of(*family.render(conversation, SHRINK_FACTOR**SHRINK_ATTEMPTS)) > limit:
        return None
    renderings = (family.render(conversation, SHRINK_FACTOR**attempt) for attempt in range(1, SHRINK_ATTEMPTS + 1))
    return next(rendering for rendering in renderings if length_of(*rendering) <= limit)


def _trim(
    opening: Passage, exchanges: list[Exchange], family: Family, data: DataSettings, spare: int, excess: str, warn: Warn
) -> list[Exchange]:
    room = limit_of(family, data) - len(opening.ids)
    # With mask_history the last answer is the only one learned, so the oldest turns go instead.
    order = -1 if data.mask_history else 1
    ends = np.cumsum([len(exchange) for exchange in exchanges[::order]])
    fitting = int(np.searchsorted(ends, room - spare, side="right"))
    if fitting:
        dropped = counted(len(exchanges) - fitting, "exchange")
        warn("trimmed_turns", f"{excess}, so it lost {dropped} at its {'start' if data.mask_history else 'end'}")
        return exchanges[::order][:fitting][::order]
    only = exchanges[::order][0]
    answer_room = room - len(only.prompt.ids)
    if answer_room < 1 or not family.media_ids.isdisjoint(only.answer.ids[answer_room:]):
        raise LeftOut(
            "overlong", f"{excess}, and no cut spares its prompt and media; {_fix(data)}, or set on_overlong: shrink"
        )
    warn("trimmed_answer", f"{excess}, so an answer lost its end and teaches no stopping; {_fix(data)}")
    return [replace(only, answer=replace(only.answer, ids=only.answer.ids[:answer_room]))]
