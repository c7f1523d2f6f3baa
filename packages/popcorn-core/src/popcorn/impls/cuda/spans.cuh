// Shares the chunks of all sequences and heads evenly among the blocks, with no table and no help from the host.
//
// Chunks are numbered by head and then by slot, and a block takes a span of those numbers. Packed sequence n has the
// slots from ⌊start / CHUNK⌋ + n on, of which the last may be unused. An empty one has a chunk without tokens.
#pragma once
#include "hopper.cuh"

constexpr int CHUNK = 64;

struct Chunk {
    int index, head, key_head, sequence, token;
    int before, left;  // the sequence's tokens before the chunk, and from its start on

    // Whether it is where a walk in this direction enters its sequence.
    template <int STEP> bool enters() const { return STEP > 0 ? before == 0 : left <= CHUNK; }
};

struct Span {
    int start, end;

    bool holds(const Chunk& chunk) const { return chunk.index >= start && chunk.index < end; }
};

struct Sequences {
    const void* offsets;  // null for a batch
    int has_wide_offsets, seq, count, slots, heads, key_heads;
    int unit;  // spans are multiples of this many chunks

    Span span() const {
        const i64 units = slots * heads / unit;
        return {int(blockIdx.x * units / gridDim.x) * unit, int((blockIdx.x + 1) * units / gridDim.x) * unit};
    }

    // Clamped, so that wrong offsets cannot reach outside the tensors.
    int offset(int n) const {
        const i64 given = has_wide_offsets ? ((const i64*)offsets)[n] : ((const int*)offsets)[n];
        return uniform(int(min(max(given, i64(0)), i64(seq))));
    }

    // The nearest chunk from `index` on in the direction STEP. Past either end only its index means anything.
    template <int STEP> Chunk find(int index) const {
        for (; index >= 0 && index < slots * heads; index += STEP) {
            const int head = index / slots, key_head = head / (heads / key_heads), slot = index % slots;
            if (!offsets) {
                const int each = slots / count, sequence = slot / each, before = slot % each * CHUNK;
                return {index, head, key_head, sequence, sequence * seq + before, before, seq - before};
            }
            int sequence = 0;
            for (int beyond = count; beyond - sequence > 1;) {
                const int middle = (sequence + beyond) / 2;
                (offset(middle) / CHUNK + middle <= slot ? sequence : beyond) = middle;
            }
            const int start = offset(sequence), length = max(offset(sequence + 1) - start, 0);
            const int before = (slot - start / CHUNK - sequence) * CHUNK;
            if (before >= 0 && before < max(length, 1)) {
                return {index, head, key_head, sequence, start + before, before, length - before};
            }
        }
        return {index};
    }

    template <int STEP> Chunk first(Span span) const { return find<STEP>(STEP > 0 ? span.start : span.end - 1); }

    template <int STEP> Chunk after(const Chunk& c) const {
        if (c.enters<-STEP>()) return find<STEP>(c.index + STEP);
        constexpr int MOVED = STEP * CHUNK;
        return {c.index + STEP, c.head, c.key_head, c.sequence, c.token + MOVED, c.before + MOVED, c.left - MOVED};
    }
};
