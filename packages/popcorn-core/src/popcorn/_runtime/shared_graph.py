"""A differentiable function of tensors as CUDA graphs that keep nothing from one call to the next.

A call copies all its inputs in, weights too, and its results out. The backward pass replays the forward pass again
before its own graph. So calls may come in any order, and one graph serves every layer of a kind.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from popcorn._autograd import direct_apply
from popcorn._compat import are_functorch_transforms_active, foreach_copy_, len_torch_dispatch_stack
from popcorn._runtime.graphs import Pool, generator_of

Function = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class Arena(Pool):
    """A pool with buffers for its graphs' inputs and results."""

    def __init__(self) -> None:
        super().__init__()
        self.lock = threading.RLock()
        self._buffers: dict[Hashable, Tensor] = {}

    def like(self, role: str, tensors: Sequence[Tensor | None]) -> list[Any]:
        return [x if x is None else self._like((role, slot), x) for slot, x in enumerate(tensors)]

    def _like(self, name: Hashable, x: Tensor) -> Tensor:
        size = 1 << max(x.numel() - 1, 0).bit_length()  # so that nearby lengths share a buffer
        if (key := (name, x.dtype, size)) not in self._buffers:
            self._buffers[key] = x.new_zeros(size)
        return self._buffers[key][: x.numel()].view(x.shape)


class _Buffers:
    """Tensors at fixed addresses, or None. Many of one dtype are copied in one launch, which is slower for a few."""

    def __init__(self, tensors: Sequence[Tensor | None]) -> None:
        self.tensors: Sequence[Any] = tensors
        places: dict[torch.dtype, list[int]] = {}
        for place, x in enumerate(tensors):
            if x is not None:
                places.setdefault(x.dtype, []).append(place)
        self._singles = [place for group in places.values() if len(group) <= 2 for place in group]
        self._groups: list[tuple[list[int], list[Any]]] = [
            (group, [self.tensors[place] for place in group]) for group in places.values() if len(group) > 2
        ]

    def write(self, values: Sequence[Any]) -> None:
        for place in self._singles:
            self.tensors[place].copy_(values[place])
        for places, own in self._groups:
            foreach_copy_(own, [values[place] for place in places])

    def read(self) -> list[Any]:
        copies: list[Any] = [None] * len(self.tensors)
        for place in self._singles:
            copies[place] = self.tensors[place].clone()
        for places, own in self._groups:
            made = [torch.empty_like(x) for x in own]
            foreach_copy_(made, own)
            for place, copy in zip(places, made, strict=True):
                copies[place] = copy
        return copies


