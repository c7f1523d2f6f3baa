"""Trials of a recurrence's state. One that is kept in 16 bits loses small decays and writes, over many tokens."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from popcorn._autograd import as_tuple
from popcorn._records.hazards import state_of
from popcorn.bench._cases.inputs import Arguments, draw
from popcorn.bench._cases.sizes import Accepts, settle, shrink
from popcorn.bench._grading.solution import Function
from popcorn.spec._case import Case
from popcorn.spec._contract import Spec
from popcorn.spec._values import LONG_MEMORY

_TOKENS = 256
_MOST_WORK = {"cpu": 2**17, "cuda": 2**22}


def long_case(spec: Spec, case: Case, kind: str, accepts: Accepts) -> Case | None:
    """One long sequence, with the model's dimensions as far as they are quick to grade."""
    lengths = {"batch": 1, "seq": _TOKENS, "boundaries": 2}
    found = settle(spec, case, {name: size for name, size in lengths.items() if name in dict(case.dims)}, accepts)
    if found is None:
        return None

    def is_as_long(smaller: Case) -> bool:
        return dict(smaller.dims)["seq"] == dict(found.dims)["seq"] and accepts(smaller)

    return shrink(spec, found, _MOST_WORK.get(kind, _MOST_WORK["cpu"]), is_as_long)


def _seq_axes(spec: Spec) -> dict[str, int]:
    """For each tensor that has entries for each token, the axis that they lie along."""
    axes = [(name, i - len(p.axes), axis) for name, p in spec.tensors.items() for i, axis in enumerate(p.axes)]
    return {name: i for name, i, axis in axes if "seq" in axis.names}


def long_memory(spec: Spec, case: Case, device: torch.device) -> Arguments:
    """Inputs that repeat one token for each half. With varied tokens, a state's rounding errors would cancel."""
    arguments = draw(spec, case, device, hazard=LONG_MEMORY)
    for name, axis in _seq_axes(spec).items():
        if (x := arguments[name]) is not None:
            arguments[name] = x.index_select(axis, 2 * torch.arange(x.shape[axis], device=device) // x.shape[axis])
    return arguments


def can_decode(spec: Spec, case: Case) -> bool:
    """Whether calls like this one hand a float32 state from one token to the next."""
    dtypes, facts = dict(case.dtypes), spec.facts(case)
    carries = dtypes.get(state_of(spec) or "") == "float32" and facts.get("output_final_state", True)
    return carries and not case.grad and "cu_seqlens" not in dtypes


def token_by_token(spec: Spec, fn: Function) -> Function:
    """`fn` on each token in turn, from the state that it returned last. Libraries have other kernels for this."""
    names, along_seq, state = spec.names, _seq_axes(spec), state_of(spec) or ""
    first = next(name for name, i in along_seq.items() if spec.tensors[name].axes[i].text == "seq")

    def decode(*values: Any) -> tuple[Tensor, ...]:
        arguments, outputs = dict(zip(names, values, strict=True)), []
        seq = arguments[first].shape[along_seq[first]]
        tokens = {name: x.chunk(seq, i) for name, i in along_seq.items() if (x := arguments[name]) is not None}
        for t in range(seq):
            arguments |= {name: xs[t].clone(memory_format=torch.contiguous_format) for name, xs in tokens.items()}
            output, *others = as_tuple(fn(*arguments.values()))
            outputs.append(output)
            if others and getattr(others[-1], "shape", None) == arguments[state].shape:
                arguments[state] = others[-1]
        return torch.stack(outputs), *others

    return decode


@functools.cache
def decoded(spec: Spec) -> Spec:
    """The op whose reference goes token by token."""
    return replace(spec, reference=functools.wraps(spec.reference)(token_by_token(spec, spec.reference)))
