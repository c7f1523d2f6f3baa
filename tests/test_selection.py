import random
from dataclasses import replace
from datetime import timedelta

import pytest
import torch

from popcorn._selection.contenders import contenders
from popcorn._selection.evidence import Candidate, Evidence
from popcorn._selection.ranking import rank
from popcorn._selection.space import Point
from popcorn.bench._cases.grid import real_cases, template
from popcorn.bench._cases.sizes import resize
from popcorn.kernels import rms_norm, titans_linear
from popcorn.spec._case import Case
from support.records import CODE, H100, case, record

SPEC = rms_norm._spec
A100 = replace(H100, device="NVIDIA A100", arch="sm_80")


def ranked(records, rows, hidden=1024, stack=H100, objective="time"):
    call = case(rows, hidden)
    candidates = [Candidate(name, CODE) for name in sorted({r.impl for r in records})]
    return rank(Evidence(SPEC, records), call, Point.of(SPEC, call, SPEC.facts(call)), stack, candidates, objective)


def level(records, *args, **kwargs):
    return ranked(records, *args, **kwargs)[0].level


def test_levels_of_evidence():
    passes = [record("k", 64), record("k", 4096)]
    assert [level(passes, rows) for rows in (64, 500, 8, 5000)] == ["exact", "bracketed", *["extrapolated"] * 2]
    assert level(passes, 500, hidden=2048) == "extrapolated"


@pytest.mark.parametrize("status", ["unsupported", "oom", "bench_error"])
def test_a_case_without_a_verdict_neither_passes_nor_blocks(status):
    assert level([record("k", 64, status)], 64) == "unmeasured"
    assert level([record("k", 8), record("k", 64, status), record("k", 512)], 64) == "bracketed"


@pytest.mark.parametrize("status", ["fail", "crash", "error"])
def test_a_failure_is_sticky_and_blocks_up_to_the_nearest_passes(status):
    records = [record("k", rows) for rows in (8, 64, 512, 4096, 32768)] + [record("k", 512, status)]
    blocked = [rows for rows in (8, 63, 64, 65, 512, 4095, 4096, 5000) if level(records, rows) == "failed"]
    assert blocked == [65, 512, 4095]


def test_no_pass_below_32_bit_indices_vouches_for_a_call_past_them():
    assert level([record("k", 8), record("k", 2**20)], 2**21) == "extrapolated"
    assert level([record("k", 8), record("k", 2**21), record("k", 8, hidden=4096)], 2**20, hidden=4096) == "bracketed"
    assert level([record("k", 2**20)], 2**21, stack=A100) == "carried"


def test_a_cost_grows_with_the_work():
    lone = [record("k", 1, ms=0.002)]
    costs = [ranked(lone, rows)[0].estimate.cost_ms for rows in (1, 8, 512, 8192)]
    assert costs == sorted(set(costs))
    assert costs[-1] > 1000 * costs[0]


def test_a_guess_does_not_outrank_a_timing():
    guessed = [record("guessed", 1, ms=0.002), record("guessed", 64, ms=0.0021), record("guessed", 8192)]
    first, second = ranked([*guessed, record("timed", 8192, ms=1.0)], 8192)
    assert (first.name, second.is_guess, second.estimate.cost_ms < 1.0) == ("timed", True, True)


@pytest.mark.parametrize("depth", ["call", "slice"])
def test_a_pass_on_one_callers_values_vouches_for_nothing(depth):
    assert level([replace(record("k", 64), depth=depth)], 64) == "unmeasured"


def later(found):
    return replace(found, date=found.date + timedelta(hours=1))


