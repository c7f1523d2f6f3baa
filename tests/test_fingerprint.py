import ast
import importlib
import itertools
import linecache
import random
import re
import sys
from pathlib import Path

import pytest
import torch

import popcorn
from popcorn._registry import IMPLEMENTATIONS
from popcorn.spec._fingerprint import fingerprint

SOURCE = Path(popcorn.__file__).parent
FILES = {
    "main.py": """
import torch
from sample.helpers import Scaler, scale

BLOCK, UNUSED = 64, 5
SOURCE = "add.cu", "add_rows"

def unrelated():
    return 1

def kernel(x, eps=1e-6):
    first, second = torch.tanh(x), torch._int_mm(x, x)
    if eps < 0:
        raise ValueError("negative")
    from sample import device
    device.rows[lambda meta: (meta["TILE"],)](first, count=3, TILE=32)
    return scale(first - second, how="fast") + BLOCK + Scaler().run(x) + len(SOURCE)
""",
    "helpers.py": """
from functools import partial

def scale(value, how):
    return inner(value, how) * 2 + partial(mix, left=1, right=value)()

def inner(z, mode):
    return [item + 1 for item in z if mode]

def mix(left, right):
    return left / right

def unused(x):
    return x - 1

class Scaler:
    def __init__(self):
        self.low, self.high = 7, 8
    def _apply(self, x):
        return x * self.low % self.high
    def run(self, x):
        return self._apply(x)
""",
    "device.py": """
import triton
import triton.language as tl

@triton.jit(do_not_specialize=["count"])
def rows(Pointer, count, TILE: tl.constexpr):
    tl.store(Pointer + tl.arange(0, TILE), count)
""",
    "add.cu": """
#include "parts.cuh"
__global__ void add_rows(const float* source, float* target, int width) {
    int column = threadIdx.x;  // one each
    if (column < width) target[column] = halve(source[column]) * expf(twice(3.0f));
}
""",
    "parts.cuh": """
#pragma once
float halve(float x) { return x / 2; }
float twice(float amount) { return amount + amount; }
""",
}
NUMBERS = itertools.count()


@pytest.fixture
def hashed(tmp_path, monkeypatch):
    """The fingerprint of `main.kernel` in a package of these files."""

    def build(files, **without):
        folder = tmp_path / str(next(NUMBERS)) / "sample"
        folder.mkdir(parents=True)
        for name, text in {"__init__.py": "", **files}.items():
            (folder / name).write_text(text)
        monkeypatch.syspath_prepend(folder.parent)
        try:
            return fingerprint(importlib.import_module("sample.main").kernel, without=without)
        finally:
            for name in [name for name in sys.modules if name.partition(".")[0] == "sample"]:
                del sys.modules[name]

    return build


@pytest.fixture
def edited(hashed):
    """The fingerprint of `FILES` after replacements, which come in pairs."""

    def build(*edits):
        files = FILES
        for old, new in zip(edits[::2], edits[1::2], strict=True):
            assert any(old in text for text in files.values())
            files = {name: text.replace(old, new) for name, text in files.items()}
        return hashed(files)

    return build


@pytest.mark.parametrize(
    "edits",
    [
        ("eps=1e-6):", 'eps=0.000001):\n    """A docstring."""\n    # and a comment'),
        ("torch.tanh(x)", "(torch.tanh(\n x,\n))"),
        ("def kernel(x, eps=1e-6):", "def kernel(x: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:"),
        ("return 1", "return 2"),
        ("x - 1", "x - 2"),
        ("64, 5", "64, 6"),
        ('"negative"', '"eps must not be negative"'),
        ('how="fast"', '"fast"'),
        ("import torch\n", "import torch\nfrom torch import tanh as squash\n", "torch.tanh", "squash"),
        ("import torch\n", "import torch\nproduct = torch._int_mm\n", "torch._int_mm(", "product("),
        ("import Scaler, scale", "import Scaler\nfrom . import helpers", "return scale", "return helpers.scale"),
        (
            "    from sample import device\n",
            "",
            "    first, second",
            "    import sample.device as device\n    first, second",
        ),
        ("// one each", "/* a thread for each */"),
    ],
)
def test_layout_prose_imports_and_unrelated_code_leave_it_alone(edited, edits):
    assert edited(*edits) == edited()


@pytest.mark.parametrize(
    "name",
    "first BLOCK scale value how inner item mix Scaler _apply low rows Pointer count TILE "  # noqa: SIM905
    "add_rows source column halve amount".split(),
)
def test_a_private_name_may_change(hashed, name):
    renamed = {file: re.sub(rf"\b{name}\b", f"{name}_too", text) for file, text in FILES.items()}
    assert renamed != FILES
    assert hashed(renamed) == hashed(FILES)


