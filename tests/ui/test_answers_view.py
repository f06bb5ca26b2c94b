"""The Answers view in a browser: scores, answers, suspects and exports of real toy runs."""

import base64
import io
import json
import os
import shutil
import time
from unittest import mock

import psutil
import pytest
import shared
import toys
from browsing import MARKUP, showing, watched
from endpoints import COLOURS, StandIn, colour_run, completion, swatch, swatches
from harness import ROOT, json_of, modes
from PIL import Image, ImageDraw
from playwright.sync_api import expect
from toys import chat, write_rows

import seetune
from seetune.config.schema import STAGES, MediaSettings
from seetune.core.events import Note, Working
from seetune.core.folders import Folders
from seetune.inference.thumbnails import thumbnails_of_files
from seetune.reporting.console import ConsoleReporter
from seetune.reporting.gallery import Gallery
from seetune.reporting.scores import score_table
from seetune.reporting.templates import templates
from seetune.server.ui import detached
from seetune.server.ui.answers.starting import Progress, progress_of, said_by

RUN = "saves/<b>&r=1"
NAME = "<img src=x onerror='window.ran=1'>.png"
ROWS = 72
"""evaluation.json has pictures for 50 of them."""


@pytest.fixture(scope="module")
def trained(checkpoint):
    """As training has left it, without an evaluation."""
    return colour_run(checkpoint("qwen2_5_vl"))


@pytest.fixture(scope="module")
def home(trained, tmp_path_factory):
    """Its run is evaluated and audited. One label is markup, and another contradicts an equal row."""
    folder = tmp_path_factory.mktemp("home")
    rows = swatches(folder, ("rgb" * ROWS)[: ROWS - 2], start=200)
    rows += [chat(f"<image>{MARKUP}", MARKUP, images=[swatch(folder / NAME, "r", (60, 60))])]
    rows += [chat("<image>Colour?", "b", images=[swatch(folder / "twin.png", "r", (70, 56))])]
    data, run = write_rows(folder / "rows.jsonl", rows), shutil.copytree(trained, folder / RUN)
    seetune.eval(run, eval_dataset=data)
    twin = chat("<image>Colour?", "r", images=rows[-1]["images"])
    seetune.audit(run, dataset=write_rows(folder / "audited.jsonl", [*rows[:3], *rows[-2:], twin]))
    return folder


@pytest.fixture(scope="module")
def ui(home):
    with showing(home, "--allow", os.environ[shared.FOLDER]) as shown:
        yield shown


def copy_of(home, name):
    return shutil.copytree(home / RUN, home / "copies" / name)


def colours_in(page):
    """Returns the colour of each card's picture."""
    sources = page.locator("#rows article img").evaluate_all("all => all.map(one => one.src)")
    pixels = (decoded(source.partition(",")[2]).getpixel((5, 5)) for source in sources)
    return ["rgb"[pixel.index(max(pixel))] for pixel in pixels]


def decoded(text):
    return Image.open(io.BytesIO(base64.b64decode(text)))


def cells(table):
    return [[cell.strip() for cell in row.split("\t")] for row in table.locator("tr").all_inner_texts()]


def test_all_rows_come_worst_first_with_both_answers_and_their_pictures(tab, ui, home):
    stored = json_of(home / RUN, "evaluation.json")
    assert sum(bool(row["pictures"]) for row in stored["rows"]) < ROWS
    page = tab(ui.url("answers", run=RUN))
    expect(page.locator(".verdict")).to_contain_text(stored["verdict"])
    expect(page.locator(".bar")).to_have_count(4)
    for start in range(0, ROWS, 24):
        if start:
            page.get_by_role("link", name="Next").click()
            expect(page.locator("#rows")).to_be_focused()
        expect(page.locator("#rows article").first).to_have_id(f"row-{start + 1}")
        rows = stored["rows"][start : start + 24]
        for model in ("base", "tuned"):
            said = page.locator(f"#rows .{model} p").all_text_contents()
            assert said == [row[model]["predict"].strip().replace("\0", "").replace("\r", "\n") for row in rows]
        pixels = [Image.open(row["tuned"]["media"][0]).getpixel((0, 0)) for row in rows]
        assert colours_in(page) == ["rgb"[pixel.index(max(pixel))] for pixel in pixels]
    base, tuned = (page.locator(f"#rows .{model}").first.bounding_box() for model in ("base", "tuned"))
    assert (base["y"], base["x"] + base["width"] <= tuned["x"]) == (tuned["y"], True)
    page.reload()
    expect(page.get_by_text("Page 3 of 3")).to_be_visible()
    for process in (server := psutil.Process(ui.process.pid), *server.children()):
        assert not [part.path for part in process.memory_maps() if "libtorch" in part.path]


