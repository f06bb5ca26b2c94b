"""`make bench-page`: how long a user waits in the page's Data view, on the rows of `make bench-index`.

The times are those of a real browser on a newly started server, with an empty cache.
"""

import shutil
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import indexing
from browsing import set_draft, showing
from playwright.sync_api import sync_playwright

PATIENCE = 3600_000


@contextmanager
def timed(name):
    start = time.perf_counter()
    yield
    print(f"{name}: {time.perf_counter() - start:.1f} s", flush=True)


def go_to(page, row):
    page.get_by_label("Go to row").fill(str(row))
    page.keyboard.press("Enter")
    page.locator(".asked", has_text=f"row {row}").wait_for()


def measure(page, rows):
    with timed("all rows checked"):
        with timed("all rows indexed"):
            with timed("first rows"):
                set_draft(page, model_name_or_path="model", dataset=f"{rows}.json", val_size=0.1)
                page.locator("#cards img").first.wait_for()
            with timed("second page, meanwhile"):
                go_to(page, 30)
            page.get_by_role("link", name="Rows read").wait_for()
        page.locator(".data-verdict").wait_for()
    page.get_by_role("heading", name="All rows").wait_for()
    for row in (rows, rows // 2, rows // 3):
        with timed(f"row {row:,}"):
            go_to(page, row)
    with timed("the held-out rows"):
        page.get_by_role("link", name="Held out").click()
        page.get_by_role("heading", name="Held out").wait_for()
    with timed("reload"):
        page.reload()
        page.locator("#cards img").first.wait_for()


def main(rows=1_000_000):
    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        folder = Path(name)
        indexing.write_model(folder / "model")
        indexing.write_photos(folder)
        indexing.write_rows(folder, rows)
        (folder / "dataset_info.json").unlink()
        with (
            showing(folder, env={"SEETUNE_CACHE": str(folder / "cache")}) as ui,
            playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
        ):
            page = browser.new_page()
            page.set_default_timeout(PATIENCE)
            page.goto(ui.url("data"))
            measure(page, rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
