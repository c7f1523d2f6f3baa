"""The `inductor` backend: `torch.compile` of the reference.

Each combination of model dimensions, dtypes and options is compiled as a function of its own, so none counts
against another's recompile limit. Row counts and lengths are dynamic.
"""

import functools
import importlib.util
import itertools
import math
import os
import shutil
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from popcorn import _compat
from popcorn.impls._records import RECORDS
from popcorn.plugin import Backend, Rule, dense
from popcorn.spec._contract import SPECS, Spec
from popcorn.spec._params import TensorParam

OPS = ("add_rms_norm", "cross_entropy", "layer_norm", "rms_norm", "rope", "softmax", "swiglu")

# Inductor chooses its schedule and tunes its kernels on the first tensors that it sees, so those are of this size.
_TUNING_ELEMENTS = {"cpu": 2**20, "cuda": 2**25}
_MOST_TUNING_ROWS = {"cpu": 4000, "cuda": 2**18}  # on the CPU, a sum over more than 4096 rows is a kernel apart
_AUTOCAST_DEFAULTS = {"cpu": torch.bfloat16, "cuda": torch.float16}
_SERIALS = itertools.count()


def _unavailable(kind: str) -> str | None:
    for switch in ("TORCH_COMPILE_DISABLE", "TORCHDYNAMO_DISABLE"):
        if os.environ.get(switch) == "1":
            return f"needs torch.compile, which {switch} turns off"
    if kind == "cuda":
        return None if importlib.util.find_spec("triton") else "needs Triton; run `pip install triton`"
    compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    return None if any(map(shutil.which, compilers)) else "needs a C++ compiler; install g++ or set CXX"


INDUCTOR = Backend(
    "inductor",
    devices=("cpu", "cuda"),
    limits=[
        Rule("takes no empty input", lambda empty: not empty),
        Rule("is compiled for contiguous inputs", lambda strided: not strided),
        Rule("is compiled for gradients of all inputs or none", lambda frozen: not frozen),
    ],
    records=RECORDS,
    slow_start=True,
    unavailable=_unavailable,
)