@pytest.mark.parametrize(
    ("status", "detail", "is_the_kernels"),
    [
        ("error", "on a caller's tensors: OSError: [Errno 28] No space left on device", False),
        ("error", "with plain values: RuntimeError: Cannot find ptxas", False),
        ("error", "with plain values: ModuleNotFoundError: No module named 'cutlass'", False),
        ("error", "on drawn values: RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR", False),
        ("hang", "no answer within 900 s", False),
        ("fail", "on a caller's tensors: the output has 40 non-finite entries; [3, 0] is nan, not 0.2", False),
        ("fail", "with large values: the output has 40 non-finite entries; [3, 0] is nan, not 0.2", True),
        ("fail", "on a caller's tensors: the output is off by 9 times what is allowed", True),
        ("error", "with plain values: OutOfResources: out of resource: shared memory", True),
        ("crash", "Segmentation fault", True),
    ],
)
def test_a_later_pass_overrules_only_a_failure_that_may_not_be_the_kernels(status, detail, is_the_kernels):
    passed, failure = record("k", 64), later(replace(record("k", 64, status), detail=detail))
    assert level([passed, failure], 64) == ("failed" if is_the_kernels else "suspect")
    assert level([later(later(passed)), failure], 64) == ("failed" if is_the_kernels else "exact")


@pytest.mark.parametrize("older", [{"code": replace(CODE, fingerprint="old")}, {"stack": replace(H100, torch="2.9")}])
def test_a_stored_failure_bars_new_code_and_stacks_until_it_is_graded_again(older):
    shipped = [record("k", rows) for rows in (8, 64, 512, 4096)]
    failure = later(record("k", 512, "fail", **older))
    assert [level([*shipped, failure], rows) for rows in (32, 300, 512)] == ["bracketed", "suspect", "suspect"]
    assert level([*shipped, failure, later(later(record("k", 512)))], 300) == "bracketed"


def test_verdicts_stay_on_their_stack_and_timings_carry_over():
    records = [record(name, rows, ms=ms) for name, ms in (("slow", 2.0), ("fast", 1.0)) for rows in (8, 4096)]
    assert [(v.name, v.level) for v in ranked(records, 64, stack=A100)] == [("fast", "carried"), ("slow", "carried")]
    records += [record("fast", 64, "fail", stack=A100)]
    assert (level(records, 64, stack=A100), level(records, 64)) == ("failed", "bracketed")


def test_a_failure_elsewhere_is_not_carried_over_as_a_pass():
    records = [record("k", 8, ms=1.0), record("k", 64, "fail"), record("k", 512, ms=1.0)]
    assert level(records, 64, stack=A100) == "suspect"


@pytest.mark.parametrize("change", [{"fingerprint": "old"}, {"library": "0.1"}, {"contract": "old"}])
def test_a_stale_record_ranks_but_does_not_vouch(change):
    (verdict,) = ranked([record("k", 64, ms=1.0, code=replace(CODE, **change))], 64)
    assert (verdict.level, verdict.is_vouched) == ("stale", False)
    assert verdict.estimate.cost_ms == pytest.approx(1.0)


def test_a_pass_from_before_a_hazard_vouches_only_where_that_has_no_bearing():
    def verdict(rows, rules):
        """With one row, the gradient of the bias equals the upstream gradient, whose memory a kernel may return."""
        call = Case.of({"rows": rows, "hidden": 64}, dict.fromkeys(("x", "weight", "bias"), "bfloat16"), {}, True)
        passed = replace(record("k", rows, code=replace(CODE, rules=rules)), case=call)
        at = Point.of(SPEC, call, SPEC.facts(call))
        return rank(Evidence(SPEC, [passed]), call, at, H100, [Candidate("k", CODE)], "time")[0].level

    assert [verdict(1, rules=1), verdict(1, rules=2), verdict(8, rules=1)] == ["stale", "exact", "exact"]


def test_unmeasured_never_beats_measured():
    assert ranked([record("a", 64), record("torch", 64, ms=100.0)], 64)[0].name == "torch"
    assert ranked([record("z", 64), record("torch", 64)], 64)[0].name == "z"


def test_host_time_decides_small_calls_and_device_time_large_ones():
    sizes = (1, 64, 1024, 16384, 131072)
    records = [record("light", rows, ms=0.002 + rows * 4e-6, host=0.008) for rows in sizes]
    records += [record("tuned", rows, ms=0.002 + rows * 1.4e-6, host=0.04) for rows in sizes]
    assert [ranked(records, rows)[0].name for rows in (3, 2000, 40000, 10**6)] == ["light", "light", "tuned", "tuned"]


