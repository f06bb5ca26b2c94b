"""`predict`: the prompts of training, one line for each input, and a file that survives a kill."""

import json
import os
import re
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import faults
import jsonschema
import pandas as pd
import pytest
import toys
from filelock import FileLock
from harness import command, json_of, modes
from PIL import Image
from ranks import forked
from toys import chat
from watching import before_pass

import seetune
from seetune.cli.main import main

QUESTION = "Look:\n<image> Which colour?"
COLOURS = ("red", "blue")
TEACHING = {"learning_rate": 1e-2, "max_steps": 50, "lora_rank": 16, "additional_target": "lm_head", "use_cpu": True}
TEACHING |= {"save_strategy": "no", "plot_loss": False, "image_max_pixels": 4000} | modes("lora", "full", "lora")


def picture(path, colour):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (300, 200), colour).save(path)
    return str(path)


def taught(checkpoint, folder, rows, **keys):
    model = {"model_name_or_path": checkpoint("qwen2_5_vl"), "dataset": toys.write_rows(folder / "rows.jsonl", rows)}
    return seetune.train(TEACHING | model | keys, output_dir=folder / "run").output_dir


@pytest.fixture(scope="module")
def run(checkpoint, tmp_path_factory):
    """It names a picture's colour. Its rows have a system prompt, and their picture within the question."""
    folder = tmp_path_factory.mktemp("colours")
    rows = [{"system": "Be brief.", "q": QUESTION, "a": c, "image": picture(folder / f"{c}.png", c)} for c in COLOURS]
    return taught(checkpoint, folder, rows, columns={"prompt": "q", "response": "a"}, max_new_tokens=8)


@pytest.fixture
def photos(tmp_path, monkeypatch):
    """Seven pictures, whose colours alternate in the order of their paths."""
    monkeypatch.chdir(tmp_path)
    names = ["a.png", "b [1].PNG", "c/d/e.png", "c/f.bmp", "g,猫.png", "h.png", "i.png"]
    return [picture(Path("photos", name), COLOURS[number % 2]) for number, name in enumerate(names)]


@pytest.fixture
def base(checkpoint):
    return {"model_name_or_path": str(checkpoint("qwen2_5_vl")), "use_cpu": True, "max_new_tokens": 3}


def lines_in(path="out.jsonl"):
    return [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]


def predicted(run, given, to="out.jsonl", **keys):
    seetune.predict(run, input=given, to=to, **keys)
    return lines_in(to)


def assert_same_lines(got, wanted):
    assert [line | {"confidence": 0} for line in got] == [line | {"confidence": 0} for line in wanted]
    confidences = [[line["confidence"] or 0 for line in lines] for lines in (got, wanted)]
    assert confidences[0] == pytest.approx(confidences[1], rel=1e-4)


def test_a_folder_is_asked_the_question_from_training(run, photos):
    Path("photos/notes.csv").write_text("question,answer\nQ,A\n")
    Path("photos/._a.png").write_bytes(b"left by macOS")
    Path("photos/c/circle").symlink_to("..")
    done = command("predict", run, "--input", "photos", "--to", "photos/out.jsonl")
    assert (done.returncode, done.stdout) == (0, "photos/out.jsonl\n"), done.stderr
    assert "1 file without the name of a picture or video: photos/notes.csv." in done.stderr
    assert done.stderr.endswith("has 7 lines.\n")
    lines = lines_in("photos/out.jsonl")
    assert [(line["image"], line["predict"]) for line in lines] == list(zip(photos, COLOURS * 4, strict=False))
    assert list(lines[0]) == ["image", "predict", "confidence", "stamp"]

    # Any other token or pixel in the prompt would change the probabilities.
    evaluated = seetune.eval(run, eval_dataset=run.with_name("rows.jsonl"), base=False, output_dir="evaluated")
    confidences = {answer.predict: answer.confidence for answer in evaluated.answers}
    assert [line["confidence"] for line in lines] == pytest.approx([confidences[one["predict"]] for one in lines], 1e-5)
    assert predicted(run, photos[0], prompt="What?")[0]["confidence"] != pytest.approx(confidences["red"], 1e-3)
    assert [line["image"] for line in predicted(run, "photos/*/*/e.p*", "some.jsonl")] == [photos[2]]


