"""An eager forward pass whose backward runs later, in another custom op.

The compiler owns the op's inputs and outputs, and may move, reuse or recompute them in between. So the tape keeps only
the kernel's other residuals, and is handed those two back.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from popcorn._compat import address, storage_Use_Count


@dataclass(slots=True)
class _Residual:
    tensor: Tensor | None


def _place(x: Tensor) -> tuple[Any, ...]:
    """Identifies a tensor's memory: equal for views that cover the same elements, whatever their shapes."""
    span = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.dtype, x.numel(), span


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.data_ptr() % 16, *(stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1)


def _users(x: Tensor) -> int:
    return storage_Use_Count(address(x.untyped_storage()))


class Tape:
    def __init__(self) -> None:
        self._released: list[tuple[_Residual, int, torch.Size, tuple[int, ...]]] = []
        self._layouts: dict[int, tuple[Any, ...]] = {}
        self._addresses: dict[int, int] = {}  # of inputs and outputs that the kernel keeps without saving them

    def record(
        self, run: Callable[[Sequence[Tensor]], Sequence[Tensor]], inputs: Sequence[Tensor], needs: Sequence[bool]
    ) -> list[Tensor]:
        """The outputs of `run`, which are contiguous and its own."""
        residuals: list[_Residual] = []

        def pack(x: Tensor) -> _Residual:
            residuals.append(_Residual(x.detach()))
            return residuals[-1]

        before = [_users(x) for x in inputs]
        with saved_tensors_hooks(pack, lambda residual: residual.tensor):
            outputs = self._trace(run, inputs, needs)
        owned = [*inputs, *outputs]
        slots = {_place(x): i for i, x in enumerate(owned) if x.numel()}
        while residuals:  # empty the list, which the graph keeps alive through `pack`
            residual = residuals.pop()
            if residual.tensor is not None and (slot := slots.get(_place(residual.tensor))) is not None:
                self._released.append((residual, slot, residual.tensor.shape, residual.tensor.stride()))
                self._layouts[slot], residual.tensor = _layout(owned[slot]), None
        before += [_users(torch.empty(1))] * len(outputs)
        self._addresses = {i: x.data_ptr() for i, x in enumerate(owned) if _users(x) > before[i]}
        return outputs

    def _trace(
        self, run: Callable[[Sequence[Tensor]], Sequence[Tensor]], inputs: Sequence[Tensor], needs: Sequence[bool]
    ) -> list[Tensor]:
        leaves = [x.detach().requires_grad_(need) for x, need in zip(inputs, needs, strict=True)]
        given = [x.view_as(x) if x.requires_grad else x for x in leaves]
        self._inputs = [get_gradient_edge(x) for x in given if x.requires_grad]
        outputs = run(given)
        self._outputs = {i: get_gradient_edge(y) for i, y in enumerate(outputs) if y.requires_grad}
        for leaf in leaves:
            if leaf.requires_grad:
                leaf.data = leaf.new_empty(0)  # the graph keeps its leaves alive, so release their memory
        return [y.detach() for y in outputs]

    def fits(self, owned: Sequence[Tensor]) -> bool:
        """Whether these inputs and outputs can stand in for the recorded ones."""
        same_layout = all(_layout(owned[i]) == layout for i, layout in self._layouts.items())
        return same_layout and all(owned[i].data_ptr() == address for i, address in self._addresses.items())

    def gradients(self, owned: Sequence[Tensor], grads: Sequence[Tensor]) -> Sequence[Tensor | None]:
        """The gradient of each input that needed one. A tape can be differentiated only once."""
        while self._released:
            residual, slot, shape, strides = self._released.pop()
            residual.tensor = owned[slot].detach().as_strided(shape, strides)
        if not self._outputs:
            return [None] * len(self._inputs)
        seeds = [grads[i] for i in self._outputs]
        return torch.autograd.grad([*self._outputs.values()], self._inputs, seeds, allow_unused=True)
