"""An eager forward pass whose backward runs later, in another custom op.

The compiler owns the op's inputs and outputs, and may move, reuse or recompute them in between. So the tape keeps only
the kernel's other residuals, and is handed those two back.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from popcorn._autograd import direct_apply
from popcorn._compat import (
    FORWARD_CLASS,
    address,
    backward_hooks,
    current_graph_task_id,
    engine_run_backward,
    pop_saved_tensors_default_hooks,
    push_saved_tensors_default_hooks,
    storage_Use_Count,
)
from popcorn._runtime.replay import Replayed


@dataclass(slots=True)
class _Residual:
    tensor: Tensor | None


_unpack = operator.attrgetter("tensor")


class _Inputs(torch.autograd.Function):
    """Gives tensors a node at which to collect their gradients. As leaves, the graph would hold on to their memory."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        return tuple(tensors)


_track = direct_apply(_Inputs)


@functools.cache
def _anchor() -> Tensor:
    """A Function only gets a node if one of its arguments requires a gradient."""
    return torch.empty(0, device="cpu", requires_grad=True)


def _place(x: Tensor) -> tuple[Any, ...]:
    """Identifies a tensor's memory: equal for views that cover the same elements, whatever their shapes."""
    count = x.numel()
    span = count - 1 if x.is_contiguous() else sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.dtype, count, span


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.data_ptr() % 16, x.is_contiguous() or [step for n, step in zip(x.shape, x.stride(), strict=True) if n > 1]


def _users(x: Tensor) -> int:
    return storage_Use_Count(address(x.untyped_storage()))


@functools.cache
def _one_user() -> int:
    return _users(torch.empty(1, device="cpu"))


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
            residuals.append(residual := _Residual(x.detach()))
            return residual

        before = [*map(_users, inputs)]
        push_saved_tensors_default_hooks(pack, _unpack)
        try:
            outputs = self._trace(run, inputs, needs)
        finally:
            pop_saved_tensors_default_hooks()
        owned = [*inputs, *outputs]
        slots = {_place(x): i for i, x in enumerate(owned) if x.numel()}
        while residuals:  # empty the list, which the graph keeps alive through `pack`
            residual = residuals.pop()
            if residual.tensor is not None and (slot := slots.get(_place(residual.tensor))) is not None:
                self._released.append((residual, slot, residual.tensor.shape, residual.tensor.stride()))
                self._layouts[slot], residual.tensor = _layout(owned[slot]), None
        before += [_one_user()] * len(outputs)
        self._addresses = {i: x.data_ptr() for i, x in enumerate(owned) if _users(x) > before[i]}
        return outputs

    def _trace(
        self, run: Callable[[Sequence[Tensor]], Sequence[Tensor]], inputs: Sequence[Tensor], needs: Sequence[bool]
    ) -> list[Tensor]:
        given = [x.detach() for x in inputs]
        self._wanted = [i for i, need in enumerate(needs) if need]
        tracked = _track(_anchor(), [given[i] for i in self._wanted])
        for i, x in zip(self._wanted, tracked, strict=True):
            given[i] = x
        outputs = run(given)
        self._outputs = {i: get_gradient_edge(y) for i, y in enumerate(outputs) if y.requires_grad}
        self._source, self._is_one_replay = tracked[0].grad_fn, _is_one_replay(tracked, outputs)
        # An edge keeps the source alive, which the outputs only do if they depend on an input.
        self._owner = None if self._is_one_replay else get_gradient_edge(tracked[0])
        return [y.detach() for y in outputs]

    def fits(self, owned: Sequence[Tensor]) -> bool:
        """Whether these inputs and outputs can stand in for the recorded ones."""
        same_layout = all(_layout(owned[i]) == layout for i, layout in self._layouts.items())
        return same_layout and all(owned[i].data_ptr() == address for i, address in self._addresses.items())

    def gradients(self, owned: Sequence[Tensor], grads: Sequence[Tensor]) -> Sequence[Tensor | None]:
        """The gradient of each input that needed one. A tape can be differentiated only once."""
        while self._released:
            residual, slot, shape, strides = self._released.pop()
            x = owned[slot]
            residual.tensor = x if x.shape == shape and x.stride() == strides else x.detach().as_strided(shape, strides)
        if not self._outputs:
            return [None] * len(self._wanted)
        edges, seeds = (*self._outputs.values(),), tuple([grads[i] for i in self._outputs])
        if self._is_one_replay and current_graph_task_id() != -1:  # a failing kernel is barred when that pass ends
            return _replay_backward(edges, seeds, [owned[i] for i in self._wanted])
        inputs = tuple([GradientEdge(self._source, i) for i in range(len(self._wanted))])
        # On this thread, as the outer pass has already picked one. `torch.autograd.grad` would add 25 µs of checks.
        with torch.autograd.set_multithreading_enabled(False):
            return engine_run_backward(edges, seeds, False, False, inputs, True, accumulate_grad=False)


def _is_one_replay(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> bool:
    """Whether the whole graph is a replayed kernel's node, which took each input once and returned just these."""
    node: Any = outputs[0].grad_fn
    if getattr(node, FORWARD_CLASS, None) is not Replayed or any(map(backward_hooks, [*inputs, *outputs])):
        return False
    edges, source = [edge for edge in node.next_functions if edge[0]], inputs[0].grad_fn
    if len({slot for before, slot in edges if before is source}) < len(edges):
        return False
    return {y.output_nr if y.grad_fn is node else None for y in outputs} == node.passes.tensor_outputs


def _replay_backward(
    edges: Sequence[GradientEdge], seeds: Sequence[Tensor], inputs: Sequence[Tensor]
) -> list[Tensor | None]:
    """Calls the one node's backward as autograd's engine would, without the cost of starting the engine."""
    node: Any = edges[0].node
    grads: list[Any] = [None] * node.passes.outputs
    for edge, seed in zip(edges, seeds, strict=True):
        grads[edge.output_nr] = seed
    with torch.set_grad_enabled(False):
        found: list[Tensor | None] = [None] * len(inputs)
        for (before, slot), grad in zip(node.next_functions, Replayed.backward(node, *grads)[1:], strict=True):
            if before and grad is not None:
                x = inputs[slot]
                fits = grad.dtype is x.dtype and grad.shape == x.shape
                found[slot] = grad if fits else grad.sum_to_size(x.shape).to(x.dtype)
    return found
