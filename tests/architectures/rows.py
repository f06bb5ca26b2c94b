"""The rows that the architectures are tried on."""

import av
import numpy as np
import shared
from PIL import Image
from toys import chat

from architectures import ARCHITECTURES

ONE_QUESTION = ("paligemma", "got_ocr2", "florence2")
"""They have no chat template. A row is one image, one question and one answer."""
FRAME_SIDES = {"smolvlm2": 32} | dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), 64)
"""These families scale frames while they decode them, with Pillow and not as the processor does. So none is scaled."""


def picture(width, height):
    """Coarse noise, which still differs from other pictures once it is scaled down."""

    def draw(folder):
        coarse = np.random.default_rng([width, height]).integers(256, size=(6, 6, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC).save(folder / "picture.png")

    return str(shared.made_once(f"picture-{width}x{height}", draw) / "picture.png")


def clip(seconds, width, height):
    """A picture that moves sideways, at ten frames a second."""
    still = np.array(Image.open(picture(width, height)))

    def film(folder):
        with av.open(str(folder / "clip.mp4"), "w") as container:
            stream = container.add_stream("mpeg4", rate=10, width=width, height=height)
            for number in range(10 * seconds):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(still, number, axis=1))))
            container.mux(stream.encode())

    return str(shared.made_once(f"clip-{seconds}-{width}x{height}", film) / "clip.mp4")


def _with_system(text, row):
    return row | {"messages": [{"role": "system", "content": text}, *row["messages"]]}


def text_rows():
    return [
        chat("What is two and two?", "Two and two is four, as a child can tell."),
        chat("Hello.", "Hi there.", "Name a tree.", "A walnut, with its twigs."),
        _with_system("Answer in short.", chat("What is two and three?", "It is five.")),
        chat("Tell a story about the sea.", "The sea was calm, and the ships sat still in it. " * 3 + "End."),
    ]


def single_image_rows():
    """The first two are about the same picture, and begin alike."""
    return [
        chat("<image>What is this?", "A cat in the snow.", images=[picture(90, 60)]),
        chat("<image>What is it doing?", "It sits and waits.", images=[picture(90, 60)]),
        chat("<image>Count them.", "There are six.", images=[picture(140, 100)]),
    ]


def mixed(name):
    """Rows of every kind that the architecture takes, but video."""
    if name in ONE_QUESTION:
        return single_image_rows()
    text = text_rows()
    if not ARCHITECTURES[name].media:
        return text
    first, again, other = single_image_rows()
    return [
        text[0],
        first,
        chat("<image><image>Which is wider?", "The second is wider.", images=[picture(50, 130), picture(200, 120)]),
        text[1],
        chat(
            "<image>What is it?",
            "A ship.",
            "And this?<image>",
            "A tall crane.",
            images=[picture(64, 64), picture(90, 60)],
        ),
        again,
        _with_system("Answer in short.", other),
        text[3],
    ]


def with_video(side=None):
    """The clips are squares of that side, or else have two other shapes."""
    wide, tall = ((side, side),) * 2 if side else ((84, 56), (56, 112))
    return [
        chat("<video>What moves?", "The light does.", videos=[clip(2, *wide)]),
        chat("<image>What is this?", "A cat in the snow.", images=[picture(90, 60)]),
        chat("What is two and two?", "It is four."),
        chat("<video>Is it short?", "It is.", videos=[clip(1, *tall)]),
    ]


def for_two_ranks(name):
    """Taken in turn by two ranks, they leave the second one only text, if the architecture takes such rows."""
    (image, _, other), text = single_image_rows(), text_rows()
    if name in ONE_QUESTION:
        return [image, other]
    return [other if ARCHITECTURES[name].media else text[1], text[0]]
