"""Compiles the first-party kernels' real launches for other GPUs, and checks them against each GPU's limits.

    python tools/compile_for.py [OP...] [--arch ARCH]... [--sample] [--quick] [--jobs N]

It needs no GPU, and runs no kernel: a kernel that fits may still be wrong or slow there. Each implementation's host
code runs forward and backward on tensors without data, at the largest bfloat16 case of each model size of the op, and
in bfloat16 and float32 with heads and ranks of 64, 128 and 256, and with a soft cap.
The exit status is 1 if some launch cannot start on a GPU that its implementation claims.
"""

import argparse
import multiprocessing
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import precompile
import torch

import popcorn
from popcorn._errors import one_line
from popcorn._records.record import Stack
from popcorn._registry import BACKENDS, IMPLEMENTATIONS
from popcorn._runtime import launch, tensor_maps, tuning
from popcorn._runtime.nvrtc_kernel import Kernel, Variant
from popcorn.bench._cases.grid import modes, real_cases, template
from popcorn.bench._cases.sizes import is_valid, resize
from popcorn.bench._grading.grader import Grader
from popcorn.impls import FIRST_PARTY, _layout
from popcorn.impls._gpus import GPUS, Gpu
from popcorn.impls.cuda.common import teams
from popcorn.spec._case import Case

_TENSOR_MEMORY = 512  # columns, on sm_100
_WIDTHS = 64, 128, 256
BUILT: set[str] = set()


def _registers(kernel: Any) -> int:
    """Of each thread."""
    if "amdgcn" in kernel.asm:
        return int(re.findall(r"\.vgpr_count:\s*(\d+)", kernel.asm["amdgcn"])[0])
    return _registers_in(kernel.asm["cubin"])


def _registers_in(cubin: bytes) -> int:
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        Path(binary.name).write_bytes(cubin)
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", binary.name], text=True)
    return max(map(int, re.findall(r"REG:(\d+)", usage)))


def check(gpu: Gpu, name: str, threads: int, shared: int, registers: int, tensor_memory: int = 0) -> None:
    """Refuses a launch as Triton would on that GPU."""
    from triton import OutOfResources

    for what, needed, limit in [
        ("threads", threads, 1024),
        ("bytes of shared memory", shared, gpu.shared),
        ("registers", threads * registers, gpu.registers),
        ("columns of tensor memory", tensor_memory, _TENSOR_MEMORY),
    ]:
        if needed > limit:
            raise OutOfResources(needed, limit, what) from ValueError(f"{name} needs {needed:,} {what}, of {limit:,}")


class Allocated(Exception):
    """Ends a compilation once Triton has laid out the kernel's memory."""


def stop_before_llvm() -> None:
    """From here on, a Triton kernel that is not in the cache has its sizes of memory, and no code."""
    import triton.compiler
    from triton._C.libtriton import llvm

    def stop(module: Any, context: Any) -> None:
        raise Allocated(*map(module.get_int_attr, ("ttg.shared", "ttg.tensor_memory_size")))

    def allocate(source: Any, *, options: dict[str, Any], **others: Any) -> Any:
        try:
            return compile_fully(source, options=options, **others)
        except Allocated as sizes:
            metadata = SimpleNamespace(**options, shared=sizes.args[0], tmem_size=sizes.args[1])
            return SimpleNamespace(name=source.name, hash=f"{source.hash()} {options}", metadata=metadata)

    compile_fully, triton.compiler.compile, llvm.to_module = triton.compiler.compile, allocate, stop


def pretend_to_be_on(arch: str, quick: bool = False) -> None:
    """From here on, a launch compiles for `arch`, and raises if it could not start there."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction

    gpu, is_amd, run = GPUS[arch], arch.startswith("gfx"), JITFunction.run
    asking = launch.can_start_early, teams.capacity, _layout.multiprocessors, teams.multiprocessors
    major, minor = (9, 4) if is_amd else divmod(int(arch[3:]), 10)
    target = GPUTarget("hip", arch, 64) if is_amd else GPUTarget("cuda", int(arch[3:]), 32)

    def compile_triton(function: Any, *args: Any, warmup: bool, **options: Any) -> None:
        kernel = run(function, *args, warmup=True, **options)
        if kernel.hash not in BUILT:
            found, registers = kernel.metadata, 0 if quick else _registers(kernel)
            tensor_memory = getattr(found, "tmem_size", None) or 0
            check(gpu, kernel.name, found.num_warps * gpu.warp, found.shared, registers, tensor_memory)
            BUILT.add(kernel.hash)

    def compile_cuda(kernel: Kernel, device: int, variant: Variant, threads: int, shared: int = 0, *_: Any, **__: Any):
        symbol, cubin = kernel.build(variant, arch)
        if (key := f"{symbol} {threads} {shared}") not in BUILT:
            check(gpu, kernel.name, threads, shared, _registers_in(cubin))
            BUILT.add(key)
        return lambda *arguments: None

    if quick:
        stop_before_llvm()
    precompile.pretend_to_be_on_hopper(with_fla=False)
    triton.runtime.driver.active.get_current_target = lambda: target
    JITFunction.run, Kernel.__call__, launch._AMD = compile_triton, compile_cuda, is_amd
    # Host code takes its branches for this GPU.
    sizes = {"multi_processor_count": gpu.multiprocessors, "shared_memory_per_block_optin": gpu.shared}
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(major=major, minor=minor, **sizes)
    torch.cuda.get_device_capability = lambda _: (major, minor)
    torch.Tensor.is_cuda, torch.Tensor.get_device = property(lambda x: x.is_meta), lambda x: 0 if x.is_meta else -1
    torch.cuda.device = lambda _: launch.nullcontext()
    launch._compat.cuda_getDevice, launch.driver.ensure_context = lambda: 0, lambda device: None
    torch.version.cuda, torch.version.hip = (None, "6") if is_amd else ("13", None)
    launch.can_start_early, teams.capacity, _layout.multiprocessors, teams.multiprocessors = asking
    tensor_maps.launch_with_maps = lambda *arguments: None
    tuning.architecture = lambda device: arch
    torch.addmm, torch.mm = (_without_out_dtype(product) for product in (torch.addmm, torch.mm))


def _without_out_dtype(product: Callable[..., Any]) -> Callable[..., Any]:
    """The meta device doesn't take it."""

    def run(*args: Any, out_dtype: Any = None, **options: Any) -> Any:
        return options["out"] if "out" in options else product(*args, **options).to(out_dtype)

    return run


