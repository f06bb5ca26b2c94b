"""The Runs view, in a browser, against the real server and real runs."""

import json
import shutil
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

import faults
import pytest
import ranks
import shared
import toys
import yaml
from browsing import MARKUP, showing
from harness import assert_identical, command, flags, json_of, log_of
from playwright.sync_api import expect
from ranks import eventually
from toys import chat

import seetune
from seetune.core.folders import Folders
from seetune.core.process_id import ProcessId
from seetune.core.status import read_status, write_status
from seetune.server.ui import detached
from seetune.server.ui.runs.resuming import resumption_of
from seetune.server.ui.runs.standing import standing_of

TESTS = Path(__file__).parents[1]
NAME = MARKUP.replace("/", "")
TOY = {"use_cpu": True, "logging_steps": 1, "plot_loss": False, "per_device_train_batch_size": 1, "max_steps": 4}


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("qwen2_5_vl")


@pytest.fixture(scope="module")
def made(model):
    """A project with two finished runs and one that has failed, all from the command line."""

    def fail():
        raise RuntimeError(MARKUP)

    def make(folder):
        toys.write_rows(folder / "rows.jsonl", [chat(f"Q{n}", "A") for n in range(8)])
        toys.write_rows(folder / "test.jsonl", [chat(f"T{n}", "A") for n in range(4)])
        own = TOY | {"model_name_or_path": str(model), "dataset": str(folder / "rows.jsonl")}
        scored = own | {"eval_dataset": str(folder / "test.jsonl"), "do_predict": True, "max_new_tokens": 2}
        for name, rate in (("slow", 1e-5), ("quick", 1e-2)):
            assert (
                command("train", *flags(scored), f"learning_rate={rate}", f"output_dir={folder / name}").returncode == 0
            )
        with faults.in_step(3, fail, [0], 0), pytest.raises(RuntimeError):
            seetune.train(own, output_dir=folder / "failed")

    return shared.made_once("runs-view", make)


@pytest.fixture
def home(made, tmp_path):
    return Path(shutil.copytree(made, tmp_path / "home"))


@pytest.fixture
def ui(home, model):
    with showing(home, "--allow", model) as ui:
        yield ui


def state_of(page):
    return page.locator("h1 .badge")


def row_of(page, name):
    return page.locator("tbody tr", has=page.get_by_role("link", name=name, exact=True))


def wait_in_step_3(rank):
    return faults.in_step(3, lambda: eventually(Path("go").exists, ranks.PATIENCE), [0], rank)


def test_the_first_page_is_data_until_there_is_a_run_and_a_reload_stays(tab, made, tmp_path):
    with showing(tmp_path) as ui:
        page, empty = tab(ui.address), tab(ui.url("runs"))
        expect(page.locator(".top [aria-current]")).to_have_text("Data")
        expect(empty.get_by_text("No runs yet")).to_be_visible()
        shutil.copytree(made / "quick", tmp_path / "saves/quick")
        expect(row_of(empty, "saves/quick")).to_contain_text("Finished")
        page.reload()
        expect(page.locator(".top [aria-current]")).to_have_text("Data")
        expect(tab(ui.address)).to_have_url(ui.url("runs"))


