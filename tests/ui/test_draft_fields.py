"""The draft in a browser, while the server's answers are late or missing."""

import pytest
from browsing import set_draft, showing
from playwright.sync_api import expect
from served import until


@pytest.fixture(scope="module")
def ui(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "rows.jsonl").touch()
    (home / "other.yaml").write_text("seed: 2\n")
    with showing(home) as ui:
        yield ui


@pytest.fixture
def page(ui, tab):
    page = tab(ui.url("train"))
    set_draft(page, max_steps=1, seed=1)
    expect(page.get_by_label("Or steps")).to_have_value("1")
    return page


def editor(page):
    return page.locator("#train-text")


def held(page, route, press):
    """Returns the request that `press` sends there. It is not answered yet, but all later ones are."""
    requests = []
    page.route(f"**/{route}?*", lambda request: requests.append(request) if not requests else request.continue_())
    press()
    until(lambda: page.evaluate("false") or requests)  # Playwright hands a request over only during a call
    return requests[0]


def test_a_field_that_is_typed_back_or_whose_edit_fails_shows_the_draft(page):
    steps = page.get_by_label("Or steps")
    steps.press_sequentially("0")
    steps.press("Backspace")
    editor(page).fill("max_steps: 2\n")
    expect(steps).to_have_value("2")
    steps.fill("3")
    held(page, "draft", steps.blur).abort()
    expect(steps).to_have_value("2")


def test_a_late_edit_keeps_the_cursor_and_what_was_typed_meanwhile(page):
    page.get_by_label("Or steps").fill("100")
    request = held(page, "draft", editor(page).focus)
    page.keyboard.press("Control+Home")
    page.keyboard.type("# a\n")
    request.continue_()
    expect(editor(page)).to_have_value("# a\nmax_steps: 100\nseed: 1\n")
    page.keyboard.type("# b\n")
    expect(editor(page)).to_have_value("# a\n# b\nmax_steps: 100\nseed: 1\n")


@pytest.mark.parametrize("leaving", [".top a[href^='./train']", "[data-language]"])
def test_a_choice_arrives_before_the_page_goes(page, leaving):
    page.get_by_role("button", name="Browse…").click()
    request = held(page, "data-pick", page.get_by_role("button", name="rows.jsonl").click)
    page.evaluate("navigation.addEventListener('navigate', () => (sessionStorage.left = draft.text))")
    with page.expect_navigation():
        page.locator(leaving).click(no_wait_after=True)
        request.continue_()
    expect(page.locator("#dataset")).to_have_value("rows.jsonl")
    assert "rows.jsonl" in page.evaluate("sessionStorage.left")


def test_a_start_that_waits_does_not_take_a_later_draft(page):
    request = held(page, "train-start", page.get_by_role("button", name="Start training").click)
    starts = []
    page.on("request", lambda asked: "train-start" in asked.url and starts.append(asked))
    editor(page).fill("max_steps: 2\n")
    expect(page.get_by_label("Or steps")).to_have_value("2")
    request.fulfill(body='<template data-again="0"></template>')
    expect(page.locator(".train-start")).not_to_have_attribute("aria-busy", "true")
    expect(page.locator(".train-start output > *")).to_have_count(0)
    assert starts == []


def test_opening_a_file_can_be_undone(page, ui):
    before = editor(page).input_value()
    page.goto(ui.url("train", **{"from": "other.yaml"}))
    expect(editor(page)).to_have_value("seed: 2\n")
    page.get_by_role("button", name="Undo").click()
    expect(editor(page)).to_have_value(before)
    expect(page.get_by_label("Or steps")).to_have_value("1")


def test_a_tab_that_goes_says_so(page):
    with page.expect_response(f"**/leave?*tab={page.evaluate('TAB')}") as said:
        page.evaluate("dispatchEvent(new Event('pagehide'))")
    assert said.value.status == 200


def test_a_slow_answer_does_not_hide_that_the_server_has_gone(page):
    slow = held(page, "slow", lambda: page.evaluate("void (window.slow = post('slow?'))"))
    page.route(lambda url: "/slow?" not in url, lambda request: request.abort())
    page.evaluate("draft.edit()")
    slow.fulfill(body="")
    assert page.evaluate("window.slow.then(() => !document.getElementById('unreachable').hidden)")
