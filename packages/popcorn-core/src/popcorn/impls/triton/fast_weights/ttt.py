# mypy: allow-untyped-defs, allow-incomplete-defs
"""`ttt`: the layer with a bias, and with M_tj = −η_t."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.fast_weights.blocks import own_block, put_shares, square_at, table_at
from popcorn.impls.triton.fast_weights.passes import layer


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences"])
def _shares_kernel(
    Q, K, Eta, Offsets, Shares, Scores, seq, sequences, scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, SIZE: tl.constexpr, MOMENTUM: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    place, _, first, count = own_block(Offsets, seq, sequences, HEADS, SIZE)
    row, col = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    eta = tl.load(Eta + first + tl.minimum(row, count - 1) * HEADS, count > 0, 0.0).to(tl.float32)
    shares = tl.where((col <= row) & (col < count), -eta, 0.0)
    put_shares(Q, K, Shares, Scores, place, first, count, shares, scale, HEADS, DIM, MOMENTUM, WIDTH, TILE)


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences"])
def _rates_kernel(
    Eta, Offsets, DShares, DEta, seq, sequences,
    HEADS: tl.constexpr, DIM: tl.constexpr, SIZE: tl.constexpr, MOMENTUM: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    place, _, first, count = own_block(Offsets, seq, sequences, HEADS, SIZE)
    token = tl.arange(0, TILE)
    used = (token[None, :] <= token[:, None]) & (token[None, :] < count)
    d_eta = -tl.sum(tl.load(square_at(table_at(DShares, place, MOMENTUM, TILE), 0, TILE), used, 0.0), 1)
    d_eta += tl.where(token == count - 1, tl.sum(tl.where(token >= count, d_eta, 0.0), 0), 0.0)
    tl.store(DEta + first + token * HEADS, d_eta, token < count)


_layer = layer(_shares_kernel, _rates_kernel, momentum=False)


def ttt(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    b: Tensor,
    eta: Tensor,
    eps: float = 1e-6,
    mini_batch_size: int = 16,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    last_dtype = torch.float32 if output_final_state else None
    return _layer(q, k, v, w, b, initial_state, eta, cu_seqlens, eps, mini_batch_size, last_dtype)