def test_every_kind_of_folder_is_listed_and_says_how_it_stands(tab, ui, home, tmp_path):
    (home / "failed").rename(home / NAME)
    shutil.copytree(TESTS / "format1", home / "old")
    for name in ("damaged", "linked", "accounts", "remote"):
        shutil.copytree(home / NAME, home / name)
    (home / "damaged/run.json").write_text('{"format_version": 2, "run_id": "a", "settings": 7}')
    (home / "accounts/data_accounts.json").write_text('{"datasets": [1]}')
    (home / "linked/trainer_log.jsonl").rename(tmp_path / "log")
    (home / "linked/trainer_log.jsonl").symlink_to(tmp_path / "log")
    (home / "remote/trainer_log.jsonl").write_text("[" * 50_000)
    elsewhere = {"process": ProcessId("node-7", 1, 0), "ending": None, "slow": False, "updated": time.time() - 600}
    write_status(home / "remote", read_status(home / "remote").model_copy(update=elsewhere))

    page = tab(ui.url("runs"))
    states = {"quick": "Finished", NAME: "Failed", "old/finished": "Finished", "old/run": "Not finished"}
    for name, state in (states | {"damaged": "Unreadable", "linked": "Unreadable", "remote": "Killed"}).items():
        expect(row_of(page, name).locator(".badge")).to_have_text(state)
    last_loss = [line["loss"] for line in log_of(home / "quick") if "loss" in line][-1]
    for text in ("4 / 4", f"{last_loss:.4g}", "rows.jsonl", "cannot tell"):
        expect(row_of(page, "quick")).to_contain_text(text)

    page.get_by_role("link", name=NAME, exact=True).click()
    page.reload()
    expect(page.locator("#run-why")).to_have_text(f"RuntimeError: {MARKUP}")
    expect(page.locator("#run-warnings")).to_contain_text("has a picture or a video")
    expect(page.locator("#parts")).to_contain_text("LoRA on 14 layers")
    expect(page.locator("#run-figures circle")).to_have_count(2)
    expect(page.get_by_role("button", name="Resume after step 2")).to_be_visible()
    for name, text in {"linked": "is a link to", "accounts": "not as seetune writes it", "remote": "node-7"}.items():
        page.goto(ui.url("runs", run=name))
        expect(page.locator("#run-why")).to_contain_text(text)
    (home / "remote/trainer_log.jsonl").write_text('{"current_steps": 0, "eval_loss": 1}')
    shown = ui.request("runs", run="remote")[1]
    assert (shown.count("<figure"), "By step" in shown) == (1, False)
    page.goto(ui.url("runs", run="quick", lang="zh"))
    expect(page.locator("#run-figures figcaption")).to_contain_text("损失")
    assert "/answers?" in page.get_by_role("link", name="查看回答").get_attribute("href")

    assert [ui.request("runs", run=name)[0] for name in ("gone", "..", "old/finished")] == [404, 403, 200]
    assert ui.request("runs-groups", run="linked")[0] == 403
    assert [ui.request(route, {}, run="quick")[0] for route in ("runs-stop", "runs-resume")] == [400, 400]


def test_runs_are_compared_by_keyboard_also_one_that_has_not_finished(tab, ui):
    page = tab(ui.url("runs"))
    page.get_by_label("Compare quick").press("Space")
    page.get_by_role("button", name="Compare the ticked runs").press("Enter")
    expect(page.get_by_role("alert").filter(has_text="Choose 2 to 5 runs")).to_be_visible()
    with page.expect_response(lambda response: "runs-list" in response.url):
        page.get_by_label("Compare slow").press("Space")
    page.get_by_role("button", name="Compare the ticked runs").press("Enter")
    page.wait_for_url(ui.url("runs-compare", compare=["slow", "quick"]))
    page.wait_for_selector(".runs-sides")
    expect(page.locator("tr", has_text="learning_rate").locator("td")).to_have_text(["learning_rate", "1e-05", "0.01"])
    expect(page.locator("#comparison")).to_contain_text("On 4 common rows")
    expect(page.locator(".runs-verdict")).to_contain_text("These rows do not tell quick from slow.")

    page.goto(ui.url("runs-compare", compare=["failed", "slow", "quick"]))
    page.wait_for_selector(".runs-sides")
    expect(page.locator("#comparison")).to_contain_text("there is no result of failed yet")
    expect(page.locator("figure", has_text="Loss: training").locator("g")).to_have_class(["c0", "c1", "c2"])
    expect(page.locator("figure", has_text="Loss: evaluation").locator("g")).to_have_class(["c1", "c2"])


@pytest.fixture
def waiting(home, model):
    """Settings, and their run from the command line in a folder below the page's. It waits in step 3 for a file."""
    (home / "inner/labels").mkdir(parents=True)
    rows = [chat("<image>Q", f"A{n}", images=[toys.noise(home / f"inner/{n}.png", 56, 56).name]) for n in range(4)]
    toys.write_rows(home / "inner/labels/rows.jsonl", rows)
    settings = TOY | {"model_name_or_path": str(model), "dataset": "labels/rows.jsonl", "max_steps": 5}
    settings |= {"output_dir": str(home / "inner/run"), "overwrite_output_dir": True}
    running = ranks.start(settings, 0, wait_in_step_3)
    try:
        eventually(lambda: (status := read_status(home / "inner/run")) and status.step == 2)
        yield settings, running
    finally:
        running.kill()


@pytest.mark.full
def test_a_run_from_the_command_line_is_stopped_and_resumed_to_the_same_weights(tab, home, model, waiting):
    settings, running = waiting
    same_token = {"SEETUNE_UI_TOKEN": "t" * 16}
    with showing(home, "--allow", model, env=same_token) as ui:
        page, other = tab(ui.url("runs", run="inner/run")), tab(ui.url("runs"))
        expect(page.locator("#run-figures")).to_contain_text("2 / 5")
        expect(other.locator("tbody tr").first).to_contain_text("left")
        page.get_by_role("button", name="Save and stop").press("Enter")
        for badge in (state_of(page), row_of(other, "inner/run").locator(".badge")):
            expect(badge).to_have_text("Stopping")
    with showing(home, "--allow", model, port=ui.port, env=same_token):
        (home / "inner/go").touch()
        assert running.finish() == [143]
        resume = page.get_by_role("button", name="Resume after step")
        resume.wait_for()
        expect(resume).to_be_focused()
        page.keyboard.press("Enter")
        other.wait_for_selector("tbody tr:first-child [data-state=finished]")
        page.get_by_role("link", name="See the answers").wait_for()
        expect(page.locator("#run-figures circle")).to_have_count(5)
    assert json_of(home / "inner/run", "run.json")["first_step"] >= 3
    assert command("train", *flags(settings | {"output_dir": "whole"}), cwd=home / "inner").returncode == 0
    assert_identical(home / "inner/run", home / "inner/whole")


