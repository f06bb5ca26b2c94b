"""The Train view, in a browser: its fields and YAML, the places of refusals, the estimate, and starting runs."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
import yaml
from browsing import MARKUP, set_draft, showing
from playwright.sync_api import expect
from served import until
from toys import chat, noise, write_rows

import seetune
from seetune.config.dialects.arguments import merge
from seetune.config.dialects.llamafactory import resolve
from seetune.core.folders import Folders
from seetune.server.ui import detached
from seetune.server.ui.draft import settings_of

TESTS = Path(__file__).parents[1]
TOKEN = "hf_" + "x" * 34


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("qwen2_5_vl")


def fill_folder(folder):
    for split in ("train", "val"):
        for number in range(4):
            noise(folder / "pets" / split / ("cat", "dog")[number % 2] / f"{split}{number}.png", 56, 56)
    write_rows(folder / "rows.jsonl", [chat(f"Q{number}", "A") for number in range(6)])
    return folder


@pytest.fixture(scope="module")
def ui(tmp_path_factory, model):
    with showing(fill_folder(tmp_path_factory.mktemp("home")), "--allow", model, env={"HF_HUB_OFFLINE": "1"}) as ui:
        yield ui


@pytest.fixture
def drafting(tab, ui, model):
    """Opens the view with a toy's settings and the given ones."""

    def opened(on=ui, **settings):
        page = tab(on.url("train"))
        set_draft(page, **{"model_name_or_path": model, "dataset": "rows.jsonl", "use_cpu": True} | settings)
        return page

    return opened


def editor(page):
    return page.get_by_role("textbox", name="YAML Any other")


def enter(page, label, value):
    page.get_by_label(label, exact=True).fill(value)
    page.keyboard.press("Enter")


def expect_refused(control, words):
    expect(control).to_have_attribute("aria-invalid", "true")
    said = control.get_attribute("aria-describedby").split()[-1]
    expect(control.page.locator(f"#{said}")).to_contain_text(words)


def start(page, ui):
    """Returns the run that the page goes to."""
    page.get_by_role("button", name="Start training").dblclick()
    page.wait_for_url("**/runs?*")
    return ui.folder / parse_qs(urlsplit(page.url).query)["run"][0]


def answers_of(ui, route, form, **parameters):
    """Asks again for as long as the answer says so."""
    answers = []
    while not answers or "data-again" in answers[-1]:
        answers.append(ui.request(route, form, **parameters)[1])
    return answers


def ended(run):
    until(lambda: not detached.commands_in(run)[-1].is_running)
    return detached.commands_in(run)[-1]


def test_fields_and_yaml_follow_each_other_and_outlast_a_reload(tab, ui):
    page = tab(ui.url("train"))
    expect(page.get_by_text("Choose the data to train on.")).to_be_visible()
    expect(page.locator("[aria-invalid=true]")).to_have_count(0)
    expect(page.get_by_label("Epochs")).to_have_attribute("placeholder", "3")
    editor(page).fill(f"# {MARKUP}\nLearning-Rate: 2e-4  # mine\nmodel_name_or_path: m\nfinetuning_type: full\n")
    expect(page.get_by_label("Learning rate")).to_have_value("2e-4")
    expect(page.get_by_label("Language model").locator(":checked")).to_have_text("Full (default)")
    enter(page, "Learning rate", "3e-4")
    enter(page, "Data file or folder", "1e3")
    page.get_by_label("Vision encoder").select_option("LoRA")
    lines = 'learning_rate: 3e-4  # mine\nmodel_name_or_path: m\ndataset: "1e3"\nfinetuning_type: full\n'
    expect(editor(page)).to_have_value(f"# {MARKUP}\n{lines}train_vision: lora\n")
    page.reload()
    expect_refused(page.get_by_label("Data file or folder", exact=True), "'1e3' is neither a file")
    expect(page.get_by_label("Vision encoder")).to_have_value("lora")


