"""Who may use the page, how it starts and ends, and its way through proxies. All servers here are on loopback."""

import http.client
import os
import queue
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit
from urllib.request import urlopen

import psutil
import pytest
from browsing import MARKUP, showing
from playwright.sync_api import expect

import seetune
from seetune.core.errors import ConfigError
from seetune.server.ui import limits, proxies
from seetune.server.ui.app import ROUTES

TOKEN = "a token/with&signs+0123456789"
NAMES = ["", "no-such-page", *(route.name for route in ROUTES)]
ALLOWED = ("--allow-host", "HTTPS://Hub.Example.org:8443/user/me/", "--allow-host", "*.lab.example")


@pytest.fixture(scope="module")
def ui(tmp_path_factory):
    with showing(tmp_path_factory.mktemp("home"), *ALLOWED, env={"SEETUNE_UI_TOKEN": TOKEN}) as ui:
        yield ui


def exchange(ui, method, address, headers=None, body=None):
    with closing(http.client.HTTPConnection("127.0.0.1", ui.port)) as connection:
        connection.request(method, address.removeprefix(f"http://127.0.0.1:{ui.port}"), body, headers or {})
        response = connection.getresponse()
        response.text = response.read().decode()
        return response


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_every_route_checks_the_token_the_host_and_the_origin(ui, method):
    foreign = [
        {"Host": "other.example"},
        {"Host": "hub.example.org.other.example"},
        {"Host": f"localhost{MARKUP}"},
        {"Origin": "http://other.example"},
        {"Origin": f"http://127.0.0.1:{ui.port + 1}"},
        {"Origin": f"http://{MARKUP}"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "no-cors"},
        {"Sec-Fetch-Site": "same-site", "Origin": "https://hub.example.org"},
    ]
    for name in NAMES:
        cases = [(f"/{name}", {}, 401), *((ui.url(name, token=wrong), {}, 401) for wrong in ("", TOKEN[:-1], "令牌"))]
        for address, headers, status in cases + [(ui.url(name), headers, 403) for headers in foreign]:
            response = exchange(ui, method, address, headers)
            assert response.status == status, (address, headers)
            assert ('lang="en"' in response.text, 'lang="zh"' in response.text) == (True, True)
            assert not any(text in response.text.lower() for text in ("0123456789", "<img", "<script", "onerror"))


def test_only_a_post_from_the_page_reaches_an_action(ui):
    navigation = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}
    assert exchange(ui, "GET", ui.url("train"), navigation).status == 200
    actions = [route.name for route in ROUTES if route.kind == "action"]
    assert actions
    for name in actions:
        statuses = [exchange(ui, method, ui.url(name)).status for method in ("GET", "HEAD", "PUT", "OPTIONS")]
        assert statuses == [404, 404, 405, 405]
        assert exchange(ui, "POST", ui.url(name), navigation).status == 403


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "localhost:1", "Origin": "http://localhost:1"},
        {"Host": "[::1]:1"},
        {"Host": "hub.example.org", "Origin": "https://hub.example.org"},
        {"Host": "hub.example.org", "Origin": "http://hub.example.org:8443"},
        {"Origin": "http://7860-a.b.lab.example"},
        {"Origin": "https://any.example", "Sec-Fetch-Site": "same-origin"},
        {"Host": "hub.example.org", "Origin": "http://localhost:1", "Sec-Fetch-Site": "same-origin"},
    ],
    ids=str,
)
def test_what_tunnels_and_proxies_send_is_let_in(ui, headers):
    assert ui.request("draft", {}, headers)[0] == 200


def test_a_refusal_names_the_option_only_to_the_tokens_owner(ui):
    for headers in ({"Host": "Box.example:8000"}, {"Origin": "http://box.example:8000"}):
        assert "--allow-host box.example<" in ui.request("draft", {}, headers)[1]
        assert "box.example" not in ui.request("draft", {}, headers, token="wrong")[1]


