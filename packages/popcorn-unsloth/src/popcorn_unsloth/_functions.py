"""Runs Unsloth's autograd classes under `differentiable`.

Applied directly they return views, which cannot be edited in place, and a second derivative is silently missing.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from popcorn.plugin import dense, differentiable


def _forward(needs: Sequence[bool], *arguments: Any) -> Any:
    *inputs, function, notes = arguments
    saved: list[Tensor] = []
    context = SimpleNamespace(needs_input_grad=needs, save_for_backward=lambda *tensors: saved.extend(tensors))
    output = function.forward(context, *(dense(x) if isinstance(x, Tensor) else x for x in inputs))
    del context.save_for_backward
    notes.update(vars(context))
    return output, saved


def _backward(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *constants: Any) -> Any:
    *_, function, notes = constants
    return function.backward(SimpleNamespace(**notes, saved_tensors=saved), *grads)


_call = differentiable(_forward, _backward)


def apply(function: Any, *inputs: Any) -> Tensor:
    return _call(*inputs, function, {})
