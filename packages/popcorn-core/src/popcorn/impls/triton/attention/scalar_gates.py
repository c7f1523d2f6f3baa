# mypy: allow-untyped-defs, allow-incomplete-defs
"""The running sums of one gate for each token and head, and the gradients of those gates and of sinks."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.attention.horizon import least_sum, longest_squares
from popcorn.impls.triton.attention.softmax import NO_ROW, load_terms
from popcorn.impls.triton.attention.tiles import count_tiles, first_row
from popcorn.impls.triton.common.activation_functions import LOG2_E

CLOSED = tl.constexpr(-32768.0)  # the floor of a log gate: its decay is already 0, and −∞ would give NaN
_BLOCK = 2048


@Launcher
@triton.jit(do_not_specialize=["seq", "heads"])
def _running_sum_kernel(G, Squares, Sums, Tails, Least, seq, heads, scale, CHUNK: tl.constexpr, BLOCK: tl.constexpr):
    lane = tl.program_id(0).to(tl.int64)
    G += first_row(lane, seq, heads)
    tl.store(Least + lane, least_sum(Squares, lane, seq, scale))
    before = tl.zeros((), tl.float64)
    for start in range(0, seq, BLOCK):
        token = start + tl.arange(0, BLOCK // CHUNK)[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
        g = tl.load(G + token.to(tl.int64) * heads, token < seq, 0.0).to(tl.float32)
        g = (tl.where(g < CLOSED, CLOSED, g) * LOG2_E).to(tl.float64)
        within, whole = tl.cumsum(g, 1), tl.sum(g, 1)
        tl.store(Sums + lane * seq + token, within + (before + tl.cumsum(whole, 0) - whole)[:, None], token < seq)
        tl.store(Tails + lane * tl.cdiv(seq, CHUNK) * CHUNK + token, whole[:, None] - within, token < seq)
        before += tl.sum(whole, 0)


@Launcher
@triton.jit(do_not_specialize=["seq", "heads"])
def _gate_gradient_kernel(DSums, DG, seq, heads, BLOCK: tl.constexpr):
    lane = tl.program_id(0).to(tl.int64)
    DG += first_row(lane, seq, heads)
    after = tl.zeros((), tl.float64)
    for done in range(0, seq, BLOCK):
        token = seq - 1 - done - tl.arange(0, BLOCK)
        dsums = tl.load(DSums + lane * seq + token, token > 0, 0.0).to(tl.float64)
        dg = tl.where(token > 0, after + tl.cumsum(dsums, 0), 0.0)  # token 0's gate decays nothing
        tl.store(DG + token.to(tl.int64) * heads, dg.to(tl.float32), token >= 0)
        after += tl.sum(dsums, 0)


@Launcher
@triton.jit(do_not_specialize=["batch", "seq", "heads"])
def _sink_gradient_kernel(Sinks, Lse, Terms, DSinks, batch, seq, heads, BLOCK: tl.constexpr):
    head = tl.program_id(0)
    sink = tl.load(Sinks + head).to(tl.float32) * LOG2_E
    total = tl.zeros((BLOCK,), tl.float32)
    tokens = batch.to(tl.int64) * seq
    for start in range(0, tokens, BLOCK):
        index = start + tl.arange(0, BLOCK).to(tl.int64)
        at = (index // seq * heads + head) * seq + index % seq
        weight = tl.exp2(sink - tl.load(Lse + at, index < tokens, NO_ROW))
        total -= weight * load_terms(Terms, at, index < tokens)[1]
    tl.store(DSinks + head, tl.sum(total, 0))


def running_sums(q: Tensor, k: Tensor, g: Tensor, scale: float, chunk: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each lane, in base 2: the sums up to each token; from after it to the end of its chunk; and `least_sum`.

    The first are float64, so that their differences keep small gates.
    """
    batch, seq, heads = g.shape
    sums = g.new_empty((batch * heads, seq), dtype=torch.float64)
    tails = g.new_empty((batch * heads, count_tiles(seq, chunk), chunk), dtype=torch.float32)
    found = sums, tails, tails.new_empty(batch * heads)
    _running_sum_kernel(batch * heads, 8, (g, longest_squares(q, k), *found), (seq, heads), (scale,), (chunk, _BLOCK))
    return found


def gate_gradient(g: Tensor, dsums: Tensor) -> Tensor:
    batch, seq, heads = g.shape
    dg = torch.empty_like(g)
    _gate_gradient_kernel(batch * heads, 8, (dsums, dg), (seq, heads), (), (_BLOCK,))
    return dg


def sink_gradient(sinks: Tensor, lse: Tensor, terms: Tensor) -> Tensor:
    batch, heads, seq = lse.shape
    dsinks = torch.empty_like(sinks)
    _sink_gradient_kernel(heads, 8, (sinks, lse, terms, dsinks), (batch, seq, heads), (), (_BLOCK,))
    return dsinks
