"""The page's helper processes and its detached commands, as real processes."""

import os
import signal
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from served import until

from seetune.core.errors import ConfigError, ResourceError
from seetune.core.events import Note, Working
from seetune.core.folders import Folders
from seetune.server.ui import detached
from seetune.server.ui.workers import Workers


def where(report, _):
    print("this is no reply")
    report(Note("a note"))
    return os.getpid(), Path.cwd()


def counting(report, last):
    for number in range(last + 1):
        report(Working("counting", done=number))
        yield number
        time.sleep(0.02)


def refusing(report):
    if Path("bad").exists():
        raise ConfigError("it is bad.", "a_key")


def moment(report, _):
    return time.monotonic_ns()


class TwoPartError(Exception):
    def __init__(self, first, second):
        super().__init__(first + second)


def unreadable(report):
    return TwoPartError("it is pickled with ", "one argument")


def dying(report):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture
def workers(tmp_path, monkeypatch, fresh_processes):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(Path(__file__).parent), os.environ["PYTHONPATH"]]))
    with closing(Workers(Folders(tmp_path))) as workers:
        yield workers


def finished(workers, task, *arguments, tab="one"):
    while not (job := workers.job("w", tab, task, *arguments)).done:
        pass
    return job


def test_jobs_share_a_process_in_the_folder_until_it_dies(workers, tmp_path):
    first = finished(workers, where, 1)
    assert (first.value[1], first.notes) == (tmp_path, [Note("a note")])
    assert finished(workers, where, 2).value == first.value
    assert isinstance(finished(workers, dying).error, ResourceError)
    last, _ = finished(workers, where, 3).value
    assert last != first.value[0]
    workers.close()
    assert not psutil.pid_exists(last)


def test_a_tabs_new_job_ends_its_old_one_but_not_another_tabs(workers):
    until(lambda: workers.job("w", "one", counting, 10**9).value)
    assert finished(workers, counting, 3).value == 3
    until(lambda: workers.job("w", "one", counting, 150).value)
    assert finished(workers, counting, 4, tab="two").value == 4
    longer = workers.job("w", "one", counting, 150)
    assert (longer.done, longer.value, longer.progress.phase) == (True, 150, "counting")


def test_the_job_of_a_tab_that_has_left_goes_on_until_another_waits(workers):
    until(lambda: workers.job("w", "one", counting, 10**9).value)
    workers.leave("one")
    reloaded = workers.job("w", "reloaded", counting, 10**9)
    assert (bool(reloaded.value), list(reloaded.asked)) == (True, ["reloaded"])
    workers.leave("reloaded")
    assert finished(workers, counting, 3, tab="two").value == 3


def test_only_the_results_with_those_arguments_are_forgotten(workers):
    first = [finished(workers, moment, number).value for number in (1, 2)]
    workers["w"].forget(1)
    assert [finished(workers, moment, number).value == first[number - 1] for number in (1, 2)] == [False, True]


def test_a_reply_that_cannot_be_read_or_a_folder_that_has_gone_fails_only_that_job(workers, tmp_path):
    assert isinstance(finished(workers, unreadable).error, ResourceError)
    aside = tmp_path.rename(f"{tmp_path}-aside")
    assert "cannot start a helper process" in str(finished(workers, where, 1).error)
    aside.rename(tmp_path)
    assert finished(workers, where, 1).error is None


def test_a_failure_keeps_its_key_and_is_tried_again(workers, tmp_path):
    (tmp_path / "bad").touch()
    error = finished(workers, refusing).error
    assert (str(error), error.key) == ("a_key: it is bad.", "a_key")
    (tmp_path / "bad").unlink()
    assert finished(workers, refusing).error is None


def test_a_detached_command_leaves_its_words_and_why_it_ended(tmp_path):
    run, folders = tmp_path / "-run", Folders(tmp_path)
    started = detached.start(folders, run, ["train"], "learning_rat: 1\n")
    assert started.line == "seetune train ./-run/seetune_commands/0001-train/settings.yaml"
    with pytest.raises(ConfigError, match="seetune train is at work"):
        detached.start(folders, run, ["eval"])
    until(lambda: not detached.commands_in(run)[0].is_running)
    detached.start(folders, run, ["schema"])
    until(lambda: not detached.commands_in(run)[1].is_running)
    refused, sound = detached.commands_in(run)
    assert (refused.exit_code, sound.exit_code, sound.failure()) == (2, 0, None)
    assert refused.failure().startswith("Unknown key 'learning_rat'. Did you mean 'learning_rate'?")
    assert sound.output().endswith("}\n")
