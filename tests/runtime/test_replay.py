"""Replay, through dispatch, of a kernel that the stand-in for the driver runs."""

import gc
import sys
import weakref
from collections import Counter

import pytest
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import popcorn
from popcorn._dispatch.router import _REPLAY_FROM
from popcorn._runtime import driver, replay
from popcorn._runtime.recording import Unrepeatable
from popcorn._runtime.tuning import tunable
from popcorn.bench._grading import usage
from popcorn.bench._grading.problem import Problem, Wrong
from popcorn.bench._timing.timer import Step
from popcorn.plugin import dense, differentiable
from popcorn.spec import Float
from runtime.stand_in import Driver, at
from support.processes import run_python

WARM = _REPLAY_FROM + 1


class Product:
    """An op whose kernel reads any evenly spaced vector, and counts how often its host code runs."""

    def __init__(self, cuda):
        def product(x: Float[Tensor, "n"], y: Float[Tensor, "n"], scale: float = 1.0) -> Tensor:
            """scale · x · y"""
            return scale * x * y

        def multiply(n, x, y, out, x_stride, y_stride, scale):
            x, y = (at(p, 1 + (n - 1) * s).as_strided((n,), (s,)) for p, s in ((x, x_stride), (y, y_stride)))
            at(out, n).numpy()[:] = scale * x.numpy() * y.numpy()

        self.op, self.cuda, self.calls = popcorn.kernel(product), cuda, Counter()
        self._launch = driver.Launch(cuda.function(multiply, "PPPqqf"), 32)
        self.apply = differentiable(self.forward, self.backward)
        self.run = self.add("kernel", lambda x, y, scale: self.apply(x, y, scale))

    def add(self, name, fn):
        self.op.register(name)(replay.first_party(fn))
        return self.op[name]

    def multiply(self, x, y, scale=1.0, out=None):
        x, y = (t if not t.data_ptr() & 15 else dense(t) for t in (x, y))
        out = x.new_empty(x.shape) if out is None else out
        self._launch(len(x), (x, y, out), (x.stride(0), y.stride(0), scale))
        return out

    def forward(self, needs, x, y, scale):
        self.calls["forward"] += 1
        return self.multiply(x, y, scale), (x, y)

    def backward(self, needs, grads, saved, _x, _y, scale):
        self.calls["backward"] += 1
        return [self.multiply(grads[0], other, scale) if needs[i] else None for i, other in enumerate(saved[::-1])]


@pytest.fixture
def product(monkeypatch):
    return Product(Driver(monkeypatch))


def vectors(n=8, grad=False):
    return [torch.randn(n, requires_grad=grad) for _ in range(2)]


def warm(run, *args):
    for _ in range(WARM):
        if (y := run(*args)).requires_grad:
            torch.autograd.grad(y, [x for x in args if getattr(x, "requires_grad", False)], torch.ones_like(y))


def check(run, x, y, scale=1.0, seed=None):
    found, expected = run(x, y, scale), scale * x * y
    assert_close(found, expected)
    assert found.requires_grad == expected.requires_grad
    if leaves := [t for t in (x, y) if t.requires_grad and found.requires_grad]:
        seed = torch.randn(len(x)) if seed is None else seed
        assert_close(*(torch.autograd.grad(out, leaves, seed) for out in (found, expected)))


@pytest.mark.parametrize("needs", [(False, False), (True, True), (False, True)])
def test_a_call_that_recurs_runs_no_host_code(product, needs):
    def fresh():
        return [x.requires_grad_(need) for x, need in zip(vectors(), needs, strict=True)]

    warm(product.run, *fresh(), 2.0)
    check(product.run, *fresh(), 2.0)
    product.calls.clear()
    product.cuda.launches.clear()
    product.cuda.stream = 7
    check(product.run, *fresh(), 2.0)
    assert not product.calls
    assert [launch[3] for launch in product.cuda.launches] == [7] * (1 + sum(needs))


def test_sizes_that_do_not_recur_are_not_recorded(product):
    for n in range(1, 20):
        check(product.run, *vectors(n))
    assert product.calls["forward"] == 19


