"""Slot attention as two passes of gated linear attention with a softmax between them, a chunk at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from popcorn._ops._common import default_scale, wide
from popcorn._ops._sequences import Result, finish
from popcorn.impls.chunked._backend import CHUNKED
from popcorn.impls.chunked._carry import carry_decayed, first_state
from popcorn.impls.chunked._chunks import Chunks, add_product, chunkwise, spread_heads
from popcorn.impls.chunked._prefix import Timeline
from popcorn.impls.chunked._split_decay import NEEDS_FLOAT64, SPLIT_CHUNK, SplitDecay


def _mix_slots(
    chunks: Chunks, state: Tensor, q: Tensor, k: Tensor, v: Tensor, s: Tensor, g: Tensor, gain: Tensor | None = None
) -> Sequence[Tensor]:
    """`gain` multiplies each slot as a token reads it."""
    decay = SplitDecay.of(g)
    writes, fall = s * decay.rise, decay.fall if gain is None else decay.fall * gain
    written = decay.to_end(writes).mT
    # Keys and values are carried separately, so that neither has to be sliced out of every chunk's state.
    (keys, last_keys), (values, last_values) = (
        carry_decayed(chunks, part, decay.across, written @ x)
        for part, x in zip(state.split([k.shape[-1], v.shape[-1]], -1), (k, v), strict=True)
    )
    k, v, keys, values, writes, fall = (spread_heads(x, q.shape[1]) for x in (k, v, keys, values, writes, fall))
    recent = fall * ((q @ k.mT).tril().to(writes.dtype) @ writes)
    reads = fall * torch.addcmul(recent.to(q.dtype), decay.from_start(fall), q @ keys.mT).softmax(-1)
    o = add_product(decay.from_start(reads) @ values, (reads @ writes.mT).tril().to(v.dtype), v)
    return o, torch.cat([last_keys, last_values], -1)


@CHUNKED.implements("gsa", NEEDS_FLOAT64)
def gsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    s: Tensor,
    g: Tensor,
    softmax_scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    state = first_state(initial_state, v, cu_seqlens, *s.shape[2:], k.shape[3] + v.shape[3])
    tokens = [default_scale(softmax_scale, q) * wide(q), k, v, s, g]
    o, state = chunkwise(_mix_slots, state, tokens, cu_seqlens, SPLIT_CHUNK)
    return finish(o, q, state, output_final_state)


@CHUNKED.implements("abc", NEEDS_FLOAT64)
def abc(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    s: Tensor,
    softmax_scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """Slots hold sums weighted by e^(s − m), m being the running maximum, and a read divides by the weights' total."""
    state = first_state(initial_state, v, cu_seqlens, *s.shape[2:], 2 + k.shape[3] + v.shape[3])
    line, logits = Timeline.of(s.shape[1], cu_seqlens), wide(s)
    count, z, means = state[..., 0], state[..., 1], state[..., 2:]
    seen = count > 0.5
    m = line.peaks(z.detach().where(seen, -torch.inf), logits.detach(), torch.zeros_like(logits))
    # An empty slot has nothing to forget. Its gate stays 0, which keeps the first chunk in the working precision.
    g = (line.before(m) - line.after(m)).nan_to_num(neginf=0.0)
    writes, entering = (logits - line.after(m)).exp(), (z - z.detach()).exp() * seen
    totals = line.sums(entering, writes, g.exp())

    tokens = [default_scale(softmax_scale, q) * wide(q), k, v, writes, g, line.after(totals).reciprocal()]
    o, sums = chunkwise(_mix_slots, means * entering[..., None], tokens, cu_seqlens, SPLIT_CHUNK)
    if not output_final_state:
        return finish(o, q, None, False)
    count = count + (s.shape[1] if cu_seqlens is None else cu_seqlens.diff()[:, None, None])
    filled = count > 0.5
    total = line.last(totals).where(filled, 1)
    after = torch.cat([count[..., None], (line.last(m) + total.log())[..., None], sums / total[..., None]], -1)
    return finish(o, q, after.where(filled[..., None], state), True)
