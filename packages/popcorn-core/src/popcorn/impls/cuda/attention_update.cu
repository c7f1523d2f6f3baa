// One token's attention in one launch: the heads' norms, the rotation, the write to the cache, and the attention.
//
// A cluster takes one row and key head. Its thread blocks take the tiles of keys in turn, and send their sums to the
// first. The token's own key and value go through shared memory, so the cache can be read before they are known.
#include "decoding.cu"

// A warp's share of one head: the channels lane, lane + 32 and so on, and those that they turn with.
template <int WIDTH> struct Head {
    static constexpr int COUNT = WIDTH / 32;
    float own[COUNT], other[COUNT];

    static int channel(int i) { return threadIdx.x % 32 + 32 * i; }

    template <typename T> void read(const T* from, int rotary) {
        UNROLLED (int i = 0; i < COUNT; ++i) {
            int at = channel(i), partner = at >= rotary ? at : at < rotary / 2 ? at + rotary / 2 : at - rotary / 2;
            own[i] = sink_at(from, at), other[i] = sink_at(from, partner);
        }
    }

    void normalize(const Head& gain, float eps, float offset) {
        float squares = 0;
        UNROLLED (int i = 0; i < COUNT; ++i) squares += own[i] * own[i];
        UNROLLED (int d = 1; d < 32; d *= 2) squares += __shfl_xor_sync(ALL_LANES, squares, d);
        float scale = rsqrtf(squares / WIDTH + eps);
        UNROLLED (int i = 0; i < COUNT; ++i) {
            own[i] *= scale * (gain.own[i] + offset), other[i] *= scale * (gain.other[i] + offset);
        }
    }
};

