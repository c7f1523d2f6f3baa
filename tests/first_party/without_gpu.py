"""Runs the first-party Triton kernels as far as a CPU can. A script, because Triton picks its mode when it is imported.

From `tests/`:

    python -m first_party.without_gpu interpret [--thorough] [--hazards] [--choices] OP[:FORM][@CASE]...
    python -m first_party.without_gpu compile [--choices] [--dump DIR] OP[:FORM][@CASE]...

`interpret` grades small cases; the interpreter has no bfloat16. `compile` builds for an H100 whatever a real model's
case would launch, and prints each kernel's registers, spills and shared memory. `--choices` tries every setting
that tuning could pick.
"""

import argparse
import functools
import gc
import os
import re
import subprocess
import tempfile
import warnings
from pathlib import Path

import pytest
import torch

import popcorn
from backends.hopper import SHARED_MEMORY
from backends.interpreter import REPEATING, cases, complete_the_interpreter
from first_party.assembler import disassemble, spoilt_descriptors
from popcorn._registry import IMPLEMENTATIONS, runner
from popcorn._runtime.tuning import tunable
from popcorn.bench._cases.grid import modes, real_cases, template
from popcorn.bench._cases.inputs import draw
from popcorn.bench._cases.sizes import shrink
from popcorn.bench._cases.text import parse_case
from popcorn.bench._grading.grader import Grader
from popcorn.bench._grading.probes import probes
from popcorn.bench._timing.timer import Step
from support.processes import run_python

CPU = torch.device("cpu")
QUICK = ("a transposed upstream", "a second backward", "views one element")
TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.bool: "u1", torch.uint8: "u8"}
TYPES |= {torch.int8: "i8", torch.int16: "i16", torch.int32: "i32", torch.int64: "i64", torch.float64: "fp64"}
TYPES |= {torch.float8_e4m3fn: "fp8e4nv", torch.float8_e5m2: "fp8e5"}


def run(action, *targets):
    """What a family's test calls."""
    pytest.importorskip("triton")
    printed = run_python("-m", "first_party.without_gpu", action, *targets)
    counts = dict(re.findall(r"^(.*): (\d+) done$", printed, re.MULTILINE))
    assert list(counts) == [target for target in targets if not target.startswith("--")]
    assert all(map(int, counts.values()))


def each_choice(every):
    """Has every tunable give its first setting, then its second, and so on."""
    turn, most = 0, 1

    def choose(which, key):
        nonlocal most
        choices = which.choices(*key)
        most = max(most, len(choices))
        return choices[turn % len(choices)]

    tunable.override = choose if every else None
    while turn < most:
        yield turn
        turn += 1


def interpret(grader, case, given):
    count, faults = 0, []
    for n, one in enumerate([case] if case else cases(grader, {}, given.thorough)):
        assert grader.accepts(one), grader.refusal(one)
        for turn in each_choice(given.choices):
            plain, *others = probes(grader.spec, one, CPU, accepts=grader.accepts)
            others = [p for p in others if not turn and grader.accepts(p.case) and not p.name.startswith(REPEATING)]
            quick = [p for p in others if not (n or case) and p.name.startswith(QUICK)]
            quick += [p for p in others if given.hazards and p.name.endswith("values")]
            for probe in [plain, *(others if given.thorough else quick)]:
                outcome = grader.outcome(probe.run, f"{one}, choice {turn}, with {probe.name}")
                faults += [outcome.detail] * (outcome.status != "pass")
                count += 1
    assert not faults, "\n".join(faults)
    return count


def _argument_type(value):
    if isinstance(value, torch.Tensor):
        return f"*{TYPES[value.dtype]}"
    if hasattr(value, "block_shape"):
        return f"tensordesc<{TYPES[value.base.dtype]}{list(value.block_shape)}>"
    return "fp32" if isinstance(value, float) else "i32" if value < 2**31 else "i64"


