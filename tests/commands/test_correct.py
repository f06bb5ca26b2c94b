"""`seetune correct`: the saved row trains the original's prompt and pixels, and the answer as it was typed."""

import base64
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import labelled_sets
import pytest
import shared
import yaml
from architectures import folder_of
from harness import command, json_of
from PIL import Image
from toys import chat, clip, noise, write_rows

import seetune
from seetune.commands.correct import store
from seetune.config.dialects.llamafactory import resolve
from seetune.data.corpus import Corpus
from seetune.inference.loading import read_family

TAGS = r"<image> \<image> <video> <bbox> <ref-object> <object-list> <b>${x}</b> 纠正"
TOOL = {"name": "look", "description": "Looks.", "parameters": {"type": "object", "properties": {}}}
COLUMNS = {"prompt": "q", "response": "a", "images": "photo"}
REPLACED = {"replaced by a correction": 1}
QUICK = {"use_cpu": True, "max_steps": 1, "save_strategy": "no", "plot_loss": False}


@pytest.fixture
def settings(checkpoint, tmp_path, monkeypatch):
    """Those of a model that stands for a run, on the rows that are given."""
    monkeypatch.chdir(tmp_path)
    noise(tmp_path / "a.png", 130, 70)

    def of(*rows, family="qwen2_5_vl", **keys):
        write_rows(tmp_path / "rows.jsonl", rows)
        return {"model_name_or_path": str(checkpoint(family)), "dataset": "rows.jsonl"} | keys

    return of


def corrected(settings, answer, file="rows.jsonl", row=1):
    return seetune.correct(settings, file=file, row=row, answer=answer, to="mended", dataset=settings["dataset"])


def fed(settings, folder, **keys):
    """The first row's tokens before its last answer, that answer, and its pictures as the model sees them."""
    row = next(seetune.show(settings | keys, pictures=folder))
    spans = [span for span in row.spans if span[0]]
    last = max(number for number, (_, learned) in enumerate(spans) if learned)
    sizes = [Image.open(picture).size for picture in row.pictures]  # their pixels have the answer's boxes drawn in
    contents = [Path(file).read_bytes() for file in row.media]
    return (spans[:last], row.image_grid_thw, row.video_grid_thw, sizes, contents), spans[last][0]


def assert_trains(settings, result, answer, **keys):
    mended = settings | {"dataset": str(result.file)}
    checked = seetune.check(mended, dataset=f"{settings['dataset']},{result.file}")
    assert [problem for problem in checked.problems if problem.file == str(result.file)] == []
    assert not checked.refusal
    assert checked.datasets[1].ignored == {}
    assert [account.dropped for account in checked.datasets] == [REPLACED, {}]
    prompt, learned = fed(mended, "new", columns=None, **keys)
    assert prompt == fed(settings, "old")[0]
    assert learned.startswith(answer) and learned.removeprefix(answer).strip().count("<") == 1  # noqa: PT018


def embedded(path):
    return f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"


def whole_conversation(folder):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": r"First <image> and the text \<image>"},
        {"role": "assistant", "content": "Hm.", "tool_calls": [{"name": "look", "arguments": {"zoom": 2.50}}]},
        {"role": "tool", "content": "A cat."},
        {"role": "assistant", "content": "A dog.", "loss": False},
        {"role": "user", "content": "And <image>?"},
        {"role": "assistant", "content": "Wrong."},
    ]
    images = [embedded(noise(folder / "b.png", 60, 90)), {"image": "a.png", "max_pixels": 3136}]
    return {"messages": messages, "images": images, "tools": [TOOL]}


def pages(folder):
    first, second = (Image.open(noise(folder / f"{n}.png", 56 * n, 56)) for n in (1, 2))
    first.save(folder / "two.tiff", save_all=True, append_images=[second])
    return chat("Read <image> now.", "Wrong.", images=["two.tiff"])


def videos(folder):
    clip(folder / "a.mp4", 47)
    listed = [{"video": "a.mp4", "fps": 3, "video_start": 1, "video_end": 4}, {"video": ["a.png"] * 4, "fps": 5}]
    return chat("<video> or <video>?", "Wrong.", videos=listed)


def structured_boxes(folder):
    objects = {"ref": ["cat"], "bbox": [[10, 20, 61, 47], [1, 2, 30, 40]]}
    return chat("<image>Is <ref-object> at <bbox>?", "No, <bbox>.", images=["a.png"], objects=objects)


