"""The report shows the task and the verdict, and the model card's call answers as `eval` did."""

import base64
import io
import json
import re
import shutil
from contextlib import contextmanager
from functools import cache

import architectures
import pytest
import toys
from harness import json_of, modes
from PIL import ExifTags, Image, ImageDraw
from toys import chat

import seetune
from seetune.reporting.places import place_of

PLACES = {"red": [12, 8, 60, 40], "blue": [60, 40, 108, 72]}
QUESTION = 'Say "what" ``` it is.'
SECRET = "<i>tag</i>"


def answer_to(kind, colour):
    if kind == "boxes":
        return {"answer": "<object-list>", "objects": {"ref": [colour], "bbox": [PLACES[colour]]}}
    return {"answer": colour if kind == "classes" else json.dumps({"c": colour, "n": SECRET})}


def drawn_rows(folder, kind, count):
    """The last row has the label of the other colour."""
    folder.mkdir()
    rows = []
    for number in range(count):
        colour, other = list(PLACES)[:: 1 if number % 2 else -1]
        picture = Image.new("RGB", (120, 80), (255 - number, 255 - count, 255))
        ImageDraw.Draw(picture).rectangle(PLACES[colour], colour)
        picture.save(folder / f"shot-{number}.png")
        label = answer_to(kind, other if number == 15 else colour)
        rows.append({"image": f"shot-{number}.png", "question": f"<image>{QUESTION}"} | label)
    return toys.write_rows(folder / "rows.jsonl", rows)


@pytest.fixture(scope="module")
def evaluated(checkpoint, tmp_path_factory):
    @cache
    def run_of(kind, steps=120):
        folder = tmp_path_factory.mktemp(f"{kind}{steps}-")
        run = seetune.train(
            modes("full", "full", "full"),
            model_name_or_path=checkpoint("smolvlm"),
            dataset=drawn_rows(folder / "train", kind, 8),
            output_dir=folder / "run",
            image_size=32,
            use_cpu=True,
            learning_rate=1e-2,
            max_steps=steps,
            per_device_train_batch_size=4,
            max_new_tokens=40,
            save_strategy="no",
            plot_loss=False,
        ).output_dir
        return run, seetune.eval(run, eval_dataset=drawn_rows(folder / "test", kind, 16))

    return run_of


