"""The candidate's side of a graded call: it repeats, in this process, the call that the parent's grader made."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from popcorn._autograd import as_tuple
from popcorn._compat import cuda_sleep
from popcorn._loop.channel import bytes_of
from popcorn._loop.guard import require_plain, snapshot
from popcorn.bench._grading.problem import Wrong, poison, same_bits
from popcorn.bench._grading.solution import Function, gradients
from popcorn.bench._grading.usage import _determinism_asked_for
from popcorn.spec._case import dtype_name
from popcorn.spec._contract import Spec

Modes = Mapping[str, Any]
_LATE_CYCLES = 2_000_000  # about a millisecond


def current_modes(device: torch.device) -> Modes:
    kind, on_gpu = device.type, device.type == "cuda"
    return {
        "grad": torch.is_grad_enabled(),
        "inference": torch.is_inference_mode_enabled(),
        "autocast": torch.is_autocast_enabled(kind) and dtype_name(torch.get_autocast_dtype(kind)),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "gpu": torch.cuda.current_device() if on_gpu else None,
        "side stream": on_gpu and torch.cuda.current_stream(device) != torch.cuda.default_stream(device),
    }


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _entered(modes: Modes, device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
            stack.callback(torch.cuda.synchronize, device)
            stack.enter_context(torch.cuda.device(modes["gpu"]))
        if modes["side stream"]:
            stack.enter_context(torch.cuda.stream(_side_stream(device)))
        if modes["deterministic"]:
            stack.enter_context(_determinism_asked_for())
        stack.enter_context(torch.inference_mode(modes["inference"]))
        stack.enter_context(torch.set_grad_enabled(modes["grad"]))
        if modes["autocast"]:
            stack.enter_context(torch.autocast(device.type, getattr(torch, modes["autocast"])))
        yield


@dataclass
class _Run:
    arguments: dict[str, Any]
    outputs: tuple[Any, ...]
    kept: dict[str, tuple[Tensor, Tensor]]  # what must stay as it is, and a copy of it


def _kept(x: Tensor) -> tuple[Tensor, Tensor]:
    return bytes_of(x), bytes_of(x).clone()


class Calls:
    """Keeps the last two calls' tensors, as a hazard may run two forward passes before a backward one."""

    def __init__(self, spec: Spec, fn: Function, device: torch.device) -> None:
        self._spec, self._fn, self._device = spec, fn, device
        self._runs: dict[int, _Run] = {}
        self._result_forms: list[tuple[torch.Size, torch.dtype]] = []

    def forget(self) -> None:
        self._runs.clear()

    def forward(self, number: int, values: Sequence[Any], again: Sequence[str], modes: Modes) -> Any:
        """Returns the outputs, and which of them want a gradient. `again` names arguments reused from the last call."""
        arguments = dict(zip(self._spec.names, values, strict=True))
        for name in again:
            earlier = self._runs[number - 1].arguments[name]
            bytes_of(earlier).copy_(bytes_of(arguments[name]))
            arguments[name] = earlier
        self._runs = {n: run for n, run in self._runs.items() if n == number - 1 and not again}
        tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
        kept = {f"the input {name}, or the memory around it": _kept(x) for name, x in tensors.items()}
        run = self._runs[number] = _Run(arguments, (), kept)
        late = [pair for pair, x in zip(kept.values(), tensors.values(), strict=True) if x.is_floating_point()]
        self._poison_free_memory([(x.shape, x.dtype) for x in tensors.values()])
        if modes["side stream"]:  # the inputs arrive late, so a kernel on any other stream reads NaN
            for own, _ in late:
                own.fill_(255)
        with _entered(modes, self._device):
            if modes["side stream"]:
                cuda_sleep(_LATE_CYCLES)
                for own, copy in late:
                    own.copy_(copy)
            run.outputs = as_tuple(self._fn(*arguments.values()))
            require_plain(run.outputs, self._device)
            copies = snapshot(run.outputs)
        self._result_forms = [(y.shape, y.dtype) for y in copies if y is not None]
        for i, (y, copy) in enumerate(zip(run.outputs, copies, strict=True)):
            if y is not None:
                kept[f"output {i} after returning it"] = y, copy
        self._check_kept()
        return copies, [y is not None and y.requires_grad for y in run.outputs]

    def backward(self, number: int, upstream: Mapping[int, Tensor], retain: bool, modes: Modes) -> dict[str, Tensor]:
        run = self._runs[number]
        inputs = {name: x for name, x in run.arguments.items() if isinstance(x, Tensor) and x.requires_grad}
        run.kept |= {f"upstream gradient {i}": _kept(seed) for i, seed in upstream.items()}
        self._poison_free_memory([(x.shape, x.dtype) for x in inputs.values()])
        with _entered(modes, self._device):
            found = gradients(run.outputs, upstream, inputs, retain)
            require_plain(found.values(), self._device)
            copies = snapshot(found.values())
        self._check_kept()
        return dict(zip(found, copies, strict=True))

    def _poison_free_memory(self, forms: list[tuple[torch.Size, torch.dtype]]) -> None:
        """Fills freed blocks with NaN, so that an uninitialised output cannot pass on an earlier call's results."""
        poison((forms + self._result_forms) * 2, self._device)

    def _check_kept(self) -> None:
        for run in self._runs.values():
            for what, pair in run.kept.items():
                if not same_bits(*pair):
                    raise Wrong(f"overwrote {what}")
