"""The page in Chromium, from a file and with no network."""

import re
import shlex
from dataclasses import replace

import popcorn
from popcorn import _registry, impls
from popcorn._explorer.measurements import measurements
from popcorn._records.record import FAILURES, JOB
from popcorn.bench._cases.grid import grid
from popcorn.bench._cases.text import reproduction
from popcorn.bench._coverage import coverage
from popcorn.bench._stores import known_records
from popcorn.spec._case import Case
from support.explored import UNKNOWN_GPU, case, record, toy_op
from support.records import CODE, H100

TOY = "op=scaled_tanh"
TABS = ("performance", "failures", "coverage", "definition")
LOOKS = """all => all.map(name => {
  const path = name.querySelector("path");
  return [name.textContent, path.getAttribute("d"), getComputedStyle(path).fill];
})"""
CASE = f"The case on {H100.device}"
HOSTILE = "</script><img src=x onerror=alert(1)><!-- '\"`${7*7}` $style $(id) &amp; __proto__"


def test_the_map_and_the_charts_show_the_records(explorer, toy):
    tab = explorer.open(toy, TOY)
    # Neither the failed nor the stale time of `wrong` wins, and a backend without a rival wins nothing.
    winners = ["nimble 10 µs · 4.00×", "nimble 20 µs · 4.00×", "steady 100 µs · 8.00×", "only torch 500 µs · 1.00×"]
    assert explorer.texts(".map a") == winners
    assert explorer.texts(".legend button") == ["nimble 2 wins", "steady 1 win", "torch 0 wins", "wrong 0 wins"]

    for summary in tab.locator("summary").all():
        summary.click()
    explorer.settle()
    assert explorer.table("Device time") == [
        ["rows", "torch", "nimble", "steady", "wrong"],
        ["8", "40 µs", "10 µs", "20 µs", "–"],
        ["512", "80 µs", "20 µs", "40 µs", "1 µs (stale)"],
        ["32768", "800 µs", "400 µs", "100 µs", "–"],
    ]
    # 128 MiB go in and out in 0.1 ms, on a GPU that can move 3.35 TB/s.
    assert explorer.table("Bandwidth")[-1][3] == "1.34 TB/s"
    assert explorer.table("Peak memory")[-1][1:3] == ["1 MiB", "4 MiB"]
    best = dict(zip(*explorer.table(CASE)[:2], strict=True))
    assert (best["Backend"], best["Speed-up"], best["Of limit"]) == ("steady", "8.00×", "40%")
    answer = "steady 100 µs, 8.00× the reference's speed 40% of the limit; nimble takes 400 µs"
    assert explorer.texts(".answer div") == [answer]

    points = tab.locator(".chart").first.locator('[aria-label="dot"] > *')
    assert points.count() == 10
    points.first.hover(force=True)
    assert "40 µs" in tab.locator('[aria-label="tip"] text').text_content()


def test_the_overview_labels_every_tick(explorer):
    op, times = toy_op(), {"torch": 1.0, "nimble": 0.005, "steady": 12.0}
    tab = explorer.open({op: [record(op, name, case(8), ms) for name, ms in times.items()]}, "tab=backends")
    labels = tab.locator('[aria-label="x-axis tick label"] text').all_text_contents()
    assert labels == [f"{tick}×" for tick in (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100)]


def test_links_and_back_keep_the_view(explorer, toy):
    tab = explorer.open(toy, "tab=backends")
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
        ("Compare by", "peak memory", "torch 1 MiB"),
        ("Dtype", "float32", "torch 1 ms · 1.00×"),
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
    assert explorer.texts("h2") == ["No failure matches the filters"]
    assert "The filters hide 2 failing cases. Show all" in explorer.texts(".card .note")
    explorer.click("link", "Show all")
    assert explorer.texts("h2") == ["2 failing cases"]
    explorer.choose("Device", "Another GPU")
    assert explorer.texts("h2") == ["No failure on record"]
    explorer.click("link", H100.device)
    assert explorer.texts("h2") == ["2 failing cases"]

    explorer.go(TOY)
    explorer.choose("Gradient mode", "training")
    explorer.click("link", "Failures")
    assert explorer.texts("h2") == ["2 failing cases"]
    for button in tab.get_by_role("button", name="Copy").element_handles():
        button.click()
        tab.wait_for_function("button => button.textContent !== 'Copy'", arg=button)
    assert [text == "Copy" for text in explorer.texts(".command button")] == [True, False]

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
    assert explorer.texts(".command code") == ["popcorn bench fill hgrn --device cuda --import my_ops"]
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
    assert explorer.texts(":focus") == explorer.texts(".map [aria-current]") == ["only torch 500 µs · 1.00×"]
    assert explorer.texts(".part") == ["Against size at hidden=4096"]


