# mypy: allow-untyped-defs, allow-incomplete-defs
"""Losses of x · weightᵀ + bias, a chunk of tokens at a time.

An objective turns each chunk into slopes: the derivatives of each token's own loss by its logits. The upstream
gradient then scales x or the finished gradients, never the slopes. cuBLAS takes their two products

- in the backward pass, from slopes that were kept, if there is one chunk;
- in the forward pass, if there are several and one number upstream, or if only x is trained;
- otherwise in the backward pass, which must find the slopes again.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import Needs, Tensors, as_rows, block_for
from popcorn.plugin import product_dtype

# (x, weight, bias, rows, slope_scale) stores the losses of x[rows]. Unless the scale is 0, it returns scale · slopes.
Objective = Callable[[Tensor, Tensor, Tensor | None, slice, float], Any]

_LOGIT_BYTES = 2**30
_MOST_ROUNDINGS = 8  # chunks that may be summed in bfloat16; the error then matches that of rounding the logits
_FLOAT16_SCALE = 256.0  # unscaled, probabilities over a large vocabulary are subnormal in float16


class Chunking(NamedTuple):
    dtype: torch.dtype  # of the products' operands
    step: int  # tokens in a chunk
    per_token: bool  # whether the upstream gradient has a value for each token


def choose_chunking(x: Tensor, vocab: int, per_token: bool, copies: int = 1) -> Chunking:
    """Equal chunks of tokens, such that `copies` of one chunk's logits fit `_LOGIT_BYTES`."""
    dtype = product_dtype(x)
    tiles = max(-(-len(x) // 128), 1)  # whole tiles of tokens suit cuBLAS, and keep every chunk's slices aligned
    most = max(_LOGIT_BYTES // (128 * _row_stride(vocab) * dtype.itemsize * copies), 1)
    chunks = -(-tiles // most)
    return Chunking(dtype, 128 * -(-tiles // chunks), per_token)


@Launcher
@triton.jit(do_not_specialize=["rows", "factor_stride"])
def _scale_kernel(
    X, Factor, Out, rows, stride, factor_stride, gain, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // BLOCKS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    col = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (col < WIDTH)
    factor = tl.load(Factor + row * factor_stride, row < rows) * gain
    tl.store(Out + row * WIDTH + col, tl.load(X + row * stride + col, inside).to(tl.float32) * factor, inside)


def _scaled(x: Tensor, factor: Tensor, gain: float, dtype: torch.dtype) -> Tensor:
    """x · factor · gain, out of place so that a second backward can reuse x. `factor` is a scalar or by row."""
    (rows, width), (x, stride) = x.shape, as_rows(x)
    out, block = x.new_empty(x.shape, dtype=dtype), min(block_for(width), 512)
    programs = -(-rows // (2048 // block)) * -(-width // block)
    _scale_kernel(programs, 4, (x, factor, out), (rows, stride, factor.ndim), (gain,), (width, 2048 // block, block))
    return out


def _row_stride(vocab: int) -> int:
    return -(-vocab // 64) * 64 if vocab % 8 else vocab


def empty_logits(x: Tensor, vocab: int) -> Tensor:
    """Rows that are padded to whole groups of 8."""
    return x.new_empty((len(x), _row_stride(vocab)))[:, :vocab]


def _parts(vocab: int) -> list[slice]:
    """On an H100, cuBLAS takes seven times as long for 50,257 classes as for 50,304, so the odd few go apart.

    They come first, so that their share of a sum is the part that is rounded twice.
    """
    even = vocab // 8 * 8
    return [slice(even, vocab), slice(even)] if 0 < even < vocab else [slice(vocab)]


def _multiply(a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
    """out = a · b, or out += a · b. Autocast leaves calls with `out` alone."""
    if out.dtype == a.dtype:
        torch.addmm(out, a, b, beta=int(add), out=out)
    elif a.is_cuda and a.numel() and b.numel() and torch.cuda.get_device_capability(a.device) >= (8, 0):
        torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(add), out=out)
    else:
        torch.addmm(out, a.to(out.dtype), b.to(out.dtype), beta=int(add), out=out)


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    logits = empty_logits(x, len(weight))
    for part in _parts(len(weight)):
        if bias is None:
            torch.mm(x, weight[part].T, out=logits[:, part])
        else:
            torch.addmm(bias[part], x, weight[part].T, out=logits[:, part])
    return logits


def _chunks(
    operands: Tensors, chunking: Chunking, objective: Objective, slope_scale: float
) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk's rows and slopes. Delete a chunk before taking the next, or two are in memory at once."""
    x, weight, bias = operands
    for first in range(0, max(len(x), 1), chunking.step):
        rows = slice(first, first + chunking.step)
        yield rows, objective(x, weight, bias, rows, slope_scale)


def _products(
    needs: Needs,
    inputs: Tensors,
    operands: Tensors,
    chunking: Chunking,
    chunks: Iterable[Any],
    token_scales: Tensor | None,
) -> list[Any]:
    """slopes · weight, and the parameters' gradients with each token's slopes multiplied by `token_scales`."""
    x, weight, _ = operands

    def empty(like: Tensor, roundings: int) -> Tensor:
        narrow = like.dtype == chunking.dtype == torch.bfloat16 and roundings <= _MOST_ROUNDINGS
        return like.new_empty(like.shape, dtype=like.dtype if narrow else torch.float32)

    dx = empty(inputs[0], 1) if needs[0] else None
    dweight = empty(inputs[1], -(-len(x) // chunking.step)) if needs[1] else None
    dbias = x.new_empty((1, len(weight)), dtype=torch.float32) if needs[2] else None
    for rows, slopes in chunks:
        own, later = (
            token_scales[rows] if token_scales is not None and token_scales.ndim else token_scales,
            rows.start > 0,
        )
        tokens = x[rows] if own is None or dweight is None else _scaled(x[rows], own, 1.0, x.dtype)
        for index, part in enumerate(_parts(len(weight))):
            if dx is not None:
                _multiply(slopes[:, part], weight[part], dx[rows], index > 0)
            if dweight is not None:
                _multiply(slopes[:, part].T, tokens, dweight[part], later)
            if dbias is not None:
                shares = x.new_ones((1, len(slopes))) if own is None else own.expand(1, len(slopes)).to(x.dtype)
                _multiply(shares, slopes[:, part], dbias[:, part], later)
        del slopes, tokens
    return [dx, dweight, dbias]


def _slope_scale(chunking: Chunking) -> float:
    return _FLOAT16_SCALE if chunking.dtype == torch.float16 else 1.0


def _operands(inputs: Tensors, chunking: Chunking) -> Tensors:
    return tuple(None if x is None else x.to(chunking.dtype) for x in inputs)


def _multiplies_in_forward(needs: Needs, tokens: int, chunking: Chunking) -> bool:
    return not (needs[1] or needs[2]) or (tokens > chunking.step and not chunking.per_token)


def forward(
    needs: Needs, inputs: Tensors, chunking: Chunking, objective: Objective, norms: Tensor | None = None
) -> Tensors:
    """Runs the objective on every chunk, and returns the residuals. `inputs` are x, weight and bias.

    An objective that works in bfloat16 may leave a factor out of each token's slopes, and store it in `norms`.
    """
    operands, tokens = _operands(inputs, chunking), len(inputs[0])
    chunks = _chunks(operands, chunking, objective, _slope_scale(chunking))
    if any(needs[:3]) and _multiplies_in_forward(needs, tokens, chunking):
        return *inputs, *_products(needs, inputs, operands, chunking, chunks, norms)
    if any(needs[:3]) and tokens <= chunking.step:
        return *inputs, *operands[:2], next(chunks)[1]
    for chunk in _chunks(operands, chunking, objective, 0.0):
        del chunk
    return *inputs, None, None, None


def backward(
    needs: Needs,
    upstream: Tensor,
    saved: Tensors,
    chunking: Chunking,
    objective: Objective | None = None,
    norms: Tensor | None = None,
) -> Tensors:
    """The gradients of x, weight and bias. `upstream` is aligned, and the derivative by each token's loss.

    The objective is only needed where that differs between tokens.
    """
    inputs, kept, tokens, gain = saved[:3], saved[3:], len(saved[0]), 1 / _slope_scale(chunking)
    each = upstream if norms is None else upstream * norms
    rest: Tensor | None = upstream  # the factor that the parameters' gradients still need
    if _multiplies_in_forward(needs, tokens, chunking):
        dx, dweight, dbias = kept
    else:
        token_scales = None
        if chunking.dtype != torch.float16 or not tokens:
            token_scales, rest = each, None
        elif chunking.per_token:  # keeps any loss scale out of the float16 operands
            rest = each.abs().amax().clamp_min(1e-30)
            token_scales = each / rest
        if tokens <= chunking.step:
            operands, chunks = (*kept[:2], None), iter([(slice(0, tokens), kept[2])])
        else:
            assert objective
            operands = _operands(inputs, chunking)
            chunks = _chunks(operands, chunking, objective, _slope_scale(chunking))
        dx, dweight, dbias = _products(needs, inputs, operands, chunking, chunks, token_scales)

    def finished(total: Tensor, like: Tensor) -> Tensor:
        return total.to(like.dtype) if rest is None else _scaled(total, rest, gain, like.dtype)

    return (
        None if dx is None else _scaled(dx, each, gain, inputs[0].dtype),
        None if dweight is None else finished(dweight, inputs[1]),
        None if dbias is None else finished(dbias, inputs[2])[0],
    )
