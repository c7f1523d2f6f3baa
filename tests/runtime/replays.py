"""Holds the replay of each first-party kernel to the bits of its ordinary call.

Without a GPU, the launches go through a stand-in for the driver to Triton's interpreter. From `tests/`:

    python -m runtime.replays [OP...]
"""

import itertools
import os
import sys
import warnings
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import popcorn
from backends.interpreter import cases, complete_the_interpreter
from popcorn._dispatch.call import as_tuple
from popcorn._registry import IMPLEMENTATIONS, runner
from popcorn._runtime import replay
from popcorn._runtime.recording import Unrepeatable
from popcorn.bench import _inputs
from popcorn.bench._examiner import Examiner
from popcorn.bench._problem import same_bits
from popcorn.spec._binding import differentiable
from runtime.stand_in import Driver, at


def _values(spec, case, device, seed, layout):
    arguments = _inputs.draw(spec, case, device, seed=seed)
    arguments = {name: layout(x) if isinstance(x, torch.Tensor) else x for name, x in arguments.items()}
    for x in differentiable(spec, arguments).values():
        x.requires_grad_(case.grad)
    return tuple(arguments.values())


def _results(run, values, layout):
    outputs = [y for y in as_tuple(run(*values)) if y is not None]
    live, leaves = ([x for x in xs if getattr(x, "requires_grad", False)] for xs in (outputs, values))
    seeds = [layout(torch.linspace(-1, 2, y.numel(), device=y.device).view(y.shape).to(y.dtype)) for y in live]
    return [*outputs, *(torch.autograd.grad(live, leaves, seeds, materialize_grads=True) if live else ())]


def compare(spec, impl, case, device, layout=_inputs.as_given):
    """Raises Unrepeatable if there is no replay. It is recorded on other values than it is tried on."""
    run = runner(spec, impl)
    assert replay.is_first_party(run)
    values = _values(spec, case, device, 1, layout)
    expected = _results(run, values, layout)
    found = _results(replay.record(run, _values(spec, case, device, 0, layout)), values, layout)
    for a, b in zip(found, expected, strict=True):
        assert (a.shape, a.dtype, a.requires_grad) == (b.shape, b.dtype, b.requires_grad), f"{spec.name} {case}"
        assert same_bits(a.contiguous(), b.contiguous()), f"{spec.name} {case}"


def interpret_through(stand_in):
    """Has each interpreted launch return what looks like a compiled kernel."""
    from triton.runtime.interpreter import GridExecutor

    execute = GridExecutor.__call__

    def compile_and_run(self, *args, **options):
        execute(self, *args, **options)
        kinds = [
            "constexpr" if x is None or name in self.constexprs else {int: "i64", float: "fp32"}.get(type(x), "*")
            for name, x in zip(self.arg_names, args, strict=True)
        ]
        forms = [getattr(x, "dtype", x) for x in args]

        def body(blocks, *passed):
            passed = iter(passed)
            rebuilt = [
                form if kind == "constexpr" else at(next(passed), 1, form) if kind == "*" else next(passed)
                for kind, form in zip(kinds, forms, strict=True)
            ]
            self.grid = (blocks,)
            execute(self, *rebuilt, **options)

        if any(hasattr(x, "block_shape") for x in args):
            return None
        codes = {"constexpr": "", "*": "P", "i64": "q", "fp32": "f"}
        params = [SimpleNamespace(is_constexpr=name in self.constexprs) for name in self.arg_names]
        return SimpleNamespace(
            name=self.fn.__name__,
            function=stand_in.add(body, "".join(map(codes.get, kinds)) + "PP"),
            src=SimpleNamespace(signature=dict(enumerate(kinds)), fn=SimpleNamespace(params=params)),
            metadata=SimpleNamespace(target=SimpleNamespace(backend="cuda"), num_ctas=1, num_warps=4, shared=0),
        )

    GridExecutor.__call__ = compile_and_run


def main():
    os.environ["TRITON_INTERPRET"] = "1"
    warnings.simplefilter("ignore")
    complete_the_interpreter()
    interpret_through(Driver(pytest.MonkeyPatch()))
    for name in sys.argv[1:] or [name for name, impls in sorted(IMPLEMENTATIONS.items()) if "popcorn" in impls]:
        spec, impl, cpu = popcorn.KERNELS[name]._spec, IMPLEMENTATIONS[name]["popcorn"], torch.device("cpu")
        replayed, refusals = 0, set()
        chosen = cases(Examiner(spec, impl, cpu), {}, thorough=False)
        for case, layout in zip(chosen, itertools.cycle([_inputs.as_given, _inputs.reversed_axes])):
            for grad in {case.grad, False}:
                try:
                    compare(spec, impl, replace(case, grad=grad), cpu, layout)
                    replayed += 1
                except Unrepeatable as reason:
                    refusals.add(str(reason))
        print(f"{name}: {replayed} replayed", *sorted(refusals), sep="; not with ", flush=True)


if __name__ == "__main__":
    main()
