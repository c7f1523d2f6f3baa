"""Lookups, products and MLP layers."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.cuda import device_of

from popcorn.plugin import Rule, dense, differentiable
from popcorn_liger._activations import swiglu
from popcorn_liger._backend import ATOMIC_GRADIENT, HALF, LIGER, PROGRAM_FOR_EACH_ROW
from popcorn_liger._tensors import Context, check_range, scratch


def _embedding_fwd(needs: Sequence[bool], weight: Tensor, indices: Tensor) -> Any:
    from liger_kernel.ops.experimental.embedding import LigerEmbeddingFunction

    context = Context()
    with device_of(weight):
        return LigerEmbeddingFunction.forward(context, weight, indices), context.saved_tensors


def _embedding_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    from liger_kernel.ops.experimental.embedding import LigerEmbeddingFunction

    return LigerEmbeddingFunction.backward(Context(saved_tensors=saved), grads[0])


_embedding = differentiable(_embedding_fwd, _embedding_bwd)


@LIGER.implements(
    "embedding",
    ATOMIC_GRADIENT,
    Rule(
        "has 32-bit offsets, so needs fewer than 2³¹ elements in the result",
        lambda batch, seq, hidden: batch * seq * hidden < 2**31,
    ),
    Rule(
        "needs int64 indices for a weight of 2³¹ elements or more",
        lambda indices, vocab, hidden: indices.itemsize == 8 or vocab * hidden < 2**31,
    ),
    Rule("needs hidden below 2²²", lambda hidden: hidden < 2**22),
)
def embedding(weight: Tensor, indices: Tensor) -> Tensor:
    check_range("embedding", "indices", indices, len(weight))
    return _embedding(weight, indices)


@LIGER.implements(
    "int8_int2_matmul",
    Rule("packs four weights to a byte, so needs inner divisible by 128", lambda inner: inner % 128 == 0),
    Rule(
        "has 32-bit offsets, so needs fewer than 2³¹ elements in each matrix",
        lambda rows, inner, cols: max(rows * inner, inner * cols, rows * cols) < 2**31,
    ),
)
def int8_int2_matmul(a: Tensor, b: Tensor) -> Tensor:
    from liger_kernel.ops.experimental.mm_int8int2 import matmul, pack_weights

    with device_of(a):
        return matmul(dense(a), pack_weights(scratch(b)))  # a copy, as packing adds 1 to b in place


def _mlp_fwd(needs: Sequence[bool], x: Tensor, *weights: Tensor) -> Any:
    from liger_kernel.ops.mlp import gemm_swiglu

    rows, gate, up, down = dense(x).view(1, -1, x.shape[-1]), *map(dense, weights)
    with device_of(x):
        kept, _ = gemm_swiglu(rows, gate, up, 1.0, store_preact=any(needs))
    return F.linear(kept[..., : len(gate)], down).view(x.shape).float(), (rows, gate, up, down, kept)


def _mlp_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    from liger_kernel.ops.mlp import LigerMLPFunction, _swiglu_kernel_forward

    rows, kept = saved[0], saved[-1]
    increment_version(kept)  # the kernel writes over it, so a second backward must raise
    tiles = _swiglu_kernel_forward.best_config  # of the latest forward; any of them is valid for any shape
    context = Context(saved_tensors=saved, fwd_best_config=tiles, gate_multiplier=1.0, down_multiplier=1.0)
    dx, *others = LigerMLPFunction.backward(context, scratch(grads[0], rows.dtype).view(rows.shape))[:4]
    return dx.view(grads[0].shape), *others


_mlp = differentiable(_mlp_fwd, _mlp_bwd)


@LIGER.implements(
    "swiglu_mlp",
    HALF,
    PROGRAM_FOR_EACH_ROW,
    Rule(
        "copies tiles with TMA, so needs hidden and intermediate divisible by 8",
        lambda hidden, intermediate: hidden % 8 == intermediate % 8 == 0,
    ),
)
def swiglu_mlp(x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor) -> Tensor:
    return _mlp(x, gate_weight.to(x.dtype), up_weight.to(x.dtype), down_weight.to(x.dtype))


def _one_tile(weights: Sequence[Tensor], x: Tensor) -> Tensor:
    gate, up, down = weights
    return F.linear(swiglu(F.linear(x, gate), F.linear(x, up)), down)


@LIGER.implements(
    "swiglu_mlp", Rule("needs intermediate of at most 65536", lambda intermediate: intermediate <= 65536), form="tiled"
)
def tiled_swiglu_mlp(x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor) -> Tensor:
    """Saves memory: it takes `hidden` rows at a time, and computes them again in the backward."""
    from liger_kernel.ops.tiled_mlp import apply_tiled_mlp

    weights = [weight.to(x.dtype) for weight in (gate_weight, up_weight, down_weight)]
    return apply_tiled_mlp(_one_tile, weights, x.reshape(-1, x.shape[-1])).view(x.shape).float()
