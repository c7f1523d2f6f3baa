# mypy: allow-untyped-defs, allow-incomplete-defs
"""The inner gradient u, and its derivative. Each column of a tile is a token's, and its padding is zero."""

import triton
import triton.language as tl


@triton.jit
def mean(x, DIM: tl.constexpr):
    return tl.sum(x, 0)[None, :] * (1.0 / DIM)


@triton.jit
def _add_pairs(a, b, c, d):
    return a + c, b + d


@triton.jit
def means(x, y, DIM: tl.constexpr):
    """Two at once, which makes the warps meet half as often."""
    first, second = tl.reduce((x, y), 0, _add_pairs)
    return first[None, :] * (1.0 / DIM), second[None, :] * (1.0 / DIM)


@triton.jit
def unpadded(x, DIM: tl.constexpr):
    if x.shape[0] > DIM:
        x = tl.where(tl.arange(0, x.shape[0])[:, None] < DIM, x, 0.0)
    return x


@triton.jit
def standardise(x, eps, DIM: tl.constexpr):
    """N(x) and 1 / sd(x)."""
    centred = unpadded(x - mean(x, DIM), DIM)
    inverse = tl.rsqrt(mean(centred * centred, DIM) + eps)
    return centred * inverse, inverse


@triton.jit
def back_through_norm(d_normed, normed, inverse, DIM: tl.constexpr):
    level, slope = means(d_normed, d_normed * normed, DIM)
    return unpadded(inverse * (d_normed - level - normed * slope), DIM)


@triton.jit
def effective(gradient, First, DIM: tl.constexpr, MOMENTUM: tl.constexpr):
    """The part of a gradient of y, or of the layer, that has an effect.

    Without momentum u sums to zero, and so do y and the layer's rows if it starts from zeros. The gradient's mean then
    meets only terms that cancel, which after rounding they would not.
    """
    if First is None and not MOMENTUM:
        gradient = unpadded(gradient - mean(gradient, DIM), DIM)
    return gradient


@triton.jit
def _gain(inverse, DIM: tl.constexpr, MOMENTUM: tl.constexpr):
    """What multiplies e in u."""
    return tl.full(inverse.shape, DIM, tl.float32) if MOMENTUM else inverse


@triton.jit
def inner_gradient(x, target, w, b, eps, DIM: tl.constexpr, MOMENTUM: tl.constexpr):
    """u, and what its derivative needs: N(x), e, 1 / sd(x), and the means of e and of e ⊙ N(x)."""
    normed, inverse = standardise(x, eps, DIM)
    e = w * (w * normed + (b - target))
    level, slope = means(e, e * normed, DIM)
    u = unpadded(_gain(inverse, DIM, MOMENTUM) * e - inverse * (level + normed * slope), DIM)
    return u, normed, e, inverse, level, slope


@triton.jit
def back_through_gradient(du, normed, e, inverse, level, slope, w, DIM: tl.constexpr, MOMENTUM: tl.constexpr):
    """The gradients of e and of x, which reaches u through N(x), within e and beside it, and through 1 / sd(x)."""
    du_level, du_slope = means(du, du * normed, DIM)
    de = unpadded(_gain(inverse, DIM, MOMENTUM) * du - inverse * (du_level + normed * du_slope), DIM)
    d_normed = w * w * de - inverse * (du * slope + e * du_slope)
    # The path through 1 / sd(x) is along N(x) too, so it joins the second of these means.
    along = d_normed * normed
    if not MOMENTUM:
        along += du * e * inverse
    d_level, d_slope = means(d_normed, along, DIM)
    d_slope -= inverse * (level * du_level + slope * du_slope)
    return de, unpadded(inverse * (d_normed - d_level - normed * d_slope), DIM)
