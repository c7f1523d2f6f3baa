"""A short causal filter for each channel, with states and packing. Without weights, it is `token_shift`.

A thread keeps a few channels and walks along the tokens with the filter's window in its registers, so it loads and
widens each token once.
"""

from popcorn.impls._conv_tl.backward import backward
from popcorn.impls._conv_tl.forward import forward
from popcorn.plugin import differentiable

convolve = differentiable(forward, backward)
