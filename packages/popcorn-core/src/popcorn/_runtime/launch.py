"""Launching Triton kernels with little host time."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor


def compiler_options(warps: int, stages: int, registers: int | None) -> dict[str, Any]:
    # Triton's default for fusion is changing.
    return {"num_warps": warps, "num_stages": stages, "maxnreg": registers, "enable_fp_fusion": True}


def _descriptor_type(descriptor: Any) -> Hashable:
    return descriptor.base.dtype, getattr(descriptor, "padding", None), *descriptor.block_shape


class Launcher:
    """Calls the compiled kernel directly once Triton has built it: Triton's own path takes longer than a small kernel.

    The kernel's parameters come in the order tensors, integers, floats, constants. Every tensor must start on a
    16-byte boundary, because the compiled code assumes so and the key doesn't say. A tensor may be None, or a
    host-side `TensorDescriptor`.
    """

    def __init__(self, fn: Any) -> None:
        self.fn = fn
        self._compiled: dict[Hashable, Any] = {}
        self._unspecialised = [param.do_not_specialize for param in getattr(fn, "params", ())]

    def __call__(
        self,
        programs: int,
        warps: int,
        tensors: tuple[Any, ...],
        integers: tuple[int, ...],
        floats: tuple[float, ...],
        constants: tuple[Any, ...],
        stages: int = 3,
        registers: int | None = None,
    ) -> None:
        """The grid has one axis, as only the first takes more than 65,535. `registers` caps each thread's."""
        if not programs:
            return
        device = (tensors[0] if isinstance(tensors[0], Tensor) else tensors[0].base).get_device()
        if device >= 0 and device != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                self(programs, warps, tensors, integers, floats, constants, stages, registers)
            return
        key = (
            device,
            warps,
            stages,
            registers,
            constants,
            *[t if t is None else t.dtype if isinstance(t, Tensor) else _descriptor_type(t) for t in tensors],
            *[  # what Triton specialises on
                (0 if plain else 1 if n == 1 else 2 + (not n & 15)) + (0 if -(2**31) <= n < 2**31 else 4)
                for n, plain in zip(integers, self._unspecialised[len(tensors) :], strict=False)
            ],
        )
        compiled = self._compiled.get(key)
        if compiled is None:  # always so in the interpreter, which compiles nothing
            options = compiler_options(warps, stages, registers)
            self._compiled[key] = self.fn[(programs,)](*tensors, *integers, *floats, *constants, **options)
        else:
            stream = torch._C._cuda_getCurrentRawStream(device)
            compiled[(programs, 1, 1)](*tensors, *integers, *floats, *constants, stream=stream)
