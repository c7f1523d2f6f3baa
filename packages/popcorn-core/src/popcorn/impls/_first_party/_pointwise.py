from popcorn.impls._first_party._backend import add
from popcorn.plugin import Rule

_SHORT_FILTER = Rule(
    "holds the filter's window in registers, so takes up to 16 taps", lambda kernel_size: kernel_size <= 16
)

add("bias_gelu")
add("causal_conv1d", _SHORT_FILTER)
add("causal_conv1d_step", _SHORT_FILTER)
add("embedding")
add("geglu")
add("gelu")
add("kda_gate")
add("llama4_rope")
add("log_sigmoid")
add("qwen2vl_mrope")
add("rope")
add("rotary_embedding")
add("rwkv7_addcmul")
add("rwkv7_k_update")
add("sigmoid")
add("sqrelu")
add("swiglu")
add("swish")
add("token_shift")
