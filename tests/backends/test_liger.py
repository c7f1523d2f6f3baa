"""The `liger` adapters, as far as a CPU can run them."""

import importlib.util
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from backends.interpreter import CPU, Suite, check, label, main, require
from backends.limits import H100, refusal, spec_of
from popcorn._registry import BACKENDS, IMPLEMENTATIONS, limit_facts, runner, unsupported
from popcorn.bench._cases.grid import template
from popcorn.bench._cases.inputs import draw
from popcorn.bench._grading.probes import probes
from support.processes import run_python

ADAPTERS = BACKENDS["liger"]._implementations if "liger" in BACKENDS else []
CUTE = [impl for impl in ADAPTERS if impl.form.startswith("cute")]


def patch():
    import triton.language as tl
    from liger_kernel.ops import dyt, fused_moe, kl_div
    from triton.runtime.interpreter import InterpreterBuilder

    def binary_op(self, *arguments):
        """The interpreter gives a comparison the type of its operands, which shows when a scalar one is broadcast."""
        result = untyped(self, *arguments)
        if result.data.dtype == bool:
            result.dtype = tl.int1
        return result

    def route_once(indices, experts):
        """Routing scans 1024 slots one at a time here, which takes seconds, and most probes draw the same indices."""
        key = (str(indices.tolist()), indices.dtype, experts)
        if key not in routings:
            routings[key] = route(indices, experts)
        return routings[key]

    routings = {}
    route, fused_moe.compute_routing_metadata = fused_moe.compute_routing_metadata, route_once
    untyped, InterpreterBuilder.binary_op = InterpreterBuilder.binary_op, binary_op
    # These two take the paths that they would take on a GPU.
    dyt.infer_device = kl_div.infer_device = lambda: "cuda"
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(multi_processor_count=2)


def extra(grader, case):
    """A whole first block of −∞."""
    vocab = {"cross_entropy": 50257, "selective_log_softmax": 2741, "grpo": 2741, "grpo_offpolicy": 2741}
    if grader.spec.name not in vocab:
        return []
    wide = probes(grader.spec, case.resized(vocab=vocab[grader.spec.name]), CPU)
    return [probe for probe in wide if probe.name == "masked values"]


SUITE = Suite(
    "liger",
    "liger_kernel",
    patch,
    sizes={
        "int8_int2_matmul": {"inner": 256},
        "swiglu_mlp": {"hidden": 8, "intermediate": 24, "rows": 11},
        "moe": {"experts": 3, "top_k": 2},
        "momoe": {"experts": 3, "top_k": 2},
        "multi_token_attention": {"kernel_size": 3},
        "neighborhood_attn": {"kernel_size": 3},
    },
    skips={label(impl): "the CuTe DSL has no interpreter" for impl in CUTE},
    faults={
        "group_norm": ["with shifted values"],  # its variance is E[x²] − E[x]²
        "neighborhood_attn": ["with negative scores values"],  # it rounds the scores to 16 bits
        "swiglu_mlp:tiled": ["fp32,grad,autocast"],  # not Liger's: this one needs bfloat16, which the interpreter lacks
    },
    extra=extra,
)


def test_kernels_match_the_reference_in_the_interpreter():
    check(SUITE, __file__)


def compiled(names):
    lines = run_python("-m", "backends.liger_compile", *names).splitlines()
    return {line.split()[0] for line in lines if " 0 kernels" not in line}


def test_kernels_that_are_launched_here_compile_for_hopper():
    """The interpreter takes arguments that the compiler refuses."""
    require(SUITE)
    names = {"grpo", "selective_log_softmax", "llama4_rope", "swiglu_mlp"}
    assert compiled(names) == names


@pytest.mark.skipif(not importlib.util.find_spec("cutlass"), reason="the CuTe DSL is not installed")
def test_cute_forms_compile_for_hopper():
    require(SUITE)
    names = {label(impl) for impl in CUTE} - {"linear_cross_entropy:cute_fused"}  # as slow as the rest together
    assert compiled(names) == names


@pytest.fixture
def dsl(monkeypatch):
    """Sets the version of the CuTe DSL that seems to be installed."""
    require(SUITE)
    from popcorn_liger._cute import _dsl

    return lambda *version: monkeypatch.setattr(_dsl, "_version", lambda distribution: version)


