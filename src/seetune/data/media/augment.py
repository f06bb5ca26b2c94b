"""Applies a drawn `Change` to the pixels of an image or a video's frame."""

from PIL.Image import Image, Resampling
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional

from seetune.core.change import Change
from seetune.core.example import Media

GREY = [128, 128, 128]
"""For the corners and borders that a rotated or shrunk picture leaves."""


def changed_image(picture: Image, media: Media) -> Image:
    """Takes the picture at its own size, before any padding."""
    change = media.source.change
    if change is None:
        return picture
    picture = _colored(_moved(picture, change), change)
    if not (change.blur or change.quality):
        return picture
    # At the file's own size, both would vanish when a large picture is scaled down for the model.
    shares = (min(seen / whole, 1) for seen, whole in zip(media.size, media.canvas, strict=True))
    width, height = (max(round(side * share), 1) for side, share in zip(picture.size, shares, strict=True))
    degraded = _degraded(picture.resize((width, height), Resampling.BICUBIC), change)
    return degraded.resize(picture.size, Resampling.BICUBIC)


def changed_frame(frame: Image, media: Media) -> Image:
    """Takes a frame at its final size, at which it may be padded and stretched."""
    source, change = media.source, media.source.change
    if change is None:
        return frame
    width = max(round(frame.width * source.width / media.canvas[0]), 1)
    height = max(round(frame.height * source.height / media.canvas[1]), 1)
    picture = frame.crop((0, 0, width, height))
    if change.angle:  # it must turn in its own proportions
        picture = picture.resize((max(round(height * source.width / source.height), 1), height), Resampling.BICUBIC)
    picture = _moved(picture, change).resize((width, height), Resampling.BICUBIC)
    result = frame.copy()
    result.paste(_degraded(_colored(picture, change), change))
    return result


def _moved(picture: Image, change: Change) -> Image:
    if change.hflip:
        picture = functional.horizontal_flip(picture)
    if change.vflip:
        picture = functional.vertical_flip(picture)
    if change.warps:
        shift = [share * side for share, side in zip(change.shift, picture.size, strict=True)]
        picture = functional.affine(picture, change.angle, shift, change.zoom, [0, 0], InterpolationMode.BICUBIC, GREY)
    return picture


def _colored(picture: Image, change: Change) -> Image:
    steps = (functional.adjust_brightness, functional.adjust_contrast, functional.adjust_saturation)
    for adjust, amount in zip((*steps, functional.adjust_hue), change.color, strict=False):
        picture = adjust(picture, amount)
    return picture


def _degraded(picture: Image, change: Change) -> Image:
    # The kernel mirrors the picture at its edges, so it cannot reach further than the picture is wide.
    if change.blur and (reach := min(int(3 * change.blur) + 1, min(picture.size) - 1)):
        for kernel in ([2 * reach + 1, 1], [1, 2 * reach + 1]):  # a square one would cost the square
            picture = functional.gaussian_blur(picture, kernel, [change.blur] * 2)
    return functional.jpeg(picture, change.quality) if change.quality else picture
