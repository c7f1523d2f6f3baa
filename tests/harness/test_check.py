import re

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import popcorn
from harness.wrong_kernels import MEMORY, WRONG, tap
from popcorn.bench import _check, check, suite
from popcorn.kernels import layer_norm, rms_norm, softmax, swiglu
from popcorn.spec import Float
from support.toy import Spy, formula, make_op


@pytest.fixture(autouse=True)
def stop_at_the_first_finding(monkeypatch):
    monkeypatch.setattr(_check, "_MOST_FINDINGS", 1)
    MEMORY.clear()


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_kernel_is_rejected_for_its_own_fault(name):
    op, fn, finding = WRONG[name]
    report = check(op, fn)
    assert not report.ok
    assert finding in report.findings[0]
    assert "\n" not in report.findings[0]


def two_pass_layer_norm(x, weight, bias=None, eps=1e-6):
    centred = x.float() - x.float().flip(-1).mean(-1, keepdim=True)
    y = (centred / (centred.square().mean(-1, keepdim=True) + eps).sqrt()).to(x.dtype).float() * weight
    return (y if bias is None else y + bias).to(x.dtype)


def base_two_softmax(x):
    powers = ((x.float() - x.detach().amax(-1, keepdim=True)) * 1.4426950408889634).exp2()
    return (powers / powers.sum(-1, keepdim=True)).to(x.dtype)


@pytest.mark.parametrize(
    ("op", "fn"),
    [(layer_norm, two_pass_layer_norm), (softmax, base_two_softmax), (swiglu, lambda a, b: F.silu(a) * b)],
    ids=["layer_norm", "softmax", "swiglu"],
)
def test_a_right_kernel_with_other_rounding_is_accepted(op, fn):
    report = check(op, fn)
    assert report.ok, report


def test_a_findings_command_reproduces_it():
    _, ignores_strides, _ = WRONG["ignores_strides"]
    (finding,) = check(swiglu, ignores_strides).findings
    assert re.search(r"is off by [\d.e+]+ times what is allowed; \[[\d, ]+\] is \S+, not \S+\.", finding)
    command = finding.partition("To reproduce: ")[2]
    assert eval(command, {"popcorn": popcorn, "ignores_strides": ignores_strides}).findings == (finding,)


def test_last_bits_that_vary_are_a_note_and_bar_only_deterministic_calls():
    def jittery(x, gain, bias=None, slope=1.0):
        return formula(x, gain, bias, slope) * (1 + 2e-7 * torch.randn(x.shape)).to(x.dtype)

    spy = Spy(make_op())
    report = check(spy.op, jittery, dtypes=[torch.float32])
    assert report.ok
    assert "determinism" in repr(report)
    spy.add("jittery", jittery)
    x, gain = torch.randn(4, 8), torch.randn(8)
    assert spy.ran(x, gain, bench=True) == "jittery"
    torch.use_deterministic_algorithms(True)
    try:
        assert spy.ran(x, gain) == "torch"
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_function_that_declines_everything_is_not_called_ok():
    def declines(x):
        raise NotImplementedError

    assert "NOT TESTED" in repr(report := check(softmax, declines))
    assert not report


def test_check_leaves_the_random_state_alone_and_records_nothing(tmp_path):
    state = torch.get_rng_state()
    assert check(rms_norm, rms_norm["aten"], case="rows=3,hidden=8,x+weight=fp32,grad")
    assert torch.equal(state, torch.get_rng_state())
    assert not list(tmp_path.rglob("*.parquet"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"dtypes": [torch.int8]}, "dtypes must list"), ({"case": "rows=2"}, "lacks"), ({"device": "tpu"}, "has cpu")],
)
def test_bad_arguments_say_what_to_do(arguments, message):
    with pytest.raises(ValueError, match=message):
        check(softmax, base_two_softmax, **arguments)


def test_the_suite_passes_fails_and_skips():
    spy = Spy(make_op())
    spy.add("right")
    spy.add("wrong", lambda *args: tap(formula(*args), backward=lambda grad: 1.05 * grad))
    spy.add("elsewhere", devices=("xpu",))
    (mark,) = suite("right").pytestmark
    assert mark.args == ("op", ["scaled_tanh"])
    suite("right")("scaled_tanh")
    with pytest.raises(pytest.fail.Exception, match="the gradient of x"):
        suite("wrong")("scaled_tanh")
    with pytest.raises(pytest.skip.Exception, match="runs on xpu"):
        suite("elsewhere")("scaled_tanh")
    with pytest.raises(ValueError, match="did you mean 'right'"):
        suite("rihgt")


def test_a_near_tie_in_a_callers_tensors_is_not_held_against_a_kernel():
    @popcorn.kernel
    def largest_only(x: Float[Tensor, "... hidden"]) -> Tensor:
        """Each row with all but its first largest entry set to zero."""
        return x * F.one_hot(x.argmax(-1), x.shape[-1])

    @largest_only.register("last")
    def last(x):
        tied = (x == 7).sum(-1, keepdim=True) > 1
        return torch.where(tied, largest_only.reference(x.flip(-1)).flip(-1), largest_only.reference(x))

    largest_only.register("doubled")(lambda x: 2 * last(x))
    x = torch.randn(16, 8)
    x[:, 2:4] = 7
    assert not torch.equal(last(x), largest_only.reference(x))
    with pytest.warns(RuntimeWarning, match="doubled failed its check"):
        found = largest_only.explain(x, validate=True).as_dict()["candidates"]
    assert {c["name"]: c["evidence"] for c in found if c["name"] != "torch"} == {"last": "exact", "doubled": "failed"}
