"""Takes adapters whose kernels need a GPU as far as a CPU can: through the real library, up to each launch.

That shows that a library accepts what its adapter passes and can compile it for an H100, and that the results have
the reference's shapes and dtypes. It says nothing about values. A backend's test module describes a `Stage`, calls
`main` when it is run as a script, and has a test that calls `interpreter.check`. From `tests/`:

    python -m backends.test_quack [--thorough] [--size hidden=16384] [OP[:FORM]...]
"""

import ctypes
import json
import os
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch

from backends.interpreter import command_line, entry, label
from backends.limits import H100, spec_of
from popcorn._registry import BACKENDS, limit_facts, runner, unsupported
from popcorn.bench._cases.grid import modes, other_options, template
from popcorn.bench._cases.inputs import LAYOUTS, draw, misaligned
from popcorn.bench._cases.sizes import _by_role, settle
from popcorn.spec._binding import differentiable

CPU = torch.device("cpu")
SMALL = {"batch": (2,), "seq": (11,), "rows": (12,), "heads": (4, 2), "dim": (64,), "width": (256, 128)}
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Stage:
    """module: the library's import name.
    patch: ends the library's calls where they would reach the GPU.
    sizes: to use in place of the small ones, by "op:form" or "op".
    skips: why an implementation is left out.
    """

    backend: str
    module: str
    patch: Callable[[], None]
    sizes: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    skips: Mapping[str, str] = field(default_factory=dict)


def describe_an_h100():
    """Libraries ask torch about the device before they choose a kernel."""
    properties = SimpleNamespace(major=9, minor=0, multi_processor_count=132)
    torch.cuda.get_device_properties = lambda device=None: properties
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    torch.Tensor.is_cuda = property(lambda self: True)


def labelled_cuda(value):
    """CPU tensors as DLPack tensors that claim to be on a GPU. Without a driver, nothing ever reads them."""
    import tvm_ffi

    if isinstance(value, tuple | list):
        items = [*map(labelled_cuda, value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if not isinstance(value, torch.Tensor):
        return value
    capsule = torch.utils.dlpack.to_dlpack(value.detach())
    address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    start = address(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    ctypes.c_uint64.from_address(start).value -= value.untyped_storage().data_ptr() % 512  # as CUDA's allocator aligns
    ctypes.c_int32.from_address(start + 8).value = 2  # DLTensor.device.device_type = kDLCUDA
    return tvm_ffi.from_dlpack(capsule)


def compile_cute_for_hopper():
    """A compiled function checks the dtype, shape, strides and alignment of each argument, and then finds no driver."""
    os.environ |= {"CUTE_DSL_ARCH": "sm_90a", "QUACK_ARCH": "90", "QUACK_CACHE_ENABLED": "0"}
    from cutlass import cute
    from cutlass.cute import runtime

    def until_launch(kernel):
        def call(*args, **kwargs):
            try:
                kernel(*labelled_cuda(args), **{name: labelled_cuda(value) for name, value in kwargs.items()})
            except RuntimeError as error:
                if "cudaErrorInsufficientDriver" not in str(error) and "cudaErrorNoDevice" not in str(error):
                    raise
            else:
                raise AssertionError("a kernel was launched")

        return call

    build, from_dlpack = cute.compile, runtime.from_dlpack
    cute.compile = lambda *args, **kwargs: until_launch(build(*args, **kwargs))
    runtime.from_dlpack = lambda tensor, *args, **kwargs: from_dlpack(labelled_cuda(tensor), *args, **kwargs)
    describe_an_h100()


def accepted(spec, impl, case):
    return unsupported(spec, impl, limit_facts(spec.facts(case), H100)) is None


def cases(spec, impl, sizes, thorough):
    """The first options and dtype that it takes; with `thorough`, every other, and the smallest sizes too."""

    def sized(options, dtype, mixed=False, **changes):
        for case in modes(spec, template(spec, options, dtype, mixed)):
            wish = _by_role(spec, case, SMALL | changes)
            case = settle(spec, case, wish | {name: size for name, size in sizes.items() if name in dict(case.dims)})
            if case and accepted(spec, impl, case):
                yield case

    every = [*spec.options, *other_options(spec)]
    tries = ((options, dtype) for options in every for dtype in DTYPES)
    options, dtype = next((pair for pair in tries if any(sized(*pair))), (every[0], DTYPES[0]))
    found = [*sized(options, dtype)]
    if not thorough:
        return found[:1]
    found += [case for other in every for case in sized(other, dtype)]
    found += [case for other in DTYPES for mixed in (False, True) for case in sized(options, other, mixed)]
    found += sized(options, dtype, batch=(1,), seq=(1,), rows=(1,), heads=(1,), dim=(16,), width=(8,))
    found += sized(options, dtype, dim=(40, 24), width=(202, 24))
    return list(dict.fromkeys(found))


def sixteen_bytes_in(x):
    """As a parameter may lie in a flat buffer: aligned for the usual vector loads, and no better."""
    skipped = 16 // x.element_size()
    return x.new_empty(skipped + x.numel())[skipped:].view(x.shape).copy_(x)


def attempt(spec, function, arguments, layout, trainable):
    def run(fn):
        given = {name: layout(x).detach() if isinstance(x, torch.Tensor) else x for name, x in arguments.items()}
        leaves = [given[name].requires_grad_() for name in trainable]
        result = fn(*given.values())
        outputs = result if isinstance(result, tuple) else (result,)
        live = [y for y in outputs if y.requires_grad]
        grads = torch.autograd.grad(live, leaves, [layout(torch.ones_like(y)) for y in live]) if leaves else ()
        return [(tuple(x.shape), x.dtype) for x in (*outputs, *grads)]

    got, expected = run(function), run(spec.reference)
    assert got == expected, f"gave {got}, where the reference gives {expected}"


def trials(spec, impl, sizes, thorough):
    for case in cases(spec, impl, sizes, thorough):
        arguments = draw(spec, case, CPU, broadcast=None if case.grad else ())
        trainable = list(differentiable(spec, arguments)) if case.grad else []
        for layout in (*LAYOUTS, misaligned, sixteen_bytes_in):
            yield f"{case} with {layout.__name__}", arguments, layout, trainable
        for name in trainable if thorough and len(trainable) > 1 and case == cases(spec, impl, sizes, False)[0] else ():
            yield f"{case} training {name} alone", arguments, torch.clone, [name]


def main(stage):
    """Prints a line of JSON for each implementation, as `interpreter.main` does."""
    given, asked = command_line()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a real GPU must never see these pointers
    os.environ.pop("TRITON_INTERPRET", None)
    warnings.simplefilter("ignore")
    stage.patch()
    for impl in BACKENDS[stage.backend]._implementations:
        if {impl.op, label(impl)} & {*given.ops} or not (given.ops or entry(stage.skips, impl)):
            start, spec, count, faults = time.process_time(), spec_of(impl.op), 0, {}
            for name, *trial in trials(spec, impl, {**entry(stage.sizes, impl, {}), **asked}, given.thorough):
                count += 1
                try:
                    attempt(spec, runner(spec, impl), *trial)
                except Exception as error:
                    if (finding := f"{type(error).__name__}: {error}"[:600]) not in faults:
                        faults[finding] = f"{name}: {finding}"
                        traceback.print_exc(file=sys.stderr)
            result = {"name": label(impl), "trials": count, "seconds": round(time.process_time() - start, 1)}
            print(json.dumps(result | {"known": [], "faults": [*faults.values()]}), flush=True)
