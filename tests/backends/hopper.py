"""Lets Triton compile for an H100 on a machine without one."""

from types import SimpleNamespace

import torch

from popcorn.bench._cases.inputs import shapes_of

SHARED_MEMORY = 227 * 1024


def stand_in_for_the_driver():
    """Enough to compile a kernel, and not to launch one."""
    import triton
    from triton.backends.compiler import GPUTarget

    target = GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )


def without_data(spec, case, *_, broadcast=None, **how):
    """Stands in for `draw`, with meta tensors."""
    facts = spec.facts(case)
    arguments = {param.name: facts[param.name] for param in spec.params}
    for name, shape in shapes_of(spec, case, broadcast).items():
        arguments[name] = torch.empty(shape, dtype=facts[name], device="meta")
    if facts.get("cu_seqlens"):  # libraries read these on the host
        offsets = torch.linspace(0, facts.get("seq") or facts["total"], facts["boundaries"], dtype=torch.float64)
        arguments["cu_seqlens"] = offsets.to(facts["cu_seqlens"])
    return arguments
