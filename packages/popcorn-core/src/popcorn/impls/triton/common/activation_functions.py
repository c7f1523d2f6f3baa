# mypy: allow-untyped-defs, allow-incomplete-defs
"""The activations as device functions. Each takes float32 and returns (value, slope); what goes unused is not compiled.

In 16 bits an H100 has time for about 40 instructions for each element, so these do without division, `erf`, `tanh` and
`log`. Their relative error stays within a few parts in a million.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
_LINEAR = tl.constexpr(1.5957691216057308)  # 2 · √(2 / π)
_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


@triton.jit
def _reciprocal(x):
    """For x ≥ 1: two instructions, where a division first scales its operands."""
    root = tl.rsqrt(x)
    return root * root


@triton.jit
def logistic(x):
    small = tl.exp2(tl.abs(x) * -LOG2_E)
    upper = _reciprocal(1 + small)
    lower = small * upper  # 1 − upper would cancel
    return tl.where(x < 0, lower, upper), lower * upper


@triton.jit
def silu(x):
    gate = _reciprocal(1 + tl.exp2(x * -LOG2_E))
    y = x * gate
    return y, gate + y * (1 - gate)


@triton.jit
def gelu_tanh(x):
    """(1 + tanh(u)) / 2 is sigmoid(2u), and 2u = _LINEAR · x + _CUBIC · x³."""
    square = x * x
    gate = _reciprocal(1 + tl.exp2(x * (square * (-_CUBIC * LOG2_E) - _LINEAR * LOG2_E)))
    y = x * gate
    return y, gate + y * (1 - gate) * (square * (3 * _CUBIC) + _LINEAR)


@triton.jit
def gelu_erf(x):
    """The normal's tail is its bell times a polynomial in 1 / (1 + 0.3 · |x|): a minimax fit, within 2e-6 up to 6."""
    bell = tl.exp2(x * x * (-0.5 * LOG2_E))
    t = _reciprocal(1 + 0.3 * tl.abs(x))
    ratio = 0.154623834 + t * (-0.0357581993 + t * (0.23215917 - t * 0.0823796019))
    tail = bell * t * (0.120343272 + t * (0.111010781 + t * ratio))
    below = tl.where(x < 0, tail, 1 - tail)
    return x * below, below + x * bell * 0.3989422804014327  # 1 / √(2π)


@triton.jit
def log_logistic(x):
    """ln(1 + s) is s times a polynomial: a minimax fit, within 3e-7 on [0, 1]."""
    s = tl.exp2(tl.abs(x) * -LOG2_E)
    ratio = 0.178471464 + s * (-0.109021907 + s * (0.0449858445 - s * 0.0087787087))
    ratio = 1 + s * (-0.499981802 + s * (0.332840611 + s * (-0.24536847 + s * ratio)))
    return tl.minimum(x, 0.0) - s * ratio, tl.where(x < 0, 1.0, s) * _reciprocal(1 + s)


@triton.jit
def squared_relu(x):
    rectified = tl.where(x < 0, 0.0, x)  # `maximum` would drop a NaN
    return rectified * rectified, 2 * rectified
