import json
import random
from dataclasses import replace
from pathlib import Path

import pytest

from popcorn._loop import log
from popcorn._loop.verdict import KEEP, REVERT, Result, judge, summarize, total_ms
from popcorn._records.record import Timing

# As the first release wrote it. It must keep its meaning.
VERSION_1 = {
    "version": 1,
    "op": "faint",
    "date": "2026-01-01T00:00:00+00:00",
    "contract": "c",
    "device": "d",
    "backward": True,
    "reps": 5,
    "verdict": "KEEP",
    "total_ms": 2.0,
    "cases": [
        {
            "case": "rows=1",
            "status": "pass",
            "time": {
                "time_ms": 2.0,
                "noise_ms": 0.02,
                "forward_ms": 1,
                "backward_ms": 1.0,
                "host_ms": 0.1,
                "anchor_ms": 0.05,
                "host_bound": False,
            },
        }
    ],
}


def run(*cases, anchor=1.0, jitter=lambda: 1.0):
    """Each case is its time on the device and on the host."""
    timings = [[Timing(device * jitter(), 0, 0, 0, host * jitter(), 0) for _ in range(5)] for device, host in cases]
    return [Result(str(i), "pass", time=summarize(t, anchor, "cuda")) for i, t in enumerate(timings)]


@pytest.mark.parametrize(
    ("best", "now", "anchor", "verdict"),
    [
        ((1.0, 0.1), (0.97, 0.2), 1.0, KEEP),
        ((1.0, 0.1), (0.97, 0.1), 0.5, KEEP),  # the host's speed says nothing about the device's
        ((1.0, 0.1), (0.992, 0.01), 1.0, REVERT),
        ((0.01, 0.1), (0.001, 0.1), 1.0, REVERT),
        ((0.01, 0.1), (0.01, 0.085), 1.0, REVERT),
        ((0.01, 0.1), (0.01, 0.085), 9.0, REVERT),
        ((0.01, 0.1), (0.01, 0.06), 1.0, KEEP),
        ((0.01, 0.1), (0.01, 0.06), 0.6, REVERT),
    ],
)
def test_a_gain_must_exceed_what_drift_explains(best, now, anchor, verdict):
    assert judge(run(now, anchor=anchor), run(best)).verdict == verdict


def test_unsteady_times_need_a_larger_gain():
    factors = iter([0.9, 1, 1.1, 1, 1.0, 1, 0.9, 1, 1.1, 1])
    assert judge(run((0.95, 0.1), jitter=lambda: next(factors)), run((1.0, 0.1))).verdict == REVERT


def test_one_failing_case_reverts_even_a_first_run():
    assert judge([*run((1.0, 0.1)), Result("1", "oom")], None).verdict == REVERT


@pytest.mark.parametrize("seed", range(20))
def test_an_unchanged_candidate_on_a_drifting_host_is_kept_at_most_once_in_20(seed):
    rng = random.Random(seed)

    def measured():
        host, device = rng.choice([1, 1, 1, 2]) * rng.uniform(0.85, 1.15), rng.uniform(0.99, 1.01)
        cases = [(ms * device, 0.08 * host) for ms in (0.02, 0.06, 0.1, 0.3)]
        return run(*cases, anchor=host * rng.uniform(0.9, 1.1), jitter=lambda: rng.uniform(0.995, 1.005))

    best, keeps = measured(), 0
    for now in (measured() for _ in range(20)):
        if judge(now, best).verdict == KEEP:
            best, keeps = now, keeps + 1
    assert keeps <= 1


@pytest.fixture
def entry(tmp_path):
    (tmp_path / "log").write_text(json.dumps({**VERSION_1, "added later": 1}) + "\n")
    (found,) = log.read(tmp_path / "log", "faint")
    assert total_ms(found.cases) == 2.0
    return found


def test_runs_compare_only_with_their_like(entry):
    assert log.best_kept([entry], replace(entry, tag="other", fingerprint="other").series) == entry
    other_case = [replace(entry.cases[0], case="rows=2")]
    for change in ({"contract": "new"}, {"device": "new"}, {"backward": False}, {"reps": 1}, {"cases": other_case}):
        assert log.best_kept([entry], replace(entry, **change).series) is None
    assert log.best_kept([replace(entry, verdict=REVERT)], entry.series) is None


@pytest.mark.parametrize(
    "line",
    [
        json.dumps(VERSION_1)[:90].encode(),
        b"\xff\x00",
        b"[1]",
        json.dumps({**VERSION_1, "version": 2}).encode(),
        json.dumps({**VERSION_1, "cases": [{"case": 1}]}).encode(),
        json.dumps({**VERSION_1, "total_ms": "quick"}).encode(),
    ],
    ids=["torn", "binary", "no object", "newer", "no case", "no time"],
)
def test_a_bad_last_line_loses_nothing_else(entry, tmp_path, line):
    path = tmp_path / "log"
    path.write_bytes(path.read_bytes() + line)
    log.append(path, replace(entry, tag="next"))
    with pytest.warns(RuntimeWarning, match="skipping line 2"):
        assert log.read(path, "faint") == [entry, replace(entry, tag="next")]


def test_status_shows_and_draws_text_as_text(loop, entry):
    pytest.importorskip("matplotlib")
    failed = replace(entry, verdict=REVERT, total_ms=None, cases=[Result("rows=1", "fail")], note="a\x1b[2J\nb")
    for later in (replace(entry, tag=r"$\oops$"), replace(entry, verdict=REVERT), failed):
        log.append(Path("log"), later)
    code, text = loop.text("loop", "status", "faint", "--log", "log", "--plot", "progress.svg")
    assert code == 0
    assert "revert streak  2" in text
    assert "a [2J b" in text
    assert all(label in Path("progress.svg").read_text() for label in ("kept", "reverted", "failed", "oops"))
    assert loop.text("loop", "status", "faint", "--log", "log", "--plot", "progress.doc")[0] == 2
