"""Test-time training: a linear layer W that takes a gradient step after each block of tokens.

A layer has either a bias z, which is the row of W for a feature of 1, or a momentum P. Take a span of a few blocks
that starts from that layer. With s the last token of the block before t's,

    y_t = a_t Wᵀ q_t + b_t Pᵀ q_t + Σ_j M_tj (q_t·k_j) u_j        x_t = a_s Wᵀ k_t + b_s Pᵀ k_t + Σ_j M_sj (k_t·k_j) u_j
    W ← a_last W + b_last P + Σ_j M_(last,j) k_j u_jᵀ             P ← e P + Σ_j d_j k_j u_jᵀ

The shares M, a, b, d and e follow from the op's rates. u_t is the error of N(x_t), taken back through N. It is not
linear in x_t, so `sweeps` finds it, and the gradient of x, block by block. All else is linear attention, which
`readout` and `gradients` take for all spans at once.
"""

import torch

from popcorn.impls.triton._backend import family
from popcorn.plugin import Rule


def _fits(size: int, dtype: torch.dtype) -> bool:
    return size <= (64 if dtype == torch.bfloat16 else 32)


_STATE = Rule("holds a head's state in registers, so takes head_dim up to 128", lambda head_dim: head_dim <= 128)
_TENSOR_MEMORY = Rule(
    "would outgrow the tensor memory of data-centre Blackwell, so takes head_dim up to 64 there",
    lambda arch, head_dim: not arch.startswith("sm_10") or head_dim <= 64,
)
_TWO_STATES = Rule(
    "would outgrow the tensor memory of data-centre Blackwell, so has no gradient there, and takes no bfloat16",
    lambda arch, dtype, grad: not (arch.startswith("sm_10") and (grad or dtype == torch.bfloat16)),
)
_BLOCK = "holds a block in shared memory, so takes {} up to 64 in bfloat16, and otherwise up to 32"
_CHUNK = Rule(_BLOCK.format("chunk_size"), lambda chunk_size, dtype: _fits(chunk_size, dtype))
_MINI_BATCH = Rule(_BLOCK.format("mini_batch_size"), lambda mini_batch_size, dtype: _fits(mini_batch_size, dtype))

add = family(__name__)
add("titans_linear", "titans", _STATE, _TENSOR_MEMORY, _TWO_STATES, _CHUNK)
add("ttt", "ttt", _STATE, _TENSOR_MEMORY, _MINI_BATCH)