def test_odd_requests_are_refused_cleanly(tmp_path, capfd):
    def first_line(head, body=b""):
        with socket.create_connection(("127.0.0.1", ui.port)) as connection:
            connection.sendall(f"{start}{head}\r\n\r\n".encode())
            connection.sendall(body)
            return connection.makefile("rb").readline().split()[1].decode()

    with showing(tmp_path) as ui:
        start = f"POST /draft?token={ui.token} HTTP/1.1\r\nHost: localhost\r\n"
        form, piece = "Content-Type: application/x-www-form-urlencoded", b"100000\r\n" + b"a" * 2**20 + b"\r\n"
        assert [first_line(f"Content-Length: {n}") for n in ("x", -1, 10**18)] == ["400", "400", "413"]
        assert first_line(f"{form}\r\nTransfer-Encoding: chunked", piece * 5 + b"0\r\n\r\n") == "413"
        assert first_line("Transfer-Encoding: chunked", piece * 65) == "413"
        assert first_line("Connection: Upgrade\r\nUpgrade: websocket") == "200"
        with socket.create_connection(("127.0.0.1", ui.port)) as leaving:
            leaving.sendall(f"{start}Content-Length: 9\r\n\r\na".encode())
        status, text = ui.request("draft", {"a": [""] * (limits.FIELDS + 1)})
        assert (status, "10,000 fields" in text) == (413, True)
        asked = {"GET": "runs/", "POST": "draft/", "HEAD": "train"}
        answers = [exchange(ui, method, ui.url(name)) for method, name in asked.items()]
        assert [(one.status, one.headers["Location"]) for one in answers] == [(404, None), (405, None), (200, None)]
    said = capfd.readouterr().err
    (only_line,) = (line for line in said.splitlines() if not line.startswith("note: "))  # as under SSH
    assert ui.token not in only_line


def test_an_upload_above_the_limit_gets_its_message(ui, tab):
    page = tab(ui.url("train"))
    send = "async size => (await post(document.body.dataset.drafts, new Blob([new Uint8Array(size)]))).textContent"
    assert "above the limit of 64 MB" in page.evaluate(send, limits.UPLOAD_BYTES + 1)
    assert "above the limit" not in page.evaluate(send, limits.UPLOAD_BYTES)
    send = "async size => (await post(document.body.dataset.drafts, [['a', 'a'.repeat(size)]])).textContent"
    assert "above the limit of 4 MB" in page.evaluate(send, 5 * limits.FORM_BYTES)


