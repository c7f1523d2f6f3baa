"""Linear recurrences over a key_dim × value_dim state in Triton, with or without a decay and the delta rule.

    S′ = Diag(e^(g_t)) S_(t−1)        y_t = v_t − S′ᵀ k_t        S_t = S′ + β_t · k_t y_tᵀ        o_t = c · S_tᵀ q_t

Without the delta rule y is v and β is 1. Take a chunk of tokens with first state S. Let Q̃ and K̃ be its queries and
keys decayed from its start, K̂ its keys decayed to its end, and P and L the products c · q_t·k_j (j ≤ t) and
k_t·k_j (j < t) decayed from j to t. With β as a diagonal matrix,

    N = −L (I + β L)⁻¹        Y = (I + N β) (V − K̃ S)        O = c · Q̃ S + P β Y        S ← e^(Σg) S + K̂ᵀ β Y

`scores` finds P and N for all chunks at once, `carry` takes S and its gradient from chunk to chunk, and `gradients`
finds the rest for all chunks at once. `pieces` cuts long sequences, and `steps` goes token by token, for decoding.

The variants change the rows of a chunk:

- With several writes for each token, each write is a row. Only the first has the gate, and only the last the query.
- A second key p reads in place of k, before the gate. With a bonus, it is the queries that read before the gate.
- S_t = (Diag(e^(g_t)) + b_t p_tᵀ) S_(t−1) + k_t v_tᵀ has two rows for each token, which both read before their gate.
  The even one reads with p and writes that along b; the odd one reads with q and writes v along k. With M for the
  rows' decayed products, E for keeping the even rows, and V in the odd ones, their reads Z hold the outputs:

      C = M (I − E M)⁻¹        Z = Q̃ S + C (E Q̃ S + V)        Y = E Z + V        S ← e^(Σg) S + K̂ᵀ Y
"""

import torch

from popcorn._records.record import installed_version
from popcorn.impls.triton._backend import family
from popcorn.plugin import Rule

_KEYS_IN_REGISTERS = Rule("holds whole keys in registers, so takes key_dim up to 256", lambda key_dim: key_dim <= 256)
_PACKED_GRADIENTS = Rule(
    "converts pairs of bfloat16 with instructions of NVIDIA's, so has no gradient for them on AMD's GPUs",
    lambda arch, dtype, grad: not (arch.startswith("gfx") and dtype == torch.bfloat16 and grad),
)
_TENSOR_MEMORY = Rule(
    "needs a Triton after 3.6 for 16 bits on data-centre Blackwell, except to decode",
    lambda arch, dtype, seq, grad: (
        not (arch.startswith("sm_10") and dtype.itemsize == 2 and (grad or seq > 1))
        or not str(installed_version("triton")).startswith("3.6.")
    ),
)

add = family(__name__)
add("comba", "ops", _KEYS_IN_REGISTERS)
add("delta_rule", "ops", _KEYS_IN_REGISTERS)
add(
    "gated_delta_product",
    "ops",
    _KEYS_IN_REGISTERS,
    Rule(
        "keeps a token in one chunk, so takes num_householder up to 16", lambda num_householder: num_householder <= 16
    ),
)
add("gated_delta_rule", "ops", _KEYS_IN_REGISTERS)
add("gla", "ops", _KEYS_IN_REGISTERS, _PACKED_GRADIENTS, _TENSOR_MEMORY)
add("iplr_delta_rule", "ops", _KEYS_IN_REGISTERS)
add("kda", "ops", _KEYS_IN_REGISTERS, _PACKED_GRADIENTS, _TENSOR_MEMORY)
add("kda_gate", "kda_gate")
add("lightning_attn", "ops", _KEYS_IN_REGISTERS)
add("linear_attn", "linear_attn", _KEYS_IN_REGISTERS)
add(
    "mamba2_scan",
    "mamba2_scan",
    Rule("holds all of B in registers, so takes state_dim from 1 to 256", lambda state_dim: 0 < state_dim <= 256),
)
add("retention", "ops", _KEYS_IN_REGISTERS)
add("rwkv6", "ops", _KEYS_IN_REGISTERS, _PACKED_GRADIENTS, _TENSOR_MEMORY)
add("rwkv7", "ops", _KEYS_IN_REGISTERS, _PACKED_GRADIENTS, _TENSOR_MEMORY)
add(
    "selective_scan",
    "selective_scan",
    Rule("holds a channel's state in one warp, so takes state_size up to 256", lambda state_size: state_size <= 256),
)
add("simple_gla", "ops", _KEYS_IN_REGISTERS)
add(
    "solve_tril",
    "solve_tril",
    Rule("holds a chunk in registers, so takes block_dim up to 64", lambda block_dim: block_dim <= 64),
)
