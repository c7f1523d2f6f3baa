# mypy: allow-untyped-defs, allow-incomplete-defs
"""One token of a convolution or of the delta rule. Each program reads its part of the state and then overwrites it."""

import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import can_start_early
from popcorn.impls._layout import block_for, dense_if_given, empty_rows
from popcorn.impls.triton.common.activation_functions import log_logistic, logistic, silu
from popcorn.impls.triton.decoding.common import early, in_place, wait_for_inputs, with_dense_heads
from popcorn.plugin import dense

_CHANNELS, _VALUES = 128, 16  # for each program


@early
@triton.jit
def _convolution_kernel(
    X, State, Weight, Bias, Active, Y,
    HIDDEN: tl.constexpr, TAPS: tl.constexpr, SILU: tl.constexpr, CHANNELS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(EARLY)
    BLOCKS: tl.constexpr = (HIDDEN + CHANNELS - 1) // CHANNELS
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    channel = tl.program_id(0) % BLOCKS * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    tap = tl.arange(0, triton.next_power_of_2(TAPS))[None, :]
    exists, at = channel < HIDDEN, (row * HIDDEN + channel) * TAPS + tap
    inside = exists & (tap < TAPS)
    window = tl.load(State + at + 1, exists & (tap < TAPS - 1), 0.0)
    window = tl.where(tap == TAPS - 1, tl.load(X + row * HIDDEN + channel, exists, 0.0), window)
    y = tl.sum(window.to(tl.float32) * tl.load(Weight + channel * TAPS + tap, inside, 0.0).to(tl.float32), 1)[:, None]
    if Bias is not None:
        y += tl.load(Bias + channel, exists).to(tl.float32)
    if SILU:
        y = silu(y)[0]
    tl.store(Y + row * HIDDEN + channel, y, exists)
    if Active is not None:
        inside &= tl.load(Active + row)
    tl.debug_barrier()  # another thread may have read the entry that this one overwrites
    tl.store(State + at, window, inside)


def causal_conv1d_update(
    x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, active: Tensor | None
) -> Tensor:
    (batch, hidden, taps), y = state.shape, empty_rows(x)
    constants = hidden, taps, activation is not None, _CHANNELS, can_start_early(x.get_device())
    with in_place(state) as own:
        tensors = dense(x), own, dense(weight), dense_if_given(bias), dense_if_given(active), y
        _convolution_kernel(batch * -(-hidden // _CHANNELS), 4, tensors, (), (), constants, 1)
    return y


@early
@triton.jit(do_not_specialize=["q_row", "q_head", "k_row", "k_head", "v_row", "v_head"])
def _delta_kernel(
    Q, K, V, G, Beta, State, ALog, DtBias, Active, Out, q_row, q_head, k_row, k_head, v_row, v_head, scale,
    HEADS: tl.constexpr, V_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    NORMALIZE: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, EARLY: tl.constexpr, PREFETCH: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(EARLY and not PREFETCH)
    BLOCKS: tl.constexpr = (VALUE_DIM + VALUES - 1) // VALUES
    owner = (tl.program_id(0) // BLOCKS).to(tl.int64)
    row, head = owner // V_HEADS, owner % V_HEADS
    key, value = tl.arange(0, KEYS)[:, None], tl.program_id(0) % BLOCKS * VALUES + tl.arange(0, VALUES)[None, :]
    at, inside = (owner * KEY_DIM + key) * VALUE_DIM + value, (key < KEY_DIM) & (value < VALUE_DIM)
    state = tl.load(State + at, inside, 0.0)
    wait_for_inputs(EARLY and PREFETCH)
    q = tl.load(Q + row * q_row + head // (V_HEADS // HEADS) * q_head + key, key < KEY_DIM, 0.0).to(tl.float32)
    k = tl.load(K + row * k_row + head // (V_HEADS // HEADS) * k_head + key, key < KEY_DIM, 0.0).to(tl.float32)
    v = tl.load(V + row * v_row + head * v_head + value, value < VALUE_DIM, 0.0).to(tl.float32)
    g, beta = tl.load(G + owner).to(tl.float32), tl.load(Beta + owner).to(tl.float32)
    if NORMALIZE:
        q *= tl.rsqrt(tl.sum(q * q) + 1e-6)
        k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
    if ALog is not None:
        g = tl.exp(tl.load(ALog + head).to(tl.float32)) * log_logistic(-g - tl.load(DtBias + head).to(tl.float32))[0]
        beta = logistic(beta)[0]
    state = state.to(tl.float32) * tl.exp(g)
    state += k * (beta * (v - tl.sum(state * k, 0)[None, :]))
    tl.store(Out + owner * VALUE_DIM + value, scale * tl.sum(state * q, 0)[None, :], value < VALUE_DIM)
    if Active is not None:
        inside &= tl.load(Active + row)
    tl.debug_barrier()
    tl.store(State + at, state, inside)


@early
@triton.jit(do_not_specialize=["gate_row", "gate_head"])
def _gating_kernel(
    Out, Gate, Gain, gate_row, gate_head, eps,
    V_HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, VALUES: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """The gated norm of a head, in place. A kernel that did not start early would keep the next ones from doing so."""
    wait_for_inputs(EARLY)
    owner, value = tl.program_id(0).to(tl.int64), tl.arange(0, VALUES)
    inside, gate_at = value < VALUE_DIM, owner // V_HEADS * gate_row + owner % V_HEADS * gate_head + value
    o = tl.load(Out + owner * VALUE_DIM + value, inside, 0.0).to(tl.float32)
    gain, gate = tl.load(Gain + value, inside).to(tl.float32), tl.load(Gate + gate_at, inside).to(tl.float32)
    o *= tl.rsqrt(tl.sum(o * o) / VALUE_DIM + eps)
    tl.store(Out + owner * VALUE_DIM + value, o * gain * silu(gate)[0], inside)


def gated_delta_rule_update(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, softmax_scale: float | None,
    normalize: bool, A_log: Tensor | None, dt_bias: Tensor | None, active: Tensor | None, gate: Tensor | None,
    norm_weight: Tensor | None, eps: float, prefetch: bool,
) -> Tensor:  # fmt: skip
    (q, k, v), is_early = map(with_dense_heads, (q, k, v)), can_start_early(q.get_device())
    (batch, v_heads, key_dim, value_dim), out = state.shape, empty_rows(v)
    strides, scale = (*q.stride()[:2], *k.stride()[:2], *v.stride()[:2]), softmax_scale
    sizes = q.shape[1], v_heads, key_dim, value_dim, normalize, block_for(key_dim), _VALUES
    floats, programs = (key_dim**-0.5 if scale is None else float(scale),), batch * v_heads * -(-value_dim // _VALUES)
    with in_place(state) as own:
        tensors = q, k, v, dense(g), dense(beta), own, *map(dense_if_given, (A_log, dt_bias, active)), out
        _delta_kernel(programs, 2, tensors, strides, floats, (*sizes, is_early, prefetch and own is state), 1)
    if gate is not None and norm_weight is not None and out.numel():
        gate, constants = with_dense_heads(gate), (v_heads, value_dim, block_for(value_dim), is_early)
        _gating_kernel(
            batch * v_heads, 1, (out, gate, dense(norm_weight)), gate.stride()[:2], (float(eps),), constants, 1
        )
    return out
