"""The page in Chromium, from a file and with no network."""

import shlex
from dataclasses import replace

import pytest

import popcorn
from popcorn._records.record import FAILURES
from popcorn.bench._cases.text import reproduction
from popcorn.bench._coverage import coverage
from popcorn.bench._stores import known_records
from popcorn.spec._case import Case
from support.explored import case, record, toy_op, toy_records
from support.records import CODE, H100

TOY = "op=scaled_tanh"
TABS = ("performance", "failures", "coverage", "definition")
HOSTILE = "</script><img src=x onerror=alert(1)><!-- '\"`${7*7}` $style $(id) &amp; __proto__"


@pytest.fixture
def toy():
    op = toy_op()
    return {op: toy_records(op), popcorn.KERNELS["hgrn"]: []}


def test_the_map_and_the_charts_show_the_records(explorer, toy):
    tab = explorer.open(toy, TOY)
    # Neither the failed nor the stale time of `wrong` wins, and a backend without a rival wins nothing.
    winners = ["nimble 10 µs · 2.00×", "nimble 20 µs · 2.00×", "steady 100 µs · 4.00×", "only torch 500 µs"]
    assert explorer.texts(".map a") == winners
    assert explorer.texts(".legend button") == ["nimble 2 wins", "steady 1 win", "torch 0 wins", "wrong 0 wins"]

    for summary in tab.locator("summary").all():
        summary.click()
    explorer.settle()
    assert explorer.table("Time") == [
        ["rows", "torch", "nimble", "steady", "wrong"],
        ["8", "40 µs", "10 µs", "20 µs", "–"],
        ["512", "80 µs", "20 µs", "40 µs", "1 µs (stale)"],
        ["32768", "800 µs", "400 µs", "100 µs", "–"],
    ]
    # 128 MiB go in and out in 0.1 ms, on a GPU that can move 3.35 TB/s.
    assert explorer.table("Bandwidth")[-1][3] == "1.34 TB/s"
    assert explorer.table("Peak memory")[-1][1:3] == ["1 MiB", "4 MiB"]
    best = dict(zip(*explorer.table("The selected case")[:2], strict=True))
    assert (best["Backend"], best["Speed-up"], best["Of limit"]) == ("steady", "8.00×", "40%")

    points = tab.locator(".chart").first.locator('[aria-label="dot"] > *')
    assert points.count() == 10
    points.first.hover(force=True)
    assert "40 µs" in tab.locator('[aria-label="tip"] text').text_content()


def test_the_overview_labels_every_tick(explorer):
    op, times = toy_op(), {"torch": 1.0, "nimble": 0.005, "steady": 12.0}
    tab = explorer.open({op: [record(op, name, case(8), ms) for name, ms in times.items()]})
    labels = tab.locator('[aria-label="x-axis tick label"] text').all_text_contents()
    assert labels == [f"{tick}×" for tick in (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100)]


def test_links_and_back_keep_the_view(explorer, toy):
    tab = explorer.open(toy)
    assert explorer.texts("h1") == ["Which kernel wins where"]
    tab.locator(".chart a").first.click()
    explorer.settle()
    first = explorer.texts(".map a")
    tab.get_by_role("button", name="nimble").click()
    explorer.settle()
    assert explorer.texts(".map a")[0] == "steady 20 µs · 2.00×"
    tab.go_back()
    explorer.settle()
    assert explorer.texts(".map a") == first

    for label, value, winner in [
        ("Compare by", "peak memory", "torch 1 MiB · 4.00×"),
        ("Dtype", "float32", "torch 1 ms · 3.00×"),
        ("Gradient mode", "training", "steady 1.5 ms · 2.00×"),
        ("Device", "Another GPU", "steady 200 µs · 5.00×"),
    ]:
        explorer.go(TOY)
        explorer.choose(label, value)
        assert explorer.texts(".map a")[0] == winner
    tab.reload()
    explorer.settle()
    assert explorer.texts(".map a") == [winner]

    explorer.go(f"{TOY}&device=gone&dtype=%zz&tab=constructor&by=__proto__&model=1&size=2")
    assert explorer.texts(".map a") == first
    assert f"Device: nothing here for gone, so this is {H100.device}." in explorer.texts(".filters .note")[0]
    explorer.go("op=gone")
    assert explorer.texts("h2") == ["This page has no op named gone"]


