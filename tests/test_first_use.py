"""Measuring on first use: what it admits, what it costs, and what it must not do to the job."""

import contextlib
import dataclasses
import faulthandler
import functools
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import popcorn
from popcorn._dispatch import budget, call, measurer
from popcorn._records import store
from popcorn._records.record import FAILURES, stack_of
from popcorn.bench._grading import grader
from popcorn.bench._live import measuring, real_size
from popcorn.kernels import softmax
from support.toy import Spy, formula, make_op

pytestmark = [pytest.mark.measures, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
FAULT = "POPCORN_TEST_FAULT"


@pytest.fixture
def spy():
    return Spy(make_op(seconds=0.004))


def inputs(rows=8, hidden=16, **options):
    return torch.randn(rows, hidden, **options), torch.randn(hidden, **options)


def settled(spy, *args, **kwargs):
    for _ in range(3):
        spy.op(*args, **kwargs)
    return ran(spy, *args, **kwargs)


def ran(spy, *args, **kwargs):
    with popcorn.record() as workload:
        spy.op(*args, **kwargs)
    ((_, winner, _),) = workload._counts
    return winner


def stored(op="scaled_tanh"):
    return store.read(store.local_store(popcorn._config.current_policy().cache_dir), op)


def faulty(x, gain, bias=None, slope=1.0):
    """Right, unless the environment asks for a fault. So the same code can be right on one stack and not on another."""
    fault = os.environ.get(FAULT)
    if fault == "disk":
        raise RuntimeError("could not compile") from OSError(28, "No space left on device")
    if fault == "interrupt":
        raise KeyboardInterrupt
    if fault == "slow":
        time.sleep(0.02)
    y = formula(x, gain, bias, slope) + 0 * x.sum(-1, keepdim=True)  # a NaN spreads along its row
    return 1.5 * y if fault == "wrong" or (fault == "large" and x.numel() > 2**19) else y


def upgrade(monkeypatch, version="99.0"):
    def newer(device):
        return type(stack_of(device))(**{**vars(stack_of(device)), "torch": version})

    monkeypatch.setattr(call, "stack_of", newer)
    monkeypatch.setattr(grader, "stack_of", newer)


def restarted(*names):
    """What a new process would have: the same code, and the same cache on disk."""
    spy = Spy(make_op(seconds=0.004))
    for name in names or ["mine"]:
        spy.add(name, faulty)
    return spy


@pytest.fixture
def carried(monkeypatch):
    """A kernel that has passed and won on another stack."""
    spy = restarted()
    spy.op(*inputs(), bench=True)
    upgrade(monkeypatch)
    return spy


def test_a_kernel_without_any_record_is_measured_once_for_all_lengths(spy):
    spy.add("a_slow", lambda *args: (time.sleep(0.002), formula(*args))[1])
    spy.add("b_wrong", lambda *args: 1.01 * formula(*args))
    spy.add("c_fast", faulty)
    assert settled(spy, *inputs(40)) == "c_fast"
    before = stored()
    assert {spy.ran(*inputs(rows)) for rows in range(20, 80, 7)} == {"c_fast"}
    again = restarted("c_fast")
    again.op(*inputs(40))
    assert (again.calls, stored()) == ({"c_fast": 1}, before)


def test_a_small_call_that_comes_once_is_not_measured(spy):
    spy.add("fast")
    spy.op(*inputs())
    assert (spy.calls, stored()) == ({}, [])
    assert "is measured once the call has cost enough" in str(spy.op.explain(*inputs()))


def test_a_large_call_is_measured_before_it_first_runs(monkeypatch):
    spy = Spy(make_op(seconds=0.05))
    spy.add("fast", portable=True)
    with popcorn.record() as workload:
        spy.op(*inputs(4096, 64))
    assert str(workload).splitlines()[1].split()[:4] == ["1", "scaled_tanh", "fast", "checked"]


def test_a_workload_shows_a_call_that_waits_to_be_measured(spy):
    spy.add("fast")
    with popcorn.record() as workload:
        spy.op(*inputs())
    assert "torch  reference; not yet measured against fast" in str(workload)


@pytest.mark.parametrize("off", ["variable", "config"])
def test_one_switch_turns_measuring_off(carried, monkeypatch, off):
    carried.add("new")
    before = stored()
    monkeypatch.setenv("POPCORN_MEASURE", "0" if off == "variable" else "1")
    with popcorn.config(measure=False if off == "config" else None), pytest.warns(popcorn.UnvalidatedWarning):
        assert settled(carried, *inputs()) == "torch"
    assert stored() == before


def crash(*args):
    faulthandler.disable()
    os.kill(os.getpid(), signal.SIGSEGV)


def test_a_first_run_that_crashes_or_hangs_ends_nothing(spy, monkeypatch):
    monkeypatch.setitem(measuring._TIMEOUT_SECONDS, "cpu", 3.0)
    spy.add("crashes", crash)
    spy.add("exits", lambda *args: os._exit(0))
    spy.add("hangs", lambda *args: time.sleep(1000))
    spy.add("right")
    assert settled(spy, *inputs()) == "right"
    found = {record.impl: record.status for record in stored() if record.status != "pass"}
    assert found == {"crashes": "crash", "exits": "crash", "hangs": "hang"}


def test_a_kernel_that_cannot_be_sent_to_another_process_is_not_run(spy):
    lock = threading.Lock()
    spy.add("locked", lambda *args: lock and formula(*args))
    with pytest.warns(RuntimeWarning, match="pass validate=True"):
        assert settled(spy, *inputs()) == "torch"


def test_a_scripts_own_op_is_measured_without_running_the_script_again(tmp_path):
    (tmp_path / "train.py").write_text(
        "import time, torch, popcorn\n"
        "from popcorn.spec import Float\n"
        "print('started')\n"
        "@popcorn.kernel\n"
        "def double(x: Float[torch.Tensor, '... hidden']):\n"
        "    time.sleep(0.005)\n"
        "    return x + x\n"
        "double.register('mine')(lambda x: 2 * x)\n"
        "for _ in range(3): double(torch.randn(4, 8))\n"
        "print(double.explain(torch.randn(4, 8)).winner)\n"
    )
    done = subprocess.run([sys.executable, tmp_path / "train.py"], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["started", "mine"], done.stderr


def test_a_long_wait_shows_one_line(carried, monkeypatch, capsys):
    monkeypatch.setattr(measurer, "_QUIET_SECONDS", 0.01)
    monkeypatch.setenv(FAULT, "slow")
    capsys.readouterr()
    carried.op(*inputs())
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("popcorn: measuring mine for scaled_tanh on first use")


def test_a_copied_cache_serves_another_node(spy, tmp_path, monkeypatch):
    spy.add("mine", faulty, portable=True)
    assert settled(spy, *inputs()) == "mine"
    shutil.copytree(os.environ["POPCORN_CACHE_DIR"], tmp_path / "node")
    monkeypatch.setenv("POPCORN_CACHE_DIR", str(tmp_path / "node"))
    monkeypatch.setattr(store, "append", None)  # nothing is written
    node = restarted()
    node.op(*inputs())
    assert node.calls == {"mine": 1}


def test_a_checkpoint_recomputes_with_the_kernel_that_it_ran(spy):
    spy.add("lean", lambda x, gain, bias, slope: formula(x * 1, gain * 1, bias, slope), portable=True)
    x, gain = inputs(requires_grad=True)
    spy.op(x, gain)  # leaves a provisional choice behind
    y = x
    for _ in range(8):
        y = checkpoint(spy.op, y, gain, use_reentrant=False)
    expected = functools.reduce(lambda y, _: formula(y, gain), range(8), x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(expected.sum(), x))


def test_with_deterministic_algorithms_nothing_is_timed(spy):
    spy.add("fast", portable=True)
    torch.use_deterministic_algorithms(True)
    try:
        spy.op(*inputs())
        assert spy.ran(*inputs()) == "fast"
    finally:
        torch.use_deterministic_algorithms(False)
    assert stored()
    assert not any(record.timing for record in stored())


def test_a_kernel_that_plans_each_shape_gives_way_when_shapes_keep_changing(spy):
    spy.add("planner")
    impls = popcorn._registry.IMPLEMENTATIONS["scaled_tanh"]
    impls["planner"] = dataclasses.replace(impls["planner"], plans_each_shape=True)
    for rows in (4, 64):
        spy.op(*inputs(rows), bench=True)
    assert [spy.ran(*inputs(rows)) for rows in (40, 41, 42, 40)] == ["planner", "torch", "torch", "planner"]


@pytest.mark.parametrize("value", [0.0, float("nan"), float("inf"), 1e30])
def test_the_first_batchs_values_neither_admit_nor_bar(carried, monkeypatch, value):
    x, gain = inputs()
    spoilt = x.clone()
    spoilt[3, 5] = value
    carried.op(spoilt, gain)
    carried.op(spoilt, gain, validate=value != 1e30)
    assert restarted().ran(x, gain) == "mine"
    upgrade(monkeypatch, "100.0")
    monkeypatch.setenv(FAULT, "wrong")
    spy = restarted()
    spy.op(torch.full_like(x, value), torch.full_like(gain, value))
    assert spy.ran(x, gain) == "torch"


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("shape", [(8, 1024), (8191,)])
def test_a_check_runs_the_real_size(monkeypatch, shape, grad):
    spy = restarted()
    spy.op(*inputs(8, 128, requires_grad=grad), bench=True)
    upgrade(monkeypatch)
    monkeypatch.setenv(FAULT, "large")
    assert spy.ran(*inputs(8, 128, requires_grad=grad)) == "mine"
    x, gain = torch.randn(*shape, 128, requires_grad=grad), torch.randn(128, requires_grad=grad)
    with popcorn.config(strict=True), pytest.raises(popcorn.DispatchError, match=r"mine failed on .* drawn values"):
        spy.op["mine"](x, gain)


def test_a_check_that_would_not_fit_in_memory_is_put_off(carried, monkeypatch):
    monkeypatch.setattr(budget, "_FIRST_RETRY_SECONDS", 0.3)
    with monkeypatch.context() as tight:
        tight.setattr(real_size, "usable_bytes", lambda device: 0)
        with pytest.warns(RuntimeWarning, match="too little free memory"):
            assert carried.ran(*inputs()) == "torch"
    time.sleep(max(0, min(retry.at for retry in retries(carried)) - time.monotonic()))
    assert carried.ran(*inputs()) == "mine"


def retries(spy):
    return spy.op._router.decider._measurer._retries.values()


def test_a_full_disk_is_not_the_kernels_fault_and_is_tried_again(carried, monkeypatch):
    monkeypatch.setattr(budget, "_FIRST_RETRY_SECONDS", 0.3)
    monkeypatch.setenv(FAULT, "disk")
    assert carried.ran(*inputs()) == "torch"
    assert not [record for record in stored() if record.status in FAILURES]
    monkeypatch.delenv(FAULT)
    time.sleep(max(0, max(retry.at for retry in retries(carried)) - time.monotonic()))
    assert carried.ran(*inputs()) == "mine"


def test_an_interrupted_check_runs_again(carried, monkeypatch):
    monkeypatch.setenv(FAULT, "interrupt")
    with pytest.raises(KeyboardInterrupt):
        carried.op(*inputs())
    monkeypatch.delenv(FAULT)
    assert carried.ran(*inputs()) == "mine"


@pytest.mark.parametrize("mended", [False, True])
def test_after_an_upgrade_a_forced_backend_that_failed_is_graded_again(monkeypatch, mended):
    monkeypatch.setenv(FAULT, "wrong")
    spy = restarted()
    spy.op(*inputs(), validate=True)
    upgrade(monkeypatch)
    with popcorn.config(measure=False), pytest.raises(popcorn.DispatchError, match="mine failed on"):
        spy.op["mine"](*inputs())
    if mended:
        monkeypatch.delenv(FAULT)
        assert spy.ran(*inputs(), backend="mine") == "mine"
    else:
        with pytest.raises(popcorn.DispatchError, match="mine failed on"):
            spy.op["mine"](*inputs())


def during_a_check(spy):
    """Starts a check in a thread, which stays in it until the event is set."""
    entered, release = threading.Event(), threading.Event()
    spy.calls.__class__ = type("Gate", (Counter,), {"__missing__": lambda *_: entered.set() or release.wait() * 0})
    spy.calls.clear()
    thread = threading.Thread(target=spy.op, args=inputs())
    thread.start()
    assert entered.wait(30)
    return thread, release


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_worker_that_is_forked_during_a_check_can_call_ops(carried):
    thread, release = during_a_check(carried)
    worker = multiprocessing.get_context("fork").Process(target=softmax, args=[torch.ones(2, 8)], daemon=True)
    worker.start()
    worker.join(30)
    worker.kill()
    release.set()
    thread.join()
    assert worker.exitcode == 0


def test_a_check_does_not_rewind_other_threads_random_numbers(carried):
    thread, release = during_a_check(carried)
    during = torch.rand(4, dtype=torch.float64)
    release.set()
    thread.join()
    assert not torch.equal(during, torch.rand(4, dtype=torch.float64))


def test_measuring_draws_nothing_from_the_global_generator(spy):
    spy.add("fast", portable=True)
    x, gain = inputs(requires_grad=True)
    thread, state = threading.Thread(target=settled, args=(spy, x, gain)), torch.get_rng_state()
    thread.start()
    thread.join()
    assert any(record.timing for record in stored())
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("seed", range(4))
def test_whatever_happens_only_passed_kernels_run_and_no_right_one_stays_barred(seed, monkeypatch):
    """Random calls, odd values, errors, threads, upgrades and restarts."""
    rng, marks = random.Random(seed), {}

    def start():
        spy = Spy(make_op(seconds=0.003))
        for name, factor in (("right", 1.0), ("wrong", 1.02)):
            spy.add(name, functools.partial(scaled, factor), portable=True)
        return spy

    def attempt(rows, value, grad):
        x, gain = inputs(rows, requires_grad=grad)
        if value is not None:
            x.data[rng.randrange(rows) if rng.random() < 0.5 else slice(None)] = value
        with popcorn.record() as workload:
            y = spy.op(x, gain)
        ((_, winner, _),) = workload._counts
        assert winner != "wrong"
        if winner == "right":
            stack, passes = call.stack_of(x.device), [r for r in stored() if r.impl == winner and r.status == "pass"]
            sizes = [dict(r.case.dims)["rows"] for r in passes if (r.stack, r.case.grad) == (stack, grad)]
            assert min(sizes) <= rows <= max(sizes)
        if x.isfinite().all():
            torch.testing.assert_close(y, formula(x, gain))
        marks[rows, grad] = winner

    spy = start()
    for step in range(25):
        event = rng.choice(["call"] * 5 + ["disk", "interrupt", "threads", "restart", "upgrade"])
        arguments = rng.choice([3, 9, 40]), rng.choice([None, 0.0, float("nan"), float("inf")]), rng.random() < 0.3
        if event == "upgrade":
            upgrade(monkeypatch, f"9{step}.0")
        if event in ("restart", "upgrade"):
            spy = start()
        monkeypatch.setenv(FAULT, event)
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(KeyboardInterrupt):
            if event == "threads":
                with ThreadPoolExecutor(3) as pool:
                    list(pool.map(lambda _, arguments=arguments: attempt(*arguments), range(3)))
            else:
                attempt(*arguments)
    monkeypatch.delenv(FAULT)
    spy = start()
    assert [settled(spy, *inputs(rows, requires_grad=grad)) for rows, grad in marks] == ["right"] * len(marks)


def scaled(factor, *args):
    return factor * faulty(*args)


def lean(x, gain, bias=None, slope=1.0):
    """Saves other tensors than the reference, so a checkpoint notices which of the two recomputes."""
    return faulty(x * torch.ones(1), gain, bias, slope)


def test_a_checkpoint_recomputes_with_a_kernel_that_has_since_raised_at_another_size(spy):
    def limited(x, *args):
        if len(x) == 77:
            raise RuntimeError("cannot launch")
        return lean(x, *args)

    spy.add("lean", limited, portable=True)
    x, gain = inputs(40, requires_grad=True)
    assert settled(spy, x, gain) == "lean"
    y = checkpoint(spy.op, x, gain, use_reentrant=False)
    assert ran(spy, *inputs(77, requires_grad=True)) == "torch"
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(formula(x, gain).sum(), x))


def test_a_checkpoint_recomputes_without_a_kernel_that_has_since_been_checked(spy, monkeypatch):
    monkeypatch.setattr(measuring, "neighbours", lambda *args: [])
    monkeypatch.setattr(budget, "_FIRST_RETRY_SECONDS", 0.0)
    spy.add("lean", lean, portable=True)
    assert settled(spy, *inputs(40, requires_grad=True)) == "lean"
    x, gain = inputs(50, requires_grad=True)
    with monkeypatch.context() as tight:
        tight.setattr(real_size, "usable_bytes", lambda device: 0)
        y = checkpoint(spy.op, x, gain, use_reentrant=False)
    time.sleep(max(0, max(retry.at for retry in retries(spy)) - time.monotonic()))
    assert ran(spy, *inputs(60, requires_grad=True)) == "lean"
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(formula(x, gain).sum(), x))


