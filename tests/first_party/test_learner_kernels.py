"""Test-time training, MesaNet and PaTH. As a script, this grades inputs that the harness does not draw."""

import warnings

import pytest
import torch

import popcorn
from backends.interpreter import complete_the_interpreter
from first_party.test_recurrence_kernels import racing_buffers
from first_party.without_gpu import CPU, run
from popcorn._registry import IMPLEMENTATIONS, runner
from popcorn.bench._cases.inputs import draw
from popcorn.bench._cases.text import parse_case
from popcorn.bench._grading.problem import Problem
from popcorn.bench._grading.recurrence import long_memory
from support.processes import run_python

STATE = "initial_state=fp32,output_final_state=True"
PACKED = f"batch=1,boundaries=4,cu_seqlens=int32,{STATE}"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, as the interpreter has no bfloat16")


def test_kernels_pass_in_the_interpreter():
    run(
        "interpret",
        "ttt@batch=1,seq=32,heads=2,head_dim=12,mini_batch_size=16,q+k+v+w+b+eta=fp32,grad",
        f"ttt@seq=15,heads=1,head_dim=16,mini_batch_size=5,q+k+v+w+b+eta=fp16,{PACKED},grad",
        f"titans_linear@seq=23,heads=1,head_dim=12,chunk_size=7,q+k+v+w+b+theta+alpha+eta=fp32,{PACKED},grad",
        f"mesa_net@seq=50,heads=2,key_dim=20,q+k+v+g+beta+lamb=fp32,{PACKED},grad",
        f"mesa_net@batch=1,seq=70,heads=1,key_dim=72,q+k+v+beta+lamb=fp16,g=fp32,{STATE},grad",
        # Eleven chunks leave nodes without a sibling, and one without a parent.
        "path_attn@batch=1,seq=170,q_heads=1,kv_heads=1,head_dim=40,q+k+v+w+beta+g=fp32,grad",
        "path_attn@batch=1,seq=130,q_heads=2,kv_heads=1,head_dim=24,q+k+v=fp16,w+beta=fp32,grad",
        "path_attn@batch=2,seq=3,q_heads=1,kv_heads=1,head_dim=8,q+k+v+w+beta+g=fp32,grad",
    )


def test_kernels_compile_for_hopper_without_a_race(tmp_path):
    ttt = "ttt@batch=1,seq=64,heads=2,head_dim=64,mini_batch_size=64,q+k+v+w+b+eta=bf16,grad"
    mesa_net = "mesa_net@batch=1,seq=128,heads=2,key_dim=64,q+k+v+beta+lamb=bf16,g=fp32"
    run("compile", f"--dump={tmp_path}", ttt, mesa_net)
    kernels = {path.name: path.read_text() for path in tmp_path.glob("*/*.ttgir")}
    assert sum("warp_group_dot" in text for text in kernels.values()) >= 4
    assert {name: racing for name, text in kernels.items() if (racing := racing_buffers(text))} == {}


@needs_gpu
def test_titans_keeps_its_course_through_a_run_of_like_tokens():
    spec = popcorn.KERNELS["titans_linear"]._spec
    text = f"batch=1,seq=256,heads=96,head_dim=24,chunk_size=5,q+k+v+w+b+theta+alpha+eta=bf16,{STATE}"
    arguments = long_memory(spec, parse_case(spec, text), torch.device("cuda"))
    found = runner(spec, IMPLEMENTATIONS["titans_linear"]["popcorn"])(*arguments.values())[0]
    truth = spec.reference(*(x.double() if torch.is_tensor(x) else x for x in arguments.values()))[0]
    errors = torch.linalg.vector_norm(found - truth, dim=(0, 1, 3)) / torch.linalg.vector_norm(truth, dim=(0, 1, 3))
    assert errors.quantile(0.95) < 0.02  # a few heads are chaotic in any precision


def test_extreme_rates_keys_and_ridges_pass_in_the_interpreter():
    pytest.importorskip("triton")
    printed = run_python("-m", "first_party.test_learner_kernels", TRITON_INTERPRET="1")
    assert printed.count("passes") == len(EXTREMES) + 1


@needs_gpu
@pytest.mark.parametrize(("dtype", "most"), [("bf16", 0.02), ("fp16", 0.004)])
def test_mesa_net_is_accurate_for_any_ridge(dtype, most):
    sizes = "batch=2,seq=200,heads=16,key_dim=128"
    _check_ridges(f"{sizes},q+k+v+beta+lamb={dtype},g=fp32,grad", RIDGES, most, torch.device("cuda"))


