"""The stub of `popcorn.kernels` and the pages under docs/ops follow from the ops' declarations."""

import inspect
import re
import runpy
import types
import typing
from pathlib import Path

import pytest

import popcorn
from popcorn import kernels

ROOT = Path(__file__).parent.parent
generate = types.SimpleNamespace(**runpy.run_path(str(ROOT / "tools/generate.py")))
PAGES = {path.name: path.read_text("utf-8") for path in (ROOT / generate.DOCS).glob("*.md")}


def test_the_files_are_up_to_date():
    outdated = ", ".join(str(path.relative_to(ROOT)) for path in generate.changes())
    assert not outdated, f"out of date: {outdated}; run `{generate.COMMAND}`"


def test_edited_missing_and_leftover_files_are_noticed_and_mended(tmp_path):
    generate.main(tmp_path)
    edited, missing, leftover = (tmp_path / generate.DOCS / name for name in ("scans.md", "README.md", "gone.md"))
    edited.write_text("edited")
    missing.rename(leftover)
    assert generate.changes(tmp_path).keys() == {edited, missing, leftover}
    generate.main(tmp_path)
    assert not generate.changes(tmp_path)


@pytest.fixture(scope="module")
def stub():
    """The stub, run as a module: its annotations must name things that exist."""
    scope = {"__name__": "stub"}
    exec((ROOT / generate.STUB).read_text("utf-8"), scope)
    return scope["__annotations__"]


def variants(owner, name):
    """Each overload of a method. They are looked up by name, as `@overload` leaves only a placeholder."""
    named = types.SimpleNamespace(__module__=owner.__module__, __qualname__=f"{owner.__name__}.{name}")
    return typing.get_overloads(named) or [getattr(owner, name)]


def parameters(fn):
    return [(p.name, p.kind, p.default) for p in inspect.signature(fn).parameters.values() if p.name != "self"]


def test_the_stub_has_the_real_parameters_and_docstrings(stub):
    assert list(stub) == kernels.__all__
    for name, declared in stub.items():
        op, calls = popcorn.KERNELS[name], variants(declared, "__call__")
        assert parameters(calls[-1]) == parameters(declared.explain) == parameters(op)
        assert parameters(variants(declared, "reference")[-1]) == parameters(op.reference)
        assert inspect.getdoc(calls[0]) == inspect.getdoc(op)


def test_the_stub_knows_when_the_state_is_returned(stub):
    alone, with_state, either = (inspect.signature(call) for call in variants(stub["gla"], "__call__"))
    assert alone.parameters["output_final_state"].annotation == typing.Literal[False]
    assert with_state.parameters["output_final_state"].annotation == typing.Literal[True]
    assert typing.get_origin(with_state.return_annotation) is tuple
    assert either.return_annotation == alone.return_annotation | with_state.return_annotation


def test_a_page_names_the_dtypes_of_a_tensor_that_takes_only_some_floats():
    rows = {name: generate.tensor_row(kernels.fp8_matmul._spec, name)[2] for name in ("a", "a_scale", "bias")}
    assert rows == {"a": "float8_e4m3fn or float8_e5m2", "a_scale": "float32", "bias": "any float"}


def test_the_index_leads_to_every_op_and_no_link_is_broken():
    assert sorted(re.findall(r"\.md#(\w+)\)", PAGES["README.md"])) == kernels.__all__
    for text in PAGES.values():
        for target, anchor in re.findall(r"\]\(([^#)]+)#?(\w*)\)", text):
            assert (ROOT / generate.DOCS / target).is_file()
            assert not anchor or f"\n## {anchor}\n" in PAGES[target]


@pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
def test_the_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", PAGES["README.md"], re.DOTALL)
    exec(example, {})