def test_every_layout_gives_the_same_prompt_with_or_without_its_answer(base, photos):
    image, asked = photos[0], "<image>Which?"
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "Which?"}]
    rows = [
        {"image": image},
        {"file_name": image, "label": None},
        {"image": image, "question": "<image>"},
        {"image": image, "question": "Which?", "answer": "A secret."},
        {"image": image, "question": "Which?", "answer": True},
        {"images": [image], "instruction": asked, "output": ""},
        {"image": image, "conversations": [{"from": "human", "value": asked}]},
        {"messages": [{"role": "user", "content": parts}]},
        {"messages": [{"role": "user", "content": parts[:1]}]},
        chat(asked, "", images=[image]),
        chat(asked, "<image> is the answer.", images=[image, photos[1]]),
        chat("<image><ref-object>?", "<bbox>", images=[image], objects={"ref": ["Which"], "bbox": [[1, 2, 30, 40]]}),
        {"image": image, "prompt": asked, "chosen": "Yes.", "rejected": "No."},
    ]
    lines = predicted(base, rows, prompt=asked)
    assert [line.get("error") for line in lines] == [None] * len(rows)
    assert [line["confidence"] for line in lines] == pytest.approx([lines[0]["confidence"]] * len(rows), rel=1e-5)
    assert [{name: line[name] for name in row} for row, line in zip(rows, lines, strict=True)] == rows
    assert {line["predict"] for line in lines} == {seetune.chat(base, "Which?", image=image)}


@pytest.mark.parametrize("name", ["rows.csv", "rows.parquet", "photos/metadata.csv"])
def test_a_table_keeps_its_own_fields(run, photos, name):
    """The run's `columns` name fields that these rows lack."""
    files = [photos[0], photos[1]] if name.startswith("rows") else ["a.png", "b [1].PNG"]
    table = pd.DataFrame({"file_name": files, "predict": ["mine", "too"], "input_predict": ["x", "y"]})
    if name.endswith("parquet"):
        table["image"] = [{"bytes": Path(file).read_bytes(), "path": file} for file in table.pop("file_name")]
    (table.to_parquet if name.endswith("parquet") else table.to_csv)(name, index=False)
    lines = predicted(run, name.partition("/")[0])
    kept = [(line["predict"], line["input_input_predict"], line["input_predict"]) for line in lines]
    assert kept == [("red", "mine", "x"), ("blue", "too", "y")]


def test_bad_inputs_get_a_line_and_the_others_their_answers(run, photos, capsys):
    Path("cut.png").write_bytes(toys.noise(Path("whole.png"), 300, 200).read_bytes()[:5000])
    rows = [{"image": "cut.png"}, {"image": "gone.png", "error": 9.5}, {"id": 3}, {"question": QUESTION}]
    rows += [{"question": "x" * 40_000}, {"image": photos[1]}]
    Path("rows.jsonl").write_text("not JSON\n" + "".join(json.dumps(row) + "\n" for row in rows))
    result = seetune.predict(run, input="rows.jsonl", to="out.jsonl", max_new_tokens=2)
    assert result == seetune.PredictResult(Path("out.jsonl"), rows=7, errors=6, cut_off=1)
    *failed, last = lines_in()
    causes = ("JSON", "cut.png", "gone.png", "lacks", "lacks", "the model takes")
    for number, (line, cause) in enumerate(zip(failed, causes, strict=True), start=1):
        assert line["predict"] is None
        assert re.match(f"rows.jsonl row {number}: .*{cause}", line["error"])
    assert (failed[2]["input_error"], last["predict"], last["cut_off"]) == (9.5, "bl", True)
    assert "6 inputs failed" in capsys.readouterr().err
    picture(Path("gone.png"), "red")
    assert seetune.predict(run, input="rows.jsonl", to="out.jsonl", max_new_tokens=2).errors == 5
    assert_same_lines(lines_in(), predicted(run, "rows.jsonl", "fresh.jsonl", max_new_tokens=2))


