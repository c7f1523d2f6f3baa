"""Compares a module's own forward with a swap's, on a small stand-in that has made-up weights."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from popcorn import _compat, kernels
from popcorn._compat import COMPILED_CALL, GLOBAL_HOOKS, parameters_of
from popcorn._config import config, unrecorded
from popcorn._models.observers import is_intercepted
from popcorn._models.swap import Swap, Unfit, stock_class

# Float32 rounding stays under 1e-5 on these probes. The nearest look-alike, exact GELU for its tanh form, is at 3e-4.
_TOLERANCE = 5e-5
_ATTACHMENTS = ("forward", "_old_forward", "_popcorn_swap", COMPILED_CALL, "gradient_checkpointing")


@contextlib.contextmanager
def _pop_all_modes() -> Iterator[None]:
    """Under a `TorchFunctionMode`, both sides of a probe would run the module's own code."""
    with contextlib.ExitStack() as stack:
        while is_intercepted():
            stack.enter_context(_compat.pop_mode_temporarily())
        yield


@contextlib.contextmanager
def isolated(ops: tuple[str, ...]) -> Iterator[None]:
    """Plain float32 on the CPU and the references of `ops`, whatever the caller has set, and no trace afterwards."""
    hooks, mkldnn = [dict(table) for table in GLOBAL_HOOKS], _compat.get_mkldnn_enabled()
    with contextlib.ExitStack() as stack:
        stack.enter_context(_pop_all_modes())
        stack.enter_context(torch.device("cpu"))
        stack.enter_context(torch.random.fork_rng([]))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(_compat.DisableAutocast())
        stack.enter_context(unrecorded())
        stack.enter_context(config(validate=False, bench=False))
        for op in ops:
            stack.enter_context(getattr(kernels, op)["torch"])
        stack.callback(_compat.set_mkldnn_enabled, mkldnn)
        _compat.set_mkldnn_enabled(False)  # it may be allowed to round float32 products to bfloat16
        for table, held in zip(GLOBAL_HOOKS, hooks, strict=True):
            stack.callback(table.update, held)
            table.clear()
        yield


def stand_in(module: Module, **replaced: Any) -> Any:
    """A module with the class and settings of `module`, but without its weights, children, hooks and wrappers."""
    twin = object.__new__(stock_class(module))
    Module.__init__(twin)
    unwanted = {*vars(twin), *_ATTACHMENTS}
    settings = {name: value for name, value in vars(module).items() if name not in unwanted}
    vars(twin).update(settings | dict.fromkeys(parameters_of(module)) | replaced)
    return twin


class Fake(Module):
    """A child whose work does not matter to the probe."""

    def __init__(self, run: Callable[..., Any]) -> None:
        super().__init__()
        self.run = run

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs)


class Probe:
    """Draws tensors, and compares two computations in their results and in the gradients of all that it drew."""

    def __init__(self) -> None:
        self._rng = torch.Generator().manual_seed(0)
        self._leaves: list[Tensor] = []

    def noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._rng, dtype=torch.float32)

    def tensor(self, *shape: int, scale: float = 1.0, mean: float = 0.0) -> Tensor:
        self._leaves.append((scale * (self.noise(*shape) + mean)).requires_grad_())
        return self._leaves[-1]

    def linear(self, inputs: int, outputs: int, bias: bool = True) -> Any:
        linear = torch.nn.Linear(inputs, outputs, device="meta")
        weight = self.tensor(outputs, inputs, scale=inputs**-0.5)
        return stand_in(linear, weight=weight, bias=self.tensor(outputs) if bias else None)

    def _observe(self, result: Any) -> list[Tensor]:
        outputs = [leaf for leaf in _compat.tree_leaves(result) if isinstance(leaf, Tensor)]
        rng = torch.Generator().manual_seed(1)
        total = torch.stack([(y * torch.randn(y.shape, generator=rng, dtype=torch.float32)).sum() for y in outputs])
        return [*outputs, *torch.autograd.grad(total.sum(), self._leaves, materialize_grads=True, retain_graph=True)]

    def agree(self, expected: Any, got: Any) -> bool:
        theirs, ours = self._observe(expected), self._observe(got)
        if [(x.shape, x.dtype) for x in theirs] != [(x.shape, x.dtype) for x in ours]:
            return False
        return all((a - b).norm() <= _TOLERANCE * a.norm() for a, b in zip(theirs, ours, strict=True))

    def matches(self, swap: Swap, twin: Module, *args: Any, **kwargs: Any) -> bool:
        """Whether the swap does to `twin` what its own forward does, both in training and in evaluation."""
        for training in (True, False):
            twin.training = training
            if not self.agree(swap.stock.forward(twin, *args, **kwargs), swap.forward(twin, *args, **kwargs)):
                return False
        return True


def mismatch(*ops: str) -> Unfit:
    return Unfit(f"does not match {' or '.join(ops)} on the probe")
