# mypy: allow-untyped-defs, allow-incomplete-defs
"""Each node's Δ and its gradient, and how rows are carried through the nodes.

Δ is the product of a node's reflections less the identity, so that weak ones are not lost when it is rounded. Only
whole nodes are built, and none at the top level, since nothing is carried through the others.
"""

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.recurrences.tiles import product
from popcorn.impls.triton.reflections.layout import carried_at, goes_on, node_at, sibling, takes_part, tile_at


@triton.jit
def climb(rows, Tree, Carried, lane, kv_lane, chunk, chunks, levels, QUERIES: tl.constexpr):
    """Stores a chunk's queries or keys for each level at which they take part."""
    for level in tl.range(levels, num_stages=1):
        if takes_part(chunk, level, chunks, QUERIES):
            rounded = rows.to(Carried.dtype.element_ty)
            index = carried_at(lane, level, chunk, chunks, levels, QUERIES)
            tl.store(tile_at(Carried, index, rows.shape[0], rows.shape[1]), rounded)
            if goes_on(chunk, level, chunks, QUERIES):
                node = node_at(kv_lane, level, sibling(chunk, level), levels)
                change = tl.load(tile_at(Tree, node, rows.shape[1], rows.shape[1]))
                rows = product(rounded, tl.trans(change) if QUERIES else change, rows)


@triton.jit
def descend(d_rows, scale, Tree, DCarried, lane, kv_lane, level, chunk, chunks, levels, QUERIES: tl.constexpr):
    """Takes the rows' gradient back through this level's sibling, and leaves scale times what it was in DCarried."""
    if goes_on(chunk, level, chunks, QUERIES):
        index = carried_at(lane, level, chunk, chunks, levels, QUERIES)
        tl.store(tile_at(DCarried, index, d_rows.shape[0], d_rows.shape[1]), d_rows * scale)
        node = node_at(kv_lane, level, sibling(chunk, level), levels)
        change = tl.load(tile_at(Tree, node, d_rows.shape[1], d_rows.shape[1]))
        d_rows = product(d_rows.to(change.dtype), change if QUERIES else tl.trans(change), d_rows)
    return d_rows


@triton.jit
def _own_tile(level, chunks, WIDTH: tl.constexpr, SIDE: tl.constexpr):
    """This program's lane, the first chunk of its node, and its rows and columns of Δ."""
    ALONG: tl.constexpr = WIDTH // SIDE
    tile, node, nodes = tl.program_id(0) % (ALONG * ALONG), tl.program_id(0) // (ALONG * ALONG), chunks >> level
    rows, cols = tile // ALONG * SIDE + tl.arange(0, SIDE), tile % ALONG * SIDE + tl.arange(0, SIDE)
    return (node // nodes).to(tl.int64), (node % nodes) << level, rows, cols


@triton.jit
def _part_at(X, index, rows, cols, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    return X + index * (ROWS * WIDTH) + (rows[:, None] * WIDTH + cols[None, :])


@Launcher
@triton.jit(do_not_specialize=["level", "chunks", "levels"])
def join_kernel(Tree, level, chunks, levels, WIDTH: tl.constexpr, SIDE: tl.constexpr):
    """Δ = Δ_left + Δ_right + Δ_left Δ_right for one level."""
    lane, chunk, rows, cols = _own_tile(level, chunks, WIDTH, SIDE)
    left, whole = node_at(lane, level - 1, chunk, levels), tl.arange(0, WIDTH)
    change = tl.load(_part_at(Tree, left, rows, cols, WIDTH, WIDTH)).to(tl.float32)
    change += tl.load(_part_at(Tree, left + 1, rows, cols, WIDTH, WIDTH)).to(tl.float32)
    first = tl.load(_part_at(Tree, left, rows, whole, WIDTH, WIDTH))
    change = product(first, tl.load(_part_at(Tree, left + 1, whole, cols, WIDTH, WIDTH)), change)
    tl.store(_part_at(Tree, node_at(lane, level, chunk, levels), rows, cols, WIDTH, WIDTH), change)


@triton.jit
def _crossings(
    Carried, DCarried, lane, level, chunk, chunks, levels, rows, cols,
    GROUP: tl.constexpr, CHUNK: tl.constexpr, WIDTH: tl.constexpr, QUERIES: tl.constexpr,
):  # fmt: skip
    """What a node's gradient gets from its sibling's queries or keys, for each query head."""
    first, token = sibling(chunk, level), tl.arange(0, CHUNK)
    count = tl.where(goes_on(first, level, chunks, QUERIES), tl.minimum(chunks - first, 1 << level), 0)
    total = tl.zeros((rows.shape[0], cols.shape[0]), tl.float32)
    for step in range(count * GROUP):
        q_lane, other = lane * GROUP + step % GROUP, first + step // GROUP
        index = carried_at(q_lane, level, other, chunks, levels, QUERIES)
        if QUERIES:
            left = tl.load(_part_at(DCarried, index, token, rows, CHUNK, WIDTH))
            right = tl.load(_part_at(Carried, index, token, cols, CHUNK, WIDTH))
        else:
            own = carried_at(lane, level, other, chunks, levels, QUERIES)
            left = tl.load(_part_at(Carried, own, token, rows, CHUNK, WIDTH))
            right = tl.load(_part_at(DCarried, index, token, cols, CHUNK, WIDTH))
        total = product(tl.trans(left), right, total)
    return total


@Launcher
@triton.jit(do_not_specialize=["level", "chunks", "levels"])
def split_kernel(
    Tree, Queries, Keys, DQueries, DKeys, DTree, level, chunks, levels,
    GROUP: tl.constexpr, CHUNK: tl.constexpr, WIDTH: tl.constexpr, SIDE: tl.constexpr,
):  # fmt: skip
    """The gradient of Δ for one level, from the rows that cross each node and from its parent."""
    lane, chunk, rows, cols = _own_tile(level, chunks, WIDTH, SIDE)
    node, parent = node_at(lane, level, chunk, levels), node_at(lane, level + 1, chunk, levels)
    has_parent, whole = (level + 2 < levels) & (chunk >> (level + 1) < chunks >> (level + 1)), tl.arange(0, WIDTH)
    inherited = tl.load(_part_at(DTree, parent, rows, cols, WIDTH, WIDTH), has_parent, 0.0)
    if (chunk >> level) % 2 == 0:
        d_parent = tl.load(_part_at(DTree, parent, rows, whole, WIDTH, WIDTH), has_parent, 0.0)
        other = tl.load(_part_at(Tree, node + 1, cols, whole, WIDTH, WIDTH), has_parent, 0.0)
        total = _crossings(Queries, DQueries, lane, level, chunk, chunks, levels, rows, cols, GROUP, CHUNK, WIDTH, True)
        total = product(d_parent, tl.trans(other), total)
    else:
        d_columns = tl.load(_part_at(DTree, parent, whole, cols, WIDTH, WIDTH), has_parent, 0.0)
        columns = tl.load(_part_at(Tree, node - 1, whole, rows, WIDTH, WIDTH), has_parent, 0.0)
        total = _crossings(Keys, DKeys, lane, level, chunk, chunks, levels, rows, cols, GROUP, CHUNK, WIDTH, False)
        total = product(tl.trans(columns), d_columns, total)
    tl.store(_part_at(DTree, node, rows, cols, WIDTH, WIDTH), total + inherited.to(tl.float32))
