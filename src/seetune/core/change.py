"""What augmentation has drawn for the pictures of one row, and where it takes their points."""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Change:
    """The steps are applied in the order of the fields. The picture keeps its size, and so its number of tokens."""

    hflip: bool = False
    vflip: bool = False
    angle: float = 0
    """Clockwise around the centre, in degrees."""
    zoom: float = 1
    shift: tuple[float, float] = (0, 0)
    """Right and down, in fractions of the picture."""
    color: tuple[float, ...] = ()
    """The factors for brightness, contrast and saturation, and the turn of the hue."""
    blur: float = 0
    """The Gaussian's deviation, in the pixels that the model sees."""
    quality: int = 0
    """Of the JPEG compression, if there is one."""

    @property
    def warps(self) -> bool:
        return self != self.without_warp()

    @property
    def moves(self) -> bool:
        return self.hflip or self.vflip or self.warps

    @property
    def may_recur(self) -> bool:
        """Whether it only flips. All else is drawn from a range, and so is not drawn again."""
        return self == Change(self.hflip, self.vflip)

    def without_warp(self) -> "Change":
        return replace(self, angle=0, zoom=1, shift=(0, 0))

    def without_moves(self) -> "Change":
        return replace(self.without_warp(), hflip=False, vflip=False)

    def moved(self, x: float, y: float, aspect: float) -> tuple[float, float]:
        """Returns where a point lands, in fractions of a picture that is `aspect` times as wide as it is high."""
        x, y = 1 - x if self.hflip else x, 1 - y if self.vflip else y
        if not self.warps:
            return x, y
        cosine, sine = (self.zoom * of(math.radians(self.angle)) for of in (math.cos, math.sin))
        x, y = (x - 0.5) * aspect, y - 0.5
        return (x * cosine - y * sine) / aspect + 0.5 + self.shift[0], x * sine + y * cosine + 0.5 + self.shift[1]

    def __str__(self) -> str:
        steps = {
            "hflip": self.hflip,
            "vflip": self.vflip,
            f"rotated by {self.angle:.1f} degrees": self.angle,
            f"zoomed to {self.zoom:.0%}": self.zoom != 1,
            "color": self.color,
            f"blur of {self.blur:.1f} pixels": self.blur,
            f"JPEG quality {self.quality}": self.quality,
        }
        return ", ".join(text for text, applies in steps.items() if applies)
