"""KDA. The Hopper kernels divide by the decay of 16 tokens, which gives NaN unless gates stay above about −5.

So a steeper token is spread over several steps, which share its gates. All but the last of them write nothing.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import dense
from popcorn_cudnn._backend import CUDNN
from popcorn_cudnn._delta_rule import _LIMITS
from popcorn_cudnn._library import frontend

_STEEPEST_STEP = -5.0
_STEEPEST = -40.0  # it keeps 4e-18 of the state, which float32 cannot tell from nothing beside any later write


def _steps(g: Tensor) -> Tensor:
    """How many steps each token takes."""
    lowest = g.detach().flatten(1).amin(1).nan_to_num().clamp(_STEEPEST, _STEEPEST_STEP)
    return (lowest / _STEEPEST_STEP).ceil().long()


def _scan(
    tokens: list[Tensor], offsets: Tensor, scale: float, state: Tensor | None, final: bool
) -> tuple[Tensor, Tensor]:
    attend = frontend("linear_attention.ops").kimi_delta_attention
    with device_of(tokens[0]):
        o, last = attend(*map(dense, (*tokens, offsets.int())), scale, state if state is None else dense(state), final)
    if o.requires_grad:
        o.register_hook(lambda grad: grad if grad is None else dense(grad))  # the kernels assume aligned addresses
    return o, last


@CUDNN.implements("kda", *_LIMITS)
def kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    softmax_scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
) -> Tensor | tuple[Tensor, Tensor]:
    shape, (batch, seq, heads, _) = v.shape, v.shape
    if heads != q.shape[2]:  # the backward kernel shares no heads
        q, k = (x.repeat_interleave(heads // x.shape[2], 2) for x in (q, k))
    if cu_seqlens is None:
        cu_seqlens = torch.arange(0, (batch + 1) * seq, seq, dtype=torch.int32, device=v.device)
    q, k, v, g, beta = (x.flatten(0, 1) for x in (q, k, v, g.float(), beta.float()))
    scale = q.shape[2] ** -0.5 if softmax_scale is None else float(softmax_scale)
    others = scale, initial_state if initial_state is None else initial_state.float().mT, bool(output_final_state)

    steps = _steps(g)
    total = int(steps.sum())
    if total == len(g):
        o, last = _scan([q, k, v, g, beta], cu_seqlens, *others)
    else:
        ends = steps.cumsum(0)
        q, k, v, beta = (x.new_zeros(total, *x.shape[1:]).index_copy(0, ends - 1, x) for x in (q, k, v, beta))
        g = (g.clamp(min=_STEEPEST) / steps[:, None, None]).repeat_interleave(steps, 0, output_size=total)
        o, last = _scan([q, k, v, g, beta], F.pad(ends, (1, 0))[cu_seqlens], *others)
        o = o[ends - 1]
    return (o.view(shape), last.mT.contiguous()) if output_final_state else o.view(shape)
