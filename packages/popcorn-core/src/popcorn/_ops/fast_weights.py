"""Test-time training: a linear layer that takes gradient steps on the sequence while it reads it."""

from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._ops._common import MODERATE, NORMAL, UNIT, Eps, positive, wide
from popcorn._ops._recurrence import PACKING, STATES, Offsets, outer, read, scan, scan_blocks, starting_state
from popcorn._ops._shapes import Shape, sequences
from popcorn.spec import Float, Int, MixedFloat, Rule, Size, Values, offsets_into
from popcorn.spec._contract import declare

Features = Float[Tensor, "batch seq heads head_dim", MODERATE]
UnitFeatures = Float[Tensor, "batch seq heads head_dim", UNIT]
Gain = MixedFloat[Tensor, "heads head_dim", Values("is near 1", lambda z: 1 + 0.1 * z)]
Bias = MixedFloat[Tensor, "heads head_dim", Values("is near 0", lambda z: 0.1 * z)]
LearningRate = MixedFloat[Tensor, "batch seq heads", Values("is small and positive", lambda z: 0.02 * z.sigmoid())]
SmallRate = MixedFloat[Tensor, "batch seq heads", Values("is small and positive", lambda z: 0.1 * z.sigmoid())]
Momentum = MixedFloat[Tensor, "batch seq heads", Values("lies in (0, 1)", lambda z: (z + 1).sigmoid())]

RULES = [positive("eps"), positive("head_dim"), *PACKING]
MODELS: list[Shape] = [{"heads": 4, "head_dim": 64}, {"heads": 32, "head_dim": 64}, {"heads": 16, "head_dim": 128}]
OPTIONS = [{}, {"initial_state": torch.float32, "output_final_state": True}]


