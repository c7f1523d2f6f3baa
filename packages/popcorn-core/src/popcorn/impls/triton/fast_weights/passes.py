"""The forward and backward pass that the layers share."""

from typing import Any

import torch
from torch import Tensor

from popcorn.impls._layout import Tensors
from popcorn.impls.triton.common.tiles import Sums
from popcorn.impls.triton.fast_weights.gradients import gradients_kernel
from popcorn.impls.triton.fast_weights.readout import errors_kernel, output_kernel
from popcorn.impls.triton.fast_weights.spans import Sizes
from popcorn.impls.triton.fast_weights.sweeps import backward_kernel, forward_kernel
from popcorn.plugin import dense

_STAGES = 2


def _sweep_warps(sizes: Sizes) -> int:
    return 8 if sizes.width > 64 else 4


def forward(sizes: Sizes, inputs: Tensors, eps: float, last_dtype: torch.dtype | None) -> tuple[Any, Tensors]:
    """`inputs` are q, k, v, w, b, the rates as `shares` wants them, the offsets and the first state, all dense.

    Returns o, with the last state if that has a dtype, and what `backward` needs.
    """
    (q, k, v, w, b, rates, offsets, first), places, width = inputs, sizes.places, sizes.width
    out, last = torch.empty_like(q), None
    if last_dtype is not None:
        last = q.new_empty(
            (sizes.sequences, sizes.heads, sizes.dim + (not sizes.momentum), sizes.dim), dtype=last_dtype
        )
    u, memories = (q.new_empty((places, rows, width), dtype=sizes.operands) for rows in (sizes.span, width))
    kept = (
        u,
        memories,
        torch.empty_like(memories) if sizes.momentum else q.new_empty((places, width), dtype=torch.float32),
    )
    forward_kernel(
        sizes.sequences * sizes.heads, _sweep_warps(sizes), (k, v, w, b, rates, offsets, first, last, *kept),
        (sizes.seq,), (float(eps),), (*sizes.model, _STAGES),
    )  # fmt: skip
    tensors, floats = (q, k, w, b, rates, offsets, *kept, out), (sizes.scale, float(eps))
    output_kernel(places, 4, tensors, (sizes.seq, sizes.sequences), floats, sizes.model)
    return out if last is None else (out, last), (*inputs, *kept)


def backward(sizes: Sizes, saved: Tensors, grads: Tensors, eps: float, d_rates: Tensor) -> Tensors:
    """The gradients of q, k, v, w, b and the first state. That of the rates goes in `d_rates`."""
    (q, k, v, w, b, rates, offsets, first, u, memories, others), places = saved, sizes.places
    d_out, d_last, lengths = dense(grads[0]), dense(grads[1]) if len(grads) > 1 else None, (sizes.seq, sizes.sequences)
    dy, dx, moments = (
        torch.empty_like(u),
        torch.empty_like(u),
        u.new_empty((places, 3, sizes.span), dtype=torch.float32),
    )
    errors = torch.empty_like(u), torch.empty_like(u), moments, dy
    sums = Sums([w, b], True, sizes.slots + sizes.sequences)
    errors_kernel(
        places,
        4,
        (*saved, d_out, *errors, dx, sums.buffer),
        lengths,
        (sizes.scale, float(eps)),
        sizes.model,
    )

    dv, d_memories, d_others = map(torch.empty_like, (v, memories, others))
    swept, d_first = (d_memories, d_others, dx, dv), None if first is None else torch.empty_like(first)
    backward_kernel(
        sizes.sequences * sizes.heads, _sweep_warps(sizes),
        (q, k, w, rates, offsets, first, *errors, d_last, *swept, d_first, sums.buffer),
        (sizes.seq, sizes.slots), (sizes.scale,), (*sizes.model, _STAGES),
    )  # fmt: skip
    del errors
    dq, dk = torch.empty_like(q), torch.empty_like(k)
    tensors = q, k, rates, offsets, u, memories, others, dy, *swept, dq, dk, d_rates
    gradients_kernel(places, 4, tensors, lengths, (sizes.scale,), sizes.model)
    dw, db = sums.finish() if places else map(torch.zeros_like, (w, b))
    return dq, dk, dv, dw, db, d_first
