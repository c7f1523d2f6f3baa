"""The inputs that have broken shipped kernels, through the public API.

Each runs with automatic dispatch, which must get it right or route around it, and with each kernel that has passed.
"""

import warnings

import pytest
import torch

import popcorn
from popcorn import kernels
from popcorn._autograd import as_tuple
from popcorn._records.record import REFERENCE
from popcorn.impls import FIRST_PARTY

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
HALF = torch.bfloat16 if GPU else torch.float32
VOUCHED = ("exact", "bracketed", "checked", "extrapolated")
needs_a_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


@pytest.fixture(autouse=True)
def quiet():
    warnings.simplefilter("ignore", popcorn.UnvalidatedWarning)


def randn(*shape, dtype=HALF, grad=True):
    return torch.randn(shape, device=DEVICE, dtype=dtype).requires_grad_(grad)


def labels(tokens, vocab):
    return torch.randint(vocab, (tokens,), device=DEVICE)


def routes(op, *args, **kwargs):
    """Automatic dispatch, then each quick-starting kernel that it would be willing to run."""
    yield None
    for candidate in op.explain(*args, **kwargs).as_dict()["candidates"]:
        if candidate["evidence"] in VOUCHED and candidate["name"] != "inductor":
            yield candidate["name"]


def leaves(args):
    return [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]


def dense_upstream(y):
    return torch.randn(y.shape, device=y.device, generator=torch.Generator(y.device).manual_seed(1)).to(y.dtype)


def results(op, args, kwargs, backend, upstream=dense_upstream):
    outputs = as_tuple(op(*args, **kwargs, backend=backend))
    grads = torch.autograd.grad(outputs, leaves(args), list(map(upstream, outputs))) if leaves(args) else ()
    return [*outputs, *grads]


def assert_close(found, expected, backend):
    """Loose, as the harness has graded the rounding: these faults are gross."""
    for a, b in zip(found, expected, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), backend
        assert torch.equal(a.isfinite(), b.isfinite()), backend
        a, b = (x.double().nan_to_num(0, 0, 0) for x in (a, b))
        assert (a - b).norm() <= 0.03 * b.norm() + 1e-6, backend


def matches(op, *args, upstream=dense_upstream, **kwargs):
    """Also checks that the inputs are unchanged, bit for bit. Returns the reference's results."""
    tensors = [x for x in args if isinstance(x, torch.Tensor)]
    before, expected = [x.detach().clone() for x in tensors], results(op, args, kwargs, REFERENCE, upstream)
    for backend in routes(op, *args, **kwargs):
        assert_close(results(op, args, kwargs, backend, upstream), expected, backend)
        assert all(map(torch.equal, tensors, before)), backend
    return expected


def delta_inputs(batch=1, seq=70, gate=-0.1):
    q, k = (torch.nn.functional.normalize(randn(batch, seq, 4, 64, grad=False), dim=-1) for _ in "qk")
    g, beta = torch.full((batch, seq, 4), gate, device=DEVICE), torch.rand(batch, seq, 4, device=DEVICE, dtype=HALF)
    return [x.requires_grad_() for x in (q, k, randn(batch, seq, 4, 64), g, beta)]


@pytest.mark.parametrize("op", [kernels.softmax, kernels.cross_entropy], ids=lambda op: op.__name__)
@pytest.mark.parametrize("layout", ["swapped", "sliced", "offset"])
def test_strided_input(op, layout):
    x = {
        "swapped": lambda: randn(4, 2, 8).transpose(0, 1) if op is kernels.softmax else randn(8, 8).T,
        "sliced": lambda: randn(8, 24)[:, 8:16],
        "offset": lambda: randn(65)[1:].view(8, 8),
    }[layout]()
    matches(op, x, *[labels(8, 8)] * (op is kernels.cross_entropy))


def test_strided_upstream_gradient():
    matches(kernels.swiglu, randn(8, 64), randn(8, 64), upstream=lambda y: y.new_ones(()).expand_as(y))
    q, k, v = randn(2, 128, 12, 64), randn(2, 128, 1, 64), randn(2, 128, 1, 64)
    matches(kernels.attn, q, k, v, causal=True, upstream=lambda y: dense_upstream(y.transpose(1, 2)).transpose(1, 2))