def test_wrong_rows_stay_text_and_can_be_corrected(tab, ui, home):
    wrong = [row for row in json_of(home / RUN, "evaluation.json")["rows"] if not row["tuned"]["scores"]["exact_match"]]
    page = tab(ui.url("answers", run=RUN, page=99))
    page.get_by_role("link", name=f"Not fully right {len(wrong)}").click()
    expect(page.locator("#rows article")).to_have_count(len(wrong))
    card = page.locator("article", has_text=NAME)
    card.locator(".correct summary").click()
    expect(card.locator("textarea")).to_have_value(MARKUP)
    expect(page.get_by_role("heading", level=1)).to_have_text(RUN)
    for width in (1280, 800, 400):
        page.set_viewport_size({"width": width, "height": 720})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_in_chinese(browser, ui, home):
    with watched(browser, locale="zh-CN") as tab:
        page = tab(ui.url("answers", run=RUN))
        expect(page.locator("#rows")).to_be_visible()
        scores = page.locator(".bar .number").evaluate_all("all => all.map(one => one.firstChild.data)")
        verdict = page.locator(".verdict p").first.inner_text()
        assert verdict.startswith("模型学会了看图。")
        assert verdict.index(scores[0]) < verdict.index(f"固定回答为 {scores[2]}") < verdict.index(f"后为 {scores[3]}")
        assert cells(page.locator(".scores").first)[0] == ["指标", "基座模型", "微调模型", "固定回答", "打乱图片"]
        page.get_by_role("button", name="English").click()
        expect(page.locator(".verdict")).to_contain_text("Did it learn to see?")


def test_suspects_in_their_order_and_their_conflicts(tab, ui, home):
    stored = json_of(home / RUN, "audit.json")
    page = tab(ui.url("answers-suspects", run=RUN))
    expect(page.locator(".reason")).to_contain_text([one["reason"] for one in stored["suspects"]])
    assert len(colours_in(page)) == len(stored["suspects"]) == 6
    page.get_by_role("link", name="In conflict 2").click()
    expect(page.locator("#rows .beside p")).to_have_text(["b", "r", "r", "r"])
    expect(page.locator("#rows .reason .badge")).to_have_text(["Conflict 1"] * 2)
    assert page.locator("#rows .correct").count() == 2


def test_only_pictures_within_the_folders_are_read(tab, ui, home, tmp_path):
    run = copy_of(home, "pictures")
    (run / "link.png").symlink_to(outside := swatch(tmp_path / "secret.png", "g"))
    (home / "link.png").write_text("no picture")
    (home / "links").mkdir()
    (run / "link.png").rename(home / "links/a.png")
    os.mkfifo(home / "pipe.png")
    audit = json_of(run, "audit.json")
    files = [
        outside,
        home / "links/a.png",
        home / "gone.png",
        home / "pipe.png",
        home / "link.png",
        "http://127.0.0.1/a",
    ]
    for suspect, file in zip(audit["suspects"], files, strict=True):
        suspect["media"] = [str(file)]
    (run / "audit.json").write_text(json.dumps(audit))
    page = tab(ui.url("answers-suspects", run=run))
    reasons = ["outside"] * 2 + ["no longer there"] * 2 + ["cannot be read", "no longer there"]
    expect(page.locator(".no-picture")).to_contain_text(reasons)
    assert colours_in(page) == []


def test_paths_outside_are_refused(ui, home, tmp_path):
    run = copy_of(home, "linked")
    for route in ("answers", "answers-suspects", "answers-export", "answers-report", "answers-results"):
        assert ui.request(route, run=tmp_path)[0] == 403
    assert ui.request("answers-start-eval", {"data": tmp_path}, run=run)[0] == 403
    assert ui.request("answers-start-export", {"to": tmp_path / "new", "format": "gguf"}, run=run)[0] == 403
    for name in ("evaluation.json", "report.html"):
        (run / name).symlink_to(shutil.move(run / name, tmp_path))
    assert [ui.request(route, run=run)[0] for route in ("answers", "answers-report")] == [403, 403]
    assert detached.commands_in(run) == []


