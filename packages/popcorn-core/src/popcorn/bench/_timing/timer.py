"""Times forward and backward passes. On a GPU each pass starts with a cold L2 cache."""

import functools
import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from popcorn._autograd import as_tuple
from popcorn._compat import cuda_sleep
from popcorn._records.record import Timing
from popcorn._runtime import replay
from popcorn.bench._cases.inputs import generator
from popcorn.bench._grading.solution import Function
from popcorn.spec._binding import differentiable
from popcorn.spec._contract import Spec

_FEWEST_REPEATS, _MOST_REPEATS = 3, 15
_MOST_COLD_REPEATS = 7  # device times vary far less than host times
_SECONDS = 0.02  # what the repeats aim to take; slow calls get the fewest
_ONCE_FROM_SECONDS = 0.2  # a call this slow, usually a reference's loop, is timed once and has no spread
_CYCLES_PER_MS = 2_000_000
_LONGEST_HEAD_START_MS = 4.0  # a pass that takes longer to issue is bound by the host, and is timed as such
_PATIENCE_SECONDS = 10.0
_SHARED_FROM_MS = 0.3  # an idle GPU answers in tens of microseconds, and a process's turn on it lasts milliseconds
# A timing whose spread exceeds these is repeated. On a quiet H100 that is 0.4% of timings; on a busy host, such timings
# were up to 46 times off.
_STEADY_SHARE, _STEADY_MS = 0.15, 0.001
_MOST_ATTEMPTS = 4
_PAUSE_SECONDS = 0.05

BUSY = "another process is using the GPU"


class Step:
    """One call of `fn`, with a backward pass if `grad`. A first-party kernel is replayed, as dispatch would."""

    def __init__(
        self,
        spec: Spec,
        fn: Function,
        arguments: Mapping[str, Any],
        grad: bool,
        trainable: Collection[str] | None = None,
        autocast: torch.dtype | None = None,
    ) -> None:
        own = {name: value.detach() if isinstance(value, Tensor) else value for name, value in arguments.items()}
        leaves = [x for name, x in differentiable(spec, own).items() if trainable is None or name in trainable]
        self._leaves = [x.requires_grad_() for x in leaves] if grad else []
        self.device = next(value.device for value in own.values() if isinstance(value, Tensor))
        cast: Any = torch.autocast(self.device.type, autocast, cache_enabled=False) if autocast else lambda run: run
        self.forward: Callable[[], Any] = cast(functools.partial(fn, *own.values()))
        with torch.set_grad_enabled(grad):
            outputs = as_tuple(self.forward())
            if replay.is_first_party(fn) and (replayed := cast(replay.specialise)(fn, tuple(own.values()))):
                self.forward = cast(functools.partial(replayed, *own.values()))
        self._live = [i for i, y in enumerate(outputs) if y is not None and y.requires_grad]
        rng = generator(self.device, "upstream")
        self._upstream = [outputs[i].new_empty(outputs[i].shape).normal_(generator=rng) for i in self._live]
        self.grad = bool(self._live)

    def prepare(self) -> None:
        """Called before each measured forward pass, off the clock."""

    def backward(self, result: Any) -> Any:
        outputs = as_tuple(result)
        return torch.autograd.grad([outputs[i] for i in self._live], self._leaves, self._upstream, allow_unused=True)

    def __call__(self) -> Any:
        return self.backward(self.forward()) if self.grad else self.forward()


def measure(step: Step, peak: bool = True) -> Timing:
    """Finding the `peak` memory resets PyTorch's own statistic of it, which a running job may be reading."""
    # Backward runs on this thread: a model pays the hand-over to autograd's thread once, not for each op.
    with torch.set_grad_enabled(step.grad), torch.autograd.set_multithreading_enabled(False):
        step.prepare()
        step()
        return _on_gpu(step, peak) if step.device.type == "cuda" else _on_host(step)


