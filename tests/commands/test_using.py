"""`eval`, `chat` and `export`: a trained model gives the same answers everywhere."""

import io
import json
import os
import pty
import shutil
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path

import published
import pytest
import reference
import torch
import toys
import yaml
from factors import in_turn, tiers
from harness import ALL_FULL, command, json_of, log_of, modes, stored_tensors
from ranks import ENGINES, train_on
from safetensors.torch import load_file, save_file
from toys import FAMILIES, chat
from transformers import AutoModelForImageTextToText, AutoProcessor

import seetune

TEACHING = {"learning_rate": 1e-2, "max_steps": 60, "max_grad_norm": 1, "lora_rank": 16, "logging_steps": 20}
TEACHING |= {"additional_target": "lm_head", "use_cpu": True, "save_strategy": "no", "plot_loss": False}
BEAM_FAMILIES = tiers(quick=["qwen2_5_vl"], full=["qwen_vl", "kimi_vl", "smolvlm"])


@pytest.fixture(scope="module")
def lessons(tmp_path_factory):
    """The two images differ in nothing but their content, so the answers must come from there."""
    folder = tmp_path_factory.mktemp("lessons")
    for colour in ("red", "blue"):
        toys.Image.new("RGB", (300, 200), colour).save(folder / f"{colour}.png")
    answers = {"red": "Red", "blue": "蓝色"}
    rows = [chat("<image>What?", answer, images=[str(folder / f"{colour}.png")]) for colour, answer in answers.items()]
    return [*rows, chat("Hi", "Yo", "More?", "No")]


@pytest.fixture(scope="module")
def taught(checkpoint, lessons, tmp_path_factory):
    @cache
    def folder_of(family, **changes):
        folder = tmp_path_factory.mktemp("taught")
        rows = str(toys.write_rows(folder / "rows.jsonl", lessons))
        limits = {"smolvlm": {"image_size": 32}, "qwen_vl": {"image_size": 28}}.get(family, {"image_max_pixels": 9000})
        settings = TEACHING | modes("lora", "full", "lora") | (limits if family in toys.KNOWN else {}) | changes
        model = {"model_name_or_path": checkpoint(family), "dataset": rows, "eval_dataset": rows}
        return seetune.train(settings | model, output_dir=folder / "run").output_dir

    return folder_of


def answers_of(run, lessons, **settings):
    """One conversation per row."""
    talk, answers = seetune.Chat(run, max_new_tokens=12, **settings), []
    for row in lessons:
        talk.clear()
        for turn in row["messages"][::2]:
            answer = talk.ask(turn["content"], image=row.get("images", []))
        answers.append(answer)
    return answers


def labels_of(lessons):
    return [row["messages"][-1]["content"] for row in lessons]


def stock_answers(base, rows, num_beams=1):
    """Of five tokens, none of which stands for media."""
    model, processor = reference.load(base), reference.processor_of(base)
    media = [token for name, token in vars(model.config).items() if name.startswith(("image_token", "video_token"))]
    model.generation_config.update(suppress_tokens=media, num_beams=num_beams)
    return [reference.greedy(model, processor, row, 5)[0] for row in rows]


def assert_stock_agrees(folder, run, lessons):
    model, processor = AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    fed = seetune.show(run / "seetune_config.yaml", eval_dataset=None)
    for row, label, shown in zip(lessons, answers_of(run, lessons), fed, strict=True):
        answer, stopped, inputs = reference.greedy(model, processor, row, 12)
        assert (answer, stopped) == (label, True)
        assert inputs["input_ids"][0].tolist() == shown.input_ids[: inputs["input_ids"].shape[1]]
        if shown.image_grid_thw:
            assert inputs["image_grid_thw"].tolist() == shown.image_grid_thw


@pytest.mark.parametrize("family", tiers(quick=["qwen2_5_vl"], full=FAMILIES))
def test_an_export_answers_as_chat_does(taught, lessons, checkpoint, tmp_path, capsys, family):
    run = taught(family)
    assert answers_of(run, lessons) == labels_of(lessons)
    folder = seetune.export(run, tmp_path / "merged").folder
    assert "saved processor writes" not in capsys.readouterr().err
    assert stored_tensors(folder).keys() == stored_tensors(checkpoint(family)).keys()
    assert json_of(folder, "config.json").keys() >= json_of(checkpoint(family), "config.json").keys()
    assert answers_of(folder, lessons) == labels_of(lessons)
    if not published.holds(folder):
        assert_stock_agrees(folder, run, lessons)