def test_results_that_are_damaged_or_of_earlier_weights(tab, ui, home):
    run = copy_of(home, "damaged")
    page = tab(ui.url("answers", run=run))
    for content in ('{"format_version": 2, "ro', json.dumps(json_of(run, "evaluation.json") | {"rows": [7]})):
        (run / "evaluation.json").write_text(content)
        page.reload()
        expect(page.get_by_role("alert").filter(has_text="evaluation.json is damaged")).to_be_visible()
    shutil.copy(home / RUN / "evaluation.json", run)
    with (run / "model.safetensors").open("ab") as weights:
        weights.write(b" ")
    page.reload()
    expect(page.get_by_text("No scores yet")).to_be_visible()
    expect(tab(ui.url("answers-suspects", run=run)).get_by_role("button", name="Audit the labels")).to_be_visible()


def test_the_report_opens_and_none_of_its_scripts_runs(tab, ui, home):
    run = copy_of(home, "report")
    page = tab(ui.url("answers", run=run))
    with page.expect_popup() as opened:
        page.get_by_role("link", name="Open the run's report").click()
    report = opened.value
    expect(report.locator("article img").first).not_to_have_js_property("naturalWidth", 0)
    (run / "report.html").write_text(f"<p>Mine</p><script src='./scripts.js?token={ui.token}'></script>")
    with page.context.browser.new_page() as unwatched:
        unwatched.goto(report.url)
        assert unwatched.evaluate("[document.body.innerText, typeof draft, origin]") == ["Mine", "undefined", "null"]


def test_runs_without_a_result_and_runs_of_earlier_formats(tab, tmp_path):
    with showing(tmp_path) as ui:
        page = tab(ui.url("answers"))
        expect(page.get_by_role("link", name="Start with your data")).to_be_visible()
        shutil.copytree(ROOT / "tests/format1/run", tmp_path / "unfinished")
        expect(page.get_by_text("unfinished has not finished")).to_be_visible()
        page.goto("about:blank")
        for version in (1, 2):
            run = shutil.copytree(ROOT / f"tests/format{version}/finished", tmp_path / f"format{version}")
            (run / "run.json").touch()
            page.goto(ui.url("answers"))  # the address names no run, so it shows the newest
            expect(page.get_by_role("heading", level=1)).to_have_text(run.name)
            labels = [row["tuned"]["label"] for row in json_of(run, "evaluation.json")["rows"]]
            expect(page.locator("#rows article")).to_contain_text(labels)
            assert len(colours_in(page)) == len(labels)
        page.get_by_text("Another run").click()
        page.get_by_role("link", name="format1").click()
        expect(page.get_by_role("heading", level=1)).to_have_text("format1")
        page.goto(ui.url("answers-export", run=MARKUP))
        expect(page.get_by_text(f"{MARKUP} holds no run")).to_be_visible()


def test_a_tab_that_waits_for_a_run_goes_on_when_it_has_finished(tab, ui, home):
    run = shutil.copytree(ROOT / "tests/format1/run", home / "copies/late")
    pages = [tab(ui.url(route, run=run)) for route in ("answers", "answers-export")]
    for page in pages:
        expect(page.get_by_text("copies/late has not finished")).to_be_visible()
    shutil.rmtree(run)
    copy_of(home, "ready").rename(run)
    expect(pages[0].locator(".verdict")).to_be_visible()
    expect(pages[1].get_by_label("New folder")).to_be_visible()


def test_an_evaluation_outlives_the_server_and_reaches_both_tabs(tab, trained, tmp_path):
    run, allowed = shutil.copytree(trained, tmp_path / "run"), ("--allow", os.environ[shared.FOLDER])
    seetune.eval(run, base=False)
    with showing(tmp_path, *allowed, ends_runs=False) as ui:
        page = tab(ui.url("answers", run="run"))
        expect(page.locator("#rows .tuned")).to_have_count(9)
        assert page.locator("#rows .base").count() == 0
        page.get_by_role("button", name="Evaluate both models").press("Enter")
        expect(page.locator("#at-work")).to_be_focused()
    with showing(tmp_path, *allowed) as ui:
        page.goto(ui.url("answers", run="run"))
        for one in (page, tab(ui.url("answers", run="run"))):
            expect(one.locator("#rows .base")).to_have_count(9)
            expect(one.locator("#at-work, .offer")).to_have_count(0)
        assert [command.line for command in detached.commands_in(run)] == ["seetune eval run"]


