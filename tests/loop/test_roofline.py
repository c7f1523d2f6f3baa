from pathlib import Path

import pytest
import torch

import popcorn
from popcorn._ops import _needed
from popcorn._records import store
from popcorn._records.record import REFERENCE, Stack
from popcorn.bench._cases.text import parse_case
from popcorn.bench._stores import known_records
from popcorn.bench._timing.roofline import LIMITS, floor_ms, flops, impossible_below_ms, least_bytes
from popcorn.spec._rules import ask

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


def test_no_shipped_record_claims_over_110_percent_of_its_limit():
    homes, fastest = list(Path(__file__).parents[2].glob("packages/*/src/*/records")), {}
    for record in (r for home in homes for op in popcorn.KERNELS for r in store.read(home, op)):
        if record.timing and record.stack.device in LIMITS:
            key = record.op, record.case, record.stack
            fastest[key] = min(fastest.get(key, record.timing.device_ms), record.timing.device_ms)
    shares = {
        f"{op}: {case}": share
        for (op, case, stack), took in fastest.items()
        if (share := floor_ms(popcorn.KERNELS[op]._spec, case, stack) / took) > 1.1
    }
    assert len(fastest) > 1000
    assert shares == {}


def test_one_token_needs_only_its_own_row_and_experts():
    looked_up = "batch=1,seq=1,vocab=1000,hidden=64,weight=fp32,indices=int64"
    assert least_bytes(*case_of("embedding", looked_up)) == 8 + 2 * 256
    assert least_bytes(*case_of("embedding", f"{looked_up},grad")) == 8 + 3 * 256 + 1000 * 256
    routed = "tokens=1,top_k=2,experts=8,hidden=4,intermediate=5,x+routing_weights+gate_up_weight+down_weight=fp32"
    assert least_bytes(*case_of("moe", f"{routed},expert_indices=int32")) == 4 * (2 * 4 + 2 * 2 + 2 * 60)


def _distinct(among):
    return lambda indices: len(indices.unique()) / among


@pytest.mark.parametrize(
    ("op", "name", "shape", "sizes", "used", "bound"),
    [
        ("embedding", "indices", (2, 512), {"vocab": 800}, _distinct(800), _needed.rows_used(800, 1024)),
        ("moe", "expert_indices", (8, 8), {"experts": 128}, _distinct(128), _needed.rows_used(128, 8, 8)),
        ("moe", "expert_indices", (64, 8), {"experts": 32}, _distinct(32), _needed.rows_used(32, 64, 8)),
        *[
            ("grouped_matmul", "offsets", (g + 1,), {"tokens": t}, lambda x: x.diff() > 0, _needed.busy_groups(t, g))
            for t, g in ((2, 8), (8, 128), (128, 8), (128, 128), (8192, 32))
        ],
        (
            "cross_entropy",
            "labels",
            (256,),
            {"vocab": 9, "ignore_index": -100},
            lambda labels: labels >= 0,
            _needed.tokens_kept(256),
        ),
        ("attn", "kv_ends", (8,), {"kv_seq": 999}, lambda ends: ends / 999, _needed.unpadded(8, None, True)),
    ],
)
def test_needed_shares_bound_the_harness_draws_tightly(op, name, shape, sizes, used, bound):
    rng, draw = torch.Generator().manual_seed(0), popcorn.KERNELS[op]._spec.tensors[name].type.values.draw
    given = ({"z": torch.randn(shape, generator=rng), "rng": rng, "facts": sizes, **sizes} for _ in range(300))
    shares = sorted(torch.as_tensor(used(ask(draw, facts))).double().mean().item() for facts in given)
    assert 0.9 * shares[0] <= bound <= shares[6]
