# mypy: allow-untyped-defs, allow-incomplete-defs
"""`rwkv7_channel_mixing` in Triton. The blend is a filter with two taps, and the activation is fused into the products.

Of the wide tensors only h = relu(a)² is kept, as its slope is 2·√h.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import Needs, Tensors, cast, count_rows, empty_rows
from popcorn.impls.triton.convolutions.backward import backward as filter_gradients
from popcorn.impls.triton.convolutions.forward import forward as apply_filter
from popcorn.impls.triton.products import linear
from popcorn.impls.triton.products.operands import Weights
from popcorn.impls.triton.products.product import multiply
from popcorn.impls.triton.products.schedule import Groups
from popcorn.plugin import dense, differentiable, product_dtype

_BLOCK = 1024


@Launcher
@triton.jit(do_not_specialize=["width"])
def _taps_kernel(Mix, Taps, width, BACKWARD: tl.constexpr, BLOCK: tl.constexpr):
    col = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    earlier, later, exists = Taps + 2 * col, Taps + 2 * col + 1, col < width
    if BACKWARD:
        tl.store(Mix + col, tl.load(earlier, exists) - tl.load(later, exists), exists)
    else:
        mix = tl.load(Mix + col, exists).to(tl.float32)
        tl.store(earlier, mix, exists)
        tl.store(later, 1 - mix, exists)


def _convert(mix: Tensor, taps: Tensor, backward: bool) -> None:
    """Fills the taps with (mix, 1 − mix); or backward, the gradient of mix from theirs."""
    _taps_kernel(-(-len(mix) // _BLOCK), 4, (mix, taps), (len(mix),), (), (backward, _BLOCK))


# The weights are [input, output], the transposes of those that `linear` is written for.
def _fwd(
    needs: Needs, x: Tensor, x_prev: Tensor, x_k: Tensor, key: Tensor, value: Tensor, offsets: Tensor | None
) -> tuple[Tensors, Tensors]:
    taps = x.new_empty((len(key), 2), dtype=torch.float32)
    _convert(dense(x_k), taps, backward=False)
    (mixed, last), _ = apply_filter((False,) * 4, x, taps, None, x_prev, offsets, activate=False, final_state=True)
    mixed = cast(mixed, product_dtype(x))
    weights, groups = Weights(dense(key), None, len(key), len(value), input_first=True), Groups(count_rows(x))
    h = multiply(mixed.new_empty((groups.rows, len(value))), mixed, weights, groups, rectify=True)
    y = linear.input_gradient(empty_rows(mixed), h, value)
    return (y, last.view(x_prev.shape)), (x, x_prev, x_k, key, value, offsets, taps, mixed, h)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    (x, x_prev, x_k, key, value, offsets, taps, mixed, h), dy = saved, dense(grads[0])
    dx = dx_prev = dx_k = dkey = None
    if any(needs[:4]):
        weights = Weights(dense(value), None, len(key), len(value), input_first=False)
        da = multiply(dy.new_empty(h.shape), dy, weights, Groups(len(h)), rectified=h)
        dkey = linear.weight_gradient(key, da, mixed) if needs[3] else None
    if any(needs[:3]):
        upstream = linear.project(empty_rows(x), da, key), grads[1]
        wanted, residuals = (needs[0], needs[2], False, needs[1]), (x, taps, None, x_prev, offsets)
        dx, dtaps, _, dstate = filter_gradients(wanted, upstream, residuals, *[None] * 5, False, True)
        dx_prev = dstate.view(x_prev.shape) if needs[1] else None
        if needs[2]:
            _convert(dx_k := empty_rows(x_k), dtaps, backward=True)
    return dx, dx_prev, dx_k, dkey, linear.weight_gradient(value, dy, h) if needs[4] else None


_apply = differentiable(_fwd, _bwd)


def rwkv7_channel_mixing(
    x: Tensor, x_prev: Tensor, x_k: Tensor, key_weight: Tensor, value_weight: Tensor, cu_seqlens: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return _apply(x, x_prev, x_k, key_weight, value_weight, cu_seqlens)
