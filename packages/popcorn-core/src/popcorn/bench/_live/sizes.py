"""Inputs like a caller's, at its own size and at those around it, and whether there is memory to grade them."""

import contextlib
import math
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from popcorn._dispatch.metadata import CallMeta, Layout
from popcorn.bench._cases.inputs import Arguments, broadcast_axes, draw
from popcorn.bench._cases.sizes import Accepts, is_valid, resize, settle
from popcorn.spec._case import Case
from popcorn.spec._contract import Spec

_CHEAP_WORK = {"cpu": 2**20, "cuda": 2**27}  # up to which the larger size is three times the call's
_USABLE_SHARE = {"cpu": 0.5, "cuda": 0.85}  # of the free memory. Linux kills a process that takes too much


def neighbours(spec: Spec, case: Case, device: torch.device, accepts: Accepts) -> list[Case]:
    """A larger and a smaller case. Passes there cover the lengths that the next steps will have."""

    def scaled(factor: float) -> Case | None:
        wish = {name: _scaled(size, factor) for name, size in case.dims if name in spec.varying}
        plain = resize(spec, case, wish)
        return plain if is_valid(spec, plain) and accepts(plain) else settle(spec, case, wish, accepts)

    larger = scaled(3)
    if not larger or varying_work(spec, larger) > _CHEAP_WORK.get(device.type, _CHEAP_WORK["cpu"]):
        larger = scaled(1.5)
    return [found for found in dict.fromkeys([larger, scaled(1 / 3)]) if found and found != case]


def _scaled(size: int, factor: float) -> int:
    """Triton compiles again for a size of 1 and for a multiple of 16, so a size stays in its class.

    A large one gets many divisors, so that it can be made of copies of a few rows.
    """
    if size <= 1:
        return size
    aligned = size % 16 == 0
    step = (48 if size >= 480 else 16) if aligned else 15 if size >= 150 else 1
    found = max(2, step, step * (math.ceil if factor > 1 else math.floor)(size * factor / step))
    return found if aligned or found % 16 else found + (step if factor > 1 else -step)


def fixed_elements(spec: Spec, case: Case) -> int:
    """Those of the tensors that don't grow with the batch, such as weights."""
    facts = spec.facts(case)
    return sum(math.prod(spec.shape(name, facts)) for name, _ in case.dtypes if is_fixed(spec, name))


def is_fixed(spec: Spec, name: str) -> bool:
    param = spec.tensors[name]
    return not param.leading and not any(n in spec.varying or n in spec.derived for a in param.axes for n in a.names)


def varying_work(spec: Spec, case: Case) -> float:
    return max(1.0, spec.work(spec.facts(case)) - fixed_elements(spec, case))


def usable_bytes(device: torch.device) -> float:
    """What measuring may take without endangering the job."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return _USABLE_SHARE["cuda"] * (torch.cuda.mem_get_info(device)[0] + cached)
    free = 8.0 * 2**30  # where the system doesn't say
    with contextlib.suppress(OSError, ValueError, IndexError):
        free = 1024 * int(re.findall(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())[0])
        group = Path("/sys/fs/cgroup")
        used = int(re.findall(r"(?m)^anon (\d+)", (group / "memory.stat").read_text())[0])
        free = min(free, int((group / "memory.max").read_text()) - used)
    return _USABLE_SHARE["cpu"] * free


def broadcast_like(meta: CallMeta) -> list[tuple[str, int]]:
    """(tensor, index) for each axis that the caller broadcasts."""
    spec, layouts = meta.spec, dict(meta.layouts)

    def is_broadcast(name: str, index: int) -> bool:
        position = index - len(spec.tensors[name].axes)
        return -position > len(layouts[name].shape) or layouts[name].shape[position] == 1

    return [(name, index) for name, index in broadcast_axes(spec, meta.case) if is_broadcast(name, index)]


def drawn_like(meta: CallMeta, case: Case) -> Arguments:
    """Dense values for `case`, in which `...` is one axis."""
    return draw(meta.spec, case, meta.device, seed=2, broadcast=broadcast_like(meta))


def laid_out(meta: CallMeta, case: Case, dense: Mapping[str, object], overlap: bool = True) -> Arguments:
    """The values in the caller's layouts. Without `overlap`, an expanded tensor is left dense and keeps its values."""
    arguments = dict(dense)
    for name, layout in meta.layouts:
        x = dense[name]
        assert isinstance(x, Tensor)
        if not overlap and layout.strides and 0 in layout.strides:
            layout = Layout(layout.shape, None, layout.offset, layout.requires_grad)
        if case.dims != meta.case.dims:
            layout = _resized(layout, x.shape)
        arguments[name] = layout.holding(x.reshape(layout.shape))
    return arguments


def _resized(layout: Layout, shape: tuple[int, ...]) -> Layout:
    """The same order of axes, and the same gaps between their slices."""
    if not layout.strides:
        return Layout(tuple(shape), None, layout.offset, layout.requires_grad)
    # Of several leading axes the innermost stands for all; a missing one is added.
    old = ([(1, 0)] * len(shape) + list(zip(layout.shape, layout.strides, strict=True)))[-len(shape) :]
    strides, old_extent, extent = [0] * len(shape), 1, 1
    for axis in sorted(range(len(shape)), key=lambda axis: (old[axis][0] == 1, old[axis][1], -axis)):
        size, stride = old[axis]
        if stride or size == 1:
            strides[axis] = extent + (max(0, stride - old_extent) if size > 1 else 0)
            old_extent, extent = size * stride, shape[axis] * strides[axis]
    return Layout(tuple(shape), tuple(strides), layout.offset, layout.requires_grad)