def test_progress_is_read_from_the_commands_own_lines(tmp_path, capsys):
    command, console = detached.Command(tmp_path, ["eval"], 0, True, None, None), ConsoleReporter()
    said = ""
    for event, wanted in (
        (Note("few: media in 6 of 6 rows.\n  a.png", warning=True), Progress("", "", None)),
        (Note("Evaluating the base model on 8,000 rows."), Progress("base", "", None)),
        (Working("answering", done=2000, total=8000), Progress("base", "answering", 25)),
        (Note("Evaluating the tuned model on 8,000 rows."), Progress("tuned", "", None)),
    ):
        console(event)
        (tmp_path / "log.txt").write_text(said := said + capsys.readouterr().err)
        assert progress_of(command) == wanted
    assert said_by(command, "warning") == ["few: media in 6 of 6 rows.\n  a.png"]


def test_a_command_of_the_page_reports_each_new_percentage(tmp_path, capsys, monkeypatch):
    clock = [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    for environment, wanted in (({}, []), (Folders(tmp_path).environment(), ["1 (0%)", "10 (1%)", "20 (2%)"])):
        with mock.patch.dict(os.environ, environment):
            console = ConsoleReporter()
            for done in (1, 2, 10, 11, 20):
                clock[0] += 2
                console(Working("answering", done=done, total=1000))
        assert capsys.readouterr().err.splitlines() == [f"answering: {count}" for count in wanted]


def test_a_suspect_shows_its_own_clip_of_a_video(tab, ui, home, trained):
    run, video = shutil.copytree(trained, home / "copies/clips"), str(toys.clip(home / "grey.mp4", 25))
    clips = [{"video": video, "video_end": 0.4}, {"video": video, "video_start": 2}]
    rows = write_rows(home / "clips.jsonl", [chat("<video>Colour?", "r", videos=[clip]) for clip in clips])
    seetune.audit(run, dataset=rows)
    page = tab(ui.url("answers-suspects", run=run))
    for row, wanted in ((1, [0, 20, 40]), (2, [200, 220, 240])):
        frames = page.locator("article", has_text=f"row {row}").locator("img")
        expect(frames).to_have_count(3)
        sources = frames.evaluate_all("all => all.map(one => one.src.split(',')[1])")
        assert [decoded(one).getpixel((40, 30))[0] for one in sources] == pytest.approx(wanted, abs=5)


def test_a_text_without_boxes_is_not_praised_where_the_label_has_none():
    prose = seetune.Answer("", "", 1, "Where?", "none", "Cells.", {"box_f1": 1.0, "stop_rate": 1.0}, boxes=[])
    said = templates().get_template("gallery.html.jinja").module.said("base", prose, Gallery("boxes", "box_f1", []))
    assert ("Base, no box, like the label" in said, "good" in said) == (True, False)


@pytest.mark.parametrize(("stage", "wanted"), [("dpo", "the chosen answer"), ("kto", "the good answers")])
def test_a_measure_is_named_as_its_own_stage_names_it(stage, wanted):
    measured = dict.fromkeys(STAGES[stage].measure_labels, 0.5)
    assert score_table(seetune.EvalResult(measured, {}, [], [])).rows[0][0] == f"Reward of {wanted}"


def test_pictures_of_pages_videos_and_deep_files(tmp_path):
    for name in ("a.pdf", "a.tif"):
        pages = [Image.new("RGB", (60, 40), colour) for colour in COLOURS.values()]
        pages[0].save(tmp_path / name, save_all=True, append_images=pages[1:])
        for listed in (1, 3):  # as a video, and as an image with its pages
            made = thumbnails_of_files([str(tmp_path / name)] * listed, MediaSettings())
            pixels = [decoded(one).getpixel((5, 5)) for one in made]
            assert [pixel.index(max(pixel)) for pixel in pixels] == [0, 1, 2]
    frames = thumbnails_of_files([str(toys.clip(tmp_path / "a.mp4", 25))], MediaSettings())
    assert (len(set(frames)), decoded(frames[0]).size) == (3, (84, 56))
    Image.new("I;16", (8, 8), 500).save(tmp_path / "deep.png")
    (deep,) = thumbnails_of_files([str(tmp_path / "deep.png")], MediaSettings(pixel_range=[0, 1000]))
    assert decoded(deep).getpixel((4, 4))[0] == pytest.approx(127, abs=2)


@pytest.mark.full
def test_a_run_without_held_out_rows_is_evaluated_on_a_named_file(tab, job, tmp_path):
    rows = swatches(tmp_path, "rgb")
    run = seetune.train(job(rows=rows, max_steps=1, max_new_tokens=2)).output_dir
    (tmp_path / "bad.jsonl").write_text("{}\n")
    write_rows(tmp_path / "-a, ${b}.jsonl", rows[:2])
    with showing(tmp_path, "--allow", os.environ[shared.FOLDER]) as ui:
        page = tab(ui.url("answers", run=run))
        field = page.get_by_label("A file or folder with labelled rows")
        expect(page.get_by_text("This run has held no rows out")).to_be_visible()
        for name, said in (("none.jsonl", "There is no file or folder none.jsonl"), ("bad.jsonl", "eval has failed")):
            field.fill(name)
            field.press("Enter")
            expect(page.get_by_text(said)).to_be_visible()
        page.reload()
        expect(page.locator("#not-done .error")).to_contain_text(detached.commands_in(run)[0].failure().split("`")[0])
        field.fill("-a, ${b}.jsonl")
        field.press("Enter")
        expect(page.locator("#rows article")).to_have_count(2)
        expect(page.locator("#warned .warning")).to_contain_text(["The model was trained on 2 of these rows"])
        expect(page.locator("#warned .warning").first).to_be_hidden()
        assert page.locator(".scores").first.bounding_box()["y"] < page.locator("#warned").bounding_box()["y"]
        expect(page.locator("#not-done")).to_have_count(0)


@pytest.mark.full
def test_an_audit_is_stopped_and_started_again(tab, ui, home, trained):
    run = shutil.copytree(trained, home / "copies/audited")
    page = tab(ui.url("answers-suspects", run=run))
    page.get_by_role("button", name="Audit the labels").click()
    expect(page.locator("#at-work")).to_contain_text("Auditing the labels")
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_text("seetune audit was stopped.")).to_be_visible()
    page.get_by_role("button", name="Audit the labels").click()
    expect(page.get_by_text("Page 1 of 2")).to_be_visible()
    assert colours_in(page) == [one["label"] for one in json_of(run, "audit.json")["suspects"][:24]]


