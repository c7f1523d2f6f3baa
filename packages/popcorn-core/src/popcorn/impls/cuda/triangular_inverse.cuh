// N = −L (I + β L)⁻¹ for a strictly lower triangular L of 64 × 64 and a diagonal β, in the registers of one warp.
//
// With it, (I + β L)⁻¹ = I + β N and (I + L β)⁻¹ = I + N β. If N is known for two neighbouring diagonal blocks, the block
// below the first is −(I + N₂ β) L₂₁ (I + β N₁). Unlike a power series, this forms no terms larger than the result's.
// Operands are float16 whatever the keys are, as they lie near 1 and the extra bits count.
#pragma once
#include "fragment_ptx.cuh"
#include "hopper.cuh"

// 16 × 16 numbers, at the places that `fragment_row` and `fragment_column` give.
struct Block16 {
    float halves[2][4];

    float& operator[](int i) { return halves[i / 4][i % 4]; }

    template <typename T> void add_product(Pack left, Pack right) {
        UNROLLED (int i = 0; i < 2; ++i) warp_product<T>(halves[i], left.words, right.words[2 * i], right.words[2 * i + 1]);
    }
};

// The block whose entry i is value(i), as the left side of a product.
template <typename T = fp16, typename Value> Pack as_left(Value value) {
    Pack pack;
    UNROLLED (int i = 0; i < 4; ++i) pack.words[i] = round_pair<T>(value(2 * i), value(2 * i + 1));
    return pack;
}

template <typename Value> Pack as_right(Value value) {
    Pack pack = as_left(value);
    UNROLLED (int i = 0; i < 4; ++i) pack.words[i] = transposed_matrix(pack.words[i]);
    return pack;
}

// Calls emit(row, column, block) for the blocks of N on and under the diagonal. It reads only L's entries under it.
template <typename Emit> void invert_triangle(Block16 (&lower)[4][4], const float* rates, Emit emit) {
    const auto identity = [](int i) { return float(fragment_row(i) == fragment_column(i)); };
    // Whether entry i joins two diagonal blocks of this size.
    const auto joins = [](int i, int size) {
        return (fragment_row(i) ^ fragment_column(i)) / size == 1 && fragment_row(i) & size;
    };
    Pack lefts[4], rights[4][4];  // −(I + N β) on the diagonal, and I + β N
    UNROLLED (int b = 0; b < 4; ++b) {
        Block16 n;
        UNROLLED (int i = 0; i < 8; ++i) n[i] = joins(i, 1) ? -lower[b][b][i] : 0;
        UNROLLED (int size = 2; size <= 16; size *= 2) {
            lefts[b] = as_left([&](int i) { return -identity(i) - n[i] * rates[16 * b + fragment_column(i)]; });
            rights[b][b] = as_right([&](int i) { return identity(i) + n[i] * rates[16 * b + fragment_row(i)]; });
            if (size == 16) break;
            Block16 sum{};
            sum.add_product<fp16>(as_left([&](int i) { return joins(i, size) ? lower[b][b][i] : 0; }), rights[b][b]);
            n.add_product<fp16>(lefts[b], as_right([&](int i) { return sum[i]; }));
        }
        emit(b, b, n);
    }
    UNROLLED (int row = 1; row < 4; ++row) {
        UNROLLED (int column = 0; column < row; ++column) {
            Block16 sum{}, n{};
            UNROLLED (int m = column; m < row; ++m) {
                sum.add_product<fp16>(as_left([&](int i) { return lower[row][m][i]; }), rights[m][column]);
            }
            n.add_product<fp16>(lefts[row], as_right([&](int i) { return sum[i]; }));
            if (row < 3) rights[row][column] = as_right([&](int i) { return n[i] * rates[16 * row + fragment_row(i)]; });
            emit(row, column, n);
        }
    }
}
