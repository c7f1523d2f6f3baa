"""Remakes docs/images/explorer.png from the shipped records. It needs `chromium` on the PATH."""

import shutil
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

import popcorn
from popcorn._cli import main as run_command

IMAGE = Path(__file__).resolve().parent.parent / "docs/images/explorer.png"
VIEW = "op=rms_norm"
WIDTH = 1440
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


def main() -> None:
    chromium = shutil.which("chromium") or sys.exit("chromium is not on the PATH; install it")
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        file = Path(folder) / "explorer.html"
        with popcorn.config(cache_dir=folder):  # which keeps this machine's own records out
            run_command(["explore", "--out", str(file)])
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_page(viewport={"width": WIDTH, "height": 900}, color_scheme="light")
        page.goto(f"{file.as_uri()}#{VIEW}")
        page.wait_for_selector(".charts .card:last-child .chart svg")
        bottom = page.locator(".charts").evaluate("charts => charts.getBoundingClientRect().bottom")
        page.set_viewport_size({"width": WIDTH, "height": round(bottom)})
        page.screenshot(path=IMAGE)
    print(f"Wrote {IMAGE}: {IMAGE.stat().st_size // 1000} kB.")


if __name__ == "__main__":
    main()