def test_text_from_records_stays_text(explorer):
    op = toy_op()
    op.reference.__doc__ = f"{HOSTILE}\n\n    {HOSTILE}\n\n{HOSTILE}"
    stack = replace(H100, device=HOSTILE, torch=HOSTILE, kind=HOSTILE)
    odd = Case(case(8).dims, case(8).dtypes, (("slope", HOSTILE),))
    failure = replace(record(op, "wrong", odd, status="fail", detail=HOSTILE, stack=stack), impl=HOSTILE)
    timed = [replace(record(op, "nimble", odd, 1.0, stack=stack), impl=name) for name in ("__proto__", f"a{HOSTILE}")]
    tab = explorer.open({op: [failure, *timed, record(op, "torch", odd, 2.0, stack=stack)]})
    for view in ("", "tab=backends", *(f"{TOY}&tab={name}" for name in TABS)):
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
    assert explorer.table(CASE)[1][:3] == ["gone", "stale", "1 ms"]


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


def test_shipped_records_fit_a_narrow_dark_screen_and_each_backend_keeps_its_look(explorer):
    tab = explorer.tab
    tab.set_viewport_size({"width": 360, "height": 640})
    tab.emulate_media(color_scheme="dark")
    explorer.open({popcorn.KERNELS[name]: known_records([name]) for name in ("rms_norm", "attn")})
    looks = set()
    for view in ("", "tab=backends", "op=rms_norm&versus=NVIDIA H200", *(f"op=attn&tab={name}" for name in TABS)):
        explorer.go(view)
        assert tab.evaluate("document.documentElement.scrollWidth") == 360, view
        assert tab.locator(".chart").count() == tab.locator(".chart + details").count()
        shown = tab.locator("main").inner_html()
        assert "NaN" not in re.sub(r"anything,\s+NaN", "", shown)  # but for the words of attn's definition
        looks |= set(map(tuple, tab.locator(".backend").evaluate_all(LOOKS)))
    assert len(looks) == len({name for name, *_ in looks}) == len({look[1:] for look in looks}) > 10
    symbols = {(name.partition(":")[0], symbol) for name, symbol, _ in looks}
    assert len(symbols) == len(dict(symbols)) == len({symbol for _, symbol in symbols})
    assert tab.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(19, 21, 24)"


def test_any_backend_can_be_hidden(explorer, toy):
    explorer.open(toy, TOY)
    for name in ("torch", "wrong", "steady"):
        explorer.click("button", name)
    assert explorer.texts(".map a")[2:] == ["only nimble 400 µs · 2.00×", "hidden"]
    explorer.click("button", "nimble")
    assert explorer.texts(".map a") == explorer.texts(".legend small") == ["hidden"] * 4
    explorer.choose("Gradient mode", "training")  # which only two of them have
    explorer.click("button", "steady")
    explorer.choose("Gradient mode", "inference")
    assert explorer.texts(".legend small") == ["hidden", "0 wins", "hidden", "hidden"]


def test_a_filter_changes_no_other_without_saying_so(explorer):
    op = toy_op()
    here = [case(8, grad=True), case(512, grad=True), case(8)]
    there = [case(8, grad=True), case(8), case(512), case(32768), case(8, dtype="float32")]
    records = [record(op, "torch", c, 1.0) for c in here]
    explorer.open(
        {op: records + [record(op, "torch", c, 1.0, stack=UNKNOWN_GPU) for c in there]}, f"device={H100.device}"
    )
    explorer.click("link", "scaled_tanh")
    assert (explorer.chosen("Gradient mode"), explorer.address()["size"]) == (["training"], "rows=512")

    explorer.choose("Device", UNKNOWN_GPU.device)
    assert (explorer.chosen("Gradient mode"), explorer.address()["size"]) == (["training"], "rows=8")
    moved = "Cell: nothing here for hidden=1024, rows=512, so this is hidden=1024, rows=8."
    assert explorer.texts(".filters .note") == [moved]

    explorer.choose("Dtype", "float32")
    assert explorer.texts(".filters .note") == ["Gradient mode: nothing here for training, so this is inference."]
    assert explorer.address()["mode"] == "inference"


