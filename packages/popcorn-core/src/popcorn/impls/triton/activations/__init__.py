"""Pointwise activations, and the softmax and its relatives."""

from popcorn.impls.triton._backend import family
from popcorn.plugin import Rule

_HIDDEN = Rule("indexes a row in 32 bits, so takes widths up to 2**30", lambda hidden: hidden <= 2**30)
_SPLIT = Rule(
    "is for wide rows, so takes widths from 16392 to 524288 that are divisible by 8",
    lambda hidden: 16384 < hidden <= 524288 and not hidden % 8,
)

add = family(__name__)
add("bias_gelu", "bias_gelu")
add("geglu", "elementwise")
add("gelu", "elementwise")
add("glu_backward", "glu_backward")
add("log_sigmoid", "elementwise")
add("logsumexp", "logsumexp", _HIDDEN)
add("sigmoid", "elementwise")
add("softmax", "softmax", _HIDDEN)
add("softmax", "split_softmax", _SPLIT, form="split")
add("sparsemax", "sparsemax", _HIDDEN)
add("sqrelu", "elementwise")
add("swiglu", "elementwise")
add("swish", "elementwise")
