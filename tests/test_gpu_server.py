"""`make gpu-check`: `seetune.serve` on CUDA, asked over plain HTTP."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.request import ProxyHandler, build_opener

import pytest
import toys
from cards import on_the_host
from served import PATIENCE, image, user
from watching import before_pass

import seetune

pytestmark = pytest.mark.gpu


def test_an_adapter_and_its_base_answer_at_once_as_in_chat(job, tmp_path):
    with on_the_host():
        settings = job(bf16=False, learning_rate=0.02, max_steps=3, max_new_tokens=6)
    run, picture = seetune.train(settings).output_dir, toys.noise(tmp_path / "a.png", 90, 70)
    stop, asked, devices = threading.Event(), [], set()
    boolean = {"type": "json_schema", "json_schema": {"schema": {"type": "boolean"}}}
    bodies = [{"model": "run", "logprobs": True, "top_logprobs": 2}, {"model": "base"}]
    bodies += [{"temperature": 1, "seed": 5}, {"response_format": boolean, "max_tokens": 200}]

    def post(url, body):
        content = json.dumps({"messages": user(image(picture), "Q")} | body).encode()
        with build_opener(ProxyHandler({})).open(f"{url}/chat/completions", content, PATIENCE) as response:
            return json.load(response)["choices"][0]

    def ask_all(url):
        try:
            return [one.result() for one in [pool.submit(post, url, body) for body in bodies]]
        finally:
            stop.set()

    with ThreadPoolExecutor(5) as pool, before_pass(lambda _, batch: devices.add(batch.input_ids.device.type)):
        seetune.serve(run, port=0, on_ready=lambda url: asked.append(pool.submit(ask_all, url)), stop=stop)
    choices = asked[0].result()
    tuned, base, sampled, constrained = (choice["message"]["content"] for choice in choices)
    assert devices == {"cuda"}
    assert tuned == seetune.chat(run, "Q", image=picture)
    assert (
        tuned != base == seetune.chat(settings["model_name_or_path"], "Q", image=picture, bf16=False, max_new_tokens=6)
    )
    assert sampled == seetune.chat(run, "Q", image=picture, temperature=1, top_p=1, top_k=0, seed=5)
    assert constrained in ("true", "false")
    assert len(choices[0]["logprobs"]["content"][0]["top_logprobs"]) == 2
