"""The Ask tab: both models answer as `chat` does, and a corrected answer becomes a row."""

import base64
import html
import io
import json
import re
import shutil
from pathlib import Path

import psutil
import pytest
import shared
from browsing import MARKUP, showing
from PIL import ExifTags, Image
from playwright.sync_api import expect
from toys import chat, noise, write_rows

import seetune
from seetune.core.process_id import ProcessId
from seetune.core.status import Status, write_status
from seetune.server.ui import limits

SYSTEM = "Be brief."
FIELDS = {"bbox_2d": {"const": [14, 7, 70, 28]}, "label": {"type": "string", "minLength": 5, "maxLength": 5}}
ONE_BOX = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
"""It makes a toy answer with a box, whose class shows which model has answered."""
CORRECTIONS = "corrections/seetune_corrections.jsonl"
QUICK = {"use_cpu": True, "plot_loss": False, "max_new_tokens": 12, "learning_rate": 0.02, "max_steps": 2}


@pytest.fixture(scope="module")
def trained(checkpoint):
    def train(folder):
        images = [noise(folder / f"{n}.png", 56, 56).name for n in range(3)]
        rows = [chat(f"<image>Which {MARKUP}?", name, images=[name], system=SYSTEM) for name in images]
        data = {"dataset": str(write_rows(folder / "rows.jsonl", rows)), "output_dir": str(folder / "run")}
        seetune.train(QUICK | data, model_name_or_path=str(checkpoint("qwen2_5_vl")), save_steps=1)

    return shared.made_once("ask-run", train)


