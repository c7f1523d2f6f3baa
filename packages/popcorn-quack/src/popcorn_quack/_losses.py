"""Cross-entropies."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import Rule, dense, differentiable
from popcorn_quack._backend import COUNTED_TOKENS, HALF, QUACK, aligned
from popcorn_quack._library import quack
from popcorn_quack._matmuls import gemm
from popcorn_quack._rows import matrix
from popcorn_quack._two_pass import cross_entropy_kernel

_CHUNK = 4096  # tokens whose logits exist at one time; QuACK's default

_VOCAB = Rule("holds a row in shared memory, so needs vocab of at most 524288", lambda vocab: vocab <= 2**19)
_ONE_UPSTREAM = Rule(
    'finds the gradients in the forward pass, so cannot train with reduction="none"',
    lambda grad, reduction: not grad or reduction != "none",
)


def _mean(total: Tensor, labels: Tensor, ignore_index: int) -> Tensor:
    """NaN with a zero gradient if there is no token to count."""
    count = (labels != ignore_index).sum()
    return (total / count.clamp(min=1)).where(count > 0, torch.nan)


def _loss_fwd(needs: Sequence[bool], logits: Tensor, labels: Tensor, ignore_index: int) -> Any:
    logits, labels = matrix(logits), dense(labels)
    losses, lse = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(2))
    with device_of(logits):
        kernel = cross_entropy_kernel(logits.dtype, labels.dtype, logits.shape[1])
        kernel(logits, labels, None, losses, lse, None, None, ignore_index)
    return losses, (logits, labels, lse)


def _loss_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *constants: Any) -> Any:
    logits, labels, lse = saved
    return (quack("cross_entropy").cross_entropy_bwd(logits, labels, grads[0], lse, ignore_index=constants[-1]),)


_loss = differentiable(_loss_fwd, _loss_bwd)


@QUACK.implements(
    "cross_entropy",
    COUNTED_TOKENS,
    _VOCAB,
    Rule("needs rows of a multiple of 4 bytes", lambda vocab, dtype: vocab * dtype.itemsize % 4 == 0),
)
def cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int, reduction: str) -> Tensor:
    losses = _loss(logits, labels, ignore_index)
    if reduction == "none":
        return losses
    # The backward kernel never reads an ignored token's upstream gradient, so it may be infinite.
    return losses.sum() / (labels != ignore_index).sum() if reduction == "mean" else losses.sum()


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    return losses if reduction == "none" else losses.sum()


def _scaled(grad: Tensor | None, upstream: Tensor) -> Tensor | None:
    """grad · upstream in float32. A 0-d upstream gradient would first be rounded to the dtype of grad."""
    return grad if grad is None else grad * upstream.reshape(1)


def _chunked_fwd(
    needs: Sequence[bool], x: Tensor, weight: Tensor, labels: Tensor, ignore_index: int, reduction: str, _: torch.dtype
) -> Any:
    tokens = len(x)
    if extra := -tokens % 8:  # QuACK takes multiples of 8
        x, labels = F.pad(x, (0, 0, 0, extra)), F.pad(labels, (0, extra), value=ignore_index)
    inputs = matrix(x), dense(weight.to(x.dtype)), dense(labels)
    with device_of(x):
        losses, dx, *pending = quack("linear_cross_entropy").chunked_linear_cross_entropy_fwd(
            *inputs, _CHUNK, ignore_index, tuned=False, need_dx=needs[0], need_dw=needs[1]
        )
    return _reduced(losses[:tokens], reduction), (dx if dx is None else dx[:tokens], *pending)


def _chunked_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *constants: Any) -> Any:
    """The last chunk's share of the weight's gradient is left until now, so that one product adds and scales."""
    dx, earlier, dlogits, x = saved
    upstream, dweight = dense(grads[0]), None
    if needs[1] and earlier is None:
        dweight = gemm(dlogits.mT, x, alpha=upstream, out_dtype=constants[-1])
    elif needs[1]:
        dweight = quack("gemm_interface").gemm_add(
            dlogits.mT, x, earlier, alpha=upstream, beta=upstream, out_dtype=constants[-1], tuned=False
        )
    return _scaled(dx, upstream), dweight


_chunked = differentiable(_chunked_fwd, _chunked_bwd)


@QUACK.implements(
    "linear_cross_entropy", HALF, COUNTED_TOKENS, _VOCAB, _ONE_UPSTREAM, *aligned("hidden", "vocab"), form="chunked"
)
def chunked(x: Tensor, weight: Tensor, labels: Tensor, ignore_index: int, reduction: str) -> Tensor:
    loss = _chunked(x, weight, labels, ignore_index, reduction, weight.dtype)
    return _mean(loss, labels, ignore_index) if reduction == "mean" else loss


def _fused_fwd(
    needs: Sequence[bool], x: Tensor, weight: Tensor, labels: Tensor, ignore_index: int, reduction: str
) -> Any:
    library, tokens = quack("linear_cross_entropy"), len(x)
    labels = labels.clone(memory_format=torch.contiguous_format)  # they are read 32 aligned bytes at a time
    inputs = matrix(x), dense(weight.to(x.dtype)), labels
    with device_of(x):
        if not any(needs):
            return _reduced(library._scaled_exp_lce_loss_only(*inputs, ignore_index), reduction), ()
        losses, dx, dweight = library.scaled_exp_linear_cross_entropy_fwd(
            *inputs, _CHUNK, ignore_index, need_dx=needs[0], need_dw=needs[1]
        )
    return losses[:tokens].sum(), (dx if dx is None else dx[:tokens], dweight)


def _fused_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    return [_scaled(grad, grads[0]) for grad in saved]


_fused = differentiable(_fused_fwd, _fused_bwd)


def _has_no_square_chunk(grad: bool, tokens: int, hidden: int) -> bool:
    padded = -(-tokens // 128) * 128
    return not grad or hidden not in (min(padded, _CHUNK), padded % _CHUNK)


@QUACK.implements(
    "linear_cross_entropy",
    COUNTED_TOKENS,
    _ONE_UPSTREAM,
    *aligned("hidden"),
    Rule("needs bfloat16 on Hopper", lambda dtype, arch: dtype == torch.bfloat16 and arch == "sm_90"),
    Rule("needs vocab divisible by its tiles of 128", lambda vocab: vocab % 128 == 0),
    Rule("cannot train where a chunk of tokens, padded to 128, is as long as `hidden`", _has_no_square_chunk),
    form="fused",
)
def fused(x: Tensor, weight: Tensor, labels: Tensor, ignore_index: int, reduction: str) -> Tensor:
    """The softmax is taken inside the matrix products, so no kernel reads the logits on its own."""
    loss = _fused(x, weight, labels, ignore_index, reduction)
    return _mean(loss, labels, ignore_index) if reduction == "mean" else loss
