import random
from typing import Annotated, Literal, Optional

import pytest
import torch
from torch import Tensor

import popcorn
from popcorn.bench._cases.grid import grid
from popcorn.bench._cases.text import parse_case
from popcorn.kernels import attn, cross_entropy, gated_delta_rule, rms_norm, rope, swiglu
from popcorn.spec import Float, Int, Rule, Size

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")

X, W = torch.ones(4, 8), torch.ones(8)
LABELS = torch.zeros(4, dtype=torch.int64)
Q = torch.ones(2, 5, 4, 8)
GATE = torch.zeros(2, 5, 4)

BAD_CALLS = [
    (rms_norm, (X, W[:7]), {}, ValueError, r"weight must have shape \[hidden\] with hidden = 8 as in x, got \(7,\)"),
    (rms_norm, (X, X), {}, ValueError, r"weight must have shape \[hidden\] \(1 axis\), got \(4, 8\)"),
    (rms_norm, (W[0], W), {}, ValueError, r"x must have shape \[... hidden\] \(at least 1 axis\)"),
    (rms_norm, (X.long(), W), {}, TypeError, "x must have dtype bfloat16 or .*, got int64"),
    (rms_norm, (X, W.to("meta")), {}, ValueError, "weight must be on the device of x, cpu, got meta"),
    (rms_norm, (X, 1.0), {}, TypeError, "weight must be a tensor .* got float"),
    (rms_norm, (None, None), {}, TypeError, "x must be a tensor .* got NoneType"),
    (rms_norm, (X.numpy(), W), {}, TypeError, "x must be a tensor .* got ndarray"),
    (rms_norm, (X, W, 1e-5), {}, TypeError, "bias must be a tensor .* got float"),
    (rms_norm, (X, W), {"eps": "small"}, TypeError, "eps must be float or int, got 'small'"),
    (rms_norm, (X, W), {"eps": [1]}, TypeError, "eps must be float"),
    (rms_norm, (X, W), {"eps": -1.0}, ValueError, "eps must not be negative, got eps=-1.0"),
    (rms_norm, (X, W), {"validate": "yes"}, TypeError, "validate must be True or False"),
    (swiglu, (X, X.half()), {}, TypeError, "b must have the dtype of a, float32, got float16"),
    (swiglu, (X, X.view(2, 2, 8)), {}, ValueError, r"b must .* the leading axes of a, \(4,\)"),
    (cross_entropy, (X, LABELS.float()), {}, TypeError, "labels must have dtype int64 or int32"),
    (cross_entropy, (X, LABELS), {"reduction": "avg"}, ValueError, "reduction must be one of 'mean', 'sum', 'none'"),
    (attn, (Q, Q[:, :, :3], Q[:, :, :3]), {}, ValueError, "q_heads must be a multiple of kv_heads, got q_heads=4"),
    (attn, (Q, Q, Q), {"mask": torch.ones(3, 5, 5)}, ValueError, r"mask must .* q_heads = 4 as in q \(or 1\)"),
    (attn, (Q, Q, Q), {"window": 0}, ValueError, "window must be positive"),
    (rope, (Q, Q, torch.ones(3, 4, 8), torch.ones(3, 4, 8)), {}, ValueError, "cos must .* batch = 2"),
    (gated_delta_rule, (Q, Q, Q, GATE, GATE), {"cu_seqlens": LABELS}, ValueError, "cu_seqlens needs .* a batch of 1"),
    (
        gated_delta_rule,
        (*[Q[:1]] * 3, *[GATE[:1]] * 2),
        {"cu_seqlens": LABELS},
        ValueError,
        "cu_seqlens .* ends at seq",
    ),
    (gated_delta_rule, (Q, Q, Q, GATE, GATE, None, torch.ones(3, 4, 8, 8)), {}, ValueError, "initial_state .* = 2"),
]


@pytest.mark.parametrize(("op", "args", "kwargs", "error", "message"), BAD_CALLS, ids=lambda v: str(v)[:30])
def test_bad_input_names_the_op_and_the_argument_for_every_backend(op, args, kwargs, error, message):
    for backend in (None, *op.backends()):
        with pytest.raises(error, match=f"{op.__name__}: {message}"):
            op(*args, **kwargs, backend=backend)


def test_a_warm_call_still_rejects_a_bad_one():
    rms_norm(X, W)
    for weight in (W.to("meta"), W.long(), W[:4]):
        with pytest.raises((TypeError, ValueError), match="rms_norm: weight"):
            rms_norm(X, weight)
    with pytest.raises(TypeError, match=r"rms_norm\(\) missing 1 required .* 'weight'"):
        rms_norm(X)


