# mypy: allow-untyped-defs, allow-incomplete-defs
"""Decoding: the recurrence token by token, in one launch that reads and writes the state once."""

import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn._runtime.tuning import tunable
from popcorn.impls.triton.recurrences.sizes import PLAIN, Sizes, Variant
from popcorn.impls.triton.recurrences.tiles import find_sequence, load_tile, store_tile


@triton.jit
def load_along(X, row, index, WIDTH: tl.constexpr, AXIS: tl.constexpr):
    """A row of X along one axis of the state. Loaded with two axes, it would force its own layout on the state."""
    return tl.expand_dims(tl.load(X + row * WIDTH + index, index < WIDTH, 0.0).to(tl.float32), 1 - AXIS)


@triton.jit
def _read(state, x):
    return tl.sum(state * x, 0)[None, :]


@Launcher
@triton.jit(do_not_specialize=["seq"])
def _steps_kernel(
    Q, K, V, G, Beta, P, B, Bonus, Offsets, First, Last, Out,
    seq, scale,
    HEADS: tl.constexpr, V_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PER_CHANNEL: tl.constexpr, WRITES: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (VALUE_DIM + VALUES - 1) // VALUES
    GROUP: tl.constexpr = V_HEADS // HEADS
    owner = tl.program_id(0) // BLOCKS
    key, value = tl.arange(0, KEYS), tl.program_id(0) % BLOCKS * VALUES + tl.arange(0, VALUES)
    keys, values = key[:, None], value[None, :]
    if First is None:
        state = tl.zeros((KEYS, VALUES), tl.float32)
    else:
        state = load_tile(First, owner.to(tl.int64) * KEY_DIM, KEY_DIM, keys, values, 1, VALUE_DIM).to(tl.float32)
    start, length, _ = find_sequence(Offsets, owner // V_HEADS, seq, 1)
    for step in range(length):
        row = (start + step) * V_HEADS + owner % V_HEADS
        first_write = (start + step) * (WRITES * V_HEADS) + owner % V_HEADS
        q = load_along(Q, row // GROUP, key, KEY_DIM, 0)
        k, v = load_along(K, first_write // GROUP, key, KEY_DIM, 0), load_along(V, first_write, value, VALUE_DIM, 1)
        if Beta is not None:
            beta = tl.load(Beta + first_write).to(tl.float32)
        if G is not None:
            g = load_along(G, row, key, KEY_DIM, 0) if PER_CHANNEL else tl.load(G + row).to(tl.float32)
        if B is not None:
            b = load_along(B, row // GROUP, key, KEY_DIM, 0)
        if P is not None:
            early = _read(state, load_along(P, row // GROUP, key, KEY_DIM, 0))
        if Bonus is not None:
            out = _read(state + load_along(Bonus, owner % V_HEADS, key, KEY_DIM, 0) * k * v, q)
        if G is not None:
            state *= tl.exp(g)
        if B is not None:
            state += b * early
        for write in tl.static_range(WRITES):
            if write > 0:
                at = first_write + write * V_HEADS
                k, v = load_along(K, at // GROUP, key, KEY_DIM, 0), load_along(V, at, value, VALUE_DIM, 1)
                beta = tl.load(Beta + at).to(tl.float32)
            if Beta is not None:
                v = beta * (v - (_read(state, k) if P is None else early))
            state += k * v
        if Bonus is None:
            out = _read(state, q)
        tl.store(Out + row * VALUE_DIM + value, scale * out.reshape(VALUES), value < VALUE_DIM)
    if Last is not None:
        store_tile(Last, owner.to(tl.int64) * KEY_DIM, KEY_DIM, keys, values, 1, VALUE_DIM, state)


@tunable
def _tiling(key_block: int) -> list[tuple[int, int]]:
    """Values for each program, and warps. With the first, a large step on an H100 is as fast as a copy of the state."""
    return [(64, 4) if key_block <= 128 else (32, 4), (32, 2), (16, 1)]


def step_through(
    sizes: Sizes, q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, beta: Tensor | None, offsets: Tensor | None,
    first: Tensor | None, last: Tensor | None, out: Tensor, scale: float, variant: Variant = PLAIN,
) -> None:  # fmt: skip
    values, warps = _tiling(sizes.device, sizes.key_block)
    programs = sizes.sequences * sizes.v_heads * -(-sizes.value_dim // values)
    tensors = q, k, v, g, beta, *variant, offsets, first, last, out
    constants = *sizes.model, 1 if sizes.paired else sizes.steps, sizes.key_block, values
    _steps_kernel(programs, warps, tensors, (sizes.seq,), (scale,), constants, 1)
