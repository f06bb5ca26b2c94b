"""Media that rows name by URL. Every server here is the test's own, on the loopback address."""

import base64
import io
import ipaddress
import json
import logging
import shutil
import socket
import ssl
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from harness import problems_of
from PIL import Image
from reading import corpus_of, picture_row
from toys import chat, noise

import seetune
from seetune.core.errors import BadRow
from seetune.data.media import addresses
from seetune.data.media.fetching import fetch


class Site(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        site, path = self.server, urlsplit(self.path).path
        site.requests.append(self.path)
        site.logins.append(self.headers["Authorization"])
        picture = io.BytesIO()
        Image.new("RGB", site.size).save(picture, "PNG")
        redirect = {
            **dict.fromkeys(("/moved", "/endless-move"), "/a.png"),
            "/escape": f"ftp://127.0.0.1:{site.server_port}/a.png",
            "/elsewhere": f"http://localhost:{site.server_port}/a.png?token=SECRET",
            "/login": f"http://you:word@localhost:{site.server_port}/a.png",
            "/odd": "gopher://127.0.0.1/?token=SECRET",
        }.get(path)
        failure = 404 if path == "/absent" else 503 if path == "/flaky" and site.requests.count(path) == 1 else None
        self.send_response(302 if redirect else failure or 200, self.path)
        if redirect:
            self.send_header("Location", redirect)
        if path in ("/huge", "/short"):
            self.send_header("Content-Length", str(2**40 if path == "/huge" else 5000))
        self.end_headers()
        try:
            self.wfile.write(site.bodies.get(path, picture.getvalue()))
            while path in ("/drip", "/endless", "/endless-move"):
                self.wfile.write(bytes(2**20 if path == "/endless" else 1))
                time.sleep(0.05 * (path != "/endless"))
        except ConnectionError:
            pass


@contextmanager
def serving(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.requests, server.logins, server.size, server.bodies = [], [], (112, 56), {"/page": b"<html>"}
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def site(monkeypatch, tmp_path):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("SEETUNE_CACHE", str(tmp_path / "cache"))
    with serving() as server:
        yield server


@pytest.fixture
def fetching(job, site):
    def settings(*names, **overrides):
        rows = [picture_row(f"{site.url}/{name}") for name in names]
        return job(rows=rows, **{"allow_media_hosts": "127.0.0.1"} | overrides)

    return settings


def only_loopback(look_up, host, *arguments, **options):
    if host != "127.0.0.1":
        raise socket.gaierror("unknown")
    return look_up(host, *arguments, **options)


def grids(settings, **overrides):
    return [row.image_grid_thw[0] for row in seetune.show(settings, **overrides)]


def test_a_url_is_fetched_once(fetching, site):
    settings = fetching("a.png", "a.png", "图 片.png", "moved", "endless-move")
    for cutoff in (1000, 2000):
        assert grids(settings, cutoff_len=cutoff) == [[1, 4, 8]] * 5
    assert site.requests == ["/a.png", "/%E5%9B%BE%20%E7%89%87.png", "/moved", "/a.png", "/endless-move", "/a.png"]


@pytest.mark.full
def test_downloads_have_limits_and_a_failure_is_not_remembered(fetching):
    wanted = dict.fromkeys(("absent", "drip", "short", "escape"), "download_failed")
    wanted |= {"huge": "limit", "page": "damaged_media", "flaky": "download_failed"}
    settings = fetching(*wanted, media_timeout=2)
    assert [kind for _, _, kind in problems_of(settings)] == list(wanted.values())
    assert [kind for _, _, kind in problems_of(settings)] == list(wanted.values())[:-1]


def test_a_body_of_no_stated_length_ends_at_the_limit(site):
    with pytest.raises(BadRow, match="above the limit of 4 MB"):
        fetch(f"{site.url}/endless", 30, ["127.0.0.1"], limit=2**22)


def test_a_page_of_text_is_named_by_its_url_and_not_kept(fetching, site):
    (problem,) = seetune.check(fetching("a.png", "page")).problems
    assert problem.message.startswith(f"{site.url}/page is not a readable image")
    assert "cache" not in problem.message
    site.bodies.clear()
    assert len(grids(fetching("a.png", "page"))) == 2


def test_overwrite_cache_fetches_again_and_says_when_it_cannot(fetching, site):
    settings = fetching("a.png", "a.png")
    assert grids(settings) == [[1, 4, 8]] * 2
    site.size = 56, 56
    assert grids(settings, overwrite_cache=True) == [[1, 4, 4]] * 2
    assert len(site.requests) == 2
    site.bodies["/a.png"] = b"<html>"
    assert problems_of(settings | {"overwrite_cache": True})[0] == (1, "warning", "old_copy")
    assert grids(settings) == [[1, 4, 4]] * 2


def test_half_a_surrogate_is_a_bad_row(job, site, tmp_path):
    rows = [chat("Q", "A"), chat("R", "A"), picture_row(f"{site.url}/\ud83d"), picture_row("data:\ud83d")]
    (tmp_path / "half.json").write_text(json.dumps(rows))
    problems = seetune.check(job(dataset=tmp_path / "half.json")).problems
    assert [problem.row for problem in problems if problem.message.encode()] == [3, 4]


class TestHosts:
    def test_a_row_reaches_no_private_address_unless_it_is_listed(self, fetching, site):
        assert problems_of(fetching("a.png", allow_media_hosts=[]), quick=True) == [(1, "error", "private_address")]
        assert site.requests == []
        listed = corpus_of(fetching("a.png"))
        from_the_copy = corpus_of(fetching("a.png", allow_media_hosts=[], cutoff_len=999))
        assert listed.digest(listed.train) == from_the_copy.digest(from_the_copy.train)
        assert site.requests == ["/a.png"]

    def test_nor_by_a_redirect(self, fetching, site):
        (problem,) = seetune.check(fetching("elsewhere")).problems
        assert "leads to localhost, which is not public" in problem.message
        assert site.requests == ["/elsewhere"]
        assert problems_of(fetching("elsewhere", allow_media_hosts="127.0.0.1,LocalHost")) == []

    @pytest.mark.parametrize("host", ["localhost", "127.1", "2130706433", "0x7f.1", "%31%32%37.0.0.1", "a@127.0.0.1"])
    def test_nor_by_another_spelling(self, site, host):
        with pytest.raises(BadRow, match="not public"):
            fetch(f"http://{host}:{site.server_port}/a.png", 5, [])
        assert site.requests == []

    def test_the_address_that_was_checked_is_the_one_connected_to(self, site, monkeypatch):
        asked, look_up = [], socket.getaddrinfo

        def noted(host, *arguments, **options):
            asked.append(host)
            return look_up("127.0.0.1", *arguments, **options)

        monkeypatch.setattr(socket, "getaddrinfo", noted)
        monkeypatch.setattr(ipaddress.IPv4Address, "is_global", True)
        assert fetch(f"http://localhost:{site.server_port}/a.png", 5, [])
        assert asked == ["localhost", "127.0.0.1"]

    @pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
    def test_a_certificate_must_fit_the_name_and_not_the_address(self, tmp_path, monkeypatch):
        key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
        request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=DNS:localhost"
        subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(ipaddress.IPv4Address, "is_global", True)
        look_up = socket.getaddrinfo
        monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest, **named: look_up("127.0.0.1", *rest, **named))
        with serving(context) as server:
            assert fetch(f"https://localhost:{server.server_port}/moved", 5, []).startswith(b"\x89PNG")
            with pytest.raises(BadRow, match="certificate"):
                fetch(f"https://other.test:{server.server_port}/a.png", 5, [])

    def test_a_proxy_may_be_private_but_what_it_is_asked_for_may_not(self, site, monkeypatch):
        """The names exist only in this test, and the proxy forwards nothing."""
        known, look_up = {"public.test": "1.2.3.4", "private.test": "10.0.0.1"}, socket.getaddrinfo

        def made_up(host, port, *arguments, **options):
            if host in known:
                return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (known[host], port))]
            if host != "127.0.0.1":
                raise socket.gaierror("unknown")
            return look_up(host, port, *arguments, **options)

        monkeypatch.setattr(socket, "getaddrinfo", made_up)
        monkeypatch.setenv("http_proxy", site.url)
        monkeypatch.setenv("no_proxy", "localhost")
        for host in ("private.test", "unknown.test"):
            with pytest.raises(BadRow, match="add it to allow_media_hosts"):
                fetch(f"http://{host}/a.png", 5, [])
        assert fetch("http://public.test/a.png", 5, []) == fetch("http://unknown.test/a.png", 5, ["*.test"])
        assert site.requests == ["http://public.test/a.png", "http://unknown.test/a.png"]

    def test_a_name_may_be_listed_in_punycode_or_not(self, site, monkeypatch):
        monkeypatch.setenv("http_proxy", site.url)
        monkeypatch.setenv("no_proxy", "localhost")
        monkeypatch.setattr(socket, "getaddrinfo", partial(only_loopback, socket.getaddrinfo))
        for name in ("xn--bcher-kva.test", "bücher.test"):
            assert fetch(f"http://{name}/a.png", 5, [name])

    @pytest.mark.parametrize("scheme", ["http", "socks5"])
    def test_a_proxy_that_fails_is_named(self, site, monkeypatch, scheme):
        monkeypatch.setitem(sys.modules, "socksio", None)
        monkeypatch.setenv("https_proxy", f"{scheme}://127.0.0.1:{site.server_port}")  # it knows no CONNECT
        monkeypatch.setenv("no_proxy", "localhost")
        with pytest.raises(BadRow, match="the proxy fails"):
            fetch(f"https://127.0.0.1:{site.server_port}/a.png", 5, ["127.0.0.1"])

    def test_plain_http_loads_no_certificates(self, site, monkeypatch, tmp_path):
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "absent.pem"))
        assert fetch(f"{site.url}/a.png", 5, ["127.0.0.1"])

    def test_which_addresses_are_public(self):
        public = ["1.2.3.4", "2a00:1::1", "::ffff:1.2.3.4", "64:ff9b::1.2.3.4"]
        others = [
            *("127.0.0.2", "0.0.0.0", "10.1.1.1", "172.16.0.1", "192.168.1.1", "169.254.1.1", "100.64.0.1"),
            *("224.0.0.1", "255.255.255.255", "192.0.0.100", "::1", "::", "fe80::1%lo", "fc00::1", "fec0::1"),
            *("ff0e::1", "::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::10.0.0.1", "64:ff9b:1::1", "2002:a00:1::"),
        ]
        assert list(filter(addresses.is_public, public + others)) == public

    def test_how_hosts_are_listed(self):
        entries = ["a.b.test", "A.B.test:80", "*.test", "*", "b.test", "a.b.test:81", "*.a.b.test", "a.*", "*b.test"]
        assert [entry for entry in entries if addresses.is_listed("a.b.test", 80, [entry])] == entries[:4]

    def test_the_list_may_change_on_a_resume(self, fetching):
        settings = fetching("a.png", max_steps=2, save_strategy="steps", save_steps=1)
        run = seetune.train(settings).output_dir
        again = {"resume_from_checkpoint": run / "checkpoint-1", "output_dir": run.with_name("again")}
        assert seetune.train(settings, allow_media_hosts=[], **again).output_dir.exists()

    def test_a_url_typed_to_chat_is_no_row(self, checkpoint, fetching, site):
        talk = seetune.Chat(model_name_or_path=checkpoint("qwen2_5_vl"), max_new_tokens=1, use_cpu=True)
        for _ in range(2):
            talk.ask("What?", image=f"{site.url}/a.png")
        assert len(site.requests) == 2
        assert problems_of(fetching("a.png", allow_media_hosts=[])) == [(1, "error", "private_address")]


