"""The custom ops' quick ways: past autograd's engine for a replayed kernel, and past the dispatcher's second round."""

import weakref

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from popcorn._compile import tape
from popcorn._compile.boundary import Options
from popcorn._dispatch.call import Call
from popcorn._dispatch.second_order import SecondOrder
from popcorn._runtime import replay
from popcorn.plugin import differentiable
from runtime.stand_in import Driver
from runtime.test_replay import Product, check, vectors, warm

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")


@pytest.fixture
def product(monkeypatch):
    return Product(Driver(monkeypatch))


@pytest.fixture
def engine_runs(monkeypatch):
    runs, run = [], tape.engine_run_backward
    monkeypatch.setattr(tape, "engine_run_backward", lambda *args, **kwargs: runs.append(1) or run(*args, **kwargs))
    return runs


def crossing(backend):
    def run(x, y, scale=1.0):
        return torch.ops.popcorn.call("product", Options.encode(["x", "y"], {"scale": scale}, backend, {}), [x, y])[0]

    return run


@pytest.mark.parametrize("needs", [(True, True), (False, True)])
def test_a_compiled_replay_launches_what_an_eager_one_does_and_starts_no_second_engine(product, engine_runs, needs):
    torch._dynamo.reset()
    compiled = torch.compile(lambda *args: product.run(*args), fullgraph=True, backend="aot_eager", dynamic=False)
    x, y = (t.requires_grad_(need) for t, need in zip(vectors(), needs, strict=True))
    warm(compiled, x, y, 2.0)
    check(compiled, x, y, 2.0)  # which records the backward
    for seen in (product.calls, product.cuda.launches, engine_runs):
        seen.clear()
    check(compiled, x, y, 2.0)
    assert (product.calls, len(product.cuda.launches), engine_runs) == ({}, 1 + sum(needs), [])


def halved(x):
    x.register_hook(lambda grad: grad / 2)
    return x


AROUND_A_REPLAY = {
    "nothing": lambda kernel, x, y: kernel(x, y),
    "swapped inputs": lambda kernel, x, y: kernel(y, x, 3.0),
    "one input twice": lambda kernel, x, y: kernel(x, x),
    "a constant": lambda kernel, x, y: kernel(x.detach(), y),
    "work before": lambda kernel, x, y: kernel(x.sin(), y),
    "work after": lambda kernel, x, y: kernel(x, y).sin(),
    "two replays": lambda kernel, x, y: kernel(kernel(x, y), y),
    "a hook on an input": lambda kernel, x, y: kernel(halved(x), y),
    "a hook on the output": lambda kernel, x, y: halved(kernel(x, y)),
    "no input": lambda kernel, x, y: kernel(*(torch.ones(8, requires_grad=True) for _ in range(2))),
}


def assert_trains_as_in_eager(product, backend):
    def gradients(run, *given):
        x, y = (t.clone().requires_grad_() for t in given)
        return torch.autograd.grad(run(x, y), (x, y), seed, materialize_grads=True)

    seed, given = torch.randn(8), vectors()
    for _ in range(10):  # the last ones are replayed
        assert_close(gradients(crossing(backend), *given), gradients(product.op[backend], *given))


@pytest.mark.parametrize("around", AROUND_A_REPLAY)
def test_whatever_is_around_a_replay_is_differentiated_too(product, engine_runs, around):
    product.op.register("outer")(lambda x, y, scale: AROUND_A_REPLAY[around](product.run, x, y))
    assert_trains_as_in_eager(product, "outer")
    assert (len(engine_runs) < 10) == (around in ("nothing", "swapped inputs", "a constant"))


@pytest.mark.parametrize("extra", [None, "tensor"])
def test_an_output_that_is_left_out_gets_the_gradient_that_autograd_would_pass(product, engine_runs, extra):
    def forward(needs, x, y):
        return (extra and product.multiply(x, x), product.multiply(x, y)), (x, y)

    def backward(needs, grads, saved, *constants):
        assert grads[0] is None if extra is None else not grads[0].any()
        return [grads[1] * other for other in saved[::-1]]

    kernel = differentiable(forward, backward)
    product.add("two", lambda x, y, scale: kernel(x, y)[1])
    assert_trains_as_in_eager(product, "two")
    assert (len(engine_runs) < 10) == (extra is None)


def test_a_gradient_is_summed_and_cast_to_its_input_as_autograd_would(product, engine_runs):
    def backward(needs, grads, saved, *constants):
        return (grads[0] * saved[1]).double(), (grads[0] * saved[0] / 2).expand(2, -1)

    kernel = differentiable(product.forward, backward)
    product.add("loose", lambda x, y, scale: kernel(x, y, scale))
    warm(crossing("loose"), *(args := vectors(grad=True)))
    engine_runs.clear()
    options, needs = Options.encode(["x", "y"], {"scale": 1.0}, "loose", {}), [True, True]

    def inside_a_backward_pass(seed):
        """The outer pass would itself correct what the op returns, where a compiled graph would not."""
        results = torch.ops.popcorn.forward("product", options, args, None, needs)
        found.extend(torch.ops.popcorn.backward("product", options, args, None, needs, results, [seed]))

    found, leaf = [], torch.ones(8, requires_grad=True)
    leaf.register_hook(inside_a_backward_pass)
    leaf.sum().backward()
    assert_close(found, args[::-1])
    assert not engine_runs


def test_a_replayed_backward_that_fails_gives_way_to_the_reference(product, engine_runs):
    (x, y), errors = vectors(grad=True), []
    second_order = SecondOrder(
        product.op._spec, Call.of(product.op._spec, {"x": x, "y": y, "scale": 1.0}), errors.append
    )
    product.apply(x, y, 1.0)
    replayed = replay.record(product.apply, (x, y, 1.0), second_order)
    product.op.register("guarded")(lambda x, y, scale: replayed(x, y, scale))
    output = crossing("guarded")(x, y)
    product.cuda.status = 701  # too many resources requested for the launch
    assert_close(torch.autograd.grad(output.sum(), (x, y)), (y, x))
    assert ("CUDA_ERROR_701" in str(*errors), engine_runs) == (True, [])


def test_a_tape_holds_neither_the_inputs_nor_the_outputs(product):
    warm(crossing("kernel"), *vectors(grad=True))
    for backend in ("kernel", "torch"):
        options, args = Options.encode(["x", "y"], {"scale": 1.0}, backend, {}), vectors()
        with torch.no_grad():
            *outputs, handle = torch.ops.popcorn.forward("product", options, args, None, [True, True])
        storages = [weakref.ref(x.untyped_storage()) for x in (*args, *outputs)]
        del args, outputs
        assert [storage() for storage in storages] == [None] * 3
        assert vars(handle.untyped_storage())


def test_dispatch_modes_and_lazy_views_still_go_through_the_dispatcher(product):
    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op.name())
            return op(*args, **kwargs or {})

    seen, (x, y) = [], vectors(grad=True)
    with Noting():
        crossing("kernel")(x, y).sum().backward()
        crossing("kernel")(x.detach(), y.detach())
    assert [name for name in seen if "popcorn" in name] == [f"popcorn::{n}" for n in ("forward", "backward", "infer")]
    with torch.no_grad():
        assert_close(crossing("kernel")(torch._neg_view(x), y), -x * y)


def test_a_second_derivative_raises(product):
    x, y = vectors(grad=True)
    (first,) = torch.autograd.grad(crossing("kernel")(x, y).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"popcorn\.backward"):
        first.sum().backward()