def measure_alone(step: Step) -> Timing:
    """`measure`, at a moment when no other process is computing on the device."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        if is_shared(step.device):
            time.sleep(_PAUSE_SECONDS)
            continue
        timing = measure(step)
        if not is_shared(step.device):
            return timing
    raise TimeoutError(f"{BUSY}; stop it, and `popcorn bench fill` will time what is left")


def measure_steadily(step: Step) -> Timing:
    """`measure_alone`, and again while a GPU's repeats disagree. A disturbance only adds time, so the least counts."""
    timings = [measure_alone(step)]
    while step.device.type == "cuda" and len(timings) < _MOST_ATTEMPTS and not is_steady(timings[-1]):
        time.sleep(_PAUSE_SECONDS)
        timings.append(measure_alone(step))
    return min(timings, key=lambda timing: timing.cost_ms)


def is_steady(timing: Timing) -> bool:
    return timing.spread_ms <= _STEADY_SHARE * timing.device_ms + _STEADY_MS


def is_shared(device: torch.device) -> bool:
    """Whether an empty kernel has to wait its turn. A list of processes would miss those of other containers."""
    if device.type != "cuda":
        return False
    torch.cuda.synchronize(device)

    def round_trip() -> None:
        cuda_sleep(1)
        torch.cuda.synchronize(device)

    waits = []
    for _ in range(5):
        time.sleep(5e-5)  # long enough for the device to turn to whoever is waiting
        waits.append(_clocked(round_trip)[1])
    return statistics.median(waits) > _SHARED_FROM_MS


def _repeats(seconds: float) -> int:
    return 1 if seconds > _ONCE_FROM_SECONDS else max(_FEWEST_REPEATS, min(_MOST_REPEATS, int(_SECONDS / seconds)))


def _summary(samples: Sequence[float]) -> tuple[float, float]:
    if len(samples) < 2:
        return sum(samples), 0.0
    low, middle, high = statistics.quantiles(samples, n=4, method="inclusive")
    return middle, high - low


def _clocked(fn: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return fn(*args), (time.perf_counter() - start) * 1e3


def _issue_ms(step: Step) -> float:
    step.prepare()
    return _clocked(step)[1]


def _on_host(step: Step) -> Timing:
    forward, backward = [], []
    for _ in range(_repeats(_issue_ms(step) / 1e3)):
        step.prepare()
        result, took = _clocked(step.forward)
        forward.append(took)
        if step.grad:
            backward.append(_clocked(step.backward, result)[1])
        del result
    return Timing(*_summary(forward), *_summary(backward), 0.0, None)


def _on_gpu(step: Step, with_peak: bool) -> Timing:
    device = step.device
    # Reading, not writing: dirty lines would be written back during the pass that is being timed.
    buffer = torch.empty(torch.cuda.get_device_properties(device).L2_cache_size // 2, device=device)
    step.prepare()
    torch.cuda.synchronize(device)
    before = torch.cuda.memory_allocated(device)
    if with_peak:
        torch.cuda.reset_peak_memory_stats(device)
    start = time.perf_counter()
    issued = [_clocked(step)[1]]
    torch.cuda.synchronize(device)
    repeats = _repeats(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated(device) - before if with_peak else None
    # Host time comes from back-to-back calls, as in a model. In the runs below, a kernel that synchronizes would be
    # charged for the device's artificial wait.
    issued += [_issue_ms(step) for _ in range(repeats * (repeats > _FEWEST_REPEATS))]
    host = statistics.median(issued)
    # The device waits while the host queues the whole pass, so that the events time the device alone.
    head_start = int(min(1.5 * host + 0.06, _LONGEST_HEAD_START_MS) * _CYCLES_PER_MS)
    events: tuple[list[Any], list[Any]] = [], []

    def timed(index: int, fn: Callable[..., Any], *args: Any) -> Any:
        begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        cuda_sleep(head_start)
        buffer.sum()
        begin.record()
        result = fn(*args)
        end.record()
        events[index].append((begin, end))
        return result

    for _ in range(min(repeats, _MOST_COLD_REPEATS)):
        step.prepare()
        result = timed(0, step.forward)
        if step.grad:
            timed(1, step.backward, result)
        del result
    torch.cuda.synchronize(device)
    forward, backward = ([begin.elapsed_time(end) for begin, end in pairs] for pairs in events)
    return Timing(*_summary(forward), *_summary(backward), host, peak)
