"""Runs a backend's real Triton kernels on the CPU, and prints the findings as JSON.

    TRITON_INTERPRET=1 python tests/interpret_adapters.py BACKEND [--thorough] [OP...]

Triton reads that variable when it is imported, so this needs a process of its own. The interpreter has no
bfloat16, and its float32 products are exact where a GPU's are TF32.
"""

import argparse
import json
import warnings
from dataclasses import replace

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import autotuner, interpreter

import popcorn
from popcorn._registry import BACKENDS
from popcorn.bench._examiner import Examiner
from popcorn.bench._grid import other_options, template
from popcorn.bench._probes import probes

SIZES = {"rows": 3, "hidden": 24, "tokens": 5, "vocab": 37, "batch": 2, "seq": 7, "kv_seq": 7, "boundaries": 3}
SIZES |= {"q_heads": 2, "kv_heads": 1, "heads": 1, "v_heads": 2, "head_dim": 24, "key_dim": 24, "value_dim": 8}
SIZES |= {"window": 3}
QUICK = ("a transposed upstream", "a second backward", "views one element", "broadcasting nothing", "all ignored")
CPU = torch.device("cpu")


class Counter(int):
    """Compiled, a loop's counter is a tensor; interpreted, it is an int."""

    def to(self, dtype):
        return tl.full((), int(self), dtype)


def complete_the_interpreter():
    """It lacks libdevice, a timer to tune with, and methods on float arguments."""

    def tanh(x):
        return tl.tensor(interpreter.TensorHandle(np.tanh(x.handle.data), x.handle.dtype), x.type)

    def first_config(self, fn, arg_names, configs, *args, **kwargs):
        create(self, fn, arg_names, configs[:1], *args, **kwargs)

    def as_argument(value):
        if isinstance(value, float):
            return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
        return convert(value)

    def with_indices(tensor, scope):
        patch(tensor, scope)  # Triton 3.6 calls int() on an array here, which recent NumPy refuses
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    patch, interpreter._patch_lang_tensor = interpreter._patch_lang_tensor, with_indices
    create, convert = autotuner.Autotuner.__init__, interpreter._implicit_cvt
    libdevice.rsqrt, libdevice.tanh = lambda x: tl.rsqrt(x), tanh
    autotuner.Autotuner.__init__, interpreter._implicit_cvt = first_config, as_argument


def cases(examiner, thorough):
    """The commonest options and as many others at once as the adapter takes; with `thorough`, each other one too."""
    spec = examiner.spec

    def accepted(options, dtype, mixed):
        case = template(spec, options, dtype, mixed).resized(**SIZES)
        case = case.resized(batch=1) if "cu_seqlens" in options else case
        return [c for c in (replace(case, grad=True), case) if examiner.accepts(c)]

    most = dict(spec.options[0])
    for options in other_options(spec):
        for name, value in options.items():
            if name not in most and accepted({**most, name: value}, torch.float16, False):
                most[name] = value
    found = accepted(spec.options[0], torch.float32, False)[:1] + accepted(most, torch.float16, False)[:1]
    for options in [*spec.options, *other_options(spec)] if thorough else ():
        found += accepted(options, torch.float16, True) or accepted(options, torch.float16, False)
    return list(dict.fromkeys(found))


def trials(examiner, thorough):
    """Plain values for each case, and on the first the probes that an adapter answers for."""
    for n, case in enumerate(cases(examiner, thorough)):
        plain, *others = probes(examiner.spec, case, CPU)
        yield plain
        for probe in others if n == 0 else ():
            if examiner.accepts(probe.case) and (thorough or probe.name.startswith(QUICK)):
                yield probe
        if examiner.spec.name == "cross_entropy" and (n == 0 or thorough):  # a whole first block of −∞
            yield from (p for p in probes(examiner.spec, case.resized(vocab=50257), CPU) if p.name == "masked values")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("backend")
    parser.add_argument("--thorough", action="store_true")
    parser.add_argument("ops", nargs="*")
    given = parser.parse_intermixed_args()
    warnings.simplefilter("ignore")
    complete_the_interpreter()
    if given.backend == "fla":
        from fla.ops.common import chunk_delta_h

        chunk_delta_h.range = lambda *bounds: map(Counter, range(*bounds))
    for impl in BACKENDS[given.backend]._implementations:
        if impl.op in given.ops or not given.ops:
            examiner = Examiner(popcorn.KERNELS[impl.op]._spec, impl, CPU)
            outcomes = [examiner.outcome(p.run, f"{p.case} with {p.name}") for p in trials(examiner, given.thorough)]
            faults = [outcome.detail for outcome in outcomes if outcome.status != "pass"]
            print(json.dumps({"op": impl.op, "name": impl.name, "trials": len(outcomes), "faults": faults}), flush=True)


if __name__ == "__main__":
    main()