@pytest.mark.parametrize(
    ("row_in", "keys"),
    [
        (whole_conversation, {}),
        (pages, {}),
        (videos, {}),
        (structured_boxes, {"family": "qwen2_vl"}),
        (lambda _: {"question": "Which?", "options": ["x", "y"], "answer": "A"}, {}),
        (lambda _: {"q": "What?", "a": "No.", "photo": "a.png"}, {"columns": COLUMNS}),
        (lambda _: {"image": "a.png", "caption": "No."}, {"prompt": "Describe it.", "encoding": "cp1252"}),
    ],
)
def test_a_row_keeps_all_but_its_last_answer(settings, tmp_path, row_in, keys):
    given = settings(row_in(tmp_path), **keys)
    before = Path("rows.jsonl").read_bytes()
    result = corrected(given, TAGS)
    assert (result.row, result.rows, result.replaced, result.warnings) == (1, 1, False, [])
    assert_trains(given, result, TAGS)
    assert Path("rows.jsonl").read_bytes() == before


def test_its_pictures_outlast_the_cache_and_the_data(settings, tmp_path, monkeypatch):
    given = settings(whole_conversation(tmp_path))
    wanted, result = fed(given, "old")[0], corrected(given, "Right.")
    Path("a.png").unlink()
    moved = shutil.move("mended", "moved")
    monkeypatch.setenv("SEETUNE_CACHE", str(tmp_path / "new cache"))
    assert fed(given, "new", dataset=f"{moved}/{result.file.name}")[0] == wanted
    assert len(list(Path(moved).glob("*.png"))) == 2


