"""Captures CUDA graphs without the synchronising, garbage collection and emptying of caches of `torch.cuda.graph`."""

import contextlib
import gc
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from popcorn._runtime.autocast import autocast_dtype


def _capture(run: Callable[[], object], stream: torch.cuda.Stream, pool: Any) -> torch.cuda.CUDAGraph:
    """The graph of what `run` launches. If that raises, so does this, and the device stays usable."""
    graph = torch.cuda.CUDAGraph()
    # Other threads, such as a data loader's, may use the device meanwhile.
    with _without_collection(), torch.cuda.stream(stream):
        with torch.inference_mode(False):  # this may create the generator's state, which every later capture writes to
            graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            run()
            graph.capture_end()
        except BaseException:
            _abandon(graph)
            raise
    return graph


class Pool:
    """Captures graphs that share their memory, so only one of them may run at a time."""

    def __init__(self) -> None:
        self.size = 0  # the bytes that its captures have reserved
        self._stream: torch.cuda.Stream | None = None
        self._last: torch.cuda.CUDAGraph | None = None  # PyTorch reuses a pool only while one of its graphs lives

    def capture(self, run: Callable[[], object]) -> Any:
        self._stream, before = self._stream or torch.cuda.Stream(), torch.cuda.memory_reserved()
        self._last = _capture(run, self._stream, self._last and self._last.pool())
        self.size += torch.cuda.memory_reserved() - before
        return self._last

    def drop(self) -> None:
        """Lets PyTorch reclaim the memory once the graphs are gone. Later captures get new memory."""
        self._last, self.size = None, 0


def kernel_switches(device: torch.device) -> Hashable:
    """PyTorch's settings that decide which kernels a graph holds."""
    matmul = torch.backends.cuda.matmul
    sums = matmul.allow_bf16_reduced_precision_reduction, matmul.allow_fp16_reduced_precision_reduction
    exact = torch.are_deterministic_algorithms_enabled()
    return autocast_dtype(device), exact, matmul.fp32_precision, matmul.allow_fp16_accumulation, sums


def generator_of(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """A collection may destroy an old graph, which is not allowed during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _abandon(graph: torch.cuda.CUDAGraph) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # A wait for the device has voided the capture. The generator refuses to draw until another one has ended.
        with contextlib.suppress(RuntimeError):
            other = torch.cuda.CUDAGraph()
            other.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device="cuda")
            other.capture_end()
