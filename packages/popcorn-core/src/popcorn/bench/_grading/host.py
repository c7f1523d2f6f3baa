"""Solves small recurrences on the host.

A reference's loop launches tens of tiny kernels for each token. Processes that share a GPU take turns with those, and
the host's cores do the same work side by side.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from popcorn._autograd import as_tuple
from popcorn._records.hazards import state_of
from popcorn.bench._cases.inputs import Arguments
from popcorn.spec._binding import bind
from popcorn.spec._contract import Spec

_FEWEST_TOKENS = 32  # which repay the two waits for the device
_LARGEST_STATE = 2**15  # that a core updates in the time of a launch


def is_small_loop(spec: Spec, arguments: Arguments) -> bool:
    state = state_of(spec)
    if state is None or "seq" not in spec.dims or spec.updates:
        return False
    facts = spec.facts(bind(spec, arguments))
    size = facts.get("batch", 1) * math.prod(spec.shape(state, facts)[1:])
    return facts["seq"] >= _FEWEST_TOKENS and size <= _LARGEST_STATE


def _copied(values: Sequence[Any], source: torch.device, target: torch.device) -> tuple[Any, ...]:
    copies = tuple(x.to(target, non_blocking=True, copy=True) if isinstance(x, Tensor) else x for x in values)
    if source.type == "cuda":
        torch.cuda.current_stream(source).synchronize()
    return copies


class _Transfer(torch.autograd.Function):
    """Moves all the tensors with one wait, where `to` would wait for each."""

    @staticmethod
    def forward(ctx: Any, source: torch.device, target: torch.device, *values: Any) -> tuple[Any, ...]:
        ctx.back, copies = (target, source), _copied(values, source, target)
        pairs = zip(copies, ctx.needs_input_grad[2:], strict=True)
        ctx.mark_non_differentiable(*(x for x, is_needed in pairs if isinstance(x, Tensor) and not is_needed))
        ctx.set_materialize_grads(False)
        return copies

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *_copied(grads, *ctx.back)


def on_host(reference: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """The reference for tensors on `device`, where its results and gradients end up too."""
    host = torch.device("cpu")
    return lambda *values: _Transfer.apply(host, device, *as_tuple(reference(*_Transfer.apply(device, host, *values))))
