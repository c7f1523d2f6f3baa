"""Seeded float64 arguments for the delta rules and their relatives, from each op's own domains."""

import torch

from popcorn import KERNELS
from popcorn.bench._cases.grid import template
from popcorn.bench._cases.inputs import draw

SIZES = {"batch": 2, "seq": 9, "heads": 2, "v_heads": 4, "key_dim": 6, "value_dim": 5, "head_dim": 6}


def arguments(name, offsets=None, state=True, dtype=torch.float64, hazard=None, **sizes):
    """Keyword arguments for the op. With `state`, one goes in and one comes out."""
    spec = KERNELS[name]._spec
    wanted = {"initial_state": state, "output_final_state": state, "cu_seqlens": offsets is not None}
    case = template(spec, {option: True for option, given in wanted.items() if given}, dtype)
    packed = {"batch": 1, "seq": offsets[-1], "boundaries": len(offsets)} if offsets else {}
    sizes = SIZES | {"num_householder": 3, "mini_batch_size": 3, "chunk_size": 4} | packed | sizes
    case = case.resized(**{dim: size for dim, size in sizes.items() if dim in dict(case.dims)})
    drawn = draw(spec, case, torch.device("cpu"), hazard)
    return drawn | ({"cu_seqlens": torch.tensor(offsets, dtype=torch.int32)} if offsets else {})


def results(fn, given):
    """The outputs, then the gradient of every floating input."""
    leaves = {k: x.detach().requires_grad_() for k, x in given.items() if torch.is_tensor(x) and x.is_floating_point()}
    outputs = fn(**given | leaves)
    outputs = [y for y in (outputs if isinstance(outputs, tuple) else [outputs]) if y is not None]
    rng = torch.Generator().manual_seed(0)
    upstream = [torch.randn(y.shape, generator=rng).to(y.dtype) for y in outputs]
    gradients = torch.autograd.grad(outputs, [*leaves.values()], upstream, materialize_grads=True)
    return [*outputs, *gradients]


def assert_near(found, expected, tolerance=1e-10):
    """Within `tolerance` of each tensor's largest entry. A float32 result is allowed its rounding."""
    for x, y in zip(found, expected, strict=True):
        scale = y.abs().max().item() if y.numel() else 0
        rounding = 2**-22 if x.dtype == torch.float32 else 0
        torch.testing.assert_close(x, y.to(x.dtype), rtol=rounding, atol=tolerance * scale + 1e-13)
