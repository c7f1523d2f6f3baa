// Finds the chunks and segments of a batch or of packed sequences, so that the host never reads a length.
#pragma once
#include "recurrence.cuh"

// `_Cuts` in recurrence.py. A pass cuts its sequences if the longest has more chunks than its limit.
struct Cuts {
    int piece;  // the most chunks in one
    int forward_limit, backward_limit;  // the second is never the lower
};

struct Sequences {
    const Problem& problem;
    const void* offsets;  // null for a batch

    int offset(int i) const {
        return problem.kind(OFFSETS) == INT64 ? int(((const i64*)offsets)[i]) : ((const int*)offsets)[i];
    }

    // A packed sequence's slots follow from its own offset, at the price of up to one empty slot for each.
    Segment whole(int i) const {
        if (!offsets) return {i, i, 0, problem.seq, i * count_chunks(problem.seq), 0, 1};
        const int first = offset(i);
        return {i, 0, first, offset(i + 1) - first, first / CHUNK + i, 0, 1};
    }

    Span span(int slot) const {
        int low = offsets ? 0 : slot / count_chunks(problem.seq);
        for (int high = offsets ? problem.sequences : 0; high - low > 1;) {
            const int middle = (low + high) / 2;
            if (offset(middle) / CHUNK + middle <= slot) low = middle;
            else high = middle;
        }
        const Segment s = whole(low);
        const int done = (slot - s.slot) * CHUNK;
        return {s.batch, s.first + done, max(min(s.count - done, CHUNK), 0), done == 0, s.count - done <= CHUNK};
    }
};

// One block's work. A table has the pieces first, each sequence's in order, and then the whole sequences from long to
// short, so that the GPU does not start a long one last.
struct Planner {
    static constexpr int BUCKETS = 64;

    int longest, pieces, starts[BUCKETS + 1];

    void fill(Segment* table, Segment* copy, const Sequences& all, int piece) {
        const auto put = [&](int i, Segment s) { table[i] = s, copy[i] = s; };
        const auto bucket = [&](int chunks) { return BUCKETS - 1 - chunks / (min(longest, piece) / BUCKETS + 1); };
        if (threadIdx.x <= BUCKETS) starts[threadIdx.x] = 0;
        if (threadIdx.x == 0) pieces = 0;
        __syncthreads();
        for (int i = threadIdx.x; i < all.problem.sequences; i += blockDim.x) {
            const Segment s = all.whole(i);
            const int chunks = count_chunks(s.count);
            if (chunks <= piece) {
                atomicAdd(starts + bucket(chunks) + 1, 1);
                continue;
            }
            const int count = (chunks + piece - 1) / piece, place = atomicAdd(&pieces, count);
            for (int j = 0, done = 0; j < count; ++j) {
                const int own = chunks / count + (j < chunks % count);
                const int tokens = min(own * CHUNK, s.count - done * CHUNK);
                put(place + j, {i, s.batch, s.first + done * CHUNK, tokens, s.slot + done, j, count});
                done += own;
            }
        }
        __syncthreads();
        if (threadIdx.x == 0) {
            starts[0] = pieces;
            for (int i = 0; i < BUCKETS; ++i) starts[i + 1] += starts[i];
        }
        __syncthreads();
        for (int i = threadIdx.x; i < all.problem.sequences; i += blockDim.x) {
            const Segment s = all.whole(i);
            if (count_chunks(s.count) <= piece) put(atomicAdd(starts + bucket(count_chunks(s.count)), 1), s);
        }
        for (int i = starts[BUCKETS] + threadIdx.x; i < all.problem.capacity; i += blockDim.x) put(i, {-1});
        __syncthreads();
    }

    void plan(Span* to, const Sequences& all, Cuts cuts) {
        if (threadIdx.x == 0) longest = 0;
        __syncthreads();
        for (int i = threadIdx.x; i < all.problem.sequences; i += blockDim.x) {
            atomicMax(&longest, count_chunks(all.whole(i).count));
        }
        __syncthreads();
        Segment *forward = all.problem.table(to, false), *backward = all.problem.table(to, true);
        const bool is_cut = longest > cuts.forward_limit, differs = is_cut && longest <= cuts.backward_limit;
        fill(forward, differs ? forward : backward, all, is_cut ? cuts.piece : longest);
        if (differs) fill(backward, backward, all, longest);
    }
};