def test_each_refusal_stands_at_its_field_or_line(drafting, ui):
    page = drafting()
    editor(page).fill(f"model_name_or_path: m\nlora_rnak: 4\nmax_steps: >-\n  {MARKUP}\ndataset: rows.jsonl\n")
    expect_refused(page.get_by_label("Or steps"), "<script>window.ran=1</script>")
    expect_refused(editor(page), "Line 2Unknown key 'lora_rnak'. Did you mean 'lora_rank'?")
    expect(page.locator("#train-lines .refused")).to_have_text(["lora_rnak: 4", "max_steps: >-"])
    page.get_by_role("button", name="Start training").click()
    expect(page.get_by_label("Or steps")).to_be_focused()
    for text, line in (
        ("a: 1\nb: 'open\nc: 2\n", "b: 'open"),
        ("a: 1\nb: 2\na: 3\n", "a: 3"),
        ("a: 1\n b: 2", " b: 2"),
    ):
        editor(page).fill(text)
        expect(page.locator("#said-yaml")).to_contain_text(f"Line {text.splitlines().index(line) + 1}The YAML is not")
        expect(page.locator("#train-lines .refused")).to_have_text([line])
    editor(page).fill("model_name_or_path: m\ndataset: rows.jsonl\ntrain_language: frozen\n")
    expect_refused(page.get_by_label("Language model"), "nothing would train")
    expect(editor(page)).to_have_attribute("aria-invalid", "false")
    editor(page).fill("model_name_or_path: m\ndataset: rows.jsonl\noutput_dir: ../outside\n")
    page.get_by_role("button", name="Start training").click()
    expect_refused(page.get_by_label("Run folder"), "--allow")
    assert not (ui.folder.parent / "outside").exists()


def test_the_first_draft_says_what_it_would_hide(tab, ui, model):
    page = tab(ui.url("train"))
    enter(page, "Model", str(model))
    enter(page, "Data file or folder", "pets")
    expect(page.get_by_label("Run folder")).to_have_attribute("placeholder", "saves/pets")
    page.get_by_role("button", name="Use that split").click()
    expect(page.get_by_label("Held-out share")).to_have_attribute("placeholder", "the evaluation data")
    for key in ("learning_rate", "image_max_pixels"):
        page.locator(f"#said-{key}").get_by_role("button", name="Use the default").click()
    expect(page.locator(".train-said .warning")).to_have_count(0)
    assert settings_of(editor(page).input_value()).keys() == {"model_name_or_path", "dataset", "warmup_steps"}


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        (f"hf_hub_token: {TOKEN}", "${oc.env:HF_TOKEN}"),
        (f"Swanlab-API-Key: {TOKEN}", "${oc.env:SWANLAB_API_KEY}"),
        (f"ms_hub_token: ${{oc.env:UNSET,{TOKEN}}}", "${oc.env:MODELSCOPE_API_TOKEN}"),
        (f"ENV: {{WANDB_API_KEY: {TOKEN}}}", "${oc.env:WANDB_API_KEY}"),
        (f"# hub_token: {TOKEN}", "HF_TOKEN"),
    ],
)
def test_no_secret_is_stored_or_repeated(ui, model, line, advice):
    draft = f"model_name_or_path: {model}\ndataset: rows.jsonl\noutput_dir: secret\n{line}\n"
    _, answer = ui.request("train-start", {"draft": draft})
    assert (advice in answer, "Line 4" in answer, TOKEN in answer) == (True, True, False)
    assert not (ui.folder / "secret").exists()


def test_a_file_is_opened_once_and_never_changed(tab, ui):
    name = f"{MARKUP.replace('/', '')}.yaml"
    text = (TESTS.parent / "examples/receipts.yaml").read_text()
    (ui.folder / name).write_text(text, "utf-8-sig", newline="\r\n")
    (ui.folder / "yolo.yaml").write_text("names: [cat]\n")
    before, page = (ui.folder / name).read_bytes(), tab(ui.url("train"))
    page.get_by_text("Open…").click()
    expect(page.locator(".train-open li")).to_have_text([name])
    page.get_by_role("link", name=name).click()
    expect(editor(page)).to_have_value(text)
    expect_refused(page.get_by_label("Data file or folder", exact=True), "is neither a file")
    enter(page, "Epochs", "5")
    expect(editor(page)).to_have_value(edited := text.replace("epochs: 2", "epochs: 5"))
    page.reload()
    expect(editor(page)).to_have_value(edited)
    (ui.folder / "link.yaml").symlink_to(TESTS.parent / "examples/receipts.yaml")
    for path, words in (("link.yaml", "is outside"), ("rows.jsonl", "is neither"), ("pets", "is neither")):
        page.goto(ui.url("train", **{"from": path}))
        expect(page.get_by_text(words).first).to_be_visible()
        expect(editor(page)).to_have_value(edited)
    assert (ui.folder / name).read_bytes() == before


