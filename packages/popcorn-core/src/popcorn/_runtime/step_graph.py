"""CUDA graphs of decoding steps. Those that replay on one stream never overlap, so they share their memory."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from popcorn._compat import pop_torch_dispatch_stack, push_on_torch_dispatch_stack
from popcorn._runtime.graphs import Pool

# Held during a capture, which another thread's random draw or synchronisation would break, and during a replay, which
# would overwrite the results that another thread has yet to copy out of the shared memory.
LOCK = threading.RLock()
_GENERATING: list[int] = []  # the thread of each call of `generate` that is under way
_SMALL_POOL_BYTES = 2**27


class Waits(RuntimeError):
    """A step needs a value on the host, so it cannot be captured."""


_POOLS: dict[torch.cuda.Stream, Pool] = {}  # by the stream on which their graphs replay


@contextlib.contextmanager
def generating() -> Iterator[None]:
    """Waits for a capture in another thread to end, and tells other threads not to begin one."""
    with LOCK:
        _GENERATING.append(threading.get_ident())
    try:
        yield
    finally:
        _GENERATING.remove(threading.get_ident())


def is_alone() -> bool:
    """Whether no other thread is generating. That stays true for as long as `LOCK` is held."""
    return set(_GENERATING) <= {threading.get_ident()}


class _NoWaits:
    """Raises before an operation could wait for the device, which would leave the capture broken."""

    def __enter__(self) -> None:
        push_on_torch_dispatch_stack(self)

    def __exit__(self, *_: object) -> None:
        pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, op.overloadpacket.__name__
        if kind in ("index", "index_put", "index_put_"):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        elif kind in ("_to_copy", "copy_"):
            target = args[0].device if kind == "copy_" else kwargs.get("device") or args[0].device
            waits = target.type != args[kind == "copy_"].device.type
        else:
            waits = torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags
        if waits and any(isinstance(x, Tensor) and x.is_cuda for x in args):
            raise Waits(f"{op} waits for the device")
        return op(*args, **kwargs)


@contextlib.contextmanager
def stepping(inference: bool = False) -> Iterator[None]:
    """For a step and its capture: no gradients, and autocast keeps no copy of a weight."""
    caches = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.inference_mode(inference), torch.no_grad():
            yield
    finally:
        torch.set_autocast_cache_enabled(caches)


def warming_up() -> Any:
    """Has dispatch make its final choices at once, as it does for a checkpoint. It cannot measure in a capture."""
    return torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x)


def capture_step(run: Callable[[], object], device: torch.device, may_wait: bool = True) -> torch.cuda.CUDAGraph:
    """A graph for the device's current stream. Replaying another one may overwrite whatever `run` allocates.

    Watching for waits doubles the time, so a step that has been captured before is spared that.
    """

    def guarded() -> None:
        with _NoWaits() if may_wait else contextlib.nullcontext():
            run()

    with LOCK, torch.cuda.device(device):
        return _POOLS.setdefault(torch.cuda.current_stream(), Pool()).capture(guarded)


def drop_large_pools() -> bool:
    """Lets PyTorch reclaim them once their graphs are gone, and returns whether there were any. It does not wait."""
    with LOCK:
        large = [pool for pool in _POOLS.values() if pool.size > _SMALL_POOL_BYTES]
        for pool in large:
            pool.drop()
        return bool(large)


def free_large_pools() -> None:
    """A small pool stays, since freeing one waits for the device and empties PyTorch's whole cache."""
    with LOCK:
        if drop_large_pools():
            torch.cuda.empty_cache()
