"""Generates an op's `__call__`: build a key, look it up, call.

It is generated because `Signature.bind` alone costs several times the whole of this function.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.autograd import forward_ad

from popcorn._compat import (
    DUAL_LEVEL,
    are_functorch_transforms_active,
    get_deterministic_algorithms,
    is_any_autocast_enabled,
)
from popcorn._config import SCOPE
from popcorn._sharding.detection import mixes_tokens
from popcorn.spec._contract import Spec
from popcorn.spec._params import REQUIRED, Param, TensorParam
from popcorn.spec._rules import wanted

_TEMPLATE = """\
def __call__(_op, {parameters}, *, backend=None, validate=None, bench=None):
{fill}    if _compiling():
        if _dynamo():
            return _traced("{name}", ({values},), backend, validate, bench)
        return _miss(None, ({values},), backend, validate, bench)
    _trains = _grad()
    try:
        _key = (
            {key}, backend, validate, bench,
            _trains, _autocast(), _exact(), _transformed(), _dual.{dual_level}, _scope(),{context}
        )
        _run = _lookup(_key)
    except (AttributeError, RuntimeError, TypeError):
        _key = _run = None  # bad input or tensors without storage: the router sorts it out
    if _run is None:
        return _miss(_key, ({values},), backend, validate, bench)
    return _run({values})
"""
_FILL = """\
    if {0} is None:
        {0} = _absent_{0}({1})
"""
# A replayed call relies on every one of these.
_TENSOR_KEY = (
    "{0}.shape, {0}.dtype, {0}.device, _trains and {0}.requires_grad, {0}.is_contiguous() or {0}.stride(), "
    "{0}.data_ptr() & 15, {0}.__class__"
)


def traced(op: str, values: tuple[Any, ...], backend: Any, validate: Any, bench: Any) -> Any:
    from popcorn._compile import dynamo  # imports the compiler

    return dynamo.call(op, values, backend, validate, bench)


def _key(param: Param) -> str:
    name = param.name
    if isinstance(param, TensorParam):
        fields = _TENSOR_KEY.format(name)
        return f"None if {name} is None else ({fields})" if param.type.optional else fields
    return f"None if {name} is None else (*{name},)" if list in param.types else name


def generate_call(spec: Spec, cache: Mapping[Any, Any], miss: Callable[..., Any]) -> Callable[..., Any]:
    source = _TEMPLATE.format(
        name=spec.name,
        fill="".join(_FILL.format(name, ", ".join(wanted(make))) for name, make in spec.absent.items()),
        dual_level=DUAL_LEVEL,
        parameters=", ".join(p.name if p.default is REQUIRED else f"{p.name}=_{p.name}_" for p in spec.params),
        values=", ".join(spec.names),
        context=" _functional.scaled_dot_product_attention," * mixes_tokens(spec),  # `context_parallel` replaces it
        key=", ".join(map(_key, spec.params)),
    )
    scope: dict[str, Any] = {
        "_dynamo": torch.compiler.is_dynamo_compiling,
        "_compiling": torch.compiler.is_compiling,
        "_traced": traced,
        "_transformed": are_functorch_transforms_active,
        "_grad": torch.is_grad_enabled,
        "_autocast": is_any_autocast_enabled,
        "_exact": get_deterministic_algorithms,
        "_dual": forward_ad,
        "_functional": torch.nn.functional,
        "_scope": SCOPE.get,
        "_lookup": cache.get,
        "_miss": miss,
        **{f"_{p.name}_": p.default for p in spec.params},
        **{f"_absent_{name}": make for name, make in spec.absent.items()},
    }
    exec(compile(source, f"<popcorn {spec.name}>", "exec"), scope)
    call = scope["__call__"]
    call.__qualname__ = spec.name  # Python's own errors about missing arguments then name the op
    return call
