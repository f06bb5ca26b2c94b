"""Whether an export's own template and processor write whole prompts in the tokens of training."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from seetune.config.schema import MediaSettings
from seetune.core.conversation import Role, Turn, Visual
from seetune.core.files import read_json
from seetune.families.base import Family
from seetune.inference.dialogue import next_prompt

QUESTION = "What is this?"
IMAGE_SIZE, VIDEO_SIZE = (1920, 1080), (640, 360)
"""Large enough to show whether the saved pixel limits hold."""
CONVERSATION = (" Hello.\n", "<think>\nA greeting.\n</think>\n\nHi.", "Why?", "Because.", QUESTION)
SHOWN_TOKENS = 12


@dataclass(frozen=True)
class Prompt:
    """A probe for the saved processor, with the tokens that training writes for it."""

    request: dict[str, Any]
    """As `reloading.written_by` takes it."""
    ids: list[int]


def probe_prompts(family: Family, media: MediaSettings, folder: Path) -> dict[str, Prompt]:
    """Returns the probes by their names in messages. There are none if transformers lacks the model's processor."""
    if not family.stock:
        return {}
    roles: tuple[Role, Role] = "user", "assistant"
    image = Visual("image", ("a probe",), *IMAGE_SIZE)
    prompts = {
        "a large image": _prompt([Turn("user", (image, QUESTION))], family, image=IMAGE_SIZE),
        "a conversation": _prompt([Turn(roles[n % 2], (text,)) for n, text in enumerate(CONVERSATION)], family),
    }
    if family.vision.takes_video:
        samples = read_json(folder / "video_preprocessor_config.json").get("do_sample_frames")
        prompts["a video"] = _video_prompt(family, media, stride=3 if samples else 1)
    return prompts


def _video_prompt(family: Family, media: MediaSettings, stride: int) -> Prompt:
    """Returns a probe with a clip of which training takes every `stride`-th frame, without any rounding."""
    taken = min(max(8, media.video_minlen), media.video_maxlen)
    frames = stride * (taken - 1) + 1
    seconds = (taken + 0.5) / media.video_fps
    rate = frames / seconds
    times = tuple(number / rate for number in range(0, frames, stride))
    video = Visual("video", ("a probe",), *VIDEO_SIZE, times=times, rate=taken / seconds)
    return _prompt([Turn("user", (video, QUESTION))], family, video=(*VIDEO_SIZE, frames, rate))


def _prompt(turns: list[Turn], family: Family, **media: Any) -> Prompt:
    def part(item: Any) -> dict[str, str]:
        return {"type": item.kind} if isinstance(item, Visual) else {"type": "text", "text": item}

    messages = [{"role": turn.role, "content": [part(item) for item in turn.content]} for turn in turns]
    return Prompt({"messages": messages, **media}, next_prompt(turns, family).input_ids.tolist())


def differences(prompts: Mapping[str, Prompt], written: Mapping[str, Tensor], family: Family) -> Iterator[str]:
    """Yields a warning for each probe that the saved processor has `written` in other tokens."""
    for name, prompt in prompts.items():
        ours, theirs = prompt.ids, written[name].tolist()
        if ours == theirs:
            continue
        slots = [sum(token in family.vision.slot_ids for token in ids) for ids in (ours, theirs)]
        if slots[0] != slots[1]:
            one, other = (f"{count:,} tokens of media" for count in slots)
        else:
            common = min(len(ours), len(theirs))
            place = next((n for n in range(common) if ours[n] != theirs[n]), common)
            near = slice(max(place - SHOWN_TOKENS, 0), place + SHOWN_TOKENS)
            one, other = (repr(family.tokenizer.decode(ids[near])) for ids in (ours, theirs))
        yield f"For {name}, training writes {one} where the saved processor writes {other}. Engines will do as it does."
