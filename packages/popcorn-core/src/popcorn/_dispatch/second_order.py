"""Second derivatives for kernels that have none.

An ordinary backward pass runs the kernel's own. Under `create_graph=True`, a hook on the kernel's outputs takes the
gradients from the reference instead, feeds the kernel zeros, and swaps in the reference's where the kernel's come out.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from popcorn._config.checkpoint import saved_tensor_hooks
from popcorn._dispatch.call import Call, as_tuple, autocast_dtype
from popcorn._dispatch.sketch import autocast
from popcorn.spec._case import AUTOCAST
from popcorn.spec._contract import Spec

Edge = tuple[Any, int]  # a node, and one of the outputs that it made
Grads = tuple[Tensor | None, ...]

# Kernels for these ops free their leading inputs, so holding on to those would cost memory. Each maps the outputs that
# the kernel saved to other inputs, at which the op has the same derivatives.
_STAND_INS: dict[str, tuple[int, Callable[[dict[int, Tensor], Sequence[Tensor]], Sequence[Tensor]]]] = {
    "rope": (2, lambda saved, zeros: zeros),
    "add_rms_norm": (2, lambda saved, zeros: (saved[1], zeros[1])),
    "softmax": (1, lambda saved, zeros: [_logits(saved[0])]),
}
_DIVERTED = "popcorn.diverted"
_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph


def _logits(y: Tensor) -> Tensor:
    wide = y.to(torch.promote_types(y.dtype, torch.float32))
    return wide.clamp_min(torch.finfo(wide.dtype).tiny).log()


def twice_differentiable(spec: Spec, run: Callable[..., Any], call: Call) -> Callable[..., Any]:
    """`run`, for calls like `call`."""
    given = list(call.arguments.values())
    freed = _STAND_INS[spec.name][0] if spec.name in _STAND_INS else 0
    held = [i for i, x in enumerate(given) if i >= freed and isinstance(x, Tensor)]
    kind = _Kind(spec, call.device, [(x.shape, x.dtype) for x in given[:freed]])
    casting = AUTOCAST in call.case.traits

    def hooked(*values: Any) -> Any:
        result = run(*values)
        if saved_tensor_hooks(True):  # the caller is saving memory, so nothing more may be held
            return result
        detour = _Detour()
        detour.kind, detour.autocast = kind, autocast_dtype(kind.device) if casting else None
        detour.values, detour.versions = (
            values[freed:],
            [(i, values[i]._version) for i in held if not values[i].is_inference()],
        )
        detour.freed = [_origin(x) for x in values[:freed]] if freed else ()
        for index, y in enumerate(as_tuple(result)):
            if y is not None and (node := y.grad_fn):
                node.register_prehook(partial(detour.enter, index, y.output_nr))
        return result

    return hooked


def _origin(x: Tensor) -> Edge | Tensor | None:
    """A leaf stands for its edge, which is slow to find; the graph holds the leaf in any case."""
    if node := x.grad_fn:
        return node, x.output_nr
    return x if x.requires_grad else None


def _edge(origin: Edge | Tensor | None) -> Edge | None:
    return (get_gradient_edge(origin).node, 0) if isinstance(origin, Tensor) else origin


@dataclass(frozen=True)
class _Kind:
    spec: Spec
    device: torch.device
    freed: Sequence[tuple[torch.Size, torch.dtype]]


class _Detour:
    """One call's way around its kernel's backward. It must not hold the kernel's nodes, because they hold it."""

    kind: _Kind
    autocast: torch.dtype | None
    values: tuple[Any, ...] | None  # those after the freed ones, until the graph is released
    versions: list[tuple[int, int]]
    freed: Sequence[Edge | Tensor | None]

    def enter(self, output: int, slot: int, grads: Grads) -> Grads | None:
        if not torch.is_grad_enabled():
            if not _keeps_graph():
                self.values = None
            return None
        node, grad = torch._C._current_autograd_node(), grads[slot]
        if grad is None or self.values is None:
            return None
        origins = *self.freed, *(_origin(x) if isinstance(x, Tensor) else None for x in self.values)
        edges = list(map(_edge, origins))
        if (node, slot) in edges:  # the kernel returned an input
            return None
        self._check_unchanged(self.values)
        inner = list(_nodes_between(node, set(edges)))
        if not any(isinstance(n, BackwardCFunction) or "Attention" in n.name() for n in inner):
            return None  # PyTorch has these derivatives
        if (stand_ins := self._stand_ins(inner)) is None:
            return None
        owed: dict[Edge, Tensor] = {}
        for edge, found in zip(edges, self._gradients([*stand_ins, *self.values], edges, output, grad), strict=True):
            if edge and found is not None:
                owed[edge] = owed[edge] + found if edge in owed else found
        for inside in inner:
            _divert(inside, owed, set(edges), self.kind.device)
        return (*grads[:slot], torch.zeros_like(grad), *grads[slot + 1 :])

    def _check_unchanged(self, values: Sequence[Any]) -> None:
        for i, version in self.versions:
            if values[i - len(self.freed)]._version != version:
                raise RuntimeError(
                    f"{self.kind.spec.name}: create_graph=True needs {self.kind.spec.params[i].name}, "
                    "which was modified in place after the call; pass the op a clone"
                )

    def _stand_ins(self, inner: Sequence[Any]) -> Sequence[Tensor] | None:
        if not self.freed:
            return ()
        zeros = [torch.zeros(shape, dtype=dtype, device=self.kind.device) for shape, dtype in self.kind.freed]
        saved = {
            x.output_nr: x for x in getattr(inner[0], "saved_tensors", ()) if x is not None and x.grad_fn is inner[0]
        }
        try:
            return _STAND_INS[self.kind.spec.name][1](saved, zeros)
        except KeyError:
            return None

    def _gradients(self, values: list[Any], edges: Sequence[Edge | None], output: int, grad: Tensor) -> Grads:
        """The reference's, for each argument apart, though one may be another or be computed from it."""
        for i, edge in enumerate(edges):
            if edge:
                values[i] = values[i].view_as(values[i]) if values[i].requires_grad else values[i].requires_grad_()
        with autocast(self.kind.device, self.autocast):
            y = as_tuple(self.kind.spec.reference(*values))[output]
        wanted = [x for x, edge in zip(values, edges, strict=True) if edge]
        found = iter(
            torch.autograd.grad(y, wanted, grad.to(y.dtype), create_graph=True, allow_unused=True)
            if y.requires_grad
            else [None] * len(wanted)
        )
        return tuple(next(found) if edge else None for edge in edges)


