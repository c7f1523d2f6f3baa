"""Recurrences with one number of state for each statistic and channel, as parallel prefix sums."""

import torch
from torch import Tensor

from popcorn._ops._common import wide
from popcorn._ops._sequences import Result, finish
from popcorn.impls.chunked._backend import CHUNKED
from popcorn.impls.chunked._carry import first_state
from popcorn.impls.chunked._prefix import Timeline


@CHUNKED.implements("hgrn")
def hgrn(
    x: Tensor,
    g: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    line, state = Timeline.of(x.shape[1], cu_seqlens), first_state(initial_state, x, cu_seqlens, x.shape[2])
    y = line.sums(state, wide(x), g.to(state.dtype).exp())
    return finish(line.after(y), x, line.last(y), output_final_state)


@CHUNKED.implements("rwkv4")
def rwkv4(
    w: Tensor, u: Tensor, k: Tensor, v: Tensor, state: Tensor, cu_seqlens: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Once the running maximum m is known, n and d are decayed sums. The output does not depend on the choice of m."""
    line, keys, values = Timeline.of(k.shape[1], cu_seqlens), wide(k), wide(v)
    rate, (n, d, first) = w.to(keys.dtype).exp(), state[:, :, 0].to(keys.dtype).unbind(1)
    m = line.peaks(first, keys, (-rate).expand_as(keys))
    before, after = line.before(m.detach()), line.after(m.detach())
    decay, write = (before - after - rate).exp(), (keys - after).exp()
    # Factors of 1 that carry the gradients of the first and the last m.
    entering, last = (first - first.detach()).exp(), line.last(m)
    leaving = (last.detach() - last).exp()
    n, d = line.sums(entering * n, write * values, decay), line.sums(entering * d, write, decay)

    lead = keys - before + u.to(keys.dtype)
    top = lead.detach().relu()
    past, present = (-top).exp(), (lead - top).exp()
    o = torch.addcmul(present * values, past, line.before(n)) / torch.addcmul(present, past, line.before(d))
    state = torch.stack([leaving * line.last(n), leaving * line.last(d), last], 1)
    return o.to(k.dtype).contiguous(), state[:, :, None].to(k.dtype)
