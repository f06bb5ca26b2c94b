"""A run that learns from rewards is evaluated by those: in training, and in each command that opens it afterwards."""

import json
import shutil
from pathlib import Path
from statistics import fmean

import pytest
import toys
from endpoints import StandIn, completion
from harness import json_of, log_of
from ranks import train_on

import seetune
from seetune.core.errors import ConfigError
from seetune.reporting.gallery import gallery_of

REWARDS = """
def low(completion_ids, level, **_):
    return [-fmean(ids) / 100 + own for ids, own in zip(completion_ids, level)]

def plain(completions, level, **_):
    return [len(text) if own % 2 else None for text, own in zip(completions, level)]

def fmean(values):
    return sum(values) / len(values)
"""
EACH = ["reward", "rewards/low/mean", "rewards/plain/mean"]


def settings_in(folder, model, solved=(0, 1, 2), **changes):
    """Six rows train, and six are held out. Each has a `level` of its own, which the rewards read."""
    (folder / "rewards.py").write_text(REWARDS)
    for name, start in (("train", 6), ("test", 0)):
        rows = [
            {"prompt": "Q", "image": str(toys.noise(folder / f"{n}.png", 56, 56)), "level": n}
            | ({"solution": "ab"[n % 2]} if n % 6 in solved else {})
            for n in range(start, start + 6)
        ]
        toys.write_rows(folder / f"{name}.jsonl", rows)
    return {
        "model_name_or_path": str(model),
        "dataset": str(folder / "train.jsonl"),
        "eval_dataset": str(folder / "test.jsonl"),
        "output_dir": str(folder / "run"),
        "stage": "grpo",
        "reward_funcs": [f"{folder}/rewards.py:low", f"{folder}/rewards.py:plain"],
        "reward_weights": [1, 0.5],
        "max_completion_length": 4,
        "num_generations": 4,
        "per_device_train_batch_size": 2,
        "max_steps": 3,
        "learning_rate": 0.05,
        "eval_strategy": "steps",
        "eval_steps": 1,
        "save_steps": 1,
        "use_cpu": True,
        "plot_loss": False,
    } | changes


def evaluations(folder):
    return [entry for entry in log_of(folder) if any(name.startswith("eval_") for name in entry)]


@pytest.fixture(scope="module")
def trained(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rewarded")
    settings = settings_in(folder, checkpoint("qwen2_5_vl"), load_best_model_at_end=True)
    seetune.train(settings)
    return settings


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained["output_dir"], tmp_path / "copy")


@pytest.fixture
def own(checkpoint, tmp_path):
    return lambda **changes: settings_in(tmp_path, checkpoint("qwen2_5_vl"), **changes)


def test_each_evaluation_logs_the_rewards_and_the_largest_picks_the_result(trained):
    logged = evaluations(trained["output_dir"])
    assert [entry["current_steps"] for entry in logged] == [1, 2, 3]
    for entry in logged:
        assert "eval_loss" not in entry
        low, plain = (entry[f"eval_{name}"] for name in EACH[1:])
        assert entry["eval_reward"] == pytest.approx(low + 0.5 * plain / 2)  # plain applies to half of the rows
    best = max(entry["eval_reward"] for entry in logged)
    assert best > min(entry["eval_reward"] for entry in logged)
    assert json_of(trained["output_dir"], "trainer_state.json")["best_metric"] == best
    assert json_of(trained["output_dir"], "eval_results.json")["eval_reward"] == best


def test_eval_sets_the_reward_against_the_base_and_the_controls_beside_the_tasks_metrics(run):
    result = seetune.eval(run, base=True)
    assert result.tuned["reward"] == pytest.approx(json_of(run, "eval_results.json")["eval_reward"])
    assert result.base["reward"] != result.tuned["reward"]
    assert "loss" not in result.tuned
    for scores in (result.tuned, result.base, result.intervals, *result.controls.values()):
        assert scores.keys() >= {*EACH, "exact_match"}
    assert result.controls.keys() == {"constant", "shuffled"}
    assert {answer.row for answer in result.answers if "exact_match" in answer.scores} == {1, 2, 3}
    assert [answer.scores["reward"] for answer in result.answers] == sorted(a.scores["reward"] for a in result.answers)
    for answer in result.answers:
        assert answer.scores.get("rewards/plain/mean") == (None if answer.row % 2 else len(answer.predict))
    assert json_of(run, "evaluation.json")["max_new_tokens"] == 4
    assert "Reward from low" in (run / "report.html").read_text()