def test_two_devices_are_compared_on_one_case_and_backend_by_device_time(explorer):
    op = toy_op()
    here = {"torch": (1.0, 0.1), "steady": (0.4, 0.1), "nimble": (0.2, 0.1)}
    there = {"torch": (0.8, 1.0), "steady": (0.3, 50.0)}  # a faster device with a busy host
    records = [
        record(op, impl, case(8), ms, host=host, stack=stack)
        for stack, times in ((H100, here), (UNKNOWN_GPU, there))
        for impl, (ms, host) in times.items()
    ]
    records += [record(op, "torch", case(rows, grad=True), 1.0) for rows in (8, 512, 4096, 32768)]
    explorer.open({op: records}, f"{TOY}&device={UNKNOWN_GPU.device}")
    assert explorer.texts(".map a") == ["steady 300 µs · 2.67×"]

    explorer.click("link", "rank as dispatch does")
    assert explorer.texts(".map a") == ["torch 1.28 ms · 1.00×"]

    explorer.go(f"{TOY}&by=cost")
    explorer.choose("Second device", UNKNOWN_GPU.device)
    assert explorer.chosen("Gradient mode", "Compare by") == ["training", "device time"]
    assert explorer.texts(".filters .note") == ["Compare by: nothing here for time with host, so this is device time."]
    explorer.click("link", "bfloat16, inference, defaults (1)")
    assert explorer.table("Side by side") == [
        ["Case", H100.device, UNKNOWN_GPU.device, "Change", "Backend"],
        ["hidden=1024, rows=8", "400 µs", "300 µs", "−25%", "steady"],
    ]
    assert explorer.texts(".map a") == ["nimble 200 µs · 5.00× steady −25%"]
    assert explorer.texts(".answer b") == ["nimble", "200 µs", "5.00×", "steady", "300 µs", "2.67×"]

    explorer.click("link", "Kernel Explorer")
    assert explorer.table("Ops")[1][:3] == ["scaled_tanh", "−25%", "1"]


def test_the_overview_is_of_the_chosen_device_and_sorts(explorer, toy):
    (op, records), _ = toy.items()
    swiglu = popcorn.KERNELS["swiglu"]
    large = Case.of({"rows": 32768, "hidden": 1024}, {"a": "bfloat16", "b": "bfloat16"}, {}, False)
    others = {swiglu: [record(swiglu, "torch", large, 0.1)], popcorn.KERNELS["gelu"]: []}
    explorer.open(toy | others)
    assert explorer.texts("header p")[0] == f"Ops with records on {H100.device}: 2 of 4."
    head, own, alone = explorer.table("Ops")
    assert (alone[head.index("Speed-up")], alone[head.index("Wins most")]) == ("–", "–")
    cases = grid(op._spec, "cuda")
    graded = {r.case for r in records if r.stack == H100 and r.impl != "torch" and r.status == "pass"}
    # The winners' speed-ups are 4, 4, 8, 2 and 1, and one case has only the reference.
    # The two largest cases reach 40% and 0.5% of the limit.
    assert dict(zip(head, own, strict=True)) == {
        "Op": "scaled_tanh",
        "Of limit": "20%",
        "Unmeasured": f"{len(cases.keys() - graded)} of {len(cases)}",
        "Speed-up": "3.03×",
        "Timed": "6",
        "Failures": "2",
        "Wins most": "nimble",
    }
    for column, first in [
        ("Of limit", "swiglu"),
        ("Of limit", "scaled_tanh"),
        ("Timed", "scaled_tanh"),
        ("Timed", "swiglu"),
    ]:
        explorer.click("button", column)
        assert explorer.table("Ops")[1][0] == first

    explorer.choose("Device", UNKNOWN_GPU.device)
    assert explorer.texts("header p")[0] == "Ops with records on Another GPU: 1 of 4."
    assert explorer.texts("#ops small") == ["2", "none", "none", "none"]
    assert "popcorn bench fill swiglu --device cuda" in explorer.texts(".command code")
    explorer.click("link", "swiglu")
    assert explorer.texts("h2")[0] == "No record of swiglu on Another GPU"


def test_products_in_8_bits_have_twice_the_limit():
    ops = [popcorn.KERNELS[name] for name in ("matmul", "fp8_matmul")]
    pages = [measurements(op, [record(op, "torch", next(iter(grid(op._spec, "cuda"))))]) for op in ops]
    wide, narrow = (page["stacks"][0]["limits"] for page in pages)
    assert narrow == wide | {"flops": 2 * wide["flops"]}


def test_the_page_says_that_other_libraries_are_left_out(explorer, toy, monkeypatch):
    for name in set(_registry.BACKENDS) - {backend.name for backend in impls.popcorn_backends()}:
        monkeypatch.delitem(_registry.BACKENDS, name)
    explorer.open(toy)
    (note,) = explorer.texts("header .note")
    assert note.startswith("This page has only Popcorn's own backends and PyTorch's: aten, chunked")
    assert "left out" in note


def test_what_a_job_measured_is_shown_apart_by_its_traits(explorer):
    op = toy_op()
    records = [record(op, "torch", case(8), 1.0), record(op, "steady", case(8), 0.5)]
    records += [
        record(op, impl, case(8).having("frozen"), ms, depth=JOB) for impl, ms in (("torch", 0.4), ("nimble", 0.1))
    ]
    explorer.open({op: records}, f"{TOY}&options=defaults")
    assert explorer.texts(".map a") == ["steady 500 µs · 2.00×"]
    explorer.choose("Options", "frozen")
    assert explorer.texts(".map a") == ["nimble 100 µs · 4.00×"]
    assert explorer.table(CASE)[1][:2] == ["nimble", "checked"]
