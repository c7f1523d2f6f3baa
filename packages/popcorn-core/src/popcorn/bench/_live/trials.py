"""The parts of a check that can run in another process."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from popcorn._dispatch.metadata import CallMeta
from popcorn.bench._grading.grader import Grader, Outcome
from popcorn.bench._grading.solution import Function
from popcorn.bench._live.real_size import real_bytes
from popcorn.bench._live.sizes import drawn_like, laid_out, usable_bytes
from popcorn.bench._timing.timer import Step
from popcorn.plugin import Implementation
from popcorn.spec._case import Case


@dataclass(frozen=True)
class Trials:
    """Some kinds of hazard at small cases, and then plain calls at real sizes, which only have to survive."""

    meta: CallMeta
    impl: Implementation
    small: Sequence[Case] = ()
    kinds: Sequence[str] = ()
    traits: tuple[str, ...] | None = None  # only the hazards that bear on calls with these; None for all
    sizes: Sequence[Case] = ()

    def run(self) -> Iterator[Outcome]:
        grader = Grader(self.meta.spec, self.impl, self.meta.device)
        for case in self.small if self.kinds else ():
            yield from grader.each_hazard(case, self.kinds, traits=self.traits)
        for case in self.sizes:
            if real_bytes(self.meta.spec, case) < usable_bytes(self.meta.device):
                # Grading meets any fault again that doesn't take the process with it.
                found = grader.outcome(lambda fn, case=case: self._call(fn, case), f"on {case}")  # type: ignore[misc]
                yield found if found.status == "crash" else Outcome("pass")

    def _call(self, fn: Function, case: Case) -> float:
        step = step_like(self.meta, case, fn, {})
        with torch.set_grad_enabled(step.grad):
            step()
        if self.meta.device.type == "cuda":
            torch.cuda.synchronize(self.meta.device)
        return 0.0


def step_like(meta: CallMeta, case: Case, fn: Function, kept: Mapping[str, torch.Tensor]) -> Step:
    trainable = [name for name, layout in meta.layouts if layout.requires_grad]
    drawn = drawn_like(meta, case)
    drawn |= {name: x.clone() for name, x in kept.items()}
    return Step(meta.spec, fn, laid_out(meta, case, drawn), case.grad, trainable, meta.autocast)