def _nodes_between(last: Any, inputs: set[Edge | None]) -> Iterator[Any]:
    seen, pending = {last}, [last]
    while pending:
        yield (node := pending.pop())
        for edge in node.next_functions:
            if edge[0] is not None and edge not in inputs and edge[0] not in seen:
                seen.add(edge[0])
                pending.append(edge[0])


def _divert(node: Any, owed: dict[Edge, Tensor], inputs: set[Edge | None], device: torch.device) -> None:
    """For this backward pass, have the node hand what is owed to the op's inputs, in place of what it computes."""
    first = _DIVERTED not in node.metadata  # otherwise another output's hook has cleared its results

    def swap(results: Grads, _: Grads) -> Grads:
        swapped = list(results)
        for i, edge in enumerate(node.next_functions):
            if edge in inputs and (own := results[i]) is not None:
                base = torch.zeros_like(own) if first else own
                swapped[i] = base + owed.pop(edge).to(own.dtype) if edge in owed else base
        return tuple(swapped)

    class Skipped(torch.autograd.Function):
        """A kernel's backward may refuse to run here, or use up what it saved."""

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Grads:
            wanted = (before._input_metadata[slot] for before, slot in ctx.next_functions if before is not None)
            zeros = (torch.zeros((), dtype=x.dtype, device=device).expand(x.shape) for x in wanted)
            return tuple(next(zeros) if need else None for need in ctx.needs_input_grad)

    def restore() -> None:
        handle.remove()
        node.metadata.pop(_DIVERTED, None)
        getattr(node, "__dict__", {}).pop("_forward_cls", None)

    node.metadata[_DIVERTED] = True
    if isinstance(node, BackwardCFunction):
        vars(node)["_forward_cls"] = Skipped
    handle = node.register_hook(swap)
    torch.autograd.Variable._execution_engine.queue_callback(restore)
