"""What the benchmarks time beside Popcorn's implementations."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from popcorn.bench._cases.grid import template
from popcorn.bench._cases.inputs import draw
from popcorn.bench._cases.sizes import edge, settle
from popcorn.spec._contract import Spec

COMPILED = "torch.compile"


@functools.cache
def loops_over_tokens(spec: Spec) -> bool:
    """Such a reference takes seconds at a real length, and the compiler would unroll it."""

    def calls(seq: int) -> int:
        small = edge(spec, template(spec, spec.options[0], torch.float32), "small")
        arguments = draw(spec, settle(spec, small, {"seq": seq}), torch.device("cpu"))
        with _Counter() as counter:
            spec.reference(**arguments)
        return counter.calls

    return "seq" in spec.dims and calls(64) > calls(32)


class _Counter(torch.overrides.TorchFunctionMode):
    calls = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls += 1
        return func(*args, **kwargs or {})


def compiled(spec: Spec, fn: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """`fn`, which is the reference by default."""
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1024
    return torch.compile((lambda *values: fn(*values)) if fn else spec.reference, dynamic=False)
