"""Without `cutoff_len` nothing is cut, evaluation rows never are, and what cannot be held is left out and listed."""

import json
import os
import shutil

import pytest
from harness import assert_identical, command, flags, json_of, learned, log_of, problems_of
from ranks import train_on
from reading import corpus_of
from toys import chat, noise, write_rows

import seetune
from seetune.config.dialects.llamafactory import resolve
from seetune.training.schedule import Intervals

GB = 2**30
ACCOUNTS = "data_accounts.json"
SHORT = [chat("Q", str(number)) for number in range(4)]


def text(size, mark="A"):
    return chat("Q", mark * size)


def accounts_of(run):
    return [(one["read"], one["kept"], one["held_out"], one["dropped"]) for one in json_of(run, ACCOUNTS)["datasets"]]


@pytest.fixture
def narrow(checkpoint, tmp_path):
    """A model whose context is 200 tokens."""
    folder = shutil.copytree(checkpoint("qwen2_5_vl"), tmp_path / "narrow")
    config = json_of(folder, "config.json")
    config["text_config"]["max_position_embeddings"] = 200
    (folder / "config.json").write_text(json.dumps(config))
    return {"model_name_or_path": str(folder)}


def test_a_long_answer_is_learned_to_its_end(shown):
    assert learned(shown(text(3500))[0]) == ["A" * 3500 + "<|im_end|>\n"]


def test_a_row_beyond_the_context_is_left_out_unless_a_key_says_otherwise(job, narrow, tmp_path):
    noise(tmp_path / "a.png", 420, 420)
    settings = job(rows=[text(300), chat("<image>", "A", images=["a.png"]), text(1)], **narrow)

    def lengths(**changes):
        return [len(row.input_ids) for row in seetune.show(settings, **changes)]

    assert problems_of(settings) == [(1, "warning", "overlong"), (2, "warning", "overlong")]
    assert "the model's context is 200" in seetune.check(settings).problems[0].message
    assert lengths() == lengths(on_overlong="skip") == [61]
    assert lengths(on_overlong="trim") == [200, 61]
    assert [length <= 200 for length in lengths(on_overlong="shrink")] == [True] * 3
    assert lengths(cutoff_len=400) == [360, 287, 61]
    assert "cannot be used" in seetune.check(settings, on_overlong="stop").refusal


@pytest.mark.full
@pytest.mark.parametrize(("longest", "packs"), [(940, 5), (2940, 4)])
def test_packs_hold_2048_tokens_or_the_longest_row(job, longest, packs):
    settings = job(rows=[text(longest), *[text(940, mark) for mark in "BCDEFGHIJ"]], packing=True)
    run = seetune.train(settings, per_device_train_batch_size=1, num_train_epochs=1).output_dir
    assert json_of(run, "run.json")["total_steps"] == packs


@pytest.mark.parametrize("named", [False, True], ids=["val_size", "eval_dataset"])
def test_evaluation_rows_are_whole_in_train_and_in_eval(job, tmp_path, named):
    rows = [text(150, mark) for mark in "ABCD"]
    own = {"eval_dataset": write_rows(tmp_path / "test.jsonl", [text(150, "E")])} if named else {"val_size": 1}
    settings = job(rows=rows, learning_rate=0, max_steps=1, do_predict=True, max_new_tokens=1, **own)
    cut = seetune.train(settings, cutoff_len=80)
    uncut = seetune.train(settings, output_dir=tmp_path / "uncut")
    assert cut.metrics["num_input_tokens_seen"] == 80 * (3 + named)
    assert cut.metrics["eval_loss"] == pytest.approx(uncut.metrics["eval_loss"])
    assert len(json_of(cut.output_dir, "generated_predictions.jsonl")["label"]) == 150
    assert json_of(cut.output_dir, ACCOUNTS)["datasets"][0]["changed"] == {"trimmed_answer": 3 + named}
    result = seetune.eval(cut.output_dir, base=False)
    assert (len(result.answers[0].label), result.tuned["loss"]) == (150, pytest.approx(uncut.metrics["eval_loss"]))


def test_a_held_out_row_stays_whole_when_its_file_has_grown(job, tmp_path):
    rows = [text(150, mark) for mark in "ABCDEFGHIJ"]
    run = seetune.train(job(rows=rows[:4], val_size=2, cutoff_len=80, max_steps=1)).output_dir
    write_rows(tmp_path / "rows.jsonl", rows[::-1])
    assert [len(one.label) for one in seetune.eval(run, base=False, max_new_tokens=1).answers] == [150, 150]


