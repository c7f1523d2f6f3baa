"""One set of arguments with its float64 answers, against which any function can be run."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from popcorn.bench._grading import Answer, roundoff
from popcorn.bench._inputs import Arguments, Layout, as_given, generator
from popcorn.spec._binding import differentiable
from popcorn.spec._case import dtype_name
from popcorn.spec._contract import Spec

Function = Callable[..., Any]  # takes every argument of the op, by position

_JITTER = 2.0**-22  # the error that float32 arithmetic puts on any input
_FEW_ELEMENTS, _SMALL_PROBLEM = 32, 2**18
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Wrong(Exception):
    """The function broke the contract; the message says how."""


@dataclass
class Run:
    """A forward pass and what it ran on."""

    arguments: Arguments
    outputs: tuple[Any, ...]


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def gradients(
    outputs: Sequence[Any], upstream: Mapping[int, Tensor], inputs: Mapping[str, Tensor], retain: bool = False
) -> dict[str, Tensor]:
    """The gradient of each input, with zeros for those that get none."""
    live = [i for i in upstream if outputs[i].requires_grad]
    found: Sequence[Tensor | None] = [None] * len(inputs)
    if live and inputs:
        roots, seeds = [outputs[i] for i in live], [upstream[i] for i in live]
        found = torch.autograd.grad(roots, [*inputs.values()], seeds, retain_graph=retain, allow_unused=True)
    return {name: torch.zeros_like(x) if g is None else g for (name, x), g in zip(inputs.items(), found, strict=True)}


def _same_bits(a: Tensor, b: Tensor) -> Tensor:
    bits = _INTEGERS[a.element_size()]
    return (a.detach().view(bits) == b.view(bits)).all()


def _residuals_rounded_to(dtype: torch.dtype) -> Any:
    """Kernels keep rounded values for the backward pass, which shows wherever a gradient's terms cancel."""
    step = int(2 * roundoff(dtype) * 2**23)  # in units of float32's last place; its range is kept
    if not step:
        return contextlib.nullcontext()

    def rounded(saved: Tensor) -> Tensor:
        if saved.dtype != torch.float32:
            return saved
        return (saved.view(torch.int32) + step // 2).bitwise_and_(-step).view(torch.float32)

    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, rounded)


