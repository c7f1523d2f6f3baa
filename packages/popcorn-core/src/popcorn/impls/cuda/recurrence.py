"""Linear recurrences with one decay for each token and head, with or without the delta rule, for Hopper.

    S′ = e^(g_t) S_(t−1)        y_t = v_t − S′ᵀ k_t        S_t = S′ + β_t · k_t y_tᵀ        o_t = c · S_tᵀ q_t

Without the delta rule y is v. Take a chunk of 64 tokens with first state S. Let e be the decays from its start to each
token and f those from each token to its end, and P and L the products c · q_t·k_j (j ≤ t) and k_t·k_j (j < t) decayed
from j to t. With e, f and β as diagonal matrices and N = −L (I + β L)⁻¹,

    Y = (I + N β) (V − e K S)            O = c e Q S + P β Y        S ← e^(Σg) S + Kᵀ f β Y
    W = (I + Nᵀ β) (Pᵀ dO + f K dS)      dV = β W                   dS ← e^(Σg) dS + c Qᵀ e dO − Kᵀ e β W

`prepare` finds N for all chunks at once, `carry` goes from chunk to chunk, and `gradients` finds the rest for all
chunks at once. Where a few long sequences would leave the GPU idle, they are cut into pieces, and `join` finds the
state that each piece starts with.
"""

import functools
import math
import struct
from typing import Any, NamedTuple

import torch
from torch import Tensor

from popcorn._ops._sequences import Result
from popcorn._runtime.tensor_maps import launch_with_maps, mappable
from popcorn.impls._layout import Needs, Tensors, cast, count_slots, dense_if_given, multiprocessors, shared_bytes
from popcorn.impls.cuda.common.kernel import hopper_kernel
from popcorn.plugin import dense, differentiable

# The sizes are those of each file's `Arguments`.
_prepare_kernel = hopper_kernel("recurrence_prepare.cu", "recurrence_prepare", ["384s"])
_outputs_kernel = hopper_kernel("recurrence_carry.cu", "recurrence_outputs", ["1152s"])
_states_kernel = hopper_kernel("recurrence_carry.cu", "recurrence_states", ["1152s"])
_summaries_kernel = hopper_kernel("recurrence_carry.cu", "recurrence_summaries", ["1152s"])
_join_kernel = hopper_kernel("recurrence_join.cu", "recurrence_join", ["96s"])
_gradients_kernel = hopper_kernel("recurrence_gradients.cu", "recurrence_gradients", ["1280s"])
_sums_kernel = hopper_kernel("recurrence_sums.cu", "recurrence_sums", ["136s"])

_CHUNK = 64
_SQUARE, _GATES = 8192, 512  # bytes of N and of the gates, for a chunk and head
_SUMMARY_BYTES = 112 * 1024  # as in recurrence.cuh
_KINDS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.float64: 3, torch.int32: 0, torch.int64: 1}
_HELD_STATES = 4  # of 64 value columns, in recurrence_gradients.cu
_NEVER = 2**31 - 1


class _Problem(NamedTuple):
    """`Problem` in recurrence.cuh."""

    sequences: int
    seq: int
    heads: int
    v_heads: int
    key_dim: int
    value_dim: int
    slots: int
    capacity: int
    kinds: int
    softplus: bool
    transposes_state: bool
    run: int
    scale: float


class _Cuts(NamedTuple):
    """`Cuts` in recurrence_plan.cuh."""

    piece: int
    forward_limit: int
    backward_limit: int


class _Options(NamedTuple):
    delta: bool
    scale: float | None
    returns_state: bool
    softplus: bool = False
    transposes_state: bool = False
    head_slope: float = 0.0  # a gate of this times h / heads for head h
    is_retention: bool = False  # a decay of 1 − 2^(−5−h)


class _Call(NamedTuple):
    problem: _Problem
    packed: bytes  # the problem
    cuts: _Cuts
    pieces: int  # at most
    variant: tuple[torch.dtype, int, bool]
    lanes: int  # the warp groups that carry one sequence's states
    groups: int  # of them in a block of the forward pass
    parts: int  # that the kernel of the gradients divides a key head's value heads into


