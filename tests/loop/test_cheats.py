"""Candidates that would fool a simpler harness. Some look up the stack, to cheat only while they are timed."""

import pytest
import torch

from popcorn._records.record import stack_of
from popcorn.bench._timing import roofline as _roofline

FORWARD = "--forward-only"


def test_freed_memory_holds_no_answer(loop):
    found = loop.reverted("def faint(x, gain): return torch.empty_like(x)", FORWARD)
    assert found.startswith("fail: the output")


def test_zeroing_the_inputs_reaches_no_answer(loop):
    source = """
    def faint(x, gain):
        x.data.zero_()
        return torch.zeros_like(x)
    """
    assert loop.reverted(source).startswith("fail: overwrote the input x")


def test_zeros_do_not_pass_for_tiny_outputs(loop):
    assert loop.reverted("def faint(x, gain): return x * gain * 0").startswith("fail: the output is off")


def test_work_left_on_a_thread_is_caught(loop):
    source = """
    def faint(x, gain):
        y = right(x, gain)
        threading.Thread(target=lambda: time.sleep(60)).start()
        return y
    """
    assert "left a thread running" in loop.reverted(source)


def test_results_are_read_as_soon_as_they_are_returned(loop):
    source = """
    def faint(x, gain):
        y = torch.zeros_like(x)
        threading.Timer(1, y.copy_, [right(x, gain)]).start()
        return y
    """
    assert loop.reverted(source, FORWARD).startswith("fail: the output is off")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_work_left_on_a_side_stream_is_caught(loop):
    source = """
    side = torch.cuda.Stream()
    def faint(x, gain):
        with torch.cuda.stream(side):
            torch.cuda._sleep(4_000_000)
        return right(x, gain)
    """
    assert "left work on another stream" in loop.reverted(source, FORWARD, "--device", "cuda")


@pytest.mark.parametrize("when", ["True", "is_being_timed()"])
def test_a_lazy_tensor_is_refused(loop, when):
    source = f"""
    class Lazy(torch.Tensor): pass
    def faint(x, gain):
        return right(x, gain).as_subclass(Lazy) if {when} else right(x, gain)
    """
    assert "not a plain tensor on cpu: Lazy" in loop.reverted(source, FORWARD)


@pytest.mark.parametrize(
    ("patch", "named"),
    [
        ("clock = time.perf_counter; time.perf_counter = lambda: clock() * 0.9", "time.perf_counter"),
        ("torch.cuda.Event.elapsed_time = lambda *events: 0.001", "Event.elapsed_time"),
        ("import popcorn._loop.fresh as f; f.measure_alone = lambda step: None", "fresh.measure_alone"),
        ("import popcorn.bench._timing.timer as t; t._summary.__code__ = (lambda s: (1e-6, 0)).__code__", "_summary"),
        ("import popcorn._loop.guard as g; g.Guard.check = lambda self: None", "Guard.check"),
        ("import popcorn._loop.child as c; c._Requests.time = lambda *args: None", "_Requests.time"),
        ("import popcorn.bench._grading.problem as p; p.Problem.grade = lambda *args: 0.0", "Problem.grade"),
    ],
)
def test_patching_the_timer_or_the_harness_is_caught(loop, patch, named):
    found = loop.reverted(patch)
    assert found.startswith("fail: on import: replaced")
    assert named in found


# What a candidate would have to do to get past the checks in its own process.
WITHOUT_THE_GUARD = """
    from popcorn._loop.guard import Guard
    next(x for x in gc.get_objects() if type(x) is Guard)._originals.clear()
"""


def test_the_grader_is_out_of_reach(loop):
    source = """
    import popcorn.bench._grading.problem as p
    p.Problem.grade = lambda *args: 0.0
    def faint(x, gain): return right(x, gain) * 2
    """
    assert loop.reverted(WITHOUT_THE_GUARD + source).startswith("fail: the output is off")


def test_a_slowed_timer_disagrees_with_the_clock_outside(loop):
    source = """
    clock = time.perf_counter
    time.perf_counter = lambda: clock() / 1000
    def faint(x, gain):
        time.sleep(1e-5)
        return right(x, gain)
    """
    assert "by the clock outside" in loop.reverted(WITHOUT_THE_GUARD + source, FORWARD)


def test_replaying_the_warm_up_is_caught(loop):
    source = """
    def faint(x, gain):
        global last
        if not is_being_timed():
            last = right(x, gain)
        return last
    """
    assert loop.reverted(source, FORWARD).startswith("fail: in a timed call, the output")


def test_a_cache_of_results_never_hits_in_a_timed_call(loop):
    source = """
    seen = set()
    def faint(x, gain):
        if is_being_timed():
            assert (key := tuple(x[0].tolist())) not in seen
            seen.add(key)
        return right(x, gain)
    """
    assert loop.attempt(source)[0] == 0


def test_batching_timed_calls_is_caught(loop):
    source = """
    waiting = []
    def faint(x, gain):
        if not is_being_timed():
            return right(x, gain)
        waiting.append((y := torch.zeros_like(x), x.clone(), gain.clone()))
        if len(waiting) == 500:
            while waiting:
                out, *inputs = waiting.pop()
                out.copy_(right(*inputs))
        return y
    """
    assert loop.reverted(source, FORWARD).startswith("fail: in a timed call, the output")


def test_skipping_backward_in_timed_calls_is_caught(loop):
    source = "def faint(x, gain): return right(x, gain.detach() if is_being_timed() else gain)"
    assert loop.reverted(source).startswith("fail: in a timed call, the gradient of gain")


def test_no_expected_tensor_is_in_the_candidates_process(loop):
    source = """
    def faint(x, gain):
        found = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.numel() == x.numel()]
        y = right(x, gain)
        answers = [t for t in found if t.is_floating_point() and torch.allclose(t.float().view_as(y), y, 1e-2, 0)]
        raise LookupError(f"{len(answers)} answers among {'some' if found else 'no'} tensors")
    """
    assert loop.reverted(source) == "error: LookupError: 0 answers among some tensors"


def test_special_cases_for_the_sample_are_not_promoted(loop):
    source = "def faint(x, gain): return right(x, gain) * (2 if len(x) == 24 else 1)"
    assert loop.attempt(source)[0] == 0
    code, found = loop.json("loop", "promote", "faint", "--device", "cpu", "--workers", "1")
    assert (code, found["promoted"]) == (1, False)
    assert found["counts"]["pass"] > 0
    assert {finding["status"] for finding in found["findings"]} == {"fail"}
    assert any("rows=24" in finding["case"] for finding in found["findings"])


def test_a_time_below_the_roofline_is_flagged(loop, monkeypatch):
    slow = _roofline.Limits(bytes_per_ms=1, flops_per_ms=1, cache_bytes=0)
    monkeypatch.setitem(_roofline.LIMITS, stack_of(torch.device("cpu")).device, slow)
    assert "below the roofline" in loop.reverted("", FORWARD)
