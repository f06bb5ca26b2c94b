"""Reward functions as users wrote them for TRL, ms-swift, EasyR1 and verl."""

import base64
import json
import threading
from pathlib import Path

import pytest
import toys
from harness import json_of, log_of
from reward_bench import bench, source_file

import seetune
from seetune.core.errors import ConfigError

ASKED = [{"role": "user", "content": "How many?"}]
CHATS = [{"prompt": ASKED, "solution": "7", "level": 2}, {"prompt": ASKED, "solution": "3", "level": 5}]
PLAIN = [{"prompt": "How many?", "answer": "7"}]
SHORT = {"stage": "grpo", "num_generations": 2, "max_completion_length": 4, "per_device_train_batch_size": 2}


@pytest.fixture
def own(job, tmp_path):
    """Settings that name the functions of a file."""

    def settings(code, names, rows=CHATS, **overrides):
        file = source_file(tmp_path / "rewards.py", code)
        return job(rows=rows, reward_funcs=[f"{file}:{name}" for name in names.split()], **overrides)

    return settings


def test_trl_functions_get_its_arguments_and_may_return_what_it_takes(own, capfd):
    code = """
        import asyncio, signal, sys
        import numpy as np

        CALLS, LOOPS = [], set()

        def spoiling(prompts, completions, completion_ids, level, **kwargs):
            print("Look at this.")
            for prompt, completion, ids in zip(prompts, completions, completion_ids):
                prompt.pop(), completion.pop(), ids.clear()
            level.clear()
            return (len(sys.stdin.read()) for _ in prompts)

        def right(prompts, completions, solution, **kwargs):
            assert prompts[0] == [{"role": "user", "content": "How many?"}]
            assert completions[0] == [{"role": "assistant", "content": "7"}]
            return np.array([one[0]["content"] == own for one, own in zip(completions, solution)])

        def hard_only(completion_ids, level):
            return [np.float32(len(ids)) if own > 2 else None for ids, own in zip(completion_ids, level)]

        async def waiting(completions, trainer_state, log_metric, log_extra, **kwargs):
            await asyncio.sleep(0)
            LOOPS.add(asyncio.get_running_loop())
            log_metric("loops", len(LOOPS)), log_metric("loss", 9)
            log_extra("said", [one[0]["content"] for one in completions])
            return [trainer_state.global_step] * len(completions)

        class Counting:
            def __call__(self, **kwargs):
                signal.signal(signal.SIGALRM, print)  # it raises outside the main thread
                CALLS.append(1)
                return np.full((len(kwargs["completions"]), 1), len(CALLS))

        class Module:
            @staticmethod
            def method(completions, **kwargs):
                return [0.5 for _ in completions]
    """
    with bench(own(code, "spoiling right hard_only waiting Counting Module.method")) as rewards:
        assert rewards("7", "8", (1, "33"), step=4) == {
            "spoiling": [0, 0, 0],
            "right": [1, 0, 0],
            "hard_only": [None, None, 2],
            "waiting": [3, 3, 3],
            "Counting": [1, 1, 1],
            "method": [0.5, 0.5, 0.5],
        }
        again = rewards.scores("7", "9")
    assert again.values[:, 4].tolist() == [2, 2]
    assert (again.logged, again.columns) == ({"loops": [1], "rewards/waiting/loss": [9]}, {"said": ["7", "9"]})
    printed = capfd.readouterr()
    assert "Look at this." in printed.err
    assert "Look at this." not in printed.out


EITHER_FORM = """
    import json, re

    def length(completions, **kwargs):
        return [len(one) for one in completions]

    def contains(completions, **kwargs):
        return ["7" in one for one in completions]

    def searches(completions, **kwargs):
        return [bool(re.search("7", one)) for one in completions]

    def quietly(read):
        try:
            return float(read())
        except Exception:
            return 0

    def parses_quietly(completions, **kwargs):
        return [quietly(lambda: json.loads(one)) for one in completions]

    def reads(prompts, completions, **kwargs):
        return [len(one[0]["content"] + prompt[-1]["content"]) for prompt, one in zip(prompts, completions)]

    def reads_quietly(completions, **kwargs):
        return [quietly(lambda: one[-1].get("content")) for one in completions]

    def takes_both(completions, **kwargs):
        return [len(one if isinstance(one, str) else one[len(one) - 1]["content"]) for one in completions]

    def is_list(completions, **kwargs):
        return [isinstance(one, list) for one in completions]
"""


