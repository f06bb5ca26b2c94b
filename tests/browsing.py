"""A real `seetune ui` in a process of its own, and the browser's tabs on it."""

import http.client
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs, urlencode, urlsplit

import psutil
import yaml

from seetune.server.ui import detached

MARKUP = """<img src=x onerror="window.ran=1"><script>window.ran=1</script>'"&amp;{x}%s"""
"""If any of it ran, `watched` fails the test."""
LAPTOP = {"width": 1366, "height": 768}
PATIENCE = 120_000
"""In milliseconds."""


@dataclass
class Ui:
    process: subprocess.Popen
    folder: Path
    address: str

    @property
    def port(self):
        return urlsplit(self.address).port

    @property
    def token(self):
        return parse_qs(urlsplit(self.address).query)["token"][0]

    def url(self, route="", **parameters):
        return f"http://127.0.0.1:{self.port}/{route}?{urlencode({'token': self.token} | parameters, doseq=True)}"

    def request(self, route, form=None, headers=None, body=None, **parameters):
        """Returns the status and the text. With a `form` or a `body`, it is a POST."""
        if form is not None:
            body = urlencode(form, doseq=True)
            headers = {"Content-Type": "application/x-www-form-urlencoded"} | (headers or {})
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE / 1000)
        path = "/" + self.url(route, **parameters).split("/", 3)[3]
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        with connection.getresponse() as response:
            return response.status, response.read().decode(errors="replace")

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextmanager
def showing(folder, *options, port=0, env=None, ends_runs=True):
    """With `ends_runs`, the commands that the page has started in the folder are killed at the end."""
    command = [sys.executable, "-m", "seetune", "ui", folder, "--port", port, *options]
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, env=os.environ | (env or {}))
    ui = Ui(process, Path(folder), process.stdout.readline().strip())
    try:
        assert ui.address
        yield ui
    finally:
        ui.kill()
        process.stdout.close()
        for records in Path(folder).rglob(detached.RECORDS) if ends_runs else ():
            for left in (one for one in detached.commands_in(records.parent) if one.is_running):
                with suppress(psutil.Error, ProcessLookupError):
                    started = psutil.Process(left.supervisor.pid).children(recursive=True)
                    os.killpg(left.supervisor.pid, signal.SIGKILL)  # it may not have started the command yet
                    for child in started:
                        with suppress(psutil.Error):
                            child.kill()


@contextmanager
def watched(browser, **options):
    """Yields a function that opens a tab. No tab may have a script's error, run markup or ask another host."""
    faults = []
    with browser.new_context(**{"viewport": LAPTOP} | options) as context:
        context.set_default_timeout(PATIENCE)
        context.on("weberror", lambda error: faults.append(str(error.error)))
        context.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        context.on("request", lambda asked: _is_local(asked.url) or faults.append(asked.url))

        def tab(url):
            page = context.new_page()
            page.goto(url)
            return page

        yield tab
        for page in context.pages:
            assert not page.evaluate("window.ran") and not page.locator("img[onerror], body script").count()  # noqa: PT018
    assert faults == []


def _is_local(url):
    return urlsplit(url).scheme in ("data", "blob") or urlsplit(url).hostname in ("127.0.0.1", "localhost")


def set_draft(page, **settings):
    """Gives the tab those settings as its draft, and loads it again."""
    text = yaml.safe_dump({key: str(value) if isinstance(value, Path) else value for key, value in settings.items()})
    page.evaluate("async text => { await draft.settled; sessionStorage.setItem(draft.place, text) }", text)
    page.reload()
