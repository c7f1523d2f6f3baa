// The passes around the grouped products of experts. Slot t · top_k + k is the k-th choice of token t. Its place is its
// row when the slots are sorted by expert, or -1 if it has no expert. Every sum is taken in a fixed order.
#include "grouped.cuh"

constexpr int SORTERS = 1024, THREADS = 256;

template <typename T> void write_number(T* to, float value) {
    if constexpr (SAME<T, float>) *to = value;
    else to->bits = round_pair<T>(value, 0);
}

// Gives -1 for a slot that has none.
template <typename Index> int expert_of(const Index* indices, int slot, int end, int experts) {
    const Index index = slot < end ? indices[slot] : experts;
    if (index < 0 || index > experts) fail("moe: expert_indices must lie in [0, experts]");
    return index >= 0 && index < experts ? index : -1;
}

// Counts each expert's slots in each block's chunk.
template <typename Index>
__global__ void __launch_bounds__(SORTERS)
    count_slots(int* counts, const Index* indices, int slots, int chunk, int experts) {
    int* own = (int*)tile_memory;
    own[threadIdx.x] = 0;
    let_next_kernel_start();
    __syncthreads();
    const int first = blockIdx.x * chunk, end = min(first + chunk, slots);
    for (int slot = first + threadIdx.x; slot < end; slot += SORTERS) {
        if (const int expert = expert_of(indices, slot, end, experts); expert >= 0) atomicAdd(own + expert, 1);
    }
    __syncthreads();
    if (threadIdx.x < experts) counts[blockIdx.x * experts + threadIdx.x] = own[threadIdx.x];
}

// A stable counting sort, in which each warp has a run of the block's chunk. A single block needs no `counts`.
template <typename Index, typename Share>
__global__ void __launch_bounds__(SORTERS) place_slots(
    int* offsets, int* places, int* sources, float* row_shares, const int* counts, const Index* indices,
    const Share* shares, int slots, int chunk, int experts, int top_k
) {
    const int thread = threadIdx.x, warp = thread / 32, lane = lane_index();
    int *totals = (int*)tile_memory, *table = totals + 32, *own = table + warp * experts;
    const int first = blockIdx.x * chunk + warp * (chunk / 32), end = min(first + chunk / 32, slots);
    for (int i = lane; i < experts; i += 32) own[i] = 0;
    await_previous_kernel(), let_next_kernel_start();
    __syncwarp();
    for (int slot = first + lane; slot < end; slot += 32) {
        if (const int expert = expert_of(indices, slot, end, experts); expert >= 0) atomicAdd(own + expert, 1);
    }
    __syncthreads();

    int size = 0, earlier = 0;  // of this thread's expert
    if (thread < experts && counts) {
        _Pragma("unroll 16") for (int block = 0; block < gridDim.x; ++block) {
            const int count = counts[block * experts + thread];
            size += count, earlier += block < blockIdx.x ? count : 0;
        }
    } else if (thread < experts) {
        UNROLLED (int i = 0; i < 32; ++i) size += table[i * experts + thread];
    }
    int stop = running_sum(size);
    if (lane == 31) totals[warp] = stop;
    __syncthreads();
    stop += __shfl_sync(ALL_LANES, running_sum(totals[lane]) - totals[lane], warp);
    if (thread < experts) {
        if (!blockIdx.x) offsets[thread + 1] = stop;
        if (!blockIdx.x && !thread) offsets[0] = offsets[experts + 1] = 0;
        int next = stop - size + earlier;
        UNROLLED (int i = 0; i < 32; ++i) {
            const int count = table[i * experts + thread];
            table[i * experts + thread] = next, next += count;
        }
    }
    __syncthreads();

    for (int slot = first + lane; slot - lane < end; slot += 32) {
        const int expert = expert_of(indices, slot, end, experts);
        const unsigned alike = __match_any_sync(ALL_LANES, expert);
        const int place = expert < 0 ? -1 : own[expert] + __popc(alike & (1u << lane) - 1);
        __syncwarp();
        if (place >= 0 && alike >> lane == 1) own[expert] = place + 1;
        __syncwarp();
        if (slot < end) places[slot] = place;
        if (place >= 0) sources[place] = slot / top_k;
        if (place >= 0 && row_shares) row_shares[place] = read_number(shares + slot);
    }
}

