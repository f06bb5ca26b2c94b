"""A PIL image as a file in the cache that has the same pixels, so that it is read as any picture is."""

import io

import numpy as np
import xxhash
from PIL import Image, ImageOps

from seetune.core.cache import cache_folder
from seetune.data.media.downloads import store

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_STORED_AS = {"RGBa": "RGBA", "La": "LA", "PA": "RGBA", "RGBX": "RGB", "HSV": "RGB", "YCbCr": "RGB"}
"""Modes that no file keeps exactly, with what they would be converted to anyway."""


def as_file(image: Image.Image) -> str:
    """Upright by its EXIF tag. Of several frames or pages, it is the current one."""
    try:
        upright = ImageOps.exif_transpose(image)
    except (OSError, ValueError, SyntaxError, AssertionError, AttributeError) as error:
        cause = str(error) or "its file is closed"
        raise ValueError(f"a PIL image cannot be read ({cause}); call its load() while its file is open") from None
    if upright.mode == "I;16N":  # Pillow neither saves nor converts it
        upright = Image.fromarray(np.asarray(upright))
    elif upright.mode in _STORED_AS:
        upright = upright.convert(_STORED_AS[upright.mode])
    upright.info = {name: upright.info[name] for name in ("transparency", "icc_profile") if name in upright.info}
    palette = upright.getpalette("RGBA")
    digest = xxhash.xxh3_128(repr((upright.mode, upright.size, palette, upright.info)).encode())
    digest.update(upright.tobytes())
    name, kind = digest.hexdigest(), "png" if upright.mode in _PNG_MODES else "tiff"
    path = cache_folder(f"rows/pictures/{name[:2]}") / f"{name}.{kind}"
    if not path.exists():
        upright.save(content := io.BytesIO(), kind, compress_level=1)
        store(path, content.getvalue())
    return str(path)
