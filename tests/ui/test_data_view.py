"""The Data view in a browser, against what `show` and `check` say of the same rows."""

import re
import shutil
import threading
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml
from browsing import MARKUP, set_draft, showing
from playwright.sync_api import expect
from toys import chat, clip, noise, write_rows

import seetune

IN_A_NAME = MARKUP.replace("/", "")
BOX = {"ref": [MARKUP], "bbox": [[30, 20, 150, 100]]}


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("qwen2_5_vl")


@pytest.fixture(scope="module")
def ui(tmp_path_factory, model):
    home = tmp_path_factory.mktemp("home")
    noise(home / "a.png", 300, 200)
    with showing(home, "--allow", model.parent) as ui:
        yield ui


@pytest.fixture
def opened(ui, tab, model):
    def page_with(server=ui, **settings):
        page = tab(server.url("data"))
        set_draft(page, model_name_or_path=model, **settings)
        return page

    return page_with


def expect_whole(page, rows):
    expect(page.locator(".data-verdict")).to_be_visible()
    expect(page.locator("#heading")).to_contain_text(re.compile(rf"All rows\s+{rows:,} rows?"))


def settings_in(page):
    return yaml.safe_load(page.evaluate("async () => { await draft.settled; return draft.text }"))


def test_rows_are_shown_as_the_model_gets_them(ui, opened, model):
    clip(ui.folder / "a.mp4", 40)
    rows = [chat("<image>Find <ref-object>", "<bbox>", images=["a.png"], objects=BOX), chat(MARKUP, MARKUP)]
    file = write_rows(ui.folder / "seen.jsonl", [*rows, chat("<video>Q", "A", videos=["a.mp4"])])
    settings = {"image_max_pixels": 10_000}
    page = opened(dataset=file.name, **settings)
    expect_whole(page, 3)
    shown = list(seetune.show(model_name_or_path=model, dataset=file, **settings))
    for card, row in zip(page.locator("article").all(), shown, strict=True):
        assert card.locator("mark").all_text_contents() == [text for text, learned in row.spans if learned]
        counts = [f"{len(row.labels)} tokens", f"{sum(label >= 0 for label in row.labels)} learned"]
        assert card.locator(".data-counts span").all_text_contents()[:2] == counts
    boxed, plain, video = page.locator("article").all()
    _, down, across = shown[0].image_grid_thw[0]
    assert boxed.locator("img").evaluate("img => [img.naturalWidth, img.naturalHeight]") == [14 * across, 14 * down]
    expect(boxed).to_contain_text(f"{14 * across} × {14 * down} from 300 × 200")
    expect(boxed.locator(".chip")).to_have_text(f"{down * across // 4} media tokens")
    drawn = [float(boxed.locator("rect").last.get_attribute(name)[:-1]) for name in ("x", "y", "width", "height")]
    assert drawn == pytest.approx([10, 10, 40, 40], abs=1)
    assert plain.locator("pre").text_content() == shown[1].text
    expect(video.locator("img")).to_have_count(3)
    expect(video).to_contain_text(f"{2 * shown[2].video_grid_thw[0][0]} frames")
    page.get_by_role("link", name="Next: train").click()
    expect(page.locator(".top [aria-current]")).to_have_text("Train")