@pytest.mark.full
def test_an_export_is_listed_with_its_serving_commands_and_never_replaced(tab, ui, home):
    run = copy_of(home, "exported")
    page = tab(ui.url("answers-export", run=run))
    field, button = page.get_by_label("New folder"), page.get_by_role("button", name="Export")
    expect(field).to_have_value("copies/exported-export")
    button.click()
    expect(page.locator("#exports")).to_contain_text("seetune serve copies/exported-export")
    assert (home / "copies/exported-export/seetune_export.json").is_file()
    size = sum(path.stat().st_size for path in (home / "copies/exported-export").iterdir())
    expect(page.locator("#exports summary")).to_contain_text(f"{size / 2**30:.3g} GB")
    expect(field).to_have_value("copies/exported-export-2")
    for taken in ("copies/exported-export", "rows.jsonl", "."):
        field.fill(taken)
        button.click()
        expect(page.locator("output")).to_contain_text(f"{taken} is taken")
    shutil.rmtree(home / "copies/exported-export")
    page.reload()
    expect(page.locator("#exports .badge")).to_have_text("No longer there")


@pytest.mark.full
def test_a_servers_scores_stand_beside_the_runs(tab, ui, home, trained):
    run = shutil.copytree(trained, home / "copies/served")
    with StandIn(lambda _: completion(MARKUP)) as server:
        seetune.eval(run, endpoint=server.url, loss=False)
    page = tab(ui.url("answers", run=run))
    page.get_by_text("Answers that differ: 9").click()
    expect(page.get_by_role("cell", name=MARKUP)).to_have_count(9)