@pytest.mark.parametrize("action", ["trim", "shrink", "skip", "stop"])
def test_no_action_touches_an_evaluation_row(job, tmp_path, action):
    noise(tmp_path / "a.png", 280, 280)
    row = chat("<image>", "A", "Q", "B" * 50, images=["a.png"])
    tests = write_rows(tmp_path / "test.jsonl", [row | {"rejected_response": "C" * 60}])
    pairs = [one | {"rejected_response": "No"} for one in SHORT]
    settings = job(rows=pairs, stage="dpo", eval_dataset=tests)
    whole, limited = corpus_of(settings), corpus_of(settings | {"cutoff_len": 100, "on_overlong": action})
    assert limited.digest(limited.held_out()) == whole.digest(whole.held_out())
    assert limited.lengths[limited.held_out()[0]] > 200


def test_a_held_out_row_is_not_shrunk(job, tmp_path):
    rows = [chat("<image>", "A", images=[str(noise(tmp_path / f"{n}.png", 280, 280))]) for n in range(2)]
    shown = seetune.show(job(rows=rows, val_size=1, cutoff_len=100, on_overlong="shrink"))
    assert sorted(row.image_grid_thw[0][1] for row in shown) == [12, 20]


def test_an_evaluation_row_beyond_the_context_is_left_out_and_listed(job, narrow):
    settings = job(rows=[text(300, "A"), *SHORT[:2], text(300, "B")], val_size=3, cutoff_len=100, seed=0, **narrow)
    (account,) = (result := seetune.check(settings)).datasets
    assert (account.kept, account.held_out, account.dropped) == (3, 2, {"overlong": 1})
    assert [(problem.row, problem.kind) for problem in result.problems] == [(1, "overlong"), (4, "trimmed_answer")]


@pytest.fixture(scope="module")
def budgets():
    """The budget is estimated once for all tests."""
    return []


class TestBeyondTheMemory:
    @pytest.fixture
    def tight(self, job, budgets):
        """Row 3 does not fit."""
        settings = job(rows=SHORT, num_train_epochs=1, per_device_train_batch_size=1, max_new_tokens=1)
        if not budgets:
            budgets.append(2 * seetune.estimate(settings).least_bytes / GB)
        return settings | job(rows=[*SHORT[:2], text(2000), *SHORT[2:]], memory_budget=budgets[0])

    @pytest.mark.full
    @pytest.mark.long
    def test_the_estimate_says_what_train_would_leave_out(self, tight, capsys):
        assert not seetune.estimate(tight).fits
        assert "train would fit by leaving out 1 row of more than 61 tokens" in capsys.readouterr().err

    @pytest.mark.full
    def test_the_row_is_left_out_and_a_resume_with_more_memory_leaves_it_out_too(self, tight, tmp_path, capsys):
        tight |= {"save_strategy": "steps", "save_steps": 2}
        run = seetune.train(tight).output_dir
        assert "rows.jsonl row 3: the row has 2,060 tokens" in capsys.readouterr().err
        assert [(one["row"], one["kind"]) for one in json_of(run, ACCOUNTS)["problems"]] == [(3, "beyond_memory")]
        roomy = {"memory_budget": None, "resume_from_checkpoint": run / "checkpoint-2"}
        resumed = seetune.train(tight | roomy, output_dir=tmp_path / "resumed").output_dir
        assert accounts_of(run) == accounts_of(resumed) == [(5, 4, 0, {"beyond_memory": 1})]
        assert_identical(run, resumed)

    @pytest.mark.full
    def test_a_resume_keeps_new_rows_that_are_shorter_than_those_left_out(self, tight, tmp_path):
        tests = write_rows(tmp_path / "test.jsonl", [text(2000, "B"), text(9, "B")])
        tight |= {"save_strategy": "steps", "save_steps": 2, "eval_dataset": tests}
        run = seetune.train(tight).output_dir
        write_rows(tests, [text(2000, "B"), text(99, "B")])
        write_rows(tmp_path / "rows.jsonl", [*SHORT, text(2000), text(99)])
        seetune.train(tight, memory_budget=None, force_resume=True, resume_from_checkpoint=run / "checkpoint-2")
        assert accounts_of(run) == [(6, 5, 0, {"beyond_memory": 1}), (2, 1, 1, {"beyond_memory": 1})]

    @pytest.mark.full
    @pytest.mark.parametrize("changes", [{"cutoff_len": 10_000}, {"on_overlong": "stop"}, {"max_bad_share": 0.1}])
    def test_keys_that_forbid_it(self, tight, changes):
        with pytest.raises(seetune.ResourceError, match="rows.jsonl row 3"):
            seetune.train(tight | changes)

    @pytest.mark.full
    def test_two_ranks_leave_out_the_same(self, tight):
        train_on(2)(tight)
        assert accounts_of(tight["output_dir"]) == [(5, 4, 0, {"beyond_memory": 1})]

    @pytest.mark.full
    def test_an_evaluation_row_is_left_out_whatever_cutoff_len_says(self, tight, tmp_path, capsys):
        tests = write_rows(tmp_path / "test.jsonl", [text(2000, "B"), text(9, "B")])
        run = seetune.train(tight, eval_dataset=tests, cutoff_len=61).output_dir
        assert accounts_of(run)[1] == (2, 1, 1, {"beyond_memory": 1})
        capsys.readouterr()
        result = seetune.eval(run, base=False, memory_budget=tight["memory_budget"])
        assert "test.jsonl row 1: the row has 2,060 tokens" in capsys.readouterr().err
        assert [answer.row for answer in result.answers] == [2]
        assert result.tuned["loss"] == pytest.approx(json_of(run, "eval_results.json")["eval_loss"])


