# mypy: allow-untyped-defs, allow-incomplete-defs
"""The inner gradient u, and its derivative. Channels lie along AXIS, and their padding is zero."""

import triton
import triton.language as tl


@triton.jit
def _mean(x, DIM: tl.constexpr, AXIS: tl.constexpr):
    return tl.sum(x, AXIS, keep_dims=True) * (1.0 / DIM)


@triton.jit
def _add_pairs(a, b, c, d):
    return a + c, b + d


@triton.jit
def _means(x, y, DIM: tl.constexpr, AXIS: tl.constexpr):
    """Two at once, which makes the warps meet half as often."""
    first, second = tl.reduce((x, y), AXIS, _add_pairs)
    return tl.expand_dims(first * (1.0 / DIM), AXIS), tl.expand_dims(second * (1.0 / DIM), AXIS)


@triton.jit
def _unpadded(x, DIM: tl.constexpr, AXIS: tl.constexpr):
    if x.shape[AXIS] > DIM:
        x = tl.where(tl.expand_dims(tl.arange(0, x.shape[AXIS]) < DIM, 1 - AXIS), x, 0.0)
    return x


@triton.jit
def standardise(x, eps, DIM: tl.constexpr, AXIS: tl.constexpr):
    """N(x) and 1 / sd(x)."""
    centred = _unpadded(x - _mean(x, DIM, AXIS), DIM, AXIS)
    inverse = tl.rsqrt(_mean(centred * centred, DIM, AXIS) + eps)
    return centred * inverse, inverse


@triton.jit
def cancelled_means(e, normed, DIM: tl.constexpr, AXIS: tl.constexpr):
    """The means of e and of e ⊙ N(x), which going back through N takes off e."""
    return _means(e, e * normed, DIM, AXIS)


@triton.jit
def back_through_norm(e, normed, inverse, level, slope, DIM: tl.constexpr, AXIS: tl.constexpr, MOMENTUM: tl.constexpr):
    """The true gradient of x for a gradient e of N(x), or with MOMENTUM what `titans_linear` has in its place."""
    return _unpadded(e * (DIM if MOMENTUM else inverse) - inverse * (level + normed * slope), DIM, AXIS)


@triton.jit
def effective(gradient, First, DIM: tl.constexpr, AXIS: tl.constexpr, MOMENTUM: tl.constexpr):
    """The part of a gradient of y, or of the layer, that has an effect.

    Without momentum u sums to zero, and so do y and the layer's rows if it starts from zeros. The gradient's mean then
    meets only terms that cancel, which after rounding they would not.
    """
    if First is None and not MOMENTUM:
        gradient = _unpadded(gradient - _mean(gradient, DIM, AXIS), DIM, AXIS)
    return gradient


@triton.jit
def back_through_gradient(du, normed, e, inverse, level, slope, w, DIM: tl.constexpr, MOMENTUM: tl.constexpr):
    """The gradients of e and of x, which reaches u through N(x), within e and beside it, and through 1 / sd(x)."""
    du_level, du_slope = cancelled_means(du, normed, DIM, 0)
    de = back_through_norm(du, normed, inverse, du_level, du_slope, DIM, 0, MOMENTUM)
    d_normed = w * w * de - inverse * (du * slope + e * du_slope)
    # The path through 1 / sd(x) is along N(x) too, so it joins the second of these means.
    along = d_normed * normed
    if not MOMENTUM:
        along += du * e * inverse
    d_level, d_slope = _means(d_normed, along, DIM, 0)
    d_slope -= inverse * (level * du_level + slope * du_slope)
    return de, back_through_norm(d_normed, normed, inverse, d_level, d_slope, DIM, 0, False)
