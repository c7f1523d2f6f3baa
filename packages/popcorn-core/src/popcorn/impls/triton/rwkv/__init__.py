"""The pointwise layers of RWKV-7."""

from popcorn.impls.triton._backend import family
from popcorn.plugin import Rule

add = family(__name__)
add("rwkv7_addcmul", "addcmul")
add("rwkv7_channel_mixing", "channel_mixing")
add(
    "rwkv7_gate_output",
    "gate_output",
    Rule("holds a head in registers, so takes head_dim up to 8192", lambda head_dim: head_dim <= 8192),
)
add("rwkv7_k_update", "k_update")
