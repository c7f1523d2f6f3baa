"""The forward and backward pass that the layers share."""

from collections.abc import Callable
from typing import Any

import torch

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import Needs, Tensors, dense_if_given
from popcorn.impls.triton.common.tiles import Sums
from popcorn.impls.triton.fast_weights.blocks import sizes_of
from popcorn.impls.triton.fast_weights.gradients import gradients_kernel
from popcorn.impls.triton.fast_weights.readout import errors_kernel, output_kernel
from popcorn.impls.triton.fast_weights.sweeps import backward_kernel, forward_kernel
from popcorn.plugin import differentiable

_STAGES = 3


def layer(shares_kernel: Launcher, rates_kernel: Launcher, momentum: bool) -> Callable[..., Any]:
    """A differentiable function of (q, k, v, w, b, first state, *rates, offsets, eps, block size, last state's dtype).

    `shares_kernel` turns the rates into each block's shares, and `rates_kernel` turns their gradients back. Without a
    dtype, there is no last state.
    """

    def forward(needs: Needs, *arguments: Any) -> tuple[Any, Tensors]:
        *given, eps, size, last_dtype = arguments
        q, k, v, w, b, first, *rates, offsets = given = [*map(dense_if_given, given)]
        sizes, out = sizes_of(q, offsets, size, momentum), torch.empty_like(q)
        places, tile, lengths = sizes.places, sizes.tile, (sizes.seq, sizes.sequences)
        shares = q.new_empty((places, tile + 4 * momentum, tile), dtype=torch.float32)
        scores = q.new_empty((places, tile, tile), dtype=sizes.operands)
        shares_kernel(places, tile // 16, (q, k, *rates, offsets, shares, scores), lengths, (sizes.scale,), sizes.model)

        y = shares.new_empty((places, tile, sizes.width))
        x, last = torch.empty_like(y) if any(needs) else None, None
        if last_dtype is not None:
            last = q.new_empty((sizes.sequences, sizes.heads, sizes.dim + (not momentum), sizes.dim), dtype=last_dtype)
        forward_kernel(
            sizes.sequences * sizes.heads, sizes.warps, (q, k, v, w, b, shares, scores, offsets, first, last, x, y),
            (sizes.seq,), (sizes.scale, float(eps)), (*sizes.model, _STAGES),
        )  # fmt: skip
        output_kernel(places, 4, (y, w, b, offsets, out), lengths, (float(eps),), sizes.model)
        return out if last is None else (out, last), (shares, scores, x, y, *given)

    def backward(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
        (shares, scores, x, y, q, k, v, w, b, first, *rates, offsets), (eps, size, _) = saved, constants[-3:]
        d_out, d_last = map(dense_if_given, (*grads, None)[:2])
        sizes = sizes_of(q, offsets, size, momentum)
        places, width, lengths = sizes.places, sizes.width, (sizes.seq, sizes.sequences)
        u, normed, e, dy = (torch.empty_like(x, dtype=sizes.operands) for _ in range(4))
        moments, du = x.new_empty((places, 3, sizes.tile)), torch.empty_like(x)
        errors, sums = (u, normed, e, moments, dy), Sums([w, b], True, 2 * sizes.slots)
        tensors: Tensors = k, v, w, b, offsets, first, x, y, d_out, *errors, sums.buffer
        errors_kernel(places, 4, tensors, lengths, (float(eps),), sizes.model)

        states, d_states = (u.new_empty((places, 1 + momentum, width, width)) for _ in range(2))
        layers = states, d_states, None if momentum else x.new_empty((places, width))
        d_first, owners = None if first is None else torch.empty_like(first), sizes.sequences * sizes.heads
        tensors = q, k, w, shares, scores, offsets, first, *errors, d_last, *layers, du, d_first
        backward_kernel(2 * owners, sizes.warps, tensors, (sizes.seq, owners), (sizes.scale,), (*sizes.model, _STAGES))

        dq, dk, dv, d_shares, *d_rates = map(torch.empty_like, (q, k, v, shares, *rates))
        tensors = q, k, v, w, b, shares, offsets, x, dy, du, *layers, dq, dk, dv, d_shares, sums.buffer
        gradients_kernel(places, sizes.warps, tensors, lengths, (sizes.scale, float(eps)), sizes.model)
        rates_kernel(places, sizes.tile // 16, (*rates, offsets, d_shares, *d_rates), lengths, (), sizes.model)
        dw, db = sums.finish() if places else map(torch.zeros_like, (w, b))
        return dq, dk, dv, dw, db, d_first, *d_rates

    return differentiable(forward, backward)
