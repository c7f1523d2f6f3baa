from dataclasses import replace
from datetime import timedelta

from hub.evidence import crossing, dataset, keep, record
from hub.server import REPO
from popcorn._records import store
from popcorn.impls._records import RECORDS


def later(record):
    return replace(record, date=record.date + timedelta(days=1))


def test_a_reviewer_sees_what_a_pull_request_changes(cli, hub, tmp_path):
    main = dataset(tmp_path / "main", crossing())
    hub.commit("main", main)
    new = [
        record("aten", 2, 0.015625),  # now the fastest
        record("aten", 16, 1.125),  # slower, but within the margin
        record("torch", 128, 4.0),
        record("aten", 1024, status="crash", detail="\x1b[2Jgone"),
        record("aten", 4096, status="fail"),  # known
    ]
    hub.commit("refs/pr/1", main | dataset(tmp_path / "new", map(later, new)))
    report = cli(f"diff {REPO} --revision refs/pr/1 --json")
    assert (report["new"], report["stale"], report["implausible"], report["removed_failures"]) == (5, 0, [], [])
    winners = {row["case"].split(",")[1]: (row["was"], row["now"]) for row in report["winners"]}
    assert winners == {"rows=2": ("torch", "aten"), "rows=1024": ("aten", "torch")}
    assert [(row["backend"], row["before_ms"], row["after_ms"]) for row in report["regressions"]] == [("torch", 2, 4)]
    assert [(row["status"], row["detail"]) for row in report["failures"]] == [("crash", " [2Jgone")]
    assert "Changed winners: 2" in cli(f"diff {REPO}@refs/pr/1")
    assert not (tmp_path / "cache").exists()

    hub.commit("refs/pr/2", dataset(tmp_path / "rewritten", [r for r in crossing() if r.status == "pass"]))
    assert [row["status"] for row in cli(f"diff {REPO}@refs/pr/2 --json")["removed_failures"]] == ["fail"]


def test_your_own_records_are_compared_with_the_pulled_ones(cli, tmp_path):
    assert "no records of your own" in cli("diff", expect=2)
    dataset(tmp_path / "team", crossing())
    keep([later(record("aten", 128, 8.0))])
    assert cli("diff --json")["regressions"] == []
    against = cli(f"diff --against {tmp_path / 'team'} --json")
    cli(f"pull --repo {tmp_path / 'team'}")
    assert cli("diff --json") == against
    assert (len(against["regressions"]), len(against["winners"])) == (1, 1)


def test_real_times_are_possible_and_a_hundredth_of_one_is_not(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("POPCORN_SKIP_REPORTS", "1")
    keep(real := [r for r in store.read(RECORDS, "rms_norm") if r.timing])
    assert cli("diff --json")["new"] == len(real) > 50
    large = max((r for r in real if r.impl == "popcorn" and not r.case.grad), key=lambda r: r.timing.fwd_ms)
    forged = replace(large, timing=replace(large.timing, fwd_ms=large.timing.fwd_ms / 100))
    keep([later(forged)])
    worst = cli("diff --json", expect=1)["implausible"][0]
    assert (worst["verdict"], worst["case"]) == ("impossible", str(large.case))
