"""The hazards that were added to the harness after its first version, and the calls that each applies to.

A record holds the version of the rules that it was graded under. An older pass stays valid for every call that no newer
hazard applies to, and a failure stays a failure. For a new hazard, raise `RULES` and add a row to `_HAZARDS`.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch

from popcorn._records.record import REFERENCE, Record
from popcorn.spec._case import Case
from popcorn.spec._contract import SPECS, Spec
from popcorn.spec._values import LONG_MEMORY

ALIASING = "aliasing"

# When a result can equal an input or an upstream gradient, so that a kernel may be tempted to return that memory.
# In each condition, every named size is 1, every named tensor is present and every named flag is set.
_PASSES_THROUGH: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("abc", "deltaformer", "forgetting_attn", "hgrn", "path_attn"), ("seq",)),
    **dict.fromkeys(("hadamard_transform", "logsumexp"), ("hidden",)),
    **dict.fromkeys(("bit_linear", "rms_norm", "swiglu_linear"), ("rows bias grad",)),
    **dict.fromkeys(
        (f"{norm}_norm_{form}" for norm in ("layer", "rms") for form in ("linear", "linear_quant", "swish_linear")),
        ("rows linear_bias grad",),
    ),
    "attn": ("kv_seq", "window"),
    "attn_update": ("kv_seq",),
    "attn_varlen": ("total", "kv_total", "window"),
    "based": ("seq use_norm",),
    "causal_conv1d": ("output_final_state", "batch output_final_state", "seq output_final_state"),
    "causal_conv1d_step": ("",),  # with a kernel of two, the next state is x
    "chunk_global_cumsum": ("seq", "heads head_first"),
    "chunk_local_cumsum": ("seq", "heads head_first", "chunk_size"),
    "dyt": ("rows beta grad",),
    "embedding": ("seq", "batch seq"),
    "group_norm": ("tokens bias grad",),
    "group_norm_linear": ("tokens linear_bias grad",),
    "jsd": ("tokens vocab grad",),
    "layer_norm": ("rows bias grad", "hidden bias"),
    "linear_attn": ("seq normalize",),
    "mean_pooling": ("seq", "chunk_size"),
    "multi_token_attention": ("seq",),
    "neighborhood_attn": ("seq", "kernel_size"),
    "nsa_compression": ("block_size",),
    "poly_norm": ("rows hidden grad",),
    "rebased": ("seq use_normalize",),
    "rwkv7_channel_mixing": ("", "batch", "seq"),
    "token_shift": ("output_final_state", "batch output_final_state", "seq output_final_state", "initial_state grad"),
    "ttt": ("head_dim",),
    "wall_attn": ("seq", "window_size"),
}
# Ops whose state is only a copy of recent inputs, so that keeping it in 16 bits loses nothing.
_COPIED_STATE = ("causal_conv1d", "rwkv7_channel_mixing", "token_shift")


def _passes_through(spec: Spec, case: Case) -> set[str]:
    # A user's op: assume that it can at any size, and differently at each size of 1.
    if SPECS.get(spec.name) is not spec:
        return {"", *(name for name, size in case.dims if size == 1)}
    if spec.name not in _PASSES_THROUGH:
        return set()
    facts = spec.facts(case)
    met = {name for name, fact in facts.items() if fact == 1 or isinstance(fact, torch.dtype)}
    return {condition for condition in _PASSES_THROUGH[spec.name] if met.issuperset(condition.split())}


def state_of(spec: Spec) -> str | None:
    """The parameter that a recurrence starts from."""
    return next((name for name, p in spec.tensors.items() if p.axes and p.axes[0].text == "states"), None)


def _sums_in_16_bits(spec: Spec, case: Case) -> set[str]:
    declared = any(LONG_MEMORY in param.type.values.hazards for param in spec.tensors.values())
    recurs = state_of(spec) or (declared and SPECS.get(spec.name) is not spec)
    is_exposed = recurs and "seq" in spec.dims and spec.name not in _COPIED_STATE
    return {""} if is_exposed and spec.facts(case)["dtype"].itemsize == 2 else set()


@dataclass(frozen=True)
class _Hazard:
    since: int  # the first version of the rules that tries it
    conditions: Callable[[Spec, Case], set[str]]  # names the conditions for a fault that a case meets


_HAZARDS = {ALIASING: _Hazard(2, _passes_through), LONG_MEMORY: _Hazard(2, _sums_in_16_bits)}


def conditions_met(hazard: str, spec: Spec, case: Case) -> set[str]:
    """The hazard's conditions that the case meets. Empty if the hazard doesn't apply to it."""
    return _HAZARDS[hazard].conditions(spec, case)


def exposure(spec: Spec, case: Case) -> Hashable:
    """A cache key for `lacking_hazards`: cases with equal keys get the same answer for any pass."""
    return tuple(frozenset(hazard.conditions(spec, case)) for hazard in _HAZARDS.values())


def lacking_hazards(spec: Spec, passed: Record, case: Case | None = None) -> tuple[str, ...]:
    """The hazards that bear on a call like `case` and that the pass has not met. `case` defaults to the pass's own.

    A pass lacks one that is newer than its rules, or that only shows at a size of 1 which the pass doesn't have.
    """
    if passed.impl == REFERENCE or passed.status != "pass":
        return ()
    return tuple(
        name
        for name, hazard in _HAZARDS.items()
        if (needed := hazard.conditions(spec, case or passed.case))
        and (passed.code.rules < hazard.since or not needed <= hazard.conditions(spec, passed.case))
    )
