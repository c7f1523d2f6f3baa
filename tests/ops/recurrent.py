"""Small float64 calls of any op, and comparisons that include the gradients."""

import torch

import popcorn
from popcorn._autograd import as_tuple
from popcorn._registry import IMPLEMENTATIONS, runner
from popcorn.bench._cases.grid import template
from popcorn.bench._cases.inputs import draw, generator
from popcorn.bench._cases.sizes import settle
from popcorn.bench._grading.solution import gradients
from popcorn.spec._binding import differentiable

CPU = torch.device("cpu")
# Unequal, so that confusing two of them shows. Every other dimension is 5.
SIZES = {"batch": 2, "heads": 2, "q_heads": 4, "kv_heads": 2, "v_heads": 4, "groups": 2, "value_dim": 3}
SIZES |= {"slots": 6, "levels": 10, "kernel_size": 4, "state_size": 3, "state_dim": 3, "num_householder": 2}

# Chunked implementations need several chunks, and references are too slow for that many tokens.
LENGTHS = {"torch": 24, "chunked": 152}
IMPLEMENTED = [(name, b) for name in popcorn.kernels.__all__ for b in LENGTHS if b in ("torch", *IMPLEMENTATIONS[name])]


def spec_of(name):
    return popcorn.KERNELS[name]._spec


def function(name, backend):
    """The reference or the chunked implementation, taking keywords, without dispatch."""
    spec = spec_of(name)
    fn = spec.reference if backend == "torch" else runner(spec, IMPLEMENTATIONS[name][backend])
    return lambda **arguments: fn(*(arguments[param.name] for param in spec.params))


def case_for(name, options=None, dtype=torch.float64, **sizes):
    """The valid case nearest to these sizes, with the op's commonest options and then these."""
    spec = spec_of(name)
    options = {**spec.options[0], **(options or {})}
    options = {key: True if isinstance(value, torch.dtype) else value for key, value in options.items()}
    case = template(spec, options, dtype)
    wish = {dim: sizes.get(dim, SIZES.get(dim, 5)) for dim, _ in case.dims}
    return settle(spec, case.resized(**wish), wish)


def arguments_for(name, options=None, hazard=None, dtype=torch.float64, seed=0, **sizes):
    """A value for every parameter of `case_for`. Tensors want gradients."""
    spec = spec_of(name)
    arguments = draw(spec, case_for(name, options, dtype, **sizes), CPU, hazard, seed)
    for x in differentiable(spec, arguments).values():
        x.requires_grad_()
    return arguments


def with_gradients(results, arguments):
    """The results, and the gradient of each argument under seeded upstream gradients."""
    results, rng = as_tuple(results), generator(CPU, "upstream")
    upstream = {i: torch.randn(y.shape, generator=rng).to(y.dtype) for i, y in enumerate(results)}
    leaves = {name: x for name, x in arguments.items() if torch.is_tensor(x) and x.requires_grad}
    found = {f"result {i}": y.detach() for i, y in enumerate(results)}
    return found | gradients(results, upstream, leaves, retain=True)


def assert_same(got, expected, arguments, tolerance=1e-9):
    """Results and gradients agree, relative to the largest entry of each."""
    got, expected = with_gradients(got, arguments), with_gradients(expected, arguments)
    assert got.keys() == expected.keys()
    for key, value in expected.items():
        scale = max(1.0, float(value.abs().max())) if value.numel() else 1.0
        torch.testing.assert_close(
            got[key], value, rtol=0, atol=tolerance * scale, msg=lambda m, key=key: f"{key}: {m}"
        )
