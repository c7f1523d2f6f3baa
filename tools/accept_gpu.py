"""Says within five minutes whether Popcorn works on this machine's GPU, and exits with 1 if it doesn't.

    python tools/accept_gpu.py [PART...] [--budget SECONDS] [--logs FOLDER]

  gpu      the tests that skip without a GPU
  models   tests/models, on CUDA
  recipes  a step or two of each recipe of benchmarks/models.py, patched beside stock: losses and gradients must agree

The tests share the GPU. Some need it to themselves, so those that fail run once more, alone. A part that is not done
within the budget fails. It needs pytest, pytest-xdist, transformers, accelerate and peft, and no network. What the
recipes measure on first use is kept in build/cache, so a second run is quicker.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PARTS = ("gpu", "models", "recipes")
_MODELS = "tests/models/"
_REASON = re.compile("needs .*GPU")  # of a test's `skipif`
_RESULTS = "POPCORN_ACCEPT_RESULTS"  # the file to which this module, as a pytest plugin, appends each outcome
_TESTS_SHARE = 0.5  # of the budget, when the recipes come after
_SECOND_TRY_SECONDS = 25
_CLOSING_SECONDS = 15  # for the benchmark to start, and to end its processes
_FULL_SIZE_GIB, _WORKER_GIB = 70, 4
_MOST_LISTED = 8


@dataclass(frozen=True)
class Verdict:
    summary: str
    problems: list[str]
    notes: list[str] = field(default_factory=list)


def pytest_collection_modifyitems(items: list[Any]) -> None:
    def needs_a_gpu(item: Any) -> bool:
        return any(_REASON.search(mark.kwargs.get("reason", "")) for mark in item.iter_markers("skipif"))

    items[:] = [item for item in items if item.nodeid.startswith(_MODELS) or needs_a_gpu(item)]
    for item in items:
        _note(item.nodeid, "unfinished")


def pytest_collectreport(report: Any) -> None:
    if report.failed:
        _note(report.nodeid, "failed")


def pytest_runtest_logreport(report: Any) -> None:
    if "PYTEST_XDIST_WORKER" not in os.environ and (report.when == "call" or not report.passed):
        _note(report.nodeid, report.outcome)


def _note(test: str, outcome: str) -> None:
    with open(os.environ[_RESULTS], "a") as file:
        file.write(json.dumps([test, outcome]) + "\n")


def run(command: Sequence[object], log: Path, deadline: float, **variables: str) -> int | None:
    """The exit status, or None if it was ended at the deadline."""
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, *map(str, command)],
            cwd=ROOT,
            env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"} | variables,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
    try:
        return process.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # so that pytest prints the failures so far
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_pytest(targets: Sequence[str], workers: int, log: Path, deadline: float) -> dict[str, str]:
    """Each test's outcome. They are saved as they come, so that a run that is ended has them too."""
    (results := log.with_suffix(".jsonl")).write_text("")
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    variables = {
        _RESULTS: str(results),
        "PYTHONPATH": path,
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
    }
    options = ["-q", "-p", "accept_gpu", "--tb=short", "--durations=20", "--continue-on-collection-errors"]
    options += [f"--numprocesses={workers}", "--dist=worksteal"] * (workers > 1)
    run(["-m", "pytest", *options, *targets], log, deadline, **variables)
    outcomes: dict[str, str] = {}
    for test, outcome in map(json.loads, results.read_text().splitlines()):
        if outcome != "unfinished" or test not in outcomes:  # each worker lists the tests, even one that starts late
            outcomes[test] = outcome
    return outcomes


