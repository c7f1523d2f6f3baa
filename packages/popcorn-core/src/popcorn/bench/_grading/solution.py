"""What the reference makes of one set of arguments, and how far from that a right kernel may be."""

import contextlib
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from popcorn._autograd import as_tuple
from popcorn.bench._cases.inputs import Arguments, Layout, generator
from popcorn.bench._grading.float8 import Float8Answer, comparable
from popcorn.bench._grading.host import is_small_loop, on_host
from popcorn.bench._grading.rule import FLOAT8_SUMS, Answer, roundoff
from popcorn.spec._annotations import FLOAT8S
from popcorn.spec._binding import differentiable
from popcorn.spec._contract import Spec

Function = Callable[..., Any]  # takes every argument of the op, by position
Key = int | str  # an output by its index, or a gradient by the name of its input
Results = dict[Key, Tensor]

_JITTER = 2.0**-22  # the error that float32 arithmetic puts on any input
_FEW_ELEMENTS, _SMALL_PROBLEM = 32, 2**18
_OUTPUT_DTYPES: dict[Hashable, list[torch.dtype | None]] = {}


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


def outputs_of(spec: Spec, fn: Function, arguments: Arguments) -> tuple[Any, ...]:
    """The function's results, then copies of the tensors that it updates. The reference updates copies."""
    if fn is spec.reference:
        arguments = arguments | {name: arguments[name].detach().clone() for name in spec.updates}
    return *as_tuple(fn(*arguments.values())), *(arguments[name].detach().clone() for name in spec.updates)


def shares_memory(a: Tensor, b: Tensor) -> bool:
    return bool(a.numel() and b.numel()) and a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def _residuals_rounded_to(dtype: torch.dtype) -> Any:
    """Rounds saved float32 tensors to `dtype`'s precision, as kernels do. That shows where gradient terms cancel."""
    step = int(2 * roundoff(dtype) * 2**23)  # in float32 ulps: only the mantissa is rounded, so nothing overflows
    if not step:
        return contextlib.nullcontext()

    def rounded(saved: Tensor) -> Tensor:
        if saved.dtype != torch.float32:
            return saved
        return (saved.view(torch.int32) + step // 2).bitwise_and_(-step).view(torch.float32)

    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, rounded)