def test_growing_lengths_are_not_each_checked_when_no_larger_one_fits(spy, monkeypatch):
    spy.add("mine", portable=True)
    x, gain = inputs(170)
    monkeypatch.setattr(real_size, "_fits", lambda meta, case, tile: dict(case.dims)["rows"] < 190)
    monkeypatch.setattr(budget, "_FIRST_RETRY_SECONDS", 1000.0)
    assert settled(spy, x[:130], gain) == "mine"
    for rows in range(131, 170):
        spy.op(x[:rows], gain)
    assert len({r.case for r in stored() if r.impl == "mine" and dict(r.case.dims)["rows"] > 130}) < 15
    assert ran(spy, x[:130], gain) == "mine"


def test_a_kernel_that_needs_the_jobs_own_state_is_not_blamed_for_another_process(spy):
    with torch.library._scoped_library("popcorn_test", "DEF") as library:
        library.define("same(Tensor x) -> Tensor")
        library.impl("same", torch.clone, "CompositeImplicitAutograd")
        spy.add("mine", lambda x, *args: formula(torch.ops.popcorn_test.same(x), *args))
        spy.add("broken", lambda x, *args: torch.ops.popcorn_test.missing(x))
        assert settled(spy, *inputs()) == "mine"
    assert {(r.impl, r.status) for r in stored() if r.status != "pass"} == {("broken", "error")}