def check_tests(parts: Sequence[str], workers: int, logs: Path, deadline: float) -> dict[str, Verdict]:
    def part_of(test: str) -> str:
        return "models" if test.startswith(_MODELS) else "gpu"

    files = {path.relative_to(ROOT).as_posix(): path.read_text() for path in sorted(ROOT.glob("tests/**/test_*.py"))}
    targets = [name for name, text in files.items() if part_of(name) == "models" or "GPU" in text or "_gpu" in text]
    targets = [name for name in targets if part_of(name) in parts]
    first = run_pytest(targets, workers, logs / "tests.log", deadline - _SECOND_TRY_SECONDS)
    failed = [test for test, outcome in first.items() if outcome == "failed" and "::" in test]
    second = run_pytest(failed, 1, logs / "tests-alone.log", deadline) if failed else {}
    mended = [test for test in failed if second.get(test) == "passed"]
    verdicts = {}
    for part in parts:
        own = {test: "passed" if test in mended else found for test, found in first.items() if part_of(test) == part}
        counts = Counter(own.values())
        problems = [
            f"{test}: {found}" for bad in ("failed", "unfinished") for test, found in own.items() if found == bad
        ]
        verdicts[part] = Verdict(
            ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())),
            problems or ["no test ran"] * (not counts["passed"]),
            [f"{test}: passed only when alone" for test in mended if part_of(test) == part],
        )
    return verdicts


def check_recipes(tiny: bool, logs: Path, deadline: float) -> Verdict:
    (saved := logs / "recipes.jsonl").write_text("")
    budget = max(1, int(deadline - time.monotonic() - _CLOSING_SECONDS))
    command = ["benchmarks/models.py", "--variants", "stock", "popcorn", "--steps=1", "--check", f"--budget={budget}"]
    command += ["--out", saved, "--cache", ROOT / "build/cache", *["--tiny"] * tiny]
    status = run(command, log := logs / "recipes.log", deadline)
    rows = [json.loads(line) for line in saved.read_text().splitlines()]
    ran = sum(row["variant"] == "popcorn" and "error" not in row for row in rows)
    problems = [line.removeprefix("FAILED ") for line in log.read_text().splitlines() if line.startswith("FAILED ")]
    if status != 0 and not problems:
        problems = ["it was not done within the budget" if status is None else f"it ended with status {status}"]
    return Verdict(f"{ran} ran patched{', with tiny models' * tiny}", problems)


def describe(verdicts: dict[str, Verdict]) -> str:
    lines = []
    for part, verdict in verdicts.items():
        lines.append(f"{part:<8} {'FAILED' if verdict.problems else 'ok':<7} {verdict.summary}")
        for found in (verdict.problems, verdict.notes):
            more = [f"and {len(found) - _MOST_LISTED} more"] * (len(found) > _MOST_LISTED)
            lines += [f"  {text[:200]}" for text in (*found[:_MOST_LISTED], *more)]
    return "\n".join(lines)


def main() -> None:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    parser.add_argument("--budget", type=int, default=300, help="seconds in all; default: %(default)s")
    parser.add_argument("--logs", type=Path, default=ROOT / "build/accept", help="default: build/accept")
    options = parser.parse_args()
    for part in set(options.parts) - set(PARTS):
        parser.error(f"unknown part {part!r}; choose from {', '.join(PARTS)}")
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"rejected: torch {torch.__version__} finds no GPU; see `nvidia-smi` and `popcorn doctor`")
    gpu, parts, logs = torch.cuda.get_device_properties(0), options.parts or PARTS, options.logs.resolve()
    gib = gpu.total_memory / 2**30
    logs.mkdir(parents=True, exist_ok=True)
    verdicts = {}
    if tests := [part for part in PARTS[:2] if part in parts]:
        workers = max(1, min(os.cpu_count() or 1, int(gib / _WORKER_GIB)))
        verdicts = check_tests(
            tests, workers, logs, start + options.budget * (_TESTS_SHARE if "recipes" in parts else 1)
        )
        print(describe(verdicts), flush=True)
    if "recipes" in parts:
        verdicts["recipes"] = check_recipes(gib < _FULL_SIZE_GIB, logs, start + options.budget)
        print(describe({"recipes": verdicts["recipes"]}))
    is_rejected = any(verdict.problems for verdict in verdicts.values())
    word = "rejected" if is_rejected else "accepted"
    print(f"{word}: {gpu.name} with torch {torch.__version__}, in {time.monotonic() - start:.0f} s; logs are in {logs}")
    sys.exit(is_rejected)


if __name__ == "__main__":
    main()