@contextmanager
def opened(browser, run, width=1200):
    assert str(run.parent) not in (run / "report.html").read_text()
    with browser.new_page(viewport={"width": width, "height": 800}, offline=True) as page:
        page.goto((run / "report.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        yield page


def cells(table):
    return [[cell.strip() for cell in row.split("\t")] for row in table.locator("tr").all_inner_texts()]


@pytest.mark.full
@pytest.mark.parametrize("width", [360, 1200])
def test_boxes_lie_where_they_are_in_the_file(browser, evaluated, width):
    with opened(browser, evaluated("boxes")[0], width) as page:
        wrong = page.locator(".gallery").last.locator("article").first
        assert wrong.locator("header").inner_text().split("\n") == ["shot-15.png", "Box F1 0.000"]
        picture = wrong.locator("img").bounding_box()
        assert picture["width"] >= 300
        for kind, colour in (("true", "blue"), ("found", "red")):
            box = wrong.locator(f"g.{kind} rect").last.evaluate(
                "one => { const b = one.getBBox(); return [b.x, b.y, b.x + b.width, b.y + b.height] }"
            )
            assert [value * 120 / picture["width"] for value in box] == pytest.approx(PLACES[colour], abs=0.5)
            assert wrong.locator(f"g.{kind} text").text_content() == colour
        assert wrong.locator("svg").bounding_box() == picture
        dashes = "one => getComputedStyle(one).strokeDasharray"
        assert len({wrong.locator(f"g.{kind} rect").last.evaluate(dashes) for kind in ("true", "found")}) == 2
        assert "Box F1 1.000" in page.locator("article").first.inner_text()
        page.locator("input.found").last.uncheck()
        assert [wrong.locator(f"g.{kind}").is_visible() for kind in ("true", "found")] == [True, False]


@pytest.mark.full
def test_classes_have_the_verdict_and_a_confusion_matrix(browser, evaluated):
    run, result = evaluated("classes")
    with opened(browser, run) as page:
        assert page.locator("h2").first.inner_text().split() == ["Did", "it", "learn", "to", "see?", "Yes."]
        assert "2 distinct answers to 16 rows" in page.locator(".verdict").inner_text()
        scores = {"tuned": result.tuned, "base": result.base} | result.controls
        widths = {model: page.locator(f".bar.{model} rect").evaluate("one => one.getBBox().width") for model in scores}
        wanted = {model: own["class_accuracy"] / result.tuned["class_accuracy"] for model, own in scores.items()}
        assert {model: width / widths["tuned"] for model, width in widths.items()} == pytest.approx(wanted, abs=0.01)
        assert cells(page.locator(".matrix")) == [["Label", "blue", "red"], ["blue", "8", "1"], ["red", "0", "7"]]
        assert page.locator("article").count() == 16


@pytest.mark.full
def test_json_is_compared_field_by_field(browser, evaluated):
    with opened(browser, evaluated("json")[0], 360) as page:
        wrong = page.locator("article", has_text="shot-15.png")
        assert cells(wrong.locator(".fields"))[1:] == [["c", "blue", "red", "✗"], ["n", SECRET, SECRET, "✓"]]


def test_a_model_that_has_not_learned_is_called_out_in_report_and_card(evaluated, tmp_path):
    run, result = evaluated("boxes", steps=1)
    page, card = (
        (run / "report.html").read_text(),
        (seetune.export(run, tmp_path / "out").folder / "README.md").read_text(),
    )
    assert "Did it learn to see? <b>No.</b>" in page
    assert card.index("**Did it learn to see? No.**") < card.index("## Use")
    assert len(result.warnings) >= 2
    assert all(warning in text for warning in result.warnings for text in (page, card))
    assert "| Base | Tuned | Constant answer | Shuffled pictures |" in card
    assert f"````text\n{QUESTION}\n````" in card
    assert "CLASS [100, 200, 400, 500]\n" in card
    assert "x1, y1, x2, y2, from 0 at the picture's upper left corner to 1000" in card
    assert not re.search(f"shot-|red \\[|blue \\[|{re.escape(str(run.parent))}", card)


def test_files_are_named_within_their_data_set_and_the_first_adapter_is_named(job, tmp_path):
    for number, name in enumerate(f"{kind}/photo {n}.png" for kind in ("cat", "dog") for n in range(3)):
        (tmp_path / "pets" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (28, 28), (40 * number, 0, 0)).save(tmp_path / "pets" / name)
    settings = job(max_steps=1, max_new_tokens=1, **modes("lora", "frozen", "frozen"))
    settings |= {"dataset": tmp_path / "pets", "val_size": 4}
    first = seetune.train(settings, output_dir=tmp_path / "first").output_dir
    run = seetune.train(settings, output_dir=tmp_path / "second", adapter_name_or_path=first).output_dir
    answers = seetune.eval(run, base=False).answers
    page = (run / "report.html").read_text()
    wanted = [answer.media[0].removeprefix(f"{tmp_path}/pets/") for answer in answers]
    assert sorted(re.findall("<header><b>(.*?)</b>", page)) == sorted(wanted)
    assert "<dt>Starts from<dd>the adapter first<" in page
    assert "The best answers on the rows split off from pets" in page
    assert not re.search(f"row 1|val_size of|{re.escape(str(tmp_path))}", page)
    assert "Starts from" not in (first / "report.html").read_text()


@pytest.mark.parametrize(
    ("file", "data_set", "place"),
    [
        ("pets/cat/a.webp", "./pets@val", "cat/a.webp"),
        ("/home/me/set/labels/val/a.txt", "/home/me/set/data.yaml", "labels/val/a.txt"),
        ("/home/me/set/b/rows.jsonl", "/home/me/set/*/rows.jsonl", "b/rows.jsonl row 1"),
        ("/home/me/rows.jsonl", "/home/me/rows.jsonl", "rows.jsonl row 1"),
        ("/home/me/a.png", "rows.jsonl", "a.png"),
        ("/home/me/a.png", "/rows.jsonl", "a.png"),
        ("../me/a.png", ".", "a.png"),
        ("/home/me/other/a.png", "/home/me/set", "a.png"),
    ],
)
def test_no_folder_above_a_data_set_is_named(file, data_set, place):
    assert place_of(file, 1, [data_set], media=["images/a.jpg"]) == place


def test_the_kept_picture_is_neither_padded_nor_stretched(job, tmp_path):
    stretched = [{"type": "image", "image": str(toys.noise(tmp_path / "a.png", 1600, 400))}]
    stretched[0] |= {"resized_width": 56, "resized_height": 56}
    rows = [chat(stretched, "A"), chat("<image>", "B", images=[str(toys.noise(tmp_path / "b.png", 600, 2))])]
    run = seetune.train(job(rows=rows, max_steps=1, max_new_tokens=1)).output_dir
    seetune.eval(run, eval_dataset=tmp_path / "rows.jsonl", base=False)
    kept = [base64.b64decode(*row["pictures"]) for row in json_of(run, "evaluation.json")["rows"]]
    assert {Image.open(io.BytesIO(file)).size for file in kept} == {(800, 200), (600, 2)}


@pytest.mark.full
def test_the_best_rows_have_their_pictures_beside_the_worst(evaluated, tmp_path):
    run = shutil.copytree(evaluated("classes")[0], tmp_path / "run")
    rows = drawn_rows(tmp_path / "many", "classes", 60)
    inside = base64.b64encode((tmp_path / "many/shot-59.png").read_bytes()).decode()
    rows.write_text(rows.read_text().replace("shot-59.png", f"data:image/png;base64,{inside}"))
    (run / "evaluation.json").unlink()
    seetune.eval(run, eval_dataset=rows, base=False)
    best, worst = (run / "report.html").read_text().split("worst first")
    assert (best.count("<img"), worst.count("<img"), "has the other 10." in worst) == (6, 44, True)
    assert re.findall("<header><b>(.*?)</b>", best)[:2] == ["", "shot-58.png"]
    assert re.findall("<header><b>(.*?)</b>", worst)[0] == "shot-15.png"


def printed_by_the_card(folder, picture, monkeypatch, capsys):
    (code,) = re.findall(r"^`+python\n(.*?)\n`+$", (folder / "README.md").read_text(), re.DOTALL | re.MULTILINE)
    monkeypatch.chdir(folder.parent)
    shutil.copy(picture, "picture.jpg")
    capsys.readouterr()
    exec(code, {})
    return capsys.readouterr().out.removesuffix("\n")


@pytest.mark.full
def test_the_cards_call_gives_the_trained_answer(evaluated, tmp_path, monkeypatch, capsys):
    run, _ = evaluated("boxes")
    folder = seetune.export(run, tmp_path / "out").folder
    assert (
        printed_by_the_card(folder, run.parent / "test/shot-1.png", monkeypatch, capsys) == "red [100, 100, 500, 500]"
    )


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen2_5_vl", "kimi_vl", "paligemma", "llama3_text"])
def test_each_kind_of_call_answers_as_eval_does(job, name, tmp_path, monkeypatch, capsys):
    picture, exif = tmp_path / "a.jpg", Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(toys.noise(tmp_path / "a.png", 90, 60)).save(picture, exif=exif)
    media = {} if name == "llama3_text" else {"images": [str(picture)]}
    system = {} if name == "paligemma" else {"system": "Be brief."}
    rows = [chat("<image>" * len(media) + QUESTION, answer, **media, **system) for answer in "AB"]
    base = architectures.folder_of(name)
    # An untrained PaliGemma repeats the line break that ends its prompt.
    lesson = {"max_steps": 20, "learning_rate": 1e-2} if name == "paligemma" else {"max_steps": 1}
    run = seetune.train(job(rows=rows, model_name_or_path=base, max_new_tokens=6, **lesson)).output_dir
    wanted = seetune.eval(run, eval_dataset=tmp_path / "rows.jsonl", base=False).answers[0].predict
    folder = seetune.export(run, tmp_path / "out").folder
    assert printed_by_the_card(folder, picture, monkeypatch, capsys).strip() == wanted.strip() != ""
    assert ("Be brief." in (folder / "README.md").read_text()) == bool(system)


@pytest.mark.full
def test_the_card_has_a_shared_system_prompt_beside_different_questions(job, tmp_path):
    rows = [chat(*turns, system="Route it.") for turns in (("Refund?", "A"), ("Late?", "B", "Sure?", "B"))]
    run = seetune.train(job(rows=rows, model_name_or_path=architectures.folder_of("smollm2_text"), max_steps=1))
    card = (seetune.export(run.output_dir, tmp_path / "out").folder / "README.md").read_text()
    assert '{"role": "system", "content": "Route it."}' in card
    assert "Refund" not in card
    assert "have not been evaluated" in card


@pytest.mark.full
def test_the_call_for_a_video(job, tmp_path, monkeypatch, capsys):
    clip = toys.clip(tmp_path / "clip.mp4", 25)
    rows = [chat(f"<video>{QUESTION}", answer, videos=[str(clip)]) for answer in "AB"]
    run = seetune.train(job(rows=rows, max_steps=1, max_new_tokens=6)).output_dir
    wanted = seetune.eval(run, eval_dataset=tmp_path / "rows.jsonl", base=False).answers[0].predict
    folder = seetune.export(run, tmp_path / "out").folder
    assert printed_by_the_card(folder, clip, monkeypatch, capsys) == wanted != ""
