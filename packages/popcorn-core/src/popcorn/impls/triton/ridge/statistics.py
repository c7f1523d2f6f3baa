# mypy: allow-untyped-defs, allow-incomplete-defs
"""A and B at the start of each chunk, and the gradients of those at its end.

The float32 solve gets A and the keys as they are. The 16-bit solve gets them with each channel divided by √λ. The ridge
is then the identity, and all eigenvalues are 1 but those of the recent keys. Both are also divided by a peak, which
brings them into the range of float16, with its three bits more than bfloat16.
"""

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.common.accumulators import transposed_sums
from popcorn.impls.triton.recurrences.decay import HEAD_ROWS, _decays_between, sum_head_gates
from popcorn.impls.triton.recurrences.tiles import find_chunk, find_sequence, load_tile, product, store_tile
from popcorn.impls.triton.ridge.condition import condition_of_keys, ridge_fits

# A chunk's rows in Gates: those of `sum_head_gates`, β, the two peaks, the most that the chunk adds to that of A, and
# what its keys add to the condition. The last two hold a mark each: ill-conditioned, and taken by the float32 kernels.
GATE_ROWS = tl.constexpr(HEAD_ROWS.value + 7)
_ROWS = [*map(tl.constexpr, range(GATE_ROWS.value))]
FROM_START, TO_END, _COARSE, _FINE, ACROSS, BETA, KEY_PEAK, A_PEAK, _GROWTH, KEY_CONDITION, ILL, _PRECISE = _ROWS


