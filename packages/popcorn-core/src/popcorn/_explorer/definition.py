"""What the page says of an op whatever is on record: its signature, maths, rules and reference."""

import inspect
from typing import Any

from popcorn.kernels._op import Op
from popcorn.spec._params import REQUIRED, Param, TensorParam


def definition(op: Op[Any]) -> dict[str, Any]:
    spec, impls = op._spec, op._router.implementations()
    summary, _, text = (inspect.getdoc(spec.reference) or "").partition("\n\n")
    return {
        "name": spec.name,
        "summary": " ".join(summary.split()),
        "text": text,
        "parameters": [_parameter(param) for param in spec.params],
        "rules": [rule.says for rule in spec.requires],
        "source": _source(op),
        "backends": list(impls),
        "stock": [name for name, impl in impls.items() if impl.backend.stock],
    }


def _parameter(param: Param) -> dict[str, Any]:
    if isinstance(param, TensorParam):
        kind = f"{param.type.label}[{', '.join(param.type.shape.split())}]{' | None' * param.type.optional}"
        notes = [param.type.values.about, "gets no gradient" * param.type.constant]
    else:
        types = [kind.__name__.removesuffix("Type") for kind in param.types]
        kind = " | ".join(map(repr, param.choices) if param.choices else sorted(types, key="None".__eq__))
        notes = []
    default = None if param.default is REQUIRED else repr(param.default)
    return {"name": param.name, "type": kind, "default": default, "notes": "; ".join(filter(None, notes))}


def _source(op: Op[Any]) -> str | None:
    try:
        return inspect.getsource(op.reference)
    except (OSError, TypeError):  # as for a function typed at a prompt
        return None