def test_failed_inputs_that_are_repaired_or_removed_leave_no_error(run, photos):
    for broken in (photos[0], photos[2], photos[3], photos[6]):
        Path(broken).write_bytes(b"no picture")
    Path("link.jsonl").symlink_to("out.jsonl")
    assert seetune.predict(run, input="photos", to="link.jsonl").errors == 4
    before = Path("out.jsonl").read_bytes()
    with faults.no_loading():
        predicted(run, "photos")
    picture(Path(photos[0]), "red"), picture(Path(photos[3]), "blue"), picture(Path("photos/later.png"), "blue")
    Path(photos[2]).unlink(), Path(photos[6]).unlink()
    killed = forked(predict_until_killed, run, Path.cwd())
    killed.join()
    assert (killed.exitcode, Path("out.jsonl").read_bytes()) == (-signal.SIGKILL, before)
    answered = set()
    with before_pass(lambda _, batch: answered.update(batch.rows)):
        predicted(run, "photos", "link.jsonl")
    assert len(answered) == 3
    assert_same_lines(lines_in(), predicted(run, "photos", "fresh.jsonl"))


def test_a_corrected_row_gets_its_answer_in_its_place(run, photos):
    def ask(*files, to="out.jsonl"):
        return predicted(run, toys.write_rows(Path("rows.jsonl"), [{"image": file} for file in files]), to)

    ask("typo.png", "gone.png", photos[1], "typo.png")
    corrected = (photos[0], "gone.png", photos[1], photos[2])
    assert_same_lines(ask(*corrected), ask(*corrected, to="fresh.jsonl"))
    with pytest.raises(seetune.ConfigError, match="another input, from line 3"):
        ask(photos[0], photos[3], photos[4], photos[2])


def predict_until_interrupted(run, folder):
    os.chdir(folder)
    sys.argv = ["seetune", "predict", str(run), "--input=photos", "--to=out.jsonl", "per_device_eval_batch_size=2"]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    interrupt = before_pass(lambda *_: Path("out.jsonl").exists() and signal.raise_signal(signal.SIGINT))
    with Path("said.txt").open("w") as sys.stderr, interrupt:
        main()


def test_ctrl_c_says_what_is_saved(run, photos):
    stopped = forked(predict_until_interrupted, run, Path.cwd())
    stopped.join()
    assert (stopped.exitcode, len(lines_in())) == (130, 2)
    assert "out.jsonl has 2 saved lines. The same command goes on" in Path("said.txt").read_text()


@pytest.mark.parametrize(
    ("schema", "is_noted"),
    [
        ({"$ref": "#/$defs/a", "$defs": {"a": {"type": "object"}}}, True),
        ({"type": "array"}, True),
        ({"enum": ["red", "blue"]}, False),
    ],
)
def test_a_schema_that_the_model_has_not_learned_is_noted(run, photos, capsys, schema, is_noted):
    predicted(run, photos[0], json_schema=schema, max_new_tokens=1)
    assert ("asks for an object or a list" in " ".join(capsys.readouterr().err.split())) == is_noted


