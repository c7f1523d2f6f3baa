// N = −L (I + β L)⁻¹ for a strictly lower triangular L of 64 × 64 and a diagonal β, in the registers of one warp.
//
// With it, (I + β L)⁻¹ = I + β N and (I + L β)⁻¹ = I + N β. If N is known for two neighbouring diagonal blocks, the
// block below the first is −(I + N₂ β) L₂₁ (I + β N₁). Unlike a power series, this forms no large terms that cancel.
// Operands are float16 whatever the keys are, as they lie near 1 and the extra bits count.
#pragma once
#include "fragment_ptx.cuh"
#include "hopper.cuh"

// 16 × 16 numbers, at the places that `fragment_row` and `fragment_column` give.
struct Block16 {
    float halves[2][4];

    float& operator[](int i) { return halves[i / 4][i % 4]; }

    // Adds left · rightᵀ.
    template <typename T = fp16> void add_product(Pack left, Pack right) {
        UNROLLED (int i = 0; i < 2; ++i) warp_product<T>(halves[i], left.words, right.words[i], right.words[i + 2]);
    }
};

// A bit for each 8 × 8 quarter of a block that may hold more than zeros, in the order of a fragment's words.
enum Quarters { BELOW = 2, ABOVE = 4, DIAGONAL = 9, TRIANGLE = 11, WHOLE = 15 };

// The block whose entry i is value(i).
template <typename T = fp16, typename Value> Pack rounded_block(Quarters quarters, Value value) {
    Pack pack;
    UNROLLED (int i = 0; i < 4; ++i) {
        pack.words[i] = quarters >> i & 1 ? round_pair<T>(value(2 * i), value(2 * i + 1)) : 0;
    }
    return pack;
}

template <typename Value> Pack transposed_block(Quarters quarters, Value value) {
    Pack pack = rounded_block(quarters, value);
    UNROLLED (int i = 0; i < 4; ++i) {
        if (quarters >> i & 1) pack.words[i] = transposed_matrix(pack.words[i]);
    }
    return {pack.words[0], pack.words[2], pack.words[1], pack.words[3]};
}

// Calls emit(row, column, block) for the blocks of N on and under the diagonal. It reads only L's entries under it.
template <typename Emit> void invert_triangle(Block16 (&lower)[4][4], const float* rates, Emit emit) {
    const auto identity = [](int i) { return float(fragment_row(i) == fragment_column(i)); };
    // Whether entry i joins two diagonal blocks of this size.
    const auto joins = [](int i, int size) {
        return (fragment_row(i) ^ fragment_column(i)) / size == 1 && fragment_row(i) & size;
    };
    Pack lefts[4], rights[4][4];  // −(I + N β) on the diagonal, and (I + β N)ᵀ
    UNROLLED (int b = 0; b < 4; ++b) {
        Block16 n, &own = lower[b][b];
        UNROLLED (int i = 0; i < 8; ++i) n[i] = joins(i, 1) ? -own[i] : 0;
        UNROLLED (int size = 2; size <= 16; size *= 2) {
            const Quarters known = size == 16 ? TRIANGLE : DIAGONAL;
            const float* betas = rates + 16 * b;
            lefts[b] = rounded_block(known, [&](int i) { return -identity(i) - n[i] * betas[fragment_column(i)]; });
            rights[b][b] = transposed_block(known, [&](int i) { return identity(i) + n[i] * betas[fragment_row(i)]; });
            if (size == 16) break;
            Block16 sum{};  // transposed
            const auto joining = [&](int i) { return joins(i, size) ? own[i] : 0; };
            sum.add_product(rights[b][b], rounded_block(size == 8 ? BELOW : DIAGONAL, joining));
            n.add_product(lefts[b], rounded_block(size == 8 ? ABOVE : DIAGONAL, [&](int i) { return sum[i]; }));
        }
        emit(b, b, n);
    }
    UNROLLED (int row = 1; row < 4; ++row) {
        UNROLLED (int column = 0; column < row; ++column) {
            Block16 sum{}, n{};
            UNROLLED (int m = column; m < row; ++m) {
                sum.add_product(rights[m][column], rounded_block(WHOLE, [&](int i) { return lower[row][m][i]; }));
            }
            n.add_product(lefts[row], rounded_block(WHOLE, [&](int i) { return sum[i]; }));
            const auto weighted = [&](int i) { return n[i] * rates[16 * row + fragment_row(i)]; };
            if (row < 3) rights[row][column] = transposed_block(WHOLE, weighted);
            emit(row, column, n);
        }
    }
}