def model_cases(grader: Grader, dtype: torch.dtype = torch.bfloat16) -> Iterator[Case]:
    spec = grader.spec
    for options in spec.options:
        largest = {}
        for mode in modes(spec, template(spec, options, dtype)):
            taken = filter(grader.accepts, real_cases(spec, mode, "cuda"))
            for case in sorted(taken, key=lambda case: spec.work(spec.facts(case))):
                if largest.get(spec.model_dims(case), case).grad == case.grad:  # training, where it can
                    largest[spec.model_dims(case)] = case
        yield from largest.values()


def sample_case(grader: Grader, dtype: torch.dtype = torch.bfloat16) -> list[Case]:
    cases = list(model_cases(grader, dtype))
    return cases[(len(cases) - 1) // 2 :][:1]


def width_cases(grader: Grader) -> Iterator[Case]:
    """Tiles hold whole heads and ranks, so these sizes and the dtype decide how much shared memory they take."""
    for case in (*sample_case(grader), *sample_case(grader, torch.float32)):
        held = [name for name, _ in case.dims if name.endswith("_dim") or name in ("rank", "state_size")]
        resized = (resize(grader.spec, case, dict.fromkeys(held, width)) for width in _WIDTHS)
        yield from (c for c in dict.fromkeys([case, *resized]) if is_valid(grader.spec, c) and grader.accepts(c))


def capped_cases(grader: Grader) -> Iterator[Case]:
    for case in sample_case(grader) if "softcap" in grader.spec.scalars else ():
        capped = Case.of(dict(case.dims), dict(case.dtypes), dict(case.scalars) | {"softcap": 30.0}, case.grad)
        yield from filter(grader.accepts, [capped])


def all_cases(grader: Grader) -> Iterable[Case]:
    return dict.fromkeys([*model_cases(grader), *width_cases(grader), *capped_cases(grader)])


def _first_cause(error: BaseException) -> BaseException:
    return _first_cause(error.__cause__) if error.__cause__ else error


def compile_for(arch: str, op: str, name: str, cases_of: Callable[[Grader], Iterable[Case]]) -> tuple[str, list[str]]:
    """The state of one implementation on one GPU, and the details."""
    grader = Grader(popcorn.KERNELS[op]._spec, IMPLEMENTATIONS[op][name], torch.device("cpu"))
    grader.stack = Stack("cuda", arch, arch, "", "")
    BUILT.clear()
    cases, faults, unknown = list(cases_of(grader)), [], []
    for case in cases:
        try:
            arguments = precompile._probes.draw(grader.spec, case)
            precompile.Rehearsal(grader.spec, arguments, case.grad).attempt(grader._function)
        except Exception as error:
            needs_values = "meta tensor" in str(error).lower()
            (unknown if needs_values else faults).append(f"{one_line(_first_cause(error), 200)}, at {case}")
    if faults or unknown:
        return "fails" if faults else "unknown", faults or unknown
    return ("fits", [f"{len(BUILT)} kernels"]) if cases else ("declines", [])


def first_party(parser: argparse.ArgumentParser, ops: list[str]) -> list[tuple[str, str]]:
    """The op and name of each first-party implementation of these ops, or of all."""
    own = [(impl.op, impl.name) for name in FIRST_PARTY for impl in BACKENDS[name]._implementations]
    if strangers := set(ops) - {op for op, _ in own}:
        parser.error(f"{min(strangers)} has no first-party kernel")
    return [subject for op in ops for subject in own if subject[0] == op] or own


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ops", nargs="*", metavar="OP", help="all by default")
    parser.add_argument("--arch", action="append", choices=GPUS, help="may repeat; all by default")
    parser.add_argument("--sample", action="store_true", help="only one case of each implementation")
    parser.add_argument("--quick", action="store_true", help="stop once memory is laid out, and so skip registers")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="processes that compile")
    given, failed = parser.parse_args(), False
    subjects = first_party(parser, given.ops)
    cases_of, fork = sample_case if given.sample else all_cases, multiprocessing.get_context("fork")
    for arch in given.arch or GPUS:
        with ProcessPoolExecutor(given.jobs, fork, pretend_to_be_on, (arch, given.quick)) as pool:
            futures = [pool.submit(compile_for, arch, *subject, cases_of) for subject in subjects]
            for (op, name), future in zip(subjects, futures, strict=True):
                state, details = future.result()
                print(f"{arch} {op} {name} {state}", *details, sep="\n    " if state != "fits" else ": ", flush=True)
                failed |= state == "fails"
    sys.exit(failed)


if __name__ == "__main__":
    main()
