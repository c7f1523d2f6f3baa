"""Launches for the row norms in CUDA C++. A row too wide for one block's registers is spread over a cluster."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from popcorn._runtime.tuning import tunable
from popcorn.impls._layout import Needs, Tensors, as_rows, block_for, count_rows, empty_rows, multiprocessors
from popcorn.impls.cuda.common.kernel import PACK, is_aligned, kernel, packs_in_row
from popcorn.impls.cuda.common.teams import LINE, MOST_THREADS, WARP, Teams, capacity, form_teams
from popcorn.plugin import dense, differentiable

_forward_kernel = kernel("norm.cu", "norm_forward", "PPPPPPPqqqff")
_backward_kernel = kernel("norm.cu", "norm_backward", "PPPPPPPqqqqff")
_sum_kernel = kernel("norm.cu", "norm_sum_shares", "PPPii")
_SUM_THREADS, _SUM_COLUMNS = 256, 32  # must match the summing kernel in norm.cu


@tunable
def _forward_setting(
    block: int, itemsize: int, inputs: int, centre: bool, aligned: bool
) -> list[tuple[int, int, int, int]]:
    """Packs for each thread, threads for each block, rows in flight and rows for each team."""
    return [(4, 128, 2, 4), (4, 256, 1, 1), (4, 256, 3, 9999)]


@tunable
def _backward_setting(block: int, itemsize: int, inputs: int, centre: bool) -> list[tuple[int, int, int]]:
    """Packs for each thread, threads for each block and rows in flight."""
    return [(2, 256, 2), (4, 256, 2), (2, 512, 3), (2, 128, 2)]


def _fit_teams(
    device: int, rows: int, row_packs: int, inputs: int, packs: int, threads: int, stages: int
) -> tuple[Teams, int, int]:
    """The teams, packs and stages that come nearest to a setting and hold the row.

    `rows` decides only how many teams share a block, which takes no compiling.
    """
    room = capacity(device)
    if row_packs > packs * threads * room.cluster:
        threads = MOST_THREADS
        packs = max(packs, -(-row_packs // (threads * room.cluster)))
    packs = min(packs, -(-row_packs // LINE))
    teams = form_teams(-(-row_packs // packs), threads, room.cluster)
    packs = -(-row_packs // (teams.lanes * teams.cluster))
    stages = min(stages, teams.most_slots(room.shared) // (inputs * packs))
    enough = max(block_for(rows // multiprocessors(device)), WARP // teams.lanes)  # for a block on each multiprocessor
    return teams._replace(per_block=min(teams.per_block, enough)), packs, stages


def _aligned_groups(groups: int, teams: Teams, row_bytes: int) -> int:
    """Rounds the number of groups so that all of a team's rows start at the same offset within a pack."""
    unit = PACK // math.gcd(PACK, teams.per_block * row_bytes)
    return max(groups // unit, 1) * unit


def forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    means: Tensor | None,
    eps: float,
    offset: float,
    centre: bool,
) -> tuple[Tensor, Tensor | None]:
    """The normalized rows, and x + residual if there is one. Fills `means`, if given."""
    width, rows, itemsize, device = x.shape[-1], count_rows(x), x.element_size(), x.get_device()
    x, x_stride = as_rows(x)
    residual, residual_stride = (None, 0) if residual is None else as_rows(residual)
    inputs, aligned = 1 if residual is None else 2, is_aligned(x, width, x_stride, residual_stride)
    *setting, turns = _forward_setting(device, block_for(width), itemsize, inputs, centre, aligned)
    teams, packs, stages = _fit_teams(device, rows, packs_in_row(width, itemsize), inputs, *setting)
    kind = x.dtype, weight.dtype, bias if bias is None else bias.dtype, inputs > 1, centre, aligned
    variant = *kind, width, teams.lanes, teams.cluster, packs, stages
    launch = _forward_kernel(device, variant, teams.threads, teams.shared(stages * inputs * packs), teams.cluster)
    groups = -(-rows // teams.per_block)
    if stages > 1:
        wanted = max(groups // turns, _forward_kernel.resident(launch) // teams.cluster)
        groups = min(groups, _aligned_groups(wanted, teams, width * itemsize))
    y, total = empty_rows(x), None if residual is None else empty_rows(x)
    launch(
        groups * teams.cluster,
        (x, residual, dense(weight), bias if bias is None else dense(bias), y, total, means),
        (rows, x_stride, residual_stride, eps, offset),
    )
    return y, total


def backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    means: Tensor | None,
    dy: Tensor,
    dtotal: Tensor | None,
    parameters: bool,
    eps: float,
    offset: float,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of x and, if `parameters`, of the weight and bias. With `means` it is a layer norm."""
    width, rows, itemsize, device = x.shape[-1], count_rows(x), x.element_size(), x.get_device()
    (x, x_stride), (dy, dy_stride) = as_rows(x), as_rows(dy)
    dtotal, dtotal_stride = (None, 0) if dtotal is None else as_rows(dtotal)
    inputs, aligned = 2 if dtotal is None else 3, is_aligned(x, width, x_stride, dy_stride, dtotal_stride)
    centre, sums = means is not None, parameters * (1 if bias is None else 2)
    setting = _backward_setting(device, block_for(width), itemsize, inputs, centre)
    teams, packs, stages = _fit_teams(device, rows, packs_in_row(width, itemsize), inputs, *setting)
    kind = x.dtype, weight.dtype, sums, inputs > 2, centre, aligned
    variant = *kind, width, teams.lanes, teams.cluster, packs, stages
    launch = _backward_kernel(device, variant, teams.threads, teams.shared(stages * inputs * packs), teams.cluster)
    wanted = _backward_kernel.resident(launch) // teams.cluster
    groups = min(-(-rows // teams.per_block), _aligned_groups(wanted, teams, width * itemsize))
    dx = empty_rows(x)
    shares = x.new_empty((groups, sums * width), dtype=torch.float32) if sums else None
    launch(
        groups * teams.cluster,
        (x, dense(weight), means, dy, dtotal, dx, shares),
        (rows, x_stride, dy_stride, dtotal_stride, eps, offset),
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
    means = x.new_empty(count_rows(x), dtype=torch.float32) if centre and any(needs) else None
    return forward(x, None, weight, bias, means, eps, offset, centre)[0], (x, weight, bias, means)


def norm_bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    (x, weight, bias, means), (eps, offset) = saved, constants[3:]
    return backward(x, weight, bias, means, grads[0], None, needs[1] or needs[2], eps, offset)


_rms_norm = differentiable(partial(norm_fwd, False), norm_bwd)


def rms_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-6, offset: float = 0.0) -> Tensor:
    return _rms_norm(x, weight, bias, eps, offset)


_layer_norm = differentiable(partial(norm_fwd, True), norm_bwd)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-6, offset: float = 0.0) -> Tensor:
    return _layer_norm(x, weight, bias, eps, offset)


def _add_fwd(
    needs: Needs, x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float
) -> tuple[Tensors, Tensors]:
    y, total = forward(x, residual, weight, None, None, eps, offset, False)
    return (y, total), (total, weight)


def _add_bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    (total, weight), (dy, dtotal), (eps, offset) = saved, grads, constants[3:]
    dx, dweight, _ = backward(total, weight, None, None, dy, dtotal, needs[2], eps, offset)
    return dx, dx, dweight


_add_rms_norm = differentiable(_add_fwd, _add_bwd)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    return _add_rms_norm(x, residual, weight, eps, offset)
