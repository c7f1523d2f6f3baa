"""What one call launches, according to PyTorch's profiler."""

import gc
from typing import Any

from torch.profiler import DeviceType, ProfilerActivity, profile

from popcorn._loop.fresh import repeat
from popcorn.bench._timing.timer import Step

_CALLS = 3


def launched_by(step: Step) -> list[dict[str, Any]]:
    """A row for each GPU kernel, or on a CPU for each operator."""
    on_gpu = step.device.type == "cuda"
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as profiler:
        repeat(step, _CALLS)
    # Triton learns a kernel's registers and spills as it loads it. Of its variants, the newest counts.
    loaded = (x for x in gc.get_objects() if type(x).__name__ == "CompiledKernel" and hasattr(x, "n_spills"))
    compiled = {kernel.name: kernel for kernel in loaded}
    return [
        {
            "kernel": event.key,
            "launches": -(-event.count // _CALLS),
            "time_ms": (event.self_device_time_total if on_gpu else event.self_cpu_time_total) / _CALLS / 1e3,
            "registers": compiled[event.key].n_regs if event.key in compiled else None,
            "spills": compiled[event.key].n_spills > 0 if event.key in compiled else None,
        }
        for event in profiler.key_averages()
        if (event.device_type == DeviceType.CUDA) == on_gpu
    ]
