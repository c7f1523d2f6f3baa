// More of Hopper's matrix instructions: products with any layout of operands, and moves of 8 × 8 matrices.
// The tests put a stand-in for this file in its place, to run kernels on a CPU.
#pragma once
#include "hopper_ptx.cuh"

// Each eight lanes give the addresses of the rows of one 8 × 8 matrix, of which every lane gets a word.
template <bool TRANSPOSED> void load_matrices(unsigned* words, unsigned address) {
#define LOAD(TRANS)                                                                      \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" TRANS ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address) : "memory")
    if constexpr (TRANSPOSED) LOAD(".trans");
    else LOAD("");
#undef LOAD
}

inline void store_matrices_transposed(unsigned address, const unsigned* words) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}

// Of an 8 × 8 matrix, in which lane 4g + t holds columns 2t and 2t + 1 of row g.
inline unsigned transposed_matrix(unsigned word) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
    return word;
}

// d += a · b within a warp, for the four words of a 16 × 16 fragment and the two of bᵀ, which is 8 × 16.
template <typename T> void warp_product(float* d, const unsigned* a, unsigned b0, unsigned b1) {
#define PRODUCT(TYPE)                                                                                                \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
        "{%0, %1, %2, %3};"                                                                                          \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                             \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (SAME<T, bf16>) PRODUCT("bf16");
    else PRODUCT("f16");
#undef PRODUCT
}

// `start_copy`, which gives zeros where the source does not exist.
inline void start_copy_or_clear(Pack* to, const Pack* from, bool exists) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(16 * exists)
                 : "memory");
}

// Without a branch, so that the loads of several such packs are in flight together.
inline void store_if(Pack* to, Pack pack, bool exists) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4}; }"
                 ::"l"(to), "r"(pack.words[0]), "r"(pack.words[1]), "r"(pack.words[2]), "r"(pack.words[3]),
                   "r"(int(exists)));
}

inline void prefetch_line(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

inline void prefetch_bytes(const void* from, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// d = SIGN · a · b, or d += that, for a warp group and 16 terms. A tile that is read DOWN has the terms in its rows.
#define SUMS_32(C) EIGHT(C, 0), EIGHT(C, 8)
#define NAMES_32 TEN() "%10,%11,%12,%13,%14,%15"
#define OF_TILES(TYPE, C, ADDS, N, A, B, S, TA, TB)                   \
    asm volatile("{" DESCRIBE(a, A) DESCRIBE(b, B) WGMMA(N, TYPE)     \
                 "a, b, " #ADDS ", %" #S ", 1, %" #TA ", %" #TB "; }" \
                 : SUMS_##N(C) : "r"(a), "r"(b), "n"(SIGN), "n"(int(A_DOWN)), "n"(int(B_DOWN)))
#define OF_FRAGMENT(TYPE, C, ADDS, N, B, A0, A1, A2, A3, S, TB)                                 \
    asm volatile("{" DESCRIBE(b, B) WGMMA(N, TYPE)                                              \
                 "{%" #A0 ",%" #A1 ",%" #A2 ",%" #A3 "}, b, " #ADDS ", %" #S ", 1, %" #TB "; }" \
                 : SUMS_##N(C) : "r"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "n"(SIGN), "n"(int(B_DOWN)))
#define EACH_TYPE(FORM, ...)                                               \
    if constexpr (SAME<T, bf16> && ADDS) FORM(bf16, "+f", 1, __VA_ARGS__); \
    else if constexpr (SAME<T, bf16>) FORM(bf16, "=f", 0, __VA_ARGS__);    \
    else if constexpr (ADDS) FORM(f16, "+f", 1, __VA_ARGS__);              \
    else FORM(f16, "=f", 0, __VA_ARGS__)
#define GROUP_PRODUCTS(N, I0, I1, I2, I3, I4, I5, I6)                      \
    template <typename T, bool ADDS, int SIGN, bool A_DOWN, bool B_DOWN>   \
    void group_product(float (&d)[N / 2], unsigned a, unsigned b) {        \
        EACH_TYPE(OF_TILES, N, I0, I1, I2, I3, I4);                        \
    }                                                                      \
    template <typename T, bool ADDS, int SIGN, bool B_DOWN>                \
    void group_product(float (&d)[N / 2], const unsigned* a, unsigned b) { \
        EACH_TYPE(OF_FRAGMENT, N, I0, I1, I2, I3, I4, I5, I6);             \
    }

GROUP_PRODUCTS(32, 16, 17, 18, 19, 20, 21, 22)
GROUP_PRODUCTS(64, 32, 33, 34, 35, 36, 37, 38)
GROUP_PRODUCTS(128, 64, 65, 66, 67, 68, 69, 70)
