"""The candidate as a function in the parent, so that the grid's own grading and hazards apply to it."""

from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor

from popcorn._compat import get_current_graph_task_keep_graph
from popcorn._loop.calls import Modes, current_modes
from popcorn._loop.candidate import NAME
from popcorn._loop.process import Child
from popcorn.bench._grading.grader import Grader
from popcorn.plugin import Backend, Implementation
from popcorn.spec._case import Case
from popcorn.spec._contract import Spec


class _Remote:
    def __init__(self, spec: Spec, child: Child) -> None:
        self.child, self.names = child, spec.names
        self.calls = 0
        self._last: tuple[Any, ...] = ()

    def __call__(self, *args: Any) -> Any:
        modes = current_modes(self.child.job.device)
        if modes["grad"] and any(isinstance(x, Tensor) and x.requires_grad for x in args):
            return _Differentiable.apply(self, args, modes, *args)
        return tuple(self.forward(args, modes)[0])

    def forward(self, args: tuple[Any, ...], modes: Modes) -> Any:
        pairs = zip(self.names, args, self._last, strict=False)
        again = [name for name, now, before in pairs if isinstance(now, Tensor) and now is before]
        self._last, self.calls = args, self.calls + 1
        return self.child.ask("forward", self.calls, args, again, modes)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, remote: _Remote, args: tuple[Any, ...], modes: Modes, *_: Any) -> Any:
        outputs, live = remote.forward(args, modes)
        ctx.remote, ctx.number = remote, remote.calls
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(y for y, wanted in zip(outputs, live, strict=True) if y is not None and not wanted)
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        child, upstream = ctx.remote.child, {i: grad for i, grad in enumerate(grads) if grad is not None}
        retain = get_current_graph_task_keep_graph()
        found = child.ask("backward", ctx.number, upstream, retain, current_modes(child.job.device))
        return None, None, None, *map(found.get, ctx.remote.names)


class RemoteGrader(Grader):
    def __init__(self, spec: Spec, child: Child) -> None:
        super().__init__(spec, Implementation(spec.name, Backend(NAME), _Remote(spec, child)), child.job.device)
        self._child = child

    def refusal(self, case: Case) -> str | None:
        return self._child.ask("refusal", astuple(case))