@pytest.mark.parametrize("grad", [False, True])
def test_each_layout_and_scalar_has_its_own_replay(product, grad):
    for _ in range(WARM + 1):
        base, y = torch.randn(40, requires_grad=grad), torch.randn(8)
        for x in (base[:8], base[:16:2], base[:24:3], base[1:9], base[1:17:2], base[:1].expand(8)):
            check(product.run, x, y)
        check(product.run, base[:8], y, 3.0)


@pytest.mark.parametrize("grad", [False, True])
def test_a_replay_recorded_on_one_tensor_takes_two(product, grad):
    x, y = vectors(grad=grad)
    warm(product.run, x, x)
    check(product.run, x, y)
    check(product.run, y, y)


def test_upstream_gradients_may_have_any_layout(product):
    warm(product.run, *vectors(grad=True))
    for _ in range(3):
        for stride in range(12):  # more than are kept
            check(product.run, *vectors(grad=True), seed=torch.randn(100).as_strided((8,), (stride,), stride % 2))


def test_residuals_may_come_back_in_another_layout(product):
    warm(product.run, *vectors(grad=True))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().repeat_interleave(2), lambda x: x[::2]):
        for _ in range(3):
            check(product.run, *vectors(grad=True))


@pytest.mark.parametrize("reentrant", [False, True])
def test_replay_may_begin_inside_a_checkpoint(product, reentrant):
    for _ in range(WARM + 1):
        x, y = vectors(grad=True)
        checkpoint(product.run, x, y, use_reentrant=reentrant).sum().backward()
        assert_close((x.grad, y.grad), (y, x))


def test_a_replay_holds_no_tensor(product):
    x, y = vectors(grad=True)
    gc.disable()
    try:
        for _ in range(WARM + 2):
            alive = weakref.ref((h := x + 1).untyped_storage())
            out = product.run(h, y)
            del h
            out.sum().backward()
            assert alive() is None
    finally:
        gc.enable()


def test_temporaries_are_freed_as_the_replay_goes(product):
    def chain(x, y, scale):
        for _ in range(4):
            x = product.multiply(x, y)
        return x

    send, held = product._launch.send, []

    def counting(*args):
        held.append(sum(isinstance(x, Tensor) for x in sys._getframe(1).f_locals.values()))
        return send(*args)

    product._launch.send = counting
    replay.record(chain, (*(args := vectors()), 1.0))(*args, 1.0)
    assert held == [3, 4, 4, 4]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_views_copies_and_fills_are_replayed(product, mode):
    def padded(x, y, scale):
        product.calls["padded"] += 1
        wide = torch.zeros(2, len(x), dtype=torch.float64)
        wide[1].copy_(y)
        first, second = wide.float().unbind()
        return product.multiply(x, second, scale, out=first).reshape(1, -1)[0]

    run = product.add("padded", padded)
    with mode():
        warm(run, *vectors())
        product.calls.clear()
        check(run, *vectors())
    check(run, *vectors())
    assert product.calls["padded"] == 1  # the last call has another key


TABLE = torch.ones(8)


@pytest.mark.parametrize(
    ("reason", "grad", "make"),
    [
        ("aten.mul", False, lambda p: lambda x, y, scale: p.multiply(x * scale, y)),
        ("_local_scalar_dense", False, lambda p: lambda x, y, scale: p.multiply(x, y, x[0].item() * 0 + scale)),
        ("from outside", False, lambda p: lambda x, y, scale: p.multiply(p.multiply(x, y, scale), TABLE)),
        ("as_strided", False, lambda p: lambda x, y, scale: p.multiply(x.as_strided((8,), (1,)), y)),
        ("a write to an argument", False, lambda p: lambda x, y, scale: p.multiply(x[:].copy_(x), y)),
        ("outside the passes", True, lambda p: lambda x, y, scale: p.apply(x.clone(), y, scale)),
        ("outside the passes", True, lambda p: lambda x, y, scale: p.apply(x, y, scale).clone()),
    ],
)
def test_what_cannot_be_replayed_runs_as_before(product, reason, grad, make):
    with pytest.raises(Unrepeatable, match=reason):
        replay.record(make(product), (*vectors(grad=grad), 1.0))
    assert not product.cuda.launches
    run = product.add("other", make(product))
    for _ in range(WARM + 1):
        check(run, *vectors(grad=grad))


