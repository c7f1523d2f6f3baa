"""An op's whole declaration, and what follows from it for any case."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import CodeType
from typing import Any, Literal, TypeVar

import torch

from popcorn.spec._case import TRAITS, Case
from popcorn.spec._params import REQUIRED, Param, ScalarParam, TensorParam, parse_params, parse_result
from popcorn.spec._rules import Facts, Rule, ask, wanted

# Dimensions that change from call to call in one model. The others are the model's own, and kernels
# are usually compiled for them.
VARYING = frozenset(
    {"rows", "leading", "batch", "seq", "kv_seq", "tokens", "total", "kv_total", "boundaries", "response"}
)
# An H100 does about this many 16-bit matrix FLOPs in the time it moves one element (800 TFLOP/s, 3 TB/s).
_FLOPS_PER_ELEMENT = 530

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True, eq=False)
class Spec:
    """A reference and what its annotations cannot say.

    requires: rules that valid inputs satisfy.
    derived: dimensions that are functions of the others.
    absent: for a required tensor that callers may give as None, a function of the other arguments that makes the
        tensor which stands for none. The reference and every implementation get that tensor.
    twins: dimensions that usually equal another one. `shapes` may leave them out.
    shapes: sizes from real models. A tuple of sizes stands for each of them.
    options: the combinations of optional arguments that models use, commonest first. A tensor is given
        as True (present) or as a dtype.
    flops: matrix FLOPs of the forward pass, for ops that are not bound by memory.
    backward_elements: how many the backward pass has to move, for ops that need not read their inputs again.
    needed: by a tensor's name, or "flops", the share of it that a call needs, where that is not all of it once.
    updates: the tensors that the op writes in place. Such an op has no gradient.
    float8: what an op rounds to 8 bits. Its "inputs" can be rounded exactly, and "results" only up to near ties.
    """

    reference: Callable[..., Any]
    requires: Sequence[Rule] = ()
    derived: Mapping[str, Callable[..., int]] = field(default_factory=dict)
    twins: Mapping[str, str] = field(default_factory=dict)
    shapes: Sequence[Mapping[str, int | tuple[int, ...]]] = ()
    options: Sequence[Mapping[str, Any]] = ({},)
    flops: Callable[..., float] | None = None
    backward_elements: Callable[..., float] | None = None
    needed: Mapping[str, Callable[..., float]] = field(default_factory=dict)
    updates: Sequence[str] = ()
    absent: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    float8: Literal["inputs", "results"] | None = None

    @property
    def name(self) -> str:
        return self.reference.__name__

    @cached_property
    def params(self) -> tuple[Param, ...]:
        return parse_params(self.reference)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(p.name for p in self.params)

    @cached_property
    def tensors(self) -> dict[str, TensorParam]:
        return {p.name: p for p in self.params if isinstance(p, TensorParam)}

    @cached_property
    def scalars(self) -> dict[str, ScalarParam]:
        return {p.name: p for p in self.params if isinstance(p, ScalarParam)}

    @cached_property
    def result(self) -> TensorParam | None:
        """None unless the arguments that every call has give its shape."""
        result = parse_result(self.reference)
        known = self.dims_of([name for name, param in self.tensors.items() if param.default is REQUIRED])
        return result if result and all(set(axis.names) <= set(known) for axis in result.axes) else None

    @cached_property
    def rows(self) -> str:
        """The dimension that stands for the product of the axes under `...`."""
        taken = any("rows" in axis.names for p in self.tensors.values() for axis in p.axes)
        return "leading" if taken or "rows" in self.scalars else "rows"

    def dims_of(self, tensors: Sequence[str]) -> list[str]:
        """The free dimensions of a call that has these tensors."""
        params = [self.tensors[name] for name in tensors]
        names = [self.rows for p in params if p.leading]
        names += [axis.text for p in params for axis in p.axes if axis.binds]
        return [n for n in dict.fromkeys(names) if n not in self.derived and n not in self.scalars]

    @cached_property
    def dims(self) -> tuple[str, ...]:
        """Every dimension that a case can have."""
        return (*self.dims_of(list(self.tensors)), *(name for name, p in self.scalars.items() if p.size))

    @cached_property
    def varying(self) -> frozenset[str]:
        return VARYING.intersection(self.dims) or frozenset(self.dims[:1])

    @cached_property
    def outermost(self) -> str:
        """The first dimension that varies by call, such as the batch or the rows."""
        return next(name for name in self.dims if name in self.varying)

    @cached_property
    def contract(self) -> str:
        """Changes when the op's meaning does: the reference's code, or a parameter's type or default."""
        return self.contract_without({})

    def contract_without(self, defaults: Mapping[str, Any]) -> str:
        """The contract as it was before the op gained these optional parameters."""
        from popcorn.spec._fingerprint import fingerprint

        types = (repr(p.type) for name, p in self.tensors.items() if name not in defaults)
        return fingerprint(self.reference, *types, without=defaults)

    def verify(self) -> None:
        """Raise if the declaration names something that no call could supply."""
        if not self.tensors:
            raise TypeError(f'{self.name}: no tensor parameter; annotate one as Float[Tensor, "... hidden"]')
        if clash := set(self.dims) & set(self.tensors):
            raise TypeError(f"{self.name}: {min(clash)} names both a tensor and an axis; rename one")
        for name in self.updates:
            if name not in self.tensors or self.tensors[name].type.optional:
                raise TypeError(f"{self.name}: updates must list tensors that every call has, got {name!r}")
        for name, param in self.tensors.items() if self.updates else ():
            if param.type.dtypes[-1].is_floating_point and not param.type.constant:
                raise TypeError(f"{self.name}: an op that writes in place has no gradient; mark {name} as constant")
        known = {*self.dims, *self.derived, *self.tensors, *self.scalars, "dtype", "grad"}
        formulas = *self.derived.values(), self.flops, self.backward_elements, *self.needed.values()
        used = {name for fn in formulas if fn for name in wanted(fn)}
        if unknown := set(self.needed) - {*self.tensors, "flops"}:
            raise TypeError(f'{self.name}: needed takes the names of tensors and "flops", got {min(unknown)!r}')
        used |= {name for rule in self.requires for name in rule.facts}
        used |= {name for p in self.tensors.values() for axis in p.axes for name in axis.names}
        used |= {name for entry in (*self.shapes, *self.options, self.twins) for name in entry}
        bounds = [b for p in self.tensors.values() if (b := p.type.values.bounds)]
        used |= {name for b in bounds for name in (b.limit, b.ignoring, b.step) if isinstance(name, str)}
        if unknown := used - known:
            raise TypeError(f"{self.name}: {min(unknown)} is not a parameter or a plain axis of any tensor")

    def facts(self, case: Case) -> dict[str, Any]:
        facts: dict[str, Any] = dict.fromkeys(self.tensors)
        facts.update((name, p.default) for name, p in self.scalars.items())
        facts.update((name, getattr(torch, dtype)) for name, dtype in case.dtypes)
        facts.update(case.scalars)
        facts.update(case.dims)
        present = [p for p in self.tensors.values() if facts[p.name]]
        facts["dtype"] = facts[next((p for p in present if p.type.tied), present[0]).name]
        facts["grad"] = case.grad
        facts.update((trait, trait in case.traits) for trait in TRAITS)
        for name, formula in self.derived.items():
            facts[name] = ask(formula, facts)
        return facts

    def shape(self, name: str, facts: Facts) -> tuple[int, ...]:
        """A tensor's shape with `...` as one axis, and no broadcasting."""
        param = self.tensors[name]
        return (*[facts.get(self.rows, 1)] * param.leading, *(axis.size(facts) for axis in param.axes))

    def broken_rule(self, facts: Facts) -> str | None:
        return next(filter(None, (rule.broken_by(facts) for rule in self.requires)), None)

    @cached_property
    def _counts(self) -> CodeType:
        """An expression of the facts for `indexed`. It is compiled because every new size of a call needs it."""

        def count(param: TensorParam) -> str:
            rows = [f"_facts.get({self.rows!r}, 1)"] * param.leading
            return " * ".join(["1", *rows, *(f"_int({axis.text})" for axis in param.axes)])

        inputs = "".join(f"*([{count(param)}] if {name} else ()), " for name, param in self.tensors.items())
        return compile(f"[{inputs}{count(self.result) if self.result else 0}]", "<counts>", "eval")

    def elements(self, facts: Facts) -> list[int]:
        return self.indexed(facts)[:-1]

    def indexed(self, facts: Facts) -> list[int]:
        """The element counts of the inputs and then the result, which can be the first to outgrow a 32-bit index."""
        return eval(self._counts, {"_int": int, "_facts": facts}, facts)

    def work(self, facts: Facts, elements: Sequence[int] = ()) -> float:
        """A number that run time is roughly proportional to, in elements moved."""
        flops = ask(self.flops, facts) if self.flops else 0
        return max(1.0, sum(elements or self.elements(facts)) + flops / _FLOPS_PER_ELEMENT)

    def variant(self, case: Case) -> Hashable:
        """What two cases must share for evidence about one to bear on the other."""
        given = dict(case.scalars + case.dims)
        kinds = tuple(p.kind_of(given.get(name, p.default)) for name, p in self.scalars.items())
        dtypes = tuple((name, "int64" if dtype == "int32" else dtype) for name, dtype in case.dtypes)
        return dtypes, kinds, case.grad

    def model_dims(self, case: Case) -> tuple[tuple[str, int], ...]:
        return tuple((name, size) for name, size in case.dims if name not in self.varying)


SPECS: dict[str, Spec] = {}


def declare(**declaration: Any) -> Callable[[Function], Function]:
    """Declare a built-in op; the keywords are `Spec`'s. The function stays plain, for other references."""

    def add(reference: Function) -> Function:
        if reference.__name__ in SPECS:
            raise ValueError(f"{reference.__name__} is declared twice")
        SPECS[reference.__name__] = Spec(reference, **declaration)
        return reference

    return add
