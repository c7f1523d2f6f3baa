"""Dispatch under PyTorch's modes: autocast, second derivatives, checkpointing, transforms and subclasses."""

import gc
import threading
import weakref

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import popcorn
from popcorn._autograd import as_tuple
from popcorn._dispatch import second_order
from popcorn.bench._cases.grid import template
from popcorn.bench._cases.inputs import draw
from popcorn.bench._cases.sizes import edge
from popcorn.impls.chunked import gated_delta_rule as chunked_module
from popcorn.kernels import (
    add_rms_norm,
    attn,
    attn_varlen,
    gated_delta_rule,
    linear_cross_entropy,
    rms_norm,
    rope,
    softmax,
)
from popcorn.plugin import differentiable
from popcorn.spec import _binding
from support.sorts import SORTS, Sorts, formula, inputs, loss_of, step

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")


@pytest.fixture
def sorts():
    return Sorts()


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def penalty(fn, *args):
    """The gradients of a loss that holds the gradients of another, as a gradient penalty does."""
    wanted = [x for x in args if x.requires_grad]
    loss = loss_of(fn(*args))
    first = torch.autograd.grad(loss, wanted, create_graph=True)
    return first, torch.autograd.grad(loss + sum(g.square().sum() for g in first), wanted)


@pytest.mark.parametrize("autocast", [False, True])
def test_float32_weights_beside_bfloat16_activations_get_a_kernel_and_the_references_dtypes(sorts, autocast):
    sorts.add("plain")
    x, weight = inputs(32)
    x = x.detach().bfloat16().requires_grad_()
    with torch.autocast("cpu", enabled=autocast):
        sorts.op(x, weight, validate=True)
        sorts.calls.clear()
        assert_close(step(sorts.op, x, weight), step(sorts.op.reference, x, weight))
    assert sorts.calls == {"plain": 1}


def test_a_kernel_that_autocast_upsets_is_barred_only_there():
    calls = []

    def careless(x, weight, eps):
        calls.append(None)
        y = rms_norm.reference(x, weight, eps=eps)
        return y.bfloat16() if torch.is_autocast_enabled("cpu") else y

    rms_norm.register("careless")(careless)
    x, weight = torch.randn(4, 8), torch.randn(8)
    rms_norm(x, weight, backend="careless", validate=True)
    with torch.autocast("cpu"):
        assert rms_norm(x, weight).dtype == torch.float32
        with pytest.raises(popcorn.DispatchError, match="autocast"):
            rms_norm(x, weight, backend="careless")


@pytest.mark.parametrize("sort", SORTS)
def test_second_derivatives_are_the_references(sorts, sort):
    sorts.add(sort)
    x, weight = inputs(6, 6, 6, dtype=torch.float64)
    for wiring in (
        lambda op: lambda x, weight: op(x.sin(), weight, 0.5),
        lambda op: lambda x, weight: op(op(x, weight)[0] + x, weight)[1],
        lambda op: lambda x, weight: op(y := x * weight, y),
        lambda op: lambda x, weight: op(y := x * weight, y.cos()),
    ):
        assert_close(penalty(wiring(sorts.op[sort]), x, weight), penalty(wiring(formula), x, weight))
    assert torch.autograd.gradgradcheck(sorts.op[sort], (x[:2], weight[:, :2].detach()))


def test_an_ordinary_backward_is_the_kernels_and_releases_the_inputs(sorts):
    sorts.add("explicit")
    x, weight = inputs()
    h = x.exp() + 1
    alive = weakref.ref(h.untyped_storage())
    loss = loss_of(sorts.op["explicit"](h, weight))
    del h
    gc.disable()
    try:
        loss.backward()
        assert (sorts.calls["backward"], alive()) == (1, None)
    finally:
        gc.enable()


