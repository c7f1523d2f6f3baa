"""Searching, the keyboard and scrolling, in Chromium."""

import random

import pytest

import popcorn
from support.explored import case, record, toy_op

QUERIES = {
    "RMSNorm": "rms_norm",
    "rms": "rms_norm",
    "nn.LayerNorm": "layer_norm",
    "LlamaRMSNorm": "rms_norm",
    "crossentropy": "cross_entropy",
    "CrossEntropyLoss": "cross_entropy",
    "FusedLinearCrossEntropy": "linear_cross_entropy",
    "sdpa": "attn",
    "attention": "attn",
    "F.scaled_dot_product_attention": "attn",
    "linear attention": "linear_attn",
    "gated-delta": "gated_delta_rule",
    "GatedDeltaNet": "gated_delta_rule",
    "GEMM": "matmul",
    "SiLU": "swish",
    "RWKV-7": "rwkv7",
}
FIRST_MATCHES = """queries => queries.map(query => {
  const box = document.getElementById("search");
  box.value = query;
  box.dispatchEvent(new Event("input"));
  return document.querySelector("#ops span")?.textContent;
})"""
# Whether the element is what shows at its left, its middle and its right.
IS_ON_TOP = """element => {
  const {left, right, top, bottom} = element.getBoundingClientRect();
  const points = [[left + 3, top + 6], [(left + right) / 2, bottom - 8], [right - 3, bottom - 6]];
  return points.every(point => element.contains(document.elementFromPoint(...point)));
}"""


@pytest.fixture
def sparse(explorer):
    """On a phone, a map that is wider and taller than the screen, and whose cells share few rows and columns."""
    op, draw = toy_op(), random.Random(0)
    cases = [case(rows, 64 * model) for model in range(1, 15) for rows in draw.sample(range(1, 20), 2)]
    explorer.tab.set_viewport_size({"width": 390, "height": 600})
    return {op: [record(op, impl, c, ms) for c in cases for impl, ms in (("torch", 1.0), ("nimble", 0.5))]}


def test_search_finds_an_op_by_the_names_that_people_use(explorer):
    tab = explorer.open({op: [] for op in popcorn.KERNELS.values()}, "op=abc")
    expected = QUERIES | {"no such thing": None, "???": None}
    assert dict(zip(expected, tab.evaluate(FIRST_MATCHES, list(expected)), strict=True)) == expected
    tab.get_by_label("Search ops").fill("rms")
    explorer.press("Enter")
    assert explorer.texts("h1") == ["rms_norm"]
    tab.reload()
    explorer.settle()
    assert explorer.texts("#ops span")[0] == "rms_norm"


def test_the_arrow_keys_reach_every_cell(explorer, sparse):
    tab = explorer.open(sparse, "op=scaled_tanh")
    tab.locator(".map a").first.focus()
    seen = set()
    for key in ["ArrowLeft", "ArrowRight", "ArrowDown"] * 14:
        tab.keyboard.press(key)
        cell, is_on_top = tab.evaluate(f"[document.activeElement.id, ({IS_ON_TOP})(document.activeElement)]")
        assert is_on_top
        seen.add(cell)
    assert len(seen) == tab.locator(".map a").count() == 28


def test_labels_and_the_answer_stay_in_sight(explorer, sparse):
    tab = explorer.open(sparse, "op=scaled_tanh")
    tab.locator(".map a").nth(2).click()
    explorer.settle()
    assert tab.locator(".answer").evaluate(IS_ON_TOP)
    for row in (".map .selected", ".case tbody tr:first-child"):
        label = tab.locator(f"{row} th")
        label.evaluate("""label => {
          label.scrollIntoView({block: "center"});
          const [box, cell] = [label.closest(".scroller"), label.parentElement.querySelector("a, .numeric")];
          box.scrollLeft += cell.getBoundingClientRect().left - box.getBoundingClientRect().left + 15;
        }""")
        assert label.evaluate(IS_ON_TOP), row


def test_reload_shows_the_cell_and_back_keeps_the_place(explorer, sparse):
    tab = explorer.open(dict.fromkeys(list(popcorn.KERNELS.values())[:20], ()) | sparse)
    link = tab.locator("main").get_by_role("link", name="scaled_tanh")
    link.evaluate("link => link.scrollIntoView()")
    place = tab.evaluate("scrollY")
    link.click()
    explorer.settle()
    assert (place > 100, tab.evaluate("scrollY")) == (True, 0)

    tab.locator(".map a").last.click()
    explorer.settle()
    tab.evaluate("scrollTo(0, 0)")
    tab.reload()
    explorer.settle()
    assert tab.locator(".map [aria-current]").evaluate(IS_ON_TOP)
    for _ in range(2):
        tab.go_back()
        explorer.settle()
    assert (explorer.texts("h1"), tab.evaluate("scrollY")) == (["Which kernel wins where"], place)
