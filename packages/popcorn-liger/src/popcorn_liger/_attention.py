"""Attention. Both ops hold the whole map of scores."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import Rule, dense, differentiable
from popcorn_liger._activations import _softmax_bwd, _softmax_fwd
from popcorn_liger._backend import HALF, LIGER
from popcorn_liger._tensors import Context


def _near_fwd(needs: Sequence[bool], q: Tensor, k: Tensor, v: Tensor, size: int, dilation: int, scale: float) -> Any:
    from liger_kernel.ops.fused_neighborhood_attention import fused_neighborhood_attention_forward

    q, k, v = dense(q), dense(k), dense(v)
    with device_of(q):
        y, weights, _ = fused_neighborhood_attention_forward(q, k, v, size, dilation, scale)
    return y, (q, k, v, weights)


def _near_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *constants: Any) -> Any:
    from liger_kernel.ops.fused_neighborhood_attention import LigerFusedNeighborhoodAttentionFunction
    from liger_kernel.ops.utils import calculate_settings

    launch = *calculate_settings(saved[0].shape[2]), False
    context = Context(saved_tensors=saved, scale=constants[-1], softmax_params=launch)
    return LigerFusedNeighborhoodAttentionFunction.backward(context, grads[0])


_near = differentiable(_near_fwd, _near_bwd)


@LIGER.implements(
    "neighborhood_attn",
    HALF,
    Rule(
        "has 32-bit offsets, so needs fewer than 2³¹ elements in q and in the scores",
        lambda batch, heads, seq, head_dim: batch * heads * seq * max(seq, head_dim) < 2**31,
    ),
    Rule("needs a reach below 2³⁰", lambda kernel_size, dilation: kernel_size * dilation < 2**30),
    Rule("needs head_dim of at most 256", lambda head_dim: head_dim <= 256),
    Rule("needs head_dim above 8 for its backward", lambda grad, head_dim: not grad or head_dim > 8),
)
def neighborhood_attn(
    q: Tensor, k: Tensor, v: Tensor, kernel_size: int, dilation: int, softmax_scale: float | None
) -> Tensor:
    scale = q.shape[3] ** -0.5 if softmax_scale is None else float(softmax_scale)
    return _near(q, k, v, kernel_size, dilation, scale)


def _maps_fwd(needs: Sequence[bool], scores: Tensor) -> Any:
    from liger_kernel.ops.multi_token_attention import _mask_inf_forward

    with device_of(scores):
        return _softmax_fwd(needs, _mask_inf_forward(dense(scores)))


def _lower_fwd(needs: Sequence[bool], x: Tensor) -> Any:
    from liger_kernel.ops.multi_token_attention import _mask_zero_forward

    with device_of(x):
        return _mask_zero_forward(dense(x)), ()


def _lower_bwd(needs: Sequence[bool], grads: Sequence[Tensor], *_: Any) -> Any:
    return (_lower_fwd(needs, grads[0])[0],)


# A masked entry has probability 0, so softmax's backward gives it no gradient.
_causal_maps = differentiable(_maps_fwd, _softmax_bwd)
_lower_triangle = differentiable(_lower_fwd, _lower_bwd)


@LIGER.implements(
    "multi_token_attention",
    Rule("needs at most 65535 maps in a batch", lambda batch, heads, out_heads: batch * max(heads, out_heads) <= 65535),
    Rule(
        "has 32-bit offsets, so needs fewer than 2³¹ elements in the padded maps",
        lambda batch, heads, out_heads, seq, padding: batch * max(heads, out_heads) * (seq + 2 * padding) ** 2 < 2**31,
    ),
)
def multi_token_attention(scores: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    """Liger's kernels around PyTorch's convolution. Its Function pads the queries otherwise than the op does."""
    dtype = scores.dtype
    mixed = F.conv2d(_causal_maps(scores), weight.to(dtype), bias if bias is None else bias.to(dtype), padding=padding)
    return _lower_triangle(mixed.to(dtype))