@pytest.mark.full
@pytest.mark.parametrize(
    ("stage", "metric", "cards", "of_suspects"),
    [
        ("pt", "Perplexity", 0, "plain texts, which have no labels"),
        ("grpo", "Reward", 4, "from rewards and not from labels"),
        ("dpo", "Loss", 4, "Audit the labels"),
        ("kto", "Loss", 2, "Audit the labels"),
    ],
)
def test_each_stage_shows_what_it_has(tab, ui, home, job, stage, metric, cards, of_suspects):
    rows = {
        "pt": lambda n: {"text": f"Text number {n}."},
        "grpo": lambda n: {"prompt": f"Q{n}", "solution": "A"},
        "dpo": lambda n: {"prompt": f"Q{n}", "chosen": "A", "rejected": "B"},
        "kto": lambda n: chat(f"Q{n}", "AB"[n % 2], kto_tag=n % 2 == 0),
    }[stage]
    (reward := home / "reward.py").write_text("def ids(completion_ids, **_): return list(map(sum, completion_ids))")
    own = {"reward_funcs": f"{reward}:ids", "num_generations": 2, "max_completion_length": 2} if stage == "grpo" else {}
    own |= {} if stage == "pt" else {"max_new_tokens": 2}
    settings = job(rows=list(map(rows, range(4))), stage=stage, max_steps=1, output_dir=home / stage, **own)
    seetune.eval(seetune.train(settings).output_dir, eval_dataset=settings["dataset"])
    page = tab(ui.url("answers", run=stage))
    expect(page.get_by_role("cell", name=metric, exact=True)).to_be_visible()
    expect(page.locator("#results .loading")).to_have_count(0)
    assert (page.locator("#rows .base").count(), page.locator(".notice").count()) == (cards, 0)
    page.get_by_role("link", name="Suspect labels").click()
    expect(page.get_by_text(of_suspects)).to_be_visible()


@pytest.mark.full
@pytest.mark.parametrize("kind", ["boxes", "json"])
def test_each_model_has_its_own_boxes_and_fields(tab, ui, home, checkpoint, kind):
    """The base has learned to answer red, and the tuned model blue."""
    places, folder, model = {"red": [12, 8, 60, 40], "blue": [60, 40, 108, 72]}, home / kind, checkpoint("smolvlm")
    folder.mkdir()
    picture = Image.new("RGB", (120, 80), "white")
    ImageDraw.Draw(picture).rectangle(places["blue"], "blue")
    picture.save(folder / "a.png")
    for colour, place in places.items():
        boxes = {"answer": "<object-list>", "objects": {"ref": [colour], "bbox": [place]}}
        label = boxes if kind == "boxes" else {"answer": json.dumps({"c": colour, "n": "<i>"})}
        data = write_rows(folder / f"{colour}.jsonl", [{"image": "a.png", "question": "<image>What?"} | label])
        lesson = {"learning_rate": 1e-2, "max_steps": 80, "max_new_tokens": 40, "image_size": 32, "use_cpu": True}
        settings = lesson | modes("full", "full", "full") | {"save_strategy": "no", "plot_loss": False}
        model = seetune.train(settings, model_name_or_path=model, dataset=data, output_dir=folder / colour).output_dir
    seetune.eval(model, eval_dataset=data)
    card = tab(ui.url("answers", run=model)).locator("#row-1")
    expect(card).to_be_visible()
    if kind == "json":
        header, *fields = cells(card.locator(".fields"))
        assert header[:4] == ["Field", "Label", "Base", "Tuned"]
        assert fields == [["c", "blue", "red", "blue", "✓"], ["n", "<i>", "<i> ✓", "<i>", "✓"]]
        return
    for shown, colour in zip(card.locator(".picture").all(), places, strict=True):
        width = shown.bounding_box()["width"]
        for outline, wanted in (("found", colour), ("true", "blue")):
            box = shown.locator(f"g.{outline} rect").last.evaluate(
                "one => { const b = one.getBBox(); return [b.x, b.y, b.x + b.width, b.y + b.height] }"
            )
            assert [value * 120 / width for value in box] == pytest.approx(places[wanted], abs=0.5)