@pytest.mark.parametrize(
    ("given", "keys", "message"),
    [
        ("photos", {}, "--prompt TEXT"),
        ([{"image": "photos/a.png"}], {}, "--prompt TEXT"),
        ("photos", {"prompt": " "}, "--prompt is empty"),
        ("gone.png", {"prompt": "Q"}, "--input: gone.png does not exist"),
        ("gone", {"prompt": "Q"}, "--input: 'gone' is neither"),
        ("photos/*.jpg", {"prompt": "Q"}, "matches no file"),
        ("broken.json", {}, "cannot be read from this row on"),
        ("broken.json", {"to": "broken.json"}, "also read as --input"),
        ([{"question": "Q"}], {"columns": {"images": "photo"}}, "no row has filled"),
        ("photos", {"prompt": "Q", "to": "photos"}, "is not a file"),
        ("photos", {"eval_dataset": "x.jsonl"}, "Remove the key"),
    ],
)
def test_refusals_come_before_the_weights_and_leave_no_file(base, photos, given, keys, message):
    Path("broken.json").write_text('[{"question": "Q"}, {"question": ')
    with faults.no_loading(), pytest.raises(seetune.SeetuneError, match=message):
        seetune.predict(base, input=given, **{"to": "out.jsonl"} | keys)
    assert sorted(path.name for path in Path().iterdir()) == ["broken.json", "photos"]


def predict_until_killed(run, folder):
    os.chdir(folder)
    with before_pass(lambda *_: Path("out.jsonl").exists() and os.kill(os.getpid(), signal.SIGKILL)):
        seetune.predict(run, input="photos", to="out.jsonl", per_device_eval_batch_size=2)


def test_a_killed_run_is_finished_from_any_torn_line(run, photos):
    whole = predicted(run, "photos", "whole.jsonl")
    killed = forked(predict_until_killed, run, Path.cwd())
    killed.join()
    assert (killed.exitcode, len(lines_in())) == (-signal.SIGKILL, 2)
    begun, answered = Path("out.jsonl").read_bytes(), set()
    for content, left in ((begun, 5), (begun[:-1], 5), (begun[:-9], 6), (begun + b"\0" * 50, 5), (begun[:15], 7)):
        Path("out.jsonl").write_bytes(content)
        answered.clear()
        with before_pass(lambda _, batch: answered.update(batch.rows)):
            assert_same_lines(predicted(run, "photos"), whole)
        assert len(answered) == left

    with faults.no_loading():
        assert_same_lines(predicted(run, Path("photos").resolve()), whole)
    picture(Path("photos/later.png"), "blue")
    assert [line["predict"] for line in predicted(run, "photos")[6:]] == ["red", "blue"]


def test_a_file_of_another_writer_is_left_as_it_is(run, base, photos):
    def assert_refused(message, model=run, given="photos", to="out.jsonl", **keys):
        before = Path(to).read_bytes()
        with faults.no_loading(), pytest.raises(seetune.ConfigError, match=message):
            seetune.predict(model, input=given, to=to, **keys)
        assert Path(to).read_bytes() == before

    predicted(run, "photos")
    Path("out.jsonl").write_bytes(Path("out.jsonl").read_bytes()[:-9])
    assert_refused("another model", base, prompt=QUESTION)
    assert_refused("another prompt", prompt="What?")
    assert_refused("other settings", json_schema={"type": "string"})
    assert_refused("another input, from line 1", given="photos/c")
    assert_refused("more lines than there are inputs", given=photos[:2])
    with FileLock(".out.jsonl.lock"):
        Path("link.jsonl").symlink_to("out.jsonl")
        assert_refused("another seetune command", to="link.jsonl")
    shutil.copy(photos[0], photos[1])
    assert_refused("another input, from line 2")
    for content in ("My notes", "My notes\n", json.dumps({"image": photos[0], "predict": "red"})):
        Path("mine.txt").write_text(content)
        assert_refused("not writ", to="mine.txt")


