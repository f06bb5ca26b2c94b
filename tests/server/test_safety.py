"""Whom the server answers, what a request can reach, its limits, and how it starts and ends."""

import http.client
import io
import json
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import psutil
import pytest
import toys
from harness import command
from PIL import Image
from ranks import free_port
from served import PATIENCE, ask, at, image, never_ending, serving, text_of, tuned_toy, user, video

import seetune
from seetune.server import limits

ROUTE = "/v1/chat/completions"


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("qwen2_5_vl")


@pytest.fixture(scope="module")
def server(model):
    with serving(model, "max_new_tokens=2") as server:
        yield server


def sent(server, path="/v1/models", body=None, **headers):
    """Returns the status and the error's code."""
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)) as connection:
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        return response.status, json.load(response).get("error", {}).get("code")


def refusal(server, *parts, **options):
    with pytest.raises(openai.BadRequestError) as refused:
        ask(server.client(), *parts, **options)
    return refused.value


@contextmanager
def site(content=b"", leads_to=None):
    """Yields its host and port, and the paths that it was asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302 if self.path == "/away" else 200)
            self.send_header("Location", leads_to)
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as own:
        threading.Thread(target=own.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{own.server_port}", asked
        own.shutdown()


def test_it_listens_on_loopback_and_refuses_other_names_and_sites(server):
    listening = [one.laddr.ip for one in psutil.Process(server.process.pid).net_connections() if one.status == "LISTEN"]
    assert listening == ["127.0.0.1"]
    own = f"localhost:{server.port}"
    assert sent(server, Host=own, Origin=f"http://{own}") == sent(server, Host="[::1]:9") == (200, None)
    for host in ("rebound.example", "localhost.example", "127.0.0.1.example", "localhost@other.example"):
        assert sent(server, Host=host) == (403, "foreign_host")
    for origin in ("https://other.example", "null", "http://localhost:1"):
        assert sent(server, ROUTE, json.dumps({"messages": user("Q")}), Origin=origin) == (403, "foreign_origin")
    assert sent(server, "/v1/embeddings", "{}") == (404, "unknown_route")


def test_a_request_opens_no_file_and_fetches_nothing(server, tmp_path):
    picture, clip = toys.noise(tmp_path / "a.png", 64, 64), toys.clip(tmp_path / "a.ts", 10, codec="mpeg2video")
    with site(picture.read_bytes()) as (host, asked):
        for url in (str(picture), f"file://{picture}", f"http://{host}/a.png"):
            assert refusal(server, at(url)).code == refusal(server, at(url, "video")).code == "unsupported_url"
        for target in (clip, f"file:{clip}", f"http://{host}/a.ts"):
            playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n"
            assert refusal(server, video(playlist.encode())).code == "damaged_media"
        schema = {"type": "json_schema", "json_schema": {"schema": {"$ref": f"http://{host}/schema.json"}}}
        assert "nothing is fetched" in str(refusal(server, "Q", response_format=schema))
    assert asked == []
    assert ask(server.client(), video(clip)).usage.prompt_tokens_details.image_tokens
    assert refusal(server, image(b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n")).code == "unsupported_media"


def test_a_list_of_files_that_poses_as_a_video_is_not_followed(job, tmp_path):
    toys.clip(tmp_path / "a.mp4", 10)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    result = seetune.check(job(rows=[toys.chat("<video>Q", "A", videos=[str(tmp_path / "list.mp4")])]))
    assert "damaged_media" in [problem.kind for problem in result.problems]


def test_only_listed_hosts_are_fetched_from_after_a_redirect_too(model, server, tmp_path):
    content = toys.noise(tmp_path / "a.png", 64, 64).read_bytes()
    with (
        site(content) as (other, asked),
        site(content, f"http://{other}/a.png") as (listed, _),
        serving(model, "max_new_tokens=2", f"allow_media_hosts={listed}") as fetching,
    ):
        fetched = ask(fetching.client(), at(f"http://{listed}/a.png"), logprobs=True)
        assert fetched.choices == ask(server.client(), image(content), logprobs=True).choices
        for url in (f"http://{other}/a.png?key=secret", f"http://{listed}/away"):
            error = refusal(fetching, at(url))
            assert (error.code, "secret" in str(error)) == ("unlisted_host", False)
    assert asked == []


@pytest.mark.full
def test_downloads_that_stall_hold_up_no_picture_that_was_sent_along(model):
    with ThreadPoolExecutor(8) as clients, socket.create_server(("127.0.0.1", 0)) as silent:
        host = f"127.0.0.1:{silent.getsockname()[1]}"
        with serving(model, "max_new_tokens=2", f"allow_media_hosts={host}", "media_timeout=3000") as fetching:
            waiting = [clients.submit(ask, fetching.client(), at(f"http://{host}/{n}.png")) for n in range(8)]
            fetching.wait_for(requests=8)
            assert ask(fetching.client(), image(blank((64, 64)))).choices
            assert not any(one.done() for one in waiting)


def blank(size, kind="PNG", **options):
    Image.new("1", size).save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def test_requests_beyond_the_limits_are_refused(server):
    assert sent(server, ROUTE, "", Content_Length=str(limits.BODY_BYTES + 1)) == (413, "limit")
    assert sent(server, ROUTE, (b" " * 2**20 for _ in range(65))) == (413, "limit")
    assert sent(server, ROUTE, "[" * 100_000) == sent(server, ROUTE, "[" * 70 + "]" * 70) == (400, "limit")
    assert (
        sent(server, ROUTE, "{") == sent(server, ROUTE, b"\xff") == sent(server, ROUTE, "[]") == (400, "invalid_json")
    )
    assert sent(server, ROUTE, json.dumps({"messages": user("\ud83d")}))[0] == 400
    assert sent(server, ROUTE, json.dumps({"messages": user("Q"), "temperature": float("nan")}))[0] == 400
    small = blank((8, 8))
    pages = blank((8, 8), "TIFF", save_all=True, append_images=[Image.new("1", (8, 8))] * 200)
    for parts, words in (
        ([image(blank((8100, 8000)))], "64,000,000 pixels"),
        ([image(blank((8000, 8000)))] * 16, "pixels in all"),
        ([image(small)] * 65, "64 pictures and videos"),
        ([video(pages)] * 6, "1,024 pictures, pages and frames"),
        (["a" * 1_000_001], "1,000,000 characters"),
        (["a" * server.client().models.list().data[0].max_model_len], "tokens, and the limit is"),
    ):
        assert words in str(refusal(server, *parts))


def test_a_schema_that_crashes_its_compiler_is_refused(server):
    """Its references are anchors, which the limit on a chain's depth does not follow."""
    chain = {f"d{number}": {"$anchor": f"d{number}", "$ref": f"#d{number + 1}"} for number in range(10_000)}
    schema = {"$ref": "#d0", "$defs": chain | {"end": {"$anchor": "d10000", "type": "null"}}}
    assert (
        refusal(server, "Q", response_format={"type": "json_schema", "json_schema": {"schema": schema}}).code == "limit"
    )
    assert ask(server.client(), "Q", response_format={"type": "json_object"}).choices


