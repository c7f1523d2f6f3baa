"""MesaNet: a memory that is the best linear map from the keys so far to their values."""

from typing import Annotated

import torch
from torch import Tensor

from popcorn._ops._common import LOG_GATE, MODERATE, NORMAL, RATE, UNIT, positive, wide
from popcorn._ops._recurrence import PACKING, STATES, Offsets, outer, read, scan, starting_state
from popcorn._ops._shapes import sequences
from popcorn.spec import Float, MixedFloat, Rule, Tries, Values
from popcorn.spec._contract import declare

_GUARD = 1e-5  # added to every denominator of the decoding step


def _gram(z: Tensor) -> Tensor:
    product = z @ z.mT / z.shape[-1]
    return (product + product.mT) / 2


def _statistics(z: Tensor) -> Tensor:
    keys, values = z.chunk(2, -1)
    return torch.cat([_gram(keys), values], -1)


_RIDGE = Values("is positive", lambda z: 0.25 + 0.75 * z.sigmoid())
_GRAM = Values("is symmetric positive semi-definite", _gram)
_STATISTICS = Values("has a symmetric positive semi-definite left half", _statistics)
_SLOW_GATE = Values(LOG_GATE.about, lambda z: (0.95 + 0.04 * z.sigmoid()).log(), LOG_GATE.hazards)

Ridge = MixedFloat[Tensor, "heads key_dim", _RIDGE]


@declare(
    requires=[positive("key_dim"), *PACKING],
    derived=STATES,
    shapes=sequences(
        {"heads": 4, "key_dim": 64}, {"heads": 8, "key_dim": 128}, lengths=[(1, 1), (64, 1), (2, 64), (1, 2048)]
    ),
    options=[{"g": torch.float32}, {"g": torch.float32, "initial_state": torch.float32, "output_final_state": True}],
    flops=lambda batch, seq, heads, key_dim: batch * seq * heads * key_dim**2 * (8 + 2 * key_dim / 3),
)
def mesa_net(
    q: Float[Tensor, "batch seq heads key_dim", MODERATE],
    k: Float[Tensor, "batch seq heads key_dim", Values("", UNIT.draw, {"long keys": lambda z: z})],
    v: Float[Tensor, "batch seq heads key_dim", MODERATE],
    g: MixedFloat[Tensor, "batch seq heads", LOG_GATE],
    beta: MixedFloat[Tensor, "batch seq heads", RATE],
    lamb: Ridge,
    initial_state: MixedFloat[Tensor, "states heads key_dim 2*key_dim", _STATISTICS] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Offsets | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Answers each query by ridge regression on the decayed keys and values up to it.

        A_t = e^(g_t) · A_(t−1) + β_t · k_t k_tᵀ        B_t = e^(g_t) · B_(t−1) + β_t · k_t v_tᵀ
        o_t = B_tᵀ (A_t + Diag(λ))⁻¹ q_t

    λ is the head's row of `lamb`. The system is solved exactly, and q is not scaled. Returns o with the shape and
    dtype of q; with `output_final_state`, (o, S). S is float32 [states, heads, key_dim, 2 · key_dim] and holds A and
    B side by side: `S.chunk(2, -1)` gives the two states of `mesa_net_decode`.

    Source: MesaNet, https://arxiv.org/abs/2506.05233
    """
    queries = wide(q)
    ridge = torch.diag_embed(lamb.to(queries.dtype))

    def step(S: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        S = g.exp()[..., None, None] * S + outer(beta[..., None] * k, torch.cat([k, v], -1))
        A, B = S.chunk(2, -1)
        x = torch.linalg.solve_ex(A + ridge, q[..., None]).result  # `solve` would wait for the GPU to report errors
        return S, read(B, x[..., 0])

    heads, width = q.shape[2:]
    state = starting_state(initial_state, queries, cu_seqlens, heads, width, 2 * width)
    o, state = scan(step, state, [x.to(queries.dtype) for x in (queries, k, v, g, beta)], cu_seqlens)
    return (o.to(q.dtype), state) if output_final_state else o.to(q.dtype)


@declare(
    requires=[Rule("max_cg_iterations must not be negative", lambda max_cg_iterations: max_cg_iterations >= 0)],
    shapes=[
        {"batch": (1, 16, 256), "heads": 4, "key_dim": 64, "value_dim": 64},
        {"batch": (1, 16, 256), "heads": 16, "key_dim": 128, "value_dim": 128},
    ],
    options=[{"g": torch.float32, "prev_h_kk": torch.float32, "prev_h_kv": torch.float32}],
    flops=lambda batch, heads, key_dim, value_dim, max_cg_iterations: (
        2 * batch * heads * key_dim * ((max_cg_iterations + 2) * key_dim + 2 * value_dim)
    ),
)
def mesa_net_decode(
    q: Float[Tensor, "batch heads key_dim", MODERATE],
    k: Float[Tensor, "batch heads key_dim", UNIT],
    v: Float[Tensor, "batch heads value_dim", MODERATE],
    g: MixedFloat[Tensor, "batch heads", _SLOW_GATE],
    lamb: Ridge,
    beta: MixedFloat[Tensor, "batch heads", RATE],
    prev_h_kk: MixedFloat[Tensor, "batch heads key_dim key_dim", _GRAM],
    prev_h_kv: MixedFloat[Tensor, "batch heads key_dim value_dim", NORMAL],
    max_cg_iterations: Annotated[int, Tries(3, 0)] = 30,
) -> tuple[Tensor, Tensor, Tensor]:
    """One token of `mesa_net`, with a fixed number of conjugate-gradient steps in place of the exact solve.

        A = e^g · prev_h_kk + β · k kᵀ        B = e^g · prev_h_kv + β · k vᵀ        F(x) = Aᵀx + λ ⊙ x
        x = q / (diag(A) + λ + δ)             p = r = q − F(x)
        each step:   a = r·r / (p·F(p) + δ)        x ← x + a · p        r′ = r − a · F(p)
                     p ← r′ + p · r′·r′ / (r·r + δ)                     r ← r′

    λ is `lamb`. δ is 10⁻⁵, so progress ends once r·r is about that small. All `max_cg_iterations` steps run, and
    gradients pass through each. Returns (Bᵀx, A, B) in the dtypes of q, `prev_h_kk` and `prev_h_kv`.

    Source: MesaNet, https://arxiv.org/abs/2506.05233
    """
    queries = wide(q)
    k, v, g, lamb, beta = (x.to(queries.dtype) for x in (k, v, g, lamb, beta))
    decay, written = g.exp()[..., None, None], beta[..., None] * k
    A = decay * prev_h_kk.to(queries.dtype) + outer(written, k)
    B = decay * prev_h_kv.to(queries.dtype) + outer(written, v)

    def dot(x: Tensor, y: Tensor) -> Tensor:
        return (x * y).sum(-1, keepdim=True)

    x = queries / (A.diagonal(0, -2, -1) + lamb + _GUARD)
    p = r = queries - (read(A, x) + lamb * x)
    for _ in range(max_cg_iterations):
        image, before = read(A, p) + lamb * p, dot(r, r)
        a = before / (dot(p, image) + _GUARD)
        x, r = x + a * p, r - a * image
        p = r + p * (dot(r, r) / (before + _GUARD))
    return read(B, x).to(q.dtype), A.to(prev_h_kk.dtype), B.to(prev_h_kv.dtype)
