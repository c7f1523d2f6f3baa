"""Matrix products that use a GPU's 16-bit matrix units and still give float32 results."""

from collections.abc import Sequence

import torch
from torch import Tensor

from popcorn._autograd import differentiable
from popcorn._ops._common import wide


def operand_dtype(x: Tensor) -> torch.dtype:
    """What to round the operands of products to, for an op on `x`. Ask before autocast is switched off."""
    if x.dtype == torch.float64:
        return x.dtype
    if not x.is_cuda:
        return torch.float32
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else x.dtype


def _widens_itself(a: Tensor, b: Tensor) -> bool:
    """Whether `out_dtype` exists for these operands: it needs cuBLAS on Ampere or later."""
    if not (a.is_cuda and a.itemsize == 2 and a.numel() and b.numel()):
        return False
    return not torch.version.hip and torch.cuda.get_device_capability(a.device)[0] >= 8


def multiply(a: Tensor, b: Tensor) -> Tensor:
    """a · b in float32 or wider, for two matrices or two stacks of them. Not for use under autograd."""
    if not _widens_itself(a, b):
        return wide(a) @ wide(b)
    return (torch.mm if a.ndim == 2 else torch.bmm)(a, b, out_dtype=torch.float32)


def add_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """total += a · b for two matrices, where None stands for zeros."""
    if total is None:
        return multiply(a, b)
    if _widens_itself(a, b):
        return torch.addmm(total, a, b, out_dtype=torch.float32, out=total)
    return total.addmm_(wide(a), wide(b))


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x.mul_(scale)


def _fwd(needs: Sequence[bool], a: Tensor, b: Tensor, dtype: torch.dtype, scale: float) -> tuple[Tensor, list[Tensor]]:
    a, b = a.to(dtype), b.to(dtype)
    return _scaled(multiply(a, b), scale), [a, b]


def _bwd(
    needs: Sequence[bool],
    grads: Sequence[Tensor],
    residuals: Sequence[Tensor],
    _a: None,
    _b: None,
    dtype: torch.dtype,
    scale: float,
) -> list[Tensor | None]:
    (a, b), grad = residuals, grads[0].to(dtype)
    da = _scaled(multiply(grad, b.mT), scale) if needs[0] else None
    if not needs[1]:
        return [da, None]
    # Laid out like b, so that the sum into its gradient reads memory in order.
    db = multiply(grad.mT, a).mT if b.stride(1) == 1 else multiply(a.mT, grad)
    return [da, _scaled(db, scale)]


_product = differentiable(_fwd, _bwd)


def product(a: Tensor, b: Tensor, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
    """scale · a · b with gradients, from operands rounded to `dtype`.

    a is [batch, heads, m, k] and b is [batch, shared heads, k, n]; consecutive heads share one of b's.
    """
    (batch, heads, m, k), (_, shared, _, n) = a.shape, b.shape
    stacked = a.reshape(batch * shared, heads // max(shared, 1) * m, k)
    return _product(stacked, b.flatten(0, 1), dtype, scale).view(batch, heads, m, n)
