from popcorn.impls._first_party._backend import add
from popcorn.plugin import Rule

add("add_rms_norm")
add("dyt")
add("group_norm")
add("l2_norm")
add("layer_norm")
add("layer_norm_gated")
add("poly_norm")
add("rms_norm")
add("rms_norm_gated")
add(
    "rwkv7_gate_output",
    Rule("holds a head in registers, so takes head_dim up to 8192", lambda head_dim: head_dim <= 8192),
)

add("group_norm_linear")
add("layer_norm_linear")
add("layer_norm_swish_linear")
add("rms_norm_linear")
add("rms_norm_swish_linear")
