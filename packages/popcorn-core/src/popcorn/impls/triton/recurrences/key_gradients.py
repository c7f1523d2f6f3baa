# mypy: allow-untyped-defs, allow-incomplete-defs
"""The gradients of some key channels of a chunk, for each kind of gate.

They come through the states, as c · dO Sᵀ for the queries, −β dU Sᵀ for the keys that read and β Y dSᵀ for the keys
that write, and from the chunk's other tokens, through the gradients of the products of a query (`by_query`) and of a
reading key (`by_read`) with each earlier key. `own` is that of a query's product with its own key.

A gate's gradient is the sum of all that passes it: from its token on, what each token read less what it wrote (`net`),
plus all that was written to the last state (`ends`). `own` and the last token's write pass no gate and may dwarf the
other terms, so they are left out and not left to cancel. The terms that must cancel use the operands as rounded.

Each function returns dq, dk, `net`, `ends`, and a last tile for what reads before its token's gate: the gradient of p,
or with EARLY the queries' part of `net`. Their steps come in an order that the registers can hold. No product adds onto
a tile that is also read: on Hopper, Triton 3.6's assembler may move that read behind the product.
"""

import triton
import triton.language as tl

from popcorn.impls.triton.recurrences.decay import channel_decays, from_middles, split_decays
from popcorn.impls.triton.recurrences.tiles import narrowed, product, widened


@triton.jit
def with_head_gates(q, k, p, values, states, by_query, by_read, own, beta, scale, not_last, decays):
    """The decays between tokens are already in `by_query` and `by_read`. Without p, the keys read."""
    from_start, to_read, to_end = decays
    reads = k if p is None else p
    d_out, y, du = values
    state, d_state = states
    dk = product(tl.trans(by_query), q)
    if by_read is not None:
        dk = product(tl.trans(by_read), reads, dk)
    to_state = product(y, d_state) * (beta * to_end)
    ends = tl.sum(k * to_state, 1)
    dk, net = dk + to_state, -(tl.sum(k * dk, 1) + ends) * not_last
    d_read = tl.zeros_like(dk)
    if by_read is not None:
        d_read = product(by_read, k, product(du, state) * (-beta * to_read))
        if p is None:
            dk, net = dk + d_read, net + tl.sum(k * d_read, 1)
    dq = product(by_query, k, product(d_out, state) * (scale * from_start))
    return dq + own * k, dk + own * q, net + tl.sum(q * dq, 1), ends * not_last, d_read


@triton.jit
def with_mild_gates(
    q, k, values, states, by_query, ByRead, own, beta, scale, not_last, gates, first_half, second_half,
    EARLY: tl.constexpr,
):  # fmt: skip
    """Every decay is split at the chunk's middle. With ByRead, `by_query` too comes as its addresses."""
    d_out, y, du = values
    state, d_state = states
    if ByRead is not None:
        by_query, by_read = tl.load(by_query), tl.load(ByRead)
    exponent = from_middles(gates, q.shape[0] // 2, q.shape[0])
    to_read = from_middles(gates, q.shape[0] // 2, q.shape[0], True) if EARLY else exponent
    late, early = narrowed(tl.exp2(to_read), q.dtype), narrowed(tl.exp2(-exponent), q.dtype)
    queries, reads, writes = q * late, k * late, k * early

    dk = product(tl.trans(by_query), queries)
    if ByRead is not None:
        dk = product(tl.trans(by_read), reads, dk)
    to_state = product(y, d_state) * beta * tl.exp2(second_half)[None, :]
    ends = tl.sum(widened(writes) * to_state * not_last, 0)
    dk = tl.fma(dk, 1.0, to_state)  # a plain sum would be folded into the product
    net, dk = widened(writes) * dk * -not_last, (dk + own * widened(queries)) * widened(early)
    if ByRead is not None:
        d_read = product(by_read, writes, product(du, state) * -beta * tl.exp2(first_half)[None, :])
        dk, net = dk + d_read * widened(late), net + widened(reads) * d_read
    dq = product(by_query, writes, product(d_out, state) * (scale * tl.exp2(first_half)[None, :]))
    read = widened(queries) * dq
    return (dq + own * widened(writes)) * widened(late), dk, net + read, ends, read


@triton.jit
def with_steep_gates(q, k, values, states, by_query, ByRead, own, beta, scale, not_last, gates, EARLY: tl.constexpr):
    """Decays are split in ever smaller blocks."""
    d_out, y, du = values
    state, d_state = states
    from_start, to_end = channel_decays(gates, q.shape[0], EARLY)
    dk = product(y, d_state) * beta * to_end
    net = k * dk * -not_last
    ends = -tl.sum(net, 0)
    if ByRead is not None:
        d_read = product(du, state) * -beta * from_start
        dk, net = dk + d_read, net + k * d_read
    dq = product(d_out, state) * scale * from_start
    read = q * dq
    dq, dk, net = dq + own * k, dk + own * q, net + read

    half = tl.full((), q.shape[0] // 2, tl.int32)
    while half > 0:
        late, early, pairs, half = split_decays(gates, half, q.dtype, q.shape[0], EARLY)
        late, early = narrowed(late, q.dtype), narrowed(early, q.dtype)
        queries, writes = q * late, k * early
        served = tl.where(pairs, by_query if ByRead is None else tl.load(by_query), 0.0)
        part = product(served, writes)
        dq, net = dq + part * widened(late), net + part * queries
        if EARLY:
            read += part * queries
        if ByRead is not None:
            reads, by_read = k * late, tl.where(pairs, tl.load(ByRead), 0.0)
            part = product(by_read, writes)
            dk, net = dk + part * widened(late), net + part * reads
        part = product(tl.trans(served), queries)
        if ByRead is not None:
            part = product(tl.trans(by_read), reads, part)
        dk, net = dk + part * widened(early), net - part * writes
    return dq, dk, net, ends, read
