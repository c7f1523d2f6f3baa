"""Every version must open the first format. The fixture is never written again.

It is what `popcorn bench run double --import support.faulty_kernels --backend wrong --backend picky` wrote on a CPU.
"""

from datetime import UTC, datetime
from pathlib import Path

import pytest

from hub.evidence import pulled_records
from popcorn._records import store
from popcorn._records.catalogue import take
from popcorn._records.record import Code, Stack

STORE = Path(__file__).parents[1] / "fixtures" / "store-v1"
SMALL, LARGE = "hidden=8,rows=2,x=fp32", "hidden=8,rows=50,x=fp32,grad"
WRONG = "with plain values: the output is off by 979 times what is allowed; [6, 6] is 6.4079, not 6.10276"

pytestmark = pytest.mark.filterwarnings("error:skipping the records")


def test_every_row_and_column_is_read():
    assert store.ops_in(STORE) == ["double"]
    records = store.read(STORE, "double")
    assert sorted((r.impl, str(r.case), r.status, r.detail, bool(r.timing)) for r in records) == [
        ("picky", SMALL, "unsupported", "needs more than ten rows, got rows=2", False),
        ("picky", LARGE, "pass", "", True),
        ("torch", SMALL, "pass", "", True),
        ("torch", LARGE, "pass", "", True),
        ("wrong", SMALL, "fail", WRONG, False),
        ("wrong", LARGE, "fail", WRONG, False),
    ]
    [passed] = [r for r in records if r.impl == "picky" and r.timing]
    assert passed.code == Code("585262ea51722ba4", "", "4e9db7cca19e5a17", rules=1)
    assert passed.stack == Stack("cpu", "AMD EPYC (AVX512)", "x86_64", "2.16.0+cu132", "")
    assert (passed.error, passed.depth, passed.date) == (0, "probed", datetime(2026, 12, 25, 15, 52, 22, tzinfo=UTC))
    times = {"fwd_ms": 0.008303, "fwd_spread_ms": 0.000596, "bwd_ms": 0.03412, "bwd_spread_ms": 0.0071745}
    assert {name: getattr(passed.timing, name) for name in times} == pytest.approx(times, rel=1e-5)
    assert (passed.timing.host_ms, passed.timing.peak_bytes) == (0, None)


def test_dispatch_finds_every_verdict_through_its_index():
    [catalogue] = store.catalogues(STORE, "double")
    names = ("picky", "torch", "wrong")
    shelves = [shelf for impl in names for f in catalogue.families(impl) for shelf in catalogue.shelves(impl, f)]
    assert set(take(shelves, 100)) == {r for r in store.read(STORE, "double") if r.status != "unsupported"}


def test_it_can_be_merged_and_pulled(cli, tmp_path):
    cli(f"merge {STORE} --out {tmp_path / 'merged'}")
    cli(f"pull --repo {STORE}")
    assert pulled_records() == set(store.read(tmp_path / "merged", "double")) == set(store.read(STORE, "double"))
