import importlib
import itertools
import linecache
import sys

import pytest
import torch

from popcorn.spec._fingerprint import fingerprint

MAIN = """
import torch
from {package}.helpers import scale

BLOCK = 64

def unrelated():
    return 1

def kernel(x, eps=1e-6):
    return scale(torch.tanh(x), "fast") + BLOCK
"""
HELPERS = """
def scale(x, how):
    return inner(x) * 2

def inner(x):
    return x + 1

def unused(x):
    return x - 1
"""
NUMBERS = itertools.count()


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """The fingerprint of `kernel` after one replacement, in a package that always has the same name."""

    def build(old="", new=""):
        folder = tmp_path / str(next(NUMBERS)) / "sample"
        folder.mkdir(parents=True)
        assert old in MAIN + HELPERS
        (folder / "__init__.py").touch()
        (folder / "main.py").write_text(MAIN.format(package="sample").replace(old, new))
        (folder / "helpers.py").write_text(HELPERS.replace(old, new))
        monkeypatch.syspath_prepend(folder.parent)
        linecache.clearcache()
        try:
            return fingerprint(importlib.import_module("sample.main").kernel)
        finally:
            for name in [name for name in sys.modules if name.partition(".")[0] == "sample"]:
                del sys.modules[name]

    return build


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("eps=1e-6):", 'eps=0.000001):\n    """A docstring."""\n    # and a comment'),
        ('scale(torch.tanh(x), "fast")', "(scale(\n torch.tanh(x),\n 'fast',\n))"),
        ("def kernel(x, eps=1e-6):", "def kernel(x: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:"),
        ("return 1", "return 2"),
        ("x - 1", "x - 2"),
    ],
)
def test_layout_prose_and_unrelated_code_leave_it_alone(edited, old, new):
    assert edited(old, new) == edited()


@pytest.mark.parametrize(
    ("old", "new"),
    [("tanh", "sigmoid"), ("= 64", "= 128"), ("* 2", "* 3"), ("x + 1", "x + 2"), ("1e-6", "1e-5"), ("fast", "slow")],
)
def test_any_code_that_the_function_reaches_changes_it(edited, old, new):
    assert edited(old, new) != edited()


def test_it_is_the_same_on_every_python(edited):
    assert edited() == "af4ba0b0c87b22a7"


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
