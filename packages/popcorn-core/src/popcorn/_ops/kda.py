"""Kimi Delta Attention: the delta rule with a decay for each key channel, and the gates that feed it."""

from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._ops._common import NORMAL, Scale, default_scale, positive, wide
from popcorn._ops._recurrence import MatrixState, Offsets, read
from popcorn._ops._shapes import sequences
from popcorn._ops.delta_rule import ChannelGates, Queries, Rates, UnitKeys, Values, delta_spec, delta_write, scan_memory
from popcorn.spec import Float, MixedFloat, Rule, Size, Tries
from popcorn.spec._contract import declare

RawGates = Float[Tensor, "batch seq heads key_dim"]
LogRates = MixedFloat[Tensor, "heads", NORMAL]
LowerBound = Annotated[float | None, Tries(-5.0, -0.5, apart=(None,))]

LOWER_BOUND = Rule("lower_bound must not be positive", lambda lower_bound: lower_bound is None or lower_bound <= 0)
GATE_SHAPES = sequences(
    {"heads": 4, "key_dim": 64},
    {"heads": 32, "key_dim": 128},
    lengths=[(1, 1), (64, 1), (4, 512), (1, 4096), (2, 16384)],
)
GATE_OPTIONS = [{"A_log": torch.float32, "dt_bias": torch.float32}]


@declare(**delta_spec(g=torch.float32))
def kda(
    q: Queries,
    k: UnitKeys,
    v: Values,
    g: ChannelGates,
    beta: Rates,
    softmax_scale: Scale = None,
    initial_state: MatrixState | None = None,
    output_final_state: bool = False,
    cu_seqlens: Offsets | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """The delta rule with one decay for each token, head and key channel.

        S′ = Diag(e^(g_t)) S_(t−1)        S_t = S′ + β_t · k_t (v_t − S′ᵀ k_t)ᵀ        o_t = c · S_tᵀ q_t

    g is each token's own gate, as `kda_gate` returns it, and not a running sum. The scale c, the sharing of heads
    and the results are those of `gated_delta_rule`.

    Source: Kimi Linear, https://arxiv.org/abs/2510.26692
    """

    def step(S: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        S = delta_write(g.exp()[..., None] * S, k, v, beta)
        return S, read(S, q)

    o, state = scan_memory(step, [q, k, v, g, beta], default_scale(softmax_scale, q), initial_state, cu_seqlens)
    return (o, state) if output_final_state else o


def _log_gate(g: Tensor, A_log: Tensor, dt_bias: Tensor | None, lower_bound: float | None) -> Tensor:
    x = wide(g)
    if dt_bias is not None:
        x = x + dt_bias.to(x.dtype).reshape(g.shape[2:])
    rate = A_log.to(x.dtype).exp()[:, None]
    return -rate * F.softplus(x) if lower_bound is None else lower_bound * torch.sigmoid(rate * x)


@declare(requires=[LOWER_BOUND], shapes=GATE_SHAPES, options=GATE_OPTIONS)
def kda_gate(
    g: RawGates,
    A_log: LogRates,
    dt_bias: MixedFloat[Tensor, "heads*key_dim", NORMAL] | None = None,
    lower_bound: LowerBound = None,
) -> Tensor:
    """Turns a projection into the log decay that `kda` takes.

        x = g + dt_bias
        y = −e^(A_log) · softplus(x)        or        y = lower_bound · sigmoid(e^(A_log) · x)

    The second form applies if `lower_bound` is given. `dt_bias` lists the channels of one head after another.
    Returns y with the shape of g, always in float32.

    Source: Kimi Linear, https://arxiv.org/abs/2510.26692
    """
    return _log_gate(g, A_log, dt_bias, lower_bound).float()


@declare(requires=[LOWER_BOUND, positive("chunk_size")], shapes=GATE_SHAPES, options=GATE_OPTIONS)
def kda_gate_cumsum(
    g: RawGates,
    A_log: LogRates,
    chunk_size: Annotated[int, Size(64)],
    scale: Annotated[float | None, Tries(1.4427, apart=(None,))] = None,
    dt_bias: MixedFloat[Tensor, "heads key_dim", NORMAL] | None = None,
    lower_bound: LowerBound = None,
) -> Tensor:
    """The running sum of `kda_gate` within each chunk of the sequence.

        out_t = scale · (y_s + … + y_t)        s = chunk_size · ⌊t / chunk_size⌋

    y is the gate before any rounding, and no `scale` means 1. The last chunk may be short. Returns the shape and
    dtype of g.

    Source: Kimi Linear, https://arxiv.org/abs/2510.26692
    """
    seq = g.shape[1]
    size = max(1, min(chunk_size, seq))
    y = F.pad(_log_gate(g, A_log, dt_bias, lower_bound), (0, 0, 0, 0, 0, -seq % size))
    sums = y.unflatten(1, (y.shape[1] // size, size)).cumsum(2).flatten(1, 2)[:, :seq]
    return (sums if scale is None else scale * sums).to(g.dtype).contiguous()
