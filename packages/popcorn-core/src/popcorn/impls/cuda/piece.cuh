// A block's part of a row, for kernels in which every element stands alone.
#pragma once
#include "packs.cuh"

// `pieces` blocks share a row, which may be a whole tensor, and each thread takes PACKS packs.
template <typename T, bool ALIGNED, int PACKS> struct Piece {
    struct Loaded {
        Pack packs[PACKS];
        Values<T> operator[](int i) const { return unpack<T>(packs[i]); }
    };

    i64 row, start;
    int first, width;  // both counted from `start`

    Piece(i64 row_width, unsigned pieces) : row(blockIdx.x / pieces) {
        i64 span = blockDim.x * PACKS * PER_PACK<T>;
        i64 begin = blockIdx.x % pieces * span - overhang<T, ALIGNED>(row, row_width);
        start = ALIGNED ? begin : max(begin, i64(0));
        first = begin - start + threadIdx.x * PER_PACK<T>;
        width = min(row_width - start, span);
    }

    // Calls visit(i, first column) for this thread's packs.
    template <typename Visit> void each_pack(Visit visit) const {
        UNROLLED (int i = 0; i < PACKS; ++i) {
            int col = first + i * blockDim.x * PER_PACK<T>;
            if (col < width) visit(i, col);
        }
    }

    Loaded read(const T* tensor, i64 stride) const {
        Loaded loaded;
        each_pack([&](int i, int col) { loaded.packs[i] = load<ALIGNED>(tensor + row * stride + start, col, width); });
        return loaded;
    }

    void write(T* tensor, i64 stride, int col, Values<T> values) const {
        store<ALIGNED>(tensor + row * stride + start, col, width, to_pack<T>(values));
    }
};
