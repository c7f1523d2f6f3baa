"""Cases as the text that warnings and findings print."""

import json
import shlex
from typing import Any

import torch

from popcorn._errors import unknown
from popcorn._records.record import Record
from popcorn.bench._cases.sizes import is_valid
from popcorn.spec._binding import checked_scalar
from popcorn.spec._case import TRAITS, Case, long_dtype_name
from popcorn.spec._contract import Spec
from popcorn.spec._params import REQUIRED


def reproduction(record: Record) -> str:
    """The command that measures a record's case again."""
    words = [record.op, "--backend", record.impl, "--device", record.stack.kind, "--case", str(record.case.having())]
    return f"popcorn bench run {shlex.join(words)}"


def parse_case(spec: Spec, text: str) -> Case:
    """The inverse of `str(case)`, less the traits, which the hazards cover. Raises ValueError or TypeError."""
    dims, dtypes, scalars = {}, {}, {}
    words = [word.strip() for word in text.split(",") if word.strip()]
    for word in words:
        names, _, value = (part.strip() for part in word.partition("="))
        if word in ("grad", *TRAITS):
            continue
        for name in names.split("+"):
            if name in spec.dims:
                if not value.isdecimal():
                    raise ValueError(f"{spec.name}: {name} must be a size such as 128, got {value!r}")
                dims[name] = int(value)
            elif name in spec.tensors:
                dtypes[name] = getattr(torch, long_dtype_name(value), None)
                if dtypes[name] not in spec.tensors[name].type.dtypes:
                    raise ValueError(f"{spec.name}: {name} cannot have the dtype {value!r}; try bf16, fp32 or int64")
            elif name in spec.scalars:
                param = spec.scalars[name]
                found = value if str in param.types else _scalar(value, list in param.types)
                if checked_scalar(spec, param, found) != param.default:
                    scalars[name] = found
            else:
                raise ValueError(f"{spec.name}: {unknown('name', name, [*spec.dims, *spec.tensors, *spec.scalars])}")
    defaults = {name: p.default for name, p in spec.scalars.items() if p.size and isinstance(p.default, int)}
    dims = defaults | {name: dims[twin] for name, twin in spec.twins.items() if twin in dims} | dims
    needed = [name for name, param in spec.tensors.items() if not param.type.optional]
    free = spec.dims_of([*needed, *dtypes])
    needed += [*free, *(name for name, p in spec.scalars.items() if p.default is REQUIRED)]
    if missing := [name for name in needed if name not in dims | dtypes | scalars]:
        raise ValueError(f"{spec.name}: the case lacks {', '.join(missing)}; add each as name=size or name=dtype")
    case = Case.of(
        {n: size for n, size in dims.items() if n in free or n in spec.scalars}, dtypes, scalars, "grad" in words
    )
    tied = {dtype for name, dtype in dtypes.items() if spec.tensors[name].type.tied}
    if len(tied) > 1 or not is_valid(spec, case):
        problem = "its tensors must share a dtype" if len(tied) > 1 else spec.broken_rule(spec.facts(case))
        raise ValueError(f"{spec.name}: {case} is not a valid case: {problem}")
    return case


def _scalar(text: str, is_list: bool) -> Any:
    if is_list:
        return [_scalar(part, False) for part in text.split(":")]
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text