def test_input_overwritten():
    source, classes = randn(8, 1000), labels(8, 1000)
    (expected,) = torch.autograd.grad(kernels.cross_entropy.reference(source.exp(), classes), source)
    for backend in routes(kernels.cross_entropy, source, classes):
        logits = source.exp()  # whose backward reads them again
        found = torch.autograd.grad(kernels.cross_entropy(logits, classes, backend=backend), source)
        assert_close([*found, logits], [expected, source.exp()], backend)


def test_upstream_gradient_overwritten():
    x, residual, weight = randn(8, 768), randn(8, 768), randn(768)
    upstream = dense_upstream(x)
    for backend in routes(kernels.rms_norm, x, weight):
        y = kernels.rms_norm(x, weight, backend=backend) + residual
        assert torch.equal(torch.autograd.grad(y, (x, residual), upstream.clone())[1], upstream), backend


def linear_loss_inputs():
    return randn(64, 768), (randn(1000, 768, grad=False) / 28).requires_grad_(), labels(64, 1000)


@pytest.mark.parametrize("name", ["swiglu", "cross_entropy", "linear_cross_entropy"])
def test_second_backward(name):
    inputs = {"swiglu": (randn(8, 1536), randn(8, 1536)), "cross_entropy": (randn(8, 1000), labels(8, 1000))}
    op, args = popcorn.KERNELS[name], inputs.get(name) or linear_loss_inputs()
    for backend in routes(op, *args):
        y = op(*args, backend=backend)
        first = [g.clone() for g in torch.autograd.grad(y, leaves(args), 3 * torch.ones_like(y), retain_graph=True)]
        try:
            second = torch.autograd.grad(y, leaves(args), 3 * torch.ones_like(y))
        except RuntimeError as error:  # a library whose backward works in place may refuse, if it is asked for by name
            if backend in (None, *FIRST_PARTY) or "modified by an inplace operation" not in str(error):
                raise
        else:
            assert_close(second, first, backend)


def test_uneven_upstream_gradient():
    matches(kernels.linear_cross_entropy, *linear_loss_inputs(), reduction="none")


def test_gradients_on_both_outputs():
    matches(kernels.add_rms_norm, randn(8, 768), randn(8, 768), randn(768))


def test_empty():
    assert matches(kernels.rms_norm, randn(0, 768), randn(768))[0].shape == (0, 768)
    offsets = torch.tensor([0, 0, 1, 1, 2], device=DEVICE)
    matches(kernels.gated_delta_rule, *delta_inputs(seq=2), cu_seqlens=offsets, output_final_state=True)


def test_nothing_to_average():
    ignored = torch.full((64,), -100, device=DEVICE)
    for op, args in (
        (kernels.cross_entropy, [randn(64, 1000)]),
        (kernels.linear_cross_entropy, linear_loss_inputs()[:2]),
    ):
        loss, *grads = matches(op, *args, ignored)
        assert loss.isnan()
        assert not any(grad.any() for grad in grads)


@pytest.mark.parametrize("width", [768, 1536])
def test_odd_width(width):
    matches(kernels.layer_norm, randn(8, width) + 3, randn(width), randn(width))


def test_autocast():
    matches(kernels.rms_norm, randn(8, 768, dtype=torch.bfloat16), randn(768, dtype=torch.float32))
    x, weight, classes = linear_loss_inputs()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        matches(kernels.layer_norm, x.float(), randn(768, dtype=torch.float32))
        matches(kernels.linear_cross_entropy, x.float(), weight.float(), classes)


def test_masked_block():
    logits = torch.full((1, 100000), -torch.inf, device=DEVICE)
    logits[0, 99000] = 1
    loss, grad = matches(kernels.cross_entropy, logits.requires_grad_(), torch.tensor([99000], device=DEVICE))
    assert loss == 0
    assert not grad.any()


def test_extreme_values():
    inputs = delta_inputs(gate=-40.0)
    for backend in routes(kernels.gated_delta_rule, *inputs):
        assert all(x.isfinite().all() for x in results(kernels.gated_delta_rule, inputs, {}, backend)), backend
    inputs = [randn(2, 1, 12, 64) + 7, randn(2, 131, 12, 64) - 7, randn(2, 131, 12, 64)]
    for backend in routes(kernels.attn, *inputs):
        assert all(x.isfinite().all() for x in results(kernels.attn, inputs, {}, backend)), backend