class TestSecrets:
    def test_a_password_goes_to_its_own_host_only(self, site):
        fetch(f"http://me:p%40ss@127.0.0.1:{site.server_port}/elsewhere", 5, ["127.0.0.1", "localhost"])
        assert site.logins == [f"Basic {base64.b64encode(b'me:p@ss').decode()}", None]

    def test_a_redirect_may_have_its_own(self, site):
        fetch(f"http://me:pass@127.0.0.1:{site.server_port}/login", 5, ["127.0.0.1", "localhost"])
        assert [base64.b64decode(login.split()[1]) for login in site.logins] == [b"me:pass", b"you:word"]

    def test_none_reaches_the_log_of_the_users_program(self, site, caplog):
        caplog.set_level(logging.INFO)
        assert fetch(f"{site.url}/a.png?token=SECRET", 5, ["127.0.0.1"])
        assert "SECRET" not in caplog.text

    def test_none_reaches_a_message_or_a_file(self, job, site, tmp_path, capsys):
        site.bodies["/half.jpg"] = noise(tmp_path / "whole.jpg", 200, 200).read_bytes()[:5000]
        site.bodies["/thin.png"] = noise(tmp_path / "thin.png", 2100, 10).read_bytes()
        host = site.url.removeprefix("http://")
        names = "a.png", "absent", "page", "elsewhere", "odd", "huge", "half.jpg", "thin.png"
        urls = [f"http://SECRET:SECRET@{host}/{name}?token=SECRET and SECRET#SECRET" for name in names]
        urls += ["s3://SECRET:SEC/SECRET@b/a.png", f"{host}/a.png?token=SECRET", "http://127.0.0.1:SECRET/x@a"]
        rows = [*map(picture_row, urls), chat("<video>", "A", videos=[urls[2]])]
        rows += [chat("Q", "A", images=[["http://a/?SECRET"]]), {"messages": ["http://" + "SECRET" * 20 + "@a/"]}]
        settings = job(rows=rows, allow_media_hosts="127.0.0.1", on_bad_row="skip", max_bad_share=1, num_train_epochs=1)
        problems = seetune.check(settings).problems
        seetune.train(settings)
        for output in (str(problems), capsys.readouterr().err):
            assert "SECRET" not in output
            assert f"{site.url}/half.jpg is not a readable image" in "".join(output.splitlines())
        written = [*(tmp_path / "cache").rglob("*"), *Path(settings["output_dir"]).rglob("*")]
        assert [file for file in written if file.is_file() and b"SECRET" in file.read_bytes()] == []

    def test_nor_from_a_file_that_cannot_be_parsed(self, job, tmp_path):
        (tmp_path / "cut.json").write_text('[{"images": ["http://a/?token=SECRET" "b"]}]')
        (problem,) = seetune.check(job(dataset=tmp_path / "cut.json")).problems
        assert (problem.kind, "SECRET" in problem.message) == ("unreadable_file", False)