VARIANTS = {
    "4 bits": {"quantization_bit": 4},
    "8 bits": {"quantization_bit": 8},
    "full": ALL_FULL | {"additional_target": None},
    "new tokens": {"add_tokens": ",".join(["蓝色", *(f"<n{number}>" for number in range(20))])},
    "a system prompt": {"default_system": 'Say "{{ 7 }}" %} \\n\n猫.'},
    "DoRA": {"use_dora": True},
}


@pytest.mark.full
@pytest.mark.parametrize("variant", VARIANTS)
def test_other_kinds_of_run(taught, lessons, tmp_path, capsys, variant):
    run = taught("qwen2_vl", **VARIANTS[variant])
    assert answers_of(run, lessons) == labels_of(lessons)
    folder = seetune.export(run, tmp_path / "merged").folder
    assert "saved processor writes" not in capsys.readouterr().err
    assert_stock_agrees(folder, run, lessons)
    loss = reference.step_loss(reference.load(folder), reference.processor_of(folder), lessons).item()
    assert loss == pytest.approx(json_of(run, "eval_results.json")["eval_loss"], rel=0.2 if "8" in variant else 1e-3)


class TestExport:
    @pytest.mark.full
    def test_llamafactorys_file_in_shards_and_half_precision(self, taught, checkpoint, lessons, tmp_path):
        settings = {
            "model_name_or_path": str(checkpoint("qwen2_5_vl")),
            "adapter_name_or_path": str(taught("qwen2_5_vl")),
        }
        settings |= {"template": "qwen2_vl", "trust_remote_code": True, "export_dir": str(tmp_path / "out")}
        settings |= {
            "export_size": 5e-5,
            "export_device": "cpu",
            "export_legacy_format": False,
            "infer_dtype": "bfloat16",
        }
        (tmp_path / "merge.yaml").write_text(yaml.safe_dump(settings))
        result = command("export", tmp_path / "merge.yaml")
        assert result.returncode == 0, result.stderr
        assert "may ignore those layers" in result.stderr
        assert len(list(tmp_path.glob("out/*.safetensors"))) > 1
        assert {tensor.dtype for tensor in stored_tensors(tmp_path / "out").values()} == {torch.bfloat16}
        assert AutoModelForImageTextToText.from_pretrained(tmp_path / "out").dtype == torch.bfloat16
        assert str(tmp_path.parent) not in (tmp_path / "out/README.md").read_text()

    def test_weights_that_were_written_wrongly_are_not_handed_over(self, taught, tmp_path, monkeypatch):
        run, start = taught("qwen2_5_vl"), subprocess.run

        def spoil_then_start(*arguments, **options):
            """The check reads the weights in a process of its own."""
            for file in tmp_path.rglob("model*.safetensors"):
                spoilt = {name: one * (1.01 if "mlp" in name else 1) for name, one in load_file(file).items()}
                file.unlink()
                save_file(spoilt, file, {"format": "pt"})
            return start(*arguments, **options)

        monkeypatch.setattr(subprocess, "run", spoil_then_start)
        with pytest.raises(seetune.ConfigError, match="After the reload, the logits differ"):
            seetune.export(run, tmp_path / "out")
        assert list((tmp_path / "out").iterdir()) == []

    def test_other_peoples_files_are_left_alone(self, taught, tmp_path):
        (tmp_path / "README.md").write_text("mine")
        for folder, message in ((tmp_path, "holds README.md"), (taught("qwen2_5_vl"), "is what is being exported")):
            with pytest.raises(seetune.ConfigError, match=message):
                seetune.export(taught("qwen2_5_vl"), folder)
        assert (tmp_path / "README.md").read_text() == "mine"


