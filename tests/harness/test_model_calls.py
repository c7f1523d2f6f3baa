"""The grids begin with the calls that patched models make."""

import pytest

import popcorn
from popcorn.bench._cases.grid import MODEL_TIER, grid
from popcorn.bench._cases.models import model_cases
from popcorn.bench._cases.sizes import is_valid
from popcorn.bench._cases.text import parse_case
from popcorn.bench._grading.tiling import is_at_a_limit


def test_the_calls_of_models_are_valid_and_small_enough_to_be_timed():
    cases = [(op._spec, case) for op in popcorn.KERNELS.values() for case in model_cases(op._spec)]
    assert cases
    for spec, case in cases:
        assert is_valid(spec, case), case
        assert parse_case(spec, str(case)) == case
        assert not is_at_a_limit(spec, case), case


@pytest.mark.parametrize("name", ["swiglu", "attn_varlen"])
def test_they_come_first_on_a_gpu(name):
    spec = popcorn.KERNELS[name]._spec
    assert [case for case, tier in grid(spec, "cuda").items() if tier == MODEL_TIER] == model_cases(spec)
    assert min(grid(spec, "cuda").values()) == MODEL_TIER < min(grid(spec, "cpu").values())
