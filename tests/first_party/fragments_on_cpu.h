// Stands in for `fragment_ptx.cuh`, on top of `hopper_on_cpu.h`.
#pragma once
#include "hopper_ptx.cuh"

#define expf __builtin_expf
#define expm1f __builtin_expm1f
#define log1pf __builtin_log1pf

inline void atomicMax(int* to, int value) { *to = max(*to, value); }

namespace cpu {

inline unsigned short* row_at(unsigned address) {
    if (address % 16) fault = "a matrix's row is misaligned";
    return (unsigned short*)(tile_memory + address);
}

// This lane's two rows of a 16 × 16 fragment.
template <typename T> Left left_of(const unsigned* a, int sign) {
    const Pack* quad = exchange(Pack{{a[0], a[1], a[2], a[3]}}) + lane() / 4 * 4;
    const float* table = widened<T>();
    Left left;
    for (int i = 0; i < 32; ++i) {
        const unsigned word = quad[i % 8 / 2].words[i % 16 / 8 * 2 + i / 16];
        left.rows[i / 16][i % 16] = sign * table[word >> i % 2 * 16 & 0xffff];
    }
    return left;
}

}  // namespace cpu

template <bool TRANSPOSED> void load_matrices(unsigned* words, unsigned address) {
    const unsigned *rows = exchange(address), g = cpu::lane() / 4, t = cpu::lane() % 4;
    for (int i = 0; i < 4; ++i, rows += 8) {
        if (TRANSPOSED) words[i] = cpu::row_at(rows[2 * t])[g] | cpu::row_at(rows[2 * t + 1])[g] << 16;
        else words[i] = ((unsigned*)cpu::row_at(rows[g]))[t];
    }
}

inline void store_matrices_transposed(unsigned address, const unsigned* words) {
    const unsigned *rows = exchange(address), g = cpu::lane() / 4, t = cpu::lane() % 4;
    for (int i = 0; i < 8; ++i) cpu::row_at(rows[i / 2 * 8 + 2 * t + i % 2])[g] = words[i / 2] >> i % 2 * 16;
}

inline unsigned transposed_matrix(unsigned word) {
    const unsigned *all = exchange(word), g = cpu::lane() / 4, t = cpu::lane() % 4;
    return (all[8 * t + g / 2] >> g % 2 * 16 & 0xffff) | all[8 * t + 4 + g / 2] >> g % 2 * 16 << 16;
}

template <typename T> void warp_product(float* d, const unsigned* a, unsigned b0, unsigned b1) {
    const cpu::Left left = cpu::left_of<T>(a, 1);
    const Pack* right = exchange(Pack{{b0, b1}}) + cpu::lane() % 4 * 8;
    const float* table = cpu::widened<T>();
    for (int i = 0; i < 64; ++i) {
        const int at = i / 16, k = i % 16;
        d[at] += left.rows[at / 2][k] * table[right[at % 2 * 4 + k % 8 / 2].words[k / 8] >> k % 2 * 16 & 0xffff];
    }
}

inline void start_copy_or_clear(Pack* to, const Pack* from, bool exists) {
    if (exists) start_copy(to, from);
    else *to = {};
}

inline void store_if(Pack* to, Pack pack, bool exists) {
    if (exists) *to = pack;
}

inline void prefetch_line(const void*) {}
inline void prefetch_bytes(const void*, int) {}

template <typename T, bool ADDS, int SIGN, bool A_DOWN, bool B_DOWN, int N>
void group_product(float (&d)[N], unsigned a, unsigned b) {
    cpu::unit().products.add([=, &d] {
        cpu::Left left;
        for (int row = 0; row < 2; ++row) {
            const unsigned line = threadIdx.x % 128 / 32 * 16 + cpu::lane() / 4 + 8 * row;
            cpu::read_line(left.rows[row], cpu::widened<T>(), a, line, A_DOWN);
            for (float& value : left.rows[row]) value *= SIGN;
        }
        cpu::multiply(d, N, ADDS, left, cpu::widened<T>(), b, B_DOWN);
    });
}

template <typename T, bool ADDS, int SIGN, bool B_DOWN, int N>
void group_product(float (&d)[N], const unsigned* a, unsigned b) {
    const cpu::Left left = cpu::left_of<T>(a, SIGN);
    cpu::unit().products.add([=, &d] { cpu::multiply(d, N, ADDS, left, cpu::widened<T>(), b, B_DOWN); });
}