def test_a_killed_run_says_where_it_was(tab, ui, waiting):
    page = tab(ui.url("runs", run="inner/run"))
    expect(state_of(page)).to_have_text("Running")
    expect(page.locator("#parts h2")).to_have_text("What trains")
    page.get_by_role("button", name="Save and stop").click()
    expect(state_of(page)).to_have_text("Stopping")
    waiting[1].kill()
    page.wait_for_selector("[data-state=killed]")
    expect(page.locator("#run-why")).to_contain_text("last seen in step 3")
    expect(page.get_by_role("button", name="Start again")).to_be_visible()
    expect(page.locator("#parts h2")).to_have_text("What trained")


def test_a_finished_run_has_no_running_command_and_no_exponent_for_its_speed(tab, ui, home):
    record = {"arguments": ["train"], "started": 0, "supervisor": asdict(ProcessId.of(ui.process.pid))}
    for name in ("0001-train", "0002-train"):
        (home / "quick/seetune_commands" / name).mkdir(parents=True)
        (home / "quick/seetune_commands" / name / "command.json").write_text(json.dumps(record))
    (home / "quick/seetune_commands/0001-train/ending.json").write_text(json.dumps({"exit_code": 143}))
    assert [one.is_running for one in detached.commands_in(home / "quick")] == [False, True]
    steps = enumerate((line for line in log_of(home / "quick") if "loss" in line), start=1)
    lines = [line | {"seconds": n, "num_input_tokens_seen": 10_530 * n} for n, line in steps]
    toys.write_rows(home / "quick/trainer_log.jsonl", lines)
    page = tab(ui.url("runs", run="quick"))
    expect(state_of(page)).to_have_text("Finished")
    expect(page.locator("#run-commands .badge")).to_have_text(["Stopped"])
    expect(page.locator("figcaption", has_text="Tokens a second")).to_contain_text("10,530")
    shutil.rmtree(home / "quick/seetune_commands")


def test_code_that_a_folder_names_is_resumed_only_with_consent(tab, ui, home):
    stored = json_of(home / "failed", "run.json")
    stored["settings"] |= {
        "custom_metric": "theirs.py:score",
        "dataset": ["missing.jsonl"],
        "hub_model_id": "a/b",
        "report_to": ["wandb"],
    }
    (home / "failed/run.json").write_text(json.dumps(stored))
    assert ui.request("runs-resume", {"consent": "yes"}, run="failed")[0] == 400
    assert detached.commands_in(home / "failed") == []
    page = tab(ui.url("runs", run="failed"))
    expect(page.locator(".runs-consent")).to_contain_text("custom_metric: theirs.py:score")
    expect(page.locator(".runs-consent")).to_contain_text("hub_model_id: a/b report_to: wandb")
    page.get_by_label("I trust them").check()
    page.get_by_role("button", name="Resume").click()
    page.get_by_text("The last start has ended").wait_for()
    expect(page.locator("#run-why")).to_contain_text("missing.jsonl")
    expect(state_of(page)).to_have_text("Failed")


def test_a_resume_finds_the_files_of_a_run_from_outside_and_looks_at_none_there(home):
    stored = json_of(home / "failed", "run.json") | {"working_directory": str(home.parent)}
    stored["settings"]["dataset"] = ["home/rows.jsonl", "there.jsonl", "missing.jsonl"]
    stored["settings"]["report_to"] = ["none"]
    (home / "failed/run.json").write_text(json.dumps(stored))
    (home.parent / "there.jsonl").touch()
    resumption = resumption_of(Folders(home), standing_of(Folders(home), home / "failed"))
    assert resumption.settings["dataset"] == ["rows.jsonl", "there.jsonl", "missing.jsonl"]
    assert (resumption.started_outside, resumption.untrusted) == (home.parent, {})


