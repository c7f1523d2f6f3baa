"""A decoding step. Each kernel takes microseconds, so it may start before the one ahead of it has ended."""

from popcorn.impls.triton._backend import family
from popcorn.plugin import Rule

_FORWARD = Rule("has no backward pass", lambda grad: not grad)
_FEW_ROWS = Rule("takes at most 64 rows", lambda rows: rows <= 64)
_INPUTS = Rule("needs a hidden size", lambda hidden: hidden > 0)

add = family(__name__)
add(
    "rms_norm_projections",
    "products",
    _FORWARD,
    _FEW_ROWS,
    _INPUTS,
    Rule(
        "needs a bias for every weight or for none",
        lambda bias, second_weight, second_bias, third_weight, third_bias: (
            (second_bias, third_bias) == (bias and second_weight, bias and third_weight)
        ),
    ),
)
add("rms_norm_glu", "products", _FORWARD, _FEW_ROWS, _INPUTS)
add("linear_add", "products", _FORWARD, _FEW_ROWS, _INPUTS)
add(
    "moe",
    "experts",
    _FORWARD,
    Rule("reads an expert once for each token, so takes at most 8", lambda tokens: tokens <= 8),
    Rule("takes at most 16 experts for a token", lambda top_k: top_k <= 16),
    Rule("needs both widths", lambda hidden, intermediate: hidden > 0 and intermediate > 0),
    form="decoding",
)
add("rope_cache_update", "caches", Rule("takes heads of 1 to 1024 channels", lambda head_dim: 0 < head_dim <= 1024))
add("causal_conv1d_update", "states", Rule("takes at most 16 taps", lambda kernel_size: kernel_size <= 16))
add(
    "gated_delta_rule_update",
    "states",
    Rule("takes keys of 1 to 512 channels", lambda key_dim: 0 < key_dim <= 512),
    Rule("normalizes up to 2048 channels", lambda gate, value_dim: gate is None or value_dim <= 2048),
)
add("sample", "sampling", Rule("takes at most 2³⁰ tokens", lambda vocab: vocab <= 2**30))
