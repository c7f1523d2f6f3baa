// The instructions that the recurrences need beyond `hopper_ptx.cuh`. The tests have a stand-in for this file.
#pragma once
#include "hopper_ptx.cuh"

// The reverse of `store_matrices`.
inline void load_matrices(unsigned* words, unsigned address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address) : "memory");
}

inline void load_transposed_matrices(unsigned* words, unsigned address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address) : "memory");
}

inline void store_transposed_matrices(unsigned address, const unsigned* words) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}

#define WITH_ROWS(TYPE, C, ADDS)                                                                    \
    asm volatile("{" DESCRIBE(b, 32) WGMMA(64, TYPE) "{%33, %34, %35, %36}, b, " #ADDS ", 1, 1, 0; }" \
                 : SUMS_64(C) : "r"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))
#define WITH_COLUMNS(TYPE, C, ADDS)                                                                  \
    asm volatile("{" DESCRIBE(a, 32) DESCRIBE(b, 33) WGMMA(64, TYPE) "a, b, " #ADDS ", 1, 1, 0, 1; }" \
                 : SUMS_64(C) : "r"(a), "r"(b))
#define EACH_FORM(FORM)                                          \
    if constexpr (SAME<T, bf16> && ADDS) FORM(bf16, "+f", 1);    \
    else if constexpr (SAME<T, bf16>) FORM(bf16, "=f", 0);       \
    else if constexpr (ADDS) FORM(f16, "+f", 1);                 \
    else FORM(f16, "=f", 0)

// a · bᵀ, with a in registers.
template <typename T, bool ADDS> void product_with_rows(float (&d)[32], const unsigned* a, unsigned b) {
    EACH_FORM(WITH_ROWS);
}

// a · b, with both in shared memory.
template <typename T, bool ADDS> void product_with_columns(float (&d)[32], unsigned a, unsigned b) {
    EACH_FORM(WITH_COLUMNS);
}
