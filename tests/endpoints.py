"""A server of the OpenAI API that a test scripts, and a toy run that has learned the colours of its pictures."""

import base64
import io
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import shared
from PIL import Image
from toys import chat, write_rows

import seetune

COLOURS = {"r": (220, 20, 20), "g": (20, 220, 20), "b": (20, 20, 220)}
SIZES = (56, 56), (112, 84), (280, 224)
MOST_PIXELS = 112 * 112
ROWS = 9


def swatch(path, name, size=(56, 56), shade=0, **options):
    Image.new("RGB", size, tuple(value + shade for value in COLOURS[name])).save(path, **options)
    return str(path)


def swatches(folder, names, start=0):
    """Each colour comes in each size. The largest is above the run's pixel limit."""
    return [
        chat("<image>Colour?", name, images=[swatch(folder / f"{n}.png", name, SIZES[n // 3 % 3], n % 30)])
        for n, name in enumerate(names, start)
    ]


def colour_run(base):
    """No test may write into it."""

    def train(folder):
        seetune.train(
            model_name_or_path=str(base),
            dataset=str(write_rows(folder / "train.jsonl", swatches(folder, "rgb" * 9))),
            eval_dataset=str(write_rows(folder / "test.jsonl", swatches(folder, "rgb" * (ROWS // 3), start=117))),
            output_dir=str(folder / "run"),
            finetuning_type="full",
            train_projector="full",
            learning_rate=1e-2,
            max_steps=60,
            max_new_tokens=2,
            image_max_pixels=MOST_PIXELS,
            save_strategy="no",
            use_cpu=True,
            plot_loss=False,
        )

    return shared.made_once(f"colour-run-{base.name}", train) / "run"


def files_in(request, kind="image_url"):
    """Returns the media type and the bytes of each picture, or of each video."""
    parts = (part for message in request["messages"] for part in message["content"] if isinstance(part, dict))
    urls = (part[kind]["url"].removeprefix("data:").split(";base64,") for part in parts if kind in part)
    return [(media_type, base64.b64decode(content)) for media_type, content in urls]


def pictures_in(request):
    return [Image.open(io.BytesIO(content)).convert("RGB") for _, content in files_in(request)]


def colour_in(request):
    pixel = next((picture.getpixel((0, 0)) for picture in pictures_in(request)), (1, 0, 0))
    return "rgb"[pixel.index(max(pixel))]


def completion(content, tokens=None, finish="stop", **fields):
    choice = {"index": 0, "message": {"role": "assistant", "content": content, **fields}, "finish_reason": finish}
    return {"choices": [choice]} | ({"usage": {"prompt_tokens": tokens}} if tokens else {})


def stock_tokens(processor, request, template=None, **options):
    """Counts a request's tokens as an engine on stock transformers would. `options` are for the image processor."""

    def parts(content):
        listed = [{"type": "text", "text": content}] if isinstance(content, str) else content
        return [{"type": "image"} if "image_url" in part else part for part in listed]

    messages = [message | {"content": parts(message["content"])} for message in request["messages"]]
    text = processor.apply_chat_template(messages, chat_template=template, add_generation_prompt=True)
    return len(processor(text=[text], images=pictures_in(request) or None, **options)["input_ids"][0])


class StandIn:
    """`answer` takes a request, and returns a reply, a status with a reply, or a function that writes the response."""

    def __init__(self, answer=lambda request: completion(colour_in(request)), models=({"id": "toy"},)):
        self.answer, self.listing = answer, {"data": list(models)}
        self.requests, self.authorizations, self.paths = [], set(), set()
        self.at_once = self.most_at_once = 0
        self.closing, self._lock = threading.Event(), threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), self._handler())
        self.host = f"127.0.0.1:{self._server.server_port}"
        self.url = f"http://{self.host}/v1"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()

    def stall(self, _):
        self.closing.wait()

    def _answered(self, request):
        with self._lock:
            self.requests.append(request)
            self.at_once += 1
            self.most_at_once = max(self.most_at_once, self.at_once)
        try:
            return self.answer(request)
        finally:
            with self._lock:
                self.at_once -= 1

    def _handler(self):
        stand_in = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self._reply(stand_in.listing if self.path.startswith("/v1/models") else (404, "404 page not found"))

            def do_POST(self):
                self._reply(stand_in._answered(json.loads(self.rfile.read(int(self.headers["Content-Length"])))))

            def _reply(self, reply):
                stand_in.authorizations.add(self.headers["Authorization"])
                stand_in.paths.add(self.path)
                with suppress(ConnectionError):
                    if callable(reply):
                        reply(self)
                        return
                    status, body = reply if isinstance(reply, tuple) else (200, reply)
                    content = (body if isinstance(body, str) else json.dumps(body)).encode()
                    self.send_response(status)
                    self.send_header("Content-Length", str(len(content)))
                    self.send_header("Retry-After-Ms", "1")
                    self.end_headers()
                    self.wfile.write(content)

            def log_message(self, *_):
                pass

        return Handler
