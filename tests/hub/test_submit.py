"""`popcorn bench submit` on submitit's local executor, which runs and requeues real processes."""

import functools
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import popcorn
from popcorn._cli import main, submit
from popcorn._records import store
from popcorn.bench._cases.text import parse_case
from popcorn.bench._workers import cluster
from popcorn.bench._workers.schedule import series_of

SUBMIT = "submit triple --import hub.traced_kernels --cluster local --device cpu --workers 1"


@pytest.fixture(autouse=True)
def trace(tmp_path, monkeypatch):
    sys.modules.pop("hub.traced_kernels", None)
    monkeypatch.setenv("TRACE", str(tmp_path))


def case(hidden):
    return f"hidden={hidden},rows=50,x=fp32"


def preempt(folder, job_is_over):
    """As Slurm does: SIGTERM to every process of the job, and the signal on which submitit requeues it."""
    while not (folder / "waiting").exists():
        assert not job_is_over
        time.sleep(0.05)
    worker, job = map(int, (folder / "waiting").read_text().split())
    os.kill(worker, signal.SIGTERM)
    time.sleep(0.5)  # the job sees its worker die before it learns why
    os.kill(job, signal.SIGTERM)
    while not list(folder.glob("cache/jobs/*/shards/*/triple/*.parquet")):
        assert not job_is_over
        time.sleep(0.05)
    os.kill(job, signal.SIGUSR2)
    return worker


def test_a_preempted_job_resumes_and_the_shards_are_merged(cli, tmp_path):
    import hub.traced_kernels  # noqa: F401

    spec, shards = popcorn.KERNELS["triple"]._spec, ([], [])
    for hidden in range(8, 200, 8):
        shards[series_of(spec, parse_case(spec, case(hidden))) % 2].append(hidden)
    widths = [*shards[0][:3], shards[1][0]]
    (tmp_path / f"wait-at-{widths[1]}").touch()
    over = []
    with ThreadPoolExecutor() as threads:
        preempted = threads.submit(preempt, tmp_path, over)
        try:
            report = cli(
                f"{SUBMIT} --shards 2 --out {tmp_path / 'out'} --json --case {' --case '.join(map(case, widths))}"
            )
        finally:
            over.append(True)

    assert [(row["pass"], row["timed"]) for row in report["results"]] == [(4, 4), (4, 4)]
    records = store.read(tmp_path / "out", "triple")
    expected = {(impl, case(hidden), "pass") for impl in ("torch", "traced") for hidden in widths}
    assert {(r.impl, str(r.case), r.status) for r in records if r.timing} == expected
    assert len(records) == len(expected)
    assert "Requeued job" in "".join(path.read_text() for path in tmp_path.glob("cache/jobs/*/logs/*.out"))
    calls = [tuple(map(int, line.split())) for line in (tmp_path / "calls").read_text().splitlines()]
    graded = [worker for worker, width in calls if width == widths[0]]
    assert preempted.result() == graded[0] != graded[-1]


def test_a_job_that_fails_is_reported_with_its_log(cli, tmp_path):
    message = cli("submit rms_norm --backend popcorn --cluster local --device cpu --shards 1", expect=1)
    [log] = tmp_path.glob("cache/jobs/*/logs/*.out")
    assert f"popcorn runs on cuda, not on cpu); see {log}" in message
    assert "1 of 1 jobs did not finish" in message


def test_the_command_that_repeats_a_failure_imports_the_op(cli):
    sys.modules.pop("support.faulty_kernels", None)
    imports = "--import support.faulty_kernels"
    job = f"--backend wrong --case {case(8)} --cluster local --device cpu --shards 1 --workers 1"
    [finding] = cli(f"submit double {imports} {job} --json", expect=1)["findings"]
    assert finding["reproduce"].endswith(imports)


@pytest.fixture
def gpus(monkeypatch):
    def have(visible, count, free=()):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(submit, "_free_indices", lambda: free)

    return have


@pytest.mark.parametrize(
    ("visible", "count", "free", "wanted", "expected"),
    [
        ("5", 1, [], 1, "5"),
        ("6, 2,3", 3, [0, 1, 2], 2, "6,2"),
        ("6,2,3", 3, [2], 2, "3,6"),
        ("GPU-8f1c,GPU-77aa", 2, [1], 1, "GPU-77aa"),
        ("MIG-GPU-8f1c/1/0,MIG-0b1d", 1, [], 1, "MIG-GPU-8f1c/1/0"),
        (None, 4, [1, 3], 1, "1"),
    ],
)
def test_a_local_job_gets_only_gpus_that_the_caller_may_use(gpus, visible, count, free, wanted, expected):
    gpus(visible, count, free)
    assert submit._local_gpus(wanted) == {"CUDA_VISIBLE_DEVICES": expected}


def test_a_local_job_starts_with_its_gpus_visible(cli, gpus, tmp_path, monkeypatch):
    def run_jobs(works, *arguments):
        report = functools.partial(os.system, f"printenv CUDA_VISIBLE_DEVICES > {tmp_path / 'seen'}")
        return cluster.run_jobs([report], *arguments)

    gpus("GPU-8f1c,GPU-77aa", 2, [1])
    monkeypatch.setattr(submit, "run_jobs", run_jobs)
    cli("submit rms_norm --cluster local --shards 1")
    assert (tmp_path / "seen").read_text() == "GPU-77aa\n"


@pytest.mark.parametrize(("visible", "count"), [("", 0), ("-1", 0), ("3", 1)])
def test_a_local_job_is_refused_gpus_that_are_hidden(cli, gpus, visible, count):
    gpus(visible, count)
    assert f"has {count} with CUDA_VISIBLE_DEVICES={visible!r}" in cli("submit --cluster local --gpus 2", expect=2)


def test_mistakes_are_found_before_anything_is_queued(cli, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "use a login node" in cli("submit rms_norm", expect=2)
    assert "did you mean 'aten'" in cli("submit rms_norm --backend atne", expect=2)
    assert "lacks x" in cli("submit rms_norm --case rows=1", expect=2)
    for option, message in [("comment=a\nrm -r b", "write NAME or NAME=VALUE"), ("time=5", "see --minutes")]:
        with pytest.raises(SystemExit):
            main(["bench", "submit", "--sbatch", option])
        assert message in capsys.readouterr().err
    assert not (tmp_path / "cache" / "jobs").exists()