def _frugal(op, saved):
    """A kernel that saves one output or nothing, as those of these ops do."""

    def forward(needs, *args):
        outputs = op.reference(*args)
        return outputs, saved(args, outputs)

    def backward(needs, grads, residuals, *constants):
        with torch.enable_grad():
            args = [x.detach().requires_grad_(need) for x, need in zip(residuals, needs, strict=False)]
            if op is softmax:
                args = [args[0].detach().log().requires_grad_()]
            wanted = [x for x in args if x.requires_grad]
            return torch.autograd.grad(op.reference(*args), wanted, grads)

    run = differentiable(forward, backward)
    op.register("frugal")(lambda *args: run(*args))


@pytest.mark.parametrize(
    ("op", "shapes", "saved"),
    [
        (softmax, [(3, 5)], lambda args, y: [y]),
        (add_rms_norm, [(3, 5), (3, 5), (5,)], lambda args, ys: [ys[1], torch.zeros_like(ys[1]), args[2]]),
        (rope, [(1, 2, 3, 4)] * 2, lambda args, ys: [*map(torch.zeros_like, args[:2]), *args[2:]]),
    ],
    ids=["softmax", "add_rms_norm", "rope"],
)
def test_inputs_that_a_kernel_frees_are_not_held_for_a_second_derivative(op, shapes, saved):
    _frugal(op, saved)
    tables = [torch.randn(3, 4, dtype=torch.float64) for _ in range(2)] if op is rope else []
    alive = []

    def model(backend):
        def run(first, *rest):
            first = first.sin() + 1
            alive.append(weakref.ref(first.untyped_storage()))
            return op(first, *rest, *tables, backend=backend)

        return run

    args = leaves(*shapes, dtype=torch.float64)
    kept = model("frugal")(*args)
    assert kept is not None
    assert alive[0]() is None
    assert_close(penalty(model("frugal"), *args), penalty(model("torch"), *args))


@pytest.mark.parametrize(("name", "count"), second_order._AFFINE.items())
def test_zeros_stand_in_only_where_they_give_the_same_derivatives(name, count):
    spec = popcorn.KERNELS[name]._spec
    for options in spec.options:
        values = draw(spec, edge(spec, template(spec, options, torch.float32), "small"), torch.device("cpu"))
        found = []
        for zeroed in ([], list(values)[:count]):
            arguments = {key: torch.zeros_like(x) if key in zeroed else x for key, x in values.items()}
            inputs = [x.requires_grad_() for x in _binding.differentiable(spec, arguments).values()]
            outputs = [y for y in as_tuple(spec.reference(**arguments)) if y is not None]
            found.append(torch.autograd.grad(outputs, inputs, [y.new_ones(y.shape) for y in outputs]))
        assert_close(*found)


