from popcorn.impls._first_party._backend import add
from popcorn.plugin import Rule

_KEYS_IN_REGISTERS = Rule("holds whole keys in registers, so takes key_dim up to 256", lambda key_dim: key_dim <= 256)

for _op in ("delta_rule", "gated_delta_rule", "gla", "kda", "lightning_attn", "retention", "simple_gla"):
    add(_op, _KEYS_IN_REGISTERS)
add(
    "linear_attn",
    _KEYS_IN_REGISTERS,
    Rule("has no denominator, so needs normalize=False", lambda normalize: not normalize),
)
add(
    "mamba2_scan",
    Rule("holds all of B in registers, so takes state_dim from 1 to 256", lambda state_dim: 0 < state_dim <= 256),
)
add(
    "selective_scan",
    Rule("holds a channel's state in one warp, so takes state_size up to 256", lambda state_size: state_size <= 256),
)
add("solve_tril", Rule("holds a chunk in registers, so takes block_dim up to 64", lambda block_dim: block_dim <= 64))
