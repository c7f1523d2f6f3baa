"""Test-time training: a linear layer W that takes a gradient step after each block of tokens.

    x_j = Wᵀ k_j + z        u_j = the error of N(x_j), taken back through N
    y_t = a_t Wᵀ q_t + b_t Pᵀ q_t + z + Σ_j M_tj (q_t·k_j) u_j
    W ← a_last W + b_last P + Σ_j M_(last,j) k_j u_jᵀ        P ← e P + Σ_j d_j k_j u_jᵀ

A layer has either a bias z, which is the row of W for a feature of 1, or a momentum P. Its own file turns its rates
into the shares M, a, b, d and e, and their gradients back. u is not linear in W, so `sweeps` goes block by block. All
that can wait is left to `readout` and `gradients`, which take all blocks at once.
"""

from popcorn.impls.triton._backend import family
from popcorn.plugin import Rule

_STATE = Rule("holds a head's state in registers, so takes head_dim up to 128", lambda head_dim: head_dim <= 128)

add = family(__name__)
add(
    "titans_linear",
    "titans",
    _STATE,
    Rule("holds a chunk in registers, so takes chunk_size up to 64", lambda chunk_size: chunk_size <= 64),
)
add(
    "ttt",
    "ttt",
    _STATE,
    Rule(
        "holds a block in registers, so takes mini_batch_size up to 64", lambda mini_batch_size: mini_batch_size <= 64
    ),
)
