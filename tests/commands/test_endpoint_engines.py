"""`eval --endpoint` against real servers: our own, llama-server and `transformers serve`."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from urllib.request import urlopen

import pytest
import toys
from endpoints import MOST_PIXELS, ROWS, colour_run, swatch
from PIL import Image
from ranks import free_port
from served import serving, until
from toys import chat

import seetune

TOO_HIGH = "upper_pixel_limit_too_high"


@pytest.fixture(scope="module")
def run(checkpoint):
    return colour_run(checkpoint("qwen2_vl"))


@pytest.fixture
def evaluated(run, tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def result(url, **options):
        return seetune.eval(run, endpoint=url, loss=False, output_dir=str(tmp_path / "scores"), **options)

    return result


@contextmanager
def started(words, log, **variables):
    """Yields the URL of a program that takes --host and --port, once it is healthy."""
    port = free_port()

    def is_ready():
        assert process.poll() is None, log.read_text()
        with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
            return True

    command = [*map(str, words), "--host", "127.0.0.1", "--port", str(port)]
    with (
        log.open("w") as file,
        subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | variables) as process,
    ):
        try:
            until(is_ready)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.terminate()


def assert_lost_nothing(result, engine):
    endpoint = result.endpoint
    assert (endpoint.engine, endpoint.failed, endpoint.causes) == (engine, [], {})
    assert (endpoint.equal_answers, endpoint.equal_prompts, endpoint.lost) == (1, 1, False)
    assert result.served == result.tuned


def cure_in(result):
    """Only the rows with the largest pictures are above the limit."""
    assert list(result.endpoint.causes) == [TOO_HIGH]
    assert result.endpoint.equal_prompts == pytest.approx(1 - 3 / ROWS)
    assert result.endpoint.lost is not False
    return shlex.split(re.search("start it with `(.*)`", result.endpoint.causes[TOO_HIGH])[1])


def test_our_server_is_caught_with_a_wrong_pixel_limit_and_passes_with_the_cure(run, evaluated):
    wrong = f"image_max_pixels={8 * MOST_PIXELS}"
    with serving(run, wrong) as server:
        cure = cure_in(evaluated(server.url))
    with serving(run, wrong, *cure) as server:
        assert_lost_nothing(evaluated(server.url), "seetune")


@pytest.mark.full
def test_our_server_writes_every_kind_of_row_as_training_did(run, evaluated, mixed_rows, rows_with_video, tmp_path):
    frames = [swatch(tmp_path / f"{name}.png", name, (90, 70)) for name in "rgb"]
    Image.open(frames[0]).save(tmp_path / "page.pdf")
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "look", "arguments": {"at": "左"}}]}
    turns = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Q"}, call]
    turns += [{"role": "tool", "content": "red"}, {"role": "assistant", "content": "r"}]
    part = {"type": "video", "video": rows_with_video[3]["videos"][0], "video_start": 1, "video_end": 3}
    objects = {"ref": ["cat"], "bbox": [[10, 10, 60, 50]]}
    rows = [
        *mixed_rows[:4],
        *rows_with_video,
        chat("<video>Q", "A", videos=[frames]),
        chat([part, {"type": "text", "text": "Q"}], "A"),
        chat("<image>Q", "A", images=[str(tmp_path / "page.pdf")]),
        chat("<image>Is the <ref-object> at <bbox>?", "A", images=frames[:1], objects=objects),
        {"messages": turns, "tools": [{"name": "look", "description": "Looks.", "parameters": {"type": "object"}}]},
    ]
    with serving(run) as server:
        result = evaluated(server.url, eval_dataset=str(toys.write_rows(tmp_path / "rows.jsonl", rows)))
    assert len(result.served_answers) == len(rows)
    assert_lost_nothing(result, "seetune")


@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server")
def test_llama_server_is_caught_with_a_wrong_pixel_limit_and_passes_as_printed(run, evaluated, tmp_path):
    printed = shlex.split(seetune.export(run, tmp_path / "gguf", format="gguf").commands["llama.cpp"])
    wrong = [*printed, "--threads", 1, "--image-max-tokens", 128]
    with started(wrong, tmp_path / "log") as url:
        cure = cure_in(evaluated(url))
    assert shlex.join(cure) in shlex.join(printed)
    with started([*printed, "--threads", 1], tmp_path / "log") as url:
        assert_lost_nothing(evaluated(url), "llama.cpp")


@pytest.mark.full
def test_transformers_serves_an_export_as_it_was_trained(run, evaluated, tmp_path):
    folder = seetune.export(run, tmp_path / "export").folder
    words = [sys.executable, "-m", "transformers.cli.transformers", "serve", folder, "--device", "cpu"]
    with started(words, tmp_path / "log", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1") as url:
        assert_lost_nothing(evaluated(url), "transformers")