def test_passes_that_talk_through_an_argument_are_not_replayed(product):
    noting = differentiable(lambda needs, x, y, notes: product.forward(needs, x, y, 1.0), product.backward)
    for notes in ([], (1, TABLE)):
        with pytest.raises(Unrepeatable, match="cannot share"):
            replay.record(lambda x, y, notes=notes: noting(x, y, notes), vectors(grad=True))


def test_other_backends_are_never_replayed(product):
    product.op.register("theirs")(lambda x, y, scale: product.apply(x, y, scale))
    for _ in range(2 * WARM):
        check(product.op["theirs"], *vectors())
    assert product.calls["forward"] == 2 * WARM


class Watching(TorchDispatchMode):
    _should_skip_dynamo = classmethod(lambda cls: False)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("watcher", ["tuner", "mode", "profiler"])
def test_whoever_watches_sees_the_host_code(product, monkeypatch, watcher):
    warm(product.run, *vectors(grad=True))
    product.calls.clear()
    if watcher == "tuner":
        monkeypatch.setattr(tunable, "override", lambda *_: None)
    elif watcher == "profiler":
        monkeypatch.setattr(pytest.importorskip("triton").knobs.runtime.launch_enter_hook, "calls", [print])
    with Watching() if watcher == "mode" else torch.enable_grad():
        check(product.run, *vectors(grad=True))
    assert product.calls == {"forward": 1, "backward": 1}


def penalty(fn, x, y):
    (first,) = torch.autograd.grad(fn(x.sin(), y).square().sum(), x, create_graph=True)
    return first, torch.autograd.grad(first.square().sum(), (x, y))


@pytest.mark.parametrize("saves_inputs", [True, False])
def test_second_derivatives_of_a_replay_are_the_references(product, saves_inputs):
    def forward(needs, y, x, scale):
        return (None, product.forward(needs, x, y, scale)[0]), (y, x) if saves_inputs else (y.clone(), x)

    swapped = differentiable(forward, lambda needs, grads, *rest: product.backward(needs, grads[1:], *rest))
    run, (x, y) = product.add("swapped", lambda x, y, scale: swapped(y, x, scale)[1]), vectors(grad=True)
    warm(run, x, y)
    product.calls.clear()
    check(run, x, y)
    assert_close(penalty(run, x, y), penalty(torch.mul, x, y))
    assert not product.calls["forward"]


def test_the_harness_times_and_grades_the_replay(product):
    spec, arguments = product.op._spec, dict(zip("xy", vectors(), strict=True), scale=1.0)
    step = Step(spec, replay.first_party(lambda *args: product.apply(*args)), arguments, grad=True)
    step()
    product.calls.clear()
    step()
    assert not product.calls

    def wrong_when_recorded(x, y, scale):
        sign = 1.0 if driver.THREAD.recorder is None else -1.0
        return product.multiply(x, y, sign * scale)

    problem = Problem(spec, arguments, grad=False)
    with pytest.raises(Wrong):
        usage.replayed(problem, problem, replay.first_party(wrong_when_recorded))


@pytest.mark.parametrize("grad", [False, True])
def test_a_kernel_that_is_called_directly_refuses_forward_mode(product, grad):
    x, y = vectors(grad=grad)
    with forward_ad.dual_level():
        assert_close(product.apply(x, y, 1.0), x * y)
        with pytest.raises(RuntimeError, match="no forward-mode derivative"):
            product.apply(forward_ad.make_dual(x, y), y, 1.0)
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        torch.func.jvp(lambda x: product.apply(x, y, 1.0), (x,), (y,))


def test_replayed_triton_kernels_give_the_same_bits():
    pytest.importorskip("triton")
    ops = ["add_rms_norm", "cross_entropy", "rope"]
    assert run_python("-m", "runtime.replays", *ops).splitlines() == [f"{op}: 4 replayed" for op in ops]
