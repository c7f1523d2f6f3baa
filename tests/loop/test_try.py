import contextlib
import json
import multiprocessing
import socket
import threading
from pathlib import Path

import pytest
import torch

import popcorn
from popcorn._loop import channel, process, promotion
from popcorn._loop.child import Job
from popcorn._loop.sample import sample
from popcorn._records.parquet import SCHEMA_VERSION
from popcorn._records.record import Record, stack_of
from popcorn._registry import code_of
from popcorn.bench._cases.inputs import misaligned, reversed_axes, sliced
from popcorn.spec._case import Case
from support.processes import run_python

SLOW = """
def faint(x, gain):
    time.sleep(0.05 * is_being_timed())
    return right(x, gain)
"""


def test_the_loop_keeps_a_gain_reverts_a_loss_and_writes_only_its_log(loop, tmp_path):
    words = "--forward-only", "--reps", "1"
    runs = [loop.attempt(source, *words, "--tag", tag) for source, tag in ((SLOW, "a"), ("", "b"), (SLOW, "c"))]
    assert [(code, entry["verdict"]) for code, entry in runs] == [(0, "KEEP"), (0, "KEEP"), (1, "REVERT")]
    first, second, third = (entry for _, entry in runs)
    assert third["best_ms"] == second["total_ms"]
    assert first["fingerprint"] == third["fingerprint"] != second["fingerprint"]
    assert not second["backward"]
    (log,) = (path for path in (tmp_path / "cache").rglob("*") if path.is_file())
    assert log == tmp_path / "cache" / f"v{SCHEMA_VERSION}" / "loop" / "faint.jsonl"
    assert [json.loads(line) for line in log.read_text().splitlines()] == [first, second, third]
    assert popcorn.KERNELS["faint"].backends() == ("torch",)
    _, status = loop.json("loop", "status", "faint", "--last", "2")
    assert [status[name] for name in ("experiments", "keeps", "revert_streak", "best_tag")] == [3, 2, 1, "b"]
    assert [row["tag"] for row in status["recent"]] == ["b", "c"]


def test_a_new_kernel_passes_and_is_promoted_without_a_record(loop, tmp_path):
    assert loop.text("new", "kernel", "faint")[0] == 0
    code, text = loop.text("loop", "try", "faint", "--device", "cpu", "--reps", "1", "--cases", "2", "--vs", "torch")
    assert code == 0
    assert text.count("\npass ") == 2
    assert "the speed of torch; the first passing run is the baseline" in text
    assert "never overwritten" in loop.text("new", "kernel", "faint")[1]
    limit = 'LIMITS = [Rule("takes 24 rows, for inference", lambda rows, grad: rows == 24 and not grad)]'
    loop.candidate.write_text(f"{loop.candidate.read_text()}\n{limit}\n")
    code, text = loop.text("loop", "promote", "faint", "--device", "cpu", "--workers", "1")
    assert (code, text.splitlines()[-1][:8]) == (0, "PROMOTED")
    assert not list(tmp_path.rglob("*.parquet"))


def test_a_built_in_op_with_several_outputs_and_integer_inputs(loop):
    loop.text("new", "kernel", "grpo_offpolicy")
    case = str(
        min(sample(popcorn.KERNELS["grpo_offpolicy"]._spec, "cpu", 99, True), key=lambda c: dict(c.dims)["vocab"])
    )
    code, entry = loop.json("loop", "try", "grpo_offpolicy", "--device", "cpu", "--reps", "1", "--case", case)
    assert (code, entry["cases"][0]["detail"]) == (0, "")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def faint(x, gain): os._exit(3)", "crash: its process ended: exit status 3"),
        ("def faint(x, gain): os.kill(os.getpid(), 9)", "oom: its process ended"),
        ("def faint(x, gain): raise torch.OutOfMemoryError('full')", "oom: OutOfMemoryError: full"),
        ("def faint(x, gain): return nothing", "error: NameError: name 'nothing'"),
        ("def faint(x, gain) return", "error: on import: SyntaxError"),
        ("from torch import no_such_name", "error: on import: ImportError"),
        ("del faint", "error: on import: TypeError"),
        ("def faint(x, gain): return 1.0", "fail: returned something that is not a plain tensor"),
        ("def faint(x, gain): return right(x, gain), x + 1", "fail: returned 2 results"),
        ("def faint(x, gain): return right(x, gain.detach())", "fail: the gradient of gain"),
        ("from popcorn.plugin import Rule\nLIMITS = [Rule('is shy', lambda: False)]", "error: declines the case"),
    ],
)
def test_statuses(loop, source, expected):
    assert loop.reverted(source).startswith(expected)


