"""One training step of a user's own model, stock beside patched."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from popcorn._models.patching import modules_of, patch, unpatch
from popcorn._models.profiling import Row, profile
from popcorn._models.swap import suspended, swap_of
from popcorn._text import duration, size, table

LossOf = Callable[[Any, Any], Tensor]
_WARM_UP = 4  # steps after the first, by when dispatch has measured the calls that are worth it
_SHOWN = 8  # rows of each profile


@dataclass(frozen=True)
class Side:
    loss: float
    first_ms: float
    step_ms: float
    peak_bytes: int | None  # of the GPUs, with the weights
    profile: list[Row]  # the device's kernels, or without a GPU the host's operations


@dataclass(frozen=True, repr=False)
class Comparison:
    """A side that ran out of memory is None."""

    stock: Side | None
    patched: Side | None
    gradient_error: float | None  # the norm of the difference over that of stock's gradients

    def __repr__(self) -> str:
        sides = {"stock": self.stock, "patched": self.patched}
        rows: list[tuple[str, ...]] = [("", "loss", "step", "peak memory", "first step")]
        for name, side in sides.items():
            if side:
                times = duration(side.step_ms), size(side.peak_bytes), duration(side.first_ms)
                rows.append((name, f"{side.loss:.6g}", *times))
            else:
                rows.append((name, "-", "-", "out of memory", "-"))
        parts = [table(rows)]
        if self.stock and self.patched:
            speed, gap = self.stock.step_ms / self.patched.step_ms, abs(self.patched.loss - self.stock.loss)
            gradients = (
                "" if self.gradient_error is None else f", and the gradients by {self.gradient_error:.1e} of their norm"
            )
            parts.append(f"Patched is {speed:.2f} times as fast. The loss differs by {gap:.1e}{gradients}.")
        for name, side in sides.items():
            if side:
                longest = [("", duration(ms), f"{count}x", key[:80]) for key, count, ms in side.profile[:_SHOWN]]
                total = duration(sum(row[2] for row in side.profile))
                parts.append(f"Where the {name} step's {total} of work goes:\n{table(longest)}")
        return "\n\n".join(parts)


def _own_loss(model: Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        outputs = model(**batch)
    else:
        outputs = model(*batch) if isinstance(batch, tuple | list) else model(batch)
    return outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", outputs)


class _Step:
    def __init__(self, model: Module, batch: Any, loss: LossOf) -> None:
        self.model, self.batch, self.loss = model, batch, loss
        self.gpus = sorted({weight.device.index for weight in model.parameters() if weight.is_cuda})

    def __call__(self) -> Tensor:
        self.model.zero_grad()
        torch.clear_autocast_cache()  # in the caller's block, later steps would get the weights' casts for nothing
        loss = self.loss(self.model, self.batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"a tensor of {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(
                f"popcorn.compare: the loss must be a tensor of one number, got {got}; "
                "put labels in the batch, or pass loss=lambda model, batch: ..."
            )
        if loss.requires_grad:
            loss.backward()
        return loss.detach()

    def milliseconds(self) -> float:
        start = self._now()
        self()
        return (self._now() - start) * 1e3

    def _now(self) -> float:
        for gpu in self.gpus:
            torch.cuda.synchronize(gpu)
        return time.perf_counter()


def _measure(step: _Step, steps: int) -> tuple[Side | None, dict[str, Tensor]]:
    """Also returns the gradients, on the CPU so that they don't count towards the other side's memory."""
    with _state_kept(step), contextlib.suppress(torch.OutOfMemoryError):
        first, *_ = [step.milliseconds() for _ in range(1 + _WARM_UP)]
        for gpu in step.gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        took = statistics.median(step.milliseconds() for _ in range(steps))
        peak = sum(map(torch.cuda.max_memory_allocated, step.gpus)) if step.gpus else None
        rows = profile(step)
        step.model.eval()  # dropout draws other numbers when padding is dropped
        loss, weights = float(step()), step.model.named_parameters()
        gradients = {name: weight.grad.cpu() for name, weight in weights if weight.grad is not None}
        return Side(loss, first, took, peak, rows.get("device") or rows["host"]), gradients
    return None, {}


@contextlib.contextmanager
def _state_kept(step: _Step) -> Iterator[None]:
    modes = [(module, module.training) for module in step.model.modules()]
    gradients = [(weight, weight.grad) for weight in step.model.parameters()]
    saved = step.model.state_dict(keep_vars=True)  # other buffers are caches, which their modules keep up themselves
    buffers = {name: buffer.to("cpu", copy=True) for name, buffer in step.model.named_buffers() if name in saved}
    try:
        with torch.random.fork_rng(step.gpus):
            yield
    finally:
        for module, training in modes:
            module.training = training
        for weight, gradient in gradients:
            weight.grad = gradient
        with torch.no_grad():
            for name, value in buffers.items():
                step.model.get_buffer(name).copy_(value)


def _error(got: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> float | None:
    if not (got and expected):
        return None
    zero = torch.zeros(())
    pairs = ((got.get(name, zero).float(), expected.get(name, zero).float()) for name in {*got, *expected})
    gaps, norms = zip(*((float((x - y).norm()), float(y.norm())) for x, y in pairs), strict=True)
    return math.hypot(*gaps) / (math.hypot(*norms) or 1)


def compare(model: Module, batch: Any, *, loss: LossOf | None = None, steps: int = 5) -> Comparison:
    """Run forward and backward on your own batch, stock and patched. Print the result to see them side by side.

    batch: a dict of keywords, a tuple of arguments or one argument, on the model's device.
    loss: `loss(model, batch)` runs the model and returns its loss; by default the model must return one.
    steps: how many are timed, after five that warm up.

    A model that is patched is compared as it is. The model, its gradients and the random state are left as they were.
    """
    modules = modules_of("compare", model).values()
    if not isinstance(steps, int) or steps < 1:
        raise ValueError(f"popcorn.compare: steps must be at least 1, got {steps!r}")
    step = _Step(model, batch, loss or _own_loss)
    with suspended(modules):
        stock, expected = _measure(step, steps)
    with contextlib.ExitStack() as stack:
        if not any(map(swap_of, modules)):
            stack.callback(unpatch, model)
            patch(model)
        patched, got = _measure(step, steps)
    return Comparison(stock, patched, _error(got, expected))
