"""The products of a decoding step for one row, whose weights may be read before the kernel ahead has ended."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from popcorn._runtime.launch import can_start_early
from popcorn.impls._layout import count_rows, dense_if_given, multiprocessors
from popcorn.impls.cuda.common.kernel import PACK, kernel
from popcorn.plugin import dense

_multiply_row = kernel("row_product.cu", "multiply_row", "P" * 13 + "i" * 5 + "ff")

_GATES = ("", "swiglu", "geglu")
_MOST_WARPS = 8
_HELD = 24  # packs of weights in a thread's registers, with which two thread blocks share a multiprocessor
_FEWEST_BLOCKS = 32


def _pairs(packs: int, width: int, rows: int, device: int) -> int:
    """Of rows for each thread block. This was fitted to whole layers of nine models on an H100.

    Blocks twice as large hold more of the next weights while they wait. That gains up to 13% for rows of one pack a
    thread, and for a weight that then fits on the device at once.
    """
    pairs = min(1 << max((_HELD // (2 * packs)).bit_length() - 1, 0), 8)
    blocks = rows // (2 * pairs)
    if blocks < _FEWEST_BLOCKS:  # a small block finds room sooner
        return 1
    then_fits = 2 * pairs * packs <= _HELD and blocks / 2 <= multiprocessors(device) < blocks
    return 2 * pairs if (width >= 128 if packs == 1 else then_fits) else pairs


def _multiply(
    x: Tensor,
    prefetch: bool,
    weights: Sequence[Tensor | None],
    biases: Sequence[Tensor | None] = (None, None, None),
    norm: tuple[Any, float, float] = (None, 0.0, 0.0),
    up: Tensor | None = None,
    gate: str = "",
    residual: Tensor | None = None,
) -> tuple[Any, ...]:
    """A result for each of three weights, or None."""
    given, device, hidden = (*weights, *biases, norm[0], up), x.get_device(), x.shape[-1]
    *linear, gain, up = settled = [*map(dense_if_given, given)]
    prefetch = prefetch and all(own is one for own, one in zip(settled, given, strict=True))  # a copy is under way
    heights = [0 if weight is None else len(weight) for weight in weights]
    results = tuple(None if w is None else x.new_empty((*x.shape[:-1], len(w))) for w in weights)
    width = hidden * x.itemsize // PACK
    packs = -(-width // (32 * _MOST_WARPS))
    pairs = _pairs(packs, width, sum(heights) * (2 if gate else 1), device)
    variant, threads = (x.dtype, packs, pairs, gain is not None, _GATES.index(gate)), 32 * -(-width // (32 * packs))
    _multiply_row(device, variant, threads, 4 * _MOST_WARPS * (1 + 2 * pairs), early=can_start_early(device))(
        sum(-(-height // (pairs if gate else 2 * pairs)) for height in heights) * count_rows(x),
        (*results, *linear, dense(x), gain, up, dense_if_given(residual)),
        (*heights, hidden, prefetch, *norm[1:]),
    )
    return results


def rms_norm_projections(
    x: Tensor, norm_weight: Tensor, weight: Tensor, second_weight: Tensor | None, third_weight: Tensor | None,
    bias: Tensor | None, second_bias: Tensor | None, third_bias: Tensor | None, eps: float, offset: float,
    prefetch: bool,
) -> tuple[Any, ...]:  # fmt: skip
    weights, biases = (weight, second_weight, third_weight), (bias, second_bias, third_bias)
    return _multiply(x, prefetch, weights, biases, (norm_weight, eps, offset))


def rms_norm_glu(
    x: Tensor, norm_weight: Tensor, gate_weight: Tensor, up_weight: Tensor, gate: str, eps: float, offset: float,
    prefetch: bool,
) -> Tensor:  # fmt: skip
    norm = norm_weight, eps, offset
    return _multiply(x, prefetch, (gate_weight, None, None), norm=norm, up=up_weight, gate=gate)[0]


def linear_add(x: Tensor, weight: Tensor, residual: Tensor, bias: Tensor | None, prefetch: bool) -> Tensor:
    return _multiply(x, prefetch, (weight, None, None), (bias, None, None), residual=residual)[0]