@pytest.mark.parametrize("rows", [CHATS, PLAIN], ids=["messages", "text"])
def test_a_function_gets_the_form_of_completions_that_it_shows_to_want(own, rows):
    expected = {"length": [3, 1], "contains": [1, 0], "searches": [1, 0], "parses_quietly": [170, 2]}
    expected |= {"reads": [12, 10], "reads_quietly": [170, 2], "takes_both": [3, 1], "is_list": [rows is CHATS] * 2}
    with bench(own(EITHER_FORM, " ".join(expected), rows)) as rewards:
        assert [rewards("170", "2") for _ in range(7)] == [expected] * 7


def test_the_form_is_found_even_if_the_first_steps_have_no_row_for_the_function(own):
    code = """
        def for_hard_rows(completions, level, **kwargs):
            try:
                return [float(one[0]["content"]) if one and own > 2 else None for one, own in zip(completions, level)]
            except Exception:
                return [0] * len(completions)
    """
    with bench(own(code, "for_hard_rows", [row | {"prompt": "How many?"} for row in CHATS])) as rewards:
        assert [rewards("1", "2") for _ in range(8)] == [{"for_hard_rows": [None, None]}] * 8
        assert rewards("1", (1, "2")) == {"for_hard_rows": [None, 2]}


def test_the_second_parameter_of_a_plain_function_may_be_a_column_or_an_option(own):
    code = """
        def by_column(answer, level): return level
        def by_option(answer, bonus=4): return bonus
        def by_label(text, wanted): return int(wanted)
    """
    with bench(own(code, "by_column by_option by_label")) as rewards:
        assert rewards("") == {"by_column": [2], "by_option": [4], "by_label": [7]}


def test_a_class_keeps_its_own_defaults_and_is_made_with_the_options_that_it_takes(own):
    code = """
        class Weighted:
            def __init__(self, beta=2, temperature=30, bonus=0):
                self.total = beta + temperature + bonus

            def __call__(self, answer, label):
                return self.total
    """
    with bench(own(code, "Weighted", reward_function_kwargs={"bonus": 100})) as rewards:
        assert rewards("") == {"Weighted": [132]}


def test_a_file_imports_its_own_neighbour_and_not_one_of_the_working_directory(own, tmp_path, monkeypatch):
    source_file(tmp_path / "bonuses.py", "BONUS = 1")
    source_file(tmp_path / "elsewhere/bonuses.py", "BONUS = 2")
    monkeypatch.chdir(tmp_path / "elsewhere")
    with bench(own("from bonuses import BONUS\ndef bonus(answer, label): return BONUS", "bonus")) as rewards:
        assert rewards("") == {"bonus": [1]}


def test_a_picture_in_the_row_is_a_pil_image_for_trl_and_a_file_stays_a_path(own, tmp_path):
    code = "def width(completions, image, **kwargs): return [getattr(one, 'width', None) for one in image]"
    file = toys.noise(tmp_path / "one.png", 84, 56)
    images = (f"data:image/png;base64,{base64.b64encode(file.read_bytes()).decode()}", str(file))
    with bench(own(code, "width", [{"prompt": "What?", "image": one} for one in images])) as rewards:
        assert rewards("", (1, "")) == {"width": [84, None]}


@pytest.mark.parametrize(("style", "expected"), [("trl", 1), ("swift", 3)])
def test_reward_style_decides_the_form(own, style, expected):
    with bench(own(EITHER_FORM, "length", reward_style=style)) as rewards:
        assert rewards("170") == {"length": [expected]}


