"""Polynomial attention a chunk at a time: the polynomial itself within a chunk, and moments between chunks."""

from functools import partial

import torch
from torch import Tensor

from popcorn._ops._common import default_scale, wide
from popcorn._ops._sequences import Result, finish, normalized, with_ones
from popcorn._ops.polynomial_attention import BASED_EPS, Map, square_features, taylor, taylor_features
from popcorn.impls._chunked._backend import CHUNKED
from popcorn.impls._chunked._carry import first_state
from popcorn.impls._chunked._chunks import chunkwise
from popcorn.impls._chunked._memory import mix_undecayed

_SMALLEST_CHUNK = 64


def _polynomial_sums(
    weight: Map,
    features: Map,
    constant: bool,
    tokens: list[Tensor],
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Each of the `features` is a multiple of a product of two entries of x, or with `constant` of (1, x)."""
    q, _, v = tokens
    width = constant + q.shape[3]
    identity = torch.eye(width, dtype=q.dtype, device=q.device)
    left, right = identity[:, torch.triu_indices(width, width, device=q.device)].unbind(1)
    left, right = left * features(q.new_ones(q.shape[3])), right.contiguous()

    def products(x: Tensor) -> Tensor:
        # Matrix products pick the entries, because indexing the last axis is slow, above all in the backward pass.
        x = with_ones(x, constant)
        return (x @ left) * (x @ right)

    rows = left.shape[1]
    state = first_state(initial_state, v, cu_seqlens, v.shape[2], rows, v.shape[3])
    # A chunk's state then takes about as much room as its scores.
    size = max(_SMALLEST_CHUNK, 2 ** ((rows * v.shape[3]).bit_length() // 2))
    return chunkwise(partial(mix_undecayed, weight=weight, features=products), state, tokens, cu_seqlens, size)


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
    tokens = [default_scale(softmax_scale, q) * wide(q), k, with_ones(v, use_norm)]
    sums, state = _polynomial_sums(taylor, taylor_features, True, tokens, initial_state, cu_seqlens)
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
    sums, state = _polynomial_sums(Tensor.square, square_features, False, tokens, initial_state, cu_seqlens)
    return finish(normalized(sums, use_normalize, eps), q, state, output_final_state)
