import asyncio
import copy
import inspect
import json
import pickle
import threading
import time
import warnings

import pytest
import torch

import popcorn
from popcorn import DispatchError, UnvalidatedWarning
from popcorn._dispatch import call, router
from popcorn._records.record import stack_of
from popcorn.bench._grading import grader
from popcorn.kernels import attn, cross_entropy, rms_norm
from popcorn.spec import Rule
from support.toy import Spy, formula, make_op

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")


@pytest.fixture
def spy():
    return Spy(make_op())


def inputs(rows=8, hidden=16, **options):
    return torch.randn(rows, hidden, **options), torch.randn(hidden, **options)


def evidence(op, name, *args, **kwargs):
    return next(c["evidence"] for c in op.explain(*args, **kwargs).as_dict()["candidates"] if c["name"] == name)


def slow(*args):
    time.sleep(0.003)
    return formula(*args)


def wrong(*args):
    return 1.01 * formula(*args)


def caught(fn):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        fn()
    return seen


def on_another_stack(monkeypatch):
    def newer(device):
        return type(stack_of(device))(**{**vars(stack_of(device)), "torch": "99.0"})

    monkeypatch.setattr(call, "stack_of", newer)
    monkeypatch.setattr(grader, "stack_of", newer)


def test_with_measuring_off_the_reference_runs_and_says_so_once(spy, monkeypatch):
    monkeypatch.setenv("POPCORN_MEASURE", "0")
    spy.add("fast")
    (warning,) = caught(lambda: [spy.op(*inputs(rows)) for rows in (1, 2, 2, 3)])
    assert warning.category is UnvalidatedWarning
    assert "popcorn bench run scaled_tanh --device cpu --case hidden=16,rows=1,gain+x=fp32" in str(warning.message)
    assert warning.filename == __file__
    assert not spy.calls


def test_without_any_record_pytorchs_own_function_runs(monkeypatch):
    monkeypatch.setenv("POPCORN_SKIP_REPORTS", "1")
    monkeypatch.setenv("POPCORN_MEASURE", "0")
    q = torch.randn(1, 256, 4, 64)
    assert not caught(lambda: attn(q, q, q, causal=True))
    assert attn.explain(q, q, q, causal=True).winner == "stock"


def test_bench_picks_the_fastest_right_implementation(spy):
    spy.add("a_slow", slow)
    spy.add("b_wrong", wrong)
    spy.add("c_fast")
    x, gain = inputs()
    with pytest.warns(RuntimeWarning, match="b_wrong failed its check"):
        assert torch.equal(spy.op(x, gain, bench=True), formula(x, gain))
    assert spy.ran(x, gain) == "c_fast"
    explanation = spy.op.explain(x, gain)
    reasons = {c["name"]: c["reason"] for c in json.loads(json.dumps(explanation.as_dict()))["candidates"]}
    assert "x as long" in reasons["a_slow"]
    assert "is off by" in reasons["b_wrong"]
    assert "nearest record: hidden=16,rows=8" in str(explanation)


def test_validate_grades_once_and_another_process_remembers(spy):
    spy.add("fast")
    x, gain = inputs()
    spy.op(x, gain, validate=True)
    assert spy.calls["fast"] > 10
    again = Spy(make_op())
    again.add("fast")
    again.op(x, gain, validate=True)
    assert again.calls == {"fast": 1}


def test_a_check_leaves_inputs_gradients_and_random_state_alone(spy, monkeypatch):
    monkeypatch.setattr(threading, "enumerate", lambda: [threading.current_thread()])  # pytest-xdist has others
    spy.add("vandal", lambda x, *rest: formula(x.data.mul_(2) + 0 * torch.rand(()), *rest))
    spy.add("fast")
    x, gain = inputs(requires_grad=True)
    before, state = x.detach().clone(), torch.get_rng_state()
    with pytest.warns(RuntimeWarning, match="overwrote the input x"):
        y = spy.op(x, gain, bench=True)
    assert torch.equal(x, before)
    assert torch.equal(state, torch.get_rng_state())
    assert x.grad is None
    assert torch.equal(y, formula(x, gain))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_checks_work_in_the_callers_modes(spy, mode):
    spy.add("fast")
    with mode():
        assert spy.ran(*inputs(), bench=True) == "fast"


def test_a_check_inside_activation_checkpointing_does_not_upset_it(spy):
    spy.add("fast")
    x, gain = inputs(requires_grad=True)
    y = torch.utils.checkpoint.checkpoint(lambda x: spy.op(x, gain, validate=True), x, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(formula(x, gain).sum(), x))


