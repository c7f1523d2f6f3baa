"""Rounds activations, gradients and weights to 8 bits, and multiplies the results."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._compat import version_of
from popcorn.kernels import (
    fp8_cast_transpose,
    fp8_grouped_matmul,
    fp8_grouped_outer,
    fp8_matmul,
    fp8_outer,
    fp8_rms_norm,
)

ALIGNMENT = 16  # of every summed axis, for the tensor cores' loads
_ATTACHED = "_popcorn_float8"
_DTYPES: dict[torch.dtype, Any] = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float32: "float32"}


class Normalized(NamedTuple):
    """What a norm keeps for its own backward pass, from which its result can be made again."""

    total: Tensor
    gain: Tensor
    options: tuple[float, float]  # eps and the offset


class Rounded(NamedTuple):
    plain: Tensor
    transposed: Tensor | None
    scale: Tensor
    source: Normalized | None = None  # stands in for the transpose


class Guesses:
    """The scales of a module's last call. A right guess saves a kernel one pass, and a wrong one changes no result."""

    def __init__(self) -> None:
        self._scales: dict[str, Tensor] = {}

    def get(self, role: str, like: Tensor) -> Tensor:
        scale = self._scales.get(role) if _is_eager(like) else None
        if scale is not None and scale.device == like.device:
            return scale
        return like.new_full((1, 1), torch.nan, dtype=torch.float32)

    def keep(self, role: str, scale: Tensor) -> None:
        if _is_eager(scale):
            self._scales[role] = scale


def _is_eager(x: Tensor) -> bool:
    """A graph would hold on to the address of a scale that is freed by the next call."""
    if torch.compiler.is_compiling() or type(x) is not Tensor:
        return False
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def attach(x: Tensor, rounded: Rounded) -> None:
    """Leaves the 8-bit form of x, which the kernel that wrote x has made too, for the product that reads x."""
    vars(x)[_ATTACHED] = version_of(x), rounded


def _attached(x: Tensor, dtype: torch.dtype, transposed: bool) -> Rounded | None:
    if torch.compiler.is_compiling() or _ATTACHED not in vars(x):
        return None
    version, rounded = vars(x).pop(_ATTACHED)
    is_complete = rounded.plain.dtype == dtype and (not transposed or rounded.transposed is not None or rounded.source)
    return rounded if is_complete and version == version_of(x) else None


def as_rows(x: Tensor, aligned: bool) -> Tensor:
    """A weight's gradient sums over the rows, so for it they are `aligned` with rows of zeros."""
    rows = x.reshape(-1, x.shape[-1])
    missing = -rows.shape[0] % ALIGNMENT if aligned else 0
    return F.pad(rows, (0, 0, 0, missing)) if missing else rows


def shaped(rows: Tensor, front: Sequence[int]) -> Tensor:
    """Undoes `as_rows`. The result is detached, as autograd forbids in-place edits of a view that a Function made."""
    count = 1
    for size in front:
        count *= size
    return (rows if rows.shape[0] == count else rows[:count]).view(*front, rows.shape[1]).detach()


def _cast(parts: Sequence[Any], guesses: Guesses, role: str, format: Any, layout: Any) -> Any:
    y, z = [*parts, None, None][1:3]
    results = fp8_cast_transpose(parts[0], y, z, guesses.get(role, parts[0]), format, layout)
    guesses.keep(role, results[2])
    return results


def round_rows(parts: Sequence[Tensor], guesses: Guesses, role: str, transposed: bool) -> Rounded:
    """The parts side by side. The role "dy" is a gradient's, which needs the range of e5m2."""
    is_gradient = role == "dy"
    dtype = torch.float8_e5m2 if is_gradient else torch.float8_e4m3fn
    if len(parts) == 1 and (ready := _attached(parts[0], dtype, transposed)):
        return ready
    rows = [as_rows(part, transposed) for part in parts]
    return Rounded(*_cast(rows, guesses, role, "e5m2" if is_gradient else "e4m3", "both" if transposed else "plain"))


def save_input(ctx: Any, x: Rounded, trains: bool, *others: Tensor | None) -> None:
    """Saves what the weights' gradients need of x, and the others. A norm's result takes no memory of its own."""
    source = x.source if trains else None
    ctx.norm_options = source and source.options
    if source:
        ctx.save_for_backward(x.scale, source.total, source.gain, *others)
    else:
        ctx.save_for_backward(x.scale, x.transposed if trains else None, None, *others)


def transposed_input(ctx: Any, saved: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """The transpose and its scale, from the first three tensors that `save_input` saved."""
    scale, kept, gain = saved
    if gain is None:
        return kept, scale
    eps, offset = ctx.norm_options
    return fp8_rms_norm(kept, gain, None, scale, eps, offset, True)[3:]  # type: ignore[return-value]


def round_weights(weights: Sequence[Tensor], guesses: Guesses, role: str, transposed: bool) -> tuple[Tensor, Tensor]:
    """The weights one above the other, or the transpose of that, from their values as they are now.

    Nothing tells cheaply that a weight is unchanged: fused optimizers and `.data` leave its version alone. And a copy
    that was kept for the backward pass would take a byte for every parameter, on every rank.
    """
    columns = [(weight if weight.ndim == 2 else weight.flatten(0, 1)).t() for weight in weights]
    inputs_first, outputs_first, scale = _cast(columns, guesses, role, "e4m3", "plain" if transposed else "transposed")
    return inputs_first if transposed else outputs_first, scale


def product(
    x: Rounded,
    weight: Tensor,
    scale: Tensor,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    offsets: Tensor | None = None,
) -> Tensor:
    """x Wᵀ + bias. With `offsets`, each group of rows has its own matrix."""
    if offsets is None:
        return fp8_matmul(x.plain, x.scale, weight, scale, bias, "tensor", _DTYPES[dtype])
    weight = weight.unflatten(0, (len(offsets) - 1, -1))
    return fp8_grouped_matmul(x.plain, x.scale, weight, scale, offsets, _DTYPES[dtype])


def input_gradient(
    dy: Rounded,
    weights: Sequence[Tensor],
    guesses: Guesses,
    role: str,
    dtype: torch.dtype,
    offsets: Tensor | None = None,
) -> Tensor:
    flipped, scale = round_weights(weights, guesses, role, transposed=True)
    if offsets is None:
        return product(dy, flipped, scale, dtype)
    flipped = flipped.unflatten(1, (len(offsets) - 1, -1)).transpose(0, 1)
    return fp8_grouped_matmul(dy.plain, dy.scale, flipped, scale, offsets, _DTYPES[dtype])


def weight_gradients(
    dy: Rounded, transposed: Tensor, scale: Tensor, weights: Sequence[Tensor], offsets: Tensor | None = None
) -> Sequence[Tensor]:
    """From the transpose of the weights' input, and its scale."""
    assert dy.transposed is not None
    dtype = _DTYPES[weights[0].dtype]
    if offsets is not None:
        return [fp8_grouped_outer(dy.transposed, dy.scale, transposed, scale, offsets, dtype)]
    joined = fp8_outer(dy.transposed, dy.scale, transposed, scale, dtype)
    return [joined] if len(weights) == 1 else joined.split([weight.shape[0] for weight in weights])
