"""State-space layers: Mamba's scans, and the short convolution that precedes the mixer in hybrid models."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._ops._common import MODERATE, NORMAL, WEIGHT, positive, share_heads, wide
from popcorn._ops._recurrence import PACKING, STATES, Offsets, each_sequence, outer, read, scan, starting_state
from popcorn._ops._sequences import Result, at_lengths, finish, training_and_decoding
from popcorn.spec import Float, MixedFloat, Rule, Values
from popcorn.spec._contract import declare
from popcorn.spec._values import LONG_MEMORY


def _steps(softplus: str) -> Values:
    """Step sizes, or what softplus turns into them if the flag of this name is set."""

    def draw(logits: Tensor, facts: dict[str, bool]) -> Tensor:
        return logits if facts[softplus] else F.softplus(logits)

    return Values(
        f"is not negative, unless {softplus} is set",
        lambda z, facts: draw(z - 2, facts),
        {"sudden decay": lambda z, facts: draw((z - 2).masked_fill(z > 1.8, 30), facts)},
    )


def _step_bias(softplus: str) -> Values:
    return Values(
        f"is not negative, unless {softplus} is set", lambda z, facts: z if facts[softplus] else 0.1 * z.abs()
    )


DECAY_RATES = Values(
    "is at most 0",
    lambda z: -z.exp(),
    {
        "strong decay": lambda z: -(2 * z + 3).exp(),
        "weak decay": lambda z: -1e-3 * z.abs(),
        LONG_MEMORY: lambda z: torch.full_like(z, -1e-2),
    },
)
DELTA, DELTA_BIAS = _steps("delta_softplus"), _step_bias("delta_softplus")
DT, DT_BIAS = _steps("dt_softplus"), _step_bias("dt_softplus")

Tokens = Float[Tensor, "batch seq hidden", MODERATE]
Filters = MixedFloat[Tensor, "hidden kernel_size", WEIGHT]
PerChannel = MixedFloat[Tensor, "hidden", NORMAL]
Activation = Literal["silu"] | None

_CONV_MODELS = [{"hidden": n, "kernel_size": 4} for n in (256, 4096, 8192)]
_CONV_OPTIONS = [{"activation": "silu"}, {"activation": "silu", "bias": True}]


@declare(
    requires=[positive("kernel_size"), *PACKING],
    derived=STATES,
    shapes=at_lengths(*_CONV_MODELS),
    options=[*_CONV_OPTIONS, {"activation": "silu", "initial_state": True, "output_final_state": True}],
)
def causal_conv1d(
    x: Tokens,
    weight: Filters,
    bias: PerChannel | None = None,
    activation: Activation = None,
    initial_state: Float[Tensor, "states kernel_size-1 hidden", MODERATE] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Offsets | None = None,
) -> Result:
    """A causal convolution along the sequence, with a filter for each channel.

        y_t = activation(bias + Σ_i weight[:, i] ⊙ x_(t − (kernel_size − 1) + i))

    The last tap meets the current token, as in `torch.nn.Conv1d`. Before the first token come those of
    `initial_state`, or zeros. Evaluated in float32 and rounded once. Returns y with the shape and dtype of x; with
    `output_final_state`, (y, state), where the state is the latest tokens, oldest first,
    [states, kernel_size − 1, hidden] in the dtype of x.

    Source: Mamba, https://arxiv.org/abs/2312.00752
    """

    def run(state: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        seq, joined = x.shape[1], torch.cat([state, x], 1)
        tokens = wide(joined)
        first, *others = weight.to(tokens.dtype).T.contiguous()
        y = first * tokens[:, :seq]
        for i, tap in enumerate(others, 1):
            y = torch.addcmul(y, tap, tokens[:, i : i + seq])
        return y, joined[:, seq:].clone()

    state = starting_state(initial_state, x, cu_seqlens, weight.shape[1] - 1, x.shape[2])
    y, state = each_sequence(run, state, [x], cu_seqlens)
    if bias is not None:
        y = y + bias.to(y.dtype)
    return finish(F.silu(y) if activation else y, x, state, output_final_state)


@declare(
    requires=[positive("kernel_size")],
    shapes=[{**model, "batch": (1, 16, 256)} for model in _CONV_MODELS],
    options=_CONV_OPTIONS,
)
def causal_conv1d_step(
    x: Float[Tensor, "batch hidden", MODERATE],
    state: Float[Tensor, "batch kernel_size-1 hidden", MODERATE],
    weight: Filters,
    bias: PerChannel | None = None,
    activation: Activation = None,
) -> tuple[Tensor, Tensor]:
    """One token of `causal_conv1d`, for decoding.

        window = (state, x)        y = activation(bias + Σ_i weight[:, i] ⊙ window_i)

    Returns y and the next state, which is the window without its oldest token. They have the shapes and dtype of x
    and `state`. The given state is left as it was.

    Source: Mamba, https://arxiv.org/abs/2312.00752
    """
    y, state = causal_conv1d(x[:, None], weight, bias, activation, state, output_final_state=True)
    return y[:, 0], state


def step_sizes(raw: Tensor, bias: Tensor | None, softplus: bool, dtype: torch.dtype) -> Tensor:
    steps = raw.to(dtype) if bias is None else raw.to(dtype) + bias.to(dtype)
    # From 40 up, softplus is the identity even in float64.
    return F.softplus(steps, threshold=40) if softplus else steps


def skip_and_gate(y: Tensor, x: Tensor, D: Tensor | None, z: Tensor | None) -> Tensor:
    """(y + D ⊙ x) ⊙ silu(z), for x in the working precision."""
    if D is not None:
        y = y + D.to(x.dtype) * x
    return y if z is None else y * F.silu(wide(z))


@declare(
    requires=PACKING,
    derived=STATES,
    shapes=at_lengths(*({"hidden": n, "state_size": 16} for n in (256, 1536, 5120))),
    options=training_and_decoding(
        A=torch.float32, D=torch.float32, z=True, delta_bias=torch.float32, delta_softplus=True
    ),
    flops=lambda batch, seq, hidden, state_size: 4 * batch * seq * hidden * state_size,
)
def selective_scan(
    x: Tokens,
    delta: MixedFloat[Tensor, "batch seq hidden", DELTA],
    A: MixedFloat[Tensor, "hidden state_size", DECAY_RATES],
    B: Float[Tensor, "batch seq state_size", MODERATE],
    C: Float[Tensor, "batch seq state_size", MODERATE],
    D: PerChannel | None = None,
    z: Tokens | None = None,
    delta_bias: MixedFloat[Tensor, "hidden", DELTA_BIAS] | None = None,
    delta_softplus: bool = False,
    initial_state: MixedFloat[Tensor, "states hidden state_size", NORMAL] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Offsets | None = None,
) -> Result:
    """Mamba's scan, in which every entry of the state decays at a rate of its own.

        Δ_t = softplus(delta_t + delta_bias)        h_t = e^(Diag(Δ_t) A) ⊙ h_(t−1) + (Δ_t ⊙ x_t) B_tᵀ
        y_t = (h_t C_t + D ⊙ x_t) ⊙ silu(z_t)

    Softplus applies only with `delta_softplus`, and the terms of absent arguments drop out. Returns y with the shape
    and dtype of x; with `output_final_state`, (y, h), where h is float32 [states, hidden, state_size].

    Source: Mamba, https://arxiv.org/abs/2312.00752
    """

    def step(h: Tensor, x: Tensor, delta: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
        h = (delta[..., None] * rates).exp() * h + outer(delta * x, B)
        return h, read(h.mT, C)

    inputs = wide(x)
    rates, steps = A.to(inputs.dtype), step_sizes(delta, delta_bias, delta_softplus, inputs.dtype)
    state = starting_state(initial_state, inputs, cu_seqlens, *A.shape)
    y, state = scan(step, state, [inputs, steps, wide(B), wide(C)], cu_seqlens)
    return finish(skip_and_gate(y, inputs, D, z), x, state, output_final_state)


@declare(
    requires=[
        Rule("heads must be a multiple of groups", lambda heads, groups: groups > 0 and heads % groups == 0),
        *PACKING,
    ],
    derived=STATES,
    shapes=at_lengths(
        {"heads": 4, "head_dim": 64, "groups": 1, "state_dim": 64},
        {"heads": 24, "head_dim": 64, "groups": 1, "state_dim": 128},
        {"heads": 32, "head_dim": 64, "groups": 8, "state_dim": 128},
    ),
    options=training_and_decoding(A=torch.float32, D=True, dt_bias=True, dt_softplus=True),
    flops=lambda batch, seq, heads, head_dim, state_dim: 4 * batch * seq * heads * head_dim * state_dim,
)
def mamba2_scan(
    x: Float[Tensor, "batch seq heads head_dim", MODERATE],
    dt: MixedFloat[Tensor, "batch seq heads", DT],
    A: MixedFloat[Tensor, "heads", DECAY_RATES],
    B: Float[Tensor, "batch seq groups state_dim", MODERATE],
    C: Float[Tensor, "batch seq groups state_dim", MODERATE],
    D: MixedFloat[Tensor, "heads", NORMAL] | None = None,
    dt_bias: MixedFloat[Tensor, "heads", DT_BIAS] | None = None,
    dt_softplus: bool = False,
    initial_state: MixedFloat[Tensor, "states heads head_dim state_dim", NORMAL] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Offsets | None = None,
) -> Result:
    """Mamba-2's scan, with one decay for each token and head.

        Δ_t = softplus(dt_t + dt_bias)        h_t = e^(Δ_t A) · h_(t−1) + Δ_t · x_t B_tᵀ        y_t = h_t C_t + D · x_t

    Softplus applies only with `dt_softplus`, and the terms of absent arguments drop out. Consecutive heads share a
    group of B and C. Returns y with the shape and dtype of x; with `output_final_state`, (y, h), where h is float32
    [states, heads, head_dim, state_dim].

    Source: Transformers are SSMs, https://arxiv.org/abs/2405.21060
    """

    def step(h: Tensor, x: Tensor, dt: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
        h = (dt * rates).exp()[..., None, None] * h + outer(dt[..., None] * x, B)
        return h, read(h.mT, C)

    inputs, heads = wide(x), x.shape[2]
    rates, steps = A.to(inputs.dtype), step_sizes(dt, dt_bias, dt_softplus, inputs.dtype)
    state = starting_state(initial_state, inputs, cu_seqlens, *x.shape[2:], B.shape[3])
    y, state = scan(step, state, [inputs, steps, share_heads(wide(B), heads), share_heads(wide(C), heads)], cu_seqlens)
    return finish(skip_and_gate(y, inputs, None if D is None else D[:, None], None), x, state, output_final_state)