// Sums each token's rows, weighted if there are shares. A thread has one pack.
template <typename T, typename Share>
__global__ void __launch_bounds__(THREADS)
    combine_rows(Pack* out, const Pack* rows, const int* places, const Share* shares, int count, int packs, int top_k) {
    constexpr int AT_ONCE = 4;
    const int index = blockIdx.x * THREADS + threadIdx.x, first = index / packs * top_k, pack = index % packs;
    await_previous_kernel();
    if (index >= count) return;
    Values<T> sum = {};
    for (int k = 0; k < top_k; k += AT_ONCE) {
        int place[AT_ONCE];
        float share[AT_ONCE];
        Pack row[AT_ONCE];
        UNROLLED (int i = 0; i < AT_ONCE; ++i) {
            place[i] = k + i < top_k ? places[first + k + i] : -1, share[i] = 1;
            if constexpr (PRESENT<Share>) share[i] = k + i < top_k ? read_number(shares + first + k + i) : 0;
        }
        UNROLLED (int i = 0; i < AT_ONCE; ++i) row[i] = place[i] < 0 ? Pack{} : rows[i64(place[i]) * packs + pack];
        UNROLLED (int i = 0; i < AT_ONCE; ++i) {
            const Values<T> values = unpack<T>(row[i]);
            UNROLLED (int j = 0; j < 8; ++j) sum[j] += share[i] * values[j];
        }
    }
    out[index] = to_pack<T>(sum);
}

// Copies each token to its rows.
__global__ void __launch_bounds__(THREADS)
    spread_tokens(Pack* rows, const Pack* tokens, const int* places, int count, int packs, int top_k) {
    const int index = blockIdx.x * THREADS + threadIdx.x, first = index / packs * top_k, pack = index % packs;
    await_previous_kernel(), let_next_kernel_start();
    if (index >= count) return;
    const Pack value = tokens[index];
    _Pragma("unroll 4") for (int k = 0; k < top_k; ++k) {
        if (const int place = places[first + k]; place >= 0) rows[i64(place) * packs + pack] = value;
    }
}

// A share's gradient is the sum of its row's terms, and of dy · bias where the experts have one.
template <typename T, typename Index, typename Share, int LANES>
__global__ void __launch_bounds__(THREADS) share_gradient(
    Share* out, const float* terms, const int* places, const Index* indices, const Pack* dy, const Pack* bias,
    int slots, int strips, int packs, int top_k
) {
    const int slot = blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES, lane = threadIdx.x % LANES;
    await_previous_kernel(), let_next_kernel_start();
    float sum = 0;
    if (const int place = slot < slots ? places[slot] : -1; place >= 0) {
        for (int i = lane; i < strips; i += LANES) sum += terms[i64(place) * strips + i];
        if constexpr (PRESENT<Index>) {
            dy += i64(slot / top_k) * packs, bias += i64(indices[slot]) * packs;
            _Pragma("unroll 4") for (int i = lane; i < packs; i += LANES) {
                sum += dot(unpack<T>(dy[i]), unpack<T>(bias[i]));
            }
        }
    }
    UNROLLED (int by = 1; by < LANES; by *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, by);
    if (slot < slots && !lane) write_number(out + slot, sum);
}

// Sums each expert's rows, or with `sources` its tokens times their shares. A block has one strip of one expert.
template <typename T, typename Bias>
__global__ void __launch_bounds__(THREADS) bias_gradient(
    Bias* out, const Pack* rows, const int* offsets, const int* sources, const float* shares, int packs
) {
    constexpr int AT_ONCE = 8, ROWS = THREADS / 8;
    const int strips = divide_up(packs, 8), expert = blockIdx.x / strips, first = blockIdx.x % strips * 8;
    const int pack = first + threadIdx.x % 8, end = pack < packs ? offsets[expert + 1] : 0;
    Values<T> sum = {};
    for (int row = offsets[expert] + threadIdx.x / 8; row < end; row += AT_ONCE * ROWS) {
        float share[AT_ONCE];
        Pack read[AT_ONCE];
        UNROLLED (int i = 0; i < AT_ONCE; ++i) {
            const int at = min(row + i * ROWS, end - 1);
            read[i] = rows[i64(sources ? sources[at] : at) * packs + pack], share[i] = sources ? shares[at] : 1;
        }
        UNROLLED (int i = 0; i < AT_ONCE; ++i) {
            const Values<T> values = unpack<T>(read[i]);
            if (row + i * ROWS < end) UNROLLED (int j = 0; j < 8; ++j) sum[j] += share[i] * values[j];
        }
    }
    ((Values<T>*)tile_memory)[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x >= STRIP || 8 * first + threadIdx.x >= 8 * packs) return;
    float total = 0;
    for (int row = 0; row < ROWS; ++row) total += ((float*)tile_memory)[row * STRIP + threadIdx.x];
    write_number(out + 8 * (i64(expert) * packs + first) + threadIdx.x, total);
}

// Checks `grouped_matmul`'s offsets, and copies them to where the products read them.
template <typename Index>
__global__ void __launch_bounds__(THREADS) copy_offsets(int* offsets, const Index* given, int groups, int rows) {
    const int i = blockIdx.x * THREADS + threadIdx.x;
    let_next_kernel_start();
    if (i > groups) return;
    if (i < groups ? given[i] > given[i + 1] || (!i && given[i]) : given[i] != rows) {
        fail("grouped_matmul: offsets must rise from 0 to the number of tokens");
    }
    offsets[i] = given[i];
    if (!i) offsets[groups + 1] = 0;
}