def test_a_scripts_kernel_may_use_torchs_special_modules(spy):
    spy.add("mine", lambda x, *args: formula(torch.ops.aten.mul(x, 1 + 0 * torch.backends.cudnn.enabled), *args))
    assert settled(spy, *inputs()) == "mine"


def test_an_interrupt_of_a_first_run_is_not_a_crash(spy, monkeypatch):
    spy.add("mine", faulty)
    monkeypatch.setenv(FAULT, "interrupt")
    assert settled(spy, *inputs()) == "torch"
    assert {record.status for record in stored() if record.impl == "mine"} == {"bench_error"}


def test_explain_promises_no_measuring_for_a_settled_choice(spy, monkeypatch):
    monkeypatch.setattr(budget, "_FIRST_RETRY_SECONDS", 0.0)
    spy.add("mine", portable=True)
    x, gain = inputs(requires_grad=True)
    with monkeypatch.context() as tight:
        tight.setattr(real_size, "usable_bytes", lambda device: 0)
        tight.setattr(budget, "_FIRST_RETRY_SECONDS", 1000.0)
        checkpoint(spy.op, x, gain, use_reentrant=False)
    spy.op._router.decider._measurer._retries.clear()
    assert settled(spy, x, gain) == "torch"
    assert "is measured once" not in str(spy.op.explain(x, gain))