def test_failures_and_gaps_have_reasons_and_commands(explorer, toy):
    (op, records), _ = toy.items()
    tab = explorer.open(toy, f"{TOY}&tab=failures", ["my_ops"])
    assert explorer.texts(".reason") == ["fail the output is off", "crash, strided an illegal address"]
    commands = [f"{reproduction(r)} --import my_ops" for r in records if r.status in FAILURES]
    assert explorer.texts(".command code") == commands
    explorer.choose("Backend", "nimble")
    assert explorer.texts("h2") == ["No failure on record"]

    explorer.go(f"{TOY}&tab=coverage")
    tab.get_by_text("Table").click()
    explorer.settle()
    head, *rows = explorer.table("Cases by state")
    for row, expected in zip(rows, coverage(op, records, [H100]), strict=True):
        counts = dict(zip(head[1:], map(int, row[1:]), strict=True))
        counts["unmeasured"] += counts.pop("checked")
        assert {"op": op.__name__, "device": H100.device, "backend": row[0], **counts} == expected
    reasons = explorer.texts(".gaps summary")
    assert {"unmeasured oom: no room 1 case", "unsupported takes few rows 1 case"} <= set(reasons)
    assert "unmeasured not run yet: tier 1 of the grid, real models' shapes 9 cases" in reasons

    explorer.go("op=hgrn")
    assert explorer.texts(".command code") == ["popcorn bench fill hgrn --import my_ops"]
    assert explorer.texts(".formula")[0] in " ".join(popcorn.KERNELS["hgrn"].reference.__doc__.split())


def test_the_keyboard_is_enough(explorer, toy):
    tab = explorer.open(toy)
    explorer.press("/")
    tab.keyboard.type("tanh nimble")
    explorer.settle()
    assert explorer.texts("#ops span") == ["scaled_tanh"]
    explorer.press("ArrowDown", "Enter")
    assert explorer.texts("h1") == ["scaled_tanh"]
    for _ in range(20):
        if not tab.locator(".map a:focus").count():
            tab.keyboard.press("Tab")
    explorer.press("ArrowLeft", "ArrowDown", "Enter")
    assert explorer.texts(":focus") == explorer.texts(".map [aria-current]") == ["only torch 500 µs"]
    assert explorer.texts(".part") == ["Against size at hidden=4096"]


def test_text_from_records_stays_text(explorer):
    op = toy_op()
    op.reference.__doc__ = f"{HOSTILE}\n\n    {HOSTILE}\n\n{HOSTILE}"
    stack = replace(H100, device=HOSTILE, torch=HOSTILE, kind=HOSTILE)
    odd = Case(case(8).dims, case(8).dtypes, (("slope", HOSTILE),))
    failure = replace(record(op, "wrong", odd, status="fail", detail=HOSTILE, stack=stack), impl=HOSTILE)
    timed = [replace(record(op, "nimble", odd, 1.0, stack=stack), impl=name) for name in ("__proto__", f"a{HOSTILE}")]
    tab = explorer.open({op: [failure, *timed, record(op, "torch", odd, 2.0, stack=stack)]})
    for view in ("", *(f"{TOY}&tab={name}" for name in TABS)):
        explorer.go(view)
        tab.locator("details").evaluate_all("all => all.forEach(details => details.open = true)")
        explorer.settle()
        assert HOSTILE in tab.locator("main").text_content()
        assert tab.locator("img, main script").count() == 0
    explorer.go(f"{TOY}&tab=failures")
    assert shlex.split(tab.locator(".command code").text_content()) == shlex.split(reproduction(failure))


def test_records_of_a_backend_that_is_not_installed_show(explorer):
    op = toy_op()
    gone = replace(record(op, "nimble", case(8), 1.0), impl="gone", code=CODE)
    explorer.open({op: [gone]}, TOY)
    assert explorer.texts(".map a") == ["stale or not known"]
    assert explorer.table("The selected case")[1][:3] == ["gone", "stale", "1 ms"]


def test_the_page_cannot_fetch_or_run_anything_else(explorer, toy):
    tab = explorer.open(toy)
    blocked = tab.evaluate("""() => new Promise(resolve => {
      const directives = [];
      addEventListener("securitypolicyviolation", (event) => {
        if (directives.push(event.effectiveDirective) === 2) resolve(directives);
      });
      setTimeout(resolve, 30000, directives);
      document.body.append(Object.assign(document.createElement("script"), {text: "window.ran = true"}));
      fetch("data:,").catch(() => {});
    })""")
    assert sorted(blocked) == ["connect-src", "script-src-elem"]
    explorer.problems.clear()  # the browser's own reports of those two


def test_shipped_records_fit_a_narrow_dark_screen(explorer):
    tab = explorer.tab
    tab.set_viewport_size({"width": 360, "height": 640})
    tab.emulate_media(color_scheme="dark")
    explorer.open({popcorn.KERNELS[name]: known_records([name]) for name in ("rms_norm", "attn")})
    colours = set()
    for view in ("", "op=rms_norm", *(f"op=attn&tab={name}" for name in TABS)):
        explorer.go(view)
        assert tab.evaluate("document.documentElement.scrollWidth") == 360, view
        assert tab.locator(".chart").count() == tab.locator(".chart + details").count()
        assert "NaN" not in tab.locator("main").inner_html()
        swatches = tab.locator(".legend .backend").filter(has_text="torch").locator("path")
        colours |= set(swatches.evaluate_all("all => all.map(path => getComputedStyle(path).fill)"))
    assert len(colours) == 1
    assert tab.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(19, 21, 24)"