@contextmanager
def own_server(answer):
    """Yields the port of a server that calls `answer(handler)` for the status, the headers and the body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self)
            self.send_response_only(status)
            for name, value in headers:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


def test_another_origin_cannot_use_the_page_even_with_its_token(ui, browser):
    with own_server(lambda _: (200, [("Content-Type", "text/html")], b"<p>")) as port, browser.new_page() as page:
        page.goto(f"http://127.0.0.1:{port}/")
        network, statuses = page.context.new_cdp_session(page), []
        network.send("Network.enable")  # it also sees the answers that the browser keeps from the page
        network.on("Network.responseReceivedExtraInfo", lambda info: statuses.append(info["statusCode"]))
        for options in ({}, {"method": "POST"}, {"method": "POST", "mode": "no-cors"}, {"mode": "no-cors"}):
            read = "([url, options]) => fetch(url, options).then(answer => answer.text(), () => '')"
            assert page.evaluate(read, [ui.url("draft"), options]) == ""
        submit = """url => document.body.appendChild(
            Object.assign(document.createElement("form"), {action: url, method: "post"})).submit()"""
        page.evaluate(submit, ui.url("draft"))
        expect(page.get_by_text("Pages of other sites may not use this page")).to_be_visible()
        assert statuses.count(403) == 5


@pytest.mark.parametrize("rewrites_host", [False, True])
def test_every_page_works_under_a_proxys_prefix(ui, tab, rewrites_host):
    prefix, seen, is_gone = "/user/me/proxy/7860", [], False

    def passed_on(asked):
        body = asked.rfile.read(int(asked.headers["Content-Length"] or 0))
        if is_gone:
            return 500, [], b"As Jupyter and code-server answer for a server that has ended."
        headers = {name: value for name, value in asked.headers.items() if not (rewrites_host and name == "Host")}
        answer = exchange(ui, asked.command, "/" + asked.path.removeprefix(prefix).removeprefix("/"), headers, body)
        tells_token = "token" in (asked.headers["Referer"] or "")
        seen.append((asked.path.startswith(f"{prefix}/"), answer.status < 400, tells_token))
        return answer.status, answer.getheaders(), answer.text.encode()

    with own_server(passed_on) as port:
        page = tab("about:blank")
        page.goto(f"http://localhost:{port}{prefix}?{urlsplit(ui.address).query}", wait_until="commit")
        page.wait_for_url(f"**{prefix}/?*")
        seen.clear()
        for view in ("Data", "Runs", "Answers", "Train"):
            page.locator(".top nav").get_by_role("link", name=view).click()
            expect(page.locator(".top [aria-current]")).to_have_text(view)
        page.evaluate("draft.edit({lora_rank: '4'})")
        assert "lora_rank: 4" in page.evaluate("draft.text")
        is_gone = True
        page.evaluate("draft.edit()")
        expect(page.get_by_text("does not answer")).to_be_visible()
        page.goto("about:blank")
    assert set(seen) == {(True, True, False)}


@pytest.mark.parametrize(
    ("variables", "said", "names"),
    [
        ({"JUPYTERHUB_SERVICE_PREFIX": "/user/me/"}, "hub or editor: /user/me/proxy/7/?token=T", []),
        ({"JUPYTER_SERVER_URL": "http://box:8888/"}, "open http://box:8888/proxy/7/?token=T", ["box"]),
        ({"VSCODE_PROXY_URI": "https://{{port}}.code.example"}, "https://7.code.example/?token=T", ["7.code.example"]),
        ({"SSH_CONNECTION": "any"}, "-L 7:127.0.0.1:7", []),
    ],
)
def test_the_environment_tells_the_way_from_another_machine(monkeypatch, variables, said, names):
    monkeypatch.setattr(os, "environ", variables)
    assert (said in proxies.advice(7, "token=T"), proxies.proxy_names(7)) == (True, names)


def test_bad_options_name_themselves(ui, tmp_path, monkeypatch):
    def refusal(folder=tmp_path, **options):
        with pytest.raises(ConfigError) as raised:
            seetune.ui(folder, **{"port": 0} | options)
        return str(raised.value)

    assert "missing is not a folder" in refusal(tmp_path / "missing")
    assert refusal(allow="~no-such-user").startswith("--allow: ~no-such-user is not a folder")
    assert "Choose another --port" in refusal(port=ui.port)
    assert refusal(port=2**16).startswith("--port: ")
    assert all(refusal(allow_host=name).startswith("--allow-host: ") for name in ("", "*", "a b", "http://["))
    monkeypatch.setenv("SEETUNE_UI_TOKEN", "short")
    assert refusal().startswith("SEETUNE_UI_TOKEN: it can be guessed")


def listening(pid):
    return [one.laddr for one in psutil.Process(pid).net_connections() if one.status == "LISTEN"]


def test_it_listens_on_loopback_only(ui):
    assert listening(ui.process.pid) == [("127.0.0.1", ui.port)]


def test_in_a_thread_it_ends_on_stop_and_gives_the_variable_back(tmp_path, monkeypatch):
    monkeypatch.setenv("SEETUNE_UI_TOKEN", TOKEN)
    addresses, stop = queue.SimpleQueue(), threading.Event()
    with ThreadPoolExecutor() as pool:
        serving = pool.submit(seetune.ui, tmp_path, port=0, on_ready=addresses.put, stop=stop)
        try:
            with urlopen(address := addresses.get(timeout=120)) as response:
                assert (response.status, "SEETUNE_UI_TOKEN" in os.environ) == (200, False)
        finally:
            stop.set()
        serving.result()
    assert os.environ["SEETUNE_UI_TOKEN"] == TOKEN
    assert ("127.0.0.1", urlsplit(address).port) not in listening(os.getpid())