@pytest.mark.parametrize("stored", ["format1/finished", "format2/finished"])
def test_a_stored_run_opens_with_its_own_settings(tab, ui, stored):
    run = shutil.copytree(TESTS / stored, ui.folder / stored)
    page = tab(ui.url("train", **{"from": stored}))
    expect(page.get_by_label("Model", exact=True)).not_to_have_value("")
    draft = settings_of(editor(page).input_value())
    again, then = (resolve(one, find_data=False)[0].flat() for one in (draft, merge(run / "seetune_config.yaml", {})))
    assert {key for key in then if then[key] != again[key]} == {"output_dir"}
    assert len(draft) < 30


def test_a_folder_is_not_trusted_with_code_or_variables(tab, ui):
    (run := ui.folder / "theirs").mkdir()
    reaching = {"custom_metric": "m.py:f", "reward_funcs": ["r.py:f"], "allow_media_hosts": ["*"]}
    (run / "seetune_config.yaml").write_text(yaml.safe_dump({"prompt": "${oc.env:HOME}", "seed": 3} | reaching))
    page = tab(ui.url("train", **{"from": "theirs"}))
    expect(page.locator("#train-lines")).to_contain_text("# custom_metric: m.py:f")
    assert settings_of(editor(page).input_value()) == {"prompt": "${oc.env:HOME}", "seed": 3}
    (run / "seetune_config.yaml").unlink()
    draft = "seed: 4\nhf_hub_token: ${oc.env:HOME}\nprompt: a ${oc.env:HOME}\npush_to_hub: true\nunknown: 1\n"
    detached.start(Folders(ui.folder), run, ["train"], draft)
    page.goto(ui.url("train", **{"from": "theirs"}))
    expect(page.locator("#train-lines")).to_contain_text("# push_to_hub: true")
    assert settings_of(editor(page).input_value()) == {"seed": 4, "unknown": 1}
    ended(run)


def test_the_estimate_is_the_commands_and_offers_what_fits(drafting, ui, model):
    settings = {"model_name_or_path": model, "dataset": ui.folder / "rows.jsonl", "use_cpu": True}
    full = seetune.estimate(settings, finetuning_type="full", max_steps=7)
    lora = seetune.estimate(settings)
    (ui.folder / "metric.py").write_text("open('metric-ran', 'w')\ndef score(answer, label): return 1\n")
    budget = (full.least_bytes + lora.least_bytes) / 2 / 2**30
    page = drafting(finetuning_type="full", memory_budget=budget, max_steps=7, custom_metric="metric.py:score")
    panel = page.get_by_role("region", name="Memory")
    expect(panel.get_by_role("heading")).to_have_text("It does not fit")
    expect(panel.locator("dd")).to_contain_text([f"{full.trainable_parameters:,}", "7"])
    expect(panel.get_by_role("button", name="offload")).to_have_count(0)
    panel.get_by_role("button", name="train_language: lora").first.click()
    expect(panel.get_by_role("heading")).to_have_text("It fits")
    expect(panel.locator("dd").first).to_contain_text(f"{lora.trainable_parameters:,}")
    expect(page.get_by_label("Language model")).to_have_value("lora")
    assert not (ui.folder / "metric-ran").exists()
    write_rows(ui.folder / "bad.jsonl", [chat("Q", "A"), chat("<image>", "A", images=["gone.png"])])
    enter(page, "Data file or folder", "bad.jsonl")
    expect_refused(page.get_by_label("Data file or folder", exact=True), "gone.png")


def test_a_small_set_is_offered_more_steps(drafting):
    page = drafting()
    expect(page.locator("#said-num_train_epochs")).to_contain_text("only 3 steps")
    page.get_by_role("button", name="Train for 100 steps").click()
    expect(page.get_by_role("region", name="Memory").locator("dd").nth(1)).to_have_text("100")
    expect(page.locator("#said-num_train_epochs")).to_be_empty()