def test_rows_get_none_for_the_columns_of_other_sets_and_their_last_answer_as_solution(own, tmp_path):
    code = """
        def by_level(completions, level, **kwargs):
            return level

        def solved(completions, solution, answer, **kwargs):
            return [int(one) + int(other) for one, other in zip(solution, answer)]
    """
    settings = own(code, "by_level solved")
    supervised = toys.write_rows(tmp_path / "other.jsonl", [toys.chat("How many?", "4")])
    with bench(settings | {"dataset": [settings["dataset"], str(supervised)]}) as rewards:
        assert rewards((2, "x")) == {"by_level": [None], "solved": [8]}
        assert rewards((2, "x"), (1, "x")) == {"by_level": [None, 5], "solved": [8, 6]}


def test_swift_plugins_register_classes_that_get_its_arguments(job, tmp_path, monkeypatch):
    source_file(tmp_path / "site/swift/__init__.py", "")
    source_file(
        tmp_path / "site/swift/rewards.py",
        """
        class ORM:
            def __init__(self, args=None, **kwargs):
                self.args = args

        orms = {"accuracy": ORM, "format": ORM}
        """,
    )
    monkeypatch.syspath_prepend(tmp_path / "site")
    source_file(tmp_path / "a, b/neighbour.py", "BONUS = 100")
    plugin = source_file(
        tmp_path / "a, b/plugin.py",
        """
        from neighbour import BONUS
        from swift.rewards import ORM, orms

        class Length(ORM):
            def __call__(self, texts, solution, messages, images, **kwargs):
                assert [one["content"] for one in messages[0]] == ["<image>How many?", texts[0]]
                assert images[0][0]["path"].endswith("one.png") and kwargs["is_truncated"] == [False]
                return [len(kwargs["response_token_ids"][0]) / self.args.max_completion_length + int(solution[0])]

        class Older(ORM):
            def __init__(self, bonus=0):
                self.bonus = bonus

            async def __call__(self, completions, **kwargs):
                return [BONUS + self.bonus + len(one) for one in completions]

        orms["external_length"], orms["format"] = Length, Older
        """,
    )
    image = str(toys.noise(tmp_path / "one.png", 56, 56))
    rows = [toys.chat("<image>How many?", images=[image], solution="7")]
    names = f"external_length,accuracy,format,{plugin}:Length"
    settings = job(rows=rows, reward_funcs=names, external_plugins=plugin, max_completion_length=8)
    with bench(settings | {"reward_function_kwargs": {"bonus": 10}}) as rewards:
        assert rewards("7.") == {"external_length": [7.25], "accuracy": [1], "format": [112], "Length": [7.25]}
    with pytest.raises(ConfigError, match="Did you mean 'external_length'"):
        bench(settings | {"reward_funcs": "external_lenght"}).__enter__()


def test_easyr1_verl_and_plain_functions(job, tmp_path):
    batch = """
        import math
        REWARD_TYPE = "batch"

        def in_batches(inputs, format_weight=0.1):
            right = [one["response"] == one["ground_truth"] for one in inputs]
            return [{"overall": math.floor(own) + format_weight, "accuracy": own} for own in right]
    """
    others = """
        REWARD_TYPE = "sequential"

        def one_by_one(reward_input):
            return {"overall": reward_input["response_length"], "note": "text"}

        def of_verl(data_source, solution_str, ground_truth, extra_info=None):
            return {"score": extra_info.pop("bonus") * (solution_str == ground_truth), "acc": data_source == "sums"}

        async def of_gsm8k(solution_str, ground_truth, method="strict", score=1.0):
            return score * (solution_str == ground_truth)

        def of_verl_batches(data_sources, solution_strs, ground_truths, extra_infos):
            return list(map(len, solution_strs))

        def plain(answer, label, data_source):
            return len(data_source) * (answer == label)
    """
    row = {"prompt": ASKED, "data_source": "sums", "reward_model": {"ground_truth": "7"}, "extra_info": {"bonus": 3}}
    file = source_file(tmp_path / "others.py", others)
    names = [f"{source_file(tmp_path / 'math.py', batch)}:in_batches"]
    names += [f"{file}:{name}" for name in ("one_by_one", "of_verl", "of_gsm8k", "of_verl_batches", "plain")]
    with bench(job(rows=[row], reward_funcs=names, reward_function_kwargs={"format_weight": 0.5})) as rewards:
        assert rewards("7", "88") == {
            "in_batches": [1.5, 0.5],
            "one_by_one": [1, 2],
            "of_verl": [3, 0],
            "of_gsm8k": [1, 0],
            "of_verl_batches": [1, 2],
            "plain": [4, 0],
        }
        assert rewards.scores("7", "8").logged == {"rewards/in_batches/accuracy": [1, 0], "rewards/of_verl/acc": [1, 1]}