def test_a_hang_costs_one_case(loop):
    loop.write("def faint(x, gain): time.sleep(600)")
    code, entry = loop.json("loop", "try", "faint", "--device", "cpu", "--cases", "2", "--timeout", "0.5")
    assert (code, [case["status"] for case in entry["cases"]]) == (1, ["hang", "hang"])


def test_each_case_has_a_new_process_and_its_output_is_shown(loop):
    source = """
    def faint(x, gain):
        print("process", os.getpid(), flush=True)
        os._exit(1)
    """
    first, second = (case["output"] for case in loop.attempt(source, "--cases", "2")[1]["cases"])
    assert first.startswith("process")
    assert first != second


FIRST_PARTY = "from popcorn._runtime.replay import first_party; first_party(faint)"


def test_first_party_kernels_compile_side_by_side_and_others_tune_alone(loop, monkeypatch):
    monkeypatch.setattr(process, "default_workers", lambda: 2)
    source = """
    def faint(x, gain):
        with open("calls", "a") as calls:
            print(os.getpid(), file=calls)
        return right(x, gain)
    """
    for last_line, changes_of_process in (("", {1}), (FIRST_PARTY, range(2, 999))):
        assert loop.attempt(source + last_line, "--cases", "2", "--forward-only")[1]["total_ms"]
        calls = Path("calls").read_text().split()
        assert sum(map(str.__ne__, calls, calls[1:])) in changes_of_process
        Path("calls").unlink()


def test_a_process_that_hangs_as_it_starts_is_ended_before_another_is_timed(loop, monkeypatch):
    monkeypatch.setattr(process, "default_workers", lambda: 2)
    loop.write(f"def faint(x, gain): time.sleep(600 * (len(x) == 48))\n{FIRST_PARTY}")
    cases = [Case.of({"rows": rows, "hidden": 40}, {"x": "float32", "gain": "float32"}, {}, False) for rows in (24, 48)]
    job = Job("faint", loop.candidate.resolve(), torch.device("cpu"), ["loop.own_op"], timeout=2)
    with contextlib.closing(process.children(job, cases)) as started:
        first = next(started)
        assert len(multiprocessing.active_children()) == (not first.ended)
        with pytest.raises(process.Lost, match="no answer"):
            next(started).ask("sample")


def test_the_childrens_server_leaves_cuda_alone():
    """Even asking whether there is a GPU makes CUDA unusable after a fork."""
    trap = "import os, torch; torch._C._cuda_getDeviceCount = torch._C._cuda_init = lambda: os._exit(1)"
    run_python("-c", f"{trap}; import {', '.join(process._PRELOADED)}")


