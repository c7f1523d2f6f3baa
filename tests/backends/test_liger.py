"""The `liger` adapters, as far as a CPU can run them."""

from types import SimpleNamespace

import torch

from backends.interpreter import CPU, Suite, check, main
from popcorn._registry import BACKENDS
from popcorn.bench._probes import probes

IMPLEMENTATIONS = BACKENDS["liger"]._implementations if "liger" in BACKENDS else []
CUTE = [impl for impl in IMPLEMENTATIONS if impl.form.startswith("cute")]


def patch():
    import triton.language as tl
    from liger_kernel.ops import dyt, kl_div
    from triton.runtime.interpreter import InterpreterBuilder

    def binary_op(self, *arguments):
        """The interpreter gives a comparison the type of its operands, which shows when a scalar one is broadcast."""
        result = untyped(self, *arguments)
        if result.data.dtype == bool:
            result.dtype = tl.int1
        return result

    untyped, InterpreterBuilder.binary_op = InterpreterBuilder.binary_op, binary_op
    # These two take the paths that they would take on a GPU.
    dyt.infer_device = kl_div.infer_device = lambda: "cuda"
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(multi_processor_count=2)


def extra(examiner, case):
    """A whole first block of −∞."""
    vocab = {"cross_entropy": 50257, "selective_log_softmax": 2741, "grpo": 2741, "grpo_offpolicy": 2741}
    if examiner.spec.name not in vocab:
        return []
    wide = probes(examiner.spec, case.resized(vocab=vocab[examiner.spec.name]), CPU)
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
    skips={f"{impl.op}:{impl.form}": "the CuTe DSL has no interpreter" for impl in CUTE},
    extra=extra,
)


def test_kernels_match_the_reference_in_the_interpreter():
    check(SUITE, __file__)


if __name__ == "__main__":
    main(SUITE)
