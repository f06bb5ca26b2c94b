"""The limits of time and size on one try of a request, which the OpenAI client does not have."""

import asyncio
from contextlib import aclosing
from typing import Any

import httpx2
import openai

MOST_REPLY_BYTES = 8 * 2**20


class LimitedHttp(openai.DefaultAsyncHttpxClient):
    """Its time-out is for the whole try, since a server that sends a byte now and then escapes one for each read."""

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        """A reply is cut off soon after `MOST_REPLY_BYTES`."""
        options["stream"] = True
        content = bytearray()
        try:
            async with (
                asyncio.timeout(request.extensions["timeout"]["read"]),
                aclosing(await super().send(request, **options)) as response,
            ):
                async for chunk in response.aiter_bytes():
                    content += chunk
                    if len(content) > MOST_REPLY_BYTES:
                        break
        except TimeoutError:
            raise httpx2.ReadTimeout("the reply is not complete", request=request) from None
        response.headers.pop("content-encoding", None)  # the content has been decoded
        return httpx2.Response(response.status_code, headers=response.headers, content=bytes(content), request=request)