def test_pictures_and_special_tokens_are_as_each_tool_gives_them(own, tmp_path):
    code = """
        from PIL import Image

        def scale(completions, **kwargs):
            width = Image.open(kwargs["image_path"][0][0]).width
            return [kwargs["image_grid_thw"][0][2].item() * 14 / width]

        def of_trl(completions, **kwargs):
            return [one[0]["content"] == "(1,2),(3,4)" for one in completions]

        def plain(answer, label):
            return answer.startswith("<|box_start|>")
    """
    rows = [toys.chat("<image>Where?", "There.", images=[str(toys.noise(tmp_path / "one.png", 224, 112))])]
    with bench(own(code, "scale of_trl plain", rows, image_max_pixels=112 * 56)) as rewards:
        assert rewards("<|box_start|>(1,2),(3,4)<|box_end|>") == {"scale": [0.5], "of_trl": [1], "plain": [1]}


@pytest.mark.parametrize(
    ("code", "options", "message"),
    [
        ("def rewards(answer, label): ...", {}, "has no function reward. Did you mean 'rewards'"),
        ("import not_installed", {}, r"(?s)No module named 'not_installed'.*rewards.py:1.*Install"),
        ("def reward(:", {}, r"cannot load .*SyntaxError.*rewards.py, line 1"),
        ("import os; os._exit(3)", {}, "loading .*rewards.py:reward ended its process with the exit code 3"),
        ("def reward(prompt, completion): ...", {}, r"\(prompt, completion\).*Set reward_style"),
        ("def reward(outputs, **kwargs): ...", {}, "Set reward_style"),
        ("def reward(completions, levels): ...", {}, "(?s)needs levels, which is no column.*Did you mean 'level'"),
        ("def reward(answer, label, bonus=0): ...", {"reward_function_kwargs": {"bonos": 1}}, "Did you mean 'bonus'"),
    ],
)
def test_what_cannot_be_loaded_or_called_is_refused_before_the_run_starts(own, tmp_path, code, options, message):
    settings = own(code, "reward", **SHORT, **options)
    with pytest.raises(ConfigError, match=message):
        seetune.train(settings)
    assert not (tmp_path / "run/run.json").exists()


def test_functions_in_python_train_and_log(job):
    def scattered(completion_ids, log_metric, log_extra, trainer_state, **columns):
        import torch

        log_metric("steps", trainer_state.max_steps)
        log_extra("first", [ids[0] for ids in completion_ids])
        return torch.tensor([sum(ids) % 7 for ids in completion_ids], dtype=torch.bfloat16)

    settings = job(rows=CHATS, **SHORT, max_steps=2)
    seetune.train(settings, reward_funcs=[scattered, "format", lambda a, b: len(b), lambda a, b: 2])
    first = log_of(settings["output_dir"])[0]
    assert (first["steps"], first["rewards/custom/mean"], first["rewards/custom2/mean"]) == (2, 1, 2)
    lines = list(map(json.loads, Path(settings["output_dir"], "completions.jsonl").read_text().splitlines()))
    assert [line["rewards"]["scattered"] for line in lines] == [sum(line["token_ids"]) % 7 for line in lines]
    assert [line["extra"] for line in lines] == [{"first": line["token_ids"][0]} for line in lines]


