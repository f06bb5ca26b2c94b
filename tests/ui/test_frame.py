"""What all views share: the language, the theme, the keyboard, and the way back after a restart."""

from browsing import showing, watched
from playwright.sync_api import expect


def test_language_theme_and_keyboard(browser, tmp_path):
    with showing(tmp_path) as ui, watched(browser, locale="zh-CN", color_scheme="dark") as tab:
        page = tab(ui.address)
        views = page.locator(".top nav a")
        expect(views).to_have_text(["数据", "训练", "运行", "回答"])
        expect(page.locator("body")).to_have_css("background-color", "rgb(17, 21, 29)")
        page.get_by_role("button", name="切换浅色或深色").click()
        page.get_by_role("button", name="English").click()
        expect(views).to_have_text(["Data", "Train", "Runs", "Answers"])
        views.first.focus()
        for key in ("Tab", "Tab", "Enter"):
            page.keyboard.press(key)
        expect(page.locator(".top [aria-current]")).to_have_text("Runs")
        expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")


def test_a_tab_keeps_its_draft_over_a_restart_and_from_other_tabs(tab, tmp_path):
    with showing(tmp_path) as ui:
        page, other = tab(ui.url("train")), tab(ui.url("train"))
        page.evaluate("draft.edit({learning_rate: '3e-4'})")
        other.evaluate("draft.edit({lora_rank: '4'})")
    page.evaluate("draft.edit()")
    expect(page.get_by_text("does not answer")).to_be_visible()
    with showing(tmp_path, port=ui.port) as again:
        assert again.token != ui.token
        page.evaluate("draft.edit()")
        with page.expect_navigation():
            page.get_by_label("Paste its address").fill(again.address)
            page.keyboard.press("Enter")
        assert page.url == again.url("train")
        text = page.evaluate("draft.text")
        assert ("learning_rate: 3e-4\n" in text, "lora_rank" in text) == (True, False)
