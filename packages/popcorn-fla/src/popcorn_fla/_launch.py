"""What stands between an adapter and FLA's plain functions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import dense, differentiable
from popcorn_fla._importing import import_fla

Function = Callable[..., Any]
Needs = Sequence[bool]
Tensors = Sequence[Any]  # some may be None


def _all_dense(values: Sequence[Any]) -> list[Any]:
    return [dense(x) if isinstance(x, Tensor) else x for x in values]


def _no_backward(*_: Any) -> Any:
    raise NotImplementedError('this FLA kernel has no backward; omit backend=, or use backend="torch"')


def launcher(forward: Function, backward: Function = _no_backward, strided: bool = False) -> Function:
    """`differentiable`, with FLA imported, on the first argument's device and without autocast.

    Arguments and upstream gradients arrive dense, unless the two functions take `strided` ones.
    """

    def launch(needs: Needs, *args: Any) -> Any:
        import_fla()
        arguments, kind = args if strided else _all_dense(args), args[0].device.type
        with device_of(args[0]):
            if not torch.is_autocast_enabled(kind):
                return forward(needs, *arguments)
            with torch.autocast(kind, enabled=False):  # it would widen the sums in FLA's host code
                return forward(needs, *arguments)

    def launch_backward(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Any:
        import_fla()
        with device_of(grads[0]):
            return backward(needs, grads if strided else _all_dense(grads), saved, *constants)

    return differentiable(launch, launch_backward)


def scale_of(softmax_scale: float | None, q: Tensor) -> float:
    return q.shape[-1] ** -0.5 if softmax_scale is None else float(softmax_scale)


def product_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which PyTorch would multiply x by a matrix."""
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def packing(offsets: Tensor | None, chunk: int) -> dict[str, Tensor | None]:
    """The keywords that tell a chunked kernel where the sequences are."""
    from fla.ops.utils.index import prepare_chunk_indices

    if offsets is None:
        return {"cu_seqlens": None, "chunk_indices": None}
    # FLA caches its chunk tables by the tensor's identity and version, which a write through .data leaves
    # as they were. A stale table would send the kernels out of bounds.
    offsets = offsets.clone()
    return {"cu_seqlens": offsets, "chunk_indices": prepare_chunk_indices(offsets, chunk)}
