from dataclasses import replace

import pytest

from popcorn._records.record import Record, Timing
from popcorn._registry import code_of
from popcorn.bench._stores import _worth_shipping
from popcorn.plugin import Rule
from popcorn.spec._case import DETERMINISTIC, Case
from support.records import H100
from support.toy import Spy, make_op

TIMING = Timing(1.0, 0.0, 0.0, 0.0, 0.0, None)


@pytest.fixture
def record():
    op = make_op()
    Spy(op).add("mine", lambda *arguments: None, Rule("needs hidden of at most 64", lambda hidden: hidden <= 64))
    code = code_of(op._spec, op._router.implementations()["mine"])

    def make(status, hidden=8, traits=(), **fields):
        case = Case.of({"rows": 4, "hidden": hidden}, {"x": "float32", "gain": "float32"}, {}, False)
        return replace(Record(op.__name__, "mine", code, H100, replace(case, traits=traits), status), **fields)

    return make


def test_a_stale_record_stays_until_the_new_code_is_timed_or_fails_on_its_device(record):
    old = record("pass", timing=TIMING)
    old = replace(old, code=replace(old.code, fingerprint="earlier"))
    elsewhere = replace(H100, device="NVIDIA H200")
    for new in record("pass"), record("pass", timing=TIMING, stack=elsewhere), record("fail", traits=(DETERMINISTIC,)):
        assert _worth_shipping([old, new]) == [new, old]
    for new in record("pass", timing=TIMING), record("fail"):
        assert _worth_shipping([old, new]) == [new]


def test_a_refusal_is_shipped_only_while_its_limit_holds(record):
    holding, lifted = record("unsupported", hidden=128), record("unsupported", hidden=64)
    assert _worth_shipping([holding, lifted]) == [holding]
