// Fragments of matrices in registers: moving them to and from tiles, and multiplying them.
#pragma once
#include "fragment_ptx.cuh"
#include "hopper.cuh"
#include "packs.cuh"

inline int warp_index() { return uniform(threadIdx.x / 32); }
inline int group_index() { return unsigned(warp_index()) / 4; }
inline int warp_in_group() { return unsigned(warp_index()) % 4; }
// True for one thread of a warp. Unlike a test of the thread's index, it lets the compiler keep uniform registers.
inline bool is_leader(int warp) { return warp_index() == warp && is_elected(); }
inline void meet_group() { meet(1 + group_index(), GROUP); }

template <typename T, int N> void widen_fragment(float (&to)[N], const unsigned (&words)[N / 2]) {
    UNROLLED (int i = 0; i < N; ++i) to[i] = unpack<T>({words[i / 2]})[i % 2];
}

// The place of the nth 16 bytes in a row of a strip.
inline unsigned swizzled(unsigned row, unsigned n) { return row * LINE + (n ^ row % 8) * 16; }

// This lane's address for the 16 × 16 block (i, j) of a strip.
inline unsigned block_address(const char* strip, int i, int j) {
    return (shared_address(strip) + swizzled(lane_index() % 16, lane_index() / 16) ^ 32 * j) + i * 16 * LINE;
}

// A 16 × 16 matrix of a warp, rounded.
struct Block {
    static constexpr unsigned SIGNS = 0x80008000;

    unsigned words[4];

    template <typename T> static Block of(const float* values) {
        Block block;
        UNROLLED (int i = 0; i < 4; ++i) block.words[i] = round_pair<T>(values[2 * i], values[2 * i + 1]);
        return block;
    }

    template <bool TRANSPOSED = false> static Block read(const char* strip, int i, int j) {
        Block block;
        load_matrices<TRANSPOSED>(block.words, block_address(strip, i, j));
        return TRANSPOSED ? block.crossed() : block;
    }

    void write(char* strip, int i, int j) const { store_matrices(block_address(strip, i, j), words); }
    Block crossed() const { return {words[0], words[2], words[1], words[3]}; }

    Block transposed() const {
        Block block;
        UNROLLED (int i = 0; i < 4; ++i) block.words[i] = transposed_matrix(words[i]);
        return block.crossed();
    }

    Block negated() const { return {words[0] ^ SIGNS, words[1] ^ SIGNS, words[2] ^ SIGNS, words[3] ^ SIGNS}; }
    Block masked(unsigned mask) const { return {words[0] & mask, words[1] & mask, words[2] & mask, words[3] & mask}; }
};

// d += a · bᵀ
template <typename T> void add_row_products(float* d, const Block& a, const Block& b) {
    UNROLLED (int i = 0; i < 2; ++i) warp_product<T>(d + 4 * i, a.words, b.words[i], b.words[i + 2]);
}

// A warp group's fragment of 64 rows, as the columns of its own strip of a tile.
template <int ROWS> unsigned column_address(const Tile<ROWS, 128>& tile) {
    const int lane = lane_index();
    return shared_address(tile.strips[group_index()]) +
           swizzled(lane % 8 + lane / 16 * 8, 2 * warp_in_group() + lane / 8 % 2);
}

template <int ROWS> void write_columns(Tile<ROWS, 128>& tile, const unsigned (&words)[ROWS / 4]) {
    const unsigned start = column_address(tile);
    UNROLLED (int i = 0; i < ROWS / 16; ++i) store_matrices_transposed(start + i * 16 * LINE, words + 4 * i);
}

template <typename T, int ROWS> void write_columns(Tile<ROWS, 128>& tile, const float (&values)[ROWS / 2]) {
    unsigned words[ROWS / 4];
    round_fragment<T>(words, values);
    write_columns(tile, words);
}

template <typename T, int ROWS> void read_columns(float (&values)[ROWS / 2], const Tile<ROWS, 128>& tile) {
    const unsigned start = column_address(tile);
    unsigned words[ROWS / 4];
    UNROLLED (int i = 0; i < ROWS / 16; ++i) load_matrices<true>(words + 4 * i, start + i * 16 * LINE);
    widen_fragment<T>(values, words);
}

// Sums each entry over the 8 lanes that share a fragment's columns. Lane 4g + t gets the gth eighth, at the front.
template <int LANES = 16, int N> void sum_over_rows(float (&x)[N]) {
    constexpr int HALF = N * LANES / 32;
    const bool is_upper = lane_index() & LANES;
    UNROLLED (int i = 0; i < HALF; ++i) {
        const float lower = x[i], upper = x[i + HALF];
        x[i] = (is_upper ? upper : lower) + __shfl_xor_sync(ALL_LANES, is_upper ? lower : upper, LANES);
    }
    if constexpr (LANES > 4) sum_over_rows<LANES / 2>(x);
}

// A tile as a factor of a product, whose terms run along its rows or DOWN its columns.
template <bool DOWN, int ROWS> struct Factor {
    unsigned start;

    unsigned terms(int n) const { return start + (DOWN ? Tile<ROWS, 64>::down(n) : Tile<ROWS, 64>::across(n)); }
};

template <int ROWS, int WIDTH> Factor<false, ROWS> along(const Tile<ROWS, WIDTH>& tile, int row = 0) {
    return {tile.descriptor() + row * (LINE / 16)};
}

template <int ROWS, int WIDTH> Factor<true, ROWS> down(const Tile<ROWS, WIDTH>& tile, int strip = 0) {
    return {tile.descriptor() + strip * (ROWS * LINE / 16)};
}

// Starts d = SIGN · a · b, or d += that, as one group of products.
template <typename T, int TERMS, bool ADDS = false, int SIGN = 1, int N, bool A_DOWN, int A, bool B_DOWN, int B>
void start_product(float (&d)[N], Factor<A_DOWN, A> a, Factor<B_DOWN, B> b) {
    if constexpr (ADDS) pin(d);
    begin_products();
    group_product<T, ADDS, SIGN, A_DOWN, B_DOWN>(d, a.terms(0), b.terms(0));
    UNROLLED (int i = 1; i < TERMS / 16; ++i) group_product<T, true, SIGN, A_DOWN, B_DOWN>(d, a.terms(i), b.terms(i));
    end_products();
}

// The same for a rounded fragment, which the caller must leave alone until the product is done.
template <typename T, bool ADDS = true, int SIGN = 1, int N, int WORDS, bool B_DOWN, int B>
void start_product(float (&d)[N], unsigned (&a)[WORDS], Factor<B_DOWN, B> b) {
    if constexpr (ADDS) pin(d);
    pin(a);
    begin_products();
    group_product<T, ADDS, SIGN, B_DOWN>(d, a, b.terms(0));
    UNROLLED (int i = 1; i < WORDS / 4; ++i) group_product<T, true, SIGN, B_DOWN>(d, a + 4 * i, b.terms(i));
    end_products();
}