def test_a_rival_is_not_timed_on_a_case_that_it_declines(loop, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    Path("shy_rival.py").write_text(
        "from loop.own_op import faint\nfrom popcorn.plugin import Rule\n"
        "faint.register('shy', Rule('takes no call', lambda: False))(lambda x, gain: x * 1)\n"
    )
    code, entry = loop.attempt("", "--forward-only", "--vs", "shy", "--import", "shy_rival")
    assert (code, entry["vs_total_ms"]) == (0, None)
    assert "takes no call" in entry["cases"][0]["detail"]


def test_an_interrupted_case_at_a_limit_bars_promotion_only_until_it_passes(monkeypatch):
    op, cpu = popcorn.KERNELS["rms_norm"], torch.device("cpu")
    impl = op._router.implementations()["aten"]
    monkeypatch.setattr(promotion, "fill", lambda *_: [])
    for rows, promoted in ((2**25, True), (8, False)):  # a smaller one must be timed too
        case = Case.of({"rows": rows, "hidden": 64}, {"x": "float32", "weight": "float32"}, {}, False)
        subject = "rms_norm", "aten", code_of(op._spec, impl), stack_of(cpu), case
        records = [Record(*subject, "bench_error"), Record(*subject, "pass")]
        monkeypatch.setattr(promotion, "known_records", lambda *_, records=records: records)
        found = promotion.whole_grid(Job("rms_norm", Path(), cpu, (), 1), impl, None, 1, None)
        assert promotion.is_promoted(found) == promoted


HAZARDS = {
    "x sliced": "def faint(x, gain): return right(x if x.stride(0) <= x.shape[1] else x * 2, gain)",
    "views one element into their storage": "def faint(x, gain): return right(x * (1 + x.storage_offset()), gain)",
    "autocast": "def faint(x, gain): return right(x, gain) * (1 + torch.is_autocast_enabled('cpu'))",
    "overwrote output 0 after returning it": """
        outputs = {}
        def faint(x, gain):
            y = right(x, gain)
            kept = outputs.setdefault((y.shape, y.dtype), y.detach().clone())
            y.data = kept.copy_(y.detach())
            return y
        """,
    "new values at old addresses": """
        def faint(x, gain):
            if not hasattr(gain, "cached"):
                gain.cached = gain.detach().clone()
            return right(x, gain + (gain.cached - gain).detach())
        """,
    "a second backward": """
        def faint(x, gain):
            y, factors = right(x, gain), [2, 1]
            y.register_hook(lambda grad: grad * factors.pop())
            return y
        """,
    "overwrote upstream gradient": """
        def faint(x, gain):
            y = right(x, gain)
            y.register_hook(lambda grad: (grad.clone(), grad.zero_())[0])
            return y
        """,
}


@pytest.mark.parametrize("hazard", HAZARDS)
def test_hazards_reach_the_candidates_process(loop, hazard):
    found = loop.reverted(HAZARDS[hazard])
    assert found.startswith("fail")
    assert hazard in found


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["try", "feint"], "did you mean 'faint'"),
        (["try", "addmm"], "popcorn new kernel addmm"),
        (["try", "faint", "--candidate", "missing.py"], "missing.py is not a file"),
        (["try", "faint", "--vs", "nobody"], "unknown backend for faint 'nobody'"),
        (["try", "faint", "--device", "moon"], "cannot measure on the device"),
        (["try", "faint", "--case", "rows=many"], "rows must be a size"),
        (["try", "faint", "--log", "impls"], "cannot write to impls"),
        (["status", "feint"], "unknown op"),
        (["status", "faint", "--plot", "progress.png"], "nothing to plot"),
    ],
)
def test_a_mistake_in_the_command_exits_with_2_and_logs_nothing(loop, words, expected):
    loop.write()
    code, text = loop.text("loop", *words)
    assert code == 2
    assert expected in text
    assert not list(Path().rglob("*.jsonl"))


@pytest.mark.parametrize("op", ["rms_norm", "nsa"])
def test_a_sample_has_as_many_distinct_cases_as_asked(op):
    spec = popcorn.KERNELS[op]._spec
    for count, backward in ((1, True), (4, True), (7, False)):
        cases = sample(spec, "cpu", count, backward)
        assert len(set(cases)) == count
        assert {case.grad for case in cases} == {backward}


def test_the_channel_keeps_layouts_across_windows_and_carries_no_code(monkeypatch):
    monkeypatch.setattr(channel, "_WINDOW_BYTES", 1024)
    x = torch.randn(37, 19)
    sent = [sliced(x), misaligned(x.bfloat16()), reversed_axes(x), x[:1].expand(5, 19), x > 0, x[:0], x.sum()]
    left, right = socket.socketpair()
    with left, right, channel.new_window() as window:
        ours, theirs = (channel.Channel(link, window.fileno(), x.device, seconds_left=60) for link in (left, right))
        sender = threading.Thread(target=theirs.send, args=(sent,))
        sender.start()
        for before, after in zip(sent, ours.receive(), strict=True):
            assert torch.equal(before, after)
            assert (before.stride(), before.storage_offset()) == (after.stride(), after.storage_offset())
        sender.join()
        theirs.send(print)
        with pytest.raises(channel.pickle.UnpicklingError, match="print"):
            ours.receive()
