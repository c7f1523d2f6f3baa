"""Attention over memories that sum up the past: slots, moments, or a tree of sums.

What a token writes does not depend on the memory. So all chunks find their sums at once, a light pass adds those up,
and all chunks read at once: even one sequence with few heads fills the GPU. Oja's rule is the exception. It reads its
memory as slots are read, but writes by the delta rule.
"""

import torch

from popcorn._records.record import installed_version
from popcorn.impls.triton._backend import family
from popcorn.plugin import Rule

_SLOTS = Rule("holds a token's slots in registers, so takes up to 128 slots", lambda slots: slots <= 128)
_KEYS = Rule("holds whole keys in registers, so takes key_dim up to 128", lambda key_dim: key_dim <= 128)
_VALUES = Rule("holds whole values in registers, so takes value_dim up to 256", lambda value_dim: value_dim <= 256)
_ROOMY = Rule(
    "needs the shared memory of Hopper or data-centre Blackwell for key_dim above 64 or value_dim above 128",
    lambda arch, key_dim, value_dim: (
        (key_dim <= 64 and value_dim <= 128) or not arch.startswith(("sm_7", "sm_8", "sm_12", "gfx"))
    ),
)
_CHANNEL_GATES = (
    Rule(
        "converts pairs of bfloat16 with instructions of NVIDIA's, so takes no bfloat16 on AMD's GPUs",
        lambda arch, dtype: not (arch.startswith("gfx") and dtype == torch.bfloat16),
    ),
    Rule(
        "needs a Triton after 3.6 for 16 bits on data-centre Blackwell",
        lambda arch, dtype: (
            not (arch.startswith("sm_10") and dtype.itemsize == 2 and str(installed_version("triton"))[:4] == "3.6.")
        ),
    ),
)

add = family(__name__)
add("abc", "abc", _SLOTS, *_CHANNEL_GATES)
add("based", "polynomial", _KEYS, _VALUES, _ROOMY)
add("gated_oja_rule", "oja", _VALUES, *_CHANNEL_GATES)
add("gsa", "gsa", _SLOTS, *_CHANNEL_GATES)
add("log_linear_attn", "log_linear", _KEYS)
add("rebased", "polynomial", _KEYS, _VALUES, _ROOMY)