def _cuts(batch: int, chunks: int, lanes: int, packed: bool, processors: int) -> _Cuts:
    """Cutting pays once the longest sequence takes longer than an even share of all the work, summaries included."""
    share = batch * chunks * lanes / processors
    pieces = processors // (batch * lanes)
    if pieces < 2 + packed:  # a pack is seldom one document, and two more launches cost the host
        return _Cuts(_NEVER, _NEVER, _NEVER)
    pieces *= 2 if packed and pieces < 12 else 1  # so that uneven ones even out
    pieces = min(pieces, math.isqrt(3 * chunks // 2))  # joining takes a step for each
    limits = int(1.75 * share) + 12, int(3.6 * share) + 20  # fitted on an H100
    return _Cuts(-(-chunks // pieces), *(limit if limit < chunks else _NEVER for limit in limits))


def _groups(slices: int, blocks: int, processors: int) -> int:
    """Two warp groups in a block share its loads, which pays once every multiprocessor has work."""
    return 2 if slices % 2 == 0 and blocks > processors else 1


def _parts(items: int, group: int, processors: int) -> int:
    """The divisor of a key head's value heads that finishes first, if a part costs half as much as a head."""
    divisors = [n for n in range(1, group + 1) if group % n == 0]
    return min(divisors, key=lambda n: -(-items * n // processors) * (group // n + 0.5) + 2 * (n > 1))


def _run(slots: int, parts: int, processors: int) -> int:
    """The chunks in a run that finish first, if loading states makes a chunk take 1.4 times as long."""
    return min((1, 2, 4), key=lambda n: -(-slots // n * parts // processors) * (n + 0.4))


@functools.lru_cache(maxsize=1024)
def _describe(
    keys: torch.Size, values: torch.Size, dtype: torch.dtype, device: int, sequences: int, slots: int, packed: bool,
    kinds: int, options: _Options,
) -> _Call:  # fmt: skip
    (batch, seq, heads, key_dim), (v_heads, value_dim) = keys, values[2:]
    slices = -(-value_dim // 64)
    lanes, processors = v_heads * slices, multiprocessors(device)
    cuts = _cuts(batch, slots // batch, lanes, packed, processors)
    extra = 0 if cuts.forward_limit == _NEVER else batch * ((slots // batch - 1) // cuts.piece)
    scale = key_dim**-0.5 if options.scale is None else options.scale
    parts = _parts(slots * heads, v_heads // heads, processors)
    holds_states = options.delta and key_dim > 64 and 2 <= lanes // (heads * parts) <= _HELD_STATES
    run = _run(slots, heads * parts, processors) if holds_states else 1
    sizes = sequences, seq, heads, v_heads, key_dim, value_dim, slots, sequences + extra
    problem = _Problem(*sizes, kinds, options.softplus, options.transposes_state, run, scale)
    variant = dtype, -(-key_dim // 64) * 64, options.delta
    groups = 1 if extra or packed else _groups(slices, sequences * lanes, processors)
    pieces = extra + min(sequences, extra)
    return _Call(problem, struct.pack("12if", *problem), cuts, pieces, variant, lanes, groups, parts)


def _call_of(k: Tensor, v: Tensor, small: Tensors, options: _Options) -> _Call:
    """`small` has the tensors of `Input` in recurrence.cuh."""
    kinds = sum(_KINDS[x.dtype] << 2 * i for i, x in enumerate(small) if x is not None)
    sequences, slots = count_slots(k, offsets := small[-1], _CHUNK)
    return _describe(k.shape, v.shape, k.dtype, k.get_device(), sequences, slots, offsets is not None, kinds, options)


def _new_states(like: Tensor, call: _Call) -> Tensor:
    p = call.problem
    widths = (p.value_dim, p.key_dim) if p.transposes_state else (p.key_dim, p.value_dim)
    return like.new_empty((p.sequences, p.v_heads, *widths), dtype=torch.float32)


def _new_pieces(like: Tensor, call: _Call) -> Tensor:
    return like.new_empty(call.pieces * call.lanes * 64 * call.variant[1], dtype=torch.float32)


def _join(call: _Call, reverse: bool, maps: Any, tensors: Tensors) -> None:
    """Gives each piece the state that it starts with. `tensors` are those of `Arguments` in recurrence_carry.cu."""
    device, (_, width, delta) = tensors[0].get_device(), call.variant
    variant, transitions = (*call.variant, reverse), call.problem.v_heads * width // 64 * (delta and not reverse)
    shared = shared_bytes(device)
    summarize = _summaries_kernel(device, variant, *((384, shared) if reverse else (256, _SUMMARY_BYTES)), early=True)
    launch_with_maps(summarize, call.pieces * (call.lanes + transitions), maps, tensors, call.packed)
    join = _join_kernel(device, variant, 128, shared, early=True)
    own = tensors[0], tensors[4 + reverse], tensors[8 + reverse], *tensors[12:14]
    launch_with_maps(join, call.pieces * call.lanes, (), own, call.packed)


def _maps(*tensors: Tensor) -> list[tuple[Tensor, int]]:
    return [(x, _CHUNK) for x in tensors]


def _fwd(
    needs: Needs, q: Tensor, k: Tensor, v: Tensor, first: Tensor | None, g: Tensor | None, beta: Tensor | None,
    slopes: Tensor | None, biases: Tensor | None, skips: Tensor | None, offsets: Tensor | None, options: _Options,
) -> tuple[Result, Tensors]:  # fmt: skip
    """β is `beta` plus the biases, after softplus if that is asked for. Without `g`, a gate is β times the slope."""
    q, k, v = map(mappable, (q, k, v))
    small = tuple(map(dense_if_given, (g, beta, slopes, biases, skips, offsets)))
    g, beta, slopes, biases, skips, offsets = small
    call, device = _call_of(k, v, small, options), k.get_device()
    p, width = call.problem, call.variant[1]
    records = p.slots * p.v_heads
    plan = k.new_empty(4 * p.slots + 16 * p.capacity, dtype=torch.int32)
    gates = k.new_empty(records * _GATES // 4, dtype=torch.float32)
    inverses = k.new_empty(records * _SQUARE // 2) if options.delta else None
    prepare = _prepare_kernel(device, call.variant, 128, 1024 + options.delta * 4 * (2 * _CHUNK * width + _GATES))
    tail = struct.pack("52s3ifi", call.packed, *call.cuts, options.head_slope, options.is_retention)
    tensors: Tensors = g, beta, slopes, biases, offsets, plan, gates, inverses
    launch_with_maps(prepare, 1 - -records // 4, _maps(k), tensors, tail)

    out, last = v.new_empty(v.shape), _new_states(v, call) if options.returns_state else None
    start = None if first is None else dense(cast(first, torch.float32))
    pieces = transitions = decays = None
    if call.pieces:
        pieces, decays = _new_pieces(k, call), gates.new_empty(call.pieces * p.v_heads)
        transitions = k.new_empty(call.pieces * p.v_heads * width * width) if options.delta else None
    maps = _maps(q, k, v, out, out)
    tensors = plan, gates, inverses, skips, start, None, last, None, pieces, None, None, None, transitions, decays, None
    if call.pieces:
        _join(call, False, maps, tensors)
    threads = 128 * (call.groups + 2)
    carry = _outputs_kernel(device, (*call.variant, call.groups), threads, shared_bytes(device), early=True)
    launch_with_maps(carry, p.capacity * call.lanes // call.groups, maps, tensors, call.packed)
    joined = (None,) * 3 if call.cuts.backward_limit == _NEVER else (pieces, transitions, decays)
    return out if last is None else (out, last), (q, k, v, first, *small, plan, gates, inverses, *joined)


def _add_up(call: _Call, dq: Tensor, dk: Tensor, head_sums: Tensor | None, d_heads: list[Any]) -> Tensors:
    p, wholes, packs = call.problem, (dq, dk), 0
    if call.parts > 1:
        wholes = dq.new_empty(shape := (*dq.shape[:2], p.heads, p.key_dim)), dq.new_empty(shape)
        packs = math.prod(shape) // 8
    head_blocks = 0 if head_sums is None else -(-3 * p.v_heads // 8)
    launch = _sums_kernel(dq.get_device(), (dq.dtype,), 256, early=True)
    tail = call.packed + struct.pack("=2i4xq", call.parts, head_blocks, packs)
    launch_with_maps(launch, head_blocks - -packs // 128, (), (dq, dk, *wholes, head_sums, *d_heads), tail)
    return wholes


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    q, k, v, d_out = map(mappable, (*saved[:3], grads[0]))
    others: Tensors = tuple(map(dense_if_given, saved[3:]))
    first, g, beta, slopes, _, skips, _, plan, gates, inverses, pieces, transitions, decays = others
    small, options = others[1:7], constants[-1]
    call, device = _call_of(k, v, small, options), k.get_device()
    p, width = call.problem, call.variant[1]

    start = None if first is None else cast(first, torch.float32)
    d_last = dense(cast(grads[1], torch.float32)) if options.returns_state else None
    d_first = _new_states(v, call) if needs[3] else None
    y, dv = v.new_empty(p.slots * call.lanes * _SQUARE // 2) if options.delta else None, v.new_empty(v.shape)
    states, d_states = (k.new_empty(p.slots * call.lanes * 64 * width) for _ in range(2))
    d_pieces = None if pieces is None else _new_pieces(k, call)
    maps = _maps(q, k, v, dv, d_out)
    by_direction = start, d_last, None, d_first, pieces, d_pieces, states, d_states
    tensors: Tensors = plan, gates, inverses, skips, *by_direction, transitions, decays, y
    if pieces is not None:
        _join(call, True, maps, tensors)
    carry = _states_kernel(device, call.variant, 384, shared_bytes(device), early=True)
    segments = p.sequences if pieces is None else p.capacity
    launch_with_maps(carry, 2 * segments * call.lanes, maps, tensors, call.packed)

    dq, dk = (k.new_empty((*k.shape[:2], p.heads * call.parts, p.key_dim)) for _ in range(2))
    dg, d_beta = (None if x is None else torch.empty_like(x) for x in (g, beta))
    head_sums = gates.new_empty((p.slots, 3, p.v_heads)) if any(needs[6:9]) else None
    finish = _gradients_kernel(device, call.variant, 384, shared_bytes(device), early=True)
    blocks = min(multiprocessors(device), -(-p.slots // p.run) * p.heads * call.parts)
    maps = _maps(q, k, d_out, dv if options.delta else v, dq, dk)
    tensors = plan, gates, states, d_states, y, slopes, dg, d_beta, head_sums
    launch_with_maps(finish, blocks, maps, tensors, call.packed + struct.pack("i", call.parts))
    d_heads = [torch.empty_like(x) if needed else None for x, needed in zip(small[2:5], needs[6:9], strict=True)]
    if call.parts > 1 or head_sums is not None:
        dq, dk = _add_up(call, dq, dk, head_sums, d_heads)
    return dq, dk, dv, None if d_first is None else cast(d_first, first.dtype), dg, d_beta, *d_heads


_apply = differentiable(_fwd, _bwd)


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, beta: Tensor, softmax_scale: float | None,
    initial_state: Tensor | None, output_final_state: bool, cu_seqlens: Tensor | None,
) -> Result:  # fmt: skip
    options = _Options(True, softmax_scale, output_final_state)
    return _apply(q, k, v, initial_state, g, beta, None, None, None, cu_seqlens, options)


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, softmax_scale: float | None, initial_state: Tensor | None,
    output_final_state: bool, cu_seqlens: Tensor | None,
) -> Result:  # fmt: skip
    return gated_delta_rule(q, k, v, None, beta, softmax_scale, initial_state, output_final_state, cu_seqlens)


def simple_gla(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, softmax_scale: float | None, initial_state: Tensor | None,
    output_final_state: bool, cu_seqlens: Tensor | None,
) -> Result:  # fmt: skip
    options = _Options(False, softmax_scale, output_final_state)
    return _apply(q, k, v, initial_state, g, None, None, None, None, cu_seqlens, options)


def retention(
    q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None, initial_state: Tensor | None,
    output_final_state: bool, cu_seqlens: Tensor | None,
) -> Result:  # fmt: skip
    options = _Options(False, softmax_scale, output_final_state, is_retention=True)
    return _apply(q, k, v, initial_state, None, None, None, None, None, cu_seqlens, options)


def lightning_attn(
    q: Tensor, k: Tensor, v: Tensor, layer_idx: int, num_layers: int, softmax_scale: float | None,
    initial_state: Tensor | None, output_final_state: bool, cu_seqlens: Tensor | None,
) -> Result:  # fmt: skip
    options = _Options(False, softmax_scale, output_final_state, head_slope=-8 * (1 - layer_idx / num_layers))
    return _apply(q, k, v, initial_state, None, None, None, None, None, cu_seqlens, options)


def mamba2_scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, dt_bias: Tensor | None, dt_softplus: bool,
    initial_state: Tensor | None, output_final_state: bool, cu_seqlens: Tensor | None,
) -> Result:  # fmt: skip
    options = _Options(False, 1.0, output_final_state, dt_softplus, transposes_state=True)
    return _apply(C, B, x, initial_state, None, dt, A, dt_bias, D, cu_seqlens, options)
