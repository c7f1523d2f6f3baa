from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ops.agreement import assert_agree, normal
from popcorn.kernels import attn, neighborhood_attn, nsa, nsa_compression

EXACT = {"atol": 1e-10, "rtol": 1e-10}
BACKENDS = pytest.mark.parametrize("backend", ["torch", "chunked"])


def nsa_inputs(seq, batch=2, dim=6):
    many, few = (batch, seq, 4, dim), (batch, seq, 2, dim)
    return normal(many, few, few, *[many[:3]] * 3)


@pytest.mark.parametrize(("kernel_size", "dilation"), [(1, 1), (4, 1), (5, 3), (99, 2)])
def test_neighborhood_attn_matches_pytorch(kernel_size, dilation):
    steps = range(-(kernel_size // 2), kernel_size // 2 + 1)
    near = torch.tensor([[any(j == i + m * dilation for m in steps) for j in range(13)] for i in range(13)])
    ours = partial(neighborhood_attn.reference, kernel_size=kernel_size, dilation=dilation)
    assert_agree(ours, partial(F.scaled_dot_product_attention, attn_mask=near), *normal(*[(2, 3, 13, 4)] * 3))


@pytest.mark.parametrize(
    ("batch", "seq", "kernel_size", "dilation"),
    [(2, 100, 7, 1), (2, 101, 4, 3), (1, 500, 999, 1), (1, 9, 3, 50), (1, 1, 7, 2), (1, 0, 7, 2), (0, 5, 7, 1)],
)
def test_chunked_neighborhood_attn(batch, seq, kernel_size, dilation):
    run = partial(neighborhood_attn, kernel_size=kernel_size, dilation=dilation)
    tensors = normal(*[(batch, 2, seq, 4)] * 3)
    assert_agree(partial(run, backend="chunked"), partial(run, backend="torch"), *tensors, **EXACT)


@pytest.mark.parametrize(
    ("seq", "blocks", "block_size"), [(300, 43, 7), (300, 5, 7), (140, 200, 1), (5, 1, 8), (1, 1, 1), (0, 1, 4)]
)
def test_chunked_nsa_compression(seq, blocks, block_size):
    ours, theirs = (partial(nsa_compression, block_size=block_size, backend=name) for name in ("chunked", "torch"))
    assert_agree(ours, theirs, *normal((2, seq, 4, 6), (2, blocks, 2, 6), (2, blocks, 2, 5)))


@BACKENDS
def test_nsa_compression_reads_finished_blocks_only(backend):
    q, k, v = (x.requires_grad_() for x in normal((1, 9, 2, 6), (1, 3, 2, 6), (1, 3, 2, 5)))
    y, lse = nsa_compression(q, k, v, block_size=4, backend=backend)
    assert not y[:, :3].any()
    assert not lse[:, :3].any()
    assert_close(y[:, 3:7], v[:, :1].expand(1, 4, 2, 5))
    assert_close(y[:, 7:], attn.reference(q[:, 7:], k[:, :2], v[:, :2]))
    assert not torch.autograd.grad(lse.sum(), q)[0].any()


def test_nsa_keeps_the_favoured_and_the_likeliest_blocks():
    size, count, (q, k, v, gate, *_) = 3, 5, nsa_inputs(29, batch=1)
    visible = torch.zeros(4, 29, 29, dtype=torch.bool)
    for i in range(29):
        own, finished = i // size, (i + 1) // size
        for head in range(2):
            group, means = slice(2 * head, 2 * head + 2), k[0, : finished * size, head].view(finished, size, 6).mean(1)
            merit = (q[0, i, group] @ means.T / 6**0.5).softmax(-1).sum(0)
            others = sorted(range(1, own - 1), key=merit.tolist().__getitem__, reverse=True)
            for n in [0, max(0, own - 1), own, *others[: count - 3]]:
                visible[group, i, n * size : (n + 1) * size] = True
    expected = gate[..., None] * attn.reference(q, k, v, causal=True, mask=visible)
    assert_close(nsa.reference(q, k, v, 0 * gate, gate, gate, count, size), expected)


@pytest.mark.parametrize(
    ("batch", "seq", "dim", "options"),
    [
        (2, 290, 6, {"block_count": 5, "block_size": 12, "window_size": 20}),  # masks first, then gathers
        (1, 150, 2, {"block_count": 6, "block_size": 1}),
        (1, 131, 6, {"block_count": 4, "block_size": 25, "softmax_scale": 0.9}),
        (1, 70, 6, {}),
        (1, 1, 6, {"window_size": 2}),
        (1, 0, 6, {"window_size": 2}),
        (0, 140, 6, {"block_count": 3, "block_size": 2}),
    ],
    ids=str,
)
def test_chunked_nsa(batch, seq, dim, options):
    ours, theirs = (partial(nsa, backend=name, **options) for name in ("chunked", "torch"))
    assert_agree(ours, theirs, *nsa_inputs(seq, batch, dim), **EXACT)


@BACKENDS
@pytest.mark.parametrize("prefix", [3, 24, 38])
def test_nsa_ignores_the_future(backend, prefix):
    run, tensors = partial(nsa, block_count=4, block_size=4, window_size=5, backend=backend), nsa_inputs(50)
    assert_close(run(*(x[:, :prefix] for x in tensors)), run(*tensors)[:, :prefix])


def test_nsa_refuses_to_choose_among_the_favoured_blocks():
    with pytest.raises(ValueError, match="block_count must be at least 3"):
        nsa(*nsa_inputs(9), block_count=2, block_size=4)
