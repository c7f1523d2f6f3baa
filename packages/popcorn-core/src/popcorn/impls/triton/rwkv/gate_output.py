# mypy: allow-untyped-defs, allow-incomplete-defs
"""`rwkv7_gate_output` in Triton. Each head of each token is a row."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn._runtime.tuning import tunable
from popcorn.impls._layout import Needs, Tensors, block_for, empty_rows, multiprocessors
from popcorn.impls.triton.norms.sums import add_shares, empty_shares
from popcorn.impls.triton.norms.tiles import load, locate, row_sums, spread, store, wide
from popcorn.plugin import dense, differentiable


@triton.jit
def _read(X, at, live, WIDTH: tl.constexpr):
    return wide(load(X, at, live, 0, WIDTH))


@Launcher
@triton.jit(do_not_specialize=["tokens"])
def _forward_kernel(
    Mixed, R, K, RK, V, G, Y, tokens, WIDTH: tl.constexpr, HEADS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    token, channel = locate(WIDTH, HEADS, ROWS, BLOCK)
    at, live = token * (HEADS * WIDTH) + channel, token < tokens
    r, k, r_k = _read(R, at, live, WIDTH), _read(K, at, live, WIDTH), _read(RK, channel, True, WIDTH)
    o, v, g = _read(Mixed, at, live, WIDTH), _read(V, at, live, WIDTH), _read(G, at, live, WIDTH)
    store(Y, at, live, 0, (o + row_sums(r * r_k * k) * v) * g, WIDTH)


@Launcher
@triton.jit(do_not_specialize=["tokens"])
def _backward_kernel(
    Mixed, R, K, RK, V, G, DY, DO, DR, DK, Shares, DV, DG, tokens,
    WIDTH: tl.constexpr, HEADS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    own, channel = locate(WIDTH, HEADS, ROWS, BLOCK)
    first, step = tl.program_id(0).to(tl.int64) * ROWS // HEADS, tl.num_programs(0).to(tl.int64) * ROWS // HEADS
    r_k, dr_k = _read(RK, channel, True, WIDTH), tl.zeros((ROWS, BLOCK), tl.float32)
    for passed in tl.range(0, tokens - first, step, num_stages=STAGES):
        at, live = (own + passed) * (HEADS * WIDTH) + channel, own + passed < tokens
        r, k, dy = _read(R, at, live, WIDTH), _read(K, at, live, WIDTH), _read(DY, at, live, WIDTH)
        o, v, g = _read(Mixed, at, live, WIDTH), _read(V, at, live, WIDTH), _read(G, at, live, WIDTH)
        do = dy * g
        bonus, dbonus = row_sums(r * r_k * k), row_sums(do * v)
        store(DO, at, live, 0, do, WIDTH)
        store(DR, at, live, 0, dbonus * r_k * k, WIDTH)
        store(DK, at, live, 0, dbonus * r_k * r, WIDTH)
        store(DV, at, live, 0, do * bonus, WIDTH)
        store(DG, at, live, 0, dy * (o + bonus * v), WIDTH)
        dr_k += dbonus * r * k
    store(Shares, own * (HEADS * WIDTH) + channel, True, 0, dr_k, WIDTH)


@tunable
def _forward_settings(itemsize: int) -> list[tuple[int, int]]:
    """Warps, and elements in a tile."""
    return [(4, 1024), (8, 2048), (4, 2048), (2, 512)]


@tunable
def _backward_settings(itemsize: int) -> list[tuple[int, int, int, int]]:
    """The forward's settings, then programs for each multiprocessor and pipeline stages."""
    return [(4, 1024, 4, 1), (4, 1024, 2, 3), (8, 2048, 1, 3), (4, 1024, 16, 1), (4, 1024, 4, 2)]


def _tile(width: int, warps: int, elements: int) -> tuple[int, int, int]:
    """Warps, rows and block."""
    block = block_for(width)
    return min(16, max(warps, block // 256)), max(1, elements // block), block


def _fwd(needs: Needs, *inputs: Tensor) -> tuple[Tensor, Tensors]:
    o = inputs[0]
    (heads, width), y = o.shape[2:], empty_rows(o)
    tokens = o.numel() // (heads * width or 1)
    warps, rows, block = _tile(width, *_forward_settings(o.get_device(), o.element_size()))
    tensors = *map(dense, inputs), y
    _forward_kernel(-(-tokens * heads // rows), warps, tensors, (tokens,), (), (width, heads, rows, block))
    return y, inputs


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    o = saved[0]
    heads, width, device = o.shape[2] or 1, o.shape[3], o.get_device()
    tokens = o.numel() // (heads * width or 1)
    warps, elements, resident, stages = _backward_settings(device, o.element_size())
    warps, rows, block = _tile(width, warps, elements)
    programs = spread(tokens, heads, rows, resident * multiprocessors(device))
    do, dr, dk, dr_k, dv, dg = (empty_rows(x) if need else None for x, need in zip(saved, needs, strict=True))
    sums = dr_k, programs * rows // heads
    shares = empty_shares(o, sums)
    tensors = *map(dense, (*saved, *grads)), do, dr, dk, shares, dv, dg
    stages = stages if block <= elements else 1  # a wider tile leaves no shared memory for a pipeline
    _backward_kernel(programs, warps, tensors, (tokens,), (), (width, heads, rows, block, stages), 1)
    if shares is not None:
        add_shares(shares, sums)
    return do, dr, dk, dr_k, dv, dg


_apply = differentiable(_fwd, _bwd)


def rwkv7_gate_output(o: Tensor, r: Tensor, k: Tensor, r_k: Tensor, v: Tensor, g: Tensor) -> Tensor:
    return _apply(o, r, k, r_k, v, g)