def test_evidence_is_for_one_dtype_option_and_gradient_mode(spy):
    spy.add("fast")
    x, gain = inputs()
    spy.op(x, gain, validate=True)
    assert spy.ran(x, gain, slope=0.3) == "fast"
    assert spy.ran(x.bfloat16(), gain.bfloat16()) == "torch"
    assert spy.ran(x, gain, gain) == "torch"
    assert spy.ran(x.requires_grad_(), gain) == "torch"


def test_sizes_between_passes_run_at_once_and_those_beyond_are_checked_first(spy):
    spy.add("fast", lambda x, *rest: wrong(x, *rest) if len(x) > 1000 else formula(x, *rest))
    for rows in (4, 64):
        spy.op(*inputs(rows), validate=True)
    assert [evidence(spy.op, "fast", *inputs(rows)) for rows in (16, 100)] == ["bracketed", "extrapolated"]
    with popcorn.config(measure=False):
        assert (spy.ran(*inputs(100)), spy.ran(*inputs(16))) == ("torch", "fast")
    assert not caught(lambda: spy.op(*inputs(100)))
    assert (spy.ran(*inputs(100)), evidence(spy.op, "fast", *inputs(200))) == ("fast", "checked")
    with pytest.warns(RuntimeWarning, match="fast failed its check"):
        assert spy.ran(*inputs(2000)) == "torch"


def test_a_fault_on_strided_input_bars_only_strided_calls(spy):
    spy.add("careless", lambda x, *rest: formula(x, *rest) + (not x.is_contiguous()))
    x, gain = inputs(16, 16)
    assert spy.ran(x, gain, validate=True) == "careless"
    assert spy.ran(x.T, gain) == "torch"


def test_on_another_stack_the_first_call_checks_the_winner(spy, monkeypatch):
    miscompiled = []
    spy.add("fast", lambda *args: wrong(*args) if miscompiled else formula(*args))
    spy.add("second", lambda *args: (time.sleep(0.0001), formula(*args))[1])
    for rows in (4, 64):
        spy.op(*inputs(rows), bench=True)
    on_another_stack(monkeypatch)
    miscompiled.append(True)
    x, gain = inputs(16)
    assert evidence(spy.op, "fast", x, gain) == "carried"
    with pytest.warns(RuntimeWarning, match="fast failed its check"):
        assert torch.equal(spy.op(x, gain), formula(x, gain))
    spy.calls.clear()
    assert not caught(lambda: spy.op(*inputs(17)))
    assert spy.calls == {"second": 1}
    assert evidence(spy.op, "second", *inputs(17)) == "checked"


def test_edited_code_is_checked_again_with_every_hazard(spy):
    spy.add("fast")
    x, gain = inputs()
    spy.op(x, gain, bench=True)
    spy.add("fast", lambda x, gain, bias, slope: formula(x, gain, bias, 1.0))  # right for this call, but not all
    assert evidence(spy.op, "fast", x, gain) == "stale"
    with pytest.warns(RuntimeWarning, match="with slope=0.5"):
        assert spy.ran(x, gain) == "torch"


def test_a_portable_backend_is_admitted_for_options_that_nobody_measured(spy):
    spy.add("plain", portable=True)
    x, gain = inputs()
    spy.op(x, gain, bench=True)
    assert spy.ran(x.half(), gain.half(), gain.half()) == "plain"


def test_forcing_runs_that_backend_without_evidence(spy):
    spy.add("fast")
    spy.add("other")
    x, gain = inputs()
    assert spy.ran(x, gain, backend="fast") == "fast"
    spy.calls.clear()
    spy.op["other"](x, gain)
    assert spy.calls == {"other": 1}
    with spy.op["fast"]:
        with spy.op["other"]:
            assert (spy.ran(x, gain), spy.ran(x, gain, backend="torch")) == ("other", "torch")
        assert spy.ran(x, gain) == "fast"
    assert spy.ran(x, gain) == "torch"


