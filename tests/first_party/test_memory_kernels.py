"""Slot, polynomial and log-linear attention, and the scans. As a script, this grades inputs that the harness lacks."""

import warnings

import pytest
import torch

import popcorn
from backends.interpreter import complete_the_interpreter
from first_party.test_recurrence_kernels import PACKED, STATE, racing_buffers
from first_party.without_gpu import CPU, run
from popcorn._registry import IMPLEMENTATIONS, runner
from popcorn.bench._cases.inputs import draw
from popcorn.bench._cases.text import parse_case
from popcorn.bench._grading.probes import probes
from popcorn.bench._grading.problem import Problem
from support.processes import run_python

GSA, ABC, LEVELS = "q+k+v+s+g", "q+k+v+s", "q+k+v+g+level_scales"
HEAD = "heads=1,key_dim=9,value_dim=20"


def test_chunks_states_and_packing_pass_in_the_interpreter():
    run(
        "interpret",
        f"gsa@seq=90,q_heads=2,kv_heads=1,key_dim=70,value_dim=20,slots=12,{GSA}=fp16,{PACKED},grad",
        f"abc@seq=50,{HEAD},slots=12,{ABC}=fp32,{PACKED},grad",
        f"based@seq=90,{HEAD},q+k+v=fp16,{PACKED},grad",
        "rebased@batch=1,seq=1030,heads=1,key_dim=5,value_dim=20,q+k+v=fp16,grad",
        f"rebased@batch=2,seq=40,{HEAD},q+k+v=fp32,use_normalize=False,{STATE},grad",
        f"log_linear_attn@seq=60,{HEAD},levels=5,{LEVELS}=fp32,{PACKED},grad",
        f"hgrn@seq=50,hidden=70,x=fp16,g=fp32,{PACKED},grad",
        f"gated_oja_rule@seq=40,{HEAD},v_heads=2,q+k+v+beta+gv=fp32,{PACKED},grad",
        "rwkv4@batch=1,boundaries=5,cu_seqlens=int32,seq=40,hidden=35,k+v=fp16,w+u+state=fp32,grad",
        "chunk_local_cumsum@batch=2,seq=25,heads=2,head_dim=3,chunk_size=10,g=fp32,scale=1.44,grad",
        "chunk_global_cumsum@batch=1,seq=2,heads=30,head_dim=1,s=fp16,head_first=True,reverse=True,grad",
        # Decoding
        f"gsa@batch=2,seq=1,q_heads=4,kv_heads=2,key_dim=9,value_dim=20,slots=12,{GSA}=fp32,{STATE}",
        f"abc@batch=2,seq=1,{HEAD},slots=12,{ABC}=fp32,{STATE}",
        f"based@batch=2,seq=1,heads=2,key_dim=25,value_dim=40,q+k+v=fp32,{STATE}",
        f"log_linear_attn@batch=4,seq=1,heads=2,key_dim=9,value_dim=40,levels=3,{LEVELS}=fp32,{STATE}",
        "rwkv4@batch=3,seq=1,hidden=35,w+u+k+v+state=fp32,grad",
        # No tokens
        f"abc@batch=2,seq=0,{HEAD},slots=3,{ABC}=fp16,{STATE},grad",
        f"based@batch=2,seq=0,{HEAD},q+k+v=fp16,{STATE},grad",
        f"log_linear_attn@batch=2,seq=0,{HEAD},levels=3,{LEVELS}=fp16,{STATE},grad",
    )


def test_extreme_inputs_pass_in_the_interpreter():
    pytest.importorskip("triton")
    printed = run_python("-m", "first_party.test_memory_kernels", TRITON_INTERPRET="1")
    assert printed.count("passes") == len(EXTREMES) + 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("hazard", "text"),
    [
        ("large values", "seq=131,q_heads=16,kv_heads=16,key_dim=128,value_dim=128,slots=32"),
        ("a long memory", f"seq=256,q_heads=4,kv_heads=4,key_dim=256,value_dim=256,slots=64,{STATE},grad"),
    ],
)
def test_gsa_passes_with_large_logits_in_bfloat16(hazard, text):
    spec = popcorn.KERNELS["gsa"]._spec
    case = parse_case(spec, f"batch=1,{GSA}=bf16,{text}")
    (probe,) = [probe for probe in probes(spec, case, torch.device("cuda", 0)) if probe.name == hazard]
    assert probe.run(runner(spec, IMPLEMENTATIONS["gsa"]["popcorn"])) <= 1