class TestChat:
    def test_it_streams_whole_characters(self, taught, lessons):
        pieces = []
        answer = seetune.Chat(taught("qwen2_5_vl")).ask("What?", image=lessons[1]["images"][0], on_text=pieces.append)
        assert (answer, pieces) == ("蓝色", ["蓝", "色"])

    def test_the_command(self, taught, lessons):
        run, (red, blue) = taught("qwen2_5_vl"), (row["images"][0] for row in lessons[:2])
        assert command("chat", run, "--image", red, "--prompt", "What?").stdout == "Red\n"
        typed = f"Hi\r\n\nMore?\nCLEAR\n/image '{blue}'\nWhat?\nexit\nHi\n"
        assert command("chat", run, input=typed).stdout == "Yo\nNo\n蓝色\n"
        missing = command("chat", run, "--image", "absent.png", "--prompt", "What?")
        assert (missing.returncode, "'absent.png' was not found" in missing.stderr) == (2, True)

    def test_a_terminal_refuses_a_bad_path_at_once_and_keeps_the_picture(self, taught, lessons):
        red, blue = (row["images"][0] for row in lessons[:2])
        typed = [f"/image {red}", "/detach", f"/image {blue}", "/image nope.png", "/image"]
        typed += ["<image> or <image>?", "What?", "exit"]
        master, slave = pty.openpty()
        with os.fdopen(master, "wb", buffering=0) as keyboard, os.fdopen(slave) as terminal:
            keyboard.write("".join(f"{line}\n" for line in typed).encode())
            program = [sys.executable, "-m", "seetune", "chat", taught("qwen2_5_vl")]
            done = subprocess.run(program, stdin=terminal, capture_output=True, text=True, timeout=120, check=True)
        assert done.stdout.replace("> ", "") == "蓝色\n"
        assert "'nope.png' was not found" in done.stderr
        assert done.stderr.count(f"Still attached: {blue}.") == 3

    def test_a_script_stops_at_a_bad_path(self, taught):
        done = command("chat", taught("qwen2_5_vl"), input="/image nope.png\n")
        assert (done.returncode, "'nope.png' was not found" in done.stderr) == (2, True)

    def test_the_warning_of_a_cut_answer_has_its_own_line(self, taught, lessons):
        screen = io.StringIO()
        with redirect_stdout(screen), redirect_stderr(screen):
            talk = seetune.Chat(taught("qwen2_5_vl"), max_new_tokens=1)
            talk.ask("What?", image=lessons[0]["images"][0], on_text=screen.write)
        assert screen.getvalue().splitlines()[-2:] == ["R", "warning: The answer is cut off at max_new_tokens: 1."]

    def test_greedy_unless_asked_otherwise(self, checkpoint, lessons):
        def answer(**settings):
            return seetune.chat(prompt="Hi", model_name_or_path=checkpoint("qwen2_vl"), max_new_tokens=8, **settings)

        assert answer(seed=1) == answer(seed=2) == answer(temperature=0) == answer(top_k=1)
        assert answer(seed=1, temperature=1) != answer(seed=2, temperature=1)

    def test_a_training_file_and_a_checkpoint_stand_for_the_tuned_model(self, job, tmp_path):
        settings = job(rows=[chat("Hi", "Yo")], **TEACHING | {"max_steps": 20, "save_strategy": "steps"})
        run = seetune.train(settings).output_dir
        (tmp_path / "train.yaml").write_text(yaml.safe_dump(settings))
        sources = (
            run,
            run / "checkpoint-20",
            tmp_path / "train.yaml",
            {"model_name_or_path": settings["model_name_or_path"]},
        )
        *tuned, base = (seetune.chat(source, "Hi", max_new_tokens=8) for source in sources)
        assert tuned == ["Yo"] * 3
        assert base != "Yo"

    def test_what_is_no_run_is_explained(self, tmp_path):
        (tmp_path / "checkpoint-5").mkdir()
        for source, message in (
            (tmp_path, "has not finished; name .*checkpoint-5"),
            (tmp_path / "no", "does not exist"),
        ):
            with pytest.raises(seetune.ConfigError, match=message):
                seetune.Chat(source)


