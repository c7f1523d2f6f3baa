"""What every installed backend declares fits the ops."""

import pytest
import torch

import popcorn
from backends.interpreter import small_case
from backends.limits import H100, spec_of
from popcorn._registry import BACKENDS, limit_facts, load_failure
from popcorn.bench._cases.grid import template


@pytest.mark.parametrize("backend", BACKENDS)
def test_signatures_and_limits_fit_the_ops(backend):
    for impl in BACKENDS[backend]._implementations:
        spec, where = spec_of(impl.op), f"{impl.name} for {impl.op}"
        assert load_failure(spec, impl) is None, where
        named = {
            name for name, p in impl.signature.parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        }
        assert named <= {param.name for param in spec.params}, where
        # A limit that names an unknown fact would be skipped, and so never hold anything back.
        known = {*spec.dims, *limit_facts(spec.facts(template(spec, {}, torch.bfloat16)), H100)}
        assert {name for rule in (*impl.backend.limits, *impl.limits) for name in rule.facts} <= known, where


def test_every_op_has_a_small_case_for_the_interpreter():
    for op in popcorn.KERNELS:
        spec = spec_of(op)
        for options in spec.options:
            case = small_case(spec, template(spec, options, torch.float32), {})
            assert case, op
            assert sum(spec.elements(spec.facts(case))) < 2**15, f"{op} at {case}"