class Problem:
    """`uniform` makes each upstream gradient one number, as `.sum().backward()` does."""

    def __init__(
        self,
        spec: Spec,
        arguments: Mapping[str, Any],
        grad: bool,
        autocast: torch.dtype | None = None,
        uniform: bool = False,
    ) -> None:
        self.spec, self.autocast = spec, autocast
        self.arguments = {k: v.detach() if isinstance(v, Tensor) else v for k, v in arguments.items()}
        self.tensors = [name for name in spec.tensors if arguments[name] is not None]
        self.trainable = list(differentiable(spec, arguments)) if grad else []
        self.device = self.arguments[self.tensors[0]].device
        self._rng = generator(self.device, "problem")
        self.upstream: dict[int, Tensor] = {}
        self.answers: dict[int | str, Answer] = {}  # outputs by index, gradients by name
        self._solve(uniform)

    def _precision(self, dtype: torch.dtype | None) -> Any:
        return torch.autocast(self.device.type, dtype) if dtype else contextlib.nullcontext()

    def _forward(self, fn: Function, arguments: Arguments, autocast: torch.dtype | None) -> tuple[Any, ...]:
        with torch.set_grad_enabled(bool(self.trainable)), self._precision(autocast):
            return as_tuple(fn(*arguments.values()))

    def _leaves(self, convert: Layout) -> Arguments:
        arguments = dict(self.arguments)
        for name in self.tensors:
            if arguments[name].is_floating_point():
                arguments[name] = convert(arguments[name]).detach().requires_grad_(name in self.trainable)
        return arguments

    def _results(self, outputs: Sequence[Any], arguments: Arguments, convert: Layout) -> dict[int | str, Tensor]:
        upstream = {i: convert(seed).to(outputs[i].dtype) for i, seed in self.upstream.items()}
        results: dict[int | str, Tensor] = {i: y.detach() for i, y in enumerate(outputs) if y is not None}
        results.update(gradients(outputs, upstream, {name: arguments[name] for name in self.trainable}).items())
        return results

    def _in_float64(self, jitter: float) -> dict[int | str, Tensor]:
        def convert(x: Tensor) -> Tensor:
            if not jitter:
                return x.double()
            noise = torch.randn(x.shape, generator=self._rng, device=x.device, dtype=torch.float32)
            return noise.double().mul_(jitter).add_(1).mul_(x)

        arguments = self._leaves(convert)
        return self._results(self._forward(self.spec.reference, arguments, None), arguments, convert)

    def _solve(self, uniform: bool) -> None:
        floats = [self.arguments[name].dtype for name in self.tensors if self.spec.tensors[name].type.tied]
        dtype = floats[0] if floats else self.arguments[self.tensors[0]].dtype
        arguments = self._leaves(lambda x: x)
        with _residuals_rounded_to(dtype):
            outputs = self._forward(self.spec.reference, arguments, self.autocast)
        self.output_count = len(outputs)
        for i, y in enumerate(outputs):
            if y is not None and y.requires_grad:
                seed = torch.randn(() if uniform else y.shape, generator=self._rng, device=y.device, dtype=y.dtype)
                # Never near 0 or 1, so that a kernel which ignores a scalar upstream gradient is caught.
                self.upstream[i] = (1.5 + seed.abs().clamp_max(1) if seed.ndim == 0 else seed).expand(y.shape)
        y = None
        if self.spec.flops and dtype.itemsize == 2 and not self.autocast:
            # Matrix units round their operands to 16 bits, so the reference's error is taken with that too.
            dtypes = [y if y is None else y.dtype for y in outputs]
            del outputs
            with _residuals_rounded_to(dtype):
                outputs = self._forward(self.spec.reference, arguments, dtype)
            outputs = tuple(y if y is None else y.to(wanted) for y, wanted in zip(outputs, dtypes, strict=True))
        narrow = self._results(outputs, arguments, lambda x: x)
        del outputs

        unit = roundoff(dtype, *[self.autocast] if self.autocast and self.spec.flops else [])
        sizes = [seed.double().square().mean().sqrt() for seed in self.upstream.values() if seed.numel()]
        upstream_rms = sum(sizes, torch.zeros((), dtype=torch.float64, device=self.device))
        truth = self._in_float64(0)
        for key in list(truth):
            marker = upstream_rms if isinstance(key, str) else None
            self.answers[key] = Answer.of(truth.pop(key), narrow.pop(key), unit, marker)
        for key, moved in self._in_float64(min(_JITTER, unit / 64)).items():
            self.answers[key].allow(moved, random=True)
        # In a result of few elements, the reference's error and the result itself can both be small by luck.
        few = [key for key, answer in self.answers.items() if answer.shape.numel() < _FEW_ELEMENTS]
        if few and sum(self.arguments[name].numel() for name in self.tensors) <= _SMALL_PROBLEM:
            for _ in range(3):
                moved_results = self._in_float64(unit / 8)
                for key in few:
                    self.answers[key].allow(moved_results[key], random=True)

    def _poison_free_memory(self) -> None:
        """Leave NaN in the blocks that the next results are likely to be given."""
        floats = [a for a in self.answers.values() if a.dtype.is_floating_point]
        copies = 4 if sum(a.shape.numel() for a in floats) <= 2**24 else 1
        blocks = [torch.full(a.shape, torch.nan, dtype=a.dtype, device=self.device) for a in floats * copies]
        del blocks

    def copies(
        self, layouts: Mapping[str, Layout] | None = None, trainable: Collection[str] | None = None
    ) -> Arguments:
        """Arguments of the function's own, so that nothing it does can reach the answers."""
        arguments = dict(self.arguments)
        for name in self.tensors:
            copy = (layouts or {}).get(name, as_given)(arguments[name])
            arguments[name] = copy.detach().requires_grad_(name in (self.trainable if trainable is None else trainable))
        return arguments

    def forward(self, fn: Function, arguments: Arguments) -> Run:
        self._poison_free_memory()
        outputs = self._forward(fn, arguments, self.autocast)
        if len(outputs) != self.output_count:
            raise Wrong(f"returned {len(outputs)} results, not {self.output_count}")
        for i, y in enumerate(outputs):
            if i not in self.answers and y is not None:
                raise Wrong(f"output {i} must be None, got {type(y).__name__}")
        return Run(arguments, outputs)

    def grade_forward(self, run: Run) -> float:
        return self._grade({i: y for i, y in enumerate(run.outputs) if i in self.answers}, run, {})

    def grade_backward(self, run: Run, layout: Layout = Tensor.contiguous, retain: bool = False) -> float:
        if not self.trainable:
            return 0.0
        inputs = {name: run.arguments[name] for name in self.tensors if run.arguments[name].requires_grad}
        upstream = {i: layout(as_given(seed)) for i, seed in self.upstream.items()}
        self._poison_free_memory()
        found = gradients(run.outputs, upstream, inputs, retain)
        for name in set(found) - set(self.trainable):
            if found.pop(name).any():
                raise Wrong(f"gave a gradient to {name}, which is a constant")
        kept = {i: y for i, y in enumerate(run.outputs) if i in self.answers}  # backward must leave these alone
        return self._grade({**found, **kept}, run, upstream)

    def attempt(self, fn: Function, arguments: Arguments | None = None, upstream: Layout = Tensor.contiguous) -> float:
        """Run and grade `fn`. Returns its worst error as a share of what is allowed, or raises Wrong."""
        run = self.forward(fn, arguments or self.copies())
        return max(self.grade_forward(run), self.grade_backward(run, upstream))

    def _grade(self, results: Mapping[Any, Any], run: Run, upstream: Mapping[int, Tensor]) -> float:
        for key, result in results.items():
            answer, label = self.answers[key], _label(key, self.output_count)
            if type(result) not in (Tensor, torch.nn.Parameter) or result.device != self.device:
                raise Wrong(f"{label} is not a plain tensor on {self.device}: {type(result).__name__}")
            if result.shape != answer.shape or result.dtype != answer.dtype:
                found, wanted = (f"{dtype_name(x.dtype)} {tuple(x.shape)}" for x in (result, answer))
                raise Wrong(f"{label} is {found}, not {wanted}")
        untouched = {
            f"the input {name}": _same_bits(run.arguments[name], self.arguments[name]) for name in self.tensors
        }
        untouched |= {f"upstream gradient {i}": _same_bits(seed, self.upstream[i]) for i, seed in upstream.items()}
        measures = [self.answers[key].measure(result.detach()) for key, result in results.items()]
        numbers = torch.cat([torch.stack([*untouched.values()]).double(), *measures]).tolist()
        for what, same in zip(untouched, numbers, strict=False):
            if not same:
                raise Wrong(f"overwrote {what}")
        worst = 0.0
        for n, (key, result) in enumerate(results.items()):
            own = numbers[len(untouched) + 4 * n :][:4]
            if fault := self.answers[key].describe(result.detach(), own):
                raise Wrong(f"{_label(key, self.output_count)} {fault}")
            worst = max(worst, *own)
        return worst


def _label(key: int | str, outputs: int) -> str:
    return f"the gradient of {key}" if isinstance(key, str) else f"output {key}" if outputs > 1 else "the output"