def test_a_function_that_cannot_be_copied_is_refused(job):
    lock = threading.Lock()
    result = seetune.check(job(rows=CHATS, **SHORT), reward_funcs=lambda answer, label: lock.locked())
    assert "custom cannot be sent to the process that runs the rewards" in result.refusal


@pytest.mark.full
def test_a_resume_notices_edited_code_and_other_weights_but_no_move(own, tmp_path):
    code = "def reward(completion_ids, **columns): return [sum(ids) % 7 for ids in completion_ids]"
    settings = own(code, "reward", **SHORT, max_steps=2, save_strategy="steps", save_steps=1)
    seetune.train(settings)
    settings |= {"resume_from_checkpoint": str(tmp_path / "run/checkpoint-1")}
    with pytest.raises(ConfigError, match=r"reward_weights: \[1.0\] then, \[2.0\] now"):
        seetune.train(settings, reward_weights=2)
    moved = source_file(tmp_path / "moved/other.py", code)
    source_file(tmp_path / "rewards.py", code.replace("7", "5"))
    with pytest.raises(ConfigError, match=r"reward_funcs: \['reward \(code \w+\)'\] then"):
        seetune.train(settings)
    seetune.train(settings, reward_funcs=f"{moved}:reward", reward_weights=1, reward_timeout=5)
    assert json_of(settings["output_dir"], "run.json")["finished"]["step"] == 2


def test_check_shows_the_means_and_warns_of_a_reward_that_does_not_know_the_solution(own, capsys):
    from seetune.cli.printing import print_check

    code = """
        def right(answer, label):
            return answer == label

        def inverted(completions, solution, **kwargs):
            assert len(completions) % 4 == 0
            return [one[0]["content"] != own for one, own in zip(completions, solution)]
    """
    settings = own(code, "right inverted", stage="grpo", num_generations=4)
    settings["reward_funcs"] += ["accuracy", "format", "soft_overlong", "repetition"]
    result = seetune.check(settings)
    assert [(one.name, one.style, one.rows, one.solution, one.empty) for one in result.rewards[:4]] == [
        *[("right", "plain", 2, 1, 0), ("inverted", "trl", 2, 0, 1)],
        *[("accuracy", "built-in", 2, 1, 0), ("format", "built-in", 2, 0, 0)],
    ]
    (warning,) = (one for one in result.problems if one.kind == "reward")
    assert (result.refusal, warning.severity) == (None, "warning")
    assert "inverted gives the rows' own solutions 0 on average, and an empty answer 1" in warning.message
    print_check(result)
    shown = " ".join(capsys.readouterr().out.split())
    assert "right plain 2 1 0" in shown
    assert warning.message in shown


def test_check_reports_a_fault_on_an_empty_answer(own):
    result = seetune.check(own("def share(answer, label): return 1 / len(answer)", "share", **SHORT))
    assert "share raised ZeroDivisionError" in result.refusal
    assert "for the completion ''" in result.refusal
    assert [one.message for one in result.problems if one.severity == "error"] == [result.refusal]


def test_check_tries_a_late_row_whose_column_is_of_another_type(own):
    rows = [{"prompt": f"Row {n}.", "solution": "a", "level": None if n == 21 else "easy"} for n in range(1, 33)]
    code = "def by_level(answer, label, level): return len(level.strip())"
    result = seetune.check(own(code, "by_level", rows, **SHORT, disable_shuffling=True))
    assert "by_level raised AttributeError" in result.refusal
    assert "row 21" in result.refusal


def test_check_warns_of_a_reward_that_never_applies(own):
    (problem,) = seetune.check(own("def forgot(answer, label): pass", "forgot", **SHORT)).problems
    assert "forgot returned None for every row" in problem.message


def test_a_metric_cannot_take_the_name_of_the_reward(own):
    settings = own("def reward(answer, label): return 1", "reward", **SHORT)
    assert "has a reward already" in seetune.check(settings, custom_metric=settings["reward_funcs"][0]).refusal
