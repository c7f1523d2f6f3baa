"""Launches for the row norms in CUDA C++. A row too wide for one block's registers is spread over a cluster."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from popcorn._runtime.tuning import tunable
from popcorn.impls._cuda._kernel import PACK, is_aligned, kernel, packs_in_row
from popcorn.impls._cuda._teams import LINE, MOST_THREADS, WARP, Capacity, Teams, capacity, form_teams
from popcorn.impls._layout import Needs, Tensors, as_rows, block_for, count_rows, empty_rows, multiprocessors
from popcorn.plugin import dense

_forward_kernel = kernel("_cuda/norm.cu", "norm_forward", "PPPPPPqqqiiiff")
_backward_kernel = kernel("_cuda/norm.cu", "norm_backward", "PPPPPPqqqqiiiff")
_sum_kernel = kernel("_cuda/norm.cu", "norm_sum_shares", "PPPii")
_SUM_THREADS, _SUM_COLUMNS = 256, 32  # as that kernel has them


@tunable
def _forward_setting(block: int, itemsize: int, inputs: int) -> list[tuple[int, int, int, int]]:
    """Packs for each thread, threads for each block, rows in flight and rows for each team."""
    return [(4, 256, 2, 2), (4, 256, 1, 1), (2, 256, 2, 4), (4, 512, 2, 4)]


@tunable
def _backward_setting(block: int, itemsize: int, inputs: int, centre: bool) -> list[tuple[int, int, int]]:
    """Packs for each thread, threads for each block and rows in flight."""
    return [(2, 512, 3), (4, 512, 2), (2, 256, 3), (4, 256, 2)]


@functools.cache
def _arrange(
    row_packs: int, inputs: int, packs: int, threads: int, stages: int, room: Capacity
) -> tuple[Teams, int, int]:
    """The teams, packs and stages that come nearest to a setting and hold the row."""
    if row_packs > packs * threads * room.cluster:
        threads = MOST_THREADS
        packs = -(-row_packs // (threads * room.cluster))
    packs = min(packs, -(-row_packs // LINE))
    teams = form_teams(-(-row_packs // packs), threads, room.cluster)
    return teams, packs, min(stages, teams.most_slots(room.shared) // (inputs * packs))


def _spread(teams: Teams, rows: int, device: int) -> Teams:
    """Fewer teams in a block, where there would be too few blocks for the device."""
    enough = max(block_for(rows // multiprocessors(device)), WARP // teams.lanes)
    return teams if teams.per_block <= enough else teams._replace(per_block=enough)


def _count_groups(teams: Teams, rows: int, wanted: int, row_bytes: int) -> int:
    """About `wanted`, but such that a team's rows all start at the same place in a pack."""
    unit = PACK // math.gcd(PACK, teams.per_block * row_bytes)
    return min(max(wanted // unit, 1) * unit, -(-rows // teams.per_block))


def forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, offset: float, centre: bool
) -> tuple[Tensor, Tensor | None]:
    """The normalized rows, and x + residual if there is one."""
    width, rows, itemsize, device = x.shape[-1], count_rows(x), x.element_size(), x.get_device()
    y, total = empty_rows(x), None if residual is None else empty_rows(x)
    if not rows:
        return y, total
    x, x_stride = as_rows(x)
    residual, residual_stride = (None, 0) if residual is None else as_rows(residual)
    inputs = 1 if residual is None else 2
    packs, threads, stages, turns = _forward_setting(device, block_for(width), itemsize, inputs)
    teams, packs, stages = _arrange(packs_in_row(width, itemsize), inputs, packs, threads, stages, capacity(device))
    teams = _spread(teams, rows, device)
    aligned = is_aligned(x, width, x_stride, residual_stride)
    variant = x.dtype, weight.dtype, bias if bias is None else bias.dtype, inputs > 1, centre, aligned, packs
    launch = _forward_kernel(device, variant, teams.threads, teams.shared(stages * inputs * packs), teams.cluster)
    wanted = max(rows // (teams.per_block * turns) + PACK, _forward_kernel.resident(launch) // teams.cluster)
    launch(
        _count_groups(teams, rows, wanted, width * itemsize) * teams.cluster,
        (x, residual, dense(weight), bias if bias is None else dense(bias), y, total),
        (rows, x_stride, residual_stride, width, teams.lanes, stages, eps, offset),
    )
    return y, total


def backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dy: Tensor,
    dtotal: Tensor | None,
    parameters: bool,
    eps: float,
    offset: float,
    centre: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of x and, if `parameters`, of the weight and bias."""
    width, rows, itemsize, device = x.shape[-1], count_rows(x), x.element_size(), x.get_device()
    (x, x_stride), (dy, dy_stride) = as_rows(x), as_rows(dy)
    dtotal, dtotal_stride = (None, 0) if dtotal is None else as_rows(dtotal)
    inputs, sums = 2 if dtotal is None else 3, parameters * (1 if bias is None else 2)
    setting = _backward_setting(device, block_for(width), itemsize, inputs, centre)
    teams, packs, stages = _arrange(packs_in_row(width, itemsize), inputs, *setting, capacity(device))
    teams = _spread(teams, rows, device)
    aligned = is_aligned(x, width, x_stride, dy_stride, dtotal_stride)
    variant = x.dtype, weight.dtype, sums, inputs > 2, centre, aligned, packs
    launch = _backward_kernel(device, variant, teams.threads, teams.shared(stages * inputs * packs), teams.cluster)
    groups = _count_groups(teams, rows, _backward_kernel.resident(launch) // teams.cluster, width * itemsize)
    dx = empty_rows(x)
    shares = x.new_empty((groups, sums * width), dtype=torch.float32) if sums else None
    launch(
        groups * teams.cluster,
        (x, dense(weight), dy, dtotal, dx, shares),
        (rows, x_stride, dy_stride, dtotal_stride, width, teams.lanes, stages, eps, offset),
    )
    if shares is None:
        return dx, None, None
    dweight, dbias = empty_rows(weight), bias if bias is None else empty_rows(bias)
    types = weight.dtype, bias if bias is None else bias.dtype
    launch = _sum_kernel(device, (*types, is_aligned(shares, width)), _SUM_THREADS, _SUM_THREADS * PACK)
    launch(sums * -(-width // _SUM_COLUMNS), (shares, dweight, dbias), (groups, width))
    return dx, dweight, dbias


def norm_fwd(
    centre: bool, needs: Needs, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, offset: float
) -> tuple[Tensor, Tensors]:
    return forward(x, None, weight, bias, eps, offset, centre)[0], (x, weight, bias)


def norm_bwd(centre: bool, needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    (x, weight, bias), (eps, offset) = saved, constants[3:]
    return backward(x, weight, bias, grads[0], None, needs[1] or needs[2], eps, offset, centre)