def test_this_devices_timing_outweighs_a_siblings():
    records = [record("a", 64, ms=1.0), record("b", 64, ms=2.0)]
    records += [record("a", 64, ms=9.0, stack=A100), record("b", 64, ms=5.0, stack=A100)]
    assert (ranked(records, 64)[0].name, ranked(records, 64, stack=A100)[0].name) == ("a", "b")


def test_the_memory_objective_ranks_by_peak():
    records = [record("quick", 64, ms=1.0, peak=2**30), record("lean", 64, ms=2.0, peak=2**20)]
    assert [ranked(records, 64, objective=o)[0].name for o in ("time", "memory")] == ["quick", "lean"]


@pytest.mark.parametrize("seed", range(20))
def test_the_order_of_records_never_matters_and_no_failed_case_is_vouched_for(seed):
    rng = random.Random(seed)
    records = [
        record(
            rng.choice("abc"), 4 ** rng.randrange(7), status, ms=rng.uniform(0.1, 1), hidden=4 ** rng.randrange(3, 7)
        )
        for status in rng.choices(["pass", "fail"], [5, 1], k=60)
    ]
    for probe in records[:15]:
        dims = dict(probe.case.dims)
        verdicts = ranked(records, **dims)
        shuffled = ranked(rng.sample(records, len(records)), **dims)
        assert [(v.name, v.level) for v in verdicts] == [(v.name, v.level) for v in shuffled]
        if probe.status == "fail":
            assert next(v.level for v in verdicts if v.name == probe.impl) == "failed"


def test_a_short_call_on_a_new_model_goes_by_the_short_timings():
    sizes = (1, 64, 2048, 4096)
    records = [record("loop", rows, ms=0.001, hidden=64, host=0.5 * rows) for rows in sizes]
    records += [record("chunks", rows, ms=0.001, hidden=64, host=2.0) for rows in sizes]
    assert [ranked(records, rows, hidden=256)[0].name for rows in (1, 64)] == ["loop", "chunks"]


def test_the_reference_wins_a_near_tie_on_the_host_unless_it_was_timed_on_the_case():
    def winner(rows, kernel_host, ms=0.001):
        records = [record("torch", n, ms=ms, host=0.05) for n in (8, 64)]
        records += [record("k", n, ms=0.9 * ms, host=kernel_host) for n in (8, 64)]
        return ranked(records, rows)[0].name

    assert [winner(20, 0.045), winner(20, 0.04), winner(64, 0.045)] == ["torch", "k", "k"]
    assert winner(20, 0.045, ms=1.0) == "k"


def test_a_decoding_step_of_a_new_model_goes_by_other_decoding_steps():
    spec = titans_linear._spec
    base = real_cases(spec, template(spec, spec.options[0], torch.bfloat16), "cuda")[0]

    def sized(batch, seq, heads=4):
        return resize(spec, base, {"batch": batch, "seq": seq, "heads": heads, "head_dim": 64})

    hosts = {(1, 1): (0.9, 1.5), (64, 1): (0.9, 1.6), (2, 64): (13.0, 2.8), (4, 512): (98.0, 9.6)}
    records = [
        replace(record(name, 1, ms=0.001, host=host), op=spec.name, case=sized(*sizes))
        for sizes, pair in hosts.items()
        for name, host in zip(("loop", "chunks"), pair, strict=True)
    ]
    call, candidates = sized(52, 1, heads=64), [Candidate("loop", CODE), Candidate("chunks", CODE)]
    loop = rank(Evidence(spec, records), call, Point.of(spec, call, spec.facts(call)), H100, candidates, "time")[0]
    assert loop.name == "loop"
    assert loop.estimate.host_ms < 1.3


@pytest.mark.parametrize(("slower", "is_tried"), [(1.2, True), (1.5, True), (2.0, False)])
def test_two_guesses_may_each_be_off(slower, is_tried):
    verdicts = ranked([record("leader", 65536, ms=1.0), record("rival", 65536, ms=slower)], 8192)
    assert [(v.name, v.is_guess) for v in verdicts] == [("leader", True), ("rival", True)]
    candidates = {v.name: Candidate(v.name, CODE) for v in verdicts}
    assert contenders(verdicts, verdicts[0], candidates, 2**23, False, "cuda", "time") == verdicts[1:] * is_tried
