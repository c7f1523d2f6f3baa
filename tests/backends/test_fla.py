"""The `fla` adapters, as far as a CPU can run them."""

import sys
from dataclasses import replace

import pytest
import torch

from backends import fla_on_hopper
from backends.interpreter import CPU, Suite, check, label, main, require, results_of, small_case
from backends.limits import refusal
from backends.strictness import add_bfloat16, be_strict, counting_range
from popcorn._registry import BACKENDS
from popcorn.bench._cases.grid import template
from popcorn.bench._cases.inputs import draw
from popcorn.bench._cases.text import parse_case
from popcorn.bench._grading.probes import Probe, probes

TWO_CHUNKS = {"batch": 1, "seq": 70}
SIZES = dict.fromkeys(["simple_gla:chunk", "simple_gla:fused_chunk", "gated_delta_product:chunk"], TWO_CHUNKS)
SIZES |= dict.fromkeys(["log_linear_attn", "causal_conv1d", "solve_tril"], TWO_CHUNKS)
SIZES |= {"nsa": {"batch": 1, "seq": 3, "q_heads": 16, "head_dim": 16, "block_size": 16, "block_count": 3}}

# Strides, gradients and autocast are handled in shared code, so a quick run probes one adapter for each way through it.
USAGE = ("views one element", "a transposed upstream", "a second backward", "autocast", "all ignored")
PROBED = {"swiglu", "sigmoid", "add_rms_norm", "layer_norm_swish_linear", "linear_cross_entropy", "linear_kl_div"}
PROBED |= {"grpo", "causal_conv1d_step", "rwkv7_channel_mixing", "retention:fused_chunk", "hgrn:recurrent"}
PACKED_STATE = {"initial_state": True, "output_final_state": True, "cu_seqlens": True}


def patch():
    import triton.language as tl

    be_strict()
    add_bfloat16()
    fla_on_hopper.import_as_on_hopper()
    for name, module in sys.modules.copy().items():
        if name.startswith("fla."):
            module.range = counting_range
            if getattr(module, "gather", None) is tl.gather:  # taken before the interpreter could replace it
                module.gather = lambda *args, **kwargs: tl.gather(*args, **kwargs)
    softplus = sys.modules["fla.ops.utils.softplus"]
    softplus.softplus_nv = softplus.softplus_triton  # the first is inline assembly


def cancelling_first_token(spec):
    """q̃ · k + 1 is 2⁻¹⁴, which is lost if the score is rounded to float16 first."""
    case = parse_case(spec, "batch=1,seq=16,heads=1,head_dim=16,mini_batch_size=16,b+eta+k+q+v+w=fp16")
    arguments = draw(spec, case, CPU)
    for name, first in ("q", -4), ("k", 1):
        arguments[name][0, 0, 0] = torch.tensor([first, 2**-6, *[0] * 14])

    def run(fn):
        found, expected = (f(*arguments.values())[0, 0] for f in (fn, spec.reference))
        torch.testing.assert_close(found, expected, atol=0.05, rtol=0)
        return 0.0

    return Probe("a first token that cancels", case, run)


def extra(grader, case):
    spec, name = grader.spec, label(grader.impl)
    if spec.name == "ttt":
        return [cancelling_first_token(spec)]
    wanted = USAGE if name in PROBED else ()
    if name == "cross_entropy":  # a whole first block of −∞
        case, wanted = case.resized(vocab=50257), ("masked",)
    elif name == "token_shift":  # the adapter fills in the states of empty sequences
        case = replace(small_case(spec, template(spec, PACKED_STATE, torch.float32), {"boundaries": 5}), grad=True)
        wanted = ("empty segments",)
    elif name == "delta_rule:recurrent":  # a state that had to be copied still gets its gradient
        case = replace(small_case(spec, template(spec, PACKED_STATE, torch.float32), {"seq": 2}), grad=True)
        wanted = ("views one element",)
    return [probe for probe in probes(spec, case, CPU) if probe.name.startswith(wanted)]


# What a thorough run finds in FLA itself. Wall attention clamps its exponents, and MesaNet rounds a state to bfloat16.
FAULTS = {"wall_attn": ["strong decay", "sudden decay"], "mesa_net": ["tiny", "strong decay", "empty segments"]}
FAULTS |= {"mamba2_scan:fused_chunk": ["gradient of A is off"]}  # a sum of the decays' gradients, which cancel
FAULTS |= {"abc": ["large values", "shifted values"]}  # its normalizers share one maximum for each tile
SUITE = Suite("fla", "fla", patch, SIZES, faults=FAULTS, extra=extra, quick=())


def test_kernels_match_the_reference_in_the_interpreter():
    check(SUITE, __file__)


def test_launches_fit_the_grid_at_the_largest_accepted_sizes():
    require(SUITE)
    results = results_of(fla_on_hopper.__file__, "grids")
    assert [fault for result in results for fault in result["faults"]] == []
    assert len(results) == len(BACKENDS["fla"]._implementations)


@pytest.mark.parametrize(
    ("op", "name", "fitting", "excess"),
    [
        ("layer_norm", "fla", {"hidden": 32768}, {"hidden": 32769}),
        ("attn", "fla", {"batch": 10922, "q_heads": 6}, {"batch": 10923}),
        ("attn", "fla", {"seq": 8, "kv_seq": 8}, {"kv_seq": 9}),
        ("attn", "fla:decode", {"grad": False, "kv_seq": 8}, {"seq": 2}),
        ("gated_delta_rule", "fla:chunk", {"key_dim": 64, "value_dim": 64, "v_heads": 6}, {"batch": 10923}),
        ("gated_delta_rule", "fla:recurrent", {"grad": False}, {"grad": True}),
        ("delta_rule", "fla:chunk", {"key_dim": 256, "value_dim": 64}, {"key_dim": 258}),
        ("delta_rule", "fla:chunk", {"key_dim": 64, "value_dim": 64}, {"dtype": torch.float32}),
        ("gla", "fla:chunk", {"key_dim": 16, "value_dim": 16}, {"value_dim": 8}),
        ("log_linear_attn", "fla:chunk", {"key_dim": 64, "value_dim": 64}, {"value_dim": 48}),
        ("nsa_compression", "fla", {"q_heads": 16, "head_dim": 64, "value_dim": 64}, {"kv_seq": 2}),
    ],
)
def test_limits_refuse_what_a_kernel_cannot_launch(op, name, fitting, excess):
    assert refusal(op, name, **fitting) is None
    assert refusal(op, name, **fitting | excess)


if __name__ == "__main__":
    main(SUITE)
