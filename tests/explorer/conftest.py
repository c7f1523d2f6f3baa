import shutil
from urllib.parse import parse_qsl, urlsplit

import pytest

import popcorn
from popcorn._explorer.packing import pack
from popcorn._explorer.page import page
from support.explored import toy_op, toy_records

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
# Until the view is the address's and every chart is drawn.
SETTLED = """async () => {
  const main = document.querySelector("main");
  const isDrawn = () => main.ariaBusy === "false" && !main.querySelector(".chart:empty");
  for (let frame = 0; frame < 2 || !isDrawn(); frame++) {
    if (frame > 1800) throw new Error("the page was never drawn");
    await new Promise(requestAnimationFrame);
  }
}"""


# Playwright keeps an event loop running in this thread, so it must not outlive these tests.
@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("no chromium on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


class Explorer:
    """A browser tab, and what went wrong in it."""

    def __init__(self, tab, file):
        self.tab, self.file, self.problems = tab, file, []
        tab.on("pageerror", lambda error: self.problems.append(error.stack))
        tab.on("console", lambda message: self.problems.append(message.text))
        tab.on("request", self._check_request)

    def _check_request(self, request):
        if not request.url.startswith(("data:", self.file.as_uri())):
            self.problems.append(f"asked for {request.url}")

    def open(self, ops, view="", modules=()):
        self.file.write_text(page([pack(op, records) for op, records in ops.items()], modules), "utf-8")
        return self.go(view)

    def go(self, view):
        self.tab.goto(f"{self.file.as_uri()}#{view}")
        return self.settle()

    def settle(self):
        self.tab.evaluate(SETTLED)
        return self.tab

    def press(self, *keys):
        for key in keys:
            self.tab.keyboard.press(key)
            self.settle()

    def click(self, role, name):
        self.tab.get_by_role(role, name=name).first.click()
        self.settle()

    def chosen(self, *labels):
        return [self.tab.get_by_label(label, exact=True).input_value() for label in labels]

    def address(self):
        return dict(parse_qsl(urlsplit(self.tab.url).fragment))

    def choose(self, label, value):
        self.tab.get_by_label(label, exact=True).select_option(value)
        self.settle()

    def texts(self, selector):
        return [" ".join(text.split()) for text in self.tab.locator(selector).all_inner_texts()]

    def table(self, label):
        rows = self.tab.locator(f'table[aria-label="{label}"] tr')
        return rows.evaluate_all("rows => rows.map(row => [...row.cells].map(cell => cell.textContent))")


@pytest.fixture
def toy():
    op = toy_op()
    return {op: toy_records(op), popcorn.KERNELS["hgrn"]: []}


@pytest.fixture
def explorer(browser, tmp_path):
    """Fails the test if the page raised, logged anything or asked for anything beyond itself."""
    with browser.new_context(viewport={"width": 1100, "height": 700}, offline=True) as context:
        explorer = Explorer(context.new_page(), tmp_path / "explorer.html")
        yield explorer
    assert explorer.problems == []