def test_each_problem_leads_to_its_rows_and_the_address_holds_the_place(ui, opened, model):
    whole = noise(ui.folder / "cut.jpg", 200, 200).read_bytes()
    (ui.folder / "cut.jpg").write_bytes(whole[: len(whole) // 2])
    rows = [
        chat(f"<image>Q{n}", MARKUP, images=["gone.png"]) if n % 3 == 2 else chat(f"Q{n}", "A") for n in range(1, 46)
    ]
    file = write_rows(ui.folder / "faulty.jsonl", [*rows, rows[0], chat("<image>Q", "A", images=["cut.jpg"])])
    page = opened(dataset=file.name, val_size=4)
    expect_whole(page, 47)
    result = seetune.check(model_name_or_path=model, dataset=file, val_size=4)
    kinds = Counter((problem.severity.title(), problem.kind.replace("_", " ")) for problem in result.problems)
    assert sorted(kinds.values()) == [1, 1, 15]
    listed = sorted(kinds, key=lambda kind: (kind[0], -kinds[kind]))
    expect(page.locator("#check-problems a")).to_have_text([f"{a} {b}{kinds[a, b]}" for a, b in listed])
    expect(page.locator("#check-state .notice")).to_have_text(result.refusal)
    held_out = result.datasets[0].held_out
    counts = [47, result.rows_kept - held_out, held_out, 16]
    expect(page.locator("#check-accounts b")).to_have_text(list(map(str, counts)))

    titles = page.locator("article h3")
    page.get_by_role("link", name="missing media").click()
    expect(titles).to_have_text([f"faulty.jsonl row {n}" for n in range(2, 36, 3)])
    page.get_by_role("link", name="Next →").click()
    for again in (lambda: None, page.reload):
        again()
        expect(titles).to_have_text([f"faulty.jsonl row {n}" for n in (38, 41, 44)])
    expect(page.locator("article .notice.error").first).to_contain_text("'gone.png' was not found")
    expect(page.locator("article dd").first).to_contain_text("<image>Q38")
    page.go_back()
    expect(titles).to_have_count(12)
    page.get_by_role("link", name=listed[1][1]).click()
    expect(page.locator("article header")).to_have_text([re.compile(r"faulty.jsonl row 47\s+Cannot be used")])
    page.get_by_role("link", name="Held out").click()
    expect(page.locator("article .badge")).to_have_text(["Held out"] * held_out)
    page.get_by_label("Go to row").fill("31")
    page.keyboard.press("Enter")
    expect(page.locator(".asked h3")).to_have_text("faulty.jsonl row 31")
    expect(page.locator(".asked")).to_be_in_viewport()

    page.get_by_label("Rows with an error").select_option("skip")
    expect(page.get_by_text("ready to train on")).to_be_visible()
    (ui.folder / "cut.jpg").write_bytes(whole)
    page.get_by_role("button", name="Check again").click()
    expect(page.locator("#check-accounts b").last).to_have_text("15")
    write_rows(file, rows[:10])
    page.reload()
    expect_whole(page, 10)


def test_a_table_of_unknown_fields_is_chosen_by_keyboard_and_mapped(ui, opened, tmp_path):
    name = f"第一批, a@b #1 {IN_A_NAME}.csv"
    folder = noise(ui.folder / "tables" / "b.png", 56, 56).parent
    (folder / name).write_text("pic,q,a,<i>note\nb.png,Which?,This,x\nb.png,And?,That,y\n")
    (folder / ".hidden.csv").touch()
    (folder / "outside").symlink_to(tmp_path)
    page = opened()
    page.get_by_role("button", name="Browse…").first.press("Enter")
    page.keyboard.type("TABL")
    page.keyboard.press("Enter")
    expect(page.locator(".entries > *")).to_have_text([name, "outside (a link that leads outside)", "1 picture"])
    page.locator(".entries button").last.click()
    expect(page.locator("#data-browser .notice")).to_contain_text(f"--allow {tmp_path}")
    page.keyboard.press("ArrowDown")
    expect(page.locator(".entries button").first).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_text("None of the first rows can be read")).to_be_visible()
    for field, use in {"pic": "The picture", "q": "The question", "a": "The answer", "<i>note": "Leave it out"}.items():
        page.get_by_label(f"Read {field} as").select_option(label=use)
    expect(page.locator("article mark")).to_have_text(["This<|im_end|>", "That<|im_end|>"])
    expect(page.locator("article img")).to_have_count(2)
    settings = settings_in(page)
    assert settings["dataset"] == [f"tables/{name}"]
    assert settings["columns"] == {"images": "pic", "prompt": "q", "response": "a"}
    assert settings["ignore_columns"] == ["<i>note"]
    page.get_by_role("button", name="Undo all choices").click()
    expect(page.get_by_label("Read q as")).to_have_value("")
    assert settings_in(page).keys() == {"model_name_or_path", "dataset"}

    set_draft(page, model_name_or_path=settings["model_name_or_path"], dataset=f"tables/{name}")
    expect(page.get_by_text("A comma separates data sets")).to_be_visible()
    for route, parameter in (("data-folder", "folder"), ("data-pick", "path")):
        assert ui.request(route, {parameter: "tables/outside"})[0] == 403


def test_a_labelled_folder_is_one_click_away_and_two_tabs_keep_their_own(ui, opened):
    for name in ("cat/1.png", "cat/2.png", "dog/1.png"):
        noise(ui.folder / "pets" / name, 56, 56 + len(name))
    write_rows(ui.folder / "other.jsonl", [chat("Q", "A")])
    page, other = opened(), opened(dataset="other.jsonl", val_size=0.5)
    page.locator(".data-nearby").get_by_role("button", name="pets").click()
    expect_whole(page, 3)
    expect(page.locator("article h3")).to_have_text(["1 cat/1.png", "2 dog/1.png", "3 cat/2.png"])
    page.get_by_label("Question for every picture").fill("Which pet?")
    page.keyboard.press("Enter")
    expect(page.locator("article pre")).to_contain_text(["Which pet?"] * 3)
    expect(other.locator("#data-rows .notice")).to_contain_text("holds out all 1 usable rows")
    expect(other.locator("article mark")).to_have_text(["A<|im_end|>"])


def test_a_held_out_share_gives_way_to_the_datas_own_split(ui, opened):
    (ui.folder / "split").mkdir()
    for name, rows in (("train", 10), ("val", 3)):
        write_rows(ui.folder / "split" / f"{name}.jsonl", [chat(f"{name} {n}", "A") for n in range(rows)])
    page = opened(dataset="split", val_size=0.1)
    expect(page.locator("#check-accounts b")).to_have_text(["10", "9", "1", "0"])
    page.get_by_role("button", name="Use that split").click()
    expect(page.locator("#check-accounts b")).to_have_text(["13", "10", "3", "0"])
    expect(page.get_by_role("button", name="Use that split")).to_have_count(0)


def test_an_opened_file_runs_no_code_and_may_be_ms_swifts(ui, tab, model):
    (ui.folder / "reward.py").write_text(
        "open('ran', 'w')\ndef score(completions, **_): return [0] * len(completions)\n"
    )
    write_rows(ui.folder / "prompts.jsonl", [{"prompt": "Q", "solution": "0"}])
    own = {"model_name_or_path": str(model), "stage": "grpo", "reward_funcs": "reward.py:score"}
    swifts = {"model": str(model), "rlhf_type": "grpo", "reward_funcs": "score", "external_plugins": "reward.py"}
    for settings in (own, swifts):
        (ui.folder / "theirs.yaml").write_text(yaml.safe_dump(settings | {"dataset": "prompts.jsonl"}))
        page = tab(ui.url("train", **{"from": "theirs.yaml"}))
        page.get_by_role("link", name="Data", exact=True).click()
        expect_whole(page, 1)
        expect(page.get_by_text("does not run your reward code")).to_be_visible()
        assert not (ui.folder / "ran").exists()


@pytest.fixture
def slow_picture(ui):
    """The address of a picture that is sent only once the event is set."""
    free = threading.Event()

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            free.wait()
            super().do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=ui.folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/a.png", free
        free.set()
        server.shutdown()


def with_a_slow_row(ui, opened, url):
    rows = [chat(f"Q{n}", "A") for n in range(1, 700)]
    write_rows(ui.folder / "long.jsonl", [*rows, chat("<image>Q", "A", images=[url])])
    page = opened(dataset="long.jsonl", allow_media_hosts="127.0.0.1")
    expect(page.locator("#heading h2")).to_have_text("The first rows")
    return page


def test_the_first_rows_come_before_the_whole_set_is_read(ui, opened, slow_picture):
    url, free = slow_picture
    page = with_a_slow_row(ui, opened, url)
    page.get_by_role("link", name="Next →").click()
    expect(page.locator("article h3")).to_have_text([f"long.jsonl row {n}" for n in range(13, 25)])
    expect(page.locator("#check-state")).to_contain_text("Reading the rows")
    page.get_by_label("Go to row").fill("700")
    page.keyboard.press("Enter")
    expect(page.get_by_text("as soon as the whole set is read")).to_be_visible()
    free.set()
    expect(page.locator(".asked img")).to_be_visible()
    expect_whole(page, 700)
    stage = page.locator("#data-check [data-stage]").get_attribute("data-stage")
    assert stage in ui.request("data-check", {"draft": page.evaluate("draft.text") + "learning_rate: 1\n"})[1]


@pytest.mark.full
def test_other_data_ends_a_check_that_hangs(ui, opened, slow_picture):
    page = with_a_slow_row(ui, opened, slow_picture[0])
    page.get_by_label("Data file or folder", exact=True).fill(write_rows(ui.folder / "b.jsonl", [chat("Q", "A")]).name)
    page.keyboard.press("Enter")
    expect_whole(page, 1)


@pytest.mark.parametrize(
    ("settings", "row", "learned", "words"),
    [
        ({"stage": "dpo"}, {"prompt": "Q", "chosen": "A", "rejected": "B"}, "AB", "Chosen.*Rejected"),
        ({"stage": "kto"}, chat("Q", "A", kto_tag=False), "A", "Bad answer"),
        ({"stage": "grpo", "reward_funcs": "accuracy"}, {"prompt": "Q", "solution": "0"}, "", "for the rewards0"),
        ({"stage": "pt"}, {"text": "Plain"}, "l", "learned"),
    ],
    ids=["dpo", "kto", "grpo", "pt"],
)
def test_each_kind_of_row_is_shown(ui, opened, settings, row, learned, words):
    page = opened(dataset=write_rows(ui.folder / f"{settings['stage']}.jsonl", [row]).name, **settings)
    expect_whole(page, 1)
    expect(page.locator("article")).to_contain_text(re.compile(words, re.DOTALL))
    assert "".join(text[0] for text in page.locator("article mark").all_text_contents()) == learned


@pytest.mark.full
def test_a_published_set_is_shown_again_after_a_restart(opened, tmp_path, data_folder, model):
    shutil.copytree(data_folder / "vqa-rad", tmp_path / "vqa-rad")
    with showing(tmp_path, "--allow", model.parent) as first:
        page = opened(first, dataset="vqa-rad/trainset.json")
        expect(page.locator(".data-fields summary")).to_contain_text("Not read: qid, image_organ")
        page.get_by_label("Go to row").fill("40")
        page.keyboard.press("Enter")
        expect(page.locator(".asked img")).to_be_visible()
    with showing(tmp_path, "--allow", model.parent, port=first.port, env={"SEETUNE_UI_TOKEN": first.token}):
        page.reload()
        expect(page.locator(".asked h3")).to_have_text("trainset.json row 40")


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen_vl", "smolvlm", "gemma3"])
def test_each_picture_is_one_chip_in_other_families(ui, tab, checkpoint, family):
    file = write_rows(ui.folder / "two.jsonl", [chat("<image>and<image>Q", "A", images=["a.png", "a.png"])])
    page = tab(ui.url("data"))
    set_draft(page, model_name_or_path=checkpoint(family), dataset=file.name)
    expect_whole(page, 1)
    chips = [int(text.split()[0].replace(",", "")) for text in page.locator(".chip").all_text_contents()]
    (row,) = seetune.show(model_name_or_path=checkpoint(family), dataset=file)
    specials = Counter(token for token in row.input_ids if token >= 256)  # a toy's other tokens are bytes
    assert chips == [specials.most_common(1)[0][1] // 2] * 2
    expect(page.locator("article pre")).to_contain_text("and")


def test_other_data_loses_the_mapping(ui):
    text = "dataset: old.csv\ncolumns: {prompt: q}\nignore_columns: [note]\n"
    answers = {name: ui.request("data-pick", {"draft": text}, path=name)[1] for name in ("old.csv", "new.csv")}
    assert {name: answer.count("columns: ") for name, answer in answers.items()} == {"old.csv": 2, "new.csv": 0}


@pytest.mark.full
def test_a_picture_that_only_decoding_finds_damaged_stops_the_start(ui, opened):
    whole = noise(ui.folder / "cut.jpg", 300, 200).read_bytes()
    (ui.folder / "cut.jpg").write_bytes(whole[: len(whole) // 2])
    write_rows(ui.folder / "cut.jsonl", [chat("<image>Q", "A", images=[name]) for name in ("a.png", "cut.jpg")])
    page = opened(dataset="cut.jsonl", output_dir="never")
    expect(page.locator(".data-verdict")).to_have_text("Training would fail on this data.")
    page.get_by_role("link", name="Next: train").click()
    expect(page.locator("#said-dataset")).to_contain_text("cannot be opened, so the run would fail")
    with page.expect_response(re.compile("train-start")):
        page.get_by_role("button", name="Start training").click()
    assert not (ui.folder / "never").exists()
    page.get_by_role("link", name="See the rows").click()
    expect(page.locator("article")).to_contain_text("cut.jsonl row 2")