@pytest.mark.parametrize("kind", ["JPEG", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000", "PDF"])
def test_each_format_is_read_and_a_damaged_file_is_refused(server, kind):
    Image.new("RGB", (56, 56), "red").save(content := io.BytesIO(), kind)
    assert ask(server.client(), image(content.getvalue())).usage.prompt_tokens_details.image_tokens
    assert refusal(server, image(content.getvalue()[:30])).code == "damaged_media"


def test_no_prompt_or_upload_is_logged_or_left_behind(server, tmp_path):
    def files():
        return {file for name in ("cache", "tmp") for file in (server.folder / name).rglob("*") if file.is_file()}

    before, output = files(), server.output()
    picture, clip = toys.noise(tmp_path / "a.png", 900, 900), toys.clip(tmp_path / "a.mp4", 10)
    ask(server.client(), image(picture), video(clip), "private words")
    refusal(server, image(picture.read_bytes()[:5000]), "private words")
    assert (files(), server.output()) == (before, output)
    with suppress(FileNotFoundError):  # a connection may close meanwhile
        assert not [fd for fd in os.scandir(f"/proc/{server.process.pid}/fd") if "memfd:upload" in os.readlink(fd)]  # noqa: PTH115


def test_another_address_needs_a_key_and_a_busy_port_is_refused_before_loading(tmp_path):
    (tmp_path / "model.safetensors").touch()
    environment = {name: value for name, value in os.environ.items() if not name.endswith("API_KEY")}
    done = command("serve", tmp_path, "--host", "0.0.0.0", "--port", "0", env=environment)
    assert (done.returncode, "SEETUNE_API_KEY" in done.stderr) == (2, True)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(seetune.ConfigError, match="already in use"):
        seetune.serve(tmp_path, port=taken.getsockname()[1])
    done = command("api", tmp_path, env=environment | {"API_PORT": "http"})
    assert (done.returncode, "API_PORT: 'http'" in done.stderr) == (2, True)


def test_llamafactorys_api_command_with_its_file_and_variables(model, tmp_path):
    run, port = tuned_toy(model), free_port()
    lines = (
        f"model_name_or_path: {model}\nadapter_name_or_path: {run}\ntemplate: qwen2_vl\ninfer_backend: huggingface\n"
    )
    (tmp_path / "infer.yaml").write_text(lines + "trust_remote_code: true\nmax_new_tokens: 6\n")
    variables = {"API_HOST": "localhost", "API_PORT": str(port), "API_KEY": "sesame", "API_MODEL_NAME": "org/mine"}
    variables |= {"MAX_CONCURRENT": "2", "API_VERBOSE": "1", "FASTAPI_ROOT_PATH": "/lab/", "ALLOW_LOCAL_FILES": "1"}
    with serving(tmp_path / "infer.yaml", command="api", env=variables, port=()) as server:
        client = server.client("sesame")
        assert (server.port, client.models.retrieve("org/mine").id) == (port, "org/mine")
        wanted = seetune.chat(tmp_path / "infer.yaml", "Q", use_cpu=True)
        assert text_of(ask(client, "Q", model="gpt-3.5-turbo")) == wanted
        for wrong in ("", "Bearer", "Bearer sesam", "Bearer sesamé", "Basic sesame"):
            assert sent(server, "/lab/v1/models", Authorization=wrong) == (401, "invalid_api_key")
        assert sent(server, "/lab/v1/models", Authorization="Bearer sesame", Host="gpu.example") == (200, None)
        assert sent(server, "/health") == (200, None)
        assert all(f"{name}: no effect" in server.output() for name in ("API_VERBOSE", "ALLOW_LOCAL_FILES"))
        assert "sesame" not in server.output()


@pytest.mark.full
def test_ms_swifts_deploy_command(model):
    flags = "--served_model_name tuned --infer_backend pt --max_new_tokens 3 --verbose false --model"
    with serving("--adapters", tuned_toy(model), *flags.split(), model, command="deploy") as server:
        assert ask(server.client(), "Q", model="tuned").usage.completion_tokens == 3
        assert "--verbose: no effect" in server.output()


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.full)])
def test_a_signal_ends_it_and_the_answers_that_run(model, number):
    with serving(model, "max_new_tokens=30000", prepare=never_ending) as server:
        stream = ask(server.client(), "Q", stream=True)
        os.kill(server.process.pid, number)
        with pytest.raises(openai.APIError, match="is stopping"):
            list(stream)
        server.process.join(PATIENCE)
        assert (server.process.exitcode, "Traceback" in server.output()) == (128 + number, False)


@pytest.mark.full
def test_stalled_clients_are_cut_off_and_hold_up_nobody(server):
    head = f"POST {ROUTE} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n"
    with ExitStack() as stack:
        stalled = [
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port), PATIENCE))
            for _ in range(limits.CONNECTIONS + 20)
        ]
        for connection, text in zip(stalled[::-1], [head, f"{head}\r\n{{"] * 150, strict=False):
            connection.sendall(text.encode())
        assert ask(server.client(), "Q").choices
        assert len(psutil.Process(server.process.pid).net_connections()) <= limits.CONNECTIONS + 1
        for connection in stalled:
            with suppress(ConnectionError):
                assert connection.recv(100) == b""
