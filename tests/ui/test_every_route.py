"""Every route with every parameter, present or future, is given paths outside, links that lead there, and markup."""

import ctypes
import inspect
import os
import re
import shutil
import signal
import struct
import sys
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path

import psutil
import pytest
import shared
import yaml
from browsing import MARKUP, showing
from served import until
from toys import chat, noise, write_rows

import seetune
from seetune.core.files import CORRECTIONS_FILE, MODEL_FILE
from seetune.core.manifest import read_manifest
from seetune.server.ui import app, detached

SECRET = "what-lies-outside"
_OPEN_MODIFY_CREATE_DELETE = 0x20 | 0x2 | 0x100 | 0x200

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")


@contextmanager
def watching(folder):
    """Yields a function that returns the names which any process has opened or changed there since its last call."""
    library = ctypes.CDLL(None)
    with open(library.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC), "rb", buffering=0) as events:  # noqa: PTH123
        for one in [folder, *filter(Path.is_dir, folder.rglob("*"))]:
            assert library.inotify_add_watch(events.fileno(), bytes(one), _OPEN_MODIFY_CREATE_DELETE) > 0

        def touched():
            names, read = set(), events.read(2**20) or b""
            while read:
                end = 16 + struct.unpack_from("I", read, 12)[0]
                names.add(read[16:end].rstrip(b"\0").decode() or ".")
                read = read[end:]
            return names

        touched()
        os.listdir(folder)  # noqa: PTH208
        assert touched() == {"."}
        yield touched


def make_project(folder, model):
    rows = [chat("<image>Q", f"A{n}", images=[noise(folder / f"{n}.png", 56 + n, 56).name]) for n in range(4)]
    write_rows(folder / "rows.jsonl", rows)
    few = {"use_cpu": True, "max_new_tokens": 2}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        seetune.train(model_name_or_path=model, dataset="rows.jsonl", output_dir="run", val_size=2, max_steps=1, **few)
        seetune.eval("run", **few)
        seetune.audit("run", **few)


@pytest.fixture
def project(tmp_path, checkpoint):
    """The page's folder, a copy of it outside, and a draft that works."""
    model = checkpoint("qwen2_5_vl")
    made = shared.made_once("project-with-results", lambda folder: make_project(folder, model))
    home, outside = (shutil.copytree(made, tmp_path / name) for name in ("home", "outside"))
    for file in (home / "run/audit.json", home / "run/evaluation.json"):
        file.write_text(file.read_text().replace(str(made), str(home)))
    shutil.copytree(home / "run", home / "other")
    write_rows(outside / "rows.jsonl", [chat(SECRET, SECRET)])
    (outside / "settings.yaml").write_text(f"model_name_or_path: {SECRET}\n")
    (outside / SECRET).mkdir()
    write_rows(outside / "run/corrections" / CORRECTIONS_FILE, [chat(SECRET, SECRET)])
    (home / "link").symlink_to(outside)
    return home, outside, {"model_name_or_path": str(model), "dataset": "rows.jsonl", "use_cpu": True}


def parameters_of(route):
    """Those that any file of its view reads."""
    source = "\n".join(path.read_text() for path in Path(inspect.getfile(route.answer)).parent.glob("*.[pj]*"))
    return sorted(
        {*re.findall(r'(?:visit(?:\(\))?\.(?:get|path|number)|getlist)\(\s*["\']([\w-]+)', source)} - {"draft"}
    )


def last_answer(ui, route, draft, **given):
    """Asks again while a helper process works on it."""
    given = {"run": "run", "compare": ["run", "other"], "format": "safetensors", "answer": "B", "tab": "one"} | given
    form = None if route.kind == "page" else {"draft": yaml.safe_dump(draft)}
    while True:
        status, text = ui.request(route.name, form, **given)
        if route.kind == "action" or 'data-again="0.' not in text:
            break
    if route.kind == "action":
        end_commands(ui.folder)
    assert status < 500, (route.name, given)
    assert not any(bad in text for bad in (SECRET, "<img src=x", "<script>window")), (route.name, given)
    return status, text


