"""Media as `data:` URLs, in which OpenAI's chat API takes them."""

import base64
import io

from PIL.Image import Image


def data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def png_url(picture: Image) -> str:
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=1)
    return data_url("image/png", file.getvalue())
