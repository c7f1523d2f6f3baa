"""Polynomial attention a chunk at a time: the polynomial itself within a chunk, and moments between chunks."""

import torch
from torch import Tensor

from popcorn._ops._common import default_scale, wide
from popcorn._ops._sequences import Result, finish, normalized, with_ones
from popcorn._ops.polynomial_attention import BASED_EPS, Map, square_features, taylor_features
from popcorn.impls.chunked._backend import CHUNKED
from popcorn.impls.chunked._carry import carry, first_state
from popcorn.impls.chunked._chunks import Chunks, chunkwise, is_launch_bound

_SMALLEST_CHUNK = 64


def _shifted_taylor(s: Tensor) -> Tensor:
    """1 + x + x² / 2 in one pass, given s = 1 + x."""
    return torch.addcmul(s.new_full((), 0.5), s, s, value=0.5)


def _products(factors: Tensor, width: int) -> Map:
    """Takes [..., width, tokens] to each x_i · x_j with i ≤ j, times its factor. Rows are quick to pick."""
    i, j = torch.triu_indices(width, width, device=factors.device)
    if not is_launch_bound(factors):
        return lambda x: (factors[:, None] * x.index_select(-2, i)) * x.index_select(-2, j)
    # Select with matrix products here, as the backward of `index_select` is not deterministic on a GPU.
    identity = torch.eye(width, dtype=factors.dtype, device=factors.device)
    left, right = factors[:, None] * identity[i], identity[j]
    return lambda x: (left @ x) * (right @ x)


def _polynomial_sums(
    weight: Map,
    features: Map,
    key_dim: int,
    tokens: list[Tensor],
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Each of the `features` of a key is a multiple of a product of two entries of its token."""
    q, _, v = tokens
    factors = features(q.new_ones(key_dim))
    products = _products(factors, q.shape[3])

    # Queries, keys and outputs have their tokens last.
    def output(S: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return torch.baddbmm(S.mT @ products(q), v.mT, weight(k.mT @ q).triu())

    def step(S: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return torch.baddbmm(S, products(k), v), output(S, q, k, v)

    def mix(chunks: Chunks, state: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        q, k = q.mT.contiguous(), k.mT.contiguous()
        # On a CPU, one chunk at a time keeps the features in the cache.
        if len(chunks.rounds) == 1 or not is_launch_bound(state):
            o, state = carry(chunks, step, state, q, k, v)
        else:
            starts, state = carry(chunks, lambda S, write: (S + write, S), state, products(k) @ v)
            o = output(*(x.flatten(0, 1) for x in (starts, q, k, v))).unflatten(0, v.shape[:2])
        return o.mT, state

    state = first_state(initial_state, v, cu_seqlens, v.shape[2], len(factors), v.shape[3])
    # A chunk's state then takes about as much room as its scores.
    size = max(_SMALLEST_CHUNK, 2 ** ((len(factors) * v.shape[3]).bit_length() // 2))
    return chunkwise(mix, state, tokens, cu_seqlens, size)


@CHUNKED.implements("based")
def based(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    use_norm: bool = True,
    softmax_scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    queries = default_scale(softmax_scale, q) * wide(q)
    # With a first entry of 1, the constant and the linear features are products too.
    tokens = [with_ones(queries, True), with_ones(k, True), with_ones(v, use_norm)]
    sums, state = _polynomial_sums(_shifted_taylor, taylor_features, q.shape[3], tokens, initial_state, cu_seqlens)
    return finish(normalized(sums, use_norm, BASED_EPS), q, state, output_final_state)


@CHUNKED.implements("rebased")
def rebased(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    eps: float = 1e-5,
    use_scale: bool = True,
    use_normalize: bool = True,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    tokens = [default_scale(None if use_scale else 1.0, q) * wide(q), k, with_ones(v, use_normalize)]
    sums, state = _polynomial_sums(Tensor.square, square_features, q.shape[3], tokens, initial_state, cu_seqlens)
    return finish(normalized(sums, use_normalize, eps), q, state, output_final_state)
