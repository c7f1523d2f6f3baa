// Adds up the shares of gradients that different blocks of `recurrence_gradients` found, in a fixed order.
#include "recurrence.cuh"

struct Arguments {
    const Pack* parts[2];  // of dq and dk
    Pack* wholes[2];
    const float* head_sums;
    void* head_gradients[3];  // of the slopes, biases and skips
    Problem problem;
    int part_count, head_blocks;
    i64 packs;  // in dq
};

template <typename T> __global__ void __launch_bounds__(256) recurrence_sums(const __grid_constant__ Arguments a) {
    const Problem& p = a.problem;
    await_previous_kernel();
    if (blockIdx.x < a.head_blocks) {
        const int index = blockIdx.x * 8 + threadIdx.x / 32, which = index / p.v_heads;
        if (which >= 3 || !a.head_gradients[which]) return;
        float sum = 0;
        for (int slot = lane_index(); slot < p.slots; slot += 32) sum += a.head_sums[i64(slot) * 3 * p.v_heads + index];
        sum = LaneSums(sum).all;
        if (lane_index() == 0) p.write(Input(SLOPES + which), a.head_gradients[which], index % p.v_heads, sum);
        return;
    }
    const int side = threadIdx.x / GROUP, width = p.key_dim / 8;
    const i64 index = i64(blockIdx.x - a.head_blocks) * GROUP + threadIdx.x % GROUP;
    if (index >= a.packs) return;
    const Pack* from = a.parts[side] + index + index / width * (a.part_count - 1) * width;
    float sums[8] = {};
    for (int part = 0; part < a.part_count; ++part) {
        const Pack pack = from[part * width];
        UNROLLED (int i = 0; i < 8; ++i) sums[i] += entry<T>(pack.words, i);
    }
    Pack pack;
    round_fragment<T>(pack.words, sums);
    a.wholes[side][index] = pack;
}