@pytest.fixture(scope="module")
def ui(trained, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with showing(home, "--allow", trained.parent, env={"SEETUNE_CACHE": str(tmp_path_factory.mktemp("own"))}) as shown:
        yield shown


@pytest.fixture
def run(ui, trained, request):
    return Path(shutil.copytree(trained / "run", ui.folder / request.node.originalname))


def choose(page, path):
    page.get_by_label("Picture", exact=True).set_input_files(path)
    expect(page.locator("[name=picture]")).to_be_attached()


def answers(page, asking=True):
    if asking:
        with page.expect_response(re.compile("ask-replies")):
            page.get_by_label("Question").press("Control+Enter")
    expect(page.locator("#ask-replies > div > .command, #ask-replies .error")).to_be_visible()
    assert page.locator("#ask-replies .error").all_inner_texts() == []
    return page.locator(".ask-text").all_text_contents()


def as_shown(*texts):
    """HTML has neither NUL nor a carriage return."""
    return [re.sub("\r\n?", "\n", text).replace("\0", "") for text in texts]


def base_of(run):
    settings = json.loads((run / "seetune_model.json").read_text())["settings"]
    return {key: settings[key] for key in ("model_name_or_path", "max_new_tokens", "json_schema")}


def chats(run, question, image=(), base=None):
    models = (run, base or base_of(run))
    return as_shown(*(seetune.chat(model, question, image=image, default_system=SYSTEM) for model in models))


def turned(path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(noise(path, 84, 140)).save(path, exif=exif)
    return path


def test_both_models_answer_as_chat_does_and_a_correction_becomes_a_row(ui, run, tab, tmp_path):
    picture, question = turned(tmp_path / "<b>.jpg"), f"Which {MARKUP}?"
    page = tab(ui.url("ask", run=run.name))
    uploads = []
    page.on("request", lambda request: "ask-upload" in request.url and uploads.append(request))
    expect(page.get_by_label("Question")).to_have_value(question)
    choose(page, picture)
    said = answers(page)
    assert said == chats(run, question, picture)
    assert (said[0] != said[1], len(uploads)) == (True, 1)
    places = (ui.folder, psutil.Process(ui.process.pid).environ()["SEETUNE_CACHE"])
    kept = [file for place in places for file in Path(place).rglob("*") if file.is_file()]
    assert picture.read_bytes() not in map(Path.read_bytes, kept)

    page.reload()
    assert answers(page, asking=False) == said
    expect(page.get_by_alt_text("The chosen picture")).to_have_js_property("naturalWidth", 140)
    page.locator("#ask-correct > summary").click()
    for answer, message in ((f"{MARKUP}\nTwo", "row 1 of 1"), ("Other", "replaces"), (f"{MARKUP}\nTwo", "replaces")):
        page.get_by_label("The right answer").fill(answer)
        with page.expect_response(re.compile("ask-correct")):
            page.get_by_role("button", name="Save as a row").click()
        expect(page.locator("output .success")).to_contain_text(message)
    (row,) = seetune.show(base_of(run), dataset=str(run / CORRECTIONS))
    assert next(text for text, learned in row.spans if learned).startswith(f"{MARKUP}\nTwo<")
    assert (SYSTEM in row.text, Path(row.media[0]).read_bytes()) == (True, picture.read_bytes())
    expect(page.locator(".how .command").first).to_contain_text(f"rows.jsonl, {run.name}/{CORRECTIONS}]")

    page.get_by_role("button", name="Remove the picture").click()
    expect(page.locator("#ask-correct")).to_have_count(0)
    page.get_by_label("Question").fill("Only text")
    assert answers(page) == chats(run, "Only text")


def test_a_checkpoint_answers_until_there_are_other_weights(ui, run, trained, tab):
    picture, result = trained / "0.png", run / "adapter_model.safetensors"
    result.unlink()
    shutil.rmtree(run / "checkpoint-2")
    page = tab(ui.url("answers", run=run.name))
    page.get_by_role("link", name="Ask its newest checkpoint").click()
    expect(page.get_by_text("its newest checkpoint answers")).to_contain_text("checkpoint-1")
    choose(page, picture)
    page.get_by_label("Question").fill("Q")
    early = answers(page)
    assert early == chats(run / "checkpoint-1", "Q", picture)

    shutil.copy(trained / "run" / result.name, result)
    page.reload()
    late = answers(page, asking=False)
    assert early != late == chats(run, "Q", picture)

    shutil.copytree(trained / "run/checkpoint-1", run, dirs_exist_ok=True)  # the same folder, trained again
    page.reload()
    assert answers(page, asking=False) == early
    expect(page.locator("#ask-holding")).to_contain_text(f"{run.name} stays loaded on the CPU")


def test_a_picture_is_dropped_or_pasted_and_other_files_are_refused(ui, run, trained, tab, tmp_path):
    page = tab(ui.url("ask", run=run.name))

    def hand_over(event, content):
        script = """([name, content]) => {
            const transfer = new DataTransfer(), options = {bubbles: true, cancelable: true};
            transfer.items.add(new File([Uint8Array.from(atob(content), (one) => one.charCodeAt(0))], "a.png"));
            document.body.dispatchEvent(name === "drop" ? new DragEvent(name, {dataTransfer: transfer, ...options})
                : new ClipboardEvent(name, {clipboardData: transfer, ...options}));
        }"""
        page.evaluate(script, [event, base64.b64encode(content).decode()])

    for event, width in (("drop", 30), ("paste", 40)):
        hand_over(event, noise(tmp_path / "a.png", width, 20).read_bytes())
        expect(page.get_by_alt_text("The chosen picture")).to_have_js_property("naturalWidth", width)
    for content, message in ((b"%!PS-Adobe-3.0", "no picture"), (b"\0\0\0\x18ftypheic", "HEIC"), (b"", "no picture")):
        hand_over("drop", content)
        expect(page.locator("#ask-refusal")).to_contain_text(message)

    with (large := tmp_path / "large.png").open("wb") as file:
        file.truncate(limits.UPLOAD_BYTES + 1)
    page.route(re.compile("ask-upload"), lambda route: route.abort())  # it must not be sent
    page.get_by_label("Picture", exact=True).set_input_files(large)
    expect(page.locator("#ask-refusal")).to_have_text("This is above the limit of 64 MB.")
    expect(page.locator("#ask-limit")).to_contain_text("Up to 64 MB and 64 megapixels")


def asked(ui, run, text, content=None):
    """The part with the replies, once they are whole."""
    fields = {"text": text}
    if content:
        fields["picture"] = re.search(r'value="(\w+)"', ui.request("ask-upload", body=content)[1])[1]
    started = ui.request("ask-start", fields, run=run.name)[1]
    if not (question := re.search(r"question=(\w+)", started)):
        return started
    names = {"run": run.name, "question": question[1], "picture": fields.get("picture", "")}
    while "data-again" in (part := ui.request("ask-replies", {}, **names)[1]):
        pass
    return html.unescape(part)


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def test_what_cannot_be_asked_says_why(ui, run, trained):
    whole = (trained / "0.png").read_bytes()
    assert "above the limit of 64,000,000 pixels" in asked(ui, run, "Q", saved(Image.new("1", (8001, 8000)), "PNG"))
    assert "The picture: the file is not a readable image" in asked(ui, run, "Q", whole[: len(whole) // 2])
    assert "Choose a picture, or write a question" in asked(ui, run, " ")
    assert "where a picture goes" in asked(ui, run, "What is <image>?")
    assert "drop the picture in instead" in asked(ui, run, f"<img>{trained}/0.png</img>")
    assert "no longer in memory" in ui.request("ask-start", {"text": "Q", "picture": "0"}, run=run.name)[1]
    assert ui.request("ask-picture", picture="0")[0] == 404
    pages = saved(Image.new("RGB", (56, 56)), "TIFF", save_all=True, append_images=[Image.new("RGB", (28, 56))])
    assert asked(ui, run, "Q", pages).count("data:image/jpeg") == 2


def test_a_row_of_the_data_is_corrected_inside_the_folders_only(ui, run, trained, tmp_path):
    def save(**place):
        return ui.request("ask-correct", {"answer": "Right"}, run=run.name, **place)

    before = (trained / "rows.jsonl").read_bytes()
    assert "Saved as row 1 of 1" in save(file=trained / "rows.jsonl", row=2)[1]
    assert "has no" in save(file=trained / "rows.jsonl", row=4)[1]
    assert "has no" in save(file=write_rows(tmp_path / "outside.jsonl", [chat("Q", "A")]), row=1)[1]
    assert (trained / "rows.jsonl").read_bytes() == before

    shutil.rmtree(run / "corrections")
    (run / "corrections").symlink_to(tmp_path)
    assert save(file=trained / "rows.jsonl", row=2)[0] == 403
    assert [path.name for path in tmp_path.iterdir()] == ["outside.jsonl"]


def test_a_foreign_run_tells_nothing_of_the_files_outside(ui, run, tmp_path):
    record = json.loads((run / "seetune_model.json").read_text())
    record["working_directory"], record["settings"]["dataset"] = str(tmp_path), ["there.jsonl", "absent.jsonl"]
    (run / "seetune_model.json").write_text(json.dumps(record))
    (tmp_path / "there.jsonl").touch()
    question = re.search(r"question=(\w+)", ui.request("ask-start", {"text": "Q"}, run=run.name)[1])[1]
    part = ui.request("ask-correct", {"answer": "A"}, run=run.name, question=question)[1]
    assert "dataset: [there.jsonl, absent.jsonl, " in part


def test_a_card_is_corrected_and_says_so_after_a_reload(ui, run, tab):
    rows = write_rows(ui.folder / "<i>.jsonl", [chat("One?", MARKUP), chat("Two?", "2")])
    predicted = next(one.predict for one in seetune.eval(run, eval_dataset=str(rows)).answers if one.row == 1)
    page = tab(ui.url("answers", run=run.name))
    card = page.locator("article", has_text="One?")
    card.locator(".correct > summary").click()
    field = card.get_by_label("The right answer")
    card.get_by_role("button", name="Use the model's answer").click()
    expect(field).to_have_value(re.sub("\r\n?", "\n", predicted).replace("\0", "\ufffd"))
    card.get_by_role("button", name="Use the label").click()
    page.keyboard.type("!")
    page.keyboard.press("Control+Enter")
    expect(card.locator(".success")).to_be_visible()
    assert json.loads((run / CORRECTIONS).read_text())["messages"] == chat("One?", f"{MARKUP}!")["messages"]
    other = page.locator("article", has_text="Two?")
    page.reload()
    expect(card.get_by_text("Corrected")).to_be_visible()
    expect(other.get_by_text("Corrected")).to_be_hidden()
    seetune.correct(run, file=f"{run}/../{rows.name}", row=2, answer="II")  # the file under another name
    page.reload()
    expect(other.get_by_text("Corrected")).to_be_visible()


def test_two_tabs_ask_and_save_at_once(ui, run, tab):
    pages = {question: tab(ui.url("ask", run=run.name)) for question in ("One", "Two")}
    for question, page in pages.items():
        page.get_by_label("Question").fill(question)
        page.get_by_role("button", name="Ask both models").click()
    for question, page in pages.items():
        assert answers(page, asking=False) == chats(run, question)
        page.locator("#ask-correct > summary").click()
        page.get_by_label("The right answer").fill(question.upper())
    for page in pages.values():
        page.get_by_label("The right answer").press("Control+Enter")
    for page in pages.values():
        expect(page.locator("#ask-correct > summary .badge")).to_be_visible()
    rows = [json.loads(line)["messages"] for line in (run / CORRECTIONS).read_text().splitlines()]
    assert sorted((row[1]["content"], row[2]["content"]) for row in rows) == [("One", "ONE"), ("Two", "TWO")]

    workers = psutil.Process(ui.process.pid).children()
    page.get_by_role("button", name="Unload").click()
    expect(page.get_by_text("The models are unloaded")).to_be_visible()
    assert sum(not worker.is_running() for worker in workers) == 1


@pytest.mark.full
def test_a_restarted_server_has_forgotten_the_picture(trained, tab, tmp_path):
    shutil.copytree(trained / "run", tmp_path / "run")
    with showing(tmp_path, "--allow", trained.parent) as first:
        page = tab(first.url("ask", run="run"))
        choose(page, trained / "0.png")
        page.get_by_role("button", name="Ask both models").click()
        expect(page.get_by_text("Loading the models")).to_be_visible()
        page.get_by_role("button", name="Stop and unload").click()
        expect(page.get_by_text("The models are unloaded")).to_be_visible()
    with showing(tmp_path, "--allow", trained.parent, port=first.port) as second:
        page.goto(page.url.replace(first.token, second.token))
        expect(page.get_by_text("no longer in memory")).to_be_visible()
        assert len(answers(page)) == 2


@pytest.mark.full
def test_a_fully_tuned_model_has_its_base_beside_it_and_its_boxes_drawn(ui, checkpoint, tab):
    picture = noise(ui.folder / "boxes.png", 130, 70)  # the model sees it at 140 x 56
    rows = [chat("<image>Where?", "cat [14, 7, 70, 28]", images=[picture.name], system=SYSTEM)] * 2
    settings = {"dataset": str(write_rows(ui.folder / "boxes.jsonl", rows)), "output_dir": str(ui.folder / "full")}
    settings |= {"finetuning_type": "full", "max_new_tokens": 99, "json_schema": json.dumps(ONE_BOX)}
    model = str(shutil.copytree(checkpoint("qwen2_5_vl"), ui.folder / "base"))
    run = seetune.train(QUICK | settings, model_name_or_path=model, box_frame="model", save_strategy="no").output_dir
    page = tab(ui.url("ask", run="full"))
    choose(page, picture)
    said = answers(page)
    assert (said[0] != said[1], said) == (True, chats(run, "Where?", picture))
    box = page.get_by_role("article", name="Tuned model").locator("g.found rect").last
    assert [box.get_attribute(name) for name in ("x", "y", "width", "height")] == ["10.0%", "12.5%", "40.0%", "37.5%"]

    Path(model, "model.safetensors").unlink()  # so only a model that has stayed loaded can answer
    page.get_by_label("Question").fill("And now?")
    assert len(answers(page)) == 2


@pytest.mark.full
@pytest.mark.usefixtures("fresh_processes")
def test_the_gpu_is_left_to_a_run_that_trains(trained, tmp_path):
    run, other = Path(shutil.copytree(trained / "run", tmp_path / "run")), tmp_path / "other"
    with showing(tmp_path, "--allow", trained.parent, env={"SIMULATED_CARD": "H100"}) as ui:
        assert "run stays loaded on the GPU" in asked(ui, run, "Q")
        other.mkdir()
        write_status(other, Status(process=ProcessId.of(), folder=str(other), started=0, updated=0))
        part = asked(ui, run, "Q")
        assert ("other is at work on the GPU" in part, "run stays loaded on the CPU" in part) == (True, True)
