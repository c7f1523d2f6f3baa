"""Rank-one transitions: generalised delta rules that read the state along one vector and write along another."""

from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._ops._common import Scale, default_scale
from popcorn._ops._recurrence import MatrixState, Offsets, outer, read
from popcorn._ops._shapes import sequences
from popcorn._ops.delta_rule import ChannelGates, Queries, delta_spec, scan_memory
from popcorn._ops.delta_rule import Values as ValueVectors
from popcorn.spec import Float, Tries, Values
from popcorn.spec._contract import declare


def _direction(z: Tensor, rng: torch.Generator) -> Tensor:
    """Unit vectors that are the same for every tensor of a call. With unrelated a and b, the state explodes."""
    shared = torch.Generator(z.device).manual_seed(rng.initial_seed() + 1)
    return F.normalize(torch.randn(z.shape, generator=shared, device=z.device, dtype=z.dtype), dim=-1)


_READ = Values("has unit length", lambda z, rng: -_direction(z, rng))
_WRITE = Values(
    "keeps the transition stable, as −ρ ⊙ a does for rates ρ in (0, 1)",
    lambda z, rng: z.sigmoid() * _direction(z, rng),
)
Reads = Float[Tensor, "batch seq heads key_dim", _READ]
Writes = Float[Tensor, "batch seq heads key_dim", _WRITE]


@declare(**delta_spec() | {"options": [{"initial_state": torch.float32}]})
def iplr_delta_rule(
    q: Queries,
    k: Queries,
    v: ValueVectors,
    a: Reads,
    b: Writes,
    initial_state: MatrixState,
    softmax_scale: Scale = None,
    cu_seqlens: Offsets | None = None,
) -> tuple[Tensor, Tensor]:
    """Linear attention whose transition is the identity plus a matrix of rank one.

        S_t = (I + b_t a_tᵀ) S_(t−1) + k_t v_tᵀ        o_t = c · S_tᵀ q_t

    c is `softmax_scale`, or 1 / √key_dim. With a = k, b = −β · k and β · v for v, this is `delta_rule`. Consecutive
    value heads share a key head. Always returns (o, S): o has the shape and dtype of v, and S is
    [states, v_heads, key_dim, value_dim] in float32, even for float64 inputs.

    Source: Parallelizing Linear Transformers with the Delta Rule over Sequence Length, https://arxiv.org/abs/2406.06484
    """

    def step(S: Tensor, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        S = S + outer(b, read(S, a)) + outer(k, v)
        return S, read(S, q)

    o, state = scan_memory(step, [q, k, v, a, b], default_scale(softmax_scale, q), initial_state, cu_seqlens)
    return o, state.float()


@declare(
    **delta_spec()
    | {
        "shapes": sequences(
            {"heads": 4, "key_dim": 64, "value_dim": 64},
            {"heads": 12, "key_dim": 64, "value_dim": 64},
            {"heads": 40, "key_dim": 64, "value_dim": 64},
            lengths=[(1, 1), (64, 1), (2, 64), (4, 512), (1, 4096)],
        )
    }
)
def rwkv7(
    r: Queries,
    w: ChannelGates,
    k: Queries,
    v: ValueVectors,
    a: Reads,
    b: Writes,
    softmax_scale: Annotated[float, Tries(0.07)] = 1.0,
    initial_state: MatrixState | None = None,
    output_final_state: bool = False,
    cu_seqlens: Offsets | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """RWKV-7's time mixing, whose transition is a diagonal decay plus a matrix of rank one.

        S_t = (Diag(e^(w_t)) + b_t a_tᵀ) S_(t−1) + k_t v_tᵀ        o_t = c · S_tᵀ r_t

    c is `softmax_scale`, which is 1 unless given. Consecutive value heads share a key head. Returns o with the shape
    and dtype of v; with `output_final_state`, (o, S), where S is float32 [states, v_heads, key_dim, value_dim].

    Source: RWKV-7 "Goose" with Expressive Dynamic State Evolution, https://arxiv.org/abs/2503.14456
    """

    def step(S: Tensor, r: Tensor, k: Tensor, v: Tensor, w: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        S = w.exp()[..., None] * S + outer(b, read(S, a)) + outer(k, v)
        return S, read(S, r)

    o, state = scan_memory(step, [r, k, v, w, a, b], softmax_scale, initial_state, cu_seqlens)
    return (o, state) if output_final_state else o