@pytest.mark.parametrize(
    ("limits", "needs", "message"),
    [
        ([Rule("needs a width divisible by 32", lambda hidden: hidden % 32 == 0)], {}, "by 32, got hidden=16; omit"),
        ([], {"dtypes": [torch.float16]}, "takes float16, got float32"),
        ([], {"devices": ["cuda"]}, "runs on cuda, not on cpu"),
        ([], {"library": "no-such-library>=2"}, 'not installed; run `pip install "no-such-library>=2"`'),
        ([], {"library": "torch<1"}, "needs torch<1, found 2"),
    ],
)
def test_a_backend_that_cannot_run_is_skipped_and_raises_when_forced(spy, limits, needs, message):
    spy.add("picky", formula, *limits, **needs)
    assert spy.ran(*inputs(), bench=True) == "torch"
    with pytest.raises(DispatchError, match=f"scaled_tanh: picky .*{message}"):
        spy.op(*inputs(), backend="picky")


def test_a_parameter_that_an_implementation_leaves_out_is_a_limit(spy):
    spy.op.register("short")(lambda x, gain, slope: formula(x, gain, None, slope))
    x, gain = inputs()
    assert torch.equal(spy.op["short"](x, gain, slope=2.0), formula(x, gain, None, 2.0))
    with pytest.raises(DispatchError, match="short takes no bias"):
        spy.op["short"](x, gain, gain)


def test_forcing_a_backend_that_failed_raises_with_the_finding(spy):
    spy.add("bad", wrong)
    with pytest.warns(RuntimeWarning), pytest.raises(DispatchError, match=r"bad failed on .* is off by"):
        spy.op(*inputs(), backend="bad", validate=True)


def test_strict_refuses_to_force_what_is_unmeasured(spy):
    spy.add("fast")
    with popcorn.config(strict=True), pytest.raises(DispatchError, match=r"unmeasured .* validate=True"):
        spy.op["fast"](*inputs())


def test_an_implementation_that_starts_raising_costs_one_warning(spy):
    broken = []
    spy.add("fast", lambda *args: __import__("no_such_library") if broken else formula(*args))
    for rows in (4, 64):
        spy.op(*inputs(rows), validate=True)
    broken.append(True)
    x, gain = inputs(9)
    (warning,) = [w for w in caught(lambda: [spy.op(x, gain), spy.op(x[1:], gain)]) if "fast" in str(w.message)]
    assert "ModuleNotFoundError" in str(warning.message)
    assert torch.equal(spy.op(x, gain), formula(x, gain))


def test_a_kernel_that_raises_gives_way_to_the_next_unless_the_input_is_at_fault(spy):
    faults = []

    def fragile(*args):
        if faults:
            raise faults[0]
        return formula(*args)

    spy.add("a_fragile", fragile)
    spy.add("b_sturdy")
    spy.op(*inputs(), validate=True)
    spy.op._router.cache.clear()
    faults.append(OSError("libcuda.so: cannot open shared object file"))
    spy.calls.clear()
    (warning,) = caught(lambda: [spy.op(*inputs()) for _ in range(3)])
    assert "skipping a_fragile, which raised OSError: libcuda.so" in str(warning.message)
    assert spy.calls == {"a_fragile": 1, "b_sturdy": 3}

    cross_entropy.register("strict")(lambda logits, labels: cross_entropy.reference(logits, labels))
    logits = torch.randn(2, 5)
    cross_entropy(logits, torch.tensor([0, 4]), backend="strict", validate=True)
    with pytest.raises(ValueError, match="labels must"):
        cross_entropy(logits, torch.tensor([0, 5]))
    assert evidence(cross_entropy, "strict", logits, torch.tensor([0, 4])) == "exact"


def test_a_library_that_fails_to_import_in_a_first_call_check_costs_one_warning(spy, monkeypatch):
    broken = []
    spy.add("fast", lambda *args: __import__("no_such_library") if broken else formula(*args))
    for rows in (4, 64):
        spy.op(*inputs(rows), bench=True)
    on_another_stack(monkeypatch)
    broken.append(True)
    seen = caught(lambda: [spy.op(*inputs(rows)) for rows in (5, 9, 33)])
    (warning,) = [w for w in seen if w.category is RuntimeWarning]
    assert "No module named 'no_such_library'" in str(warning.message)
    assert spy.ran(*inputs(9)) == "torch"


def test_unknown_names_list_the_near_ones(spy):
    spy.add("fastest")
    with pytest.raises(DispatchError, match="scaled_tanh: unknown backend 'fastets'; did you mean 'fastest'"):
        spy.op["fastets"]
    with pytest.raises(KeyError, match="did you mean 'rms_norm'"):
        popcorn.KERNELS["rmsnorm"]
    with pytest.raises(AttributeError, match="did you mean 'swiglu'"):
        _ = popcorn.kernels.swigloo


