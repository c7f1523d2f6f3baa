"""Stored evidence outlives an op's new optional parameters, and the first release's way of hashing."""

import itertools
import json
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import popcorn
from popcorn._loop import log
from popcorn._records import store
from popcorn._records.record import Record, Timing, stack_of
from popcorn._registry import IMPLEMENTATIONS, code_of
from popcorn.bench._stores import is_stale
from popcorn.spec._case import Case

FIXTURES = Path(__file__).parent / "fixtures"
MODULE = """
import popcorn
from torch import Tensor
from popcorn.spec import Float

@popcorn.kernel
def tripled(x: Float[Tensor, "... hidden"]{declared}):
    {reference}

@tripled.register("mine")
def mine(x{taken}):
    {mine}
"""
BIAS = {
    "declared": ', bias: Float[Tensor, "hidden"] | None = None',
    "reference": "y = x * 3\n    return y if bias is None else y + bias",
}
GAIN = {
    "declared": ", gain: float = 1.0",
    "reference": "return x * 3 * gain",
    "taken": ", gain=1.0",
    "mine": "return (x + x + x) * gain",
}
X = torch.ones(4, 8)


@pytest.fixture
def define(tmp_path):
    """Stores a pass of `mine`, and gives that record and a function that defines the op again."""
    numbers = itertools.count()

    def define(declared="", reference="return x * 3", taken="", mine="return x + x + x"):
        path = tmp_path / f"version{next(numbers)}.py"
        path.write_text(MODULE.format(declared=declared, reference=reference, taken=taken, mine=mine))
        return runpy.run_path(str(path))["tripled"]

    op, case = define(), Case.of({"rows": 4, "hidden": 8}, {"x": X.dtype}, {}, False)
    code, timing = code_of(op._spec, IMPLEMENTATIONS["tripled"]["mine"]), Timing(1e-3, 0, 0, 0, 0, None)
    record = Record("tripled", "mine", code, stack_of(X.device), case, "pass", timing=timing)
    store.append(store.local_store(tmp_path), [record])
    with popcorn.config(cache_dir=tmp_path):
        yield record, define


def level(op, **options):
    return next(c["evidence"] for c in op.explain(X, **options).as_dict()["candidates"] if c["name"] == "mine")


@pytest.mark.parametrize(
    "edit",
    [
        BIAS,
        {**BIAS, "taken": ", bias=None", "mine": "if bias is not None:\n        return x\n    return x + x + x"},
        GAIN,
    ],
)
def test_a_new_option_stales_only_the_calls_that_use_it(define, edit):
    record, define = define
    op = define(**edit)
    assert record.code.contract != op._spec.contract
    assert not is_stale(record)
    assert level(op) == "exact"
    assert level(op, **({"gain": 2.0} if edit is GAIN else {"bias": X[0]})) != "exact"


@pytest.mark.parametrize(
    "edit",
    [
        {**BIAS, "reference": "y = x * 4\n    return y if bias is None else y + bias"},
        {**GAIN, "declared": ", gain: float = 2.0"},
        {**GAIN, "mine": "return (x + x) * gain"},
    ],
)
def test_an_option_that_changes_the_old_calls_stales_them(define, edit):
    record, define = define
    assert level(define(**edit)) != "exact"
    assert is_stale(record)


def test_a_plan_of_the_first_release_finds_its_code_unchanged():
    differences = popcorn.Plan.load(FIXTURES / "plan-v1.json").differences()
    assert [text for text in differences if "reference" in text or "code" in text] == []


def test_a_loop_log_of_the_first_release_is_continued():
    [first, *_] = log.read(FIXTURES / "loop-v1.jsonl", "l2_norm")
    assert first.series == replace(first, contract=popcorn.KERNELS["l2_norm"]._spec.contract).series
    assert first.series != replace(first, contract="0123456789abcdef").series


def test_a_record_of_the_first_release_is_current_if_its_code_is():
    home = Path(popcorn.__file__).parent / "records"
    earlier = {new: old for old, new in json.loads((home / "carried.json").read_text())["l2_norm"].items()}
    record = next(r for r in store.read(home, "l2_norm") if r.impl == "torch")
    code = replace(record.code, fingerprint=earlier[record.code.fingerprint], contract=earlier[record.code.contract])
    assert not is_stale(replace(record, code=code))
    assert is_stale(replace(record, code=replace(code, fingerprint="0123456789abcdef")))
