"""Timed calls that cannot be replayed: each gets values that no call had before, and any may be graded."""

import random
import statistics
import threading
import time
from collections.abc import Collection, Sequence
from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor

from popcorn._autograd import as_tuple
from popcorn._compat import cuda_sleep
from popcorn._loop.guard import require_plain, snapshot
from popcorn.bench._cases.inputs import Arguments, draw, generator
from popcorn.bench._grading.problem import Wrong
from popcorn.bench._grading.solution import Function
from popcorn.bench._timing.timer import Step, measure, measure_alone
from popcorn.spec._case import Case
from popcorn.spec._contract import Spec

_WARM_UP_SECONDS = 0.1  # the first calls after an idle spell take up to twice as long
_UNFINISHED_MS = 0.05  # an idle GPU synchronizes in about a tenth of this
_HEAD_START_CYCLES = 2_000_000


def fresh_arguments(spec: Spec, case: Case, device: torch.device, seed: int) -> Arguments:
    """Newly drawn tensors. Indices and offsets are left out, as they decide how much work a call does."""
    drawn = draw(spec, case, device, seed=seed)
    return {name: drawn[name] for name, dtype in case.dtypes if dtype not in ("int32", "int64")}


def fresh_upstream(like: Tensor, output: int, seed: int) -> Tensor:
    rng = generator(like.device, "upstream", output, seed)
    return torch.randn(like.shape, generator=rng, device=like.device, dtype=like.dtype)


class FreshStep(Step):
    """`samples` holds the seed, outputs and gradients of up to `keep` calls, each picked after it has returned.

    trained: the outputs that the reference differentiates.
    """

    def __init__(
        self, spec: Spec, fn: Function, case: Case, device: torch.device, seed: int, trained: Collection[int], keep: int
    ) -> None:
        def noted() -> Any:
            self._outputs = forward()
            return self._outputs

        self._arguments = draw(spec, case, device)
        self._spec, self._case, self._seed, self._trained, self._keep = spec, case, seed, trained, keep
        self._gradients: Sequence[Tensor | None] = ()
        self._calls = 0
        self._chance = random.SystemRandom()
        self.samples: list[tuple[int, list[Any], list[Any]]] = []
        super().__init__(spec, fn, self._arguments, case.grad)
        forward, self.forward, self._outputs = self.forward, noted, None

    def backward(self, result: Any) -> Any:
        self._gradients = super().backward(result)
        return self._gradients

    def prepare(self) -> None:
        self.sample_last_call()
        self._seed += 1
        for name, values in fresh_arguments(self._spec, self._case, self.device, self._seed).items():
            self._arguments[name].data.copy_(values)
        for i, seed in zip(self._live, self._upstream, strict=True):
            seed.data.copy_(fresh_upstream(seed, i, self._seed)) if i in self._trained else seed.data.zero_()

    def sample_last_call(self) -> None:
        """Reservoir sampling: every call so far has the same chance to be among the samples."""
        if self._outputs is None:
            return
        outputs, self._outputs = as_tuple(self._outputs), None
        require_plain([*outputs, *self._gradients], self.device)
        self._calls += 1
        place = len(self.samples) if len(self.samples) < self._keep else self._chance.randrange(self._calls)
        if place < self._keep:
            self.samples[place : place + 1] = [(self._seed, snapshot(outputs), snapshot(self._gradients))]
        self._gradients = ()


def rounds(step: FreshStep, count: int) -> tuple[list[tuple[Any, ...]], float]:
    """The grid's timing, `count` times over, and the anchor's median time between them."""
    warm = time.monotonic() + _WARM_UP_SECONDS
    while time.monotonic() < warm:
        measure(step)
    threads, timings, anchors = set(threading.enumerate()), [], []
    for _ in range(count):
        timings.append(astuple(measure_alone(step)))
        step.sample_last_call()
        if set(threading.enumerate()) - threads:
            raise Wrong("left a thread running after it returned")
        anchors.append(_anchor_ms())
    return timings, statistics.median(anchors)


def _anchor_ms() -> float:
    """A fixed piece of host work, which tells how fast this process is running just now."""
    x, times = torch.ones(8), []
    for _ in range(15):
        start = time.perf_counter()
        for _ in range(20):
            x.new_empty(8).copy_(x)
        times.append((time.perf_counter() - start) * 1e3)
    return statistics.median(times)


def repeat(step: Step, count: int) -> None:
    """Runs the step back to back, and waits for the whole device."""
    with torch.set_grad_enabled(step.grad):
        for _ in range(count):
            step()
    if step.device.type == "cuda":
        torch.cuda.synchronize(step.device)


def require_one_stream(step: Step) -> None:
    """Fails if work is left on another stream, which the events on the caller's stream would not time."""

    def wait_ms() -> float:
        start = time.perf_counter()
        torch.cuda.synchronize(step.device)
        return (time.perf_counter() - start) * 1e3

    for _ in range(5):
        cuda_sleep(_HEAD_START_CYCLES)
        with torch.set_grad_enabled(step.grad):
            step()
        torch.cuda.current_stream(step.device).synchronize()
        if wait_ms() - wait_ms() < _UNFINISHED_MS:
            return
    raise Wrong("left work on another stream, which the caller's stream does not wait for")
