"""`qwen2vl_mrope` in CUDA C++. The backward pass is the transposed rotation, and needs only the tables."""

from typing import Any

from torch import Tensor

from popcorn.impls._layout import Needs, Tensors, empty_rows
from popcorn.impls.cuda.common.kernel import PACK, is_aligned, kernel
from popcorn.plugin import dense, differentiable

_kernel = kernel("mrope.cu", "mrope", "P" * 6 + "q" * 6 + "i" * 11)
_THREADS = 128
_ENOUGH_THREADS = 2**16  # to fill an H100; a smaller call spreads its heads over more threads


def _readable(x: Tensor) -> Tensor:
    *strides, last = x.stride()
    return x if last == 1 and not x.data_ptr() % PACK and is_aligned(x, *strides) else dense(x)


def _empty(x: Tensor, transposed: bool) -> Tensor:
    _, heads, seq, width = x.shape
    return x.new_empty_strided(x.shape, (seq * heads * width, width, heads * width, 1)) if transposed else empty_rows(x)


def _turn(q: Tensor, k: Tensor, tables: Tensors, bands: tuple[int, int], transposed: bool, backward: bool) -> Tensors:
    q, k, outputs = _readable(q), _readable(k), (_empty(q, transposed), _empty(k, transposed))
    (batch, q_heads, seq, width), k_heads, per_pack = q.shape, k.shape[1], PACK // q.element_size()
    strides = [stride // per_pack for x in (q, k) for stride in x.stride()[:3]]
    rows, packs = [x.numel() // (3 * width) for x in tables], width // 2 // per_pack
    heads = q_heads + k_heads
    each = heads if batch * seq * packs >= _ENOUGH_THREADS else 4
    blocks = -(-seq * packs // _THREADS) * batch * -(-heads // each)
    scalars = *strides, batch, seq, *rows, q_heads, k_heads, packs, *bands, transposed, each
    _kernel(q.get_device(), (q.dtype, backward), _THREADS)(blocks, (q, k, *tables, *outputs), scalars)
    return outputs


def _fwd(
    needs: Needs, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, bands: tuple[int, int], transposed: bool
) -> tuple[Tensors, Tensors]:
    tables = dense(cos), dense(sin)
    return _turn(q, k, tables, bands, transposed, False), tables


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    found = _turn(grads[0], grads[1], tuple(map(dense, saved)), constants[4], constants[5], True)
    return tuple(x if needed else None for x, needed in zip(found, needs, strict=False))


_apply = differentiable(_fwd, _bwd)


def qwen2vl_mrope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mrope_section: list[int]) -> tuple[Tensor, Tensor]:
    # Models make q by transposing [batch, seq, heads, dim]. Results and gradients in that order spare them a copy.
    transposed = not q.is_contiguous() and q.stride(2) > q.stride(1)
    return _apply(q, k, cos, sin, (mrope_section[0], mrope_section[0] + mrope_section[1]), transposed)