def test_a_control_is_rewarded_by_the_row_that_it_is_given_to(run, tmp_path):
    (tmp_path / "by_row.py").write_text("def level(completions, level, **_):\n    return [own**2 for own in level]\n")
    result = seetune.eval(run, base=False, reward_funcs=f"{tmp_path}/by_row.py:level")
    wanted = fmean(level**2 for level in range(6))
    assert [one["reward"] for one in (result.tuned, *result.controls.values())] == pytest.approx([wanted] * 3)
    assert result.other_intervals["shuffled"]["reward"] == result.intervals["reward"]


def test_a_row_that_no_reward_applies_to_is_neither_among_the_best_nor_the_worst(run, tmp_path):
    (tmp_path / "some.py").write_text("def some(answer, level):\n    return None if level < 2 else level / 10\n")
    seetune.eval(run, base=False, reward_funcs=f"{tmp_path}/some.py:some")
    gallery = gallery_of(json_of(run, "evaluation.json"))
    assert [[one.tuned.row for one in rows] for rows in (gallery.best, gallery.worst)] == [[6], [3, 4, 5]]
    assert all(one.pictures for one in (*gallery.best, *gallery.worst))


def test_a_reward_that_fails_on_a_bare_solution_leaves_the_models_own_answer_as_the_constant(run, tmp_path):
    (tmp_path / "picky.py").write_text(
        "def picky(completions, **_):\n    return [1 / (text not in ('a', 'b')) for text in completions]\n"
    )
    assert seetune.eval(run, base=False, reward_funcs=f"{tmp_path}/picky.py:picky").controls["constant"]["reward"] == 1
    assert json_of(run, "evaluation.json")["constant_from"] == "answers"


@pytest.mark.full
def test_a_reward_that_fails_in_an_evaluation_names_the_row_and_loses_no_step(own, tmp_path):
    settings = own(save_steps=100)
    (tmp_path / "rewards.py").write_text(REWARDS.replace("/ 100 + own", "/ 100 + 1 / (own - 2)"))
    with pytest.raises(ConfigError, match=r"low raised ZeroDivisionError.*test\.jsonl row 3"):
        seetune.train(settings)
    assert Path(settings["output_dir"], "checkpoint-1").is_dir()


def test_compare_takes_the_reward_only_from_runs_that_have_the_same(trained, run):
    same = seetune.compare(trained["output_dir"], run)
    assert same.scores.keys() >= {*EACH, "exact_match"}
    assert "Reward is" in same.verdicts[0]
    seetune.eval(run, base=False, reward_weights=[1, 2])
    other = seetune.compare(trained["output_dir"], run)
    assert other.scores.keys().isdisjoint(EACH)
    assert any("The rewards are not compared" in warning for warning in other.warnings)