template <typename T, typename S, int WIDTH, int GROUP, int STEPS, int WARPS, bool CAPPED>
__global__ __launch_bounds__(32 * WARPS) void attend_and_update(
    T* y, T* k_cache, T* v_cache, const char* counts, const T* q, const T* k, const T* v, const T* cos, const T* sin,
    const T* q_gain, const T* k_gain, const S* sinks,
    i64 q_row, i64 q_head, i64 k_row, i64 k_head, i64 v_row, i64 v_head,
    int counts_wide, int size, int kv_heads, int rotary, int prefetch,
    float eps, float offset, float scale, float softcap
) {
    // The heads of the token are its queries, then its key, then its value.
    constexpr int KEYS = 16 * STEPS * WARPS, PACKS = WIDTH / 4 + 1, HEAD_PACKS = WIDTH / 8;
    constexpr int GROUPS = (GROUP + 7) / 8, ROUNDS = (GROUP + 2 + WARPS - 1) / WARPS;
    Inbox& inbox = *(Inbox*)shared;
    Pack *token = shared + 1, *of_warps = token + (GROUP + 2) * HEAD_PACKS, *of_blocks = of_warps + WARPS * GROUP * PACKS;
    const Pack *new_key = token + GROUP * HEAD_PACKS, *new_value = new_key + HEAD_PACKS;
    int ranks = cluster_size(), rank = blockIdx.x % ranks, kv_head = blockIdx.x / ranks % kv_heads;
    int warp = threadIdx.x / 32;
    i64 row = blockIdx.x / ranks / kv_heads, stride = kv_heads * WIDTH;

    let_next_kernel_start();
    if (!threadIdx.x) inbox.open();
    arrive_at_cluster();
    if (!prefetch) await_previous_kernel();
    i64 count = max(counts_wide ? ((const i64*)counts)[row] : i64(((const int*)counts)[row]), i64(0));
    int slot = count % size, stop = min(count, i64(size - 1)) + 1, busy = min(ranks, (stop + KEYS - 1) / KEYS);
    await_cluster();
    if (rank >= busy) return;

    T *keys = k_cache + row * size * stride + kv_head * WIDTH, *values = v_cache + row * size * stride + kv_head * WIDTH;
    int start = rank * KEYS + warp * 16 * STEPS;
    Stream<T, WIDTH, WIDTH, GROUPS, STEPS> stream;
    if (start < stop) stream.read_keys(keys, stride, start, stop), stream.read_values(values, stride, start, stop);
    auto gain_of = [&](int head) { return head < GROUP ? q_gain : head == GROUP ? k_gain : nullptr; };
    Head<WIDTH> gains[ROUNDS], heads[ROUNDS];
    UNROLLED (int n = 0; n < ROUNDS; ++n) {
        if (const T* gain = gain_of(n * WARPS + warp)) gains[n].read(gain, rotary);
    }
    await_previous_kernel();

    float cosines[WIDTH / 32], sines[WIDTH / 32];
    UNROLLED (int n = 0; n < ROUNDS; ++n) {
        int head = n * WARPS + warp;
        const T* own = head == GROUP ? k + row * k_row + kv_head * k_head : v + row * v_row + kv_head * v_head;
        heads[n].read(head < GROUP ? q + row * q_row + (kv_head * GROUP + head) * q_head : own, rotary);
    }
    UNROLLED (int i = 0; i < WIDTH / 32; ++i) {
        int at = Head<WIDTH>::channel(i);
        if (at < rotary) cosines[i] = sink_at(cos, row * rotary + at), sines[i] = sink_at(sin, row * rotary + at);
    }
    UNROLLED (int n = 0; n < ROUNDS; ++n) {
        int head = n * WARPS + warp;
        if (head > GROUP + 1) break;
        if (gain_of(head)) heads[n].normalize(gains[n], eps, offset);
        UNROLLED (int i = 0; i < WIDTH / 32; ++i) {
            int at = Head<WIDTH>::channel(i);
            float x = heads[n].own[i], other = at < rotary / 2 ? -heads[n].other[i] : heads[n].other[i];
            if (head <= GROUP && at < rotary) x = x * cosines[i] + other * sines[i];
            T rounded = {(unsigned short)round_pair<T>(x, 0)};
            ((T*)token)[head * WIDTH + at] = rounded;
            if (!rank && head >= GROUP) (head == GROUP ? keys : values)[slot * stride + at] = rounded;
        }
    }
    __syncthreads();

    UNROLLED (int n = 0; n < GROUPS; ++n) UNROLLED (int c = 0; c < WIDTH / 32; ++c) {
        stream.q[n][c] = token[min(8 * n + stream.g, GROUP - 1) * HEAD_PACKS + 4 * c + stream.t];
    }
    // Whatever was read from the token's own slot is replaced.
    auto is_new = [&](int key) { return min(start + key, stop - 1) == slot; };
    for (int step = ranks * KEYS; start < stop; start += step) {
        UNROLLED (int s = 0; s < STEPS; ++s) UNROLLED (int i = 0; i < 2; ++i) {
            if (!is_new(16 * s + 8 * i + stream.g)) continue;
            UNROLLED (int c = 0; c < WIDTH / 32; ++c) stream.k[s][i][c] = new_key[4 * c + stream.t];
        }
        stream.score();
        if (start + step < stop) stream.read_keys(keys, stride, start + step, stop);
        stream.weigh([&](float score, int key, int, int) {
            return start + key >= stop ? hidden() : CAPPED ? softcap * tanhf(score * scale) : score * scale;
        });
        UNROLLED (int s = 0; s < STEPS; ++s) UNROLLED (int i = 0; i < 4; ++i) {
            if (!is_new(16 * s + i / 2 * 8 + 2 * stream.t + i % 2)) continue;
            UNROLLED (int c = 0; c < WIDTH / 64; ++c) stream.v[s][i][c] = new_value[8 * c + stream.g];
        }
        stream.add_values();
        if (start + step < stop) stream.read_values(values, stride, start + step, stop);
    }
    stream.store(of_warps + warp * GROUP * PACKS, GROUP);
    if (!rank && !threadIdx.x) inbox.expect((busy - 1) * GROUP * PACKS * sizeof(Pack));
    __syncthreads();

    for (int item = threadIdx.x; item < GROUP * (WIDTH / 4); item += 32 * WARPS) {
        int query = item / (WIDTH / 4), quad = item % (WIDTH / 4), head = kv_head * GROUP + query;
        Sums each[WARPS];
        UNROLLED (int i = 0; i < WARPS; ++i) each[i] = Sums::load<WIDTH>(of_warps + (i * GROUP + query) * PACKS, quad);
        Sums sums = Sums::merged(each);
        if (rank) {
            Pack *place = of_blocks + ((rank - 1) * GROUP + query) * PACKS, pack;
            UNROLLED (int i = 0; i < 4; ++i) pack.words[i] = __float_as_uint(sums.values[i]);
            inbox.send(0, place + quad, pack);
            if (!quad) inbox.send(0, place + WIDTH / 4, {__float_as_uint(sums.peak), __float_as_uint(sums.total)});
            continue;
        }
        if (busy > 1) inbox.await(0);
        for (int i = 0; i < busy - 1; ++i) {
            sums = Sums::merged<2>({sums, Sums::load<WIDTH>(of_blocks + (i * GROUP + query) * PACKS, quad)});
        }
        sums.finish<WIDTH>(y, nullptr, sink_at(sinks, head), row * kv_heads * GROUP + head, quad);
    }
}
