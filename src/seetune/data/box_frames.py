"""Boxes in plain text, from the frame that `box_frame` names to the model's own."""

from dataclasses import replace
from typing import NamedTuple

from seetune.config.schema import RowSettings
from seetune.core.conversation import Box, Content, Conversation, Turn, Visual, Warn
from seetune.core.errors import BadRow
from seetune.data.boxes import OVERSHOOT, as_fractions, refuse_pixels_of_pdf
from seetune.data.coordinates import Coordinates, coordinates_in
from seetune.families.base import Family

Size = tuple[float, float]
FRAMES = "pixels (of the file), fractions or thousandths to have it converted, or model to keep it as written"
SMALL_NUMBERS = 10
"""An unmarked list of numbers below this, such as [1, 2, 3, 4], is taken for no box, unless they may be fractions."""


class _View(NamedTuple):
    """All that decides a box's new numbers. Between pictures with equal views there is no need to choose."""

    file: Size
    own: Size
    """The picture's size, or the one that the row has asked for."""
    scale: Size
    """The model's numbers for the lower right corner."""
    reads_pixels: bool
    padding: Size


def with_text_boxes(conversation: Conversation, family: Family, settings: RowSettings, warn: Warn) -> Conversation:
    """Takes an arranged row, in which thoughts and calls are text too. A system prompt's boxes are only examples."""
    if conversation.box_frame:
        settings = settings.model_copy(update={"box_frame": conversation.box_frame})
    texts = [item for turn in conversation.turns for item in turn.content if isinstance(item, str)]
    if settings.box_frame == "model" or not any(any(coordinates_in(text)) for text in (*texts, *conversation.accepted)):
        return conversation
    converter, turns = _Converter(family, settings, warn), []
    # A box in a turn before the first picture is on that picture.
    converter.see(next((turn for turn in conversation.turns if _visuals(turn)), conversation.turns[0]))
    for turn in conversation.turns:
        converter.see(turn)
        turns.append(turn if turn.role == "system" else converter.turn(turn))
    return replace(conversation, turns=tuple(turns), accepted=tuple(map(converter.written, conversation.accepted)))


def with_boxes_in_questions(turns: list[Turn], family: Family, settings: RowSettings) -> list[Turn]:
    """For a chat, whose answers are in the model's frame already. So are its questions, unless a frame is named."""
    if settings.box_frame in (None, "model"):
        return turns
    converter, converted = _Converter(family, settings, lambda *_: None), []
    for turn in turns:
        converter.see(turn)
        converted.append(converter.turn(turn) if turn.role == "user" else turn)
    return converted


def _visuals(turn: Turn) -> list[Visual]:
    return [item for item in turn.content if isinstance(item, Visual)]


