"""The cases that an op is measured on, most valuable first. They follow from its spec."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from popcorn.bench._cases.models import model_cases
from popcorn.bench._cases.sizes import EDGES, edge, is_valid, resize, settle, typical_shapes, uneven_edges
from popcorn.bench._grading.tiling import limit_cases, offsets_of, weight_limit_cases
from popcorn.spec._case import Case
from popcorn.spec._contract import Spec
from popcorn.spec._params import REQUIRED, ScalarParam

Options = Mapping[str, Any]

# A depth of n covers the tiers below n, so every depth covers the calls of models.
MODEL_TIER, CROSSOVER_TIER, TIERS = -1, 2, 6

# The most work that is graded in float64 in reasonable time and memory.
_MOST_WORK = {"cpu": 2**22, "cuda": 2**34}


def dtypes_for(kind: str) -> tuple[torch.dtype, ...]:
    """The dtypes to measure on a device type, the usual one first."""
    return (torch.float32, torch.bfloat16) if kind == "cpu" else (torch.bfloat16, torch.float16, torch.float32)


def _settings(param: ScalarParam) -> Sequence[Any]:
    """One value for each kind of call that the scalar can select."""
    if param.size:
        return [param.size.typical]
    if param.tries and param.tries.apart:
        return [*param.tries.values[:1], *param.tries.apart]
    return param.choices


def other_options(spec: Spec) -> list[Options]:
    """The commonest options with one more argument changed, then with all of them."""
    base = spec.options[0]
    changes: dict[str, list[Any]] = {}
    for name, tensor in spec.tensors.items():
        if tensor.type.optional and name not in base:
            changes[name] = [True, *[torch.bool] * (torch.bool in tensor.type.dtypes[:-1])]
    for name, param in spec.scalars.items():
        current = base.get(name, param.default)
        if current is REQUIRED:
            current = _required_value(param)
        changes[name] = [v for v in _settings(param) if param.kind_of(v) != param.kind_of(current)]
    found = [{**base, name: value} for name, values in changes.items() for value in values]
    found.append({**base, **{name: values[0] for name, values in changes.items() if values and name not in base}})
    return [options for i, options in enumerate(found) if options not in (*spec.options, *found[:i])]


def _required_value(param: ScalarParam) -> Any:
    return param.tries.values[0] if param.tries else _settings(param)[0]


def template(spec: Spec, options: Options, dtype: torch.dtype, mixed: bool = False) -> Case:
    """A case with these options, still to be sized. `mixed` makes every tensor float32 that may be."""
    dtypes = {}
    for name, param in spec.tensors.items():
        given = options.get(name, not param.type.optional)
        if isinstance(given, torch.dtype):
            dtypes[name] = given
        elif given and dtype not in param.type.dtypes:
            dtypes[name] = param.type.dtypes[0]
        elif given:
            dtypes[name] = torch.float32 if mixed and not param.type.tied else dtype
    dims = dict.fromkeys(spec.dims_of(list(dtypes)), 1)
    scalars = {}
    for name, scalar in spec.scalars.items():
        value = options.get(name, scalar.default)
        value = _required_value(scalar) if value is REQUIRED else value
        if scalar.size and value is not None:
            dims[name] = value
        elif value != scalar.default:
            scalars[name] = value
    return Case.of(dims, dtypes, scalars, grad=False)


def modes(spec: Spec, case: Case) -> list[Case]:
    """The case for training, if anything in it is differentiable, and for inference."""
    floats = [name for name, dtype in case.dtypes if "float" in dtype and not spec.tensors[name].type.constant]
    return [Case(case.dims, case.dtypes, case.scalars, grad) for grad in [True] * bool(floats) + [False]]


def edge_cases(spec: Spec, case: Case, names: Sequence[str] = EDGES) -> list[Case]:
    return list(dict.fromkeys(filter(None, (edge(spec, case, name) for name in names))))


def real_cases(spec: Spec, case: Case, kind: str) -> list[Case]:
    """The op's declared shapes, as far as the device can grade them."""
    found = []
    for entry in spec.shapes or typical_shapes(spec, case):
        axes = [size if isinstance(size, tuple) else (size,) for size in entry.values()]
        for sizes in itertools.product(*axes):
            given = dict(zip(entry, sizes, strict=True))
            given = {name: given[twin] for name, twin in spec.twins.items() if twin in given} | given
            found.append(_sized(spec, case, given))
    most = _MOST_WORK.get(kind, _MOST_WORK["cpu"])
    return [c for c in dict.fromkeys(filter(None, found)) if spec.work(spec.facts(c)) <= most]


