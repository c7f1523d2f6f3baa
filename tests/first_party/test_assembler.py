"""The check of machine code that compiling for Hopper relies on."""

import pytest

from first_party.assembler import disassemble, spoilt_descriptors
from first_party.test_cuda_kernels import needs_nvrtc
from popcorn._runtime import nvrtc

LONG = """__global__ void nap() { _Pragma("unroll") for (int i = 0; i < 4200; ++i) asm volatile("pmevent 1;"); }"""
UPPER_HALF = "UIADD3.X UR7, UR5, 0x40000040, URZ, UP0, !UPT"


@needs_nvrtc
def test_a_fault_is_found_at_the_end_of_a_long_kernel():
    listing = disassemble(nvrtc.compile_kernel({"nap.cu": LONG}, "nap", "sm_90").cubin)
    before, _, after = listing.rpartition("EXIT")
    assert before.count("PMTRIG") == 4200
    assert spoilt_descriptors(listing) == []
    assert spoilt_descriptors(before + UPPER_HALF + after) == [UPPER_HALF]


@pytest.mark.parametrize(("later", "spoils"), [("UMOV UR4, 0x10", False), ("ULDC.64 UR4, c[0x0][0x208]", True)])
def test_a_register_is_zero_until_it_is_written(later, spoils):
    listing = "\n".join(f"/*00{i}0*/  {line} ;" for i, line in enumerate(["UMOV UR5, URZ", later, UPPER_HALF]))
    assert spoilt_descriptors(listing) == [UPPER_HALF] * spoils
