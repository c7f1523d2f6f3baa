"""Where a case goes on the page: under which filters, in which row and column of the map, and at what roofline."""

from typing import Any

from popcorn.bench._timing.roofline import flops, least_bytes
from popcorn.spec._case import Case
from popcorn.spec._contract import Spec

# A record may be of an earlier declaration of the op, with other names and dimensions.
_DECLARATION_ERRORS = (ArithmeticError, AttributeError, LookupError, NameError, TypeError, ValueError)


def describe(spec: Spec, case: Case, timed: bool) -> dict[str, Any]:
    """Only a timed case gets a place in the charts, as sizing its outputs can mean tracing the reference."""
    tied = (dtype for name, dtype in case.dtypes if name in spec.tensors and spec.tensors[name].type.tied)
    dtype = next(tied, None) or next((dtype for _, dtype in case.dtypes), "")
    place = _place(spec, case, dtype) if timed else {}
    return {"text": str(case), "dtype": dtype, "grad": case.grad, **place}


def _place(spec: Spec, case: Case, dtype: str) -> dict[str, Any]:
    try:
        dims = sorted(case.dims, key=lambda dim: spec.dims.index(dim[0]))
        return {
            "options": _options(spec, case, dtype),
            "model": [dim for dim in dims if dim[0] not in spec.varying],
            "size": [dim for dim in dims if dim[0] in spec.varying],
            "work": round(spec.work(spec.facts(case))),
            "bytes": least_bytes(spec, case),
            "flops": round(flops(spec, case)),
        }
    except _DECLARATION_ERRORS:
        return {}


def _options(spec: Spec, case: Case, usual: str) -> str:
    """The label for the Options filter: optional tensors, tensors in another dtype, scalars and traits."""
    words = []
    for name, dtype in case.dtypes:
        declared = spec.tensors[name].type
        if dtype != usual and len(declared.dtypes) > 1 and dtype != "int64":
            words.append(f"{name} in {dtype}")
        elif declared.optional:
            words.append(name)
    words += [f"{name}={value!r}" for name, value in case.scalars]
    return ", ".join([*words, *case.traits]) or "defaults"