class TestEval:
    @pytest.mark.parametrize("family", tiers(quick=["smolvlm"], full=FAMILIES))
    def test_batches_give_the_answers_of_single_rows(self, job, mixed_rows, tmp_path, family):
        rows = mixed_rows[:3] + mixed_rows[7:]
        if family.startswith(("qwen2", "qwen3")):
            rows = [*rows, chat("<video>Q", "A", videos=[str(toys.clip(tmp_path / "a.mp4", 20, size=(64, 64)))])]
        settings = job(family, rows)
        base = settings["model_name_or_path"]
        given = {"model_name_or_path": base, "eval_dataset": settings["dataset"], "max_new_tokens": 5}
        result, one_by_one = seetune.eval(given), seetune.eval(given, per_device_eval_batch_size=1)
        assert result.answers == one_by_one.answers
        model, processor = reference.load(base), reference.processor_of(base)
        assert result.tuned["loss"] == pytest.approx(
            reference.step_loss(model, processor, rows).item(), rel=1e-2 if len(rows) > 7 else 1e-5
        )
        if not published.holds(base):
            answers = [answer.predict for answer in sorted(result.answers, key=lambda answer: answer.row)]
            assert answers[:7] == stock_answers(base, rows[:7])

    def test_base_beside_tuned_from_another_directory(self, checkpoint, lessons, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        shutil.copytree(checkpoint("qwen2_5_vl"), "base")
        toys.write_rows(Path("rows.jsonl"), lessons * 4)
        Path("own.py").write_text("def same_length(answer, label):\n    return len(answer) == len(label)\n")
        settings = TEACHING | {
            "model_name_or_path": "base",
            "dataset": "rows.jsonl",
            "val_size": 3,
            "split_by": "row",  # the toy can only repeat what it was taught
            "image_max_pixels": 4000,
        }
        trained = seetune.train(settings | modes("frozen", "full", "lora"), output_dir="run")
        Path("elsewhere").mkdir()
        shutil.move("run", "elsewhere/moved")
        result = command(
            "eval", "moved", "--json", "max_new_tokens=8", "custom_metric=../own.py:same_length", cwd="elsewhere"
        )
        assert result.returncode == 0, result.stderr
        assert "changed since training" not in result.stderr
        found = json.loads(result.stdout)
        assert found["tuned"]["loss"] == pytest.approx(trained.metrics["eval_loss"], rel=1e-4)
        perfect = {
            "exact_match": 1,
            "anls": 1,
            "cer": 0,
            "rouge-l": 100,
            "stop_rate": 1,
            "teacher_forced_accuracy": 1,
            "same_length": 1,
        }
        assert {name: found["tuned"][name] for name in perfect} == perfect
        assert (found["rows"], found["base"]["exact_match"]) == (3, 0)

    @pytest.mark.full
    def test_on_two_ranks(self, taught, monkeypatch, tmp_path, forked_ranks):
        run = taught("qwen2_5_vl")
        alone = seetune.eval(run, max_new_tokens=8, output_dir=tmp_path / "alone")
        monkeypatch.setenv("NPROC_PER_NODE", "2")
        shared = seetune.eval(run, max_new_tokens=8, output_dir=tmp_path / "shared")
        assert (shared.answers, shared.base_answers) == (alone.answers, alone.base_answers)
        assert shared.tuned == pytest.approx(alone.tuned, rel=1e-4)

    @pytest.mark.parametrize("family", BEAM_FAMILIES)
    def test_beams(self, job, mixed_rows, family):
        """An untrained model is unsure, so the likeliest answer often starts with another token than the greedy one."""
        rows = mixed_rows[:4]
        settings = job(family, rows)
        base = settings["model_name_or_path"]

        def answers(**changes):
            given = {"model_name_or_path": base, "eval_dataset": settings["dataset"], "max_new_tokens": 5} | changes
            found = seetune.eval(given, loss=False).answers
            return [answer.predict for answer in sorted(found, key=lambda answer: answer.row)]

        with_beams = answers(num_beams=3)
        assert with_beams != answers()
        if published.holds(base):
            assert with_beams == answers(num_beams=3, per_device_eval_batch_size=1)
        else:
            assert with_beams == stock_answers(base, rows, num_beams=3)

    @pytest.mark.parametrize("family", BEAM_FAMILIES)
    def test_beams_find_what_was_taught(self, taught, tmp_path, family):
        result = seetune.eval(taught(family), base=False, num_beams=2, max_new_tokens=8, output_dir=tmp_path)
        assert (result.tuned["exact_match"], result.base) == (1, {})

    def test_a_run_without_held_out_rows_says_what_to_give(self, job):
        with pytest.raises(seetune.ConfigError, match="no held-out rows. Name some, such as eval_dataset="):
            seetune.eval(seetune.train(job(max_steps=1)).output_dir)

    def test_llamafactorys_file_for_predicting(self, taught, checkpoint, lessons, tmp_path):
        settings = {"model_name_or_path": checkpoint("qwen2_5_vl"), "adapter_name_or_path": taught("qwen2_5_vl")}
        settings |= {"stage": "sft", "do_predict": True, "predict_with_generate": True, "image_max_pixels": 9000}
        result = seetune.train(
            settings, eval_dataset=toys.write_rows(tmp_path / "rows.jsonl", lessons), output_dir=tmp_path
        )
        lines = [json.loads(line) for line in (tmp_path / "generated_predictions.jsonl").read_text().splitlines()]
        assert [(line["predict"], line["label"]) for line in lines] == [(text, text) for text in labels_of(lessons)]
        assert lines[0]["prompt"].endswith("What?\nassistant\n")
        assert result.metrics == json_of(tmp_path, "predict_results.json")
        assert [result.metrics[f"predict_{name}"] for name in ("bleu-4", "rouge-1", "rouge-2", "rouge-l")] == [100] * 4


class TestDuringTraining:
    def test_a_generated_metric_picks_the_best_and_stops_early(self, job, lessons):
        settings = job(rows=lessons, image_max_pixels=4000, **modes("frozen", "full", "lora")) | TEACHING
        settings |= {"eval_dataset": settings["dataset"], "eval_strategy": "steps", "eval_steps": 5, "max_steps": 200}
        settings |= {"metric_for_best_model": "cer", "early_stopping_steps": 2, "load_best_model_at_end": True}
        result = seetune.train(
            settings, save_strategy="steps", max_new_tokens=8, do_predict=True, compute_accuracy=True
        )
        state, errors = (
            json_of(result.output_dir, "trainer_state.json"),
            [line["eval_cer"] for line in log_of(result.output_dir) if "eval_cer" in line],
        )
        assert errors[0] > state["best_metric"] == min(errors) == result.metrics["predict_cer"]
        assert state["global_step"] == state["best_global_step"] + 10
        assert 0 < result.metrics["eval_teacher_forced_accuracy"] <= 1

    @pytest.mark.parametrize(
        ("family", "engine"),
        tiers(
            quick=[("qwen2_5_vl", "fsdp3")],
            full=[("qwen2_5_vl", engine) for engine in ("ddp", "fsdp2", "deepspeed2")]
            + in_turn(FAMILIES, ("deepspeed3", "fsdp3")),
        ),
    )
    def test_sharded_ranks_answer_mixed_rows(self, job, mixed_rows, family, engine):
        rows = mixed_rows[:5]  # four at once and then one, so a rank is left without a row
        settings = job(
            family, rows, **ALL_FULL, **ENGINES[engine], max_steps=2, max_new_tokens=4, per_device_eval_batch_size=2
        )
        settings |= {"eval_dataset": settings["dataset"], "eval_on_start": True, "predict_with_generate": True}
        train_on(2)(settings | {"do_predict": True})
        lines = Path(settings["output_dir"], "generated_predictions.jsonl").read_text().split("\n")[:-1]
        alone = seetune.eval(settings["output_dir"], base=False).answers
        assert {(line["row"], line["predict"]) for line in map(json.loads, lines)} == {
            (a.row, a.predict) for a in alone
        }
        assert len(lines) == len(rows)

    @pytest.mark.parametrize(
        ("code", "message"),
        [
            ("x = 1", "has no function f"),
            ("1 +", "cannot load .*SyntaxError"),
            ("f = lambda a, b: a", "returned .* on .*row"),
        ],
    )
    def test_a_faulty_metric_is_explained(self, job, tmp_path, code, message):
        (tmp_path / "own.py").write_text(code)
        with pytest.raises(seetune.ConfigError, match=message):
            seetune.train(job(val_size=1, max_steps=1, max_new_tokens=1, custom_metric=f"{tmp_path}/own.py:f"))

    def test_a_metrics_file_runs_once(self, job, tmp_path, capsys):
        (tmp_path / "own.py").write_text("print('loaded')\nf = lambda a, b: 0.5")
        settings = job(val_size=1, max_steps=1, max_new_tokens=1, do_predict=True)
        assert seetune.train(settings, custom_metric=f"{tmp_path}/own.py:f").metrics["predict_f"] == 0.5
        assert capsys.readouterr().out.count("loaded") == 1


@pytest.mark.parametrize(("name", "instead"), [("webui", "seetune ui"), ("webchat", "chat"), ("env", "seetune doctor")])
def test_llamafactorys_other_commands_say_what_to_use(name, instead):
    result = command(name, "some.yaml")
    assert (result.returncode, instead in result.stderr) == (2, True)
