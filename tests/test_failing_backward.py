"""A kernel that has passed, and whose backward then cannot launch."""

import time
import weakref
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import popcorn
from popcorn._dispatch.call import Call
from popcorn._dispatch.second_order import SecondOrder
from popcorn._runtime import replay
from popcorn.kernels import add_rms_norm, hadamard_transform, softmax
from popcorn.spec import Float
from runtime.stand_in import Driver
from runtime.test_replay import Product, vectors
from support.sorts import step

pytestmark = pytest.mark.filterwarnings("ignore:.*skipping flaky", "ignore::popcorn.UnvalidatedWarning")


class Flaky:
    """The op's reference as a kernel, which saves its outputs and whose backward raises `error` once that is set."""

    def __init__(self, op):
        self.error, self.calls = None, Counter()

        class Kernel(torch.autograd.Function):
            @staticmethod
            def forward(ctx, *values):
                self.calls["forward"] += 1
                ctx.copies = [x.clone() if torch.is_tensor(x) else x for x in values]
                outputs = op.reference(*values)
                ctx.save_for_backward(*(outputs if isinstance(outputs, tuple) else [outputs]))
                return outputs

            @staticmethod
            def backward(ctx, *grads):
                self.calls["backward"] += len(ctx.saved_tensors) > 0
                if self.error:
                    raise self.error
                leaves = [x.detach().requires_grad_() if torch.is_tensor(x) else x for x in ctx.copies]
                with torch.enable_grad():
                    torch.autograd.backward(op.reference(*leaves), grads)
                return tuple(getattr(x, "grad", None) for x in leaves)

        self.run = Kernel.apply


def as_it_is(kernel, a, b):
    return kernel(a, b)


def admitted(around=as_it_is):
    """An op whose kernel has passed, and that kernel."""

    @popcorn.kernel
    def glu(a: Float[Tensor, "... hidden"], b: Float[Tensor, "... hidden"]) -> Tensor:
        time.sleep(0.002)  # so that the kernel is clearly faster
        return formula(a, b)

    flaky = Flaky(SimpleNamespace(reference=formula))
    glu.register("flaky")(lambda a, b: around(flaky.run, a, b))
    for rows in (5, 100):
        glu.explain(*pair(rows), validate=True)
    flaky.calls.clear()
    return glu, flaky


def formula(a, b):
    return a.sigmoid() * b


def with_reference_behind(op, *values):
    """As dispatch sets a kernel up, and the errors that it then reports."""
    arguments, errors = op._router.arguments(op._values(values, {})), []
    return SecondOrder(op._spec, Call.of(op._spec, arguments), errors.append), errors


def layers(op):
    def run(x, y):
        for _ in range(3):
            x = op(x.sin(), y) + x
        return x

    return run


def pair(rows=5):
    return [torch.randn(rows, 8, requires_grad=True) for _ in range(2)]


def summed(fn):
    def run(x, y):
        x, y = x.detach().requires_grad_(), y.detach().requires_grad_()
        fn(x, y).square().sum().backward()
        return x.grad, y.grad

    return run


WAYS = {
    "eager": lambda fn: fn,
    "checkpointed": lambda fn: lambda *args: checkpoint(fn, *args, use_reentrant=False),
    "reentrant": lambda fn: lambda *args: checkpoint(fn, *args, use_reentrant=True),
    "compiled": lambda fn: torch.compile(fn, fullgraph=True, backend="aot_eager"),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_next_candidate_trains_at_a_size_where_the_backward_cannot_launch(way, monkeypatch):
    monkeypatch.setattr("popcorn._compile.tracing._kernel_wins", lambda *_: True)
    torch._dynamo.reset()
    glu, flaky = admitted()
    run, expected = summed(WAYS[way](layers(glu))), summed(layers(formula))
    assert_close(run(*(small := pair())), expected(*small))
    assert flaky.calls["backward"]
    flaky.error = RuntimeError("out of resource: shared memory")
    with pytest.warns(RuntimeWarning, match="glu: skipping flaky, .* shared memory"):
        assert_close(run(*(large := pair(100))), expected(*large))
    flaky.calls.clear()
    assert_close(run(*large), expected(*large))
    assert not flaky.calls


def test_calls_of_a_kind_that_was_tried_run_each_pass_once():
    glu, flaky = admitted()
    step(glu, *pair(33))
    flaky.calls.clear()
    for rows in (33, 34, 63):
        step(glu, *pair(rows))
    assert flaky.calls == {"forward": 3, "backward": 3}


def reshaped(kernel, a, b):
    return kernel(a.flatten()[None].double(), b.flatten()[None].double()).view(a.shape).float()


@pytest.mark.parametrize("around", [as_it_is, reshaped])
def test_a_backward_that_fails_only_in_the_jobs_own_pass_gives_way_to_the_reference(around):
    (glu, flaky), (x, y) = admitted(around), pair()

    def fn(op):
        return lambda x, y: op(x, x) * layers(op)(x, y)

    loss = fn(glu)(x, y).square().sum()
    flaky.error = OSError("No space left on device")
    assert_close(torch.autograd.grad(loss, (x, y)), summed(fn(formula))(x, y))
    flaky.calls.clear()
    step(glu, x, y)
    assert not flaky.calls


@pytest.mark.parametrize(
    ("op", "shapes"), [(softmax, [(3, 8)]), (hadamard_transform, [(3, 8)]), (add_rms_norm, [(3, 8), (3, 8), (8,)])]
)
def test_the_reference_takes_over_without_the_inputs_that_a_kernel_frees(op, shapes):
    flaky, leaves = Flaky(op), [torch.randn(shape, requires_grad=True) for shape in shapes]
    second_order, errors = with_reference_behind(op, *leaves)

    def failing(*leaves):
        inputs = [x + 0 for x in leaves]
        first, outputs = weakref.ref(inputs[0]), second_order.around(flaky.run)(*op._values(inputs, {}))
        del inputs
        assert first() is None
        flaky.error = RuntimeError("ptxas is missing")
        return outputs

    assert_close(step(failing, *leaves), step(op.reference, *leaves))
    assert errors == [flaky.error]


def test_a_replayed_backward_gives_way_to_the_reference(monkeypatch):
    product, (x, y) = Product(Driver(monkeypatch)), vectors(grad=True)
    second_order, errors = with_reference_behind(product.op, x, y)
    output = replay.record(product.apply, (x, y, 2.0), second_order)(x, y, 2.0)
    product.cuda.status = 701  # too many resources requested for the launch
    assert_close(torch.autograd.grad(output.sum(), (x, y)), (2 * y, 2 * x))
    assert "CUDA_ERROR_701" in str(*errors)


@pytest.mark.parametrize("fault", ["memory", "forced", "edited output", "another way to the inputs"])
def test_errors_that_the_reference_must_not_hide_are_raised(fault):
    def with_bypass(kernel, a, b):
        return kernel(a, b) + 0 * a

    glu, flaky = admitted(with_bypass if fault == "another way to the inputs" else as_it_is)
    y = glu(*pair(), backend="flaky" if fault == "forced" else None)
    if fault == "edited output":
        y.mul_(2)
    else:
        flaky.error = (torch.OutOfMemoryError if fault == "memory" else RuntimeError)("the backward's own")
    with pytest.raises(RuntimeError, match="inplace" if fault == "edited output" else "the backward's own"):
        y.sum().backward()
    flaky.calls.clear()
    glu(*pair())
    assert flaky.calls["forward"]