@pytest.mark.parametrize(("split_by", "group"), [("media", 2), ("row", 2), ("site", 4)])
def test_corrections_always_train_and_leave_the_split_of_the_others(settings, tmp_path, split_by, group):
    pictures = [noise(tmp_path / f"{n}.png", 56 + n, 56).name for n in range(12)]
    rows = [chat(f"<image>Q{n}", "A", images=[pictures[n // 2]], site=f"s{n // 4}") for n in range(24)]
    given = settings(*rows, val_size=12, split_by=split_by)

    def held_out(*data):
        config = resolve(given | {"dataset": list(map(str, data))})[0]
        corpus = Corpus(config, read_family(config.model, config, notes.append), notes.append, True)
        assert sum(account.held_out for account in corpus.accounts) == len(corpus.held_out())
        return {(Path(origin.file).name, origin.row) for origin in map(corpus.origin, corpus.held_out())}

    notes = []
    before = held_out("rows.jsonl")
    numbers = sorted(row for _, row in before)
    file = corrected(given, "Right", row=numbers[0]).file
    corrected(given, "Right", row=min({*range(1, 25)} - {*numbers}))
    seetune.correct(given, image=[pictures[(numbers[-1] - 1) // 2]], prompt="New?", answer="Yes", to="mended")
    seetune.correct(given, image=["a.png"], prompt="New?", answer="Yes", to="mended")
    taught = {(row - 1) // group for row in (numbers[0], numbers[-1], min({*range(1, 25)} - {*numbers}))}
    wanted = {(name, row) for name, row in before if (row - 1) // group not in taught}
    assert held_out("rows.jsonl", file) == held_out(file, "rows.jsonl") == wanted != before
    assert any("corrections always train" in getattr(note, "text", "") for note in notes)
    with pytest.raises(seetune.DataError, match="val_size cannot hold out corrections"):
        held_out(file)


def test_a_correction_takes_the_place_of_its_original_alone(settings):
    rows = [chat("<image>What?", answer, images=["a.png"]) for answer in ("Wrong", "Fine")]
    given = settings(*rows)

    def learned(*data):
        shown = seetune.show(given, dataset=list(map(str, data)))
        return sorted(next(text for text, is_learned in row.spans if is_learned).partition("<")[0] for row in shown)

    first = corrected(given, "Right").file
    write_rows(Path("moved.jsonl"), [rows[1], rows[0], rows[0]])
    assert learned("moved.jsonl", first) == ["Fine", "Right"]
    evaluated = seetune.check(given, eval_dataset=["moved.jsonl", str(first)]).datasets
    assert [account.kept for account in evaluated] == [2, 1, 1]

    # The correction is corrected back to the label.
    second = seetune.correct(given, file=first, row=1, answer="Wrong", to="again", dataset=str(first)).file
    assert learned("rows.jsonl", first, second) == learned("rows.jsonl", second) == ["Fine", "Wrong"]

    for picture in first.parent.glob("*.png"):
        picture.unlink()
    unusable = seetune.check(given, dataset=["rows.jsonl", str(first)]).datasets
    assert [account.kept for account in unusable] == [2, 0]


@pytest.mark.parametrize("frame", [None, "pixels", "thousandths", "model"])
@pytest.mark.parametrize(
    ("family", "answer", "doubled"),
    [("qwen2_5_vl", "It is at [14,7, 70,28].", "[28,14, 140,56]"), ("qwen2_vl", "It is at [14,7, 701,283].", None)],
)
def test_boxes_are_converted_neither_twice_nor_never(settings, family, answer, doubled, frame):
    """The pixel family sees the file of 130 x 70 at 140 x 56."""
    question = "<image>What is beside [10, 20, 61, 47]?" if frame else "<image>Where?"
    given = settings(chat(question, "Nowhere.", images=["a.png"]), family=family, box_frame=frame)
    result = corrected(given, answer)
    assert_trains(given, result, answer)
    assert_trains(given, result, answer, box_frame="fractions")  # the row has its own
    if doubled and frame is None:
        row = json.loads(result.file.read_text())
        row["images"] = [{"image": row["images"][0], "resized_width": 280, "resized_height": 112}]
        larger = write_rows(Path("mended/larger.jsonl"), [row])
        assert doubled in fed(given, "larger", dataset=str(larger))[1]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen2_vl", "smolvlm"])
def test_labelled_boxes_stay_objects_for_any_other_model(job, checkpoint, tmp_path, family):
    labelled_sets.write_voc(tmp_path / "voc")
    given = job(family, dataset=str(tmp_path / "voc"), eval_dataset=None, val_size=0, **QUICK)
    run = seetune.train(given).output_dir
    original = next(row for row in seetune.show(given) if Path(row.file).stem == "b")
    label = next(text for text, learned in original.spans if learned).rpartition("<")[0]
    result = seetune.correct(run, file=original.file, row=1, answer=label.replace("cat", "fox"))

    assert result.file == run / "corrections/seetune_corrections.jsonl"
    for model in dict.fromkeys((family, "qwen2_vl" if family == "qwen2_5_vl" else family)):
        other = given | {"model_name_or_path": str(checkpoint(model)), "output_dir": None}
        (mended,) = seetune.show(other, dataset=str(result.file))
        wanted = next(row for row in seetune.show(other) if row.file == original.file)
        assert mended.text.count("fox") == 1
        assert (mended.text.replace("fox", "cat") == wanted.text) or model != family
        assert mended.text.count("<|box_start|>") == wanted.text.count("<|box_start|>")
    assert seetune.check(given, dataset=f"{given['dataset']},{result.file}").datasets[0].dropped == REPLACED
    with pytest.raises(seetune.DataError, match=r"a box lacks a number.*with x from 0 to"):
        seetune.correct(run, file=original.file, row=1, answer="cat [30, 20, 10, 40]")


def test_a_family_that_writes_y_first(settings):
    given = settings(
        chat("<image>Where?", "Nowhere.", images=["a.png"]), model_name_or_path=str(folder_of("gemma4_31b"))
    )
    answer = '[{"box_2d": [100, 200, 500, 800], "label": "cat"}]'
    result = corrected(given, answer)
    assert "[26, 7, 104, 35]" in result.file.read_text()
    assert_trains(given, result, answer)


@pytest.fixture(scope="module")
def trained(checkpoint):
    def train(folder):
        images = [noise(folder / f"{n}.png", 56, 56).name for n in range(4)]
        rows = [
            chat("<image>Which?", f"Label {n}", images=[image], system="Be brief.") for n, image in enumerate(images)
        ]
        data = {"dataset": str(write_rows(folder / "rows.jsonl", rows)), "output_dir": str(folder / "run")}
        seetune.train(QUICK | data, model_name_or_path=str(checkpoint("qwen2_5_vl")), save_strategy="steps")

    return shared.made_once("correct-run", train)


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(trained / "run", "run"))


def answers_in(file):
    return [row["messages"][-1]["content"] for _, row in store.read_rows(file)]


def test_a_question_has_one_answer_and_a_new_one_is_asked_as_in_training(run, trained):
    rows, new = trained / "rows.jsonl", noise(Path("new.png"), 56, 56)
    seetune.correct(run, file=rows, row=2, answer="First")
    seetune.correct(run / "checkpoint-1", image=new.read_bytes(), answer="New")
    again = seetune.correct(run, image=trained / "1.png", answer="Second")
    seetune.correct(run, prompt="No picture?", answer="None")

    assert (again.row, again.rows, again.replaced) == (1, 2, True)
    assert answers_in(again.file) == ["Second", "New", "None"]
    assert store.read_rows(again.file)[0][1]["corrects"] == [f"{rows} row 2"]
    texts = [row.text for row in seetune.show(run / "seetune_config.yaml", dataset=str(again.file))]
    assert texts[1] == next(seetune.show(run / "seetune_config.yaml")).text.replace("Label 0", "New")


@pytest.mark.full
def test_the_rows_survive_training_anew_and_are_not_exported(run, trained):
    done = command("correct", run, "--file", trained / "rows.jsonl", "--row", 1, "--answer", "Private")
    file = Path(done.stdout.strip())
    assert (done.returncode, answers_in(file)) == (0, ["Private"])
    stored = yaml.safe_load((run / "seetune_config.yaml").read_text())
    seetune.train(stored, dataset=str(file), output_dir=str(run), overwrite_output_dir=True)
    assert answers_in(file) == ["Private"]
    assert "corrections" not in (run / "seetune_files.json").read_text()  # which lists all that is pushed
    assert not list(seetune.export(run, "merged").folder.rglob("*correction*"))


def test_rows_of_an_evaluation_are_found_unless_they_have_changed(run):
    rows = [chat("One?", "1"), chat("Two?", "2")]
    seetune.eval(run, eval_dataset=str(write_rows(Path("other.jsonl"), rows)), max_new_tokens=1, base=False)
    assert "Two?" in seetune.correct(run, file="other.jsonl", row=2, answer="II").file.read_text()

    write_rows(Path("other.jsonl"), rows[::-1])
    with pytest.raises(seetune.DataError, match="row 2 has changed since the model answered it"):
        seetune.correct(run, file="other.jsonl", row=2, answer="II")
    assert seetune.correct(run, file="other.jsonl", row=2, answer="I", eval_dataset="other.jsonl").rows == 2


def test_rows_of_an_audit_are_found_unless_they_have_changed(run, trained):
    rows = [chat("Which?", "1", images=[str(trained / f"{n}.png")]) for n in range(2)]
    suspect = seetune.audit(run, dataset=str(write_rows(Path("other.jsonl"), rows)), max_new_tokens=1).suspects[0]
    assert seetune.correct(run, file=suspect.file, row=suspect.row, answer="2").rows == 1
    write_rows(Path("other.jsonl"), [row | chat("Which else?", "1") for row in rows])
    with pytest.raises(seetune.DataError, match="has changed since"):
        seetune.correct(run, file=suspect.file, row=suspect.row, answer="2")

    earlier = {name: value for name, value in json_of(run, "audit.json").items() if name != "contents"}
    (run / "audit.json").write_text(json.dumps(earlier))
    write_rows(Path("other.jsonl"), rows)
    assert seetune.correct(run, file=suspect.file, row=suspect.row, answer="3").replaced
    write_rows(Path("other.jsonl"), rows[::-1])
    with pytest.raises(seetune.DataError, match="has changed since"):
        seetune.correct(run, file=suspect.file, row=suspect.row, answer="2")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"prompt": "Q", "answer": " \n"}, "The answer is empty"),
        ({"answer": "A"}, "needs --file and --row"),
        ({"file": "rows.jsonl", "answer": "A"}, "needs --file and --row"),
        ({"file": "rows.jsonl", "row": 1, "prompt": "Q", "answer": "A"}, "needs --file and --row"),
        ({"file": "none.jsonl", "row": 1, "answer": "A"}, "has no none.jsonl row 1"),
        ({"image": "none.png", "answer": "A"}, "was not found"),
        ({"prompt": "Q", "answer": "cut \ud83d"}, "half of a character"),
    ],
)
def test_a_refusal_writes_nothing(run, given, message):
    with pytest.raises(seetune.SeetuneError, match=message):
        seetune.correct(run, **given)
    assert not (run / "corrections").exists()


def test_anothers_file_is_refused_and_an_edit_is_kept(tmp_path):
    def save(folder, name):
        return store.save(folder, {"id": name, **chat("Q", name)}, {}, [])

    theirs = write_rows(tmp_path / "theirs/seetune_corrections.jsonl", [chat("Q", "Mine")])
    with pytest.raises(seetune.ConfigError, match="which seetune did not write"):
        save(theirs.parent, "a")
    assert answers_in(theirs) == ["Mine"]

    file = save(tmp_path, "a").file
    file.write_text("\ufeff" + file.read_text().replace('"content": "a"', '"content": "edited"') + "\r\n")
    assert ".old-1" in save(tmp_path, "b").warnings[0]
    assert answers_in(file) == ["edited", "b"]
    file.write_text("[1]")
    with pytest.raises(seetune.DataError, match="line 1 is no row"):
        save(tmp_path, "c")


def test_writers_at_once_lose_nothing(tmp_path):
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda n: store.save(tmp_path, {"id": n, **chat("Q", f"{n}")}, {}, []), range(12)))
    assert sorted(map(int, answers_in(results[0].file))) == list(range(12))


def test_a_rows_own_box_frame_must_be_one(settings):
    given = settings(chat("<image>Q", "[1, 2, 30, 40]", images=["a.png"], box_frame="inches"))
    assert "has the box_frame 'inches'" in seetune.check(given).problems[0].message
    assert not seetune.check(given, ignore_columns="box_frame", box_frame="pixels").refusal
    of_a_video = seetune.check(settings(*(chat("Q", f"{n}", box_frame=n) for n in (12, "frame_12.jpeg#3"))))
    assert (of_a_video.problems, of_a_video.datasets[0].ignored) == ([], {"box_frame": 2})
