"""The forward and backward pass that all the recurrences share."""

from typing import Any

import torch
from torch import Tensor

from popcorn._ops._sequences import Result
from popcorn.impls._layout import Needs, Tensors, dense_if_given
from popcorn.impls.triton.recurrences.carry import Cuts, carry_backward, carry_forward
from popcorn.impls.triton.recurrences.fixed_gates import fixed_gates
from popcorn.impls.triton.recurrences.gradients import token_gradients
from popcorn.impls.triton.recurrences.scores import Prepared, prepare
from popcorn.impls.triton.recurrences.sizes import Variant, sizes_of
from popcorn.impls.triton.recurrences.steps import step_through
from popcorn.plugin import dense, differentiable

_FEW_TOKENS = 6


def is_decoding(needs: Needs, seq: int, sequences: int, offsets: Tensor | None) -> bool:
    """Whether to go token by token. Packed lengths are unknown here, so one sequence might have all the tokens."""
    return not any(needs) and seq <= max(_FEW_TOKENS, 0 if offsets is None else 2 * sequences)


def forward(
    needs: Needs,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    first: Tensor | None,
    offsets: Tensor | None,
    softmax_scale: float | None,
    output_final_state: bool,
    *others: Tensor | None,
) -> tuple[Result, Tensors]:
    """The `others` are the fields of a `Variant`."""
    q, k, v = dense(q), dense(k), dense(v)
    g, beta, first, offsets = map(dense_if_given, (g, beta, first, offsets))
    variant = Variant(*map(dense_if_given, others))
    sizes = sizes_of(q, v, g, beta, offsets, variant)
    scale = sizes.key_dim**-0.5 if softmax_scale is None else float(softmax_scale)
    out, last = v.new_empty((*q.shape[:2], *v.shape[2:])), None
    if output_final_state:
        last = v.new_empty((sizes.sequences, sizes.v_heads, sizes.key_dim, sizes.value_dim), dtype=torch.float32)
    result = out if last is None else (out, last)
    if is_decoding(needs, sizes.seq, sizes.sequences, offsets):
        step_through(sizes, q, k, v, g, beta, offsets, first, last, out, scale, variant)
        return result, ()
    prepared = prepare(sizes, q, k, g, beta, offsets, scale, variant)
    cuts = carry_forward(sizes, prepared, offsets, v, first, last, out, scale)
    return result, (q, k, v, g, beta, first, offsets, *prepared, *variant, *cuts)


def backward(
    d_out: Tensor, d_last: Tensor | None, saved: Tensors, softmax_scale: float | None, needs_g: bool
) -> Tensors:
    """The gradients of q, k, v, g, beta and the first state, then those of the variant."""
    (q, k, v, g, beta, first, offsets), prepared = saved[:7], Prepared(*saved[7:14])
    variant, cuts = Variant(*saved[14:17]), Cuts(*saved[17:])
    d_out, d_last = dense(d_out), dense_if_given(d_last)
    sizes = sizes_of(q, v, g, beta, offsets, variant)
    scale = sizes.key_dim**-0.5 if softmax_scale is None else float(softmax_scale)
    carried = carry_backward(sizes, prepared, cuts, offsets, v, first, d_out, d_last, scale)
    dq, dk, dg, d_beta, *d_variant = token_gradients(
        sizes, q, k, v, g, beta, variant, offsets, prepared.decays, carried, d_out, scale, needs_g
    )
    return dq, dk, carried.dv, dg, d_beta, carried.d_first, *d_variant


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    softmax_scale, output_final_state = constants[7:9]
    found = backward(grads[0], grads[1] if output_final_state else None, saved, softmax_scale, needs[3])
    return (*found[:6], None, None, None, *found[6:])[: len(constants)]


def _fixed_fwd(
    needs: Needs, q: Tensor, k: Tensor, v: Tensor, slope: float | None, *others: Any
) -> tuple[Result, Tensors]:
    return forward(needs, q, k, v, fixed_gates(q, slope), *others)


recurrence = differentiable(forward, _bwd)
fixed_gate_recurrence = differentiable(_fixed_fwd, _bwd)
