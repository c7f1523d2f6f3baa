"""Runs the first-party kernels without a GPU. A script, because Triton picks its mode when it is imported.

TRITON_INTERPRET=1 python triton_without_gpu.py interpret OP
python triton_without_gpu.py compile OP
"""

import sys

import torch

import popcorn
from popcorn._registry import IMPLEMENTATIONS, runner
from popcorn.bench._examiner import Examiner
from popcorn.bench._grid import modes, other_options, real_cases, template
from popcorn.bench._inputs import draw
from popcorn.bench._probes import KINDS, VALUES
from popcorn.bench._sizes import edge, resize
from popcorn.bench._timing import Step

CPU = torch.device("cpu")


def interpret(spec, impl):
    """Every hazard at one case, then the other options and edges. The interpreter has no bfloat16."""
    examiner = Examiner(spec, impl, CPU)
    outcomes = []

    def case_at(options, dtype, name, mixed=False):
        case = edge(spec, modes(spec, template(spec, options, dtype, mixed))[0], name)
        return resize(spec, case, {dim: min(size, 11) for dim, size in case.dims if dim in spec.varying})

    outcomes += examiner.hazards(case_at(spec.options[0], torch.float32, "odd"), kinds=KINDS[:-1])
    others = [case_at(options, torch.float16, "odd") for options in (*spec.options, *other_options(spec))]
    others += [case_at(spec.options[0], torch.float16, name, mixed=True) for name in ("ones", "wide")]
    for case in filter(examiner.accepts, others):
        outcomes += examiner.hazards(case, kinds=VALUES)
    faults = [outcome.detail for outcome in outcomes if outcome.status != "pass"]
    assert not faults, "\n".join(faults)
    return len(outcomes)


def compile_for_hopper(spec, impl):
    """Compiles what each launch would run, for the smallest and largest real shapes, and launches nothing."""
    import triton
    from triton.backends.compiler import GPUTarget

    from popcorn.impls._launch import Launcher

    types = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int64: "*i64", int: "i32", float: "fp32"}
    binaries = []

    def build(launcher, programs, warps, tensors, integers, floats, constants):
        names, values = launcher.fn.arg_names, (*tensors, *integers, *floats)
        signature = dict.fromkeys(names, "constexpr")
        fixed = dict(zip(names[len(values) :], constants, strict=True))
        aligned = {}
        for index, (name, value) in enumerate(zip(names, values, strict=False)):
            if value is None:
                fixed[name] = None
                continue
            signature[name] = types[getattr(value, "dtype", type(value))]
            if isinstance(value, torch.Tensor) or (isinstance(value, int) and value % 16 == 0):
                aligned[index,] = [["tt.divisibility", 16]]
        source = triton.compiler.ASTSource(launcher.fn, signature, fixed, aligned)
        kernel = triton.compile(
            source, target=GPUTarget("cuda", 90, 32), options={"num_warps": warps, "enable_fp_fusion": True}
        )
        assert kernel.metadata.shared <= 227 * 1024, f"{kernel.name} needs {kernel.metadata.shared} shared bytes"
        binaries.append(kernel.asm["cubin"])

    Launcher.__call__ = build
    for options in (spec.options[0], *other_options(spec)[-1:]):
        cases = real_cases(spec, modes(spec, template(spec, options, torch.bfloat16))[0], "cuda")
        for case in (cases[0], cases[-1]):
            case = resize(spec, case, dict.fromkeys(spec.varying, 2))
            Step(spec, runner(spec, impl), draw(spec, case, CPU), grad=True)()
    assert all(binary.startswith(b"\x7fELF") for binary in binaries)
    return len(binaries)


if __name__ == "__main__":
    action = {"interpret": interpret, "compile": compile_for_hopper}[sys.argv[1]]
    for name in sys.argv[2:]:
        print(name, action(popcorn.KERNELS[name]._spec, IMPLEMENTATIONS[name]["popcorn"]), flush=True)