def _sized(spec: Spec, case: Case, given: dict[str, int]) -> Case | None:
    """Dimensions that only an optional argument has, and so aren't given, get a size from the edges."""
    filler = edge(spec, case, "odd")
    if filler is None:
        return None
    extra = {name: size for name, size in filler.dims if name not in given and name not in spec.scalars}
    sized = resize(spec, case, given | extra)
    if is_valid(spec, sized):
        return sized
    return settle(spec, sized, {name: size for name, size in sized.dims if name in spec.varying or name in extra})


def at_the_limits(spec: Spec, case: Case, kind: str) -> list[Case]:
    """The limits of a GPU's indices and grids, at the sizes of the first real model that reaches them.

    Weights reach theirs with the fewest experts in the last model.
    """
    models = {spec.model_dims(real): real for real in real_cases(spec, case, kind)} if kind == "cuda" else {}
    found = next(filter(None, (limit_cases(spec, real) for real in models.values())), [])
    return found + [huge for real in list(models.values())[-1:] for huge in weight_limit_cases(spec, real)]


def _thin(spec: Spec, cases: Sequence[Case], models: int) -> list[Case]:
    """A few model sizes, evenly spread and ending with the last, each at its least, middle and most work."""
    series: dict[Any, list[Case]] = {}
    for case in sorted(cases, key=lambda c: spec.work(spec.facts(c))):
        series.setdefault(spec.model_dims(case), []).append(case)
    order = list(dict.fromkeys(map(spec.model_dims, cases)))
    picked = dict.fromkeys(order[(len(order) * (i + 1)) // models - 1] for i in range(models) if order)
    rungs = [series[model][i] for model in picked for i in (0, len(series[model]) // 2, -1)]
    return list(dict.fromkeys(rungs))


def _tiers(spec: Spec, kind: str) -> Iterator[list[Case]]:
    usual, *others = dtypes_for(kind)

    def sample(options: Sequence[Options], precisions: Sequence[tuple[torch.dtype, bool]], models: int) -> list[Case]:
        cases = []
        for case in dict.fromkeys(template(spec, o, *p) for p in precisions for o in options):
            cases += _thin(spec, real_cases(spec, case, kind), models) + edge_cases(spec, case, ["odd", "ones"])
        return cases

    common = [template(spec, options, usual) for options in spec.options]
    yield [case for base in common for case in real_cases(spec, base, kind)]
    yield [case for base in common for case in edge_cases(spec, base) + uneven_edges(spec, base)]
    packed = [template(spec, {**spec.options[0], name: True}, usual) for name in offsets_of(spec)]
    yield [case for base in dict.fromkeys(common + packed) for case in at_the_limits(spec, base, kind)]
    rarer = [*((dtype, False) for dtype in others), (torch.bfloat16, True)]
    yield sample(spec.options, rarer, models=3)
    yield sample(other_options(spec), [(usual, False)], models=2)
    yield sample(other_options(spec), rarer, models=1)


@functools.lru_cache(maxsize=8)
def grid(spec: Spec, kind: str) -> Mapping[Case, int]:
    """Each case with its tier.

    They are −1 the calls of models, 0 real shapes, 1 edges, 2 limits, 3 other dtypes, 4 other options, 5 both of those.
    """
    tiers = dict.fromkeys(model_cases(spec) if kind == "cuda" else (), MODEL_TIER)
    for tier, cases in enumerate(_tiers(spec, kind)):
        for case in cases:
            for moded in modes(spec, case):
                tiers.setdefault(moded, tier)
    return tiers