@pytest.mark.full
def test_a_forced_branch_with_flags_of_swift_is_resumed_to_the_same_weights(ui, home, model, monkeypatch):
    monkeypatch.chdir(home)
    Path("zero.json").write_text('{"zero_optimization": {"stage": 0}, "gradient_clipping": 0.5}')
    settings = TOY | {"model": str(model), "dataset": "rows.jsonl#6", "deepspeed": "zero.json", "engine": "torch"}
    settings |= {"system": "Be brief.", "gradient_accumulation_steps": 1, "hub_token": "a-secret", "save_steps": 2}
    seetune.train(settings, output_dir="first")
    settings |= {"resume_from_checkpoint": "first/checkpoint-2", "max_steps": 5, "force_resume": True}
    seetune.train(settings, output_dir="whole")
    with faults.in_step(1, sys.exit, [0], 0), pytest.raises(SystemExit):  # it saves nothing
        seetune.train(settings, output_dir="branch")
    assert "Resume after step 2" in ui.request("runs", run="branch")[1]
    assert ui.request("runs-resume", {}, run="branch")[0] == 200
    eventually(lambda: not detached.commands_in(home / "branch")[0].is_running, ranks.PATIENCE)
    assert detached.commands_in(home / "branch")[0].failure() is None
    assert_identical(home / "branch", home / "whole")
    assert not [path for path in (home / "branch").rglob("*.*") if b"a-secret" in path.read_bytes()]


def test_a_resume_that_is_stopped_at_once_is_no_failure(home):
    record = {"arguments": ["train"], "started": time.time(), "supervisor": asdict(ProcessId("gone", 1, 0))}
    (folder := home / "failed/seetune_commands/0001-train").mkdir(parents=True)
    (folder / "command.json").write_text(json.dumps(record))
    for code, setback in ((-15, ""), (-11, "The command was ended by SIGSEGV.")):
        (folder / "ending.json").write_text(json.dumps({"exit_code": code}))
        assert standing_of(Folders(home), home / "failed").setback == setback


@pytest.mark.full
def test_a_run_of_format_1_is_resumed_in_a_folder_that_has_moved(tab, ui, home):
    shutil.copytree(TESTS / "format1", home / "old")
    page = tab(ui.url("runs", run="old/run"))
    page.get_by_role("button", name="Resume after step 2").dblclick()
    page.wait_for_selector("[data-state=finished], #run-why .error")
    assert page.locator("#run-why").inner_text() == ""
    assert json_of(home / "old/run", "run.json")["first_step"] == 2


def test_a_start_from_the_page_that_is_refused_or_stopped_early_says_so(tab, ui, home, model):
    folders = Folders(home, (model,))
    settings = TOY | {"model_name_or_path": str(model), "dataset": "rows.jsonl"}
    detached.start(
        folders, home / "wrong", ["train"], yaml.safe_dump(settings | {"output_dir": "wrong", "lora_rnak": 1})
    )
    page = tab(ui.url("runs", run="wrong"))
    page.wait_for_selector("[data-state=refused]")
    expect(page.locator("#run-why")).to_contain_text("lora_rank")
    assert page.locator("a.primary").get_attribute("href").endswith("&from=wrong")

    endless = yaml.safe_dump(settings | {"output_dir": "early", "max_steps": 100_000})
    detached.start(folders, home / "early", ["train"], endless)
    page.goto(ui.url("runs", run="early"))
    page.locator("#next").click()
    page.wait_for_selector("[data-state=stopped]")


def test_stop_signals_no_process_that_a_foreign_record_names(ui, home):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        record = {"arguments": ["train"], "started": 0, "supervisor": asdict(ProcessId.of(bystander.pid))}
        (home / "theirs/seetune_commands/0001-train").mkdir(parents=True)
        (home / "theirs/seetune_commands/0001-train/command.json").write_text(json.dumps(record))
        ui.request("runs-stop", {}, run="theirs")
        bystander.communicate(b"\n")
    assert bystander.returncode == 0


@pytest.mark.full
def test_a_run_with_rewards_shows_its_trend_and_its_completions(tab, ui, home, model):
    toys.write_rows(home / "prompts.jsonl", [{"prompt": MARKUP, "solution": "A"}] * 4)
    (home / "odd.py").write_text("def odd(completions, **_):\n    return [n % 2 for n in range(len(completions))]\n")
    settings = TOY | {"model_name_or_path": model, "dataset": "prompts.jsonl", "output_dir": "rewards", "stage": "grpo"}
    settings |= {"reward_funcs": "odd.py:odd", "num_generations": 2, "per_device_train_batch_size": 2}
    done = command("train", *flags(settings), "max_completion_length=3", cwd=home)
    assert done.returncode == 0, done.stderr
    page = tab(ui.url("runs", run="rewards"))
    expect(page.locator("#trend")).to_contain_text("The mean reward was 0.500")
    page.get_by_role("heading", name="Completions of step 4").wait_for()
    expect(page.locator("#completions")).to_contain_text(MARKUP)
