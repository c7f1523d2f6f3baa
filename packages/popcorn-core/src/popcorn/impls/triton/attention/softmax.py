# mypy: allow-untyped-defs, allow-incomplete-defs
"""One tile's step of softmax attention, forward and backward. Logits and their log-sum-exp are in base 2."""

import triton
import triton.language as tl

from popcorn.impls.triton.attention.tiles import product

LN_2 = tl.constexpr(0.6931471805599453)
HIDDEN = tl.constexpr(float("-inf"))
NO_PEAK = tl.constexpr(-1e30)  # finite, so that a row which has seen nothing yet gets no NaN
NO_ROW = tl.constexpr(float("inf"))  # the log-sum-exp of a query past the end, which gives every key weight 0


@triton.jit
def softmax_step(scores, scale, shift, peak, total):
    """One step of the online softmax over the logits scale · scores + shift. scale > 0, and shift is by row.

    Returns their weights, what earlier weights must be multiplied by, and the new peak and total.
    """
    highest = tl.maximum(peak, tl.max(scores, 1) * scale + shift)
    weights = tl.exp2(scores * scale - (highest - shift)[:, None])
    kept = tl.exp2(peak - highest)
    return weights, kept, highest, total * kept + tl.sum(weights, 1)


@triton.jit
def attention_step(scores, scale, shift, v, peak, total, out):
    weights, kept, peak, total = softmax_step(scores, scale, shift, peak, total)
    return peak, total, product(weights, v, out * kept[:, None])


@triton.jit
def normalizer(peak, total):
    """The factor that finishes each row, and its log-sum-exp, which is NO_PEAK if it saw nothing."""
    total = tl.where(total == 0, 1.0, total)
    return 1 / total, peak + tl.log2(total)


@triton.jit
def store_terms(Terms, row, inside, lse, delta):
    """Stores each query's lse and delta side by side, so that the key pass gets both with one load."""
    tl.store(Terms + row[:, None] * 2 + tl.arange(0, 2)[None, :], tl.join(lse, delta), inside[:, None])


@triton.jit
def load_terms(Terms, row, inside):
    """A query past the end gets zeros, and adds nothing because its dout is zero too."""
    return tl.split(tl.load(Terms + row[:, None] * 2 + tl.arange(0, 2)[None, :], inside[:, None], 0.0))


@triton.jit
def query_step(log_weights, dout, v, delta):
    """The gradient of a tile's natural logits, as [queries, keys]. delta is ⟨dout, out⟩ for each query."""
    return tl.exp2(log_weights) * (product(dout, tl.trans(v)) - delta[:, None])


@triton.jit
def key_step(log_weights, dout, v, delta, dv):
    """The gradient of the tile's natural logits as [keys, queries], and dv with this tile's share added."""
    dweights = product(v, tl.trans(dout))
    weights = tl.exp2(log_weights)
    return weights * (dweights - delta[None, :]), product(weights, dout, dv)
