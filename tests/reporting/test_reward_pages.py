"""What a run that learns from rewards shows: its log lines, plots, results, report and model card."""

import base64
import io
import json
import re
from collections import Counter
from statistics import fmean

import faults
import pytest
import toys
from harness import command, flags, json_of, log_of
from PIL import Image

import seetune
from seetune.config.paths import entry_without_folders
from seetune.config.schema import STAGES
from seetune.reporting.measures import trend_of

MARKUP = "<script>document.title='run'</script></p>&amp;"
REWARDS = """
def fifths(completions, completion_ids, **_):
    return [sum(ids) % 5 / 4 for ids in completion_ids]

def odd(completions, completion_ids, **_):
    return [ids[0] % 2 for ids in completion_ids]
"""


def settings_in(folder, model):
    (folder / "rewards.py").write_text(REWARDS)
    picture = Image.new("RGB", (120, 80), "white")
    picture.paste("red", (0, 0, 30, 40))
    picture.save(folder / "a.png")
    objects = {"ref": ["spot"], "bbox": [[0, 0, 30, 40]]}
    rows = [
        {"image": "a.png", "question": f"<image>{MARKUP} {number}", "answer": "<object-list>", "objects": objects}
        for number in range(10)
    ]
    return {
        "model_name_or_path": model,
        "dataset": toys.write_rows(folder / "rows.jsonl", rows),
        "output_dir": folder / "run",
        "use_cpu": True,
        "stage": "grpo",
        "reward_funcs": f"{folder}/rewards.py:fifths,{folder}/rewards.py:odd",
        "max_completion_length": 2,
        "per_device_train_batch_size": 2,
        "max_steps": 5,
        "logging_steps": 1,
        "disable_shuffling": True,
    }


@pytest.fixture(scope="module")
def trained(checkpoint, tmp_path_factory):
    """The run's folder and what it has printed. Its data is gone."""
    folder = tmp_path_factory.mktemp("rewarded")
    settings = settings_in(folder, checkpoint("qwen2_5_vl"))
    done = command("train", *flags(settings | {"beta": 0.1, "save_steps": 2, "augment": "hflip=1"}))
    assert done.returncode == 0, done.stderr
    for name in ("a.png", "rows.jsonl"):
        (folder / name).unlink()
    return folder / "run", done.stderr


def steps_shown(page):
    return re.findall(r"Completions of step (\d+)", page.read_text())


def test_log_lines_plots_and_results_follow_the_reward(trained):
    run, printed = trained
    log, results = log_of(run), json_of(run, "train_results.json")
    last = log[-1]
    (line,) = re.findall(r"^step 5/5  (.*?)  [\d,]+ tokens/s .* left  (.*)", printed, re.MULTILINE)
    assert line[0] == f"reward {last['reward']:.4f}"
    assert line[1].split()[::2] == ["fifths", "odd", "length", "no_signal", "kl"]
    assert line[1].split()[3] == f"{last['rewards/odd/mean']:.3f}"
    assert {"training_reward.png", "training_rewards_odd_mean.png"} < {file.name for file in run.iterdir()}
    assert results["train_reward"] == pytest.approx(fmean(entry["reward"] for entry in log))
    assert (results["train_reward_start"], results["train_reward_end"]) == (log[0]["reward"], last["reward"])


def test_a_logged_mean_counts_for_each_of_its_steps():
    entries = [{"step": 18, "reward": 0.0}, {"step": 19, "reward": 0.5}, {"step": 20, "reward": 1.0}]
    trend = trend_of(STAGES["grpo"], [entry | {"loss": 0} for entry in entries])
    assert (trend.start, trend.end, trend.mean) == (0, 0.75, 0.075)


def test_the_name_of_an_evaluated_reward_is_not_taken_for_a_path():
    shown = entry_without_folders({"eval_/data/a.jsonl_rewards/odd/mean": 1, "eval_rewards/odd/mean": 2})
    assert list(shown) == ["eval_a.jsonl_rewards/odd/mean", "eval_rewards/odd/mean"]


