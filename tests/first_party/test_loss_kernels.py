import pytest

from first_party.without_gpu import run
from support.processes import run_python

ROWS = ["cross_entropy", "grpo", "grpo_offpolicy", "logsumexp", "selective_log_softmax", "softmax", "sparsemax"]
OPS = [*ROWS, "jsd", "kl_div", "tvd", "linear_cross_entropy", "linear_jsd", "linear_kl_div", "linear_log_probs"]
EVERY_OPTION = "softcap=2.0, label_smoothing=0.1, z_loss=0.1"
PAIR = "teacher_hidden=5, student+teacher+student_weight+teacher_weight=fp32"

# The interpreter stands for two multiprocessors, so up to four wide rows are cut into pieces, and more are not.
WIDE = [
    f"cross_entropy@tokens=2, vocab=70001, logits=fp32, labels=int64, {EVERY_OPTION}, grad",
    "cross_entropy@tokens=5, vocab=70001, logits=fp16, labels=int32, reduction=none, grad",
    "grpo@batch=1, response=2, vocab=70001, logits+ref_logp+advantages=fp32, input_ids=int64, grad",
    "logsumexp@batch=1, seq=2, hidden=70001, x=fp32, scale=-0.5, grad",
    "softmax@rows=2, hidden=70001, x=fp32, grad",
    "softmax@rows=3, hidden=40003, x=fp16, grad",
    "softmax:split@rows=2, hidden=16400, x=fp16, grad",
    "sparsemax@rows=2, hidden=40003, x=fp32, grad",
    "jsd@tokens=3, vocab=20001, log_p+log_q=fp32, grad",
    "linear_cross_entropy@tokens=3, hidden=5, vocab=40003, x+weight=fp32, labels=int64, grad",
    "linear_log_probs@tokens=3, hidden=5, vocab=40003, x+weight=fp16, labels=int32, detach_entropy=True, grad",
    f"linear_jsd@tokens=2, hidden=3, vocab=20001, {PAIR}, temperature=2.0, grad",
]
# With one class the label is certain, and the z-loss alone is left of the loss and its gradient.
CERTAIN = "cross_entropy@tokens=64, vocab=1, logits=fp32, labels=int64, label_smoothing=0.1, z_loss=0.0001, grad"
LINEAR = "linear_cross_entropy@tokens=131, hidden=5, vocab=11, labels=int64"
LOG_PROBS = "linear_log_probs@tokens=131, hidden=5, vocab=11, labels=int64, temperature=0.7"
CHUNKED = [
    f"{LINEAR}, x+weight+bias=fp16, grad",
    f"{LINEAR}, x+weight+bias=fp32, reduction=none, grad",
    f"{LINEAR}, x=fp16, weight+bias=fp32, reduction=none, grad",
    f"{LOG_PROBS}, x+weight+bias=fp32, softcap=2.0, grad",
    f"{LOG_PROBS}, x+weight=fp16, detach_entropy=True, grad",
    f"linear_jsd@tokens=131, hidden=3, vocab=11, {PAIR}, beta=0.0, grad",
]
IN_SMALL_CHUNKS = """
from first_party import without_gpu
from popcorn.impls.triton.losses import linear_loss
linear_loss._LOGIT_BYTES = 1
without_gpu.main()
"""
FROM_THE_PRODUCT = """
from first_party import without_gpu
from popcorn.impls.triton.losses import linear_log_probs, linear_powers
linear_powers._GROUP = linear_powers._GROUP.value  # the interpreter has no int % constexpr
linear_log_probs.supports_powers = lambda x, dtype: x.numel() and not x.shape[1] % 8
without_gpu.REPEATING += ("autocast",)
without_gpu.main()
"""


def test_kernels_pass_in_the_interpreter():
    run("interpret", *OPS, *WIDE, CERTAIN)


def test_linear_losses_add_up_their_chunks():
    pytest.importorskip("triton")
    printed = run_python("-c", IN_SMALL_CHUNKS, "interpret", *CHUNKED, TRITON_INTERPRET="1")
    assert printed.count(": 1 done") == len(CHUNKED)


def test_log_probs_from_the_product_pass_in_float32():
    """The interpreter has no bfloat16, and float32 has the same range."""
    pytest.importorskip("triton")
    case = "linear_log_probs@tokens=5, hidden=8, vocab=300, x+weight+bias=fp32, labels=int64, temperature=0.7"
    arguments = "interpret", "--thorough", f"{case}, detach_entropy=True, grad"
    assert " done" in run_python("-c", FROM_THE_PRODUCT, *arguments, TRITON_INTERPRET="1")


def test_kernels_compile_for_hopper():
    one_of_each = ["cross_entropy", "grpo_offpolicy", "jsd", "linear_log_probs", "logsumexp", "softmax", "sparsemax"]
    run("compile", *one_of_each, *(case for case in WIDE if case.startswith(("linear", "softmax@rows=2"))))
