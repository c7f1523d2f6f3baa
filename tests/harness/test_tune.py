import importlib
import itertools
import json

import pytest
import torch

import popcorn
from popcorn._cli import main
from popcorn._records.record import Timing, stack_of
from popcorn._runtime import tuning
from popcorn.bench._timing import tuner
from popcorn.bench._workers.turns import Lost, in_turns
from popcorn.plugin import differentiable
from popcorn.spec._fingerprint import fingerprint
from support import tuned_kernels
from support.tuned_kernels import pause

CPU = torch.device("cpu")


@pytest.fixture
def tables(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "TABLES", tmp_path)
    tuning.tables.cache_clear()
    yield lambda table: (tuning.write(tmp_path / "cpu.json", table), tuning.tables.cache_clear(), pause._chosen.clear())
    tuning.tables.cache_clear()


def test_jobs_take_turns_and_a_lost_one_costs_no_other():
    jobs = ["hangs", "a", "dies preparing", "raises", "b", "c"]
    found = list(in_turns(jobs, tuned_kernels.prepare, CPU, workers=2, timeout=3))
    lost = {one.job: one.reason for one in found if isinstance(one, Lost)}
    assert lost == {
        "dies preparing": "its process ended: exit status 1",
        "raises": "ValueError: no such job",
        "hangs": "it was not ready within 3 s",
    }
    turns = [one for one in found if not isinstance(one, Lost)]
    assert sorted(job for job, _, _ in turns) == ["a", "b", "c"]
    assert all(before[2] <= after[1] for before, after in itertools.pairwise(turns))


def test_a_sweep_times_the_pass_that_a_setting_is_for_and_skips_settings_that_fail(monkeypatch, tables):
    used = []

    def backward(needs, grads, saved, *constants):
        used.append(pause(-1, 8))
        if used[-1][1]:
            raise RuntimeError("out of resources")
        return grads

    def clock(step):
        step()
        return Timing(100.0 * used[-1][0], 0, 1 / used[-1][0], 0, 0, None)

    monkeypatch.setattr(tuner, "measure", clock)
    apply, op = differentiable(lambda needs, x: (x.clone(), ()), backward), popcorn.KERNELS["sigmoid"]
    op.register("tuned")(lambda x: apply(x))
    series = tuner.series_for([op], ["tuned"], stack_of(CPU))[0]
    sweeps = list(tuner.prepare(series, CPU)())
    assert sweeps == [tuner.Sweep(pause.name, (8,), {(1, 0): 1.0, (2, 0): 0.5})]
    tables(tuner.updated({"other": [[[1], [2]]]}, tuner.best_of(sweeps)))
    assert (pause(-1, 8), pause(-1, 16)) == ((2, 0), (1, 0))
    assert tuning.tables()["cpu"]["other"] == [[[1], [2]]]


def test_the_default_stays_unless_another_setting_clearly_wins_on_the_whole():
    def best(*others):
        (sweep,) = tuner.best_of(tuner.Sweep("t", (), {(0,): 1.0, (1,): other}) for other in others)
        return next(iter(sweep.ratios))

    assert [best(0.995), best(0.9, 1.2), best(0.8, 1.1)] == [(0,), (0,), (1,)]


def test_a_setting_that_is_no_longer_a_choice_gives_way_to_the_default(tables):
    tables({pause.name: [[[8], [7, 7]]]})
    assert pause(-1, 8) == (1, 0)


def test_a_kernels_own_settings_are_in_its_fingerprint(tables):
    before = fingerprint(tuned_kernels.paused)
    tables({"other": [[[8], [2, 0]]]})
    assert fingerprint(tuned_kernels.paused) == before
    tables({pause.name: [[[8], [2, 0]]]})
    assert fingerprint(tuned_kernels.paused) != before


def test_every_shipped_setting_is_a_choice_of_its_kernel():
    pytest.importorskip("triton")
    for path in tuning.TABLES.glob("*.json"):
        for name, entries in json.loads(path.read_text()).items():
            module, _, function = name.rpartition(".")
            choices = getattr(importlib.import_module(f"popcorn.impls.{module}"), function).choices
            assert all(tuple(setting) in choices(*key) for key, setting in entries), name


def test_interrupted_tuning_leaves_an_earlier_table_as_it_was(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(tuner, "series_for", lambda *_: ["a job"])
    monkeypatch.setattr("popcorn._cli.tune.in_turns", interrupt)
    (earlier := tmp_path / "table.json").write_text('{"kernel": []}')
    assert main(["bench", "tune", "--device", "cpu", "--out", str(earlier)]) == 130
    assert earlier.read_text() == '{"kernel": []}'
    assert main(["bench", "tune", "--device", "cpu", "--out", str(earlier / "table.json")]) == 2


def test_tuning_without_a_gpu_says_so(capsys):
    assert main(["bench", "tune", "rms_norm", "--device", "cpu"]) == 2
    assert "no kernel of Popcorn's own" in capsys.readouterr().err