@pytest.mark.full
def test_the_report_in_a_browser(browser, trained):
    run, _ = trained
    report = seetune.report(run)
    assert str(run.parent) not in report.read_text()
    assert steps_shown(report) == ["1", "3", "5"]
    lines = list(map(json.loads, (run / "completions.jsonl").read_bytes().splitlines()))
    with browser.new_page(viewport={"width": 400, "height": 800}, offline=True) as page:
        page.goto(report.as_uri())
        titles = page.locator("figure svg").evaluate_all("all => all.map(one => one.ariaLabel)")
        assert titles[:3] == ["Reward by step", "Reward from fifths by step", "Reward from odd by step"]
        assert {"Entropy by step", "KL from the reference model by step", "Loss by step"} < set(titles)
        assert not [title for title in titles if "/" in title or "_" in title]
        assert "sampling" in page.locator("#trend").inner_text()
        assert (page.locator("script").count(), page.evaluate("document.documentElement.scrollWidth")) == (0, 400)

        group = page.locator("#completions article", has_text="rows.jsonl row 10")
        assert f"{MARKUP} 9" in group.inner_text()
        drawn = Counter((line["text"], line["reward"]) for line in lines if line["row"] == 10)
        rewards = [float(text.removeprefix("Reward ")) for text in group.locator("li b").all_inner_texts()]
        assert rewards == sorted((reward for _, reward in drawn), reverse=True)

        # The step saw the picture flipped, and so does the report.
        picture = Image.open(io.BytesIO(base64.b64decode(group.locator("img").get_attribute("src").partition(",")[2])))
        assert picture.getpixel((picture.width - 5, 5))[1] < 50 < picture.getpixel((5, 5))[1]
        assert group.locator("g.true rect").first.get_attribute("x") == "75.0%"


def test_the_report_of_a_checkpoint_ends_at_its_step(trained, tmp_path):
    assert steps_shown(seetune.report(trained[0] / "checkpoint-2", tmp_path / "page.html")) == ["1", "2"]


def test_prompts_without_solutions_and_steps_without_signal(checkpoint, tmp_path):
    settings = settings_in(tmp_path, checkpoint("qwen2_5_vl"))
    rows = toys.write_rows(tmp_path / "rows.jsonl", [{"prompt": "Any", "easy": 1}, {"prompt": "Other", "easy": 0}])
    (tmp_path / "rewards.py").write_text(
        "def own(completions, completion_ids, easy, **_):\n"
        "    return [sure or ids[0] % 2 for sure, ids in zip(easy, completion_ids)]"
    )
    settings |= {"reward_funcs": f"{tmp_path}/rewards.py:own", "per_device_train_batch_size": 1, "max_steps": 2}
    run = seetune.train(settings, eval_dataset=rows, max_new_tokens=1, plot_loss=False).output_dir
    page = (run / "report.html").read_text()
    assert page.count(">no signal<") == 1
    assert re.search(r"Reward<span>.* training .* evaluation ", page)
    assert not re.search("<small>(Label|Solution)<|score bad", page)


def test_a_run_that_died_with_one_reward_and_markup_as_its_answer(checkpoint, tmp_path):
    settings = settings_in(tmp_path, checkpoint("qwen2_5_vl")) | {"reward_funcs": f"{tmp_path}/rewards.py:fifths"}
    with faults.in_step_of(5, lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        seetune.train(settings | {"num_generations": 40, "max_completion_length": 1})
    file = tmp_path / "run/seetune_groups.jsonl"
    groups = list(map(json.loads, file.read_bytes().splitlines()))
    assert (len(groups[0]["completions"]), groups[0]["left_out"] > 0) == (16, True)
    rewards = [one["reward"] for one in groups[0]["completions"]]
    assert (rewards[0], rewards[-1]) == (1, 0)

    groups[0]["completions"][0] |= {"text": MARKUP, "count": 7}
    file.write_text("".join(json.dumps(group) + "\n" for group in groups) + '{"step": 4, "da')
    report = seetune.report(tmp_path / "run")
    assert steps_shown(report) == ["1", "2", "3"]
    assert "7 times" in report.read_text()
    assert not re.search("<script|Reward from|rewards/fifths", report.read_text())


@pytest.mark.full
def test_an_export_names_the_rewards_and_holds_no_completion(trained, tmp_path):
    run, _ = trained
    folder = seetune.export(run / "checkpoint-4", tmp_path / "model").folder
    card, log = (folder / "README.md").read_text(), log_of(run)
    assert "(GRPO with the dapo loss) from the rewards fifths, odd." in card
    assert f"{log[0]['reward']:.3f} in the first step, and {log[3]['reward']:.3f} in the last step." in card
    assert str(run.parent) not in card
    assert not [*folder.glob("*.jsonl"), *folder.glob("*.html")]
