"""Records what a function allocates and launches, as straight-line code that does the same with other tensors.

Recording is a dry run. Nothing is launched, and it ends at the first thing that the code could not repeat.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor

from popcorn import _compat
from popcorn._compat import (
    address,
    empty_strided_cpu,
    empty_strided_cuda,
    pop_torch_dispatch_stack,
    push_on_torch_dispatch_stack,
    unwrapped,
)
from popcorn._runtime import driver

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# Autocast and the matmul precision don't affect these, so a replay may run them outside the function's own settings.
_COPIES = {"clone", "_to_copy", "copy_", "_unsafe_view"}
_FILLS = {"zeros", "zeros_like", "new_zeros", "zero_", "full", "full_like", "new_full", "fill_"}
_TYPE_QUERIES = {"promote_types", "result_type", "can_cast"}  # not recorded, as their results depend only on dtypes
# Inductor's allocators skip the dispatcher, and take half the time of `torch.empty`.
_ALLOCATORS = {"cpu": empty_strided_cpu, "cuda": empty_strided_cuda}
_LOWEST_ADDRESS = 2**40  # of device memory; no size or stride is this large


class Unrepeatable(Exception):
    """The message names what the function did."""


@dataclass(frozen=True)
class _Step:
    code: str
    tensors: Sequence[str]  # the names that it reads or writes


def _identity(x: Tensor) -> tuple[int, int]:
    """Identifies a tensor without keeping it alive, so that a dry run frees its temporaries when a real one would."""
    return address(x), x.data_ptr()


@functools.lru_cache(maxsize=1024)
def _maker(source: str) -> Callable[..., Callable[..., Any]]:
    """Compiles a replay's source. Sizes are passed in as constants, so calls of different lengths share it."""
    scope: dict[str, Any] = {}
    exec(compile(source, "<popcorn replay>", "exec"), scope)
    return scope["make"]


