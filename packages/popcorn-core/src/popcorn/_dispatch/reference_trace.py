"""What a reference does at any length: whether a compiler can trace it, what it is made of, and what it returns."""

import functools
import itertools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from popcorn._autograd import as_tuple
from popcorn._compat import FakeTensorMode, TorchDispatchMode, enable_python_dispatcher
from popcorn._dispatch.metadata import autocast, draw, untraced
from popcorn.spec._case import Case
from popcorn.spec._contract import Spec
from popcorn.spec._rules import ask

# From the easiest for a compiler to the hardest.
POINTWISE = 0  # fuses into its neighbours
ROWWISE = 1  # fuses into a kernel or two
MIXED = 2  # has products, sorts, scans or convolutions, whose operands must exist in memory
UNTRACEABLE = 3  # loops over a length, or reads values on the host

_MOST_OPS = 400  # beyond this a reference is a long loop over one of the model's own dimensions
_MOST_SHIFTS = 2  # a reference that reads a sequence from more places than this is a convolution, written out
_MOST_JOINS = 5  # one that concatenates more often works in rounds, each of which reads all of the last
_FAR = 1 + 2**10 * 3 * 5 * 7  # a size times this has the same remainder by any usual block
_COUNTS = ("batch", "boundaries")  # of sequences; these stay small
_SHORT, _LONG = (2, 3, 5, 7, 11, 13), (3, 5, 7, 2, 13, 11)
# Beside views and the ops that PyTorch tags as pointwise.
_MOVES = re.compile(
    r"_to_copy|_unsafe_view|arange|cat|constant_pad_nd|copy_|flip|log_sigmoid_forward|scalar_tensor|stack"
    r"|(new_)?(empty|full|ones|zeros)(_like)?"
)
_REDUCES = re.compile(
    r"(_log)?_softmax|all|any|a?max|a?min|gather|index|linalg_vector_norm|logsumexp|mean|native_\w+_norm|sum|var(_mean)?"
)


@dataclass(frozen=True)
class ReferenceTrace:
    kind: int
    single: bool  # returns a tensor, not a tuple
    present: tuple[bool, ...]  # which of its results are not None
    # For an untraceable reference, each result's dtype and axes: a size, or the name of a dimension.
    results: tuple[tuple[torch.dtype, tuple[int | str, ...]], ...] = ()
    pinned: bool = False  # some axis is no dimension, so `results` hold only at the lengths that were asked about


def trace_of(spec: Spec, case: Case, device: torch.device, dtype: torch.dtype | None) -> ReferenceTrace:
    """For calls like `case`, with autocast to `dtype`."""
    case = Case(case.dims, case.dtypes, case.scalars)
    short, long = _resized(spec, case, _SHORT), _resized(spec, case, _LONG, stretch=True)
    found = _trace(spec, (short, long), device, dtype) or _trace(spec, (case, case), device, dtype)
    assert found  # at one set of lengths every axis is a plain size
    return found


@functools.lru_cache(maxsize=1024)
def _trace(
    spec: Spec, cases: tuple[Case, Case], device: torch.device, dtype: torch.dtype | None
) -> ReferenceTrace | None:
    with untraced(), torch.no_grad(), autocast(device, dtype):
        return _traced(spec, cases[1], device) or _sampled(spec, cases, device)


def _resized(spec: Spec, case: Case, sizes: tuple[int, ...], stretch: bool = False) -> Case:
    """A valid case with small, distinct lengths. With `stretch`, sequences span several of any block."""
    given = dict(case.dims)
    blocks = [size for name, size in case.dims if name in spec.scalars and 0 < size <= 1024]
    names = [name for name in given if name in spec.varying]
    wish = [
        size + 2 * max([64, *blocks]) * (stretch and name not in _COUNTS)
        for name, size in zip(names, itertools.cycle(sizes), strict=False)
    ]
    choices = [
        [size, 1, *(size + -size % block for block in blocks), *wish, given[name]]
        for name, size in zip(names, wish, strict=True)
    ]
    for found in sorted(itertools.product(*choices), key=lambda found: sum(map(int.__ne__, found, wish))):
        resized = case.resized(**dict(zip(names, found, strict=True)))
        if not spec.broken_rule(spec.facts(resized)):
            return resized
    return case


class _Untraceable(Exception):
    pass


