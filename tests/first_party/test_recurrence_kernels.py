"""As a script, this grades inputs that the harness does not draw, in Triton's interpreter."""

import re
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import popcorn
from backends.interpreter import complete_the_interpreter
from first_party.without_gpu import CPU, run
from popcorn._registry import IMPLEMENTATIONS, runner
from popcorn.bench._cases.inputs import draw
from popcorn.bench._cases.text import parse_case
from popcorn.bench._grading.problem import Problem
from popcorn.bench._grading.recurrence import long_memory
from support.processes import run_python

STATE = "initial_state=fp32,output_final_state=True"
PACKED = f"batch=1,boundaries=5,cu_seqlens=int32,{STATE}"
SHARED = "heads=1,v_heads=2"


def test_kernels_pass_in_the_interpreter():
    run("interpret", "delta_rule", "gated_delta_rule", "gla", "kda", "simple_gla")


def test_several_chunks_and_blocks_pass_in_the_interpreter():
    run(
        "interpret",
        f"gated_delta_rule@seq=150,{SHARED},key_dim=72,value_dim=70,q+k+v+beta=fp16,g=fp32,{PACKED},grad",
        f"kda@batch=2,seq=35,{SHARED},key_dim=33,value_dim=17,q+k+v+beta+g=fp32,{STATE},grad",
        f"delta_rule@batch=2,seq=0,{SHARED},key_dim=8,value_dim=8,q+k+v+beta=fp16,{STATE},grad",
        f"simple_gla@seq=70,heads=1,key_dim=8,value_dim=8,q+k+v+g=fp32,{PACKED}",
    )


def test_the_variants_pass_in_the_interpreter():
    run(
        "interpret",
        f"rwkv7@batch=1,seq=40,{SHARED},key_dim=20,value_dim=16,r+w+k+v+a+b=fp32,{STATE},grad",
        f"rwkv7@batch=1,seq=40,{SHARED},key_dim=20,value_dim=16,r+w+k+v+a+b=fp16,{STATE}",
        f"rwkv6@seq=40,heads=2,key_dim=8,value_dim=70,r+k+v+w+u=fp32,{PACKED},grad",
        f"comba@batch=1,seq=40,{SHARED},key_dim=8,value_dim=8,q+k+v+p+g+beta=fp32,{STATE},grad",
        f"gated_delta_product@seq=30,{SHARED},key_dim=8,value_dim=8,num_householder=3,q+k+v+g+beta=fp32,{PACKED},grad",
        f"iplr_delta_rule@batch=1,seq=20,{SHARED},key_dim=8,value_dim=8,q+k+v+a+b+initial_state=fp32,grad",
        f"rwkv7@seq=5,{SHARED},key_dim=8,value_dim=8,r+w+k+v+a+b=fp16,{PACKED}",
        f"rwkv6@batch=2,seq=2,heads=2,key_dim=8,value_dim=8,r+k+v+w+u=fp32,{STATE}",
        f"comba@batch=2,seq=2,{SHARED},key_dim=8,value_dim=8,q+k+v+p+g+beta=fp32,{STATE}",
        f"gated_delta_product@batch=2,seq=2,{SHARED},key_dim=8,value_dim=8,num_householder=3,q+k+v+g+beta=fp32,{STATE}",
    )


def test_mamba2_and_normalized_attention_pass_in_the_interpreter():
    mamba = "heads=10,groups=2,head_dim=10,state_dim=12"
    options = "x+dt+B+C+D+dt_bias=fp16,A=fp32,dt_softplus=True"
    run(
        "interpret",
        f"mamba2_scan@seq=70,{mamba},{options},{PACKED},grad",
        f"mamba2_scan@batch=1,seq=9,{mamba},x+dt+A+B+C=fp32,grad",
        f"mamba2_scan@batch=2,seq=2,{mamba},{options},{STATE}",
        f"linear_attn@seq=40,heads=1,key_dim=8,value_dim=10,q+k+v=fp16,{PACKED},grad",
        f"linear_attn@batch=2,seq=1,heads=1,key_dim=8,value_dim=10,q+k+v=fp32,{STATE}",
    )