@pytest.mark.full
def test_a_large_set_is_first_estimated_from_its_start(ui, model):
    write_rows(ui.folder / "large.jsonl", [chat(f"Q{number}", "A") for number in range(12_000)])
    draft = f"model_name_or_path: {model}\ndataset: large.jsonl\nuse_cpu: true\n"
    answers = answers_of(ui, "train-estimate", {"draft": draft})
    assert any("first 1,000 rows" in answer and "It fits" in answer for answer in answers)
    assert ("<dd>4,500</dd>" in answers[-1], "first 1,000 rows" in answers[-1]) == (True, False)


@pytest.mark.full
def test_a_run_starts_once_outlives_the_server_and_equals_the_commands(drafting, model, tmp_path, monkeypatch):
    with showing(fill_folder(tmp_path), "--allow", model, ends_runs=False) as own:
        page, other = (drafting(own, dataset="pets", max_steps=3, plot_loss=False) for _ in range(2))
        expect(other.get_by_label("Run folder")).to_have_attribute("placeholder", "saves/pets")
        form = {"draft": editor(page).input_value()}
        with ThreadPoolExecutor() as pool:
            answers = pool.map(lambda tab: answers_of(own, "train-start", form, tab=tab)[-1], "abc")
        assert all('run=saves%2Fpets"' in answer for answer in answers)
    run = tmp_path / "saves/pets"
    assert detached.commands_in(run)[0].is_running
    assert (ended(run).exit_code, len(detached.commands_in(run)), list(run.parent.iterdir())) == (0, 1, [run])

    monkeypatch.chdir(tmp_path)
    seetune.train(detached.commands_in(run)[0].arguments[1], output_dir="by-hand")
    weights = "adapter_model.safetensors"
    assert (run / weights).read_bytes() == (tmp_path / "by-hand" / weights).read_bytes()

    with showing(tmp_path, "--allow", model, port=own.port, env={"SEETUNE_UI_TOKEN": own.token}) as again:
        other.reload()
        expect(other.get_by_label("Run folder")).to_have_attribute("placeholder", "saves/pets-2")
        page.goto(again.url("train", **{"from": "saves/pets"}))
        expect(editor(page)).to_have_value(form["draft"])
        endless = form["draft"].replace("max_steps: 3", "max_steps: 100000")
        editor(page).fill(endless + "output_dir: saves/pets\noverwrite_output_dir: true\n")
        page.get_by_role("button", name="Start training").click()
        expect_refused(page.get_by_label("Run folder"), "a start would replace")
        page.get_by_role("button", name="Use saves/pets-2").click()
        assert start(page, again) == tmp_path / "saves/pets-2"
        other.reload()
        expect(other.get_by_text("saves/pets-2 is training")).to_be_visible()
        assert [len(detached.commands_in(one)) for one in sorted(run.parent.iterdir())] == [1, 1]


@pytest.mark.full
def test_a_refused_run_comes_back_with_the_refusal_at_its_setting(drafting, ui):
    page = drafting(max_steps=1, image_size=256, output_dir="no")
    run = start(page, ui)
    assert ended(run).exit_code == 2
    page.goto(ui.url("train", **{"from": "no"}))
    page.reload()
    expect_refused(editor(page), "The last start failed: image_size is for Qwen-VL and SmolVLM")
    expect(page.get_by_text("There is no estimate")).to_be_visible()
    expect(page.locator("#said-yaml .error")).to_have_count(1)
    expect(page.locator("#train-lines .refused")).to_have_text(["image_size: 256"])
    page.evaluate("draft.edit({image_size: ''})")
    expect(editor(page)).to_have_attribute("aria-invalid", "false")
    assert (start(page, ui), ended(run).exit_code) == (run, 0)


@pytest.mark.full
def test_ms_swifts_version_folder_is_the_run(drafting, ui, model):
    (ui.folder / "swift/v3-20260101-120000").mkdir(parents=True)
    page = drafting(model_name_or_path=None, model=model, output_dir="swift", max_steps=1, report_to="none")
    run = start(page, ui)
    assert (run.parent.name, run.name[:3], ended(run).exit_code) == ("swift", "v4-", 0)
    assert (run / "adapter_model.safetensors").is_file()