@functools.lru_cache(maxsize=256)
def _on_device(value: float, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(value, dtype=torch.int64 if isinstance(value, int) else torch.float32, device=device)


def _compile_graph(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
    from popcorn._compat import compile_fx, compile_fx_inner
    from popcorn._compat import functorch_config as config

    def compile_pass(*args: Any, **kwargs: Any) -> Any:
        # With buffer donation off this list stays None, which the backward's check takes to mean that some are donated.
        if metadata := getattr(_compat.TracingContext.try_get(), "fw_metadata", None):
            metadata.bw_donated_idxs = []
        return compile_fx_inner(*args, **kwargs)

    # Without this option, a norm's fused backward is compiled again for each of three ranges of row counts.
    options = {"triton.mix_order_reduction_non_strict_mode": True}
    options = {name: value for name, value in options.items() if name in _compat.list_options()}
    with config.patch(donated_buffer=False):  # a backward that reuses its saved tensors refuses retain_graph
        return compile_fx(graph, inputs, compile_pass, config_patches=options)


def _compile(reference: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        return reference(*args)

    # Dynamo keeps its cache on the code object, and its memory of which sizes changed under the code's name.
    code = call.__code__.replace(co_name=f"{reference.__name__}_{next(_SERIALS)}")
    own = types.FunctionType(code, call.__globals__, closure=call.__closure__)
    return torch.compile(own, fullgraph=True, backend=_compile_graph)  # fullgraph raises where it would run eagerly


class _Compiled:
    """One op's compiled functions, and the normal form of arguments that keeps them few."""

    def __init__(self, op: str) -> None:
        self.op = op
        self.functions: dict[Hashable, Callable[..., Any]] = {}

    @functools.cached_property
    def spec(self) -> Spec:
        return SPECS[self.op]

    @functools.cached_property
    def axes(self) -> dict[int, list[str | None]]:
        """For each tensor's position, the name of each axis that varies by call, and None for the others."""
        return {
            i: [*[self.spec.rows] * p.leading, *(a.text if a.text in self.spec.varying else None for a in p.axes)]
            for i, p in enumerate(self.spec.params)
            if isinstance(p, TensorParam)
        }

    @functools.cached_property
    def alike(self) -> list[list[int]]:
        """The positions of tensors that have the same axes and may broadcast, such as a pair of tables."""
        groups: dict[str, list[int]] = {}
        for i, p in enumerate(self.spec.params):
            if isinstance(p, TensorParam) and not p.type.optional and any(axis.broadcasts for axis in p.axes):
                groups.setdefault(p.type.shape, []).append(i)
        return list(groups.values())

    def __call__(self, *given: Any) -> Any:
        kind = given[0].device.type
        if torch.is_autocast_enabled(kind):  # it changes nothing in these references, but Dynamo would recompile
            with torch.autocast(kind, _AUTOCAST_DEFAULTS[kind], enabled=False):
                return self(*given)
        args, front = self._normalize(given)
        key = (torch.is_grad_enabled(), args[0].device, *map(self._kind, args, map(self.axes.get, range(len(args)))))
        if (function := self.functions.get(key)) is None:
            function = _compile(self.spec.reference)
            self._tune(function, args)
            self.functions[key] = function
        result = function(*args)
        if front is None:
            return result
        if isinstance(result, Tensor):
            return result.view(*front, *result.shape[1:])
        return tuple(y.view(*front, *y.shape[1:]) for y in result)

    def _normalize(self, given: Sequence[Any]) -> tuple[list[Any], torch.Size | None]:
        """The arguments with one rank and integer width, and the leading axes if they had to be flattened."""
        args, front = list(given), None
        for i, (param, x) in enumerate(zip(self.spec.params, given, strict=True)):
            if x is None:
                continue
            if not isinstance(param, TensorParam):
                if param.tries and not param.tries.apart:  # no branch depends on it, so it need not be a constant
                    args[i] = _on_device(x, given[0].device)
                continue
            x = dense(x)
            if param.leading and x.ndim != len(param.axes) + 1:
                front = x.shape[: x.ndim - len(param.axes)]
                x = x.view(-1, *x.shape[len(front) :])
            elif x.ndim < len(param.axes):
                x = x[(None,) * (len(param.axes) - x.ndim)]
            args[i] = x.detach() if param.type.constant else x.long() if x.dtype == torch.int32 else x
        for group in self.alike:
            if any(args[i].shape != args[group[0]].shape for i in group):
                for i, x in zip(group, torch.broadcast_tensors(*(args[i] for i in group)), strict=True):
                    args[i] = dense(x)
        return args, front

    @staticmethod
    def _kind(x: Any, axes: list[str | None] | None) -> Hashable:
        """An argument's part of the key for compiled functions. The compiler specializes on sizes of 1."""
        if not isinstance(x, Tensor):
            return x
        sizes = [size == 1 if name else size for name, size in zip(axes or (), x.shape, strict=True)]
        return type(x), x.dtype, x.requires_grad, x.is_inference(), *sizes

    def _tune(self, function: Callable[..., Any], args: Sequence[Any]) -> None:
        """Compile and run both passes on zeros of a typical size."""
        first, names = args[0], self.axes[0]
        dynamic = [name for name, size in zip(names, first.shape, strict=True) if name and size > 1]
        width = math.prod(size for name, size in zip(names, first.shape, strict=True) if not name)
        rows = max(64, min(_TUNING_ELEMENTS[first.device.type] // width, _MOST_TUNING_ROWS[first.device.type]))
        sizes = dict.fromkeys(dynamic[:-1], 2) | dict.fromkeys(dynamic[-1:], rows // 2 ** len(dynamic[:-1]))
        samples = list(args)
        for i, axes in self.axes.items():
            if (x := args[i]) is not None:
                shape = [sizes.get(name, n) if name and n > 1 else n for name, n in zip(axes, x.shape, strict=True)]
                with torch.inference_mode(x.is_inference()):
                    zeros = torch.zeros(shape, dtype=x.dtype, device=x.device)
                    samples[i] = torch.nn.Parameter(zeros) if isinstance(x, torch.nn.Parameter) else zeros
                samples[i].requires_grad_(x.requires_grad)
                for axis, name in enumerate(axes):
                    if name and shape[axis] > 1:
                        _compat.maybe_mark_dynamic(samples[i], axis)
        # The caller's hooks, such as activation checkpointing's, must not count this run's saved tensors.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
            result = function(*samples)
        if outputs := [y for y in ([result] if isinstance(result, Tensor) else result) if y.requires_grad]:
            torch.autograd.backward(outputs, [torch.zeros_like(y) for y in outputs])


for _op in OPS:
    INDUCTOR.add(_op, _Compiled(_op))