class SharedGraph:
    """`function` for tensors like `example`. Its first `trained` outputs are expected to get gradients.

    `wanted` says which inputs may need one. Other backward passes, such as second derivatives, run `function` itself.
    """

    def __init__(self, function: Function, example: Sequence[Tensor], wanted: Sequence[bool], trained: int) -> None:
        self._function, self._wanted, self._trained = function, wanted, trained
        self._example, self._device = example, example[0].device
        self._draws = True

    def rehearse(self, arena: Arena) -> None:
        """Runs both passes as usual, which compiles their kernels and shows the shapes of their results."""
        inputs = arena.like("input", self._example)
        self._arena, self._inputs = arena, _Buffers(inputs)
        with torch.no_grad():
            self._inputs.write(self._example)
        with self._drawing_from(before := self._generator_state()), torch.autograd.set_multithreading_enabled(False):
            leaves = self._leaves()
            outputs = self._function(leaves)
            seeds = arena.like("seed", outputs[: self._trained])
            grads = _gradients(outputs[: self._trained], seeds, leaves, self._wanted)
            draws = not torch.equal(before, self._generator_state())
        self._draws, self._seeds = draws, _Buffers(seeds)
        self._outputs, self._grads = _Buffers(arena.like("output", outputs)), _Buffers(arena.like("gradient", grads))

    def capture(self) -> float:
        """The milliseconds that the host takes to launch both passes without a graph."""
        kept: dict[str, Any] = {}
        seconds: list[float] = []

        def forward() -> None:
            start = time.perf_counter()
            with torch.enable_grad():
                kept["leaves"] = self._leaves()
                kept["outputs"] = self._function(kept["leaves"])
            with torch.no_grad():
                self._outputs.write(kept["outputs"])
            seconds.append(time.perf_counter() - start)

        def backward() -> None:
            start = time.perf_counter()
            outputs = kept.pop("outputs")[: self._trained]
            self._grads.write(_gradients(outputs, self._seeds.tensors, kept.pop("leaves"), self._wanted))
            seconds.append(time.perf_counter() - start)

        with torch.autograd.set_multithreading_enabled(False):
            self._forward, self._backward = self._arena.capture(forward), self._arena.capture(backward)
        self._example = ()
        return 1e3 * sum(seconds)

    def device_ms(self) -> float:
        """Of the replays for both passes. It waits for the device."""
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(3)]
        with self._drawing_from(self._generator_state()):
            self._forward.replay()  # a graph's first replay uploads it
            self._backward.replay()
            for mark, graph in zip(marks, (self._forward, self._backward, None), strict=True):
                mark.record()
                if graph:
                    graph.replay()
        marks[2].synchronize()
        return 2 * marks[0].elapsed_time(marks[1]) + marks[1].elapsed_time(marks[2])

    def __call__(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return _apply(self, *tensors)

    def forward(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Tensor | None]:
        """The outputs, and the state of the generator if they depend on it."""
        with self._arena.lock:
            state = self._generator_state() if self._draws else None
            self._inputs.write(tensors)
            self._forward.replay()
            return self._outputs.read(), state

    def backward(
        self, tensors: Sequence[Tensor], state: Tensor | None, grads: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        given = [grad is not None for grad in grads]
        is_usual = all(given[: self._trained]) and not any(given[self._trained :])
        if not is_usual or torch.is_grad_enabled() or len_torch_dispatch_stack() or are_functorch_transforms_active():
            with self._drawing_from(state):
                return self._without_graphs(tensors, grads, wanted)
        with self._arena.lock:
            self._inputs.write(tensors)
            self._seeds.write(grads)
            if state is None:
                self._forward.replay()
            else:
                with self._drawing_from(state):
                    self._forward.replay()
            self._backward.replay()
            return self._grads.read()

    def _without_graphs(
        self, tensors: Sequence[Tensor], grads: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        is_recorded = torch.is_grad_enabled()
        with torch.enable_grad():
            # Aliases, as one input may have been computed from another, and that path is not this call's.
            inputs = [x.view_as(x) for x in tensors]
            given = zip(self._function(inputs), grads, strict=True)
            pairs = [(y, grad) for y, grad in given if grad is not None and y.requires_grad]
        return _gradients([y for y, _ in pairs], [grad for _, grad in pairs], inputs, wanted, is_recorded)

    def _leaves(self) -> list[Tensor]:
        return [x.detach().requires_grad_(w) for x, w in zip(self._inputs.tensors, self._wanted, strict=True)]

    def _generator_state(self) -> Tensor:
        return generator_of(self._device).get_state()

    @contextlib.contextmanager
    def _drawing_from(self, state: Tensor | None) -> Iterator[None]:
        """Dropout in the block draws what it did from `state`, and the generator is left as it was."""
        generator = generator_of(self._device)
        before = generator.get_state()
        generator.set_state(before if state is None else state)
        try:
            yield
        finally:
            generator.set_state(before)


def _gradients(
    outputs: Sequence[Tensor],
    seeds: Sequence[Tensor],
    inputs: Sequence[Tensor],
    wanted: Sequence[bool],
    create_graph: bool = False,
) -> list[Tensor | None]:
    trained = [x for x, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
    with torch.autocast(inputs[0].device.type, enabled=False):
        found = iter(torch.autograd.grad(outputs, trained, seeds, create_graph=create_graph, allow_unused=True))
    return [next(found) if is_wanted else None for is_wanted in wanted]


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: SharedGraph, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs, ctx.state = graph.forward(tensors)
        ctx.graph = graph
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.graph.backward(ctx.saved_tensors, ctx.state, grads, ctx.needs_input_grad[1:])


_apply = direct_apply(_Replayed)
