# mypy: allow-untyped-defs, allow-incomplete-defs
"""The bits of `choose_blocks` as lists: of blocks for each tile of queries, and of tokens for each block."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import block_for
from popcorn.impls.triton.attention.tiles import count_tiles

_SCAN = 4096


@Launcher
@triton.jit(do_not_specialize=["seq", "group", "rows", "block_size", "listed"])
def _blocks_kernel(Chosen, Blocks, seq, group, rows, block_size, listed, TOKENS: tl.constexpr):
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(seq * group, rows)
    lane, tile = program // tiles, (program % tiles).to(tl.int32)
    token, last = tile * rows // group + tl.arange(0, TOKENS), tl.minimum((tile * rows + rows - 1) // group, seq - 1)
    Chosen += lane * tl.cdiv(tl.cdiv(seq, block_size), 32) * seq + token
    Blocks += program * listed
    bit, count = tl.arange(0, 32), 0
    for word in range(last // block_size // 32 + 1):
        bits = tl.load(Chosen + word * seq.to(tl.int64), token <= last, 0)
        wanted = tl.max((bits[:, None] >> bit[None, :]) & 1, 0)
        tl.store(Blocks + count + tl.cumsum(wanted, 0), word * 32 + bit, wanted == 1)
        count += tl.sum(wanted, 0)
    tl.store(Blocks, count)


@triton.jit
def _chose(Chosen, lane, block, blocks, token, seq):
    return (
        tl.load(Chosen + (lane * tl.cdiv(blocks, 32) + (block >> 5)) * seq + token, token < seq, 0) >> (block & 31)
    ) & 1


@Launcher
@triton.jit(do_not_specialize=["seq", "block_size"])
def _count_kernel(Chosen, Counts, seq, block_size, SCAN: tl.constexpr):
    blocks = tl.cdiv(seq, block_size)
    lane, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    count = tl.zeros((SCAN,), tl.int32)
    for start in range(block * block_size, seq, SCAN):
        count += _chose(Chosen, lane, block, blocks, start + tl.arange(0, SCAN), seq)
    tl.store(Counts + tl.program_id(0), tl.sum(count, 0))


@Launcher
@triton.jit(do_not_specialize=["seq", "block_size", "pieces", "piece_size"])
def _tokens_kernel(Chosen, Counts, Firsts, Owners, Tokens, seq, block_size, pieces, piece_size, SCAN: tl.constexpr):
    blocks = tl.cdiv(seq, block_size)
    lane, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    Counts, Firsts, first = Counts + lane * blocks, Firsts + lane * (blocks + 1), 0
    for start in range(0, block, 256):
        earlier = start + tl.arange(0, 256)
        first += tl.sum(tl.cdiv(tl.load(Counts + earlier, earlier < block, 0), piece_size), 0)
    stop = first + tl.cdiv(tl.load(Counts + block), piece_size)
    tl.store(Firsts + block, first)
    tl.store(Firsts + blocks, stop, block == blocks - 1)
    for start in range(first, stop, 256):
        piece = start + tl.arange(0, 256)
        tl.store(Owners + lane * pieces + piece, block, piece < stop)
    count = 0
    for start in range(block * block_size, seq, SCAN):
        token = start + tl.arange(0, SCAN)
        chose = _chose(Chosen, lane, block, blocks, token, seq)
        tl.store(Tokens + (lane * pieces + first) * piece_size + count + tl.cumsum(chose, 0) - 1, token, chose == 1)
        count += tl.sum(chose, 0)


def list_blocks(chosen: Tensor, group: int, rows: int, count: int, block_size: int) -> Tensor:
    """For each lane and tile of `rows` rows: how many blocks any of its tokens chose, then those blocks."""
    lanes, _, seq = chosen.shape
    tiles, tokens = count_tiles(seq * group, rows), (rows + 2 * group - 2) // group
    blocks = chosen.new_empty((lanes, tiles, 1 + min(count_tiles(seq, block_size), tokens * count)))
    sizes = seq, group, rows, block_size, blocks.shape[2]
    _blocks_kernel(lanes * tiles, 1, (chosen, blocks), sizes, (), (max(16, block_for(tokens)),))
    return blocks


class BlockTokens(NamedTuple):
    """The tokens that chose each block, in order, and cut into pieces to share out the work of popular blocks."""

    counts: Tensor  # [lanes, blocks]
    firsts: Tensor  # [lanes, blocks + 1]: each block's first piece, then the number of pieces in use
    owners: Tensor  # [lanes, pieces]: each piece's block
    tokens: Tensor  # [lanes, pieces, piece_size]


def list_tokens(chosen: Tensor, piece_size: int, count: int, block_size: int) -> BlockTokens:
    lanes, _, seq = chosen.shape
    blocks = count_tiles(seq, block_size)
    pieces = seq * min(count, blocks) // piece_size + blocks
    shapes = (blocks,), (blocks + 1,), (pieces,), (pieces, piece_size)
    found = BlockTokens(*(chosen.new_empty((lanes, *shape), dtype=torch.int32) for shape in shapes))
    _count_kernel(lanes * blocks, 8, (chosen, found.counts), (seq, block_size), (), (_SCAN,))
    _tokens_kernel(lanes * blocks, 8, (chosen, *found), (seq, block_size, pieces, piece_size), (), (_SCAN,))
    return found
