"""Skips a first-party kernel's host code by replaying the allocations and launches that it made on an earlier call.

The calls must share shapes, strides, dtypes, device, 16-byte alignment, scalars, needs for gradients and modes.
Dispatch's key ensures that for the forward pass. The backward pass has its own key, of gradients and residuals.
"""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, is_grad_enabled

from popcorn import _compat
from popcorn._autograd import Backward, Forward, as_tuple, direct_apply, no_second_derivative, unviewed
from popcorn._compat import (
    get_current_graph_task_keep_graph,
    get_deterministic_algorithms,
    is_any_autocast_enabled,
    len_torch_dispatch_stack,
)
from popcorn._runtime.launch import is_profiled
from popcorn._runtime.recording import Recorder, Unrepeatable
from popcorn._runtime.tuning import tunable

Run = Callable[..., Any]
Tensors = Sequence[Tensor | None]

_MOST_LAYOUTS = 8  # of gradients and residuals, for one kind of call


class SecondOrder(Protocol):
    """What dispatch supplies so that the reference can compute derivatives that a kernel cannot."""

    freed: int  # how many leading inputs it can do without
    give_up: Callable[[Exception], None] | None  # raises a backward's error again, unless the reference may take over

    def around(self, run: Run) -> Run: ...
    def autocast(self) -> torch.dtype | None: ...
    def stand_ins(self, node: Any, residuals: Tensors) -> Sequence[Tensor] | None: ...
    def gradients(
        self, values: list[Any], wanted: Sequence[Any], grads: Mapping[int, Tensor], dtype: torch.dtype | None
    ) -> Tensors: ...


def first_party(run: Run) -> Run:
    """Marks a function that launches only through this package. A recording would miss the launches of any other."""
    vars(run)["is_first_party"] = True
    return run


def is_first_party(run: Run) -> bool:
    return getattr(run, "is_first_party", False) is True


def _is_watched() -> Any:
    """Whether the tuner, a dispatch mode or a profiler is active. They need the kernel's real host code to run."""
    return tunable.override or len_torch_dispatch_stack() or is_profiled()


def _cast() -> torch.dtype | bool:
    return torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")


def can_record(values: Sequence[Any]) -> bool:
    on_gpu = any(isinstance(x, Tensor) and x.is_cuda for x in values)
    return not _is_watched() and not (on_gpu and torch.cuda.is_current_stream_capturing())


def specialise(run: Run, values: Sequence[Any], second_order: SecondOrder | None = None) -> Run | None:
    """The replay of a call that has run before, if it can have one. It includes `second_order`."""
    try:
        return record(run, values, second_order) if can_record(values) else None
    except Exception:  # a dry run has no effects, and the real call will raise whatever is the caller's to see
        return None


def record(run: Run, values: Sequence[Any], second_order: SecondOrder | None = None) -> Run:
    """`specialise`, but raises `Unrepeatable` with the reason."""
    fallback = second_order.around(run) if second_order else run
    recorder = _TrainingRecorder(values)
    with recorder:
        result = run(*recorder.values)
    if recorder.passes:
        return recorder.replay(result, fallback, second_order)
    if is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in values):
        raise Unrepeatable("a gradient that does not come from `differentiable`")
    return _straight_line(recorder, result, fallback)


def _straight_line(recorder: Recorder, result: Any, fallback: Run) -> Run:
    lines = [*recorder.body(as_tuple(result)), f"return {recorder.expression(result)}"]
    return _guarded(recorder, lines, fallback)


def _guarded(recorder: Recorder, lines: Sequence[str], fallback: Run) -> Run:
    """A function of the recorded arguments, which runs `lines` unless a mode outside dispatch's key has changed."""
    arguments, constant, device = ", ".join(recorder.parameters), recorder.constant, recorder.index
    changed = f"{constant(_is_watched)}()"
    if is_any_autocast_enabled():
        changed += f" or {constant(_cast)}() is not {constant(_cast())}"
    guards = [f"if {changed}: return {constant(fallback)}({arguments})"]
    if torch.cuda.device_count() > 1:  # a replay allocates on the current device
        elsewhere = f"{constant(_compat.cuda_getDevice)}() != {device}"
        guards += [f"if {elsewhere}: return {constant(_on_device)}({device}, replay, {arguments})"]
    return recorder.function(recorder.parameters, [*guards, *lines])


def _on_device(device: int, run: Run, *values: Any) -> Any:
    with torch.cuda.device(device):
        return run(*values)


def _is_constant(x: Any) -> bool:
    return all(map(_is_constant, x)) if isinstance(x, tuple) else isinstance(x, Hashable) and not isinstance(x, Tensor)


class _Passes:
    """The replayed forward and backward of one kind of call. `places` are the tensors' positions in the arguments."""

    forward: Run  # takes the context and the tensors
    second_order: Callable[[Any, Tensors, Tensors], Tensors] | None = None  # takes the context, gradients and residuals
    give_up: Callable[[Exception], None] | None = None

    def __init__(self, backward: Backward, args: Sequence[Any]) -> None:
        self.places = [i for i, x in enumerate(args) if isinstance(x, Tensor)]
        self.needs = tuple(isinstance(x, Tensor) and x.requires_grad for x in args)
        self._backward, self._constants = backward, [None if isinstance(x, Tensor) else x for x in args]
        self.outputs = 0
        self.tensor_outputs: set[int] = set()  # the positions of those that are not None
        self.backwards: dict[Hashable, Run] = {}
        self._refused: set[Hashable] = set()

    def backward(self, *tensors: Tensor | None) -> Tensors:
        """Takes the gradients and then the residuals."""
        found = self._backward(self.needs, tensors[: self.outputs], tensors[self.outputs :], *self._constants)
        return None, *[found[i] if i < len(found) else None for i in self.places]

    def backward_for(self, key: Hashable, tensors: Tensors) -> Run:
        if len(self.backwards) + len(self._refused) >= _MOST_LAYOUTS or not can_record(tensors):
            return self.backward
        if replayed := specialise(self.backward, tensors):
            self.backwards[key] = replayed
        elif key in self._refused:
            self.backwards[key] = self.backward
        else:  # a first refusal may only mean that its kernels are not compiled yet
            self._refused.add(key)
        return replayed or self.backward


class Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: _Passes, *tensors: Tensor) -> Any:
        ctx.passes = passes
        return passes.forward(ctx, *tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensors:
        passes = ctx.passes
        if is_grad_enabled():
            if not passes.second_order:
                raise no_second_derivative()
            return None, *passes.second_order(ctx, grads, ctx.saved_tensors)
        tensors = grads + ctx.saved_tensors
        if len_torch_dispatch_stack():  # a dispatch mode's tensors may be fake, and have no address
            return passes.backward(*tensors)
        # Saved-tensor hooks may hand a residual back in another layout.
        layouts = [
            (x.__class__, x.dtype, x.is_contiguous() or x.stride(), x.data_ptr() & 15) for x in tensors if x is not None
        ]
        key = get_deterministic_algorithms(), is_any_autocast_enabled(), get_current_graph_task_keep_graph(), *layouts
        try:
            return (passes.backwards.get(key) or passes.backward_for(key, tensors))(*tensors)
        except Exception as error:
            if not (passes.give_up and passes.second_order):
                raise
            passes.give_up(error)
        return None, *passes.second_order(ctx, grads, tensors[len(grads) :])


_apply = direct_apply(Replayed)


class _TrainingRecorder(Recorder):
    """Also records a function whose only work is one call of a `differentiable` kernel."""

    passes: _Passes | None = None

    def apply(self, forward: Forward, backward: Backward, args: Sequence[Any]) -> Any:
        if self.passes or self.steps:
            self.refuse("work outside the passes")
        self.passes = _Passes(backward, args)
        self._inputs = [self.name(args[i]) for i in self.passes.places]
        if len(set(self._inputs)) < len(self._inputs):
            self.refuse("a tensor that is passed twice")
        if not all(isinstance(x, Tensor) or _is_constant(x) for x in args):
            self.refuse("an argument that calls cannot share")
        with torch.no_grad():
            outputs, self._residuals = forward(self.passes.needs, *args)
            self._outputs = unviewed(outputs)
        self._length, self.passes.outputs = len(self.steps), len(as_tuple(outputs))
        return self._outputs

    def replay(self, result: Any, fallback: Run, second_order: SecondOrder | None) -> Run:
        assert self.passes
        outputs = as_tuple(self._outputs)
        slots = {id(y): slot for slot, y in enumerate(outputs) if y is not None}
        returned = [None if y is None else slots.get(id(y), -1) for y in as_tuple(result)]
        if len(self.steps) > self._length or -1 in returned:
            self.refuse("work outside the passes")
        self.passes.tensor_outputs = {slot for slot, y in enumerate(outputs) if y is not None}
        saving = f"ctx.to_save = {self.expression(tuple(self._residuals))}"
        lines = [*self.body([*outputs, *self._residuals]), saving, f"return {self.expression(self._outputs)}"]
        self.passes.forward = self.function(["ctx", *self._inputs], lines)

        call = f"{self.constant(_apply)}({self.constant(self.passes)}, {', '.join(self._inputs)})"
        if result is self._outputs:
            lines = [f"return {call}"]
        else:
            picks = ["None" if slot is None else f"y[{slot}]" for slot in returned]
            picked = picks[0] if isinstance(result, Tensor) else f"({', '.join(picks)},)"
            lines = [f"y = {call}{',' * isinstance(self._outputs, Tensor)}", f"return {picked}"]
        if second_order:
            self.passes.second_order = self._from_residuals(second_order, returned)
            self.passes.give_up = second_order.give_up
            if not self.passes.second_order:
                hooked = second_order.around(self.function(self.parameters, lines))
                lines = [f"return {self.constant(hooked)}({', '.join(self.parameters)})"]
        return _guarded(self, lines, fallback)

    def _from_residuals(
        self, second_order: SecondOrder, returned: Sequence[int | None]
    ) -> Callable[[Any, Tensors, Tensors], Tensors] | None:
        """The reference's gradients for the Function's tensors, if it saves all the inputs that they take."""
        saved = {self.name(x): slot for slot, x in enumerate(self._residuals) if x is not None}
        needed = [(name, x) for name, x in zip(self.parameters, self.values, strict=True)][second_order.freed :]
        if any(isinstance(x, Tensor) and name not in saved for name, x in needed):
            return None
        sources = [(saved[name], None) if isinstance(x, Tensor) else (None, copy.copy(x)) for name, x in needed]
        wanted = [isinstance(x, Tensor) and x.requires_grad for x in self.values]
        order, dtype = [self.parameters.index(name) for name in self._inputs], second_order.autocast()

        def gradients(ctx: Any, grads: Tensors, residuals: Tensors) -> Tensors:
            if (stand_ins := second_order.stand_ins(ctx, residuals)) is None:
                raise no_second_derivative()
            values = [*stand_ins, *(scalar if slot is None else residuals[slot] for slot, scalar in sources)]
            seeds = {
                i: grad for i, slot in enumerate(returned) if slot is not None and (grad := grads[slot]) is not None
            }
            found = second_order.gradients(values, wanted, seeds, dtype)
            return [found[i] for i in order]

        return gradients
