"""Grading by copies, at sizes that a CPU can hold."""

import math

import pytest
import torch

import popcorn
from harness.wrong_kernels import tap
from popcorn.bench._cases.grid import grid
from popcorn.bench._cases.text import parse_case
from popcorn.bench._grading.problem import Ungradable, Wrong
from popcorn.bench._grading.tiling import TiledProblem, is_at_a_limit

CPU = torch.device("cpu")
CASES = {
    "rms_norm": "rows=3003,hidden=32,x+weight=bf16,grad",
    "cross_entropy": "tokens=3003,vocab=32,logits=fp32,labels=int64,grad",
    "rope": "batch=303,seq=4,q_heads=2,kv_heads=1,head_dim=8,q+k+cos+sin=fp16,grad",
    "gated_delta_rule": "batch=303,seq=4,heads=1,key_dim=8,value_dim=8,q+k+v+g+beta+initial_state=fp32,"
    "output_final_state=true,grad",
    "attn_varlen": "total=1515,boundaries=304,q_heads=2,kv_heads=1,head_dim=8,q+k+v=fp32,cu_seqlens=int32,grad",
    "grouped_matmul": "tokens=1212,groups=303,inner=8,cols=8,x+weight=fp32,offsets=int64,grad",
    "moe": "tokens=606,experts=303,top_k=2,hidden=8,intermediate=8,x+routing_weights+gate_up_weight+down_weight=fp32,"
    "expert_indices=int64,grad",
}
PACKED = "batch=1,seq=1515,boundaries=304,heads=1,key_dim=8,value_dim=8,q+k+v+g+beta=fp32,cu_seqlens=int32,grad"


def problem(name, text=None):
    spec = popcorn.KERNELS[name]._spec
    return TiledProblem(spec, parse_case(spec, text or CASES[name]), CPU)


def spoil_the_last_row(x):
    return torch.cat([x[:-1], x[-2:-1]])


@pytest.mark.parametrize("name", CASES)
def test_one_wrong_row_among_thousands_is_found(name):
    tiled, reference = problem(name), popcorn.KERNELS[name].reference
    assert tiled.attempt(reference) <= 1
    with pytest.raises(Wrong, match=r"copies of the same rows, the gradient of"):
        tiled.attempt(lambda x, *rest: reference(tap(x, backward=spoil_the_last_row), *rest))


def test_a_sum_over_too_few_rows_is_found():
    reference = popcorn.KERNELS["rms_norm"].reference
    with pytest.raises(Wrong, match="the gradient of weight"):
        problem("rms_norm").attempt(lambda x, w, *rest: reference(x, tap(w, backward=lambda g: 0.9 * g), *rest))


def test_a_state_that_crosses_one_of_many_boundaries_is_found():
    tiled, reference = problem("gated_delta_rule", PACKED), popcorn.KERNELS["gated_delta_rule"].reference
    assert tiled.attempt(reference) <= 1
    with pytest.raises(Wrong, match="in some of 101 copies"):
        tiled.attempt(lambda *args: reference(*args[:-1], torch.cat([args[-1][:-5], args[-1][-1:]])))


def test_an_expert_whose_weights_are_out_of_reach_is_found():
    reference = popcorn.KERNELS["moe"].reference
    with pytest.raises(Wrong, match="the gradient of"):
        problem("moe").attempt(lambda x, chosen, *rest: reference(x, chosen % 300, *rest))


@pytest.mark.parametrize(
    ("name", "tensor", "given"),
    [
        ("gated_delta_rule", "v", "cu_seqlens"),
        ("attn_varlen", "q", "cu_seqlens"),
        ("moe", "gate_up_weight", "x"),
        ("grouped_matmul", "weight", "x"),
    ],
)
def test_a_gpu_grid_takes_packed_tokens_and_experts_past_the_limit(name, tensor, given):
    spec = popcorn.KERNELS[name]._spec
    facts = [spec.facts(case) for case in grid(spec, "cuda") if case.grad and given in dict(case.dtypes)]
    assert any(2**31 < math.prod(spec.shape(tensor, one)) < 2**32 for one in facts)


def test_sequences_that_do_not_repeat_cannot_be_tiled():
    with pytest.raises(Ungradable, match="don't split along total"):
        problem("attn_varlen", "total=31,boundaries=3,q_heads=1,kv_heads=1,head_dim=8,q+k+v=fp32,cu_seqlens=int32")


@pytest.mark.parametrize("name", ["rms_norm", "attn", "gated_delta_rule"])
def test_a_gpu_grid_reaches_each_limit_by_itself(name):
    spec = popcorn.KERNELS[name]._spec
    cases = [case for case in grid(spec, "cuda") if is_at_a_limit(spec, case)]
    huge = [case for case in cases if max(spec.elements(spec.facts(case))) > 2**31]
    assert {case.grad for case in huge} == {True, False}
    assert all(dict(case.dims).get("batch", 0) * 12 < 2 * 65535 for case in huge)
    assert (len(cases) > len(huge)) == (name != "rms_norm")


def test_a_result_that_outgrows_the_inputs_sets_the_limit():
    spec = popcorn.KERNELS["embedding"]._spec
    sizes = [spec.indexed(spec.facts(case)) for case in grid(spec, "cuda") if is_at_a_limit(spec, case)]
    assert any(max(inputs) < 2**31 <= result for *inputs, result in sizes)
    assert max(map(max, sizes)) < 2**32