def test_the_selective_scan_and_the_triangular_solve_pass_in_the_interpreter():
    scan = "selective_scan@seq=19,hidden=35,state_size=5,A+D+delta_bias=fp32,B+C+delta+x+z=fp16,delta_softplus=True"
    run(
        "interpret",
        f"{scan},{PACKED},grad",
        "selective_scan@batch=2,seq=9,hidden=3,state_size=16,A+B+C+delta+x=fp32,grad",
        "solve_tril@batch=2,seq=70,heads=2,block_dim=64,A=fp32,grad",
        "solve_tril@batch=1,seq=9,heads=1,block_dim=5,A=fp16,grad",
    )


def test_the_selective_scan_and_the_triangular_solve_compile_for_hopper():
    run("compile", "selective_scan", "solve_tril")


def test_decoding_passes_in_the_interpreter():
    run(
        "interpret",
        f"gated_delta_rule@batch=2,seq=1,{SHARED},key_dim=24,value_dim=40,q+k+v+beta=fp16,g=fp32,{STATE}",
        f"kda@seq=6,{SHARED},key_dim=24,value_dim=8,q+k+v+beta+g=fp32,{PACKED}",
        "gla@batch=2,seq=3,heads=2,key_dim=8,value_dim=8,q+k+v+g=fp16",
    )


def test_extreme_gates_and_keys_pass_in_the_interpreter():
    pytest.importorskip("triton")
    printed = run_python("-m", "first_party.test_recurrence_kernels", "extremes", TRITON_INTERPRET="1")
    assert printed.count("passes") == len(EXTREME_CASES) * len(EXTREMES) + 1


def test_sequences_that_are_cut_pass_in_the_interpreter():
    pytest.importorskip("triton")
    printed = run_python("-m", "first_party.test_recurrence_kernels", "pieces", TRITON_INTERPRET="1")
    assert printed.count("passes") == len(CUT_CASES)


def racing_buffers(ttgir):
    """The pipelined buffers that have fewer copies than a loop's unfinished matrix products need."""
    racing, parts = [], re.split(r"(= scf\.for .*?scf\.yield)", ttgir, flags=re.DOTALL)
    for before, loop in zip(parts[::2], parts[1::2], strict=False):
        if re.search(r"warp_group_dot_wait .* \{pendings = [1-9]", loop):
            buffers = re.findall(r"(%\w+) = ttg\.local_alloc : \(\) -> !ttg\.memdesc<(\d+)x\d+x\d+x", before)
            most = max((int(copies) for _, copies in buffers), default=0)
            racing += [name for name, copies in buffers if int(copies) < most]
    return racing


def shared_sums(ttgir):
    """The tiles that a matrix product adds onto, and that something else reads too."""
    text = re.sub(r" loc\(.*", "", ttgir)
    sums = re.findall(r"warp_group_dot %[\w#]+, %[\w#]+, (%(?!cst)[\w#]+)", text)
    return [name for name in sums if len(re.findall(re.escape(name) + r"(?![\w#]|:\d| =)", text)) > 1]


def test_kernels_compile_for_hopper_without_a_race(tmp_path):
    case = f"batch=1,seq=256,{SHARED},key_dim=128,value_dim=128,q+k+v+beta=bf16,g=fp32,grad"
    run("compile", f"--dump={tmp_path}", f"gated_delta_rule@{case}", f"kda@{case}")
    kernels = {str(path): path.read_text() for path in tmp_path.glob("*/*.ttgir")}
    assert sum("warp_group_dot" in text for text in kernels.values()) >= 4
    assert {name: racing for name, text in kernels.items() if (racing := racing_buffers(text))} == {}
    assert [shared_sums(text) for name, text in kernels.items() if "_gradients_kernel" in name] == [[], []]


