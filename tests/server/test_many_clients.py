"""Clients that share the server get what they would get alone, whatever the others do."""

import gc
import io
import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

import numpy as np
import openai
import psutil
import pytest
from architectures import folder_of
from PIL import Image
from served import (
    CRASH,
    NAN,
    NO_MEMORY,
    ask,
    image,
    never_ending,
    serving,
    stock_with_faults,
    text_of,
    tuned_toy,
    until,
    user,
    with_faults,
)

from seetune.server import limits

WORDS = {"type": "array", "items": {"enum": ["yes", "no"]}, "minItems": 9}


def picture(number):
    random = np.random.default_rng(number)
    pixels = random.integers(256, size=(*random.integers(40, 160, 2), 3), dtype=np.uint8)
    Image.fromarray(pixels).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def question(number, longest):
    """Both models are asked the same, so that one would take over the other's keys if it could."""
    kind = number // 2
    parts = [image(picture(kind))] * bool(kind % 5) + [f"What is {kind}?"]
    options = {"messages": user(*parts), "model": ("mine", "base")[number % 2], "max_tokens": 2 + 7 * kind % longest}
    if kind % 3 == 1:
        options |= {"temperature": 1.0, "seed": number}
    if kind % 4 == 2:
        options["response_format"] = {"type": "json_schema", "json_schema": {"name": f"s{kind}", "schema": WORDS}}
    return options


def answer(client, number, longest):
    """Returns the tokens, since a toy's broken bytes all read alike."""
    reply = ask(client, **question(number, longest), logprobs=True, stream=number % 3 == 0)
    choices = reply.choices if number % 3 else [chunk.choices[0] for chunk in reply]
    return [entry.bytes for choice in choices if choice.logprobs for entry in choice.logprobs.content]


def raw_request(server, **body):
    """Returns the connection, on which nothing has been read."""
    connection, content = socket.create_connection(("127.0.0.1", server.port)), json.dumps(body).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
    connection.sendall(head.encode() + content)
    return connection


def misbehave(server, client, number):
    failures = {
        0: (400, [image(picture(number)[:-200])]),
        1: (500, [f"Is it {NAN}?"]),
        2: (413, [f"Is it {NO_MEMORY}?"]),
        3: (500, [f"Is it {CRASH}?"]),
    }
    if number % 6 in failures:
        status, parts = failures[number % 6]
        with pytest.raises(openai.APIStatusError) as failure:
            ask(client, *parts, **({"temperature": 1} if number % 4 == 3 else {}))
        assert failure.value.status_code == status
    elif number % 6 == 4:
        with ask(client, image(picture(number)), stream=True, max_tokens=500) as stream:
            next(stream)
    else:
        raw_request(server, messages=user(image(picture(number))), max_tokens=500).close()


def together(server, client, numbers, longest):
    """32 clients at a time, and one in five misbehaves. Returns the answers of the others."""

    def act(number):
        return misbehave(server, client, number // 5) if number % 5 == 4 else answer(client, number, longest)

    with ThreadPoolExecutor(32) as pool:
        return {number: one for number, one in zip(numbers, pool.map(act, numbers), strict=True) if one is not None}


def with_failures(checkpoint):
    model = checkpoint("qwen2_5_vl")
    return serving(tuned_toy(model), "--max-concurrent", 32, prepare=partial(with_faults, model))


def test_failures_and_leaving_clients_change_no_other_answer(checkpoint):
    with with_failures(checkpoint) as server:
        client = server.client()
        answers = together(server, client, range(35), longest=20)
        assert max(map(int, (server.folder / "rows").read_text().split())) > 1
        assert answers == {number: answer(client, number, longest=20) for number in answers}
        assert "KeyError" in server.output()
        assert "a secret from the prompt" not in server.output()


@pytest.mark.full
@pytest.mark.timeout(1200)
def test_memory_stays_flat_over_2000_requests_of_32_clients(checkpoint):
    with with_failures(checkpoint) as server:
        client, process, sizes, answers = server.client(), psutil.Process(server.process.pid), [], {}
        for start in range(0, 2000, 250):
            answers |= together(server, client, range(start, start + 250), longest=8)
            server.wait_for(requests=0, running=0)
            sizes.append(process.memory_info().rss >> 20)
        print("MB after each 250 requests:", sizes)
        assert max(sizes[2:]) - sizes[1] <= 16
        assert process.num_fds() < 100
        checked = list(answers)[::11]
        assert [answer(client, number, longest=8) for number in checked] == [answers[number] for number in checked]


def telling_what_it_holds(model, folder):
    """On SIGUSR1, the server writes down the marked texts that are in its memory. It collects no garbage."""

    def tell(*_):
        near = gc.get_referents(*gc.get_objects())
        texts = {one for one in (*near, *gc.get_referents(*near)) if type(one) is str and one.startswith("Marked ")}
        (folder / "held").write_text(f"{sorted(texts - {'Marked '})}\n")

    with_faults(model, folder)
    gc.disable()
    gc.freeze()
    signal.signal(signal.SIGUSR1, tell)


@pytest.mark.full
def test_no_request_waits_in_memory_for_the_garbage_collector(checkpoint):
    model = checkpoint("qwen2_5_vl")
    with serving(model, "max_new_tokens=2", prepare=partial(telling_what_it_holds, model)) as server:
        client, held = server.client(), server.folder / "held"
        for number, end in enumerate(["", NAN, NO_MEMORY, CRASH, "?" * 200_000]):
            with suppress(openai.APIStatusError):
                ask(client, image(picture(number)), f"Marked {number} {end}")
        with pytest.raises(openai.BadRequestError):
            ask(client, image(picture(0)[:-200]), f"Marked {number + 1}")
        ask(client, "Q")
        os.kill(server.process.pid, signal.SIGUSR1)
        until(lambda: held.exists() and held.read_text().endswith("\n"))
        assert held.read_text()[:200] == "[]\n"


def test_the_queue_is_limited_and_clients_that_leave_give_up_their_places(checkpoint):
    arguments = tuned_toy(checkpoint("qwen2_5_vl")), "max_new_tokens=30000", "--max-concurrent", 2
    with serving(*arguments, prepare=never_ending) as server:
        client = server.client()
        with ExitStack() as stack:
            for number in range(2 + limits.WAITING):
                stack.enter_context(raw_request(server, messages=user("Q"), stream=bool(number % 2)))
                if number == 9:  # the adapter's endless answers leave the base its turns
                    server.wait_for(requests=10, running=2)
                    assert ask(client, "Q", model="base", max_tokens=20).usage.completion_tokens == 20
            server.wait_for(requests=2 + limits.WAITING, running=2)
            with pytest.raises(openai.RateLimitError):
                ask(client, "Q", max_tokens=1)
        server.wait_for(requests=0, running=0)
        assert ask(client, "Q", max_tokens=1).choices


@pytest.mark.full
def test_the_stock_generate_survives_failures_and_stops_for_a_client_that_leaves():
    model = folder_of("llama32_vision")
    with serving(model, "max_new_tokens=5", prepare=partial(stock_with_faults, model)) as server:
        client = server.client()
        wanted = text_of(ask(client, "Q"))
        with raw_request(server, messages=user("Q"), max_tokens=100_000):
            server.wait_for(running=1)
        server.wait_for(requests=0, running=0)
        with pytest.raises(openai.InternalServerError, match="NaN"):
            ask(client, NAN)
        assert text_of(ask(client, "Q")) == wanted
