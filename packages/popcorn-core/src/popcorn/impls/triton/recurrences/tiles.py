# mypy: allow-untyped-defs, allow-incomplete-defs
"""Where a chunk lies, and how its tiles are read, written and multiplied.

What is kept for each chunk is indexed by its slot. Packed sequence n takes the slots from ⌊start / CHUNK⌋ + n on,
which leaves some unused but needs no table, and no more than ⌊tokens / CHUNK⌋ + sequences of them.
"""

import triton
import triton.language as tl


@triton.jit
def find_sequence(Offsets, sequence, seq, CHUNK: tl.constexpr):
    """A sequence's first token, its length and its first slot."""
    sequence = sequence.to(tl.int64)
    if Offsets is None:
        start, length, slot = sequence * seq, seq, sequence * tl.cdiv(seq, CHUNK)
    else:
        # The offsets are clamped, so that wrong ones cannot reach outside the tensors.
        start = tl.minimum(tl.maximum(tl.load(Offsets + sequence).to(tl.int64), 0), seq)
        end = tl.minimum(tl.maximum(tl.load(Offsets + sequence + 1).to(tl.int64), start), seq)
        length, slot = (end - start).to(seq.dtype), start // CHUNK + sequence
    return start, length, slot


@triton.jit
def find_chunk(Offsets, slot, seq, sequences, CHUNK: tl.constexpr):
    """The first token of a slot's chunk and its number of tokens, which is not positive for an unused slot."""
    if Offsets is None:
        sequence = slot // tl.cdiv(seq, CHUNK)
    else:
        sequence, beyond = tl.zeros_like(sequences), sequences
        while beyond - sequence > 1:
            middle = (sequence + beyond) // 2
            reached = tl.load(Offsets + middle) // CHUNK + middle <= slot
            sequence, beyond = tl.where(reached, middle, sequence), tl.where(reached, beyond, middle)
    start, length, first_slot = find_sequence(Offsets, sequence, seq, CHUNK)
    before = (slot - first_slot) * CHUNK
    return start + before, tl.where(before < 0, 0, tl.minimum(length - before, CHUNK)).to(tl.int32)


@triton.jit
def _addresses(X, first, row, col, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    # With the terms in this order, a thread's rows are constant offsets from one pointer and need no registers.
    return X + first * WIDTH + col + row.to(tl.int64) * (HEADS * WIDTH)


@triton.jit
def load_tile(X, first, rows, row, col, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    """One head of [tokens, HEADS, WIDTH], from the row `first` = token · HEADS + head on, padded with zeros."""
    return tl.load(_addresses(X, first, row, col, HEADS, WIDTH), (row < rows) & (col < WIDTH), 0.0)


@triton.jit
def store_tile(X, first, rows, row, col, HEADS: tl.constexpr, WIDTH: tl.constexpr, tile):
    tl.store(_addresses(X, first, row, col, HEADS, WIDTH), tile.to(X.dtype.element_ty), (row < rows) & (col < WIDTH))


@triton.jit
def product(a, b, onto=None):
    """a @ b + onto, which for float32 operands is as accurate as float32."""
    return tl.dot(a, b, onto, input_precision="tf32x3" if a.dtype == tl.float32 else None)


@triton.jit
def bounded_operand(x, dtype: tl.constexpr):
    """An operand of moderate size, for products as accurate as `dtype`. float16 has three bits more than bfloat16."""
    return x.to(tl.float32 if dtype == tl.float32 else tl.float16)


@triton.jit
def narrowed(x, dtype: tl.constexpr):
    """x in `dtype`. Left to itself, the compiler gives each bfloat16 a register if it is ever widened again."""
    if dtype == tl.bfloat16:
        x = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], tl.bfloat16, is_pure=True, pack=2)
    return x.to(dtype)


@triton.jit
def widened(x):
    """x in float32, converted anew at each use, where the compiler would keep the wide copy in registers."""
    if x.dtype == tl.bfloat16:
        unpack: tl.constexpr = (
            "{ .reg .b32 pair; mov.b32 pair, $2; shl.b32 $0, pair, 16; and.b32 $1, pair, 0xffff0000; }"
        )
        x = tl.inline_asm_elementwise(unpack, "=r,=r,r", [x], tl.float32, is_pure=False, pack=2)
    return x.to(tl.float32)
