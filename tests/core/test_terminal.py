"""Output that fails never ends a run, and nobody's text steers the terminal."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from factors import in_turn, tiers
from harness import command, flags, log_of
from ranks import forked
from toys import chat

import seetune
from seetune.cli.main import main
from seetune.core.findings import Account
from seetune.reporting.console import accounts_table, plain_console

CLEAR = "\x1b[2J"


def dead_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return writer


def unread_pipe():
    _, writer = os.pipe()
    os.set_blocking(writer, False)
    with suppress(BlockingIOError):
        while True:
            os.write(writer, bytes(4096))
    os.set_blocking(writer, True)
    return writer


def full_disk():
    return os.open("/dev/full", os.O_WRONLY)


def terminal_that_hangs_up():
    """Once the first step is logged, so that the progress bar's thread is drawing."""
    master, slave = pty.openpty()
    script = "until [ -s run/trainer_log.jsonl ]; do timeout 0.1 cat; done"
    subprocess.Popen(["sh", "-c", script], stdin=master, stdout=subprocess.DEVNULL)
    os.close(master)
    return slave


def _with_output(broken, folder, variables, arguments):
    os.chdir(folder)
    os.environ.update(variables | {"TERM": "xterm"})
    number = broken()
    os.dup2(number, 1)
    os.dup2(number, 2)
    if isinstance(arguments, dict):
        seetune.train(arguments)
    else:
        sys.argv = ["seetune", *arguments]
        main()


def exit_code(broken, folder, arguments, **variables):
    process = forked(_with_output, broken, folder, variables, arguments)
    try:
        process.join(200)
        return process.exitcode
    finally:
        process.kill()


FAILURES = dead_pipe, unread_pipe, full_disk, terminal_that_hangs_up
WAYS = "command", "function", "ranks"
QUICK = [(dead_pipe, "command"), (full_disk, "function"), (terminal_that_hangs_up, "command")]


@pytest.mark.parametrize(
    ("broken", "way"), tiers(quick=QUICK, full=[(broken, way) for broken in FAILURES for way in WAYS])
)
def test_a_run_outlives_its_output(job, tmp_path, forked_ranks, broken, way):
    (tmp_path / "own.py").write_text("def loud(answer, label):\n    print(answer, flush=True)\n    return 1")
    settings = job(max_steps=4, val_size=1, do_eval=True, predict_with_generate=True, max_new_tokens=1)
    settings["custom_metric"] = "own:loud"
    arguments = settings if way == "function" else ["train", *flags(settings)]
    assert (
        exit_code(broken, tmp_path, arguments, **os.environ | {"NPROC_PER_NODE": "2" if way == "ranks" else "1"}) == 0
    )
    assert log_of(tmp_path / "run")[-1]["eval_loud"] == 1


@pytest.mark.full
def test_a_failed_run_keeps_its_exit_code(job, tmp_path):
    assert exit_code(dead_pipe, tmp_path, ["train", *flags(job(learning_rate=1e30, max_steps=9))]) == 3


@pytest.mark.full
@pytest.mark.long
@pytest.mark.parametrize(("way", "redirection"), in_turn(WAYS, [">&- 2>&-", ">/dev/full 2>&1"]))
def test_python_itself_starts_and_ends_well(job, tmp_path, redirection, way):
    settings = job(max_steps=1)
    arguments = ["-m", "seetune", "train", *flags(settings)]
    if way == "function":
        arguments = ["-c", f"import seetune; seetune.train({settings})"]
    variables = {"NPROC_PER_NODE": "2" if way == "ranks" else "1", "PYTHONUNBUFFERED": ""}
    shell = ["sh", "-c", f'exec "$@" {redirection}', "sh"]
    assert subprocess.run([*shell, sys.executable, *arguments], env=os.environ | variables).returncode == 0
    assert Path(settings["output_dir"], "all_results.json").exists()


def test_a_command_whose_result_is_its_output_fails_with_it(tmp_path):
    assert exit_code(full_disk, tmp_path, ["schema"]) == 5
    assert exit_code(dead_pipe, tmp_path, ["schema"]) == 1


@pytest.mark.parametrize("arguments", [["check"], ["train"], ["train", "on_bad_row=skip", "max_bad_share=1"]])
def test_a_rows_escape_codes_are_spelled_out(job, arguments):
    rows = [chat("<image>", "A", images=[f"data:{CLEAR};base64,a"]), chat("Q", "A")]
    result = command(*arguments, *flags(job(rows=rows, max_steps=1)))
    assert "\x1b" not in result.stdout + result.stderr
    assert r"\x1b[2J" in result.stdout + result.stderr


def test_json_holds_the_real_text(job):
    settings = flags(job(rows=[chat(f"Q{CLEAR}\x7f\x9b", "A")]))
    assert f"Q{CLEAR}\x7f\x9b" in json.loads(command("show", "--json", *settings).stdout)["text"]
    assert r"Q\x1b[2J\x7f\x9b" in command("show", *settings).stdout


def test_a_table_makes_room_for_them_and_keeps_its_own_colours(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    plain_console().print(accounts_table([Account(f"my{CLEAR}own rows")]))
    shown = capsys.readouterr().err
    assert r"my\x1b[2Jown rows" in shown
    assert "\x1b[1m" in shown
