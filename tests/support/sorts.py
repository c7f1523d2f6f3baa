"""An op that a compiler cannot fuse, and an implementation of each sort that backends have. All count their passes."""

import time
from collections import Counter

import torch
from torch import Tensor

import popcorn
from popcorn.plugin import differentiable
from popcorn.spec import Float, MixedFloat

SORTS = ("explicit", "plain", "library")


def wide(x):
    return x if x.dtype == torch.float64 else x.float()


def formula(x, weight, scale=1.0):
    y = (scale * wide(x) @ weight.to(wide(x).dtype)).tanh()
    return y.to(x.dtype), y.square().sum(-1).to(wide(x).dtype)


def _gradients(needs, grads, x, weight, y, scale):
    dz = scale * (wide(grads[0]) + 2 * y * grads[1][..., None]) * (1 - y * y)
    dx = (dz @ weight.to(dz.dtype).T).to(x.dtype) if needs[0] else None
    return dx, (wide(x).reshape(-1, len(weight)).T @ dz.reshape(-1, dz.shape[-1])).to(weight.dtype) if needs[
        1
    ] else None


class Sorts:
    def __init__(self):
        def squash(
            x: Float[Tensor, "... hidden"], weight: MixedFloat[Tensor, "hidden out"], scale: float = 1.0
        ) -> tuple[Tensor, Tensor]:
            """y = tanh(scale · x weight), and the squared length of each of its rows."""
            if not torch.compiler.is_compiling():
                time.sleep(0.0005)  # so that any implementation is clearly faster
            return formula(x, weight, scale)

        self.op = popcorn.kernel(squash, flops=lambda rows, hidden, out: 2 * rows * hidden * out)
        self.calls = Counter()

    def add(self, sort, name=None, **needs):
        calls, name = self.calls, name or sort

        def forward(needs, x, weight, scale):
            calls[name] += 1
            y = (scale * wide(x) @ weight.to(wide(x).dtype)).tanh()
            outputs = y.to(x.dtype), y.square().sum(-1).to(wide(x).dtype)
            return outputs, (x, weight, y.to(wide(x).dtype))  # in float32 these are both inputs and an output

        def backward(needs, grads, saved, *constants):
            calls["backward"] += 1
            return _gradients(needs, grads, *saved, constants[2])

        class Library(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, weight, scale):
                outputs, (_, _, y) = forward(None, x, weight, scale)
                ctx.x, ctx.scale = x, scale  # out of autograd's sight, as some libraries keep their tensors
                ctx.save_for_backward(weight, y)
                return outputs

            @staticmethod
            @torch.autograd.function.once_differentiable
            def backward(ctx, *grads):
                return *backward(ctx.needs_input_grad, grads, (ctx.x, *ctx.saved_tensors), None, None, ctx.scale), None

        def plain(x, weight, scale):
            calls[name] += 1
            return formula(x, weight, scale)

        run = {"explicit": differentiable(forward, backward), "plain": plain, "library": Library.apply}[sort]
        self.op.register(name, **needs)(lambda x, weight, scale=1.0: run(x, weight, scale))


def inputs(rows=6, hidden=8, out=5, grad=True, dtype=torch.float32):
    x, weight = torch.randn(rows, hidden, dtype=dtype), torch.randn(hidden, out, dtype=dtype) / hidden**0.5
    return x.requires_grad_(grad), weight.requires_grad_(grad)


def loss_of(outputs):
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return sum((y.float() * 0.5).sin().sum() for y in outputs if y is not None)


def step(fn, *args, **kwargs):
    """The outputs and the gradients."""
    outputs = fn(*args, **kwargs)
    leaves = [x for x in args if isinstance(x, Tensor) and x.requires_grad]
    return outputs, torch.autograd.grad(loss_of(outputs), leaves, materialize_grads=True) if leaves else ()
