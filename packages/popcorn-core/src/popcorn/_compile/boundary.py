"""The custom ops through which compiled and exported code reaches eager dispatch.

Graphs hold `popcorn::call`, so its name, schema and options must stay readable for ever. The kernel is chosen when the
op runs, from that call's real sizes, so a graph needs no guards on lengths and first-call checks get real tensors.
"""

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from popcorn._autograd import as_tuple
from popcorn._compat import DispatchKey, InferenceMode, SetExcludeDispatchKeyGuard, address, is_any_autocast_enabled
from popcorn._compile.shortcut import add_shortcut
from popcorn._compile.tape import Tape
from popcorn._config import SCOPE, Pairs, child_of
from popcorn._dispatch.metadata import autocast
from popcorn._dispatch.router import ROUTERS, Router
from popcorn._errors import DispatchError, unknown
from popcorn._runtime.autocast import autocast_dtype

_Result = TypeVar("_Result")
_VIEW_TRACKING = DispatchKey.ADInplaceOrView
_SHARED = "str op, str options, Tensor[] tensors"
_LIBRARY = torch.library.Library("popcorn", "FRAGMENT")
_LIBRARY.define(f"call({_SHARED}) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag])


@dataclass(frozen=True)
class Options:
    """A call's arguments and settings other than its tensors, which a graph holds as one string."""

    router: Router
    tensors: tuple[str, ...]  # the names of those that are present
    places: tuple[int, ...]  # their positions among the op's arguments
    arguments: tuple[Any, ...]  # with None for every tensor
    backend: str | None
    config: Pairs

    @staticmethod
    def encode(tensors: Sequence[str], scalars: dict[str, Any], backend: str | None, config: dict[str, Any]) -> str:
        return json.dumps({"tensors": tensors, "scalars": scalars, "backend": backend, "config": config})

    @staticmethod
    def decode(op: str, text: str) -> "Options":
        if op not in ROUTERS:
            raise DispatchError(f"{unknown('op', op, ROUTERS)} (import the module that defines it first)")
        return _decode(ROUTERS[op], text)

    def values(self, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        values = [*self.arguments]
        for place, x in zip(self.places, tensors, strict=True):
            values[place] = x
        return tuple(values)

    def run(self, dtype: torch.dtype | None, tensors: Sequence[Tensor]) -> list[Tensor]:
        token = SCOPE.set(child_of(SCOPE.get(), self.config, ())) if self.config else None
        try:
            if dtype is None and not is_any_autocast_enabled():
                result = self.router.op(*self.values(tensors), backend=self.backend)
            else:
                with autocast(tensors[0].device, dtype):
                    result = self.router.op(*self.values(tensors), backend=self.backend)
        finally:
            if token:
                SCOPE.reset(token)
        return _fresh([y.contiguous() for y in as_tuple(result) if y is not None], tensors)


@functools.lru_cache(maxsize=4096)
def _decode(router: Router, text: str) -> Options:
    found, params = json.loads(text), router.spec.params
    places = tuple(map(router.spec.names.index, found["tensors"]))
    given = dict.fromkeys(router.spec.tensors) | found["scalars"]
    arguments = tuple(given.get(param.name, param.default) for param in params)
    return Options(router, (*found["tensors"],), places, arguments, found["backend"], (*found["config"].items(),))


def _fresh(results: Sequence[Tensor], given: Sequence[Tensor]) -> list[Tensor]:
    """Copies results with an offset or shared memory: each result of a custom op must start its own storage."""
    taken, fresh = {address(x.untyped_storage()) for x in given}, []
    for y in results:
        fresh.append(y.clone() if y.storage_offset() or address(y.untyped_storage()) in taken else y)
        taken.add(address(y.untyped_storage()))
    return fresh


def _with_autograd(fn: Callable[..., _Result], *args: Any) -> _Result:
    """Switches autograd back on for `fn`, as PyTorch runs a custom op's body without it."""
    with InferenceMode(False), SetExcludeDispatchKeyGuard(_VIEW_TRACKING, False):
        return fn(*args)


@torch.library.impl(_LIBRARY, "call", "CompositeImplicitAutograd")
def _call(op: str, options: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Picks the custom op for the grad mode and passes it the autocast dtype. Its body can see neither mode."""
    decoded, dtype = Options.decode(op, options), autocast_dtype(tensors[0].device)
    params = decoded.router.spec.tensors
    needs = [x.requires_grad and not params[n].type.constant for n, x in zip(decoded.tensors, tensors, strict=True)]
    if torch.is_grad_enabled() and any(needs):
        return _forward(op, options, tensors, dtype, needs)[:-1]
    # Calls that wait for the device cannot be captured in a CUDA graph: those with labels or offsets, which kernels
    # read on the host, and those that are graded or timed.
    waits = any(not x.is_floating_point() and x.dtype != torch.bool for x in tensors)
    waits = waits or any(value for name, value in decoded.config if name in ("validate", "bench"))
    with torch.no_grad():
        return (_infer_uncaptured if waits else _infer)(op, options, tensors, dtype)


def _custom_op(name: str, schema: str, capturable: bool) -> Any:
    tags = [torch.Tag.needs_exact_strides, *[torch.Tag.cudagraph_unsafe] * (not capturable)]
    schema = f"({_SHARED}, ScalarType? autocast{schema}) -> Tensor[]"

    def define(body: Callable[..., list[Tensor]]) -> Any:
        op = torch.library.custom_op(f"popcorn::{name}", body, mutates_args=(), schema=schema, tags=tags)
        add_shortcut(_LIBRARY, name, body)
        return op

    return define


def _run(op: str, options: str, tensors: Sequence[Tensor], autocast: torch.dtype | None) -> list[Tensor]:
    if not torch.is_grad_enabled():
        return Options.decode(op, options).run(autocast, tensors)
    with torch.no_grad():
        return Options.decode(op, options).run(autocast, tensors)


def _fake(op: str, options: str, tensors: Sequence[Tensor], autocast: torch.dtype | None) -> list[Tensor]:
    from popcorn._compile.tracing import empty_results  # imports sympy

    decoded = Options.decode(op, options)
    return empty_results(decoded.router, decoded.values(tensors), autocast)


_infer = _custom_op("infer", "", capturable=True)(_run)
_infer_uncaptured = _custom_op("infer_uncaptured", "", capturable=False)(_run)
_infer.register_fake(_fake)
_infer_uncaptured.register_fake(_fake)


# Not capturable: a CUDA graph must know of all the memory that outlives it, and the compiler cannot see the tape's.
@_custom_op("forward", ", bool[] needs", capturable=False)
def _forward(op: str, options: str, tensors: Sequence[Tensor], autocast: Any, needs: Sequence[bool]) -> list[Tensor]:
    """Returns the outputs, then a one-byte handle whose storage keeps the tape alive until backward."""
    tape, handle = Tape(), torch.zeros(1, dtype=torch.uint8, device="cpu")
    outputs = _with_autograd(tape.record, functools.partial(Options.decode(op, options).run, autocast), tensors, needs)
    vars(handle.untyped_storage())["popcorn_tape"] = tape
    return [*outputs, handle]


@_forward.register_fake
def _(op: str, options: str, tensors: Sequence[Tensor], autocast: Any, needs: Sequence[bool]) -> list[Tensor]:
    return [*_fake(op, options, tensors, autocast), torch.empty(1, dtype=torch.uint8, device="cpu")]


@_custom_op("backward", ", bool[] needs, Tensor[] results, Tensor[] grads", capturable=False)
def _backward(
    op: str,
    options: str,
    tensors: Sequence[Tensor],
    autocast: Any,
    needs: Sequence[bool],
    results: Sequence[Tensor],
    grads: Sequence[Tensor],
) -> list[Tensor]:
    *outputs, handle = results
    tape = vars(handle.untyped_storage()).pop("popcorn_tape", None)
    if tape is None or not tape.fits([*tensors, *outputs]):  # as in a second backward, under retain_graph
        tape, run = Tape(), functools.partial(Options.decode(op, options).run, autocast)
        outputs = _with_autograd(tape.record, run, tensors, needs)
    found = _with_autograd(tape.gradients, [*tensors, *outputs], grads)
    wanted = [x for x, need in zip(tensors, needs, strict=True) if need]
    return _fresh(list(map(_laid_out_like, wanted, found)), [*tensors, *results, *grads])


def _laid_out_like(x: Tensor, grad: Tensor | None) -> Tensor:
    if grad is None:
        return torch.zeros_like(x)
    if (x.is_contiguous() and grad.is_contiguous()) or grad.stride() == torch.empty_like(x, device="meta").stride():
        return grad
    return torch.empty_like(x).copy_(grad)


@_backward.register_fake
def _(op: str, options: str, tensors: Sequence[Tensor], autocast: Any, needs: Sequence[bool], *_: Any) -> list[Tensor]:
    return [torch.empty_like(x) for x, need in zip(tensors, needs, strict=True) if need]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    op, options, tensors, *rest = inputs
    ctx.constants = op, options, *rest
    ctx.save_for_backward(*tensors, *output)


def _differentiate(ctx: Any, grads: Sequence[Tensor]) -> tuple[Any, ...]:
    (op, options, dtype, needs), saved = ctx.constants, ctx.saved_tensors
    found = iter(_backward(op, options, saved[: len(needs)], dtype, needs, saved[len(needs) :], grads[:-1]))
    return None, None, [next(found) if need else None for need in needs], None, None


_forward.register_autograd(_differentiate, setup_context=_save)
