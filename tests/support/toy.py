"""A small op of a user's own, with implementations that count their calls."""

import time
from collections import Counter

from torch import Tensor

import popcorn
from popcorn.spec import Float


def make_op(seconds=0.0005, **declaration):
    def scaled_tanh(
        x: Float[Tensor, "... hidden"],
        gain: Float[Tensor, "hidden"],
        bias: Float[Tensor, "hidden"] | None = None,
        slope: float = 1.0,
    ) -> Tensor:
        """tanh(slope * x) * gain + bias"""
        time.sleep(seconds)  # so that any implementation is clearly faster
        return formula(x, gain, bias, slope)

    return popcorn.kernel(scaled_tanh, **declaration)


def formula(x, gain, bias=None, slope=1.0):
    wide = x if x.element_size() == 8 else x.float()
    y = (slope * wide).tanh() * gain
    return (y if bias is None else y + bias).to(x.dtype)


class Calls(Counter):
    pass


class Spy:
    """Registers implementations, and tells which one a call ran."""

    def __init__(self, op):
        self.op, self.calls = op, Calls()

    def add(self, name, fn=formula, *limits, **needs):
        calls = self.calls

        def implementation(x, gain, bias=None, slope=1.0):
            calls[name] += 1
            return fn(x, gain, bias, slope)

        self.op.register(name, *limits, **needs)(implementation)

    def ran(self, *args, **kwargs):
        self.op(*args, **kwargs)  # any check happens here
        self.calls.clear()
        self.op(*args, **kwargs)
        return next(iter(self.calls), "torch")
