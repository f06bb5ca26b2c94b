"""Names a row's own size settings that the model does not follow."""

from seetune.core.conversation import Warn
from seetune.core.example import Exchange, Passage

SLACK = 32
"""Models round each side to their patches, by up to this many pixels."""


def name_unmet_sizes(opening: Passage, exchanges: list[Exchange], model: str, warn: Warn) -> None:
    """Takes the media as they are before a row is shrunk."""
    for item in (*opening.media, *(item for one in exchanges for item in (*one.prompt.media, *one.answer.media))):
        source, (width, height) = item.source, item.size
        if source.resized_from:
            if max(abs(width - source.width), abs(height - source.height)) <= SLACK:
                continue
            names = "resized_width and resized_height are"
        elif source.max_pixels and max(width - SLACK, 0) * max(height - SLACK, 0) > source.max_pixels:
            names = "max_pixels is" if source.kind == "image" else "max_pixels or total_pixels is"
        elif source.min_pixels and (width + SLACK) * (height + SLACK) < source.min_pixels:
            names = "min_pixels is"
        else:
            continue
        warn("unused_setting", f"{names} not followed: {model} sees the {source.kind} at {width} x {height}")
