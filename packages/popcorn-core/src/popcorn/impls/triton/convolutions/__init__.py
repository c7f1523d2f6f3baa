"""A short causal filter for each channel, with states and packing. Without weights, it is `token_shift`.

A thread keeps a few channels and walks along the tokens with the filter's window in its registers, so it loads and
widens each token once.
"""

from popcorn.impls.triton._backend import family
from popcorn.plugin import Rule

_SHORT_FILTER = Rule(
    "holds the filter's window in registers, so takes up to 16 taps", lambda kernel_size: kernel_size <= 16
)

add = family(__name__)
add("causal_conv1d", "ops", _SHORT_FILTER)
add("causal_conv1d_step", "ops", _SHORT_FILTER)
add("token_shift", "ops")
