# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"
"""How programs divide the sequences between them, and the filter's window.

The sequences lie end to end, each followed by one spare place so that an empty one has an owner too. Each program
takes an equal span of the places, and works through its piece of every sequence that the span meets.
"""

import triton
import triton.language as tl
from torch import Tensor

from popcorn.impls._layout import count_rows
from popcorn.impls.triton.common.tiles import aligned, columns_for


def count_sequences(x: Tensor, offsets: Tensor | None) -> tuple[int, int, int]:
    """The sequences, the length of x, and the places. x is [batch, seq, hidden], or one token of each sequence."""
    sequences = x.shape[0] if offsets is None else offsets.shape[0] - 1
    return sequences, x.shape[1] if x.ndim == 3 else 1, count_rows(x) + sequences


def strip_for(width: int, warps: int, channels: int) -> tuple[int, int]:
    """Warps and columns of a program whose threads keep `channels` each. Narrow rows take fewer warps."""
    cols = columns_for(width, 32 * warps * channels)
    return max(1, cols // (32 * channels)), cols


def state_shape(sequences: int, weight: Tensor | None, width: int) -> tuple[int, ...]:
    return (sequences, width) if weight is None else (sequences, weight.shape[1] - 1, width)


@triton.jit
def _first_token(Offsets, n, seq):
    """Offsets are clamped, so that bad ones cannot reach outside the tensors."""
    return n * seq if Offsets is None else tl.minimum(tl.maximum(tl.load(Offsets + n).to(tl.int64), 0), seq)


@triton.jit
def _sequence_at(Offsets, place, sequences, seq):
    if Offsets is None:
        found = place // (seq + 1)
    else:
        found, beyond = tl.zeros((), tl.int64), sequences.to(tl.int64)
        while found + 1 < beyond:
            middle = (found + beyond) >> 1
            begun = _first_token(Offsets, middle, seq) + middle <= place
            found, beyond = tl.where(begun, middle, found), tl.where(begun, beyond, middle)
    return found


@triton.jit
def own_sequences(Offsets, share, span, sequences, seq):
    """The range of the sequences that a program meets."""
    low = share.to(tl.int64) * span
    last = _sequence_at(Offsets, low + span - 1, sequences, seq)
    return _sequence_at(Offsets, low, sequences, seq), tl.minimum(last + 1, sequences)


@triton.jit
def own_piece(Offsets, n, share, span, seq):
    """Sequence n's first token and length, and the program's part of it. Exactly one part starts at 0."""
    first = _first_token(Offsets, n, seq)
    length = tl.maximum(_first_token(Offsets, n + 1, seq) - first, 0)
    low = share.to(tl.int64) * span - (first + n)
    return first, length.to(seq.dtype), tl.maximum(low, 0).to(seq.dtype), tl.minimum(low + span, length).to(seq.dtype)


@triton.jit
def token_at(X, first, t, stride, UNIT: tl.constexpr):
    return X + (first + t) * aligned(stride, UNIT)


@triton.jit
def load_tokens(X, first, t, end, stride, col, exists, STEP: tl.constexpr, UNIT: tl.constexpr):
    """STEP tokens from t on, with zeros from `end` on. They stay narrow, so that no load waits for another."""
    source, tokens = token_at(X, first, t, stride, UNIT) + col, ()
    for i in tl.static_range(STEP):
        tokens += (tl.load(source, exists & (i < end - t), 0.0),)
        source += aligned(stride, UNIT)
    return tokens


@triton.jit
def load_history(X, State, n, first, t, x_stride, width, col, exists, TAPS: tl.constexpr, UNIT: tl.constexpr):
    """The TAPS − 1 tokens before token t of sequence n, oldest first. Before token 0 come the state's, or zeros."""
    tokens = ()
    for i in tl.static_range(1 - TAPS, 0):
        source = token_at(X, first, t + i, x_stride, UNIT)
        if State is None:
            tokens += (tl.load(source + col, exists & (t + i >= 0), 0.0),)
        else:
            source = tl.where(t + i >= 0, source, token_at(State, (n + 1) * (TAPS - 1), t + i, width, UNIT))
            tokens += (tl.load(source + col, exists, 0.0),)
    return tokens


@triton.jit
def load_taps(Weight, col, exists, TAPS: tl.constexpr):
    if Weight is None:
        taps = (1.0, -1.0)
    else:
        taps = ()
        for i in tl.static_range(TAPS):
            taps += (tl.load(Weight + col * TAPS + i, exists, 0.0).to(tl.float32),)
    return taps


@triton.jit
def filtered(total, taps, window, AT: tl.constexpr, DIRECTION: tl.constexpr, TAPS: tl.constexpr):
    """Adds the taps' products with the window's entries, which are counted from AT."""
    for i in tl.static_range(TAPS):
        total += taps[i] * window[AT + DIRECTION * i].to(tl.float32)
    return total


@triton.jit
def latest(window, STEP: tl.constexpr, TAPS: tl.constexpr):
    """The last TAPS − 1 tokens of a window, which the next step starts from."""
    kept = ()
    for i in tl.static_range(TAPS - 1):
        kept += (window[STEP + i],)
    return kept