class _Converter:
    def __init__(self, family: Family, settings: RowSettings, warn: Warn) -> None:
        self._family, self._frame, self._warn = family, settings.box_frame, warn
        self._may_shrink = settings.on_overlong == "shrink"
        self._views: dict[_View, Visual] = {}
        self._has_image = False

    def see(self, turn: Turn) -> None:
        for visual in _visuals(turn):
            media, _ = self._family.vision.measure(visual, 1)
            scale, padding = self._family.vision.box_scale(media), media.place(Box(visual, (1, 1)))
            reads_pixels = self._family.vision.box_scale(replace(media, size=(0, 0))) != scale
            view = _View(visual.file_size, (visual.width, visual.height), scale, reads_pixels, (padding[0], padding[1]))
            self._views[view] = visual
            self._has_image |= visual.kind == "image"

    def turn(self, turn: Turn) -> Turn:
        pieces = (self._pieces(item) if isinstance(item, str) else [item] for item in turn.content)
        return replace(turn, content=tuple(piece for some in pieces for piece in some))

    def written(self, text: str) -> str:
        box_text = self._family.vision.box_text
        return "".join(box_text(piece) if isinstance(piece, Box) else str(piece) for piece in self._pieces(text))

    def _pieces(self, text: str) -> list[Content]:
        pieces: list[Content] = []
        start, kind = 0, type(text)  # a family's own markup stays that
        for found in coordinates_in(text) if self._views else ():
            if box := self._box(found, f"{text[found.start : found.end]!r:.80}", text.startswith("<seg", found.end)):
                pieces += [kind(text[start : found.start]), box]
                start = found.end
        return [*filter(None, [*pieces, kind(text[start:])])]

    def _box(self, found: Coordinates, written: str, has_mask: bool) -> Box | None:
        """None for numbers that stay as they are."""
        if not found.around:
            return self._from_paligemma(found.values, written, has_mask)
        if reason := self._why_no_box(found):
            if self._frame:
                self._warn("doubtful_box", f"{written} is taken for no box and left as written, since {reason}")
            return None
        if self._frame is None:
            return self._without_frame(found, written)
        _, visual = self._meant(written, by_size=self._frame == "pixels")
        if self._frame == "pixels":
            refuse_pixels_of_pdf(visual, "set box_frame to fractions or thousandths")
        size = {"pixels": visual.file_size, "fractions": (1, 1), "thousandths": (1000, 1000)}[self._frame]
        if self._frame != "fractions" and max(found.values) <= 1 and any(value % 1 for value in found.values):
            raise BadRow("invalid_box", f"{written} is in fractions, and box_frame is {self._frame}; change one")
        return Box(visual, as_fractions(found.values, size, f"box_frame, which is {self._frame}"), found.around)

    def _why_no_box(self, found: Coordinates) -> str:
        values = found.values
        if found.marked:
            return f"it has {len(values)} numbers" if found.has_other_numbers else ""
        if len(values) == 2:
            return "no key such as point_2d and no <point> tag says that it is a point"
        if max(map(abs, values)) < SMALL_NUMBERS and not self._may_be_fractions(values):
            return "its numbers are so small"
        if len(values) == 4 and (values[0] >= values[2] or values[1] >= values[3]):
            return "it is not x1, y1, x2, y2"
        if self._frame is None:
            largest = max(max(1000, *view.own, *view.scale) for view in self._views)
            if not self._has_image or min(values) < 0 or max(values) > largest * OVERSHOOT:
                return "it is on no picture"  # times in a video, years, or a chart's values
        return ""

    def _may_be_fractions(self, values: list[float]) -> bool:
        are_whole = all(value.is_integer() for value in values)
        if self._frame == "fractions":
            return not are_whole or values == [0, 0, 1, 1]
        return not are_whole and max(values) <= OVERSHOOT

    def _without_frame(self, found: Coordinates, written: str) -> Box | None:
        """The numbers are taken as the model's own, where that cannot be another thing than the row's pixels."""
        name, views = self._family.name, self._views
        if not next(iter(views)).reads_pixels:
            if self._family.vision.boxes.documented and max(found.values) > 1000 * OVERSHOOT:
                most = next(iter(views)).scale[0]
                raise BadRow(
                    "box_frame", f"{name} has coordinates up to {most}, unlike {written}; set box_frame to {FRAMES}"
                )
            return None
        for view, visual in views.items():
            if view.own != view.scale and not visual.resized_from:
                raise BadRow(
                    "box_frame",
                    f"{name} reads {written} in pixels of a picture that it sees at {view.scale[0]} x {view.scale[1]}, "
                    f"and the file has {visual.width} x {visual.height}; set box_frame to {FRAMES}",
                )
        if self._may_shrink or any(view.own != view.scale for view in views):
            view, visual = self._meant(written, by_size=True)
            return Box(visual, as_fractions(found.values, view.own, "box_frame"), found.around)
        widest, highest = max(view.own[0] for view in views), max(view.own[1] for view in views)
        as_fractions(found.values, (widest, highest), "box_frame")  # refuses a box that is on none of the pictures
        return None

    def _from_paligemma(self, values: list[float], written: str, has_mask: bool) -> Box | None:
        if len(self._family.tokenizer.tokenize("<loc0000>")) == 1:
            return None
        if has_mask or len(values) != 4:
            raise BadRow(
                "invalid_box",
                f"{written} is PaliGemma's notation for something other than one box, which {self._family.name} has "
                "no tokens for; rewrite it, or set box_frame: model to learn it as letters",
            )
        top, left, bottom, right = values
        corners = as_fractions([left, top, right, bottom], (1024, 1024), "that <loc> has y first")
        return Box(self._meant(written, by_size=False)[1], corners)

    def _meant(self, written: str, by_size: bool) -> tuple[_View, Visual]:
        """`by_size` says that the numbers are pixels."""

        def outcome(view: _View) -> tuple[Size | None, ...]:
            return view.scale, view.padding, (view.file if self._frame else view.own) if by_size else None

        if len(set(map(outcome, self._views))) > 1:
            raise BadRow(
                "box_frame",
                f"the row has pictures of different sizes, and nothing says which one {written} is on; move it to "
                "objects with an image_id, or set box_frame: model to keep it as written",
            )
        return next(reversed(self._views.items()))
