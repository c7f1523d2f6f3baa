from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ops.agreement import assert_agree, normal
from popcorn import kernels

(X,) = normal((2, 11, 7, 4))
CHUNK_SIZES = pytest.mark.parametrize("chunk_size", [1, 4, 11, 10**9])


def cumsum(x, axis, reverse):
    forward = x.cumsum(axis)
    return x.sum(axis, keepdim=True) - forward + x if reverse else forward


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("head_first", [False, True])
class TestCumsums:
    def test_global(self, reverse, head_first):
        ours = partial(kernels.chunk_global_cumsum["torch"], reverse=reverse, head_first=head_first)
        assert_agree(ours, lambda x: cumsum(x, 1 + head_first, reverse), X)

    @CHUNK_SIZES
    def test_local(self, reverse, head_first, chunk_size):
        axis = 1 + head_first
        assert_agree(
            lambda x: kernels.chunk_local_cumsum(x, chunk_size, reverse, -0.5, head_first, backend="torch"),
            lambda x: -0.5 * torch.cat([cumsum(chunk, axis, reverse) for chunk in x.split(chunk_size, axis)], axis),
            X,
        )


def test_a_bfloat16_sum_is_rounded_once():
    y = kernels.chunk_global_cumsum(torch.ones(1, 1000, 1, 1, dtype=torch.bfloat16), backend="torch")
    assert torch.equal(y.flatten(), torch.arange(1, 1001).bfloat16())


@CHUNK_SIZES
def test_mean_pooling_divides_a_short_chunk_by_its_own_length(chunk_size):
    assert_agree(
        lambda x: kernels.mean_pooling(x, chunk_size, backend="torch"),
        lambda x: torch.stack([chunk.mean(1) for chunk in x.split(chunk_size, 1)], 1),
        X,
    )


@pytest.mark.parametrize("seq", [1, 3, 8, 11])
def test_solve_tril_inverts_each_block(seq):
    def inverse(chunk):
        size = chunk.shape[1]
        lower = chunk.transpose(1, 2)[..., :size].tril(-1)
        return F.pad(torch.linalg.inv(torch.eye(size) + lower), (0, 4 - size)).transpose(1, 2)

    assert_agree(kernels.solve_tril["torch"], lambda A: torch.cat([*map(inverse, A.split(4, 1))], 1), X[:, :seq])


def test_solve_tril_does_not_read_the_diagonal_or_above():
    unread = torch.arange(4) >= torch.arange(11)[:, None, None] % 4
    solve_tril = kernels.solve_tril["torch"]
    assert_close(solve_tril(X.masked_fill(unread, torch.nan)), solve_tril(X))


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("chunk_local_cumsum", (X, 0), "chunk_size must be positive"),
        ("mean_pooling", (X, 2.5), "chunk_size must be int"),
        ("chunk_global_cumsum", (X[0],), "s must have shape .* .4 axes."),
        ("solve_tril", (X[..., :0],), "block_dim must be positive"),
    ],
)
def test_bad_input(name, args, message):
    with pytest.raises((TypeError, ValueError), match=f"{name}: {message}"):
        getattr(kernels, name)(*args, backend="torch")