def test_registration_rejects_taken_names_and_wrong_signatures(spy):
    with pytest.raises(ValueError, match="already registered"):
        spy.op.register("torch")(formula)
    with pytest.raises(TypeError, match="lacks the parameter 'gain'"):
        spy.op.register("short")(lambda x: x)
    with pytest.raises(TypeError, match="requires 'scale'"):
        spy.op.register("odd")(lambda x, gain, scale: x)
    with pytest.raises(ValueError, match="a_name"):
        spy.op.register(formula)
    assert spy.op.backends() == ("torch",)


def test_available_backends_leaves_out_those_that_cannot_run(spy):
    spy.add("here")
    spy.add("absent", library="no-such-library")
    assert (spy.op.backends(), spy.op.available_backends()) == (("torch", "here", "absent"), ("torch", "here"))


@pytest.mark.parametrize("switch", ["POPCORN_VALIDATE", "POPCORN_BENCH"])
def test_environment_switches_yield_to_config_and_to_the_call(spy, monkeypatch, switch):
    spy.add("fast")
    monkeypatch.setenv(switch, "1")
    off = {switch.removeprefix("POPCORN_").lower(): False}
    with popcorn.config(**off):
        assert spy.ran(*inputs()) == "torch"
    assert spy.ran(*inputs(), **off) == "torch"
    assert spy.ran(*inputs()) == "fast"


def test_scopes_belong_to_one_thread_or_task(spy):
    spy.add("fast")
    seen = []

    async def forced():
        with spy.op["fast"]:
            await asyncio.sleep(0.01)
            return spy.ran(*inputs())

    async def free():
        await asyncio.sleep(0.001)
        return spy.ran(*inputs())

    async def both():
        return await asyncio.gather(forced(), free())

    assert asyncio.run(both()) == ["fast", "torch"]
    with spy.op["fast"]:
        thread = threading.Thread(target=lambda: seen.append(spy.ran(*inputs())))
        thread.start()
        thread.join()
    assert seen == ["torch"]


def test_config_rejects_bad_values():
    with pytest.raises(ValueError, match="did you mean 'memory'"), popcorn.config(objective="memroy"):
        pass
    with pytest.raises(TypeError, match="strict must be True or False"), popcorn.config(strict="yes"):
        pass


def test_an_unwritable_cache_costs_one_warning_and_keeps_the_result(spy, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("POPCORN_CACHE_DIR", str(tmp_path / "file" / "cache"))
    spy.add("fast")
    (warning,) = caught(lambda: [spy.op(*inputs(rows), validate=True) for rows in (4, 8)])
    assert "set POPCORN_CACHE_DIR" in str(warning.message)
    assert spy.ran(*inputs(6)) == "fast"


def test_a_warm_call_skips_the_router_and_the_cache_is_bounded(spy, monkeypatch):
    monkeypatch.setattr(router, "_CACHE_SIZE", 8)
    for rows in range(1, 30):
        spy.op(*inputs(rows))
    assert 0 < len(spy.op._router.cache) <= 8
    monkeypatch.setattr(call.Call, "of", None)
    assert spy.op(*inputs(29)).shape == (29, 16)


def test_tensors_that_kernels_cannot_read_go_to_the_reference(spy):
    spy.add("fast")
    x, gain = inputs()
    spy.op(x, gain, validate=True)
    spy.op(x, gain)
    spy.calls.clear()

    class Tagged(torch.Tensor):
        pass

    assert spy.op(x.to("meta"), gain.to("meta")).is_meta
    assert type(spy.op(x.as_subclass(Tagged), gain)) is Tagged
    assert spy.op(x[:0], gain).shape == (0, 16)
    torch.testing.assert_close(torch.vmap(lambda row: spy.op(row, gain))(x.expand(2, -1, -1))[1], formula(x, gain))
    with torch.autograd.forward_ad.dual_level():
        spy.op(torch.autograd.forward_ad.make_dual(x, x), gain)
    assert not spy.calls


def test_an_op_looks_like_its_reference():
    parameters = inspect.signature(rms_norm).parameters
    assert list(parameters) == ["x", "weight", "bias", "eps", "offset", "backend", "validate", "bench"]
    assert parameters["backend"].kind is inspect.Parameter.KEYWORD_ONLY
    assert rms_norm.__doc__ == rms_norm.reference.__doc__
    assert popcorn.KERNELS["rms_norm"] is rms_norm is copy.deepcopy(rms_norm) is pickle.loads(pickle.dumps(rms_norm))
    with pytest.raises(TypeError):
        popcorn.KERNELS["mine"] = rms_norm
