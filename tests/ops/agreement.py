"""Compares two functions of the same tensors, in values and in gradients."""

import zlib

import torch
from torch.func import functional_call


def normal(*shapes, dtype=torch.float64):
    """One seeded standard normal tensor for each shape."""
    rng = torch.Generator().manual_seed(zlib.crc32(repr(shapes).encode()))
    return [torch.randn(shape, generator=rng, dtype=dtype) for shape in shapes]


def with_gradients(fn, *tensors):
    """The results of `fn`, then each tensor's gradient under a seeded upstream one."""
    leaves = [tensor.detach().clone().requires_grad_() for tensor in tensors]
    results = fn(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    upstream = [seed.to(y.dtype) for seed, y in zip(normal(*(y.shape for y in results)), results, strict=True)]
    return [*results, *torch.autograd.grad(results, leaves, upstream, materialize_grads=True)]


def assert_agree(ours, theirs, *tensors, **tolerances):
    torch.testing.assert_close(with_gradients(ours, *tensors), with_gradients(theirs, *tensors), **tolerances)


def as_function(module, *parameters):
    """A module as a function of its inputs, followed by the named parameters."""

    def call(*args):
        split = len(args) - len(parameters)
        return functional_call(module, dict(zip(parameters, args[split:], strict=True)), args[:split])

    return call
