"""Compiles for an H100 what the `liger` adapters would launch, and launches nothing. From `tests/`:

    python -m backends.liger_compile [--all-configs] [--dtype float32] [--size hidden=32768] [OP[:FORM]...]

Unlike the interpreter this covers bfloat16, shared memory and, where the DSL is installed, the CuTe forms.
It checks the shapes and dtypes of results, and cannot check their values.
"""

import argparse
import contextlib
import os
import sys
from types import SimpleNamespace

import torch

from backends.hopper import SHARED_MEMORY, stand_in_for_the_driver
from backends.interpreter import CPU, label
from backends.limits import H100, spec_of
from popcorn._autograd import as_tuple
from popcorn._registry import BACKENDS, limit_facts, runner, unsupported
from popcorn.bench._cases.grid import modes, other_options, real_cases, template
from popcorn.bench._cases.inputs import draw
from popcorn.bench._cases.sizes import resize
from popcorn.spec._binding import differentiable
from popcorn_liger._cute._dsl import import_dsl

built = set()


def describe_an_h100():
    properties = SimpleNamespace(multi_processor_count=132, major=9, minor=0)
    torch.cuda.get_device_properties = lambda device=None: properties
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    torch.cuda.current_stream = lambda device=None: SimpleNamespace(cuda_stream=0)
    torch.cuda.current_device = lambda: None
    torch.cuda.device = lambda device: contextlib.nullcontext()
    torch.empty = torch.ones  # a launcher that sizes a grid from a kernel's result then finds 1


def compile_triton(all_configs):
    import triton
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.jit import JITFunction

    def build(self, *args, grid, warmup, **kwargs):
        kernel = launch(self, *args, grid=grid, warmup=True, **kwargs)
        if kernel.metadata.shared > SHARED_MEMORY:
            raise triton.OutOfResources(kernel.metadata.shared, SHARED_MEMORY, "shared memory")
        built.add(kernel.hash)
        return kernel

    def first_that_fits(self, *args, config, **kwargs):
        if all_configs or not fitted.get(self):
            with contextlib.suppress(triton.OutOfResources, triton.compiler.errors.CompileTimeAssertionFailure):
                named = {**kwargs, **config.all_kwargs()}
                (config.pre_hook or dict)({**self.nargs, **named})
                self.fn.run(*args, **named)
                fitted[self] = True
                return [1.0] * 3
        return [float("inf")] * 3

    def tune(self, *args, **kwargs):
        fitted[self] = False
        return run_tuned(self, *args, **kwargs)

    fitted = {}
    stand_in_for_the_driver()
    launch, JITFunction.run = JITFunction.run, build
    run_tuned, Autotuner.run, Autotuner._bench = Autotuner.run, tune, first_that_fits
    from liger_kernel.ops import dyt, kl_div

    dyt.infer_device = kl_div.infer_device = lambda: "cuda"


def compile_cute():
    os.environ["CUTE_DSL_ARCH"] = "sm_90a"
    import_dsl()
    import cutlass.utils
    from cutlass import cute
    from liger_kernel.ops.cutedsl.ops import utils

    def build(kernel, *examples, **options):
        built.add(compile_kernel(kernel, *examples, **options))
        return lambda *arguments: None

    compile_kernel, cute.compile = cute.compile, build
    cutlass.utils.HardwareInfo = lambda *device: SimpleNamespace(
        get_max_active_clusters=lambda size: 132 // size, get_device_multiprocessor_count=lambda: 132
    )
    done = utils.driver.CUresult.CUDA_SUCCESS
    utils.driver = SimpleNamespace(cuCtxGetCurrent=lambda: (done, 1), CUresult=utils.driver.CUresult)
    torch.cuda.is_available = lambda: True


def cases(spec, impl, dtype, sizes):
    """For the commonest options, and for the most options with float32 parameters."""

    def accepts(case):
        return not unsupported(spec, impl, limit_facts(spec.facts(case), H100))

    for every, mixed in ((spec.options, False), ([*other_options(spec)[::-1], *spec.options], True)):
        found = (
            case
            for options in every
            for start in modes(spec, template(spec, options, dtype, mixed))
            for real in real_cases(spec, start, "cuda")
            if accepts(case := resize(spec, real, dict.fromkeys(spec.varying, 5) | sizes))
        )
        yield from [case for case in [next(found, None)] if case]


def call(spec, impl, case):
    arguments = draw(spec, case, CPU)
    trained = [x.requires_grad_() for x in differentiable(spec, arguments).values()] if case.grad else []
    outputs = as_tuple(runner(spec, impl)(*arguments.values()))
    with torch.no_grad():
        expected = as_tuple(spec.reference(*arguments.values()))
    for y, wanted in zip(outputs, expected, strict=True):
        assert y is wanted is None or (y.shape, y.dtype) == (wanted.shape, wanted.dtype), f"{label(impl)} at {case}"
    if trained:
        torch.autograd.grad(sum(y.sum() for y in outputs if y is not None), trained)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--all-configs", action="store_true", help="compile all that an autotuner would try")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--size", action="append", default=[], metavar="NAME=SIZE")
    parser.add_argument("ops", nargs="*")
    given = parser.parse_intermixed_args()
    dtype, sizes = getattr(torch, given.dtype), {name: int(n) for name, n in (text.split("=") for text in given.size)}
    every = [impl for impl in BACKENDS["liger"]._implementations if label(impl) in given.ops or not given.ops]
    chosen = [(impl, case) for impl in every for case in cases(spec_of(impl.op), impl, dtype, sizes)]
    hook = sys.excepthook
    describe_an_h100()
    compile_triton(given.all_configs)
    if any(impl.form.startswith("cute") for impl, _ in chosen):
        compile_cute()
    for impl, case in chosen:
        start, before = sum(os.times()[:4]), len(built)
        call(spec_of(impl.op), impl, case)
        print(f"{label(impl)} {case}: {len(built) - before} kernels, {sum(os.times()[:4]) - start:.1f} s", flush=True)
    assert sys.excepthook is hook, "a kernel replaced sys.excepthook"


if __name__ == "__main__":
    main()
