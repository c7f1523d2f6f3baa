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
from popcorn._autograd import as_tuple
from popcorn._registry import IMPLEMENTATIONS, runner
from popcorn._runtime import replay
from popcorn._runtime.recording import Unrepeatable
from popcorn.bench._cases import inputs
from popcorn.bench._grading.grader import Grader
from popcorn.bench._grading.problem import same_bits
from popcorn.spec._binding import differentiable
from runtime.stand_in import Driver, at


def _values(spec, case, device, seed, layout):
    arguments = inputs.draw(spec, case, device, seed=seed)
    arguments = {name: layout(x) if isinstance(x, torch.Tensor) else x for name, x in arguments.items()}
    for x in differentiable(spec, arguments).values():
        x.requires_grad_(case.grad)
    return tuple(arguments.values())


def _results(run, values, layout):
    outputs = [y for y in as_tuple(run(*values)) if y is not None]
    live, leaves = ([x for x in xs if getattr(x, "requires_grad", False)] for xs in (outputs, values))
    seeds = [layout(torch.linspace(-1, 2, y.numel(), device=y.device).view(y.shape).to(y.dtype)) for y in live]
    return [*outputs, *(torch.autograd.grad(live, leaves, seeds, materialize_grads=True) if live else ())]


def compare(spec, impl, case, device, layout=inputs.as_given):
    """Raises Unrepeatable if there is no replay. It is recorded on other values than it is tried on."""
    run = runner(spec, impl)
    assert replay.is_first_party(run)
    values = _values(spec, case, device, 1, layout)
    expected = _results(run, values, layout)
    found = _results(replay.record(run, _values(spec, case, device, 0, layout)), values, layout)
    for a, b in zip(found, expected, strict=True):
        assert (a.shape, a.dtype, a.requires_grad) == (b.shape, b.dtype, b.requires_grad), f"{spec.name} {case}"
        assert same_bits(a.contiguous(), b.contiguous()), f"{spec.name} {case}"


class Interpreted:
    """A launch in the interpreter, dressed as the kernel that Triton would have compiled for it."""

    def __init__(self, stand_in, executor, run, args):
        self._run, self.name = run, executor.fn.__name__
        fixed = [name in executor.constexprs for name in executor.arg_names]
        kinds = {int: "i64", float: "fp32", torch.Tensor: "*", type(None): "constexpr"}
        self._kinds = ["constexpr" if f else kinds.get(type(x), "other") for f, x in zip(fixed, args, strict=True)]
        self._forms = [x.dtype if isinstance(x, torch.Tensor) else x for x in args]
        codes = "".join({"*": "P", "i64": "q", "fp32": "f"}.get(kind, "") for kind in self._kinds)
        self.function = stand_in.add(self._from_the_driver, f"{codes}PP")
        fn = SimpleNamespace(params=[SimpleNamespace(is_constexpr=f) for f in fixed])
        self.src = SimpleNamespace(signature=dict(enumerate(self._kinds)), fn=fn)
        needs = {"num_ctas": 1, "num_warps": 4, "shared": 0, "global_scratch_size": 0, "launch_pdl": False}
        self.metadata = SimpleNamespace(target=SimpleNamespace(backend="cuda"), **needs)

    def _from_the_driver(self, blocks, *passed):
        passed = iter(passed)
        args = [
            form if kind == "constexpr" else at(next(passed), 1, form) if kind == "*" else next(passed)
            for kind, form in zip(self._kinds, self._forms, strict=True)
        ]
        self._run((blocks,), *args)

    def __getitem__(self, grid):
        return lambda *args, stream: self._run(grid, *args)


def interpret_through(stand_in):
    from triton.runtime.interpreter import GridExecutor

    execute = GridExecutor.__call__

    def compile_and_run(executor, *args, **options):
        def run(grid, *args):
            executor.grid = grid
            execute(executor, *args, **options)

        run(executor.grid, *args)
        return Interpreted(stand_in, executor, run, args)

    GridExecutor.__call__ = compile_and_run


def main():
    os.environ["TRITON_INTERPRET"] = "1"
    warnings.simplefilter("ignore")
    complete_the_interpreter()
    interpret_through(Driver(pytest.MonkeyPatch()))
    for name in sys.argv[1:] or [name for name, impls in sorted(IMPLEMENTATIONS.items()) if "popcorn" in impls]:
        spec, impl, cpu = popcorn.KERNELS[name]._spec, IMPLEMENTATIONS[name]["popcorn"], torch.device("cpu")
        replayed, refusals = 0, set()
        chosen = cases(Grader(spec, impl, cpu), {}, thorough=False)
        for case, layout in zip(chosen, itertools.cycle([inputs.as_given, inputs.reversed_axes])):
            for grad in {case.grad, False}:
                try:
                    compare(spec, impl, replace(case, grad=grad), cpu, layout)
                    replayed += 1
                except Unrepeatable as reason:
                    refusals.add(str(reason))
        print(f"{name}: {replayed} replayed", *sorted(refusals), sep="; not with ", flush=True)


if __name__ == "__main__":
    main()
