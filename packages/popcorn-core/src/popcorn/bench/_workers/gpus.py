"""Finds the machine's GPUs, and shares a schedule between those of one model."""

import os
from collections import defaultdict
from collections.abc import Sequence

import torch

from popcorn._records.record import stack_of
from popcorn.bench._workers.schedule import Schedule


def free_gpus() -> list[torch.device]:
    """The GPUs with at least 80% of their memory free."""
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [device for device in devices if _is_free(device)]


def _is_free(device: torch.device) -> bool:
    try:
        free, total = torch.cuda.mem_get_info(device)
    except RuntimeError:  # full, or in another process's exclusive use
        return False
    return free > 0.8 * total


def by_model(devices: Sequence[torch.device]) -> list[list[torch.device]]:
    groups = defaultdict(list)
    for device in devices:
        groups[stack_of(device)].append(device)
    return list(groups.values())


def split(schedule: Schedule, count: int) -> list[Schedule]:
    """At most `count` parts of about equal length, in order. A series shares kernels, so it is not split."""
    lengths: dict[int, int] = defaultdict(int)
    for item in schedule.items:
        lengths[item.series] += len(item.to_grade) + len(item.to_time)
    loads, owners = [0] * max(1, min(count, len(lengths))), {}
    for series, length in lengths.items():
        owners[series] = loads.index(min(loads))
        loads[owners[series]] += length
    return [
        Schedule([item for item in schedule.items if owners[item.series] == part], [] if part else schedule.refusals)
        for part in range(len(loads))
    ]


def only(indices: Sequence[int]) -> dict[str, str]:
    """The environment for a process that sees only these of the GPUs that this one sees."""
    by_hip = torch.version.hip and "HIP_VISIBLE_DEVICES" in os.environ
    variable = "HIP_VISIBLE_DEVICES" if by_hip else "CUDA_VISIBLE_DEVICES"
    visible = os.environ.get(variable)  # numbers, or the UUIDs of GPUs or of MIG instances
    return {variable: ",".join(visible.split(",")[index].strip() if visible else str(index) for index in indices)}


def alone(device: torch.device) -> tuple[str, dict[str, str]]:
    """The device's name, and the environment, for a process that sees no other GPU.

    Libraries take their limits from GPU 0 and leave a context on it, whichever GPU they then run on.
    """
    if device.type != "cuda" or torch.cuda.device_count() < 2:
        return str(device), {}
    return "cuda:0", only([device.index])