class Solution:
    """The float64 answers. They start with a part of their allowance, which most results fit; `refine` adds the rest.

    uniform: each upstream gradient is one number, as in `.sum().backward()`.
    trained: the outputs that get an upstream gradient, if not all.
    scales: factors for some of the answers.
    upstream: the upstream gradient of some outputs, in place of a drawn one.
    """

    def __init__(
        self,
        spec: Spec,
        arguments: Mapping[str, Any],
        grad: bool,
        autocast: torch.dtype | None = None,
        uniform: bool = False,
        trained: Collection[int] | None = None,
        scales: Mapping[Key, float] | None = None,
        upstream: Mapping[int, Tensor] | None = None,
    ) -> None:
        self.spec, self.autocast, self._scales = spec, autocast, scales or {}
        self.arguments = {k: v.detach() if isinstance(v, Tensor) else v for k, v in arguments.items()}
        self.tensors = [name for name in spec.tensors if arguments[name] is not None]
        self.trainable = list(differentiable(spec, arguments)) if grad else []
        self.device = self.arguments[self.tensors[0]].device
        tied = [name for name in self.tensors if spec.tensors[name].type.tied]
        self._dtype = self.arguments[(tied or self.tensors)[0]].dtype
        self._unit = roundoff(self._dtype, *[autocast] if autocast and spec.flops else [])
        self._unit = max(self._unit, FLOAT8_SUMS if spec.float8 and spec.flops else 0)
        self._rng = generator(self.device, "problem")
        self._suits_host = self.device.type == "cuda" and is_small_loop(spec, self.arguments)
        self._dtypes = self._output_dtypes()
        self._refined = False
        self.output_count = len(self._dtypes)
        self.updated = dict(enumerate(spec.updates, self.output_count - len(spec.updates)))  # as further outputs
        self.unwritten: Results = {}  # the entries of each that the reference leaves as they are
        self.upstream = dict(upstream or {})
        self.answers: dict[Key, Answer] = {}
        self.passed_on: set[Key] = set()  # results that alias an input or upstream gradient in the reference too
        self._solve(uniform, trained)

    def call(self, fn: Function, arguments: Arguments, autocast: torch.dtype | None) -> tuple[Any, ...]:
        precision: Any = torch.autocast(self.device.type, autocast) if autocast else contextlib.nullcontext()
        if self._suits_host and fn is self.spec.reference and arguments[self.tensors[0]].dtype == torch.float64:
            fn = on_host(fn, self.device)
        with torch.set_grad_enabled(bool(self.trainable)), precision:
            return outputs_of(self.spec, fn, arguments)

    def _output_dtypes(self) -> list[torch.dtype | None]:
        """The reference's output dtypes, cached for each kind of call, as a reference may be slow."""
        kinds = [(x.dtype, not x.numel()) if isinstance(x, Tensor) else repr(x) for x in self.arguments.values()]
        key = self.spec, self.device.type, self.autocast, *kinds
        if key not in _OUTPUT_DTYPES:
            if len(_OUTPUT_DTYPES) > 4096:
                _OUTPUT_DTYPES.clear()
            outputs = self.call(self.spec.reference, self.arguments, self.autocast)
            _OUTPUT_DTYPES[key] = [y if y is None else y.dtype for y in outputs]
        return _OUTPUT_DTYPES[key]

    def _leaves(self, convert: Layout) -> Arguments:
        arguments = dict(self.arguments)
        for name in self.tensors:
            if arguments[name].is_floating_point():
                arguments[name] = convert(arguments[name]).detach().requires_grad_(name in self.trainable)
        return arguments

    def _results(self, outputs: Sequence[Any], arguments: Arguments, convert: Layout) -> Results:
        upstream = {i: convert(seed).to(outputs[i].dtype) for i, seed in self.upstream.items()}
        results: Results = {i: y.detach() for i, y in enumerate(outputs) if y is not None}
        results.update(gradients(outputs, upstream, {name: arguments[name] for name in self.trainable}).items())
        given = [*upstream.values(), *(arguments[name] for name in self.tensors)]
        self.passed_on |= {key for key, y in results.items() if any(shares_memory(y, x) for x in given)}
        return results | {key: results[key].double() * scale for key, scale in self._scales.items()}

    def _solve(self, uniform: bool, trained: Collection[int] | None) -> None:
        arguments = self._leaves(Tensor.double)
        outputs = self.call(self.spec.reference, arguments, None)
        for i, dtype in enumerate(self._dtypes):
            if dtype and outputs[i].requires_grad and i not in self.upstream and (trained is None or i in trained):
                shape = outputs[i].shape
                seed = torch.randn(() if uniform else shape, generator=self._rng, device=self.device, dtype=dtype)
                # A scalar upstream gradient is kept away from 0 and 1, so that a kernel which ignores it is caught.
                self.upstream[i] = (1.5 + seed.abs().clamp_max(1) if seed.ndim == 0 else seed).expand(shape)
        truth = self._results(outputs, arguments, Tensor.double)
        self.unwritten = {i: outputs[i] == arguments[name] for i, name in self.updated.items()}
        del outputs, arguments
        for key in list(truth):
            dtype = self.arguments[key].dtype if isinstance(key, str) else self._dtypes[key]
            assert dtype
            if dtype in FLOAT8S:
                self.answers[key] = Float8Answer(truth.pop(key), dtype)
            else:
                self.answers[key] = Answer(truth.pop(key), dtype, self._unit, is_gradient=isinstance(key, str))

    def _moved(self, jitter: float, seed: int = 0) -> Results:
        """The float64 results for inputs that are each a relative `jitter` off, in directions that `seed` picks."""
        rng = generator(self.device, "jitter", seed)

        def convert(x: Tensor) -> Tensor:
            noise = torch.randn(x.shape, generator=rng, device=x.device, dtype=torch.float32)
            return noise.double().mul_(jitter).add_(1).mul_(comparable(x))

        arguments = self._leaves(convert)
        return self._results(self.call(self.spec.reference, arguments, None), arguments, convert)

    def _narrow(self) -> Results:
        """The reference's results in the call's own dtypes."""
        # Matrix units round their operands to 16 bits, so the reference's error is taken with that too.
        autocast = self.autocast or (self._dtype if self.spec.flops and self._dtype.itemsize == 2 else None)
        arguments = self._leaves(lambda x: x)
        with _residuals_rounded_to(self._dtype):
            outputs = self.call(self.spec.reference, arguments, autocast)
        rounded = [y if y is None else y.to(dtype) for y, dtype in zip(outputs, self._dtypes, strict=True)]
        return self._results(rounded, arguments, lambda x: x)

    def refine(self) -> bool:
        """Grant the errors that even the reference makes. Returns False if that was done already."""
        if self._refined:
            return False
        zero = torch.zeros((), dtype=torch.float64, device=self.device)
        inputs = [x for name in self.tensors if (x := self.arguments[name]).is_floating_point() and x.numel()]
        peak = torch.stack([zero, *(comparable(x).nan_to_num(0, 0, 0).abs().max().double() for x in inputs)]).max()
        upstream = sum((seed.double().square().mean().sqrt() for seed in self.upstream.values() if seed.numel()), zero)
        # Compute both estimates before allowing either, so that a retry after running out of memory adds none twice.
        # Inputs that an op rounds to 8 bits are not moved: many lie on a tie, and would jump by a whole step.
        jitter = 0 if self.spec.float8 == "inputs" else self._unit
        narrow, moved = self._narrow(), self._moved(min(_JITTER, jitter / 64))
        self._refined = True
        for key, answer in self.answers.items():
            answer.excuse_overflow(narrow[key])
            answer.allow(narrow.pop(key))
            answer.allow(moved.pop(key), random=True)
            terms, unit = (upstream, answer.unit) if isinstance(key, str) else (peak, min(_JITTER, answer.unit))
            answer.allow_cancellation(terms, unit)
        # Results with few elements get more samples of the noise, as a single one can be small by luck.
        few = [key for key, answer in self.answers.items() if answer.shape.numel() < _FEW_ELEMENTS]
        if few and jitter and sum(self.arguments[name].numel() for name in self.tensors) <= _SMALL_PROBLEM:
            for seed in (1, 2, 3):
                moved = self._moved(jitter / 8, seed)
                for key in few:
                    self.answers[key].allow(moved[key], random=True)
        return True

    def is_near_a_jump(self) -> bool:
        """Whether moving the inputs by a rounding changes a result far more than its slope accounts for."""
        if self.spec.float8:  # such an op says how it breaks ties
            return False
        nudged = self._moved(self._unit / 1024)
        for sign in (1, -1):
            for key, moved in self._moved(sign * self._unit).items():
                if self.answers[key].jumps(moved, nudged[key], 1024 * sign):
                    return True
        return False