def test_two_ranks_write_what_one_does(run, photos, forked_ranks):
    Path("photos/c/empty.jpg").touch()
    keys = {"prompt": "${x} <image>?", "temperature": 3, "top_p": 1, "per_device_eval_batch_size": 1}
    alone = predicted(run, "photos", "alone.jsonl", **keys)
    whole = Path(photos[1]).read_bytes()
    Path(photos[1]).write_bytes(b"broken for now")
    predicted(run, photos[:2], **keys)
    Path(photos[1]).write_bytes(whole)
    arguments = ["--input=photos", "--to=out.jsonl", "--prompt", keys.pop("prompt"), "use_cpu=true"]
    done = command(
        "predict", run, *arguments, *(f"{k}={v}" for k, v in keys.items()), env=os.environ | {"NPROC_PER_NODE": "2"}
    )
    assert (done.returncode, done.stdout, done.stderr.count("has 8 lines")) == (0, "out.jsonl\n", 1), done.stderr
    assert_same_lines(lines_in(), alone)


def test_boxes_are_in_the_pixels_of_the_file(checkpoint, tmp_path):
    """The model sees the picture at 56 x 28, and its boxes are in those pixels."""
    image = picture(tmp_path / "red.png", "red")
    objects = {"ref": ["cat"], "bbox": [[75, 50, 225, 150]]}
    row = {"image": image, "question": "<image>Find.", "answer": "<object-list>", "objects": objects}
    run = taught(checkpoint, tmp_path, [row, row], box_tokens=True, max_new_tokens=60)
    (line,) = predicted(run, image, tmp_path / "out.jsonl")
    (box,) = line["boxes"]
    assert (box["label"], box["bbox"]) == ("cat", pytest.approx([75, 50, 225, 150], abs=4))
    assert 0 < box["confidence"] <= 1


def test_json_is_the_parsed_answer_under_a_schema(base, photos):
    schema = {"type": "array", "items": {"enum": ["cat", 9.5]}, "minItems": 1, "maxItems": 1}
    ask = partial(predicted, base, [Image.open(photos[0])], prompt="Q", json_schema=schema)
    (line,) = ask(max_new_tokens=300)
    jsonschema.validate(line["json"], schema)
    assert line["json"] == json.loads(line["predict"])
    (line,) = ask(to="cut.jsonl", max_new_tokens=2)
    assert (line["json"], line["cut_off"]) == (None, True)
    (line,) = ask(to="number.jsonl", json_schema={"type": "integer", "minimum": 1}, max_new_tokens=12)
    assert line["json"] == int(line["predict"])


def test_a_split_of_a_label_folder_is_answered(base, data_folder, tmp_path):
    lines = predicted(base, f"{data_folder}/bccd@test", tmp_path / "out.jsonl", image_max_pixels=4000, max_new_tokens=1)
    (listing,) = data_folder.glob("bccd/**/Main/test.txt")
    assert [Path(line["image"]).stem for line in lines if "error" not in line] == listing.read_text().split()


@pytest.mark.full
def test_an_export_keeps_the_question_and_the_schema(run, photos):
    Path("schema.json").write_text('{"enum": [1, 2]}')
    exported = seetune.export(run, "exported", json_schema="schema.json").folder
    Path("schema.json").unlink()
    assert predicted(exported, photos[0], max_new_tokens=200)[0]["json"] in (1, 2)
    assert [line["predict"] for line in predicted(exported, photos[:2], "free.jsonl", json_schema=None)] == [*COLOURS]


@pytest.mark.full
def test_an_adapter_has_the_same_confidence_on_the_stock_path(run, checkpoint, photos):
    """Only the stock `generate` knows `max_time`."""
    model = shutil.copytree(checkpoint("qwen2_5_vl"), Path("model"))
    stored = json_of(model, "generation_config.json") | {"max_time": 1e6}
    (model / "generation_config.json").write_text(json.dumps(stored))
    passes = []
    with before_pass(lambda *_: passes.append(1)):
        by_stock = predicted(run, "photos", "stock.jsonl", model_name_or_path=model)
    assert not passes
    assert_same_lines(by_stock, predicted(run, "photos"))