RUNS_OUT_OF_MEMORY_ONCE = """
import os, pathlib, faults, torch

def fail(model, batch, log_probs):
    if type(log_probs) is torch.Tensor and not log_probs.is_meta:  # the planner's passes have no data
        raise torch.OutOfMemoryError

mark = pathlib.Path(__file__).with_suffix(".rank" + os.environ["RANK"])
if not mark.exists():
    mark.touch()
    faults.on_row(5, fail)

def one(answer, label):
    return 1
"""


@pytest.mark.full
def test_ranks_that_start_again_on_the_leanest_plan_keep_every_row(job, tmp_path, forked_ranks):
    """No plan halves the first one's memory. The fault comes with the user's metric, which each rank loads."""
    (tmp_path / "own.py").write_text(RUNS_OUT_OF_MEMORY_ONCE)
    settings = job(rows=[*SHORT, text(400)], num_train_epochs=1, per_device_train_batch_size=1, zero_stage=2)
    settings["memory_budget"] = 1.5 * seetune.estimate(settings, gpus=2).least_bytes / GB
    settings["custom_metric"] = f"{tmp_path}/own.py:one"
    done = command("train", *flags(settings), env=os.environ | {"NPROC_PER_NODE": "2"})
    assert done.returncode == 0, done.stderr
    assert "All ranks start again" in done.stderr
    assert accounts_of(settings["output_dir"]) == [(5, 5, 0, {})]


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *(
            (name, {})
            for name in ("smolvlm", "qwen_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5_moe", "kimi_vl", "gemma3")
        ),
        ("qwen2_vl", {"quantization_bit": 4, "additional_target": "lm_head"}),
        ("qwen2_5_vl", {"finetuning_type": "full"}),
    ],
)
def test_eval_finds_the_memory_of_a_row_for_any_model(job, tmp_path, family, changes):
    """A megabyte beside the weights holds the short row alone."""
    row = chat("<image>Q", "A" * 1200, images=[str(noise(tmp_path / "a.png", 60, 60))])
    settings = job(family, SHORT, max_steps=1, **changes)
    run = seetune.train(settings).output_dir
    weights = seetune.estimate(settings).bytes["weights"]
    own = {"eval_dataset": write_rows(tmp_path / "test.jsonl", [row, SHORT[0]]), "base": False, "max_new_tokens": 1}
    assert len(seetune.eval(run, memory_budget=0.2, **own).answers) == 2
    assert [answer.row for answer in seetune.eval(run, memory_budget=(weights + 2**20) / GB, **own).answers] == [2]


@pytest.mark.parametrize(("steps", "points"), [(7, 7), (99, 99), (100, 50), (149, 75), (1000, 50), (50_000, 100)])
def test_a_run_logs_fifty_points_and_evaluates_every_500_steps(steps, points):
    settings = {"model_name_or_path": "model", "eval_strategy": "steps"}
    calendar = Intervals(resolve(settings, needs_data=False)[0].output, steps, steps)
    assert sum(map(calendar.logs, range(1, steps + 1))) == points
    assert next(filter(calendar.evaluates, range(1, steps + 1))) == min(steps, 500)
    assert Intervals(resolve(settings | {"logging_steps": 3}, needs_data=False)[0].output, steps, steps).evaluates(3)


def test_a_short_run_logs_every_step(job):
    run = seetune.train(job(rows=SHORT, max_steps=3, logging_steps=None)).output_dir
    assert [line["current_steps"] for line in log_of(run) if "loss" in line] == [1, 2, 3]


def test_rows_that_fail_to_decode_during_the_run_are_in_the_accounts(job, tmp_path):
    picture = noise(tmp_path / "a.png", 200, 200)
    picture.write_bytes(picture.read_bytes()[:2000])
    settings = job(rows=[*SHORT, chat("<image>", "A", images=["a.png"])], on_bad_row="skip", num_train_epochs=2)
    assert accounts_of(seetune.train(settings).output_dir) == [(5, 4, 0, {"failed_to_decode": 1})]
