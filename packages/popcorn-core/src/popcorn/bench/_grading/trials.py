"""What `check` tries: every option and dtype, with the slower trials where they are most likely to tell."""

from collections.abc import Iterator, Sequence

import torch

from popcorn._records.hazards import ALIASING, conditions_met
from popcorn.bench._cases.grid import at_the_limits, edge_cases, modes, other_options, template
from popcorn.bench._cases.sizes import EDGES, is_valid, resize, shrink, uneven_edges
from popcorn.bench._grading.probes import KINDS, OWN_MEMORY, STATE, VALUES
from popcorn.spec._case import Case
from popcorn.spec._contract import Spec
from popcorn.spec._values import LONG_MEMORY

Trial = tuple[Case, Sequence[str]]  # with the kinds of hazard to try there, or none for plain values alone

_QUICK_KINDS = KINDS[:-2]  # the kinds of hazard but those that need many tokens or many calls
_MOST_WORK, _MOST_WIDE_SEQUENCE_WORK = 2**22, 2**19


def check_trials(spec: Spec, dtypes: Sequence[torch.dtype], kind: str) -> Iterator[Trial]:
    """The cases and hazards that `check` tries. Broad trials come first, as most faults show there."""
    # The last of these has every option at once, or as many as go together.
    options = [*spec.options, *other_options(spec)]
    main = [dtype for dtype in dtypes if dtype != torch.float16] or list(dtypes)
    trials: dict[Case, dict[str, None]] = {}

    def add(base: Case, edges: Sequence[str], kinds: Sequence[str] = (), mode: int = 0) -> None:
        for name in edges:
            # Wide sequence cases get less work, as a recurrence's states are far larger than its inputs.
            work = _MOST_WIDE_SEQUENCE_WORK if "seq" in spec.dims and name.startswith("wide") else _MOST_WORK
            for case in edge_cases(spec, modes(spec, base)[mode], [name]):
                trials.setdefault(shrink(spec, case, work), {}).update(dict.fromkeys(kinds))

    first = template(spec, options[0], main[0])
    # A sequence op's reference takes a hundred times as long as a norm's, so most of its hazards get short inputs.
    roomy = "small" if "seq" in spec.dims else "odd"
    for given in options:
        common = given in spec.options
        for dtype in dtypes:
            base = template(spec, given, dtype)
            add(base, ["odd"], _QUICK_KINDS if base == first else VALUES if common and dtype in main else ())
            add(base, [roomy], mode=-1)
            add(base, [roomy], _QUICK_KINDS if dtype == main[0] or (common and dtype in main) else VALUES)
            if dtype.itemsize == 2 and (common or given == options[-1]) and conditions_met(LONG_MEMORY, spec, base):
                add(base, ["small"], STATE)
                add(base, ["small"], STATE, mode=-1)
            if dtype in main and common:
                add(base, EDGES)
                trials.update((case, {}) for case in uneven_edges(spec, modes(spec, base)[0]) if case not in trials)
        add(template(spec, given, main[-1]), ["ones", "long"])
        add(template(spec, given, main[-1]), ["small"], ["scalars"])
        if torch.bfloat16 in dtypes:
            add(template(spec, given, torch.bfloat16, mixed=True), ["small"])
    for dtype in main:
        base = template(spec, options[0], dtype)
        add(base, ["small"], KINDS)
        add(base, ["small"], KINDS, mode=-1)
        add(base, ["odd"], mode=-1)
        add(base, ["wide"], VALUES)
        add(base, ["longest"])
    last = template(spec, options[0], main[-1])
    add(last, ["aligned"], ["values", "autograd", "layouts"])  # where kernels take their fast paths
    add(last, ["widest", "crowded"])
    add(first, ["widest"], VALUES)
    add(template(spec, options[-1], main[-1]), ["wide", "crowded"])
    yield from ((case, sorted(kinds, key=KINDS.index)) for case, kinds in trials.items())
    bases = dict.fromkeys(template(spec, given, dtype) for given in options for dtype in main)
    yield from ((case, OWN_MEMORY) for base in bases for case in dict.fromkeys(_passing_through(spec, base)))
    yield from ((moded, ()) for case in at_the_limits(spec, last, kind) for moded in modes(spec, case))


def _passing_through(spec: Spec, base: Case) -> Iterator[Case]:
    """Small cases with sizes of 1 at which a result can equal an input."""
    lengths, heads = spec.varying - {"boundaries"}, {name for name in spec.dims if name.endswith("heads")}
    for case in (moded for small in edge_cases(spec, base, ["small"]) for moded in modes(spec, small)):
        names, usual = [name for name, _ in case.dims], conditions_met(ALIASING, spec, case)
        for ones in (*([name] for name in names), *spec.twins.items(), lengths, lengths | heads):
            found = resize(spec, case, dict.fromkeys(ones, 1))
            if is_valid(spec, found) and conditions_met(ALIASING, spec, found) > usual:
                yield found