def test_code_may_move(hashed):
    inner = "def inner(z, mode):\n    return [item + 1 for item in z if mode]\n"
    twice = "float twice(float amount) { return amount + amount; }\n"
    moved = {
        **FILES,
        "main.py": FILES["main.py"].replace("add.cu", "sum.cu"),
        "helpers.py": FILES["helpers.py"].replace(inner, "from .deep import inner\n"),
        "deep.py": inner,
        "parts.cuh": FILES["parts.cuh"].replace(twice, ""),
        "sum.cu": twice + FILES["add.cu"],
    }
    assert hashed(moved) == hashed(FILES)


@pytest.mark.parametrize(
    "edits",
    [
        ("tanh", "sigmoid"),
        ("_int_mm", "_grouped_mm"),
        ("= 64", "= 128"),
        ("* 2", "* 3"),
        ("item + 1", "item + 1.0"),
        ("1e-6", "1e-5"),
        ('"fast"', '""'),
        ("first - second", "second - first"),
        ("kernel(x, eps=1e-6)", "kernel(x, tiny=1e-6)", "if eps", "if tiny"),
        ("mix(left, right):\n    return left / right", "mix(right, left):\n    return right / left"),
        ("self.low % self.high", "self.high % self.low"),
        ("TILE=32", "TILE=64"),
        ("TILE=32", "TILE=32, num_warps=8"),
        ("TILE: tl.constexpr", "TILE"),
        ('["count"]', '["Pointer"]'),
        ('meta["TILE"]', 'meta["count"]'),
        ("expf", "logf"),
        ("threadIdx.x", "threadIdx.y"),
        ("x / 2", "x / 4"),
        ("column < width", "width < column"),
        ("halve(source[column]) * expf(twice(", "twice(source[column]) * expf(halve("),
    ],
)
def test_any_code_that_the_function_reaches_changes_it(edited, edits):
    assert edited(*edits) != edited()


def test_it_is_the_same_on_every_python(edited):
    assert edited() == "b05302d8fd75db3a.2"


PLAIN = "def helper(x):\n    return x.sin()\n\ndef kernel(x):\n    return helper(x).abs()\n"


@pytest.mark.parametrize(
    ("default", "helper", "body"),
    [
        (None, "return x.sin()", "y = helper(x)\n    if new is not None:\n        y = y + new\n    return y.abs()"),
        (None, "return x.sin()", "y = helper(x).abs()\n    return y if new is None else y + new"),
        (None, "return x.sin() if extra is None else x + extra", "return helper(x, new).abs()"),
        (None, "return x.cos() if extra else x.sin()", "on = new is not None\n    return helper(x, extra=on).abs()"),
        (
            None,
            "return x.sin()",
            "if new is not None:\n        new = new.float()\n        x = x + new\n    return helper(x).abs()",
        ),
        (False, "return x.sin()", "if not new:\n        return helper(x).abs()\n    return x"),
        (0.0, "return x.sin()", "if new > 0 and x.ndim:\n        x = x / new\n    return helper(x).abs()"),
        (1.0, "return x.sin()", "return helper(x * new).abs()"),
        ("sum", "return x.sin()", "if new == 'mean':\n        x = x / 2\n    return helper(x).abs()"),
    ],
)
def test_without_an_option_a_function_is_what_it_was(hashed, default, helper, body):
    files = {"main.py": f"def helper(x, extra=None):\n    {helper}\n\ndef kernel(x, new={default!r}):\n    {body}\n"}
    assert hashed(files, new=default) == hashed({"main.py": PLAIN}) != hashed(files)


@pytest.mark.parametrize(
    "body",
    [
        "if new is None:\n        x = x + 1",
        "if x.ndim:\n        new = 2\n    if new is not None:\n        x = x + new",
        "for _ in range(2):\n        if new:\n            x = x + 1\n        new = True",
        "def turn_on():\n        nonlocal new\n        new = True\n    turn_on()\n    if new:\n        x = x + 1",
    ],
)
def test_code_that_an_option_s_default_can_reach_counts(hashed, body):
    def without_it(body):
        return hashed({"main.py": f"def kernel(x, new=None):\n    {body}\n    return x\n"}, new=None)

    assert without_it(body) != without_it(body.replace("x + ", "x - "))


