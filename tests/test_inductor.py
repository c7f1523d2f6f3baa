"""The `inductor` backend: what it computes, and how often it compiles."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from popcorn.impls import _inductor
from popcorn.kernels import cross_entropy, rms_norm, rope, swiglu


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


@pytest.fixture
def graphs(monkeypatch):
    """The input shapes of each graph that Dynamo traces. Code generation is left out, since it takes seconds."""
    traced = []

    def run_as_traced(graph, inputs):
        traced.append([tuple(x.shape) for x in inputs if isinstance(x, torch.Tensor)])
        return graph

    monkeypatch.setattr(_inductor, "_compile_graph", run_as_traced)
    return traced


@pytest.mark.skipif(bool(_inductor._unavailable("cpu")), reason="needs a C++ compiler")
def test_generated_code_matches_the_reference_in_two_backwards():
    a, b = randn(2, 3, 40).requires_grad_(), (1 - randn(2, 3, 40)).requires_grad_()
    y, expected = swiglu(a, b, backend="inductor"), swiglu.reference(a, b)
    torch.testing.assert_close(y, expected)
    gradients = torch.autograd.grad(expected.sum(), (a, b))
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(y.sum(), (a, b), retain_graph=True), gradients)


def test_rows_ranks_eps_and_autocast_share_one_graph(graphs):
    run, weight = _inductor._Compiled("rms_norm"), torch.nn.Parameter(randn(24))
    for n, front in enumerate([(2,), (24,), (300,), (2, 3), (5, 7), (4, 1, 3)]):
        x, eps = randn(*front, 24).requires_grad_(), 10.0**-n
        with torch.autocast("cpu", torch.float16, enabled=n == 2):
            y = run(x * 2, weight, None, eps, 0.0)
        torch.testing.assert_close(y, rms_norm.reference(x * 2, weight, eps=eps))
    assert len(graphs) == 1
    assert weight.grad is None


def test_lengths_and_labels_share_one_graph(graphs):
    rotate, loss = _inductor._Compiled("rope"), _inductor._Compiled("cross_entropy")
    for batch, seq, dtype in [(2, 2, torch.int64), (3, 9, torch.int32), (5, 4, torch.int64)]:
        inputs = randn(batch, 4, seq, 8), randn(batch, 2, seq, 8), randn(seq, 8), randn(1, seq, 8)
        torch.testing.assert_close(rotate(*inputs), rope.reference(*inputs))
        inputs = randn(seq, 11), torch.arange(seq, dtype=dtype), batch, 0.0, "mean", None, 0.0
        torch.testing.assert_close(loss(*inputs), cross_entropy.reference(*inputs))
    assert len(graphs) == 2


@pytest.mark.parametrize("rows", [(1, 2, 16384), (16384, 2, 1)])
def test_the_first_size_does_not_shape_the_kernel(graphs, rows):
    run = _inductor._Compiled("softmax")
    for count in rows:
        run(randn(count, 8))
    assert sorted(graphs) == [[(1, 8)], [(_inductor._MOST_TUNING_ROWS["cpu"], 8)]]


def test_more_widths_than_the_recompile_limit_are_all_compiled(graphs):
    run = _inductor._Compiled("softmax")
    with torch._dynamo.config.patch(recompile_limit=2):
        for width in range(2, 6):
            run(randn(3, width))
    assert [shapes[0][1] for shapes in graphs] == [2, 3, 4, 5]


def test_a_first_call_under_checkpointing(graphs):
    run, x = _inductor._Compiled("swiglu"), randn(3, 8).requires_grad_()
    found = torch.autograd.grad(checkpoint(run, x, x * 2, use_reentrant=False).sum(), x)
    torch.testing.assert_close(found, torch.autograd.grad(swiglu.reference(x, x * 2).sum(), x))


def test_says_why_it_cannot_run(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "C++ compiler" in _inductor._unavailable("cpu")
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    assert "TORCH_COMPILE_DISABLE" in _inductor._unavailable("cuda")
