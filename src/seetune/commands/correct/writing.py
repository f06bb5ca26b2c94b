"""A conversation as a row in the layout of messages, which the readers turn into that conversation again."""

from collections.abc import Callable
from typing import Any

from seetune.core.conversation import Box, Call, Content, Conversation, Label, ObjectList, Thought, Turn, Visual
from seetune.data.formats.objects import LIST_TAG
from seetune.data.formats.placeholders import placeholder_tags
from seetune.data.labels.rows import escaped_tags

NameOf = Callable[[Visual, int], str]
"""Takes a medium and the number of one of its files, and returns what the row calls that file."""


def as_row(conversation: Conversation, name_of: NameOf, names_frames: bool) -> dict[str, Any]:
    """With `names_frames`, each video says how it is sampled, and does not leave that to the settings."""
    writer = _Writer(name_of, names_frames)
    row: dict[str, Any] = {"messages": list(map(writer.message, conversation.turns))}
    row |= {f"{kind}s": listed for kind, listed in writer.media.items()}
    row |= {"objects": writer.objects, "tools": list(conversation.tools), "box_frame": conversation.box_frame}
    return {name: value for name, value in row.items() if value}


class _Writer:
    """It gathers what a row lists beside its messages."""

    def __init__(self, name_of: NameOf, names_frames: bool) -> None:
        self._name_of, self._names_frames = name_of, names_frames
        self._images: list[Visual] = []
        self.media: dict[str, list[Any]] = {"image": [], "video": []}
        self.objects: dict[str, Any] = {}

    def message(self, turn: Turn) -> dict[str, Any]:
        self._images += [item for item in turn.content if isinstance(item, Visual) and item.kind == "image"]
        parts: list[Any] = []
        for part in map(self._part, filter(None, turn.content)):
            if parts and isinstance(part, str) and isinstance(parts[-1], str):
                parts[-1] += part
            else:
                parts.append(part)
        typed = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
        content = "".join(parts) if all(isinstance(part, str) for part in parts) else typed
        return {"role": turn.role, "content": content} | ({} if turn.learn else {"loss": False})

    def _part(self, item: Content) -> str | dict[str, Any]:
        match item:
            case Visual():
                return self._visual(item)
            case Thought():
                return {"type": "thinking", "thinking": escaped_tags(item.text)}
            case Call():
                return {"type": "tool_call", "tool_call": {"name": item.name, "arguments": item.arguments}}
            case Label():
                self._list(ref=[item.text])
                return "<ref-object>"
            case Box():
                shown = (number for number, image in enumerate(self._images) if image is item.image)
                self._list(bbox=[list(item.corners)], image_id=[next(shown, len(self._images))])
                return "<bbox>"
            case ObjectList():
                self.objects = {}  # each such tag of a row stands for the same objects
                self._list(ref=[one.label for one in item.objects], bbox=[list(one.corners) for one in item.objects])
                if any(ignored := [one.ignored for one in item.objects]):
                    self._list(ignored=ignored)
                return LIST_TAG
        return escaped_tags(item)

    def _list(self, **further: list[Any]) -> None:
        self.objects |= {name: [*self.objects.get(name, ()), *values] for name, values in further.items()}
        self.objects["bbox_type"] = "norm1"

    def _visual(self, visual: Visual) -> str:
        # A file with several pages is listed once, at its first.
        names = [self._name_of(visual, n) for n, page in enumerate(visual.pages or [0] * len(visual.files)) if not page]
        if visual.captioned:
            return "".join(f"<img>{name}</img>" for name in names)
        options = _size_of(visual)
        if visual.kind == "video":
            options |= _frames_of(visual) if self._names_frames else {}
            self.media["video"].append({"video": names[0] if visual.times else names} | options)
        else:
            self.media["image"] += [{"image": name} | options if options else name for name in names]
        return placeholder_tags()[visual.kind]


def _size_of(visual: Visual) -> dict[str, Any]:
    if visual.resized_from:
        return {"resized_width": visual.width, "resized_height": visual.height}
    limits = {"max_pixels": visual.max_pixels, "min_pixels": visual.min_pixels}
    return {name: limit for name, limit in limits.items() if limit}


def _frames_of(video: Visual) -> dict[str, Any]:
    if not video.times:
        return {"fps": video.rate}
    clip = zip(("video_start", "video_end"), video.clip, strict=False)
    return {"nframes": video.frames} | {name: seconds for name, seconds in clip if seconds}