def _build(built, dump, launcher, programs, warps, tensors, integers, floats, constants, stages=3, registers=None):
    import triton
    from triton.backends.compiler import GPUTarget

    from popcorn._runtime.launch import compiler_options

    params, values = launcher.fn.params, (*tensors, *integers, *floats)
    signature = {param.name: "constexpr" for param in params}
    fixed = {param.name: value for param, value in zip(params[len(values) :], constants, strict=True)}
    aligned = {}
    for param, value in zip(params, values, strict=False):
        specialised = isinstance(value, int) and not param.do_not_specialize
        if value is None or (specialised and value == 1):
            fixed[param.name] = value
            continue
        signature[param.name] = _argument_type(value)
        if isinstance(value, torch.Tensor) or (specialised and value % 16 == 0):
            aligned[param.num,] = [["tt.divisibility", 16]]
    source = triton.compiler.ASTSource(launcher.fn, signature, fixed, aligned)
    kernel = triton.compile(
        source, GPUTarget("cuda", 90, 32), compiler_options(warps, stages, registers) | launcher.options
    )
    assert kernel.metadata.shared <= SHARED_MEMORY, f"{kernel.name} needs {kernel.metadata.shared} shared bytes"
    if kernel.hash in built:
        return
    built.add(kernel.hash)
    listing = disassemble(kernel.asm["cubin"]) if (is_faulty := triton.__version__.startswith("3.6.")) or dump else ""
    if is_faulty and (spoilt := spoilt_descriptors(listing)):
        raise AssertionError(f"ptxas miscompiled {kernel.name}{constants}: {spoilt}")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        Path(binary.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name], text=True)
    used, spilled = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    cost = f"{used} registers, {spilled} bytes spilled, {kernel.metadata.shared} shared"
    print(f"  {len(built)} {kernel.name}{constants}, {warps} warps, {stages} stages: {cost}")
    for form in ("ttgir", "ptx", "sass") if dump else ():
        dump.mkdir(parents=True, exist_ok=True)
        (dump / f"{len(built)}{kernel.name}.{form}").write_text(listing if form == "sass" else kernel.asm[form])


def compile_for_hopper(grader, case, given):
    from popcorn._runtime.launch import Launcher

    spec, built, dump = grader.spec, set(), given.dump and given.dump / grader.spec.name
    Launcher.__call__ = functools.partialmethod(lambda *args, **options: _build(built, dump, *args, **options))
    if not case:
        usual = modes(spec, template(spec, spec.options[0], torch.bfloat16))
        taken = next(filter(None, ([*filter(grader.accepts, real_cases(spec, mode, "cuda"))] for mode in usual)))
        real = max(taken, key=lambda c: spec.work(spec.facts(c)))
        case = shrink(spec, real, 2**22, grader.accepts)
    arguments = draw(spec, case, CPU)
    for _ in each_choice(given.choices):
        Step(spec, runner(spec, grader.impl), arguments, case.grad)()
    return len(built)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["interpret", "compile"])
    parser.add_argument("--thorough", action="store_true")
    parser.add_argument("--hazards", action="store_true", help="also try each hazard of the values")
    parser.add_argument("--choices", action="store_true")
    parser.add_argument("--dump", type=Path)
    parser.add_argument("targets", nargs="+")
    given = parser.parse_intermixed_args()
    os.environ["TRITON_INTERPRET"] = str(int(given.action == "interpret"))
    if given.action == "interpret":
        warnings.simplefilter("ignore")
        complete_the_interpreter()
    gc.freeze()  # or each collection goes through all of PyTorch's objects
    for target in given.targets:
        name, _, text = target.partition("@")
        name, colon, form = name.partition(":")
        spec = popcorn.KERNELS[name]._spec
        grader = Grader(spec, IMPLEMENTATIONS[name][f"popcorn{colon}{form}"], CPU)
        action = interpret if given.action == "interpret" else compile_for_hopper
        print(f"{target}: {action(grader, parse_case(spec, text) if text else None, given)} done", flush=True)


if __name__ == "__main__":
    main()