@pytest.mark.parametrize("trait", ["strided", "frozen"])
def test_a_check_with_a_trait_does_not_vouch_for_the_real_size_without_it(spy, trait):
    def fast_path(x, gain, *args):
        is_taken = x.is_contiguous() and gain.requires_grad and len(x) > 4000
        return formula(x, gain, *args) * (1.1 if is_taken else 1.0)

    spy.add("mine", fast_path, portable=True)
    x, gain = inputs(8192, 32, requires_grad=True)
    first = (x.detach().T.contiguous().T.requires_grad_(), gain) if trait == "strided" else (x, gain.detach())
    assert settled(spy, *first) == "mine"
    torch.testing.assert_close(spy.op(x, gain), formula(x, gain))


def test_kernels_from_one_factory_do_not_share_a_pass():
    factory = lambda factor: lambda *args: factor * formula(*args)  # noqa: E731
    for factor, winner in ((1.0, "mine"), (1.5, "torch")):
        spy = Spy(make_op(seconds=0.004))
        spy.add("mine", factory(factor), portable=True)
        assert settled(spy, *inputs()) == winner


def test_a_kernel_trains_where_saved_tensor_hooks_are_forbidden(spy):
    spy.add("mine", portable=True)
    with torch.autograd.graph.disable_saved_tensors_hooks("forbidden"):
        assert settled(spy, *inputs(requires_grad=True)) == "mine"


def test_a_relative_cache_dir_is_in_the_current_directory(tmp_path, monkeypatch):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        with popcorn.config(cache_dir="cache"):
            assert popcorn._config.current_policy().cache_dir == tmp_path / name / "cache"
