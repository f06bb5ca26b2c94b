"""A real `seetune serve` in a process of its own, and the requests that tests send it."""

import base64
import json
import math
import os
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.request import urlopen

import torch
import transformers
from ranks import forked
from watching import after_pass, before_pass, once_loaded

from seetune.cli.main import main

PATIENCE = 200
NAN, NO_MEMORY, CRASH = "~", "^", "`"
"""Under `with_faults`, the model fails on a prompt with one of these signs."""


@dataclass
class Server:
    process: object
    folder: Path
    """It has the process's output, its cache and its temporary files."""
    url: str = ""

    def client(self, key="none", **options):
        import openai

        return openai.OpenAI(base_url=self.url, api_key=key, max_retries=0, timeout=PATIENCE, **options)

    @property
    def port(self):
        return int(self.url.removesuffix("/v1").rpartition(":")[2])

    def output(self):
        return (self.folder / "out").read_text() + (self.folder / "err").read_text()

    def health(self):
        with urlopen(self.url.removesuffix("v1") + "health") as response:
            return json.load(response)

    def wait_for(self, **counts):
        until(lambda: counts.items() <= self.health().items())

    def will_say(self, text):
        """Under `as_parrot`."""
        (self.folder / "say").write_text(text)

    def last_prompt(self):
        return json.loads((self.folder / "fed").read_text())


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def _run(arguments, environment, folder, prepare):
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    for number, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(folder / name, os.O_WRONLY), number)
    if prepare:
        prepare(folder)
    sys.argv = ["seetune", *arguments]
    main()


@contextmanager
def serving(*arguments, command="serve", env=None, prepare=None, port=("--port", "0")):
    """`prepare(folder)` is called in the server's process first."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file in ("out", "err", "say"):
            (folder / file).touch()
        (folder / "tmp").mkdir()
        own = {"SEETUNE_CACHE": str(folder / "cache"), "TMPDIR": str(folder / "tmp")}
        words = [command, *map(str, arguments), "use_cpu=true", *port]
        server = Server(forked(_run, words, os.environ | own | (env or {}), folder, prepare), folder)
        try:
            until(lambda: (folder / "out").read_text().endswith("\n") or not server.process.is_alive())
            server.url = (folder / "out").read_text().strip()
            assert server.url, server.output()
            yield server
        finally:
            server.process.kill()
            server.process.join()


def as_parrot(model, folder):
    """The model of that folder says what `will_say` was given, as far as a grammar lets it, and notes its prompts."""
    tokenizer, script = transformers.AutoTokenizer.from_pretrained(model), []

    def say(packed, batch, prediction):
        if batch.answering is None:
            return
        if len(batch.input_ids) > 1:
            (folder / "fed").write_text(json.dumps(batch.input_ids.tolist()))
            script[:] = tokenizer.encode((folder / "say").read_text(), add_special_tokens=False)
        prediction.logits[:, script.pop(0) if script else packed.family.stop_id] = 100

    after_pass(say)


def never_ending(folder):
    def go_on(packed, batch, prediction):
        if batch.answering is not None:
            prediction.logits[:, packed.stock.generation_config.eos_token_id] = -100
            time.sleep(0.01)

    after_pass(go_on)


def with_faults(model, folder):
    signs = transformers.AutoTokenizer.from_pretrained(model).convert_tokens_to_ids([NAN, NO_MEMORY, CRASH])

    def spoil(_, arguments, output):
        return output.masked_fill((arguments[0] == signs[0])[..., None], math.nan)

    def fail(_, batch):
        if signs[1] in batch.input_ids:
            raise torch.OutOfMemoryError
        if signs[2] in batch.input_ids:
            raise KeyError("a secret " + "from the prompt")
        with (folder / "rows").open("a") as file:
            print(len(batch.rows), file=file)

    def never_write_them(_, batch, prediction):
        prediction.logits[:, signs] -= 100

    once_loaded(lambda stock: stock.get_input_embeddings().register_forward_hook(spoil))
    before_pass(fail)
    after_pass(never_write_them)
    return signs


def stock_with_faults(model, folder):
    """For the stock `generate`, whose answers then never end."""

    def go_on(stock, _, output):
        output.logits[..., stock.generation_config.eos_token_id] = -100
        output.logits[..., signs] -= 100

    signs = with_faults(model, folder)
    once_loaded(lambda stock: stock.register_forward_hook(go_on))


def data_url(content, kind="image/png"):
    content = content if isinstance(content, bytes) else Path(content).read_bytes()
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def at(url, kind="image"):
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def image(content):
    return at(data_url(content))


def video(content):
    return at(data_url(content, "video/mp4"), "video")


def user(*parts):
    """The messages of one question."""
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return [{"role": "user", "content": content}]


def ask(client, *parts, model="", **options):
    return client.chat.completions.create(model=model, **{"messages": user(*parts)} | options)


def text_of(completion):
    return completion.choices[0].message.content


def streamed_text(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def tuned_toy(base):
    """The folder of a run whose adapter, on all three parts, has changed the toy's answers."""
    import shared
    import toys

    import seetune

    def train(folder):
        rows = toys.write_rows(folder / "rows.jsonl", toys.drawn_rows(folder, (1, 1, 0, 1)))
        settings = {"model_name_or_path": str(base), "dataset": str(rows), "output_dir": str(folder / "mine")}
        settings |= {"train_vision": "lora", "train_projector": "lora", "learning_rate": 0.02, "max_steps": 4}
        settings |= {"default_system": "Be brief.", "image_max_pixels": 112 * 112, "max_new_tokens": 12}
        seetune.train(settings, use_cpu=True, save_strategy="no", plot_loss=False)

    return shared.made_once(f"served-{base.name}", train) / "mine"
