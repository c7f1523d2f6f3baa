"""Recurrences in which every element is on its own, solved along axis 1 in a logarithmic number of steps.

Neighbours are merged in pairs, the sequence of half the length is solved, and the entries in between are filled in.
That is linear work, and it only ever multiplies decays, so nothing overflows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from popcorn._ops._common import packed_lengths
from popcorn.plugin import differentiable


def _sweep(
    h: Tensor, a: Tensor, absorb: Callable[[Tensor, Tensor, Tensor], object], chain: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Let each h_t absorb h_(t−1) through a_t, in place. `chain` joins two consecutive a."""
    if h.shape[1] > 1:
        odd, into_odd = h[:, 1::2], a[:, 1::2]
        absorb(odd, into_odd, h[:, :-1:2])
        _sweep(odd, chain(into_odd, a[:, :-1:2]), absorb, chain)
        absorb(h[:, 2::2], a[:, 2::2], h[:, 1:-1:2])
    return h


def accumulate_(h: Tensor, a: Tensor) -> Tensor:
    """h_t ← h_t + a_t ⊙ h_(t−1), from the first entry to the last."""
    return _sweep(h, a, Tensor.addcmul_, torch.mul)


def accumulate_back_(h: Tensor, a: Tensor) -> Tensor:
    """h_t ← h_t + a_(t+1) ⊙ h_(t+1), from the last entry to the first: the transpose of `accumulate_`."""
    if h.shape[1] > 1:
        odd, into_odd = h[:, 1::2], a[:, 1::2]
        h[:, 1:-1:2].addcmul_(a[:, 2::2], h[:, 2::2])
        accumulate_back_(odd, into_odd * a[:, :-1:2])
        h[:, :-1:2].addcmul_(into_odd, odd)
    return h


def _own(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _sums_fwd(needs: Sequence[bool], x: Tensor, a: Tensor) -> tuple[Tensor, Sequence[Tensor | None]]:
    h = accumulate_(_own(x), a)
    return h, (a, h if needs[1] else None)


def _sums_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: None) -> list[Tensor | None]:
    a, h = saved
    dx = accumulate_back_(_own(grads[0]), a)
    return [dx, h.roll(1, 1).mul_(dx).index_fill_(1, dx.new_zeros(1, dtype=torch.int64), 0) if needs[1] else None]


def _peaks_fwd(needs: Sequence[bool], x: Tensor, g: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
    m = _sweep(_own(x), g, lambda m, g, before: m.clamp_min_(before + g), torch.add)
    return m, (x, g, m)


def _peaks_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: None) -> list[Tensor]:
    x, g, m = saved
    # The share that goes to the earlier peak: all, none, or half on a tie, as `torch.maximum` has it.
    inherited = m.roll(1, 1).add_(g).sub_(x).sign_().add_(1).div_(2)
    inherited[:, 0] = 0
    dm = accumulate_back_(_own(grads[0]), inherited)
    dg = inherited.mul_(dm)
    return [dm.sub_(dg), dg]


_sums, _peaks = differentiable(_sums_fwd, _sums_bwd), differentiable(_peaks_fwd, _peaks_bwd)


@dataclass(frozen=True)
class Timeline:
    """Tokens [batch, seq, ...] with each sequence's state as one more entry in front of it."""

    token_slots: Tensor | None = None  # these three only if packed
    first_slots: Tensor | None = None
    last_slots: Tensor | None = None

    @staticmethod
    def of(seq: int, cu_seqlens: Tensor | None) -> "Timeline":
        if cu_seqlens is None:
            return Timeline()
        states = len(packed_lengths(cu_seqlens, seq))
        offsets, t = cu_seqlens.long().contiguous(), torch.arange(seq, device=cu_seqlens.device)
        firsts = offsets + torch.arange(states + 1, device=offsets.device)
        return Timeline(t + torch.bucketize(t, offsets, right=True), firsts[:-1], firsts[1:] - 1)

    def _lay(self, first: Tensor | float, x: Tensor) -> Tensor:
        states = len(x if self.first_slots is None else self.first_slots)
        first = first if isinstance(first, Tensor) else x.new_full((states, *x.shape[2:]), first)
        if self.token_slots is None or self.first_slots is None:
            return torch.cat([first[:, None], x], 1)
        line = x.new_empty(1, x.shape[1] + states, *x.shape[2:])
        return line.index_copy_(1, self.token_slots, x).index_copy_(1, self.first_slots, first[None])

    def sums(self, state: Tensor, x: Tensor, decay: Tensor) -> Tensor:
        """h_t = decay_t ⊙ h_(t−1) + x_t."""
        return _sums(self._lay(state, x), self._lay(0.0, decay))

    def peaks(self, state: Tensor, x: Tensor, g: Tensor) -> Tensor:
        """m_t = max(m_(t−1) + g_t, x_t)."""
        return _peaks(self._lay(state, x), self._lay(-torch.inf, g))

    def after(self, line: Tensor) -> Tensor:
        """The entries of the tokens."""
        return line[:, 1:] if self.token_slots is None else line.index_select(1, self.token_slots)

    def before(self, line: Tensor) -> Tensor:
        """The entry that precedes each token."""
        return line[:, :-1] if self.token_slots is None else line.index_select(1, self.token_slots - 1)

    def last(self, line: Tensor) -> Tensor:
        """The last entry of each sequence, [states, ...]."""
        return line[:, -1].clone() if self.last_slots is None else line[0].index_select(0, self.last_slots)