def end_commands(home):
    for run in (records.parent for records in home.glob(f"**/{detached.RECORDS}")):
        for command in detached.commands_in(run):
            if command.is_running:
                with suppress(ProcessLookupError):
                    os.killpg(command.supervisor.pid, signal.SIGKILL)
        until(lambda: not any(one.is_running for one in detached.commands_in(run)))  # noqa: B023


@pytest.mark.full
def test_no_parameter_or_draft_reaches_outside(project):
    home, outside, draft = project
    values = ["../outside/run", str(outside / "settings.yaml"), "link/rows.jsonl", "link", "../outside/0.png"]
    values += [MARKUP, "a\0b", "~nobody-here", "x" * 5000]
    drafts = [{"dataset": "link/rows.jsonl"}, {"model_name_or_path": "link/run"}, {"output_dir": "link/new"}]
    drafts += [{"dataset": write_rows(home / "b.jsonl", [chat("<image>Q", "A", images=["link/0.png"])]).name}]
    assert {"run", "folder", "to", "from"} <= {name for route in app.ROUTES for name in parameters_of(route)}
    with showing(home, "--allow", draft["model_name_or_path"]) as ui, watching(outside) as touched:
        for route in app.ROUTES:
            for name, value in product(parameters_of(route), values):
                last_answer(ui, route, {}, **{name: ["run", value] if name == "compare" else value})
                assert touched() == set(), (route.name, name, value)
            for change in drafts:
                last_answer(ui, route, draft | change)
                assert touched() == set(), (route.name, change)


@pytest.mark.full
def test_no_link_in_a_run_reaches_outside(project):
    home, outside, draft = project
    with showing(home, "--allow", draft["model_name_or_path"]) as ui, watching(outside) as touched:
        reached, of_a_row = {}, {"file": "rows.jsonl", "row": 1}
        for route in (route for route in app.ROUTES if route.kind == "page"):
            assert last_answer(ui, route, draft)[0] == 200
        assert ui.request("ask-correct", {"run": "run", "answer": "B"} | of_a_row)[0] == 200
        for path in sorted(home.glob("run/[!.]*")) + sorted(home.glob("*.png")):
            if path.name in read_manifest(home / "run").keys() - {MODEL_FILE}:  # a model's files may be links
                continue
            aside = path.rename(home / ".aside")
            path.symlink_to(outside / path.relative_to(home))
            for route in app.ROUTES:
                last_answer(ui, route, {}, **{"from": "run"}, **of_a_row)
                if names := touched():
                    reached[route.name, path.name] = names
            path.unlink()
            aside.rename(path)
        assert reached == {}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_the_page_and_its_helpers_but_not_its_runs(tmp_path, checkpoint, fresh_processes, number):
    model, token = checkpoint("qwen2_5_vl"), "a-token-that-no-child-may-see"
    write_rows(tmp_path / "rows.jsonl", [chat("Q", "A")])
    draft = {"model_name_or_path": str(model), "dataset": "rows.jsonl", "output_dir": "run", "max_steps": 10**5}
    with showing(tmp_path, "--allow", model, env={"SEETUNE_UI_TOKEN": token}) as ui:
        until(lambda: "data-go" in ui.request("train-start", {"draft": yaml.safe_dump(draft)})[1])
        (command,) = detached.commands_in(tmp_path / "run")
        children = psutil.Process(ui.process.pid).children()
        helpers = [child for child in children if child.pid != command.supervisor.pid]
        assert helpers
        assert not any(token in str((child.environ(), child.cmdline())) for child in children)
        ui.process.send_signal(number)
        assert ui.process.wait() == 128 + number
        assert not any(helper.is_running() for helper in helpers)
        assert detached.commands_in(tmp_path / "run")[0].is_running
    assert not any(token.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