@pytest.mark.parametrize("version", [(), (4, 5, 2)], ids=["missing", "old"])
def test_cute_forms_say_how_to_get_the_dsl(dsl, version):
    dsl(*version)
    assert len(CUTE) > 10
    for impl in CUTE:
        assert 'pip install "nvidia-cutlass-dsl>=4.6"' in refusal(impl.op, impl.name), label(impl)


@pytest.mark.parametrize(
    ("name", "arch", "runs"),
    [("cute", "sm_80", False), ("cute", "gfx942", False), ("cute", "sm_100", True), ("cute_fused", "sm_100", False)],
)
def test_cute_forms_keep_to_their_architectures(dsl, name, arch, runs):
    dsl(4, 7, 1)
    spec = spec_of("linear_cross_entropy")
    facts = limit_facts(spec.facts(template(spec, {}, torch.bfloat16).resized(vocab=256)), replace(H100, arch=arch))
    assert (unsupported(spec, IMPLEMENTATIONS[spec.name][f"liger:{name}"], facts) is None) == runs


@pytest.mark.parametrize(
    ("op", "name", "fitting", "excess"),
    [
        ("rms_norm", "liger", {"hidden": 65536}, {"hidden": 65537}),
        ("sparsemax", "liger", {"options": {"dim": 0}, "rows": 65536}, {"rows": 65537}),
        ("group_norm", "liger", {"tokens": 2**19 - 1, "hidden": 4096}, {"tokens": 2**19}),
        ("grpo", "liger", {"response": 65535}, {"response": 65536}),
        ("rotary_embedding", "liger", {"options": {"interleaved": True}, "head_dim": 8, "pairs": 4}, {"pairs": 3}),
        ("embedding", "liger", {"seq": 2**19 - 1, "hidden": 4096}, {"seq": 2**19}),
        ("int8_int2_matmul", "liger", {"inner": 128}, {"inner": 64}),
        ("swiglu_mlp", "liger", {"hidden": 8, "intermediate": 8}, {"intermediate": 12}),
        ("moe", "liger", {}, {"dtype": torch.float32}),
        ("neighborhood_attn", "liger", {"head_dim": 8, "grad": False}, {"grad": True}),
        ("multi_token_attention", "liger", {"batch": 21845, "out_heads": 3}, {"batch": 21846}),
        ("softmax", "liger:cute", {"hidden": 32768}, {"hidden": 32776}),
        ("swiglu", "liger:cute", {"hidden": 4, "dtype": torch.float32}, {"dtype": torch.bfloat16}),
        ("layer_norm", "liger:cute", {"hidden": 16384, "grad": False}, {"grad": True}),
        ("kl_div", "liger:cute", {"vocab": 32768}, {"dtype": torch.float32}),
        ("rope", "liger:cute", {"head_dim": 16}, {"head_dim": 24}),
        ("linear_cross_entropy", "liger:cute_gemm", {"vocab": 512}, {"vocab": 520}),
    ],
)
def test_limits_refuse_what_a_kernel_cannot_launch(dsl, op, name, fitting, excess):
    dsl(4, 7, 1)
    assert refusal(op, name, **fitting) is None
    assert refusal(op, name, **fitting | excess)


@pytest.mark.parametrize("index", [-1, 9])
@pytest.mark.parametrize(
    ("op", "name"),
    [
        ("embedding", "indices"),
        ("moe", "expert_indices"),
        ("grpo", "input_ids"),
        ("grpo_offpolicy", "completion_ids"),
        ("selective_log_softmax", "input_ids"),
    ],
)
def test_an_index_out_of_range_never_reaches_a_kernel(op, name, index):
    require(SUITE)
    spec = spec_of(op)
    arguments = draw(spec, template(spec, spec.options[0], torch.float16).resized(vocab=9, experts=8), CPU)
    arguments[name].view(-1)[-1] = index
    with pytest.raises(RuntimeError, match=rf"{op}: {name} must lie in \[0, 9\)"):
        runner(spec, IMPLEMENTATIONS[op]["liger"])(*arguments.values())


def test_loading_the_plugin_imports_no_library():
    require(SUITE)
    code = "import sys, popcorn, popcorn_liger; print(*{'liger_kernel', 'cutlass', 'tvm_ffi'} & {*sys.modules})"
    assert run_python("-c", code) == "\n"


if __name__ == "__main__":
    main(SUITE)