def test_kernels_compile_for_hopper_without_a_race(tmp_path):
    tokens = "batch=1,seq=1100,heads=2,key_dim=16,value_dim=64"
    run("compile", f"--dump={tmp_path}", f"based@{tokens},q+k+v=bf16,grad")
    kernels = {path.name: path.read_text() for path in tmp_path.glob("*/*.ttgir")}
    assert sum("warp_group_dot" in text for text in kernels.values()) >= 4
    assert {name: racing for name, text in kernels.items() if (racing := racing_buffers(text))} == {}


def _resets(arguments):
    arguments["g"][:, 3::11] = -torch.inf
    arguments["g"][:, 7::13] = -1e6


def _steep_throughout(arguments):
    """The gates' gradient is then far smaller than the terms that a token has with itself."""
    arguments["g"] -= 12


def _long_memory(arguments):
    arguments["g"] *= 0.005


def _late_in_a_sequence(arguments):
    """The call then crosses a border of a high level."""
    _long_memory(arguments)
    arguments["initial_state"][:, 0] = 2**14 - 40


def _one_token_dominates(arguments):
    arguments["s"] *= 40


def _old_keys_dominate(arguments):
    arguments["k"] *= 10
    arguments["w"] -= 3


def _squares_past_float16(arguments):
    arguments["q"] *= 300


SLOTS = f"batch=1,seq=70,q_heads=1,kv_heads=1,key_dim=9,value_dim=20,slots=12,{GSA}=fp32,{STATE}"
EXTREMES = [
    ("rwkv4", "batch=1,seq=140,hidden=20,w+u+k+v+state=fp32", _old_keys_dominate),
    ("gsa", SLOTS, _resets),
    ("gsa", SLOTS, _steep_throughout),
    ("gsa", SLOTS, _long_memory),
    ("abc", f"batch=1,seq=140,{HEAD},slots=12,{ABC}=fp16,{STATE}", _one_token_dominates),
    ("based", f"batch=1,seq=70,{HEAD},q+k+v=fp16", _squares_past_float16),
    ("log_linear_attn", f"batch=1,seq=70,{HEAD},levels=8,{LEVELS}=fp32,{STATE}", _resets),
    ("log_linear_attn", f"batch=1,seq=70,{HEAD},levels=8,{LEVELS}=fp32", _steep_throughout),
    ("log_linear_attn", f"batch=1,seq=530,{HEAD},levels=11,{LEVELS}=fp32", _long_memory),
    ("log_linear_attn", f"batch=1,seq=70,{HEAD},levels=17,{LEVELS}=fp32,{STATE}", _late_in_a_sequence),
    ("hgrn", f"batch=1,seq=200,hidden=20,x+g=fp32,{STATE}", _long_memory),
    ("hgrn", f"batch=1,seq=70,hidden=20,x+g=fp32,{STATE}", _resets),
]


def _check_large_logits(op, text):
    """Logits in the hundreds cost the output no accuracy. The harness allows more, as the reference rounds them."""
    spec = popcorn.KERNELS[op]._spec
    arguments = draw(spec, parse_case(spec, f"batch=1,seq=150,key_dim=9,value_dim=20,slots=12,{text}"), CPU)
    arguments["q"] *= 100
    found = runner(spec, IMPLEMENTATIONS[op]["popcorn"])(*arguments.values())
    exact = spec.reference(*(x.double() if torch.is_tensor(x) else x for x in arguments.values()))
    roundings = ((found - exact).norm(dim=-1) / exact.norm(dim=-1)).max() * 2**11
    assert roundings < 3, f"{op} is off by {roundings:.1f} roundings"
    print(f"{op} passes with large logits: {roundings:.1f} roundings", flush=True)


def main():
    warnings.simplefilter("ignore")
    complete_the_interpreter()
    from popcorn.impls.triton.scans import walk

    walk.multiprocessors = lambda device: 132  # so that a long sequence is scanned in parts
    for op, text, extreme in EXTREMES:
        spec = popcorn.KERNELS[op]._spec
        arguments = draw(spec, parse_case(spec, f"{text},grad"), CPU)
        extreme(arguments)
        error = Problem(spec, arguments, True).attempt(runner(spec, IMPLEMENTATIONS[op]["popcorn"]))
        print(f"{op} passes with {extreme.__name__}: {error:.2f} of the allowance", flush=True)
    _check_large_logits("gsa", f"q_heads=1,kv_heads=1,{GSA}=fp16")
    _check_large_logits("abc", f"heads=1,{ABC}=fp16")


if __name__ == "__main__":
    main()
