"""MesaNet: ridge regression on the keys and values so far, a chunk of tokens at a time.

With the statistics A and B at a chunk's start, γ_t the decay since then, and W_tj = β_j times the decay from j to t,

    M_t = γ_t A + Σ_j W_tj k_j k_jᵀ + Diag(λ)        x_t = M_t⁻¹ q_t        o_t = γ_t Bᵀ x_t + Σ_j W_tj (k_j·x_t) v_j

Multiplying every M_t by a vector takes three products for the whole chunk, so `solve` uses conjugate gradients. One
more solve gives y_t, the gradient of q_t, and that of M_t is −y_t x_tᵀ. `statistics` carries A and B, or their
gradients, from chunk to chunk, and `gradients` finds the rest for all chunks at once.

`solve` has 16-bit operands. `precise` replaces it for float32 inputs, and where `condition` finds 16 bits too few.
"""

from popcorn._records.record import installed_version
from popcorn.impls.triton._backend import family
from popcorn.plugin import Rule

add = family(__name__)
add(
    "mesa_net",
    "mesa_net",
    Rule("holds a chunk's systems in registers, so takes key_dim up to 128", lambda key_dim: key_dim <= 128),
    Rule(
        "needs a Triton after 3.6 for 16-bit gradients on data-centre Blackwell",
        lambda arch, dtype, grad: (
            not (arch.startswith("sm_10") and dtype.itemsize == 2 and grad)
            or not str(installed_version("triton")).startswith("3.6.")
        ),
    ),
)
