"""Runs the adapters' host code as on an H100, on tensors without data, and looks at each launch in place of making it.

From `tests/`, `python -m backends.fla_on_hopper ACTION [OP[:FORM]...]` prints a line of JSON for each adapter:

    grids      the launches that outgrow CUDA's grid at sizes which the adapter accepts
    tuning     how many configurations a first call compiles, and the sizes that make it tune again
    compile    the kernels that fail to compile or need too much shared memory
"""

import json
import sys
import warnings

import torch

import popcorn
from backends.hopper import SHARED_MEMORY, stand_in_for_the_driver, without_data
from backends.interpreter import label
from backends.limits import H100
from popcorn._registry import BACKENDS, limit_facts, runner, unsupported
from popcorn.bench._cases.grid import modes, other_options, real_cases, template
from popcorn.bench._cases.sizes import is_valid, resize

GRID = (2**31 - 1, 65535, 65535)


def import_as_on_hopper():
    """Has FLA choose the kernels and tiles that it would there."""
    import fla.utils
    from fla.utils import hardware

    from popcorn_fla._importing import _import_kernels

    facts = dict.fromkeys(["IS_NVIDIA", "IS_NVIDIA_HOPPER", "IS_TF32_SUPPORTED", "IS_BF16X3_SUPPORTED"], True)
    facts |= {"maxnreg_kwargs": {"maxnreg": 255}}
    facts |= {"check_shared_mem": lambda *_, **__: True, "get_multiprocessor_count": lambda *_, **__: 132}
    facts |= {"TRITON_ABOVE_3_7_1": True}  # FLA refuses some kernels that older compilers get wrong
    for module in (fla.utils, hardware):
        vars(module).update(facts)
    _import_kernels()
    torch.compiler.set_stance("force_eager")  # a few of FLA's functions are compiled PyTorch


class Launch:
    """A kernel's arguments under one configuration."""

    def __init__(self, kernel, grid, args, kwargs):
        self.kernel, self.args, self.kwargs = kernel, args, kwargs
        self.named = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        self.grid = tuple(grid(self.named) if callable(grid) else grid)


def launches_of(spec, impl, case):
    """For each kernel call of a forward and a backward: its tuning keys, and a launch for each configuration."""
    from triton.runtime import Autotuner, JITFunction

    def run(kernel, *args, grid, warmup, **kwargs):
        calls.append(((), [Launch(kernel, grid, args, kwargs)]))

    def tune(tuner, *args, **kwargs):
        tuner.nargs, first = dict(zip(tuner.arg_names, args, strict=False)), len(calls)
        for config in tuner.prune_configs(kwargs):
            tuner.fn.run(*args, **kwargs, **config.all_kwargs())
        calls[first:] = [(tuner.keys, [launch for _, (launch,) in calls[first:]])]

    arguments = without_data(spec, case, broadcast=())
    for name, _ in case.dtypes:
        arguments[name].requires_grad_(case.grad and arguments[name].is_floating_point())
    calls, originals = [], (JITFunction.run, Autotuner.run)
    JITFunction.run, Autotuner.run = run, tune
    try:
        result = runner(spec, impl)(*arguments.values())
        outputs = [y for y in (result if isinstance(result, tuple) else [result]) if y is not None and y.requires_grad]
        torch.autograd.backward(outputs, [torch.empty_like(y) for y in outputs])
    finally:
        JITFunction.run, Autotuner.run = originals
    return calls


def accepted(spec, impl, cases):
    return [c for c in cases if is_valid(spec, c) and not unsupported(spec, impl, limit_facts(spec.facts(c), H100))]


def usual_cases(spec, impl):
    """The op's real shapes that the adapter takes, with the commonest options that it does, smallest first."""
    for options in (*spec.options, *other_options(spec)):
        for case in modes(spec, template(spec, options, torch.bfloat16)):
            if found := accepted(spec, impl, real_cases(spec, case, "cuda")):
                return sorted(found, key=lambda case: spec.work(spec.facts(case)))
    raise LookupError(f"{label(impl)} takes none of the op's real shapes")


def grids(spec, impl):
    """Each dimension that varies from call to call, at the largest of a few sizes that the adapter takes."""
    base = usual_cases(spec, impl)[0]
    sizes = (2**24, 2**22 - 128, 2**21 - 32, 2**17, 2**16 - 1, 2**14 - 1, 2**12 - 1, 2**10 - 1)
    cases = [base]
    for name in spec.varying & dict(base.dims).keys() if impl.op != "deltaformer" else ():  # it loops on the host
        linked = [name, *(twin for twin, other in spec.twins.items() if other == name)]
        larger = accepted(spec, impl, [resize(spec, base, dict.fromkeys(linked, size)) for size in sizes])
        cases += [case for case in larger if max(spec.elements(spec.facts(case))) < 2**35][:1]
    faults = {
        f"{launch.kernel.__name__} at {case}"
        for case in cases
        for _, launches in launches_of(spec, impl, case)
        for launch in launches
        if any(size > most for size, most in zip(launch.grid, GRID, strict=False))
    }
    return {"faults": sorted(faults)}


def tuning(spec, impl):
    compiled, sizes = {}, set()
    for keys, launches in launches_of(spec, impl, usual_cases(spec, impl)[-1]):
        kernel, named = launches[0].kernel, launches[0].named
        constants = tuple(repr(named.get(param.name)) for param in kernel.params if param.is_constexpr)
        compiled[kernel, constants, *(x.dtype for x in named.values() if isinstance(x, torch.Tensor))] = len(launches)
        sizes.update(key for key in keys if type(named.get(key)) is int)
    return {"kernels": len(compiled), "configurations": sum(compiled.values()), "keys": sorted(sizes)}


def _fault_in(launches):
    """The autotuner passes over configurations that need too much memory, so one that fits is enough."""
    for launch in sorted(launches, key=lambda launch: launch.kwargs.get("num_stages") or 3):
        try:
            needed = launch.kernel.warmup(*launch.args, grid=launch.grid, **launch.kwargs).metadata.shared
        except Exception as error:  # whatever the compiler raises is the finding
            return f"{launch.kernel.__name__}: {str(error.__cause__ or error)[-200:]}"
        if needed <= SHARED_MEMORY:
            return None
    return f"{launch.kernel.__name__} needs {needed} bytes of shared memory"


def compile_for_hopper(spec, impl):
    stand_in_for_the_driver()
    case = usual_cases(spec, impl)[-1]
    faults = (_fault_in(launches) for _, launches in launches_of(spec, impl, case))
    return {"faults": sorted({f"{fault} at {case}" for fault in faults if fault})}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    import_as_on_hopper()
    torch.is_autocast_enabled = lambda *_: False  # it refuses the meta device
    action, *chosen = sys.argv[1:]
    examine = {"grids": grids, "tuning": tuning, "compile": compile_for_hopper}[action]
    for impl in BACKENDS["fla"]._implementations:
        if not chosen or {impl.op, label(impl)} & {*chosen}:
            print(json.dumps({"name": label(impl)} | examine(popcorn.KERNELS[impl.op]._spec, impl)), flush=True)
