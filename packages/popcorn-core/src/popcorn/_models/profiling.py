"""Where the time of one step goes."""

from collections.abc import Callable

import torch

Row = tuple[str, int, float]  # a name, its count, and its own milliseconds


def profile(step: Callable[[], object]) -> dict[str, list[Row]]:
    """The kernels under "device" and the operations under "host", longest first. A side without any is left out."""
    with torch.profiler.profile() as profiler:
        step()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    found: dict[str, list[Row]] = {"device": [], "host": []}
    for event in profiler.key_averages():
        if event.device_type == torch.autograd.DeviceType.CPU:
            found["host"].append((event.key[:200], event.count, event.self_cpu_time_total / 1e3))
        elif not event.is_user_annotation:
            found["device"].append((event.key[:200], event.count, event.self_device_time_total / 1e3))
    return {side: sorted(rows, key=lambda row: -row[2]) for side, rows in found.items() if rows}