def test_a_servers_answers_get_their_own_rewards(run, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with StandIn(lambda _: completion("seven")) as server:
        result = seetune.eval(run, endpoint=server.url)
    assert result.served["rewards/plain/mean"] == len("seven")
    assert "Reward is" in result.endpoint.verdict


def test_code_that_another_users_folder_names_is_not_run(run, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SEETUNE_CACHE", str(tmp_path / "other"))
    assert "reward" not in seetune.eval(run, base=False).tuned
    assert "For the run's reward_funcs, give that key again" in " ".join(capsys.readouterr().err.split())


def test_a_plug_in_that_another_users_folder_names_is_not_run_for_a_built_in_reward_either(run, tmp_path):
    (tmp_path / "plugin.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    record = run / "seetune_model.json"
    stored = json.loads(record.read_text())
    stored["settings"]["external_plugins"] = [str(tmp_path / "plugin.py")]
    record.write_text(json.dumps(stored))
    assert seetune.eval(run, base=False, reward_funcs="accuracy").tuned["rewards/accuracy/mean"] == 0
    assert not (tmp_path / "ran").exists()
    with pytest.raises(ConfigError, match="acuracy"):
        seetune.eval(run, reward_funcs="acuracy")


def test_audit_is_refused_with_the_ways_to_go_on(run):
    with pytest.raises(ConfigError, match=r"seetune eval.*stage=sft"):
        seetune.audit(run)


def test_rows_without_solutions_are_evaluated_and_only_eval_needs_the_rewards_file(own, tmp_path, monkeypatch):
    settings = own(solved=(), eval_strategy="no", eval_steps=None, max_steps=1, cutoff_len=200)
    monkeypatch.chdir(tmp_path)
    seetune.train(settings | {"reward_funcs": ["rewards.py:low", "rewards.py:plain"]})
    monkeypatch.chdir(tmp_path.parent)
    run = settings["output_dir"]
    result = seetune.eval(run, base=False)
    assert result.tuned.keys() == result.controls["constant"].keys() == {*EACH, "stop_rate"}

    (tmp_path / "rewards.py").unlink()
    with pytest.raises(ConfigError, match=r"(?s)rewards\.py.*reward_funcs=null"):
        seetune.eval(run)
    assert seetune.eval(run, base=False, reward_funcs=None).tuned.keys() == {"stop_rate"}
    seetune.predict(run, input=settings["eval_dataset"], to=tmp_path / "said.jsonl")
    said = [json.loads(line)["predict"] for line in (tmp_path / "said.jsonl").read_text().splitlines()]
    assert said == [answer.predict for answer in sorted(result.answers, key=lambda answer: answer.row)]
    assert seetune.chat(run, "Q", image=tmp_path / "0.png") == said[0]
    seetune.export(run, to=tmp_path / "export")
    exported = b"".join(file.read_bytes() for file in (tmp_path / "export").iterdir() if file.is_file())
    assert not any(private in exported for private in (b"rewards.py", b"train.jsonl"))


def test_a_run_stops_early_once_the_reward_no_longer_rises(own, tmp_path):
    settings = own(max_steps=6, early_stopping_steps=2, reward_weights=[0.001, 1])
    by_step = "plain = lambda prompts, trainer_state: [(0, 5, 4, 3, 9, 9)[trainer_state.global_step] for _ in prompts]"
    (tmp_path / "rewards.py").write_text(f"{REWARDS}\n{by_step}")
    seetune.train(settings)
    assert [round(entry["eval_reward"]) for entry in evaluations(settings["output_dir"])] == [0, 5, 4, 3]


@pytest.mark.parametrize(
    ("metric", "named"),
    [("loss", "It can report: eval_reward"), ("rewards/high/mean", "rewards/low/mean"), ("anls", "with a solution")],
)
def test_a_best_metric_that_the_run_cannot_have_is_refused_before_any_step(own, metric, named):
    settings = own(solved=(), metric_for_best_model=metric)
    with pytest.raises(ConfigError, match=named):
        seetune.train(settings)
    assert not list(Path(settings["output_dir"]).glob("checkpoint-*"))


def test_a_run_that_does_not_train_scores_the_model_as_eval_scores_the_base(trained, run, tmp_path):
    only = {"do_train": False, "do_eval": True, "output_dir": str(tmp_path / "scored")}
    seetune.train(trained | only | {"load_best_model_at_end": None, "eval_strategy": None})
    found = json_of(tmp_path / "scored", "eval_results.json")
    assert found["eval_reward"] == pytest.approx(seetune.eval(run, base=True).base["reward"])


@pytest.mark.full
def test_edited_rewards_make_earlier_evaluations_outdated(own, tmp_path):
    settings = own(max_steps=1, metric_for_best_model="rewards/low/mean", load_best_model_at_end=True)
    seetune.train(settings)
    more = {"force_resume": True, "reward_timeout": 50}
    seetune.train(settings | more | {"max_steps": 2})
    state = json_of(settings["output_dir"], "trainer_state.json")
    assert not any(entry.get("outdated") for entry in state["log_history"])
    (tmp_path / "rewards.py").write_text(REWARDS.replace("/ 100", "/ 50"))
    seetune.train(settings | more | {"max_steps": 3})
    state = json_of(settings["output_dir"], "trainer_state.json")
    assert [entry["step"] for entry in state["log_history"] if entry.get("outdated")] == [1, 2]
    current = [entry for entry in state["log_history"] if "eval_reward" in entry and not entry.get("outdated")]
    assert state["best_metric"] == max(entry["eval_rewards/low/mean"] for entry in current)


@pytest.mark.full
def test_two_ranks_evaluate_as_one_does(trained, tmp_path):
    train_on(2)(trained | {"output_dir": str(tmp_path / "run"), "per_device_train_batch_size": 1, "zero_stage": 3})
    one, two = (evaluations(folder)[0] for folder in (trained["output_dir"], tmp_path / "run"))
    assert [two[f"eval_{name}"] for name in EACH] == pytest.approx([one[f"eval_{name}"] for name in EACH])
    assert json_of(tmp_path / "run", "evaluation.json")["controls"].keys() == {"constant", "shuffled"}