class Recorder:
    """Inside `with`, stands in for the driver, and sees every PyTorch operation below autograd."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.device = next(x.device for x in values if isinstance(x, Tensor))
        self.index = next(x.get_device() for x in values if isinstance(x, Tensor))
        # An alias for each, so that two arguments are told apart even if they are one tensor this time.
        self.values = [x.detach().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x for x in values]
        self.parameters = [f"a{i}" for i in range(len(values))]
        pairs = zip(self.values, self.parameters, strict=True)
        self._names = {_identity(x): name for x, name in pairs if isinstance(x, Tensor)}
        self._made: list[str] = []
        self._allocated: set[str] = set()
        self._borrowed = set(self.parameters)  # the arguments, and views of them
        self._constants: list[Any] = []
        self._stream = _compat.cuda_getCurrentRawStream(self.index)
        self.steps: list[_Step] = []
        self.launches = 0

    def __enter__(self) -> None:
        # Not as a TorchDispatchMode, which imports the compiler and sets flags that all threads share.
        push_on_torch_dispatch_stack(self)
        driver.THREAD.recorder = self

    def __exit__(self, *_: object) -> None:
        driver.THREAD.recorder = None
        pop_torch_dispatch_stack(None)

    def refuse(self, what: str) -> NoReturn:
        raise Unrepeatable(what)

    def apply(self, forward: Any, backward: Any, args: Sequence[Any]) -> Any:
        self.refuse("a call under autograd")

    def name(self, x: Tensor) -> str:
        return self._names.get(_identity(x)) or self.refuse("a tensor from outside the call")

    def constant(self, value: Any) -> str:
        self._constants.append(value)
        return f"c{len(self._constants) - 1}"

    def expression(self, value: Any) -> str:
        """Code for a tensor, None, or a tuple of them."""
        if isinstance(value, tuple | list):
            return f"({''.join(f'{self.expression(item)}, ' for item in value)})"
        if value is not None and not isinstance(value, Tensor):
            self.refuse("a result that is not a tensor")
        return "None" if value is None else self.name(value)

    def _define(self, x: Any) -> str:
        if not isinstance(x, Tensor) or x.device != self.device:
            self.refuse("a result that is not on the device")
        self._names[_identity(x)] = name = f"t{len(self._made)}"
        self._made.append(name)
        return name

    def _add(self, code: str, *tensors: str) -> None:
        if _compat.cuda_getCurrentRawStream(self.index) != self._stream:
            self.refuse("work on another stream")
        self.steps.append(_Step(code, tensors))

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, op.overloadpacket.__name__
        if kind in _TYPE_QUERIES:
            return op(*args, **kwargs)
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        # The offset that as_strided takes is counted from the storage, and so differs between calls.
        views = op.is_view and len(tensors) == 1 and kind != "as_strided"
        if not (views or kind in _ALLOCATIONS or kind in _COPIES or kind in _FILLS):
            self.refuse(str(op))
        if kind.endswith("_") and self.name(args[0]) in self._borrowed:
            self.refuse("a write to an argument")  # copies and fills do run while recording
        result = op(*args, **kwargs)
        if kind in _ALLOCATIONS:
            form = ", ".join(map(self.constant, (tuple(result.shape), result.stride(), result.dtype)))
            self._allocated.add(name := self._define(result))
            self._add(f"{name} = empty({form})", name)
            return result
        read = [*map(self.name, tensors)]
        if kind == "detach" and read[0] in self._allocated:  # under a dispatch mode, factories detach their result
            self._names[_identity(result)] = read[0]
            return result
        texts = [self.name(x) if isinstance(x, Tensor) else self.constant(x) for x in (*args, *kwargs.values())]
        keywords = map("{}={}".format, kwargs, texts[len(args) :])
        code = f"{self.constant(unwrapped(op))}({', '.join([*texts[: len(args)], *keywords])})"
        if any(result is x for x in tensors):
            self._add(code, *read)
            return result
        several = isinstance(result, list)
        written = [*map(self._define, result if several else [result])]
        self._add(f"{', '.join(written)}{',' * several} = {code}", *read, *written)
        if views and read[0] in self._borrowed:
            self._borrowed.update(written)
        return result

    def launch(
        self, launch: driver.Launch, blocks: int, tensors: Sequence[Tensor | None], scalars: Sequence[float]
    ) -> None:
        names = self._launched(launch.function.device, tensors, scalars)
        pointers = "".join(f"{name}.data_ptr(), " if name else "0, " for name in names)
        pack, sizes, attributes, tail = map(self.constant, launch.prepacked(len(tensors), scalars))
        grid, send, handle, retry = map(
            self.constant, (blocks, launch.send, launch.function.handle, launch.send_in_context)
        )
        self._add(f"{pack}(buffer, 0, {grid}, {sizes}, stream, {attributes}, {pointers}{tail})", *filter(None, names))
        self._add(f"if {send}(config, {handle}, table, None): {retry}()", *filter(None, names))

    def launch_with(
        self, run: Callable[..., None], device: int, tensors: Sequence[Tensor | None], scalars: Sequence[float]
    ) -> None:
        """`run` takes the stream and the tensors."""
        names = self._launched(device, tensors, scalars)
        self._add(f"{self.constant(run)}(stream, {', '.join(map(str, names))})", *filter(None, names))

    def _launched(self, device: int, tensors: Sequence[Tensor | None], scalars: Sequence[float]) -> list[str | None]:
        if device != self.index:
            self.refuse("a launch on another device")
        if any(isinstance(n, int) and n >= _LOWEST_ADDRESS for n in scalars):
            self.refuse("an integer that may be an address")
        self.launches += 1
        return [None if x is None else self.name(x) for x in tensors]

    def body(self, kept: Sequence[Any]) -> list[str]:
        """The recorded steps. Each tensor that is not `kept` is freed after its last use."""
        if not self.launches:
            self.refuse("no launch")
        last = {name: n for n, step in enumerate(self.steps) for name in step.tensors}
        freed = set(self._made) - {self.name(x) for x in kept if isinstance(x, Tensor)}
        lines = ["buffer, config, table = thread.buffer", f"stream = current_stream({self.index})"]
        for n, step in enumerate(self.steps):
            lines += [step.code, *(f"del {name}" for name in sorted(freed) if last[name] == n)]
        return lines

    def function(self, parameters: Sequence[str], lines: Sequence[str]) -> Callable[..., Any]:
        names = ", ".join(f"c{i}" for i in range(len(self._constants)))
        header = f"def make(empty, thread, current_stream, {names}):\n    def replay({', '.join(parameters)}):"
        make = _maker("\n        ".join([header, *lines]) + "\n    return replay")
        return make(_ALLOCATORS[self.device.type], driver.THREAD, _compat.cuda_getCurrentRawStream, *self._constants)
