"""One compiled FlexAttention for each kind of call. Batch sizes, lengths and masks vary without compiling again."""

import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from popcorn import _compat
from popcorn.impls._inductor import _AUTOCAST_DEFAULTS, _compile
from popcorn.impls.flex._reach import BLOCK, Reach
from popcorn.plugin import dense

_COMPILED: dict[Hashable, Callable[..., Any]] = {}
# The axes that vary by call, where they aren't all of them.
_VARYING = {"q": (0, 1), "k": (0, 1), "v": (0, 1), "sums": (0, 1), "mask": (0, 2, 3), "sinks": ()}


class Form(NamedTuple):
    """What is compiled into the kernel."""

    scale: float
    softcap: float | None = None
    dilation: int = 1
    returns_lse: bool = False


def _formula(form: Form, trains_lse: bool = False) -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

    scale, softcap, dilation, returns_lse = form

    def flex(x: dict[str, Tensor]) -> Any:
        q, k, v = (x[name].transpose(1, 2) for name in "qkv")
        _compat.check(q.shape[0] == k.shape[0] == v.shape[0] and k.shape[2] == v.shape[2])  # unifies their symbols
        first, last, sinks = x["first"], x["last"], x.get("sinks")
        mask = x["mask"].expand(*q.shape[:3], k.shape[2]) if "mask" in x else None
        # A tensor that wants a gradient may be indexed only once.
        sums, minus_sums = (x["sums"], -x["sums"]) if "sums" in x else (None, None)

        def sees(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            inside = (j >= first[i]) & (j < last[i])
            return inside if dilation == 1 else inside & (i % dilation == j % dilation)

        def adjusted(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            if softcap is not None:
                score = softcap * torch.tanh(score / softcap)
            if sums is not None and minus_sums is not None:
                score = score + (sums[b, i, h] + minus_sums[b, j, h])
            if mask is None:
                return score
            return score.where(mask[b, h, i, j], -torch.inf) if mask.dtype == torch.bool else score + mask[b, h, i, j]

        tables: Any = {name: table for name, table in x.items() if name.endswith(("_blocks", "_indices"))}
        blocks = BlockMask(seq_lengths=(q.shape[2], k.shape[2]), BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=sees, **tables)
        grouped, request = q.shape[1] != k.shape[1], AuxRequest(lse=trains_lse or returns_lse or sinks is not None)
        # The decoding kernel sizes its block by the number of queries, which may vary unless it is 1.
        options: Any = {"BACKEND": "AUTO" if q.shape[2] == 1 else "TRITON"}
        result: Any = flex_attention(
            q, k, v, adjusted, blocks, scale, grouped, kernel_options=options, return_aux=request
        )
        y, lse = result[0], result[1].lse
        if sinks is not None:  # a sink takes its share of the weight, and has no value
            y = (y * (lse - sinks.float()[:, None]).sigmoid()[..., None]).to(y.dtype)
        y = y.transpose(1, 2).contiguous()
        if trains_lse:
            return y, (lse if sinks is None else torch.logaddexp(lse, sinks.float()[:, None])).mT.contiguous()
        return (y, lse.detach().mT.contiguous()) if returns_lse else y

    return flex


def _varying(name: str, x: Tensor) -> list[int]:
    """The axes to mark as dynamic. Those of size 1 cannot be, as the compiler specializes on them."""
    return [axis for axis in _VARYING.get(name, range(x.ndim)) if x.shape[axis] > 1]


def _kind(name: str, x: Tensor) -> Hashable:
    varying = _varying(name, x)
    sizes = [None if axis in varying else size for axis, size in enumerate(x.shape)]
    return name, x.dtype, x.requires_grad, x.is_inference(), *sizes


def attend(
    form: Form, reach: Reach, q: Tensor, k: Tensor, v: Tensor, *, trains_lse: bool = False, **extras: Tensor | None
) -> Any:
    """q, k and v are [batch, positions, heads, dim]. The extras are `mask`, `sinks` and `sums` of gates.

    `trains_lse` adds the log-sum-exp as `attn` defines it. That of `form.returns_lse` has no gradient.
    """
    given = {"q": q, "k": k, "v": v, **extras}
    # Fresh views have plain strides on axes of size 1, are never one another, and can be marked.
    tensors = {name: dense(x).view(-1).view(x.shape) for name, x in given.items() if x is not None}
    tensors |= {"first": reach.first, "last": reach.last, **reach.tables}
    short = q.shape[1] < BLOCK  # the compiler guards on this
    key = (form, short, q.device, torch.is_grad_enabled(), *(_kind(name, x) for name, x in tensors.items()))
    if trains_lse:
        key = (*key, "lse")
    if (compiled := _COMPILED.get(key)) is None:
        compiled = _compile(_formula(form, trains_lse))
        for name, x in tensors.items():
            tensors[name] = x = x.view(x.shape)
            for axis in _varying(name, x):
                _compat.maybe_mark_dynamic(x, axis)
    with torch.autocast(q.device.type, _AUTOCAST_DEFAULTS[q.device.type], enabled=False):
        result = compiled(tensors)
    _COMPILED[key] = compiled
    return result


def attend_to_views(form: Form, reach: Reach, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """`attend` for views of tensors with other shapes. It marks the varying axes in every call.

    A change of PyTorch's settings, such as its number of threads, compiles again. Without marks, Dynamo would then find
    those axes one compile at a time, and also guard on the shapes of the tensors that are viewed.
    """
    tensors = {name: dense(x).view(-1).view(x.shape) for name, x in zip("qkv", (q, k, v), strict=True)}
    tensors |= {"first": reach.first, "last": reach.last, **reach.tables}
    key = (form, q.shape[1] < BLOCK, q.device, torch.is_grad_enabled(), *map(_kind, tensors, tensors.values()))
    if (compiled := _COMPILED.get(key)) is None:
        compiled = _COMPILED[key] = _compile(_formula(form))
    for name, x in tensors.items():
        _compat.maybe_mark_dynamic(x, _varying(name, x))
    with torch.autocast(q.device.type, _AUTOCAST_DEFAULTS[q.device.type], enabled=False):
        try:
            return compiled(tensors)
        except _compat.FailOnRecompileLimitHit:  # each combination of settings counts towards it
            with _compat.config.patch(recompile_limit=sys.maxsize, accumulated_recompile_limit=sys.maxsize):
                return compiled(tensors)