@pytest.mark.parametrize(
    ("op", "backend", "shapes", "rest"),
    [
        (attn, "aten", [(1, 5, 2, 8)] * 3, [True]),
        (attn, "chunked", [(1, 5, 2, 8)] * 3, [True]),
        (linear_cross_entropy, "chunked", [(4, 8), (7, 8)], [torch.tensor([1, 6, -100, 0])]),
        (add_rms_norm, "aten", [(3, 5), (3, 5), (5,)], []),
    ],
    ids=["flash", "chunked attention", "chunked loss", "native"],
)
def test_second_derivatives_of_shipped_kernels(op, backend, shapes, rest):
    args = leaves(*shapes)
    found, expected = (penalty(lambda *a, name=name: op(*a, *rest, backend=name), *args) for name in (backend, "torch"))
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_second_derivative_that_cannot_be_had_raises(sorts):
    sorts.add("explicit")
    op, (x, weight) = sorts.op["explicit"], inputs()
    with pytest.raises(RuntimeError, match='backend="torch" where you need create_graph=True'):
        penalty(lambda *args: checkpoint(op, *args, use_reentrant=False), x, weight)
    loss = loss_of(op(h := x + 1, weight))
    h.mul_(2)
    with pytest.raises(RuntimeError, match="squash: create_graph=True needs x, which was modified in place"):
        torch.autograd.grad(loss, weight, create_graph=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_in_the_scope_of_its_forward(sorts, reentrant):
    sorts.add("explicit")
    sorts.add("plain")
    op, (x, weight) = sorts.op, inputs(6, 6, 6)

    def block(x):
        with op["plain"]:
            x = op(x, weight)[0]
        return op(op(x, weight)[0], weight)[0]

    with op["explicit"]:
        y = checkpoint(block, x, use_reentrant=reentrant)
    op._router.cache.clear()  # the recomputation, which ends by raising, then goes through the router
    thread = threading.Thread(target=y.sum().backward)  # as autograd's own are, on a GPU
    thread.start()
    thread.join()
    assert (sorts.calls["plain"], sorts.calls["explicit"]) == (2, 4)
    expected = formula(formula(formula(x, weight)[0], weight)[0], weight)[0]
    assert_close(x.grad, torch.autograd.grad(expected.sum(), x)[0])


def test_the_end_of_a_recomputation_is_not_taken_for_a_broken_kernel(sorts):
    sorts.add("explicit")
    sorts.op(*(args := inputs()), validate=True)
    outputs = checkpoint(sorts.op, *args, use_reentrant=False)
    sorts.op._router.cache.clear()
    loss_of(outputs).backward()
    assert sorts.op.explain(*args).winner == "explicit"


def test_transforms_work_on_a_call_that_a_kernel_has_served(sorts):
    sorts.add("explicit")
    x, weight = inputs()
    sorts.op(x, weight, validate=True)
    sorts.op(x, weight)
    for op in (sorts.op, formula):
        closed_over = torch.func.grad(lambda s, op=op: s * loss_of(op(x, weight)))(torch.tensor(1.0))
        hessian = torch.func.hessian(lambda x, op=op: loss_of(op(x, weight)))(x)
        if op is sorts.op:
            found = closed_over, hessian
    assert_close(found, (closed_over, hessian))


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "transform",
    [
        lambda fn, q: torch.func.grad(lambda q: fn(q).sum())(q),
        lambda fn, q: torch.func.jvp(fn, (q,), (q.cos(),)),
        lambda fn, q: torch.vmap(fn)(torch.stack([q, q.cos()])),
        lambda fn, q: fn(q.as_subclass(Tagged)),
    ],
    ids=["grad", "jvp", "vmap", "subclass"],
)
def test_a_recurrence_falls_back_to_its_chunked_form_rather_than_its_loop(transform, monkeypatch):
    q, gates = torch.randn(1, 48, 2, 8) / 3, torch.rand(1, 48, 2)

    def under(backend):
        return lambda q: gated_delta_rule(q, q.sin(), q.cos(), -gates, gates, backend=backend)

    with popcorn.config(bench=True):
        under(None)(q)
    expected = transform(under("torch"), q)
    transform(under(None), q)  # any check happens here
    calls, mix = [], chunked_module.mix_gated
    monkeypatch.setattr(chunked_module, "mix_gated", lambda *args: (calls.append(None), mix(*args))[1])
    assert_close(transform(under(None), q), expected, rtol=1e-4, atol=1e-4)
    assert calls


def test_a_chunked_form_with_a_backward_of_its_own_is_never_transformed():
    q, offsets = torch.randn(12, 2, 8), torch.tensor([0, 5, 12])

    def tangent(backend):
        return torch.func.jvp(lambda q: attn_varlen(q, q, q, offsets, backend=backend), (q,), (q.cos(),))

    attn_varlen(q, q, q, offsets, backend="chunked", validate=True)
    assert_close(tangent(None), tangent("torch"))
    with pytest.raises(popcorn.DispatchError, match=r"chunked cannot run with torch.func transforms \(jvp\)"):
        tangent("chunked")


def test_meta_tensors_get_their_shapes_without_a_loop_over_tokens():
    q, gates = torch.empty(1, 10**7, 2, 8, device="meta", requires_grad=True), torch.empty(1, 10**7, 2, device="meta")
    offsets = torch.empty(4, dtype=torch.int32, device="meta")
    o, state = gated_delta_rule(q, q, q[..., :3], gates, gates, output_final_state=True, cu_seqlens=offsets)
    assert (o.shape, state.shape, o.is_meta) == ((1, 10**7, 2, 3), (3, 2, 8, 3), True)
    assert torch.autograd.grad(o.sum(), q)[0].shape == q.shape