@needs_a_gpu
@pytest.mark.parametrize("name", ["rms_norm", "softmax", "swiglu"])
def test_over_two_to_the_31_elements(name):
    if torch.cuda.mem_get_info()[0] < 45 * 2**30:
        pytest.skip("needs 45 GiB")
    op, x = popcorn.KERNELS[name], randn(2**23 + 16, 256)
    others = {"rms_norm": lambda: [randn(256)], "swiglu": lambda: [x.detach().requires_grad_()], "softmax": list}[
        name
    ]()
    tail = [t[-32:].detach().requires_grad_() if t.ndim == 2 else t for t in (x, *others)]
    expected = op.reference(*tail)
    expected = [expected, *torch.autograd.grad(expected, tail[0], tail[0].detach().clone())]
    kernels_run = [backend for backend in routes(op, x, *others) if backend]
    for backend in kernels_run:
        y = op(x, *others, backend=backend)
        assert_close([y[-32:], torch.autograd.grad(y, x, x.detach())[0][-32:]], expected, backend)
        del y
    assert op.explain(x, *others).winner in (kernels_run or [REFERENCE])
    del x, others
    torch.cuda.empty_cache()


def test_grid_axis_over_65535():
    matches(kernels.attn, *(randn(10923, 4, 6, 64 if GPU else 4) for _ in "qkv"), causal=True)


@needs_a_gpu
def test_compiler_version():
    """Some Triton releases miscompile the delta rule's backward on Hopper, so only a verdict from this one counts."""
    inputs = delta_inputs(batch=2, seq=256)
    matches(kernels.gated_delta_rule, *inputs)
    chosen = kernels.gated_delta_rule.explain(*inputs).as_dict()
    assert next(c["evidence"] for c in chosen["candidates"] if c["name"] == chosen["winner"]) in (*VOUCHED, "reference")


@needs_a_gpu
@pytest.mark.parametrize("place", ["stream", "device"])
def test_other_device_or_stream(place):
    if place == "device" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x, weight = randn(64, 768, grad=False), randn(768, grad=False)
    expected = kernels.rms_norm.reference(x, weight)
    for backend in routes(kernels.rms_norm, x, weight):
        late = torch.full_like(x, torch.nan)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()) if place == "stream" else torch.cuda.device(1):
            torch.cuda._sleep(20_000_000)
            y = kernels.rms_norm(late.copy_(x), weight, backend=backend)
        torch.cuda.synchronize()
        assert_close([y], [expected], backend)


def test_non_determinism():
    inputs = [randn(1, 1024 if GPU else 64, 12, 64) for _ in "qkv"]
    torch.use_deterministic_algorithms(True)
    try:
        for backend in routes(kernels.attn, *inputs, causal=True):
            first, *others = (results(kernels.attn, inputs, {"causal": True}, backend) for _ in range(31))
            assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True)), backend
    finally:
        torch.use_deterministic_algorithms(False)


def test_compiled():
    x, weight, classes = linear_loss_inputs()
    classes[::3] = -100
    compiler = "inductor" if GPU else "aot_eager"
    compiled = torch.compile(
        lambda *args, backend: kernels.linear_cross_entropy(*args), backend=compiler, fullgraph=True
    )
    expected = results(kernels.linear_cross_entropy, (x, weight, classes), {}, REFERENCE)
    assert_close(results(compiled, (x, weight, classes), {}, None), expected, "compiled")


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm", "softmax", "swiglu"])
@pytest.mark.parametrize("grad", [False, True])
def test_small_shapes(name, grad):
    """By the records, not by a clock: benchmarks/dispatch.py has the times."""
    second = {"softmax": [], "swiglu": [randn(8, 2048, grad=grad)]}.get(name, [randn(2048, grad=grad)])
    op, x = popcorn.KERNELS[name], randn(8, 2048, grad=grad)
    matches(op, x, *second)
    decision = op.explain(x, *second).as_dict()
    costs = {candidate["name"]: candidate["cost_ms"] for candidate in decision["candidates"]}
    assert decision["winner"] == REFERENCE or costs[decision["winner"]] <= costs[REFERENCE]