@triton.jit
def own_chunk(Offsets, seq, sequences, HEADS: tl.constexpr, CHUNK: tl.constexpr):
    """This program's place among chunks and heads, its head, its first row in [tokens, HEADS, ...], and its tokens."""
    head = tl.program_id(0) % HEADS
    start, count = find_chunk(Offsets, tl.program_id(0) // HEADS, seq, sequences, CHUNK)
    return tl.program_id(0).to(tl.int64), head, start * HEADS + head, count


@triton.jit
def gates_at(Gates, place, row, token, CHUNK: tl.constexpr):
    return tl.load(Gates + (place * GATE_ROWS + row) * CHUNK + token)


@triton.jit
def gate_row(Gates, place, row, CHUNK: tl.constexpr):
    return gates_at(Gates, place, row, tl.arange(0, CHUNK), CHUNK)


@triton.jit
def is_precise(Gates, CHUNK: tl.constexpr):
    """Whether the float32 kernels take this program's chunk."""
    return gates_at(Gates, tl.program_id(0).to(tl.int64), _PRECISE, 0, CHUNK) != 0


@triton.jit
def decays_within(Gates, place, t, j, dtype: tl.constexpr, CHUNK: tl.constexpr):
    """The decay from j to t at (t, j), and 0 for later j."""
    coarse_to, fine_to = gates_at(Gates, place, _COARSE, t, CHUNK), gates_at(Gates, place, _FINE, t, CHUNK)
    coarse, fine = gates_at(Gates, place, _COARSE, j, CHUNK), gates_at(Gates, place, _FINE, j, CHUNK)
    return tl.where(t[:, None] >= j[None, :], _decays_between(coarse_to, fine_to, coarse, fine, dtype), 0.0)


@triton.jit
def weights_within(Gates, place, t, dtype: tl.constexpr, CHUNK: tl.constexpr):
    """The rows t of W."""
    decays = decays_within(Gates, place, t, tl.arange(0, CHUNK), dtype, CHUNK)
    return decays * gate_row(Gates, place, BETA, CHUNK)[None, :]


@triton.jit
def load_diagonal(A, place, rows, DIM: tl.constexpr, WIDTH: tl.constexpr):
    channel = tl.arange(0, WIDTH)
    return tl.load(A + place * (DIM * DIM) + channel * (DIM + 1), channel < rows, 0.0)


@triton.jit
def load_ridge(Lamb, head, channel, DIM: tl.constexpr):
    return tl.load(Lamb + head * DIM + channel, channel < DIM, 1.0).to(tl.float32)


@triton.jit
def _roots(Lamb, head, channel, DIM: tl.constexpr):
    return tl.rsqrt(load_ridge(Lamb, head, channel, DIM))


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences"])
def prepare_kernel(
    K, G, Beta, Lamb, Offsets, Gates, Keys, Roots, seq, sequences,
    HEADS: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Fills Gates, but for what the sweeps and the 16-bit solve set.

    For 16-bit inputs it also scales the keys, and Roots gets each head's 1 / √λ and √λ. Otherwise both are None.
    """
    place, head, first, count = own_chunk(Offsets, seq, sequences, HEADS, CHUNK)
    token, channel, Own = tl.arange(0, CHUNK), tl.arange(0, WIDTH), Gates + place * (GATE_ROWS * CHUNK)
    beta = tl.load(Beta + first + token * HEADS, token < count, 0.0).to(tl.float32)
    sum_head_gates(tl.load(G + first + token * HEADS, token < count, 0.0), Own, CHUNK)
    tl.store(Own + BETA * CHUNK + token, beta)
    tl.store(Own + _PRECISE * CHUNK, 1.0 if Keys is None else 0.0)
    if Keys is not None:
        roots = _roots(Lamb, head, channel, DIM)
        keys = load_tile(K, first, count, token[:, None], channel[None, :], HEADS, DIM) * roots[None, :]
        # As a power of two, the peak does not let later keys bear on the rounding of earlier ones.
        peak = tl.exp2(tl.ceil(tl.log2(tl.maximum(tl.max(tl.abs(keys)), 2.0**-12))))
        scaled = (keys * (1 / peak)).to(tl.float16)
        tl.store(Keys + (place * CHUNK + token[:, None]) * WIDTH + channel[None, :], scaled)
        tl.store(Own + KEY_PEAK * CHUNK + token, peak)
        tl.store(Own + A_PEAK * CHUNK + token, 0.0)
        if place < HEADS:
            tl.store(Roots + 2 * head * WIDTH + channel, roots)
            tl.store(Roots + (2 * head + 1) * WIDTH + channel, 1 / roots)
        tl.debug_barrier()  # other threads wrote the decays
        written = beta * gate_row(Gates, place, TO_END, CHUNK)
        tl.store(Own + _GROWTH * CHUNK + token, tl.sum(tl.max(keys * keys, 1) * tl.abs(written), 0))
        condition = condition_of_keys(scaled, weights_within(Gates, place, token, tl.float16, CHUNK)) * peak * peak
        fits = ridge_fits(roots, channel < DIM, K.dtype.element_ty)
        tl.store(Own + KEY_CONDITION * CHUNK + token, tl.where(fits, condition, float("inf")))


@triton.jit
def _any_ill(Gates, first_place, chunks, HEADS: tl.constexpr, CHUNK: tl.constexpr):
    found = tl.zeros((128,), tl.float32)
    for done in range(0, chunks, 128):
        chunk = done + tl.arange(0, 128)
        found += tl.load(Gates + ((first_place + chunk * HEADS) * GATE_ROWS + ILL) * CHUNK, chunk < chunks, 0.0)
    return tl.max(found, 0) > 0


@Launcher
@triton.jit(do_not_specialize=["seq"])
def sweep_kernel(
    Left, RightA, RightB, Lamb, Gates, Offsets, Entering, Leaving, KeptA, KeptB, A, B, DAcross, seq,
    HEADS: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """One tile of each of two decayed sums of left_t right_tᵀ. Entering and Leaving may be None.

    Forward, these are k kᵀ and k vᵀ. Backward they are x yᵀ, whose sum is minus the transpose of A's gradient, and x
    times the gradient of o; DAcross then gets each row's share of the gradient of the chunk's whole decay.

    If KeptA is float32, this takes 16-bit inputs only in the sequences and heads that have an ill-conditioned chunk,
    and marks all their chunks for the other float32 kernels. KeptA and KeptB may then be A and B.
    """
    PRECISE: tl.constexpr = KeptA.dtype.element_ty == tl.float32
    operand: tl.constexpr = KeptB.dtype.element_ty
    BACKWARD: tl.constexpr = DAcross is not None
    DOWN: tl.constexpr = WIDTH // ROWS
    ALONG: tl.constexpr = WIDTH // COLS
    tile, owner = tl.program_id(0) % (DOWN * ALONG), tl.program_id(0) // (DOWN * ALONG)
    start, length, first_slot = find_sequence(Offsets, owner // HEADS, seq, CHUNK)
    row, col = tile // ALONG * ROWS + tl.arange(0, ROWS), tile % ALONG * COLS + tl.arange(0, COLS)
    token, own = tl.arange(0, CHUNK)[:, None], owner.to(tl.int64) * (2 * DIM)
    rows, cols = row[:, None], col[None, :]
    a_rows, a_cols, sign = cols if BACKWARD else rows, rows if BACKWARD else cols, -1.0 if BACKWARD else 1.0
    a, b = tl.zeros((ROWS, COLS), tl.float32), tl.zeros((ROWS, COLS), tl.float32)
    head, peak = owner % HEADS, tl.zeros((ROWS, 1), tl.float32)
    chunks = tl.cdiv(length, CHUNK)
    if PRECISE and RightB.dtype.element_ty != tl.float32:  # noqa: SIM102 - the first is known to the compiler
        if not _any_ill(Gates, first_slot * HEADS + head, chunks, HEADS, CHUNK):
            return
    scales = _roots(Lamb, head, rows, DIM) * _roots(Lamb, head, cols, DIM)
    scales = 1 / scales if BACKWARD else scales
    if Entering is not None:
        a = load_tile(Entering, own, DIM, a_rows, a_cols, 2, DIM).to(tl.float32) * sign
        b = load_tile(Entering, own + 1, DIM, rows, cols, 2, DIM).to(tl.float32)
        if not BACKWARD:
            channel = tl.arange(0, WIDTH)
            diagonal = tl.load(Entering + own * DIM + channel * (2 * DIM + 1), channel < DIM, 0.0).to(tl.float32)
            roots = _roots(Lamb, head, channel, DIM)
            peak += tl.max(diagonal * roots * roots, 0)
    for step in tl.range(chunks, num_stages=STAGES):
        chunk = chunks - 1 - step if BACKWARD else step
        first, count = (start + chunk * CHUNK) * HEADS + head, length - chunk * CHUNK
        place = (first_slot + chunk) * HEADS + head
        left = load_tile(Left, first, count, token, row[None, :], HEADS, DIM).to(operand)
        right_a = load_tile(RightA, first, count, token, cols, HEADS, DIM).to(operand)
        right_b = load_tile(RightB, first, count, token, cols, HEADS, DIM).to(operand)
        if BACKWARD:
            weights = gate_row(Gates, place, FROM_START, CHUNK)
        else:
            weights = gate_row(Gates, place, TO_END, CHUNK) * gate_row(Gates, place, BETA, CHUNK)
        Own = Gates + place * (GATE_ROWS * CHUNK) + tl.arange(0, ROWS) % CHUNK
        across = tl.load(Own + ACROSS * CHUNK)[:, None]
        if BACKWARD:
            d_across = b * load_tile(B, place * DIM, DIM, rows, cols, 1, DIM)
            kept = load_tile(A, place * DIM, DIM, rows, cols, 1, DIM)
            if not PRECISE:
                kept = kept * scales * tl.load(Own + A_PEAK * CHUNK)[:, None]
            tl.store(DAcross + (place * ALONG + tile % ALONG) * WIDTH + row, tl.sum(d_across - a * kept, 1))
            if PRECISE:
                tl.debug_barrier()  # other threads read what is overwritten next
            store_tile(KeptA, place * DIM, DIM, rows, cols, 1, DIM, a)
        elif PRECISE:
            store_tile(KeptA, place * DIM, DIM, rows, cols, 1, DIM, a)
            tl.store(Gates + (place * GATE_ROWS + _PRECISE) * CHUNK, 1.0, tile == 0)
        else:
            peak = tl.maximum(peak, 1e-30)
            store_tile(KeptA, place * DIM, DIM, rows, cols, 1, DIM, a * (1 / peak) * scales)
            tl.store((Own + A_PEAK * CHUNK)[:, None], peak, (tile == 0) & (rows < CHUNK))
            peak = peak * across + tl.load(Own + _GROWTH * CHUNK)[:, None]
        store_tile(KeptB, place * DIM, DIM, rows, cols, 1, DIM, b)
        weighted = transposed_sums(left) * weights[None, :]
        rounded = weighted.to(left.dtype)
        a, b = product(rounded, right_a, a * across), product(rounded, right_b, b * across)
        if not PRECISE and not BACKWARD:
            # The solve magnifies the errors of A by up to its condition number, so this adds back the rounding.
            a = product((weighted - rounded).to(left.dtype), right_a, a)
    if Leaving is not None:
        store_tile(Leaving, own, DIM, a_rows, a_cols, 2, DIM, a * sign)
        store_tile(Leaving, own + 1, DIM, rows, cols, 2, DIM, b)
