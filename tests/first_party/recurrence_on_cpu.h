// Stands in for `recurrence_ptx.cuh`, on top of `hopper_on_cpu.h`.
#pragma once
#include <assert.h>

#include "hopper_ptx.cuh"

#define expf __builtin_expf
#define expm1f __builtin_expm1f
#define log1pf __builtin_log1pf

inline void atomicMax(int* to, int value) { *to = max(*to, value); }

inline void load_matrices(unsigned* words, unsigned address) {
    const unsigned* rows = exchange(address);
    for (int i = 0; i < 4; ++i) words[i] = ((unsigned*)(tile_memory + rows[8 * i + cpu::lane() / 4]))[cpu::lane() % 4];
}

namespace cpu {

// Where half i of a lane's four words lies, if the matrices are transposed.
inline unsigned short& transposed_place(const unsigned* rows, int i) {
    return ((unsigned short*)(tile_memory + rows[i / 2 * 8 + lane() % 4 * 2 + i % 2]))[lane() / 4];
}

}  // namespace cpu

inline void load_transposed_matrices(unsigned* words, unsigned address) {
    const unsigned* rows = exchange(address);
    for (int i = 0; i < 8; ++i) ((unsigned short*)words)[i] = cpu::transposed_place(rows, i);
}

inline void store_transposed_matrices(unsigned address, const unsigned* words) {
    const unsigned* rows = exchange(address);
    for (int i = 0; i < 8; ++i) cpu::transposed_place(rows, i) = ((const unsigned short*)words)[i];
}

template <typename T, bool ADDS> void product_with_rows(float (&d)[32], const unsigned* a, unsigned b) {
    const Pack* quad = exchange(Pack{{a[0], a[1], a[2], a[3]}}) + cpu::lane() / 4 * 4;
    const float* table = cpu::widened<T>();
    cpu::Left left;
    for (int i = 0; i < 32; ++i) {
        left.rows[i / 16][i % 16] = table[quad[i % 8 / 2].words[i % 16 / 8 * 2 + i / 16] >> i % 2 * 16 & 0xffff];
    }
    cpu::unit().products.add([=, &d] { cpu::multiply(d, 32, ADDS, left, table, b, false); });
}

template <typename T, bool ADDS> void product_with_columns(float (&d)[32], unsigned a, unsigned b) {
    cpu::unit().products.add([=, &d] {
        cpu::Left left;
        const unsigned first = threadIdx.x % 128 / 32 * 16 + cpu::lane() / 4;
        for (int row = 0; row < 2; ++row) cpu::read_line(left.rows[row], cpu::widened<T>(), a, first + 8 * row, false);
        cpu::multiply(d, 32, ADDS, left, cpu::widened<T>(), b, true);
    });
}
