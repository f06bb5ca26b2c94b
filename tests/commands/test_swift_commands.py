"""What ms-swift's command lines feed and train."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import toys
from harness import command, json_of, learned, log_of, saved
from toys import chat, write_rows

import seetune
from seetune import ConfigError
from seetune.config.dialects.arguments import merge, split_arguments
from seetune.config.dialects.llamafactory import resolve
from seetune.config.dialects.swift_variables import READ

ROWS = [chat(f"<image>question {n}", f"answer {n}", images=["a.png"]) for n in range(8)]


@pytest.fixture(autouse=True)
def in_a_folder_with_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kept = {name: value for name, value in os.environ.items() if name not in {*READ, "NPROC_PER_NODE", "NNODES"}}
    monkeypatch.setattr(os, "environ", kept)
    toys.noise(tmp_path / "a.png", 448, 448)
    write_rows(tmp_path / "a.jsonl", ROWS)
    write_rows(tmp_path / "b.json", [chat(f"other {n}", "yes") for n in range(6)])


def settings_of(flags, model):
    return merge(*split_arguments(["--model", str(model), "--dataset", "a.jsonl", *shlex.split(flags)]))


class TestWhatIsFed:
    @pytest.fixture
    def fed(self, checkpoint):
        return lambda flags="", family="qwen2_5_vl": list(seetune.show(settings_of(flags, checkpoint(family))))

    @pytest.mark.parametrize(
        ("family", "variable", "answer"),
        [
            ("qwen2_5_vl", "", "<|object_ref_start|>cat<|object_ref_end|><|box_start|>(0,112),(224,448)<|box_end|>"),
            ("qwen3_vl", "", "<|object_ref_start|>cat<|object_ref_end|><|box_start|>(0,250),(500,1000)<|box_end|>"),
            ("qwen3_vl", "new", "cat[0, 250, 500, 1000]"),
            ("qwen2_vl", "new", "cat[0, 250, 500, 1000]"),
        ],
    )
    def test_boxes(self, fed, family, variable, answer):
        os.environ["QWENVL_BBOX_FORMAT"] = variable
        objects = {"ref": ["cat"], "bbox": [[0, 112, 224, 448]]}
        write_rows(Path("a.jsonl"), [chat("<image>Find it.", "<ref-object><bbox>", images=["a.png"], objects=objects)])
        assert learned(fed(family=family)[0])[0].startswith(f"{answer}<|im_end|>")

    def test_a_large_picture_keeps_its_size_unless_a_variable_limits_it(self, fed):
        toys.noise(Path("a.png"), 1120, 1120)
        assert fed()[0].image_grid_thw == [[1, 80, 80]]
        os.environ["IMAGE_MAX_TOKEN_NUM"] = "16"
        assert fed(family="qwen3_vl")[0].image_grid_thw == [[1, 8, 8]]

    def test_columns_map_a_field_to_a_column(self, fed):
        write_rows(Path("a.jsonl"), [{"q": "Who?", "text2": "Me.", "output": "no", "shot": "a.png", "mask": "a.png"}])
        (row,) = fed("""--columns '{"q": "query", "text2": "response", "shot": "images", "mask": "_"}'""")
        assert learned(row)[0].startswith("Me.<")
        assert "Who?" in row.text
        assert len(row.image_grid_thw) == 1

    def test_overlong_and_bad_rows_are_dropped(self, fed):
        write_rows(Path("a.jsonl"), [chat("a", "b" * 200), {"messages": "?"}, chat("a", "b"), chat("a", "c")])
        assert [row.row for row in fed("--max_length 100")] == [3, 4]

    def test_a_number_draws_or_repeats_rows(self, checkpoint):
        result = seetune.check(settings_of("--dataset a.jsonl#3 b.json#10", checkpoint("qwen2_5_vl")))
        assert [(one.kept, one.repeated) for one in result.datasets] == [(3, 0), (6, 4)]


def test_a_run_from_modelscope_finds_its_model_again(checkpoint, monkeypatch):
    """The service cannot run in a test, so a stand-in for its download function copies a folder."""
    monkeypatch.setitem(sys.modules, "modelscope", None)
    with pytest.raises(ConfigError, match=r"(?s)pip install modelscope.*--use_hf true"):
        resolve(settings_of("", "org/model"))

    def snapshot_download(name, *_, **__):
        return shutil.copytree(checkpoint("qwen2_5_vl"), Path("downloads", name).absolute(), dirs_exist_ok=True)

    monkeypatch.setitem(sys.modules, "modelscope", SimpleNamespace(snapshot_download=snapshot_download))
    flags = "--max_steps 1 --max_pixels 3136 --use_cpu true --report_to none --val_dataset b.json"
    result = seetune.train(settings_of(flags, "org/model"))
    assert result.output_dir.parent == Path("output/model")
    scored = seetune.eval(result.output_dir, base=False, max_new_tokens=1, use_cpu=True)
    assert scored.tuned["loss"] == pytest.approx(result.metrics["eval_loss"], rel=1e-4)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.full)])
def test_only_the_programs_name_changes_and_the_run_keeps_its_variables(checkpoint, forked_ranks, ranks):
    flags = f"""--model {checkpoint("qwen2_5_vl")} --dataset a.jsonl b.json#4 --val_dataset a.jsonl#2 --use_cpu true
        --train_type lora --target_modules q_proj v_proj --num_train_epochs 2 --save_steps 1 --output_dir out
        --model_name Bot 'The Bot' --attn_impl flash_attn --report_to none --add_version true"""
    variables = {"MAX_PIXELS": "3136", "NPROC_PER_NODE": str(ranks)}
    done = command("sft", *shlex.split(flags), env=os.environ | variables)
    assert done.returncode == 0, done.stderr
    assert "--model_name: no effect" in done.stderr
    (run,) = Path("out").iterdir()
    assert run.name.startswith("v0-")
    assert {name.split(".")[-3] for name in saved(run)} == {"q_proj", "v_proj"}
    assert [line["current_steps"] for line in log_of(run) if "eval_loss" in line][:2] == [1, 2]
    assert json_of(run, "trainer_state.json")["global_step"] == 2

    os.environ["MAX_PIXELS"] = "50176"
    scored = seetune.eval(run, base=False, max_new_tokens=1, use_cpu=True)
    assert scored.tuned["loss"] == pytest.approx(json.loads(done.stdout)["eval_loss"], rel=1e-4)
    with pytest.raises(ConfigError, match=f"the newest is {run}"):
        seetune.eval("out")


@pytest.mark.full
def test_the_other_commands_take_the_same_flags(checkpoint):
    flags = "--model", checkpoint("qwen2_5_vl"), "--dataset", "a.jsonl", "b.json#2", "--max_length", "200", "--json"
    assert json.loads(command("check", *flags).stdout)["rows_kept"] == 2
    assert json.loads(command("show", *flags).stdout)["file"] == "b.json"
    assert json.loads(command("estimate", *flags, "--gpus", "2", "--gpu-memory", "24").stdout)["fits"]


def test_rlhf_learns_from_pairs(checkpoint):
    write_rows(Path("a.jsonl"), [chat("Well?", "Yes.", rejected_response="No.")])
    flags = "--dataset a.jsonl --use_cpu true --max_steps 1 --report_to none --output_dir out"
    done = command("rlhf", "--model", checkpoint("qwen2_5_vl"), *flags.split())
    assert done.returncode == 0, done.stderr
    assert log_of("out")[0]["loss"] == pytest.approx(0.6931, abs=1e-3)


@pytest.mark.full
@pytest.mark.parametrize(
    ("arguments", "rows", "stage"),
    [
        ("pt --truncation_strategy split", [{"messages": [{"role": "assistant", "content": "A text."}]}], "pt"),
        ("rlhf --rlhf_type kto", [chat("Well?", "Yes.", label=True), chat("So?", "No.", label=False)], "kto"),
        ("rlhf --rlhf_type gkd --teacher_model {} --max_new_tokens 2", [chat("Well?", "Yes.")], "distill"),
    ],
    ids=["pt", "kto", "gkd"],
)
def test_each_stage_trains_on_its_own_rows(checkpoint, arguments, rows, stage):
    write_rows(Path("a.jsonl"), rows)
    model = checkpoint("qwen2_5_vl")
    flags = "--dataset a.jsonl --strict true --max_length 99 --use_cpu true --max_steps 1 --report_to none"
    done = command(*arguments.format(model).split(), "--model", model, "--output_dir", "out", *flags.split())
    assert done.returncode == 0, done.stderr
    assert merge("out/seetune_config.yaml", {})["stage"] == stage
    assert json_of("out", "trainer_state.json")["global_step"] == 1


@pytest.mark.full
def test_rlhf_learns_from_rewards_and_its_stored_settings_resume(checkpoint):
    Path("even.py").write_text("def even(completion_ids, **_):\n    return [ids[0] % 2 for ids in completion_ids]\n")
    flags = """--rlhf_type grpo --reward_funcs even.py:even --dataset b.json --per_device_train_batch_size 8
        --num_generations 4 --max_completion_length 3 --num_iterations 2 --max_steps 4 --save_steps 2 --top_k -1
        --use_vllm true --vllm_mode colocate --use_cpu true --report_to none --output_dir out"""
    done = command("rlhf", "--model", checkpoint("qwen2_5_vl"), *flags.split())
    assert done.returncode == 0, done.stderr
    assert "4 for each prompt, so 8 in a step, of up to 3 tokens at temperature 0.9" in " ".join(done.stderr.split())
    assert json_of("out", "trainer_state.json")["global_step"] == 2
    weights = saved("out")
    seetune.train("out/seetune_config.yaml", resume_from_checkpoint="out/checkpoint-1")
    assert all(tensor.equal(weights[name]) for name, tensor in saved("out").items())


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("infer --adapters run", "seetune chat RUN"),
        ("deploy --model run --api_key secret", "put the key into SEETUNE_API_KEY"),
        ("serve model_name_or_path=run --api-key secret", "put the key into SEETUNE_API_KEY"),
        ("rollout --model m", "needs no server"),
        ("export --adapters run --merge_lora true", "takes the folder of a run"),
        ("eval --model run --eval_dataset gsm8k", "takes the folder of a run"),
    ],
)
def test_its_other_commands_say_what_to_run(arguments, advice):
    done = command(*arguments.split())
    assert done.returncode == 2
    assert advice in done.stderr
