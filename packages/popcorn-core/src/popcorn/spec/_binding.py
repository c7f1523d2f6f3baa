"""Checks a call's arguments against the op's spec, and reduces them to a case."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from popcorn.spec._case import AUTOCAST, DETERMINISTIC, EMPTY, FROZEN, STRIDED, Case, dtype_name
from popcorn.spec._contract import Spec
from popcorn.spec._params import ScalarParam, TensorParam


def bind(spec: Spec, arguments: Mapping[str, Any]) -> Case:
    """The case of a call that has a value for every parameter. Raises TypeError or ValueError."""
    tensors = {
        name: arguments[name]
        for name, param in spec.tensors.items()
        if arguments[name] is not None or not param.type.optional
    }
    if not tensors:
        raise TypeError(f"{spec.name}: needs a tensor; pass {' or '.join(spec.tensors)}")
    _check_dtypes_and_devices(spec, tensors)
    dims = _bind_dims(spec, tensors)
    scalars = {}
    for name, param in spec.scalars.items():
        value = checked_scalar(spec, param, arguments[name])
        if param.size and value is not None:
            dims[name] = value
        elif (tuple(value) if isinstance(value, list) else value) != param.default:
            scalars[name] = value
    grad = torch.is_grad_enabled() and any(t.requires_grad for t in differentiable(spec, tensors).values())
    case = Case.of(dims, {name: t.dtype for name, t in tensors.items()}, scalars, grad)
    facts = spec.facts(case)
    if broken := spec.broken_rule(facts):
        raise ValueError(f"{spec.name}: {broken}")
    for name, size in case.dims:
        if size < 0:
            raise ValueError(f"{spec.name}: {name} is a size, so must not be negative, got {size}")
    for name, tensor in tensors.items():
        _check_shape(spec, spec.tensors[name], tensor, facts, tensors)
    return case


def differentiable(spec: Spec, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    """The arguments that the op can give a gradient."""
    return {
        name: tensor
        for name, param in spec.tensors.items()
        if (tensor := arguments.get(name)) is not None and tensor.is_floating_point() and not param.type.constant
    }


def traits_of(spec: Spec, arguments: Mapping[str, Any], grad: bool) -> list[str]:
    tensors = [arguments[name] for name in spec.tensors if arguments[name] is not None]
    kind = tensors[0].device.type
    found = {
        AUTOCAST: torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind),
        DETERMINISTIC: torch.are_deterministic_algorithms_enabled(),
        EMPTY: any(t.numel() == 0 for t in tensors),
        FROZEN: grad and not all(t.requires_grad for t in differentiable(spec, arguments).values()),
        STRIDED: any(not t.is_contiguous() or t.data_ptr() % 16 for t in tensors),
    }
    return [trait for trait, present in found.items() if present]


def _check_dtypes_and_devices(spec: Spec, tensors: Mapping[str, Any]) -> None:
    first = next(iter(tensors))
    first_tied = next((name for name in tensors if spec.tensors[name].type.tied), first)
    for name, tensor in tensors.items():
        declared = spec.tensors[name].type
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"{spec.name}: {name} must be a tensor of shape [{declared.shape}], got {type(tensor).__name__}"
            )
        if tensor.is_nested:
            raise TypeError(
                f"{spec.name}: {name} must be a tensor of shape [{declared.shape}], got a nested tensor; "
                f"pass {name}.values(), with its offsets if the op takes packed sequences"
            )
        if tensor.dtype not in declared.dtypes:
            allowed = " or ".join(map(dtype_name, declared.dtypes))
            raise TypeError(
                f"{spec.name}: {name} must have dtype {allowed}, got {dtype_name(tensor.dtype)}; "
                f"convert it with {name}.to(...)"
            )
        if declared.tied and tensor.dtype != (expected := tensors[first_tied].dtype):
            raise TypeError(
                f"{spec.name}: {name} must have the dtype of {first_tied}, {dtype_name(expected)}, "
                f"got {dtype_name(tensor.dtype)}; convert it with {name}.to({first_tied}.dtype)"
            )
        if tensor.device != tensors[first].device:
            raise ValueError(
                f"{spec.name}: {name} must be on the device of {first}, {tensors[first].device}, "
                f"got {tensor.device}; move it with {name}.to({first}.device)"
            )


def _bind_dims(spec: Spec, tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Each dimension takes its size from the first tensor that has it."""
    dims: dict[str, int] = {}
    leader = None
    for name, tensor in tensors.items():
        param = spec.tensors[name]
        extra = tensor.ndim - len(param.axes)
        # As in broadcasting, axes in front that may have size 1 may also be left out.
        if (extra > 0 and not param.leading) or not all(a.broadcasts for a in param.axes[: max(0, -extra)]):
            count = f"{'at least ' * param.leading}{len(param.axes)} ax{'ie'[len(param.axes) != 1]}s"
            raise ValueError(
                f"{spec.name}: {name} must have shape [{param.type.shape}] ({count}), got {tuple(tensor.shape)}"
            )
        if param.leading:
            front = tuple(tensor.shape[: max(0, extra)])
            leader = leader or (name, front)
            if front != leader[1]:
                raise ValueError(
                    f"{spec.name}: {name} must have shape [{param.type.shape}] with the leading axes of "
                    f"{leader[0]}, {leader[1]}, got {tuple(tensor.shape)}"
                )
            dims[spec.rows] = math.prod(front)
        for axis, size in zip(reversed(param.axes), reversed(tensor.shape), strict=False):
            if axis.binds and axis.text not in spec.derived and axis.text not in spec.scalars:
                dims.setdefault(axis.text, size)
    return dims


def _check_shape(
    spec: Spec, param: TensorParam, tensor: Tensor, facts: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    for axis, size in zip(reversed(param.axes), reversed(tensor.shape), strict=False):
        expected = axis.size(facts)
        if size == expected or (axis.broadcasts and size == 1):
            continue
        owners = (name for name in tensors if axis.text in spec.dims_of([name]))
        origin = f" as in {owner}" if (owner := next(owners, None)) else ""
        demand = f" with {axis.text} = {expected}{origin}" if axis.names else ""
        raise ValueError(
            f"{spec.name}: {param.name} must have shape [{param.type.shape}]{demand}"
            f"{' (or 1)' * axis.broadcasts}, got {tuple(tensor.shape)}"
        )


def checked_scalar(spec: Spec, param: ScalarParam, value: Any) -> Any:
    if param.choices and not isinstance(value, param.free_types):
        if not isinstance(value, param.types) or value not in param.choices:
            allowed = ", ".join(map(repr, param.choices)) + f", or {_named(param.free_types)}" * bool(param.free_types)
            raise ValueError(f"{spec.name}: {param.name} must be one of {allowed}, got {_shown(value)}")
    elif not isinstance(value, param.types):
        raise TypeError(f"{spec.name}: {param.name} must be {_named(param.types)}, got {_shown(value)}")
    elif value != value:
        raise ValueError(f"{spec.name}: {param.name} must be a number, got nan")
    return value


def _named(types: tuple[type, ...]) -> str:
    return " or ".join(kind.__name__.removesuffix("Type") for kind in types)


def _shown(value: Any) -> str:
    return f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)[:80]
