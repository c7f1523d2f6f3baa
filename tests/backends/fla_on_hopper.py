"""Runs the adapters' host code as on an H100, on tensors without data, and looks at each launch in place of making it.

python -m backends.fla_on_hopper grids [OP[:FORM]...]      launches at extreme sizes fit CUDA's grid
python -m backends.fla_on_hopper tuning [OP[:FORM]...]     how many configurations a first call compiles
python -m backends.fla_on_hopper compile [OP[:FORM]...]    one of each kernel's compiles and fits the GPU
"""

import json
import sys
import warnings
from dataclasses import replace
from types import SimpleNamespace

import torch

import popcorn
from backends.interpreter import label
from backends.limits import H100
from popcorn._registry import BACKENDS, limit_facts, runner, unsupported
from popcorn.bench._grid import modes, other_options, real_cases, template
from popcorn.bench._sizes import is_valid, resize

SHARED_MEMORY = 232448
GRID = (2**31 - 1, 65535, 65535)


def import_as_on_hopper():
    """Has FLA choose the kernels and tiles that it would there."""
    import fla.utils
    from fla.utils import hardware

    from popcorn_fla._importing import _import_kernels

    facts = dict.fromkeys(["IS_NVIDIA", "IS_NVIDIA_HOPPER", "IS_TF32_SUPPORTED"], True)
    facts |= {"check_shared_mem": lambda *_, **__: True, "get_multiprocessor_count": lambda *_, **__: 132}
    facts |= {"TRITON_ABOVE_3_7_1": True}  # FLA refuses some kernels that older compilers get wrong
    for module in (fla.utils, hardware):
        vars(module).update(facts)
    _import_kernels()
    torch.compiler.set_stance("force_eager")  # a few of FLA's functions are compiled PyTorch


def watch(look):
    """Calls look(tuner, launches) for each launch, with (kernel, grid, args, kwargs) for each configuration."""
    from triton.runtime import Autotuner, JITFunction

    def run(kernel, *args, grid, warmup, **kwargs):
        named = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        launch = (kernel, tuple(grid(named) if callable(grid) else grid), args, kwargs)
        tuning[-1].append(launch) if tuning else look(None, [launch])

    def tune(tuner, *args, **kwargs):
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        tuning.append([])
        try:
            for config in tuner.prune_configs(kwargs):
                tuner.fn.run(*args, **kwargs, **config.all_kwargs())
        finally:
            launches = tuning.pop()
        look(tuner, launches)

    tuning = []
    JITFunction.run, Autotuner.run = run, tune


def step(spec, impl, case):
    """A forward and a backward. Offsets are read on the host, so a packed case has real, unwritten memory."""
    facts = spec.facts(case)
    arguments = {param.name: facts[param.name] for param in spec.params}
    device = "cpu" if facts.get("cu_seqlens") else "meta"
    for name, _ in case.dtypes:
        x = torch.empty(spec.shape(name, facts), dtype=facts[name], device=device)
        arguments[name] = x.requires_grad_(case.grad and x.is_floating_point())
    if device == "cpu":
        total = facts.get("seq") or facts["total"]
        arguments["cu_seqlens"] = torch.linspace(0, total, facts["boundaries"], dtype=torch.float64).long()
    result = runner(spec, impl)(*arguments.values())
    outputs = [y for y in (result if isinstance(result, tuple) else [result]) if y is not None and y.requires_grad]
    torch.autograd.backward(outputs, [torch.empty_like(y) for y in outputs])


def accepted(spec, impl, cases):
    fitting = (c for c in cases if is_valid(spec, c))
    return [c for c in fitting if not unsupported(spec, impl, limit_facts(spec.facts(c), H100))]


def real(spec, impl, options, dtype=torch.bfloat16, mixed=False):
    """The op's real shapes that the adapter takes, for training if it can."""
    for case in modes(spec, template(spec, options, dtype, mixed)):
        if found := accepted(spec, impl, real_cases(spec, case, "cuda")):
            return sorted(found, key=lambda case: spec.work(spec.facts(case)))
    return []


def usual(spec, impl):
    return next(filter(None, (real(spec, impl, options) for options in [*spec.options, *other_options(spec)])), [])


def grids(spec, impl):
    """Each dimension that varies from call to call, or counts heads, at sizes on both sides of the limits."""

    def look(tuner, launches):
        for kernel, grid, *_ in launches:
            if any(size > most for size, most in zip(grid, GRID, strict=False)):
                faults.add(f"{kernel.__name__} has the grid {grid} at {case}")

    faults, base = set(), usual(spec, impl)[0]
    watch(look)
    names = [name for name, _ in base.dims if name in spec.varying]
    cases = [
        resize(spec, base, dict.fromkeys([name, *(twin for twin in spec.twins if spec.twins[twin] == name)], size))
        for name in names
        for size in (2**14 - 1, 2**16 - 1, 2**16, 2**22, 2**24)
    ]
    cases = [base, *accepted(spec, impl, cases)] if impl.op != "deltaformer" else [base]  # it loops on the host
    for case in cases:
        step(spec, impl, case)
    return {"trials": len(cases), "faults": sorted(faults)[:3]}


def tuning(spec, impl):
    def look(tuner, launches):
        kernel, _, args, kwargs = launches[0]
        named = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        constants = tuple(repr(named.get(param.name)) for param in kernel.params if param.is_constexpr)
        dtypes = tuple(x.dtype for x in named.values() if isinstance(x, torch.Tensor))
        compiled[kernel, constants, dtypes] = len(launches)
        keys.update(key for key in (tuner.keys if tuner else ()) if type(named.get(key)) is int)

    compiled, keys, case = {}, set(), usual(spec, impl)[-1]
    watch(look)
    step(spec, impl, case)
    return {"grad": case.grad, "kernels": len(compiled), "configurations": sum(compiled.values()), "keys": sorted(keys)}


def compile_for_hopper(spec, impl):
    """At each model's widest real shape. The autotuner passes over configurations that need too much memory."""
    import triton
    from triton.backends.compiler import GPUTarget

    def look(tuner, launches):
        for kernel, grid, args, kwargs in sorted(launches, key=lambda launch: launch[3].get("num_stages") or 3):
            try:
                needed = build(kernel, *args, grid=grid, warmup=True, **kwargs).metadata.shared
            except Exception as error:
                return faults.add(f"{kernel.__name__} at {case}: {str(error.__cause__ or error)[-200:]}")
            if needed <= SHARED_MEMORY:
                return None
        return faults.add(f"{kernel.__name__} needs {needed} bytes of shared memory at {case}")

    target = GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    faults, build, cases = set(), BUILD[0], usual(spec, impl)
    watch(look)
    case = cases[-1]
    step(spec, impl, replace(case))
    return {"faults": sorted(faults)}


BUILD = []

if __name__ == "__main__":
    from triton.runtime import JITFunction

    BUILD.append(JITFunction.run)
    warnings.simplefilter("ignore")
    import_as_on_hopper()
    torch.is_autocast_enabled = lambda *_: False  # it refuses the meta device
    action, *chosen = sys.argv[1:]
    for impl in BACKENDS["fla"]._implementations:
        if not chosen or {impl.op, label(impl)} & {*chosen}:
            examine = {"grids": grids, "tuning": tuning, "compile": compile_for_hopper}[action]
            try:
                found = examine(popcorn.KERNELS[impl.op]._spec, impl)
            except Exception as error:
                found = {"faults": [repr(error)]}
            print(json.dumps({"name": label(impl)} | found), flush=True)