def standardise(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """N(x) and sd(x) over the last axis."""
    centred = x - x.mean(-1, keepdim=True)
    sd = (centred.square().mean(-1, keepdim=True) + eps).sqrt()
    return centred / sd, sd


def _inner_error(x: Tensor, target: Tensor, w: Tensor, b: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """e, the part of e that standardising cancels, and sd(x)."""
    normed, sd = standardise(x.to(target.dtype), eps)  # autocast leaves the product x in 16 bits
    e = w * (w * normed + b - target)
    return e, e.mean(-1, keepdim=True) + normed * (e * normed).mean(-1, keepdim=True), sd


def require_whole_blocks(cu_seqlens: Tensor | None, size: int) -> None:
    if cu_seqlens is not None and (cu_seqlens % size).any():
        raise ValueError(f"ttt: mini_batch_size={size} must divide every packed length, got cu_seqlens={cu_seqlens}")


@declare(
    requires=[
        *RULES,
        positive("mini_batch_size"),
        Rule("mini_batch_size must divide seq", lambda seq, mini_batch_size: seq % mini_batch_size == 0),
    ],
    derived=STATES,
    shapes=sequences(*MODELS, lengths=[(1, 16), (64, 16), (2, 64), (4, 512), (1, 4096)]),
    options=OPTIONS,
    flops=lambda batch, seq, heads, head_dim, mini_batch_size: (
        batch * seq * heads * head_dim * (6 * head_dim + 4 * mini_batch_size)
    ),
)
def ttt(
    q: Features,
    k: Features,
    v: Features,
    w: Gain,
    b: Bias,
    eta: LearningRate,
    eps: Eps = 1e-6,
    mini_batch_size: Annotated[int, Size(16)] = 16,
    initial_state: MixedFloat[Tensor, "states heads head_dim+1 head_dim", NORMAL] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Int[Tensor, "boundaries", offsets_into("seq", "mini_batch_size")] | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """TTT-Linear: a layer (W, z) learns to predict v − k from k, one mini-batch of tokens at a time.

        x_j = Wᵀ k_j + z        u_j = ∂/∂x_j  ½ ‖w ⊙ N(x_j) + b − (v_j − k_j)‖²
        y_t = Wᵀ q̃_t + z − η_t · Σ_(j≤t) (q̃_t · k_j + 1) u_j        o_t = y_t + w ⊙ N(y_t) + b
        after the block:   W ← W − η_last · Σ_j k_j u_jᵀ        z ← z − η_last · Σ_j u_j

    j runs over t's block, q̃ = q / √head_dim, and N(x) = (x − mean(x)) / √(var(x) + eps). From a state of zeros, u is
    of the order of 1 / √eps in the first block, so outputs are large.

    Returns o with the shape and dtype of q; with `output_final_state`, (o, S). S is float32
    [states, heads, head_dim + 1, head_dim]: W, with z as its last row. Every sequence is a whole number of blocks,
    so it can be split and resumed only at a multiple of `mini_batch_size`.

    Source: Learning to (Learn at Test Time), https://arxiv.org/abs/2407.04620
    """
    require_whole_blocks(cu_seqlens, mini_batch_size)
    queries, (heads, width) = wide(q), q.shape[2:]
    k, v, w, b, eta = (x.to(queries.dtype) for x in (k, v, w[:, None], b[:, None], eta[..., None]))

    def step(S: Tensor, *block: Tensor) -> tuple[Tensor, Tensor]:
        q, k, target, eta = (x.transpose(1, 2) for x in block)
        e, cancelled, sd = _inner_error(k @ S, target, w, b, eps)
        u = (e - cancelled) / sd
        y = q @ S - eta * ((q @ k.mT).tril() @ u)
        return S - (eta[:, :, -1:] * k).mT @ u, (y + w * standardise(y, eps)[0] + b).transpose(1, 2)

    # A last feature of 1 makes z one more row of W.
    tokens = [F.pad(queries * width**-0.5, (0, 1), value=1), F.pad(k, (0, 1), value=1), v - k, eta]
    state = starting_state(initial_state, queries, cu_seqlens, heads, width + 1, width)
    o, state = scan_blocks(step, mini_batch_size, state, tokens, cu_seqlens)
    return (o.to(q.dtype), state) if output_final_state else o.to(q.dtype)


@declare(
    requires=[*RULES, positive("chunk_size")],
    derived=STATES,
    shapes=sequences(*MODELS, lengths=[(1, 1), (64, 1), (2, 64), (4, 512), (1, 2048)]),
    options=OPTIONS,
    flops=lambda batch, seq, heads, head_dim: 6 * batch * seq * heads * head_dim**2,
)
def titans_linear(
    q: UnitFeatures,
    k: UnitFeatures,
    v: Features,
    w: Gain,
    b: Bias,
    theta: SmallRate,
    alpha: SmallRate,
    eta: Momentum,
    eps: Eps = 1e-6,
    chunk_size: Annotated[int, Size(16)] = 16,
    initial_state: MixedFloat[Tensor, "states heads head_dim head_dim", NORMAL] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Offsets | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Titans' linear memory, which learns with momentum and forgetting.

        x_t = W°ᵀ k_t        e_t = w ⊙ (w ⊙ N(x_t) + b − (v_t − k_t))
        u_t = head_dim · e_t − (mean(e_t) + N(x_t) · mean(e_t ⊙ N(x_t))) / sd(x_t)
        P ← η_t · P − 2 θ_t · k_t u_tᵀ        W ← (1 − α_t) · W + P
        y_t = Wᵀ q_t        o_t = y_t + w ⊙ N(y_t) + b

    W° is W at the start of t's chunk, sd(x) = √(var(x) + eps) and N(x) = (x − mean(x)) / sd(x). The last chunk may be
    short. u follows flash-linear-attention, and is not the exact gradient that `ttt` uses.

    Always returns a pair in the dtype of q: o with the shape of q, and W as [states, heads, head_dim, head_dim] with
    `output_final_state`, or else None. The momentum P starts at zero and is not returned, so resuming from W equals
    one pass only at a multiple of `chunk_size`, and only if the next token has η = 0.

    Source: Titans: Learning to Memorize at Test Time, https://arxiv.org/abs/2501.00663
    """
    queries, (heads, width) = wide(q), q.shape[2:]
    k, v, w, b, theta, alpha, eta = (x.to(queries.dtype) for x in (k, v, w, b, theta, alpha, eta))

    def token_step(S: Tensor, q: Tensor, k: Tensor, u: Tensor, alpha: Tensor, eta: Tensor) -> tuple[Tensor, Tensor]:
        W, P = S.unbind(2)
        P = eta[..., None, None] * P - outer(k, u)
        W = (1 - alpha[..., None, None]) * W + P
        return torch.stack([W, P], 2), read(W, q)

    def chunk_step(S: Tensor, q: Tensor, k: Tensor, v: Tensor, theta: Tensor, *rates: Tensor) -> tuple[Tensor, Tensor]:
        e, cancelled, sd = _inner_error(torch.einsum("bthk,bhkv->bthv", k, S[:, :, 0]), v - k, w, b, eps)
        u = width * e - cancelled / sd
        y, S = scan(token_step, S, [q, k, 2 * theta[..., None] * u, *rates], None)
        return S, y + w * standardise(y.to(w.dtype), eps)[0] + b

    W = starting_state(initial_state, queries, cu_seqlens, heads, width, width)
    state = torch.stack([W, torch.zeros_like(W)], 2)
    o, state = scan_blocks(chunk_step, chunk_size, state, [queries, k, v, theta, alpha, eta], cu_seqlens)
    return o.to(q.dtype), state[:, :, 0].to(q.dtype).contiguous() if output_final_state else None