def _resets(arguments):
    arguments["g"][:, 3::11] = -torch.inf
    arguments["g"][:, 7::13] = -1e6


def _steep_throughout(arguments):
    """The gates' gradient is then far smaller than the terms that a token has with itself."""
    arguments["g"] -= 12 if arguments["q"].dtype == torch.float32 else 3


def _alike_keys(arguments):
    """The triangular system is then at its worst."""
    arguments["k"] = F.normalize(arguments["k"][:, :1] + 0.1 * arguments["k"], dim=-1)
    arguments["beta"].fill_(0.98)[:, ::9] = 0
    arguments["g"] *= 0.01


EXTREMES = [_resets, _steep_throughout, _alike_keys]
EXTREME_CASES = [(op, dtype) for op in ("gated_delta_rule", "kda") for dtype in ("fp16", "fp32")]


ONE_HEAD = "heads=1,key_dim=8,value_dim=8"
CUT_CASES = [
    ("gated_delta_rule", f"batch=2,seq=170,{ONE_HEAD},v_heads=1,q+k+v+beta+g=fp32,{STATE},grad", None),
    ("delta_rule", "batch=1,seq=120,heads=1,v_heads=1,key_dim=130,value_dim=4,q+k+v+beta=fp32,grad", None),
    ("gla", f"batch=1,seq=170,{ONE_HEAD},q+k+v+g=fp32,{STATE},grad", None),
    ("rwkv7", f"seq=150,{ONE_HEAD},v_heads=1,r+w+k+v+a+b=fp32,{PACKED},grad", [0, 5, 5, 117, 150]),
]


def _grade(op, arguments, **how):
    spec = popcorn.KERNELS[op]._spec
    return Problem(spec, arguments, True, **how).attempt(runner(spec, IMPLEMENTATIONS[op]["popcorn"]))


def grade_pieces():
    """With weak gates, so that what enters a piece still counts at its end."""
    from popcorn.impls.triton.recurrences import carry, pieces

    pieces.multiprocessors, pieces._FEWEST_CHUNKS, pieces._CLOSEST_SLOTS = lambda device: 132, 3, 2
    for op, text, offsets in CUT_CASES:
        spec = popcorn.KERNELS[op]._spec
        arguments = draw(spec, parse_case(spec, text), CPU)
        for gate in {"g", "w"} & set(arguments):
            arguments[gate] *= 0.05
        if offsets:
            arguments["cu_seqlens"] = torch.tensor(offsets, dtype=torch.int32)
        with mock.patch.object(carry, "join", wraps=carry.join) as join:
            error = _grade(op, arguments)
        assert join.call_count == 2
        print(f"{op} passes in pieces: {error:.2f} of the allowance", flush=True)


def grade_extremes():
    for op, dtype in EXTREME_CASES:
        spec = popcorn.KERNELS[op]._spec
        text = f"batch=1,seq=70,heads=1,v_heads=1,key_dim=16,value_dim=16,q+k+v+beta={dtype},g=fp32,{STATE},grad"
        for extreme in EXTREMES:
            arguments = draw(spec, parse_case(spec, text), CPU)
            extreme(arguments)
            error = _grade(op, arguments)
            print(f"{op} in {dtype} passes with {extreme.__name__}: {error:.2f} of the allowance", flush=True)
    spec = popcorn.KERNELS["rwkv7"]._spec
    case = parse_case(spec, "batch=1,seq=256,heads=1,v_heads=1,key_dim=48,value_dim=16,r+w+k+v+a+b=fp16,grad")
    print(f"rwkv7 passes with repeated tokens: {_grade('rwkv7', long_memory(spec, case, CPU), uniform=True):.2f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    complete_the_interpreter()
    {"extremes": grade_extremes, "pieces": grade_pieces}[sys.argv[1]]()
