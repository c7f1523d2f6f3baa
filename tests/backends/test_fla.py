"""The `fla` adapters, as far as a CPU can run them."""

import pytest

from backends.interpreter import CPU, Suite, check, main
from backends.limits import refusal
from popcorn.bench._probes import probes


def patch():
    import triton.language as tl
    from fla.ops.common import chunk_delta_h

    class Counter(int):
        """Compiled, a loop's counter is a tensor; interpreted, it is an int."""

        def to(self, dtype):
            return tl.full((), int(self), dtype)

    chunk_delta_h.range = lambda *bounds: map(Counter, range(*bounds))


def extra(examiner, case):
    if examiner.spec.name != "cross_entropy":
        return []
    wide = probes(examiner.spec, case.resized(vocab=50257), CPU)  # a whole first block of −∞
    return [probe for probe in wide if probe.name == "masked values"]


SUITE = Suite("fla", "fla", patch, extra=extra)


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
