"""The `fla` adapters, as far as a CPU can run them."""

import sys

import pytest

from backends.fla_on_hopper import import_as_on_hopper
from backends.interpreter import CPU, Suite, check, main
from backends.limits import refusal
from backends.strictness import be_strict, counting_range
from popcorn.bench._probes import probes


def patch():
    import triton.language as tl

    be_strict()
    import_as_on_hopper()
    for name, module in sys.modules.copy().items():
        if name.startswith("fla."):
            module.range = counting_range
            if getattr(module, "gather", None) is tl.gather:  # taken before the interpreter could replace it
                module.gather = lambda *args, **kwargs: tl.gather(*args, **kwargs)
    softplus = sys.modules["fla.ops.utils.softplus"]
    softplus.softplus_nv = softplus.softplus_triton  # the first is inline assembly


def extra(examiner, case):
    if examiner.spec.name != "cross_entropy":
        return []
    wide = probes(examiner.spec, case.resized(vocab=50257), CPU)  # a whole first block of −∞
    return [probe for probe in wide if probe.name == "masked values"]


SIZES = {"nsa": {"batch": 1, "seq": 3, "q_heads": 16, "head_dim": 16, "block_size": 16, "block_count": 3}}
FAULTS = {"mesa_net": ["q+v=fp32"]}  # it rounds q and k to float16
SUITE = Suite("fla", "fla", patch, SIZES, faults=FAULTS, extra=extra)


def test_kernels_match_the_reference_in_the_interpreter():
    check(SUITE, __file__)


@pytest.mark.parametrize(
    ("op", "name", "fitting", "excess"),
    [
        ("layer_norm", "fla", {"hidden": 32768}, {"hidden": 32769}),
        ("attn", "fla", {"batch": 10922, "q_heads": 6}, {"batch": 10923}),
        ("attn", "fla", {"seq": 8, "kv_seq": 8}, {"kv_seq": 9}),
        ("gated_delta_rule", "fla:chunk", {"key_dim": 64, "value_dim": 64, "v_heads": 6}, {"batch": 10923}),
        ("gated_delta_rule", "fla:recurrent", {"grad": False}, {"grad": True}),
    ],
)
def test_limits_refuse_what_a_kernel_cannot_launch(op, name, fitting, excess):
    assert refusal(op, name, **fitting) is None
    assert refusal(op, name, **fitting | excess)


if __name__ == "__main__":
    main(SUITE)
