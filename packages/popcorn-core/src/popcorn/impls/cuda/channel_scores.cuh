// Finds a chunk's P and N. The workers multiply, and any one warp group solves.
#pragma once
#include "channel_chunks.cuh"

// Whether entry i's row lies in the later, and its column in the earlier, of two runs that meet at this level.
inline bool meets_at(int level, int i) { return is_late(level) && meeting_mask(level) >> i % 2 * 16 & 1; }
// Whether they lie in the same run of two tokens.
inline bool shares_pair(int i) { return lane_index() / 4 == fragment_column(i) % 8; }

inline float sum_over_quad(float x) {
    x += __shfl_xor_sync(ALL_LANES, x, 1);
    return x + __shfl_xor_sync(ALL_LANES, x, 2);
}

template <typename T, bool QUERIES, bool DELTA> struct Scores {
    // For the runs of 16 tokens in the first 32 rows, and of 32 in the others: the late q and k, and the early k.
    union {
        Operands meeting;
        StateTile spare;  // once they have been multiplied
    };
    PairTile lower;  // L below the diagonal blocks, and (I + β L)⁻¹ in them, in float16
    // Each group's channels' share of the diagonal blocks of L and of P, by the parity of a fragment's entries.
    float4 shares[2][2][2][GROUP];

    // For the workers. Nothing ever writes above the diagonals.
    void clear(PairTiles& pairs) {
        for (int i = threadIdx.x; i < sizeof(pairs) / sizeof(Pack); i += WORKERS) ((Pack*)&pairs)[i] = {};
        UNROLLED (int i = 0; i < 4; ++i) share(i / 2, i % 2) = {};
    }

    float4& share(bool of_p, int parity) { return shares[of_p][threadIdx.x / GROUP][parity][threadIdx.x % GROUP]; }

    // Decays the warp's tokens among themselves, and finds its shares.
    template <typename G> Decayed<32> within_warp(const Inputs<T, G>& inputs, float scale) {
        const Plain<32> plain(inputs);
        Decayed<32> x(plain, scale);
        float first = 0, second = 0, across = 0, keys = 0;
        UNROLLED (int c = 0; c < 16; ++c) {
            const int i = entry_of(c), j = i + 2;
            first += plain.q[i] * plain.k[i], second += plain.q[j] * plain.k[j];
            across += plain.q[j] * x.ended[i], keys += plain.k[j] * x.ended[i];
        }
        if constexpr (QUERIES) {
            first = sum_over_quad(first), second = sum_over_quad(second), across = sum_over_quad(across);
        }
        if constexpr (DELTA) keys = sum_over_quad(keys);
        UNROLLED (int i = 0; i < 2; ++i) {
            if (QUERIES && shares_pair(i)) share(true, i) = {scale * first, scale * across, 0, scale * second};
            if (DELTA && shares_pair(i)) share(false, i) = {0, keys, 0, 0};
        }
        UNROLLED (int level = 0; level < 3; ++level) {
            float p[8] = {}, l[8] = {};
            UNROLLED (int i = 0; i < 32; i += 8) {
                const Block early = Block::of<T>(x.ended + i);
                if constexpr (QUERIES) add_row_products<T>(p, Block::of<T>(x.q + i), early);
                if constexpr (DELTA) add_row_products<T>(l, Block::of<T>(x.k + i), early);
                UNROLLED (int c = i / 2; c < i / 2 + 4; ++c) x.join(c, level);
            }
            UNROLLED (int i = 0; i < 2; ++i) {
                if (QUERIES && meets_at(level, i)) share(true, i) = {p[i], p[i + 2], p[i + 4], p[i + 6]};
                if (DELTA && meets_at(level, i)) share(false, i) = {l[i], l[i + 2], l[i + 4], l[i + 6]};
            }
        }
        return x;
    }

    // After a barrier: decays the tokens over the whole chunk.
    void across_warps(Decayed<32>& x, const Gates& gates) {
        const int run = warp_in_group();
        const auto late = [&](int n) {
            if constexpr (QUERIES) write_tokens<T>(meeting.q, n, x.q);
            if constexpr (DELTA) write_tokens<T>(meeting.k, n, x.k);
        };
        gates.join<3>(x, [&] { late(run / 2); }, [&] { write_tokens<T>(meeting.ended, run / 2, x.ended); });
        gates.join<4>(x, [&] { late(run); }, [&] { write_tokens<T>(meeting.ended, 2 + run, x.ended); });
    }

    // After another barrier: group 0 finds the rest of L, and group 1 the rest of P.
    void start_products(float (&products)[32]) const {
        const TokenTile* late = QUERIES && DELTA ? &meeting.k - group_index() : QUERIES ? &meeting.q : &meeting.k;
        start_product<T, DIM>(products, along(*late), along(meeting.ended));
    }

    void write_products(PairTiles& pairs, const float (&products)[32]) {
        const int group = group_index();
        if (QUERIES && group == 1) write_lower<T>(pairs.p, products);
        if (DELTA && group == 0) write_lower<fp16>(lower, products);
    }

    Floats<8> diagonal(bool of_p) const {
        Floats<8> sum;
        UNROLLED (int i = 0; i < 2; ++i) {
            const float4 a = shares[of_p][0][i][threadIdx.x % GROUP], b = shares[of_p][1][i][threadIdx.x % GROUP];
            sum[i] = a.x + b.x, sum[i + 2] = a.y + b.y, sum[i + 4] = a.z + b.z, sum[i + 6] = a.w + b.w;
        }
        return sum;
    }

    // Warps 0 and 1 have the blocks (1, 0) and (3, 2) among their products, and the others two of their own rows.
    template <typename U> static void write_lower(PairTile& tile, const float (&products)[32]) {
        const int warp = warp_in_group();
        float blocks[8];
        UNROLLED (int i = 0; i < 8; ++i) {
            blocks[i] = warp == 0 ? products[i] : warp == 1 ? products[8 + i] : products[16 + i];
        }
        Block::of<U>(blocks).write(tile.strips[0], warp < 2 ? 2 * warp + 1 : warp, warp == 1 ? 2 : 0);
        if (warp >= 2) Block::of<U>(products + 24).write(tile.strips[0], warp, 1);
    }

    // Where two runs meet, N gains −(I + N β) L (I + β N). Returns the warp's diagonal block of I + N β.
    Block solve_diagonal(PairTiles& pairs, const float* beta) {
        const int warp = warp_in_group();
        const Floats<8> l = diagonal(false);
        const Block flipped = Block::of<fp16>(l.values).transposed();
        Block left, right;
        float n[8];
        UNROLLED (int i = 0; i < 8; ++i) n[i] = shares_pair(i) ? -l[i] : 0;
        UNROLLED (int level = 0;; ++level) {
            float x[8];
            const auto one = [](int i) { return float(fragment_row(i) == fragment_column(i)); };
            UNROLLED (int i = 0; i < 8; ++i) x[i] = one(i) + n[i] * beta[16 * warp + fragment_column(i)];
            left = Block::of<fp16>(x);
            UNROLLED (int i = 0; i < 8; ++i) x[i] = one(i) + n[i] * beta[16 * warp + fragment_row(i)];
            right = Block::of<fp16>(x);
            if (level == 3) break;
            UNROLLED (int i = 0; i < 8; ++i) x[i] = 0;
            add_row_products<fp16>(x, left, flipped.masked(meeting_mask(level)));
            add_row_products<fp16>(n, Block::of<fp16>(x).negated(), right.transposed());
        }
        right.write(lower.strips[0], warp, warp);
        Block::of<T>(n).write(pairs.n.strips[0], warp, warp);
        return left;
    }

    // The rest of the warp's rows, from right to left, as N = −(I + N β) L. All of `lower` must be there.
    void solve_lower(PairTiles& pairs, Block left, const float* beta) const {
        const int warp = warp_in_group();
        float sums[3][8] = {};
        UNROLLED (int m = 3; m > 0; --m) {
            if (m > warp) continue;
            UNROLLED (int j = m - 1; j >= 0; --j) {
                add_row_products<fp16>(sums[j], left, Block::read<true>(lower.strips[0], m, j));
            }
            float n[8] = {};
            const Block inverse = Block::read<true>(lower.strips[0], m - 1, m - 1);
            add_row_products<fp16>(n, Block::of<fp16>(sums[m - 1]).negated(), inverse);
            Block::of<T>(n).write(pairs.n.strips[0], warp, m - 1);
            UNROLLED (int i = 0; i < 8; ++i) n[i] *= beta[16 * (m - 1) + fragment_column(i)];
            left = Block::of<fp16>(n);
        }
    }
};
