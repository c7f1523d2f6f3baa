"""Second derivatives for kernels that have none.

An ordinary backward pass runs the kernel's own. Under `create_graph=True`, a hook on the kernel's outputs takes the
gradients from the reference instead, feeds the kernel zeros, and swaps in the reference's where the kernel's come out.
A replayed kernel that saves its inputs needs no hook, and asks for the reference's gradients itself.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from popcorn._config.checkpoint import saved_tensor_hooks
from popcorn._dispatch.call import Call, as_tuple, autocast_dtype
from popcorn._dispatch.metadata import autocast
from popcorn.spec._case import AUTOCAST
from popcorn.spec._contract import Spec

Edge = tuple[Any, int]  # a node, and one of the outputs that it made
Grads = tuple[Tensor | None, ...]

# Kernels for these ops free their leading inputs, so holding on to those would cost memory. Each maps the outputs that
# the kernel saved to other inputs, at which the op has the same derivatives.
_AFFINE = {"rope": 2, "llama4_rope": 2, "qwen2vl_mrope": 2} | dict.fromkeys(
    ("rotary_embedding", "token_shift", "hadamard_transform", "rwkv7_addcmul", "kl_div"), 1
)  # in this many, so zeros will do
_STAND_INS: dict[str, tuple[int, Callable[[dict[int, Tensor], Sequence[Tensor]], Sequence[Tensor]]]] = {
    **{name: (count, lambda saved, zeros: zeros) for name, count in _AFFINE.items()},
    "add_rms_norm": (2, lambda saved, zeros: (saved[1], zeros[1])),
    "softmax": (1, lambda saved, zeros: [_logits(saved[0])]),
}
_DIVERTED = "popcorn.diverted"
_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph


def _logits(y: Tensor) -> Tensor:
    wide = y.to(torch.promote_types(y.dtype, torch.float32))
    return wide.clamp_min(torch.finfo(wide.dtype).tiny).log()


class SecondOrder:
    """For calls like one that the router has seen. It holds none of that call's tensors."""

    def __init__(self, spec: Spec, call: Call) -> None:
        given = list(call.arguments.values())
        self.spec, self.device = spec, call.device
        self.freed = _STAND_INS[spec.name][0] if spec.name in _STAND_INS else 0
        self._forms = [(x.shape, x.dtype) for x in given[: self.freed]]
        self._held = [i for i, x in enumerate(given) if i >= self.freed and isinstance(x, Tensor)]
        self._casting = AUTOCAST in call.case.traits

    def autocast(self) -> torch.dtype | None:
        return autocast_dtype(self.device) if self._casting else None

    def around(self, run: Callable[..., Any]) -> Callable[..., Any]:
        freed, held, casting = self.freed, self._held, self._casting

        def hooked(*values: Any) -> Any:
            result = run(*values)
            if saved_tensor_hooks(True):  # the caller is saving memory, so nothing more may be held
                return result
            detour = _Detour()
            detour.kind, detour.autocast = self, self.autocast() if casting else None
            detour.values = values[freed:]
            detour.versions = [(i, values[i]._version) for i in held if not values[i].is_inference()]
            detour.freed = [_origin(x) for x in values[:freed]] if freed else ()
            for index, y in enumerate((result,) if type(result) is Tensor else as_tuple(result)):
                if y is not None and (node := y.grad_fn):
                    node.register_prehook(partial(detour.enter, index, y.output_nr))
            return result

        return hooked

    def stand_ins(self, node: Any, residuals: Sequence[Tensor | None]) -> Sequence[Tensor] | None:
        """For the freed inputs, or None if the kernel's node saved too little."""
        if not self.freed:
            return ()
        zeros = [torch.zeros(shape, dtype=dtype, device=self.device) for shape, dtype in self._forms]
        saved = {x.output_nr: x for x in residuals if x is not None and x.grad_fn is node}
        try:
            return _STAND_INS[self.spec.name][1](saved, zeros)
        except KeyError:
            return None

    def gradients(
        self, values: list[Any], wanted: Sequence[Any], grads: Mapping[int, Tensor], dtype: torch.dtype | None
    ) -> Grads:
        """The reference's, for each argument apart, though one may be another or be computed from it."""
        for i, wants in enumerate(wanted):
            if wants:
                values[i] = values[i].view_as(values[i]) if values[i].requires_grad else values[i].requires_grad_()
        with autocast(self.device, dtype):
            outputs = as_tuple(self.spec.reference(*values))
        live = [i for i in grads if outputs[i].requires_grad]
        seeds = [grads[i].to(outputs[i].dtype) for i in live]
        inputs = [x for x, wants in zip(values, wanted, strict=True) if wants]
        found = iter(
            torch.autograd.grad([outputs[i] for i in live], inputs, seeds, create_graph=True, allow_unused=True)
            if live
            else [None] * len(inputs)
        )
        return tuple(next(found) if wants else None for wants in wanted)


def _origin(x: Tensor) -> Edge | Tensor | None:
    """A leaf stands for its edge, which is slow to find; the graph holds the leaf in any case."""
    if node := x.grad_fn:
        return node, x.output_nr
    return x if x.requires_grad else None


def _edge(origin: Edge | Tensor | None) -> Edge | None:
    return (get_gradient_edge(origin).node, 0) if isinstance(origin, Tensor) else origin


class _Detour:
    """One call's way around its kernel's backward. It must not hold the kernel's nodes, because they hold it."""

    kind: SecondOrder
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
        stand_ins = self.kind.stand_ins(node, getattr(node, "saved_tensors", ()) if self.freed else ())
        if stand_ins is None:
            return None
        owed: dict[Edge, Tensor] = {}
        gradients = self.kind.gradients([*stand_ins, *self.values], edges, {output: grad}, self.autocast)
        for edge, found in zip(edges, gradients, strict=True):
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
