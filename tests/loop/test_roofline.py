import pytest

import popcorn
from popcorn._records.record import REFERENCE, Stack
from popcorn.bench._cases.text import parse_case
from popcorn.bench._stores import known_records
from popcorn.bench._timing.roofline import floor_ms, flops, impossible_below_ms, least_bytes

H100 = Stack("cuda", "NVIDIA H100 80GB HBM3", "sm_90", "", "")
ATTN = "batch=1,seq=4096,q_heads=8,kv_heads=8,head_dim=64,q+k+v=bf16"


def case_of(op, text):
    spec = popcorn.KERNELS[op]._spec
    return spec, parse_case(spec, text)


@pytest.mark.parametrize(
    ("op", "text", "expected"),
    [
        ("rms_norm", "rows=1000,hidden=64,x+weight=bf16", 2 * (2 * 64000 + 64)),
        ("rms_norm", "rows=1000,hidden=64,x+weight=bf16,grad", 4 * (2 * 64000 + 64)),
        ("swiglu_mlp", "rows=1000,hidden=4,intermediate=8,x+gate_weight+up_weight+down_weight=fp32", 4 * (8000 + 96)),
    ],
)
def test_each_tensor_is_moved_once(op, text, expected):
    assert least_bytes(*case_of(op, text)) == expected


def test_flops_count_backward_and_only_the_visible_scores():
    full = 4 * 8 * 4096 * 4096 * 64
    assert flops(*case_of("attn", ATTN)) == full
    assert flops(*case_of("attn", f"{ATTN},causal=true,grad")) == 1.5 * full
    assert flops(*case_of("attn", f"{ATTN},causal=true,window=256")) == full / 16
    assert floor_ms(*case_of("attn", ATTN), H100) == pytest.approx(full / 989e9)


def test_an_unknown_device_has_no_floor():
    assert floor_ms(*case_of("attn", ATTN), Stack("cpu", "any", "x86_64", "", "")) is None


@pytest.mark.parametrize("op", ["rms_norm", "cross_entropy", "attn"])
def test_real_kernels_come_near_the_floor_and_never_to_the_impossible(op):
    spec = popcorn.KERNELS[op]._spec
    timed = [r for r in known_records([op]) if r.timing and r.stack.device == H100.device and r.impl != REFERENCE]
    assert all(r.timing.device_ms > impossible_below_ms(spec, r.case, r.stack) for r in timed)
    assert 0.05 < max(floor_ms(spec, r.case, r.stack) / r.timing.device_ms for r in timed) < 1.25


def test_a_teacher_has_no_backward_products():
    spec = popcorn.KERNELS["linear_kl_div"]._spec
    case = parse_case(spec, "tokens=2,vocab=3,hidden=5,target_hidden=7,x+target_x+weight+target_weight=bf16,grad")
    assert flops(spec, case) == 2 * 2 * 3 * (3 * 5 + 7)
