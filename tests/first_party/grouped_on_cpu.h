// Stands in for `grouped_ptx.cuh`, on top of `hopper_on_cpu.h`.
#pragma once
#include "hopper_ptx.cuh"

inline unsigned __match_any_sync(unsigned, int value) {
    const int* values = exchange(value);
    unsigned bits = 0;
    for (int i = 0; i < 32; ++i) bits |= unsigned(values[i] == value) << i;
    return bits;
}

inline void load_pack(unsigned to, const Pack* from, unsigned index, bool exists, bool is_wanted) {
    if (is_wanted) *(Pack*)(tile_memory + to) = exists ? from[index] : Pack{};
}

inline void store_transposed(unsigned address, const unsigned* words) {
    const unsigned* rows = exchange(address);
    for (int i = 0; i < 8; ++i) {
        const unsigned row = rows[i / 2 * 8 + cpu::lane() % 4 * 2 + i % 2];
        ((unsigned short*)(tile_memory + row))[cpu::lane() / 4] = words[i / 2] >> i % 2 * 16;
    }
}

template <typename T> T* in_block(int rank, T* own) {
    return (T*)((char*)cpu::blocks[rank].memory + shared_address(own));
}

inline void load_box_for_pair(void* to, Box box, Barrier& barrier) {
    for (int rank = 0; rank < 2; ++rank) {
        const int bytes = box.each(to, [&](Pack* near, Pack* far) { *in_block(rank, near) = far ? *far : Pack{}; });
        in_block(rank, &barrier)->change(0, -bytes);
    }
}

inline void arrive_at_pair(Barrier& barrier) {
    if (is_elected()) in_block(0, &barrier)->arrive(), in_block(1, &barrier)->arrive();
}

inline void meet_pair() {
    static cpu::Barrier pair;
    cpu::meet(pair, 2 * blockDim.x);
}

template <typename T, int COUNT, bool A_TRANSPOSED, bool B_TRANSPOSED>
void partial_product(float (&d)[128], unsigned a, unsigned b, bool adds) {
    cpu::unit().products.add([=, &d] {
        cpu::Left left;
        const unsigned first = threadIdx.x % 128 / 32 * 16 + cpu::lane() / 4;
        for (int row = 0; row < 2; ++row) {
            cpu::read_line(left.rows[row], cpu::widened<T>(), a, first + 8 * row, A_TRANSPOSED);
        }
        cpu::multiply(d, COUNT / 2, adds, left, cpu::widened<T>(), b, B_TRANSPOSED);
    });
}