class _Watch(TorchDispatchMode):
    """Classifies the ops that run, and stops at the first sign that the trace depends on values or lengths."""

    def __init__(self, shapes: ShapeEnv, far: Mapping[Any, int]) -> None:
        super().__init__()
        self.kind, self._shapes, self._far, self._ops, self._guards = POINTWISE, shapes, far, 0, 0
        self._shifts: set[str] = set()
        self._joins = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.check_guards()
        if func.namespace != "prim":
            self._ops += 1
            name = func.overloadpacket.__name__
            if self._ops > _MOST_OPS or name == "_local_scalar_dense":
                raise _Untraceable
            if not (torch.Tag.pointwise in func.tags or func.is_view or _MOVES.fullmatch(name)):
                self.kind = max(self.kind, ROWWISE if _REDUCES.fullmatch(name) else MIXED)
            if name == "slice" and len(args) > 2 and isinstance(args[0].shape[args[1]], torch.SymInt):
                self._shifts.add(str(args[2] or 0))
            self._joins += name == "cat"
            if len(self._shifts) > _MOST_SHIFTS or self._joins > _MOST_JOINS:
                self.kind = MIXED
        return func(*args, **(kwargs or {}))

    def check_guards(self) -> None:
        guards, self._guards = self._shapes.guards[self._guards :], len(self._shapes.guards)
        if not all(guard.expr.xreplace(self._far) for guard in guards):
            raise _Untraceable


def _traced(spec: Spec, case: Case, device: torch.device) -> ReferenceTrace | None:
    """Runs the reference on symbolic lengths."""
    shapes = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
    mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
    facts = spec.facts(case)
    names = [name for name, _ in case.dims if name in spec.varying]
    sizes = mode.from_tensor(torch.empty([facts[name] for name in names], device="meta"), static_shapes=False).shape
    far = {
        size.node.expr: facts[name] + 2 if name in _COUNTS else facts[name] * _FAR
        for name, size in zip(names, sizes, strict=True)
        if isinstance(size, torch.SymInt)
    }
    facts.update(zip(names, sizes, strict=True))
    try:
        facts.update((name, ask(formula, facts)) for name, formula in spec.derived.items())
        with enable_python_dispatcher(), mode:
            values = _values(spec, facts, lambda name, shape: torch.empty(shape, dtype=facts[name], device=device))
            with _Watch(shapes, far) as watch:
                result = spec.reference(*values)
        watch.check_guards()
    except Exception:  # fake tensors refuse in many ways; a real fault shows when the reference is sampled
        return None
    return ReferenceTrace(watch.kind, isinstance(result, Tensor), tuple(y is not None for y in as_tuple(result)))


def _values(spec: Spec, facts: Mapping[str, Any], make: Callable[[str, tuple[Any, ...]], Tensor]) -> list[Any]:
    def tensor(name: str) -> Tensor:
        param = spec.tensors[name]
        axes = [eval(axis.formula, {"__builtins__": {}}, facts) for axis in param.axes]
        return make(name, (facts[spec.rows], *axes) if param.leading else tuple(axes))

    return [tensor(p.name) if p.name in spec.tensors and facts[p.name] else facts[p.name] for p in spec.params]


def _sampled(spec: Spec, cases: tuple[Case, Case], device: torch.device) -> ReferenceTrace | None:
    """Runs the reference at two sets of lengths, and names each axis after the dimension that it follows."""
    both = [spec.facts(case) for case in cases]
    first, second = (_run(spec, facts, device) for facts in both)
    names = [name for name in (*spec.dims, *spec.derived) if name in both[0]]
    results = []
    for a, b in zip(as_tuple(first), as_tuple(second), strict=True):
        if a is None:
            continue
        axes: list[int | str] = []
        for sizes in zip(a.shape, b.shape, strict=True):
            followed = (name for name in names if (both[0][name], both[1][name]) == sizes)
            if (axis := sizes[0] if sizes[0] == sizes[1] else next(followed, None)) is None:
                return None
            axes.append(axis)
        results.append((a.dtype, tuple(axes)))
    present = tuple(y is not None for y in as_tuple(first))
    return ReferenceTrace(UNTRACEABLE, isinstance(first, Tensor), present, tuple(results), pinned=cases[0] == cases[1])


def _run(spec: Spec, facts: Mapping[str, Any], device: torch.device) -> Any:
    rng = torch.Generator(device).manual_seed(0)

    def make(name: str, shape: tuple[int, ...]) -> Tensor:
        """Weights may be huge, and their values don't matter: one matrix stands for all."""
        weight = facts[name].is_floating_point and len(shape) > 2 and not spec.varying & {*spec.dims_of([name])}
        return draw(spec, name, (1, *shape[1:]) if weight else shape, facts, rng).expand(shape)

    return spec.reference(*_values(spec, facts, make))
