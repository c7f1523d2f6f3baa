"""Checks inside a running job, on the caller's own tensors: first calls, `validate=` and `bench=`."""

from dataclasses import replace

import torch

from popcorn._dispatch.call import Call
from popcorn._records.record import CALL, PROBED, REFERENCE, SLICE, Record
from popcorn.bench._cases.inputs import as_given, cut, draw
from popcorn.bench._cases.sizes import shrink
from popcorn.bench._devices import isolated
from popcorn.bench._grading.grader import Grader, Outcome, timed_record
from popcorn.bench._grading.problem import Problem, Wrong
from popcorn.bench._grading.solution import Function
from popcorn.bench._timing.timer import measure
from popcorn.plugin import Implementation
from popcorn.spec._binding import differentiable
from popcorn.spec._case import AUTOCAST, Case
from popcorn.spec._contract import Spec

_QUICK_WORK = {"cpu": 2**18, "cuda": 2**23}
_HOST_WORK = 2**23
# Grading holds about this many bytes for each unit of work; attention, with its scores, is the hungriest.
_BYTES_PER_WORK = 200


def examine(spec: Spec, impl: Implementation, call: Call, quick: bool, probe: bool, timed: bool) -> list[Record]:
    """Grade `impl` on the call, or on a slice of it if the check must be `quick` or float64 would not fit."""
    kind = call.device.type
    autocast = torch.get_autocast_dtype(kind) if AUTOCAST in call.case.traits else None
    trainable = [name for name, x in differentiable(spec, call.arguments).items() if x.requires_grad]
    case = call.case.having()
    grader = Grader(spec, impl, call.device)
    with isolated(call.device):
        if impl.name == REFERENCE:
            records = [grader.record(case, Outcome("pass"))]
        else:
            graded = shrink(spec, case, _budget(call.device, quick), grader.accepts)
            outcomes = _on_own_tensors(grader, call, graded, autocast, trainable if case.grad else [])
            if probe and all(outcome.status == "pass" or outcome.traits for outcome in outcomes):
                outcomes += grader.hazards_for(graded)
            records = grader.records(case, outcomes)
            depth = SLICE if graded != case else PROBED if probe else CALL
            records[0] = replace(records[0], depth=depth)
            if records[0].status == "pass" and graded != case and probe:
                records += grader.records(graded, outcomes)
        if timed and records[0].status == "pass":
            arguments = {
                k: v.clone() if isinstance(v, torch.Tensor) and v.is_inference() else v
                for k, v in call.arguments.items()
            }
            records.append(timed_record(grader, records[0], lambda: arguments, measure))
    return records


def _budget(device: torch.device, quick: bool) -> float:
    if quick:
        return _QUICK_WORK.get(device.type, _QUICK_WORK["cpu"])
    if device.type != "cuda":
        return _HOST_WORK
    spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + spare) / _BYTES_PER_WORK


def _on_own_tensors(
    grader: Grader, call: Call, case: Case, autocast: torch.dtype | None, trainable: list[str]
) -> list[Outcome]:
    """A fault that plain copies of the same values don't show is put down to the call's traits."""
    spec = grader.spec
    whole = case == call.case.having()
    given = call.arguments if whole else cut(spec, call.arguments, case, call.device)

    def trial(fn: Function, plain: bool) -> float:
        arguments = dict(given)
        for name, _ in case.dtypes:
            x = arguments[name].detach()
            if plain or not call.case.traits:
                x = x.clone(memory_format=torch.contiguous_format)
            arguments[name] = as_given(x) if x.is_inference() else x
        problem = Problem(spec, arguments, case.grad, None if plain else autocast)
        try:
            return problem.attempt(fn, problem.copies(trainable=None if plain else trainable))
        except Wrong:
            if not problem.is_near_a_jump():
                raise
        # Two right kernels may break a near tie differently. Drawn values keep away from an op's jumps.
        drawn = draw(spec, case, call.device)
        for name, _ in case.dtypes:
            if drawn[name].shape == arguments[name].shape and 0 not in arguments[name].stride():
                drawn[name] = as_given(arguments[name]).copy_(drawn[name])
        problem = Problem(spec, drawn, case.grad, problem.autocast)
        return problem.attempt(fn, problem.copies(trainable=None if plain else trainable))

    found = grader.outcome(lambda fn: trial(fn, plain=False), "on a caller's tensors")
    if found.status not in ("fail", "error") or not call.case.traits:
        return [found]
    plainly = grader.outcome(lambda fn: trial(fn, plain=True), "on a caller's values")
    return [plainly, replace(found, traits=call.case.traits)]
