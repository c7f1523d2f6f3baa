# mypy: allow-untyped-defs, allow-incomplete-defs
"""Decoding: the recurrence token by token, in one launch that reads and writes the state once."""

import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn._runtime.tuning import tunable
from popcorn.impls.triton.recurrences.sizes import Sizes
from popcorn.impls.triton.recurrences.tiles import find_sequence, load_tile, store_tile


@Launcher
@triton.jit(do_not_specialize=["seq"])
def _steps_kernel(
    Q, K, V, G, Beta, Offsets, First, Last, Out,
    seq, scale,
    HEADS: tl.constexpr, V_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PER_CHANNEL: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (VALUE_DIM + VALUES - 1) // VALUES
    owner = tl.program_id(0) // BLOCKS
    key, value = tl.arange(0, KEYS)[:, None], tl.program_id(0) % BLOCKS * VALUES + tl.arange(0, VALUES)[None, :]
    if First is None:
        state = tl.zeros((KEYS, VALUES), tl.float32)
    else:
        state = load_tile(First, owner.to(tl.int64) * KEY_DIM, KEY_DIM, key, value, 1, VALUE_DIM).to(tl.float32)
    start, length, _ = find_sequence(Offsets, owner // V_HEADS, seq, 1)
    for step in range(length):
        row = (start + step) * V_HEADS + owner % V_HEADS
        key_row = row // (V_HEADS // HEADS)
        q = tl.load(Q + key_row * KEY_DIM + key, key < KEY_DIM, 0.0).to(tl.float32)
        k = tl.load(K + key_row * KEY_DIM + key, key < KEY_DIM, 0.0).to(tl.float32)
        v = tl.load(V + row * VALUE_DIM + value, value < VALUE_DIM, 0.0).to(tl.float32)
        if Beta is not None:
            beta = tl.load(Beta + row).to(tl.float32)
        if PER_CHANNEL:
            state *= tl.exp(tl.load(G + row * KEY_DIM + key, key < KEY_DIM, 0.0).to(tl.float32))
        elif G is not None:
            state *= tl.exp(tl.load(G + row).to(tl.float32))
        if Beta is not None:
            v = beta * (v - tl.sum(state * k, 0)[None, :])
        state += k * v
        tl.store(Out + row * VALUE_DIM + value, scale * tl.sum(state * q, 0)[None, :], value < VALUE_DIM)
    if Last is not None:
        store_tile(Last, owner.to(tl.int64) * KEY_DIM, KEY_DIM, key, value, 1, VALUE_DIM, state)


@tunable
def _tiling(key_block: int) -> list[tuple[int, int]]:
    """Values for each program, and warps."""
    return [(16, 1), (8, 1), (16, 2), (64, 8)]


def step_through(
    sizes: Sizes, q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, beta: Tensor | None, offsets: Tensor | None,
    first: Tensor | None, last: Tensor | None, out: Tensor, scale: float,
) -> None:  # fmt: skip
    values, warps = _tiling(sizes.device, sizes.key_block)
    programs = sizes.sequences * sizes.v_heads * -(-sizes.value_dim // values)
    tensors = q, k, v, g, beta, offsets, first, last, out
    _steps_kernel(programs, warps, tensors, (sizes.seq,), (scale,), (*sizes.model, sizes.key_block, values), 1)