def with_source(monkeypatch, edit):
    """From here on, fingerprints read `edit(path, text)` in place of the core's files."""
    getlines = linecache.getlines
    monkeypatch.setattr(linecache, "getlines", lambda file, *_: [edit(Path(file), "".join(getlines(file)))])


@pytest.mark.parametrize(
    ("old", "new", "stale"),
    [
        ('"enable_fp_fusion": True', '"enable_fp_fusion": False', {"popcorn"}),
        ("_STAGES = 3", "_STAGES = 2", {"popcorn"}),
        ('"--std=c++17"', '"--std=c++17", "--use_fast_math"', {"popcorn_cuda"}),
        ("x.data_ptr() % 16", "x.data_ptr() % 8", {"popcorn", "popcorn_cuda"}),
        ("choices[0])", "choices[-1])", {"popcorn", "popcorn_cuda"}),
        ("self._compiled", "self._built", set()),
        ("compiler_options", "triton_options", set()),
    ],
)
def test_compiler_options_and_launch_helpers_count_and_plumbing_does_not(monkeypatch, old, new, stale):
    pytest.importorskip("triton")
    functions = {name: IMPLEMENTATIONS["softmax"][name].function for name in ("popcorn", "popcorn_cuda")}
    before, found = {name: fingerprint(fn) for name, fn in functions.items()}, []
    with_source(monkeypatch, lambda path, text: found.append(old in text) or text.replace(old, new))
    assert {name for name, fn in functions.items() if fingerprint(fn) != before[name]} == stale
    assert any(found)


@pytest.mark.parametrize("op", ["rms_norm", "linear_cross_entropy", "gated_delta_rule"])
def test_every_variable_of_a_real_kernel_may_be_renamed(monkeypatch, op):
    pytest.importorskip("triton")
    function, rng, renamed = IMPLEMENTATIONS[op]["popcorn"].function, random.Random(0), []
    before = fingerprint(function)

    def scramble(path, text):
        tree = ast.parse(text)
        for definition in (node for node in tree.body if isinstance(node, ast.FunctionDef)):
            names = [node for node in ast.walk(definition) if isinstance(node, ast.Name)]
            parameters = {node.arg for node in ast.walk(definition) if isinstance(node, ast.arg)}
            new = {n.id: f"v{rng.getrandbits(40)}" for n in names if isinstance(n.ctx, ast.Store)}
            for node in (node for node in names if node.id in new and node.id not in parameters):
                node.id = new[node.id]
                renamed.append(node)
        return text if str(path) == function.__code__.co_filename else ast.unparse(tree)

    with_source(monkeypatch, lambda path, text: scramble(path, text) if SOURCE / "impls" in path.parents else text)
    assert fingerprint(function) == before
    assert len(renamed) > 100


def test_closures_and_code_without_source_are_told_apart():
    def make(factor):
        return lambda x: x * factor

    assert fingerprint(make(2)) == fingerprint(make(2)) != fingerprint(make(3))
    assert fingerprint(eval("lambda x: x + 1")) != fingerprint(eval("lambda x: x + 2"))


def test_both_passes_of_an_autograd_function_count():
    def make(factor):
        class Scale(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x)
            backward = staticmethod(lambda ctx, grad: grad * factor)

        apply = Scale.apply
        return lambda x: apply(x)

    assert fingerprint(make(2)) == fingerprint(make(2)) != fingerprint(make(3))


def test_a_registration_is_left_out_however_it_is_laid_out(edited):
    declare = "def declare(rule):\n    return lambda fn: fn\n\n@declare({})\ndef kernel"
    layouts = "lambda rows: rows", "\n    lambda rows: rows,\n", "lambda rows: 2 * rows"
    assert {edited("def kernel", declare.format(layout)) for layout in layouts} == {edited()}


def test_an_op_that_calls_another_outlives_the_other_s_new_option(monkeypatch):
    reference, found = popcorn.KERNELS["attn_varlen"].reference, []
    before = fingerprint(reference)

    def extend(path, text):
        tree = ast.parse(text)
        for node in (node for node in tree.body if getattr(node, "name", "") == "attn"):
            node.args.args.append(ast.arg("gate"))
            node.args.defaults.append(ast.Constant(None))
            node.body.insert(0, ast.parse("if gate is not None: q = q * gate").body[0])
            found.append(node)
            lines = text.splitlines()  # the other functions stay on their lines
            first, last = node.decorator_list[0].lineno - 1, node.end_lineno
            return "\n".join([*lines[:first], *[""] * (last - first), *lines[last:], ast.unparse(node)])
        return text

    with_source(monkeypatch, extend)
    assert fingerprint(reference) == before
    assert found