def _repeated_key(head):
    """The last keys only, so that the chunk before them is well-conditioned."""
    head["k"][0, -40:], head["g"][0, -40:], head["beta"][0, -40:] = head["k"][0, -1].clone(), 0, 1


def _unused_channels(head):
    head["k"][..., ::4] = 0
    head["lamb"][::4] /= 1e4


def _scaled(**factors):
    return lambda head: [head[name].mul_(factor) for name, factor in factors.items()]


# An edit for each head, and whether the 16-bit kernels keep it, where that is so for every dtype and key_dim.
RIDGES = [
    (_scaled(), True),
    (_scaled(lamb=0.2), True),
    (_scaled(lamb=1e-4, q=0.1), False),
    (_repeated_key, False),
    (_unused_channels, False),
    (_scaled(k=1e-3, lamb=1e-6, q=1e-2), None),
    (_scaled(lamb=0.1), None),
    (_scaled(lamb=0.01), False),
    (_scaled(lamb=1e-3), False),
    (_scaled(k=4), None),
    (_scaled(k=30), False),
    (_scaled(k=30, lamb=1e3), None),
]


def _check_ridges(text, edits, most, device):
    """Holds each head to its own relative error. The harness would grant it the errors of 16-bit operands."""
    spec = popcorn.KERNELS["mesa_net"]._spec
    arguments = draw(spec, parse_case(spec, text), device)
    axes = dict.fromkeys([0, "q", "k", "v", "g", "beta"], 2) | {"lamb": 0}
    for n, (edit, _) in enumerate(edits):
        edit({name: arguments[name].select(axis, n) for name, axis in axes.items() if name})
    problem = Problem(spec, arguments, True)
    forward = problem.forward(runner(spec, IMPLEMENTATIONS["mesa_net"]["popcorn"]), problem.copies())
    marks = forward.outputs[0].grad_fn.saved_tensors[3][0, :, -1, 0].tolist()  # of the first chunk
    results = problem.outputs_of(forward) | problem.backward(forward)
    for n, (_, is_kept) in enumerate(edits):
        assert is_kept in (None, not marks[n]), f"head {n}"
        for key, axis in axes.items():
            answer = problem.answers[key]
            truth, overflows = (x.view(answer.shape).select(axis, n) for x in (answer.truth, answer.ungraded))
            if not overflows.any():
                error = (results[key].select(axis, n) - truth).norm() / truth.norm()
                assert error < most, f"head {n}: {problem.label(key)} is off by {error:.2g}"


def _rates_at_their_ends(arguments):
    arguments["eta"][:, ::3], arguments["eta"][:, 1::5] = 0, 1
    arguments["alpha"][:, 6::9], arguments["theta"][:, 2::4] = 1, 0


def _statistics_past_float16(arguments):
    arguments["k"] *= 1000
    arguments["lamb"] *= 1e6


def _nothing_written(arguments):
    arguments["k"][:, :64], arguments["q"][:, 3::7] = 0, 0


def _closed_gates(arguments):
    arguments["g"][:, 3::11] = -1e6


TITANS = "titans_linear@batch=1,seq=20,heads=1,head_dim=8,chunk_size=16,q+k+v+w+b+theta+alpha+eta=fp32,grad"
MESA = "mesa_net@batch=1,seq=80,heads=1,key_dim=16,q+k+v=fp16,g+beta+lamb=fp32,grad"
EXTREMES = [
    (TITANS, _rates_at_their_ends),
    (MESA, _statistics_past_float16),
    (MESA, _nothing_written),
    (MESA, _closed_gates),
    ("path_attn@batch=1,seq=70,q_heads=1,kv_heads=1,head_dim=16,q+k+v+w+beta+g=fp32,grad", _closed_gates),
]


def main():
    warnings.simplefilter("ignore")
    complete_the_interpreter()
    _check_ridges("batch=1,seq=80,heads=7,key_dim=12,q+k+v=fp16,g+beta+lamb=fp32,grad", RIDGES[:7], 0.004, CPU)
    print("mesa_net passes with each ridge")
    for target, extreme in EXTREMES:
        op, text = target.split("@")
        spec = popcorn.KERNELS[op]._spec
        arguments = draw(spec, case := parse_case(spec, text), CPU)
        extreme(arguments)
        error = Problem(spec, arguments, case.grad).attempt(runner(spec, IMPLEMENTATIONS[op]["popcorn"]))
        print(f"{op} passes with {extreme.__name__}: {error:.2f} of the allowance", flush=True)


if __name__ == "__main__":
    main()
