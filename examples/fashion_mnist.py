"""Writes some of Fashion-MNIST as a folder for each class: `python examples/fashion_mnist.py FOLDER`.

The images are Zalando SE's (MIT licence), from Debian's package dataset-fashion-mnist.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
from PIL import Image

SOURCE = Path("/usr/share/datasets/fashion-mnist")
CLASSES = ("top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")


def write_split(folder, source, per_class):
    pixels, labels = (
        np.frombuffer(gzip.decompress(Path(f"{source}-{kind}-ubyte.gz").read_bytes()), np.uint8, offset=header)
        for kind, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    for label, name in enumerate(CLASSES):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in np.flatnonzero(labels == label)[:per_class]:
            picture = 255 - np.pad(pixels.reshape(-1, 28, 28)[number], 6)
            Image.fromarray(picture).save(folder / name / f"{number}.png")


def main(folder, source=SOURCE):
    write_split(folder / "train", source / "train", per_class=24)
    write_split(folder / "test", source / "t10k", per_class=10)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