def test_a_users_op_gets_checks_a_grid_and_the_harness():
    @popcorn.kernel(requires=[Rule("size must divide seq", lambda seq, size: seq % size == 0)])
    def pool(
        x: Float[Tensor, "batch seq hidden"],
        size: Annotated[int, Size(4)],
        how: Literal["mean", "sum"] = "mean",
        weights: Optional[Float[Tensor, "seq//size"]] = None,  # noqa: UP045
    ) -> Tensor:
        pooled = getattr(x.unflatten(1, (x.shape[1] // size, size)), how)(2)
        return pooled if weights is None else pooled * weights[:, None]

    assert popcorn.kernels.pool is pool
    with pytest.raises(ValueError, match="pool: size must divide seq, got seq=5, size=2"):
        pool(torch.ones(1, 5, 3), 2)
    with pytest.raises(ValueError, match=r"weights must have shape \[seq//size\] with seq//size = 2"):
        pool(torch.ones(1, 4, 3), 2, weights=torch.ones(4))
    assert {"sum"} == {dict(case.scalars).get("how", "sum") for case in grid(pool._spec, "cpu")}
    assert popcorn.bench.check(pool, pool.reference, dtypes=[torch.float32]).ok
    assert not popcorn.bench.check(pool, lambda x, size, how: pool.reference(x, size), dtypes=[torch.float32]).ok


def test_a_list_may_be_a_default():
    @popcorn.kernel
    def weighted(x: Float[Tensor, "rows n"], factors: list[int] = [1, 2]) -> Tensor:  # noqa: B006
        return x * sum(factors)

    weighted.register("fixed")(lambda x: 3 * x)
    for given in ((), ([1, 2],), ((1, 2),)):
        assert torch.equal(weighted(X, *given, backend="fixed", validate=True), 3 * X)
    assert torch.equal(weighted(X, [4]), 4 * X)


def test_a_scalar_may_be_a_number_or_one_of_some_words():
    @popcorn.kernel
    def scaled(x: Float[Tensor, "rows n"], by: float | Literal["auto"] = "auto") -> Tensor:
        return x * (0.5 if by == "auto" else by)

    assert [scaled(X, by)[0, 0].item() for by in ("auto", 2, 3.0)] == [0.5, 2, 3]
    with pytest.raises(ValueError, match="scaled: by must be one of 'auto', or float or int, got 'none'"):
        scaled(X, "none")
    with pytest.raises(ValueError, match="scaled: by must be a number, got nan"):
        scaled(X, torch.nan)


def test_a_kernel_that_ignores_a_bound_of_infinite_default_is_caught():
    @popcorn.kernel
    def bounded(x: Float[Tensor, "rows n"], most: float = torch.inf) -> Tensor:
        return x.clamp(max=most)

    assert not popcorn.bench.check(bounded, lambda x, most: x.clone(), dtypes=[torch.float32]).ok


def test_each_float_of_a_literal_needs_its_own_evidence():
    @popcorn.kernel
    def shrunk(x: Float[Tensor, "rows n"], by: Literal[0.1, 0.3] = 0.1) -> Tensor:
        return x * by

    cases = grid(shrunk._spec, "cpu")
    assert {dict(case.scalars).get("by", 0.1) for case in cases} == {0.1, 0.3}
    assert not popcorn.bench.check(shrunk, lambda x, by: x * 0.1, dtypes=[torch.float32]).ok


def test_a_call_without_a_tensor_or_with_a_negative_size_is_refused():
    @popcorn.kernel
    def recent(x: Float[Tensor, "rows n"] | None = None, window: Annotated[int, Size(2)] = 1) -> Tensor:
        return x[-window:]

    with pytest.raises(TypeError, match="recent: needs a tensor; pass x"):
        recent()
    with pytest.raises(ValueError, match="recent: window is a size, so must not be negative, got -1"):
        recent(X, -1)


def test_jaxtyping_annotations_are_understood():
    jaxtyping = pytest.importorskip("jaxtyping")

    @popcorn.kernel
    def shift(x: jaxtyping.Float[Tensor, "*batch n"], by: jaxtyping.Float[Tensor, "n"] | None = None):
        return x + (1 if by is None else by)

    assert torch.equal(shift(X, W), X + 1)
    with pytest.raises(ValueError, match="shift: by must have shape"):
        shift(X, W[1:])


def bare(x: Tensor): ...
def variadic(x: Float[Tensor, "n"], *rest): ...
def unbound(x: Float[Tensor, "n+1"]): ...
def reserved(x: Float[Tensor, "n"], backend: int = 0): ...
def no_value(x: Int[Tensor, "n"], count: int): ...
def call_in_shape(x: Float[Tensor, "exit()"]): ...
def softmax(x: Float[Tensor, "n"]): ...


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (bare, "parameter x needs an annotation"),
        (variadic, "parameter rest must be an ordinary parameter"),
        (unbound, "n is not a parameter or a plain axis"),
        (reserved, "parameter backend has a name that Popcorn uses"),
        (no_value, "parameter count has no default"),
        (call_in_shape, r"has axis 'exit\(\)'"),
        (softmax, "is already an op"),
    ],
)
def test_a_faulty_declaration_says_what_to_change(reference, message):
    with pytest.raises((TypeError, ValueError), match=f"{reference.__name__}.*{message}"):
        popcorn.kernel(reference)


@pytest.mark.parametrize("op", [rms_norm, cross_entropy, attn, gated_delta_rule], ids=lambda op: op.__name__)
def test_a_printed_case_reads_back_the_same(op):
    for case in random.Random(0).sample(list(grid(op._spec, "cuda")), 60):
        assert parse_case(op._spec, str(case)) == case


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rows=4,hiden=8,x+weight=bf16", "did you mean 'hidden'"),
        ("rows=4,x+weight=bf16", "lacks hidden"),
        ("rows=-4,hidden=8,x+weight=bf16", "rows must be a size"),
        ("rows=4,hidden=8,x+weight=zeros", "cannot have the dtype 'zeros'"),
        ("rows=4,hidden=8,x+weight=bf16,eps=-1", "eps must not be negative"),
    ],
)
def test_a_mistyped_case_says_what_is_wrong(text, message):
    with pytest.raises(ValueError, match=message):
        parse_case(rms_norm._spec, text)
