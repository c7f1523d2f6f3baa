"""Mamba's scan in blocks of tokens, within which only one multiply-add is left to run along the sequence.

Every entry of the state has its own decay, so there is no form with matrix products. The states of all tokens exist
for one block at a time, and the backward pass computes them again from the block's first state.
"""

import math
from collections.abc import Sequence
from functools import cache, cached_property, partial

import torch
from torch import Tensor

from popcorn._ops._common import wide
from popcorn._ops._recurrence import each_sequence
from popcorn._ops._sequences import Result, finish
from popcorn._ops.state_space import skip_and_gate, step_sizes
from popcorn.impls.chunked._backend import CHUNKED
from popcorn.impls.chunked._carry import first_state
from popcorn.impls.chunked._chunks import is_launch_bound, without_autocast
from popcorn.impls.chunked._prefix import accumulate_, accumulate_back_
from popcorn.plugin import differentiable

# Elements in the states of a block: a CPU keeps them in its cache, and an accelerator needs few launches.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**18, 2**26
_FEWEST_TOKENS = 16  # a state is kept for each block
# From a state of this many elements, a CPU is quicker token by token than with the three passes of a prefix sum.
_STEP_WORTH_A_CALL = 2**11

# Here a state is [batch, state_size, hidden] and the rates are [state_size, hidden], so that the long axis is last.


def _blocks(state: Tensor, *tokens: Tensor) -> list[tuple[Tensor, ...]]:
    elements = _ACCELERATOR_BLOCK if is_launch_bound(state) else _CPU_BLOCK
    size = max(_FEWEST_TOKENS, elements // max(1, state.numel()))
    return list(zip(*(x.split(size, 1) for x in tokens), strict=True)) if tokens[0].shape[1] else []


class _Workspace:
    """Room for a block of `tokens`, which every block of that length reuses, and the two scans over it."""

    def __init__(self, state: Tensor, tokens: int) -> None:
        self.decay = state.new_empty(len(state), tokens, *state.shape[1:])
        self._in_turn = not is_launch_bound(state) and state.numel() >= _STEP_WORTH_A_CALL

    def _room(self) -> tuple[Tensor, list[tuple[Tensor, ...]]]:
        """A tensor like `decay`, with views of each (token, next token, decay between them) if they go in turn."""
        x = torch.empty_like(self.decay)
        rows, decays = (x.unbind(1), self.decay.unbind(1)) if self._in_turn else ((), ())
        return x, list(zip(rows, rows[1:], decays[1:], strict=False))

    _states, _gradients = cached_property(_room), cached_property(_room)

    def states(self, first: Tensor, binary_rates: Tensor, x: Tensor, steps: Tensor, B: Tensor) -> Tensor:
        """The state after each token. On a CPU, exp2 takes a third of the time of exp."""
        h, links = self._states
        torch.mul(steps[:, :, None], binary_rates, out=self.decay).exp2_()
        torch.mul(B[..., None], x[:, :, None], out=h)[:, 0].addcmul_(self.decay[:, 0], first)
        for earlier, later, decay in links:
            later.addcmul_(decay, earlier)
        return h if self._in_turn else accumulate_(h, self.decay)

    def state_gradients(self, d_last: Tensor, dy: Tensor, C: Tensor) -> Tensor:
        """The gradient of each of the latest `states`."""
        dh, links = self._gradients
        torch.mul(C[..., None], dy[:, :, None], out=dh)[:, -1].add_(d_last)
        for earlier, later, decay in reversed(links):
            earlier.addcmul_(decay, later)
        return dh if self._in_turn else accumulate_back_(dh, self.decay)


def _fwd(
    needs: Sequence[bool], state: Tensor, rates: Tensor, x: Tensor, steps: Tensor, B: Tensor, C: Tensor
) -> tuple[tuple[Tensor, Tensor], Sequence[Tensor]]:
    y, firsts = x.new_empty(x.shape), []
    workspace, binary_rates = cache(partial(_Workspace, state)), rates / math.log(2)
    with without_autocast(x.device):
        for out, reads, *tokens in _blocks(state, y, C, x, steps, B):
            firsts += [state] * any(needs)
            h = workspace(out.shape[1]).states(state, binary_rates, *tokens)
            out.copy_((reads[:, :, None] @ h)[:, :, 0])
            state = h[:, -1].clone()
    return (y, state.clone()), (rates, x, steps, B, C, *firsts)


def _bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: None) -> list[Tensor]:
    (dy, d_state), (rates, *inputs), firsts = grads, saved[:5], saved[5:]
    d_rates, d_inputs = torch.zeros_like(rates), [x.new_empty(x.shape) for x in inputs]
    blocks = _blocks(d_state, dy.contiguous(), *inputs, *d_inputs)
    workspace, binary_rates = cache(partial(_Workspace, d_state)), rates / math.log(2)
    with without_autocast(dy.device):
        for first, (dy, x, steps, B, C, dx, d_steps, dB, dC) in zip(firsts[::-1], blocks[::-1], strict=True):
            room = workspace(x.shape[1])
            h, dh = room.states(first, binary_rates, x, steps, B), room.state_gradients(d_state, dy, C)
            dC.copy_((dy[:, :, None] @ h.mT)[:, :, 0])
            dB.copy_((x[:, :, None] @ dh.mT)[:, :, 0])
            dx.copy_((B[:, :, None] @ dh)[:, :, 0])
            d_exponent = dh.mul_(room.decay)
            d_state = d_exponent[:, 0].clone()
            d_exponent[:, 0] *= first
            d_exponent[:, 1:] *= h[:, :-1]
            d_steps.copy_(torch.mul(d_exponent, rates, out=h).sum(2))
            d_rates += d_exponent.mul_(steps[:, :, None]).sum((0, 1))
    return [d_state, d_rates, *d_inputs]


_scan = differentiable(_fwd, _bwd)


@CHUNKED.implements("selective_scan")
def selective_scan(
    x: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    inputs = wide(x)
    rates, steps = A.to(inputs.dtype).T.contiguous(), step_sizes(delta, delta_bias, delta_softplus, inputs.dtype)
    state = first_state(initial_state, x, cu_seqlens, *A.shape).mT.contiguous()
    tokens = [part.contiguous() for part in (steps * inputs, steps, wide(B), wide(C))]
    y, state = each_sequence(lambda state, *tokens: _scan(state, rates, *tokens), state, tokens, cu_seqlens)
    return finish(skip_and_gate(y, inputs, D, z), x, state.mT, output_final_state)
