// `qwen2vl_mrope`. A thread has one pack of each half of a head, at one position. It merges its entries of the three
// tables once, and turns several heads with them. The keys' heads are counted on from the queries'.
//
// The tables repeat their first half, so only that is read.
#include "packs.cuh"

constexpr int THREADS = 128, AHEAD = 4;  // heads that a thread has in flight

// Where the bands start, as channels of half a head.
struct Bands {
    int second, third;

    int of(int channel) const { return (channel >= second) + (channel >= third); }
};

// A pack's place in the first table. The others follow `distance` packs apart.
struct Entry {
    const Pack* first;
    i64 distance;

    Pack in(int band) const { return first[band * distance]; }
};

// A pack in which a band ends has entries of later tables too.
template <typename T> Values<T> merged(Pack own, Entry entry, int channel, Bands bands) {
    Values<T> values = unpack<T>(own);
    _Pragma("unroll 1") for (int band = bands.of(channel) + 1; band <= bands.of(channel + PER_PACK<T> - 1); ++band) {
        const Values<T> later = unpack<T>(entry.in(band));
        UNROLLED (int i = 0; i < PER_PACK<T>; ++i) values[i] = bands.of(channel + i) == band ? later[i] : values[i];
    }
    return values;
}

// Strides are in packs, and `packs` are those of half a head. A table has a row for each position or for each token.
// Neighbouring blocks have the same positions, and so find a table that they share in L2.
template <typename T, bool BACKWARD>
__global__ void __launch_bounds__(THREADS) mrope(
    const Pack* q, const Pack* k, const Pack* cos, const Pack* sin, Pack* q_out, Pack* k_out,
    i64 q_batch, i64 q_head, i64 q_position, i64 k_batch, i64 k_head, i64 k_position,
    int batches, int seq, int cos_rows, int sin_rows, int q_heads, int k_heads, int packs, int second, int third,
    int positions_first, int heads_each
) {
    const unsigned heads = q_heads + k_heads, groups = (heads + heads_each - 1) / heads_each;
    const unsigned start = blockIdx.x % groups * heads_each, stop = min(start + heads_each, heads);
    const unsigned batch = blockIdx.x / groups % batches, index = blockIdx.x / groups / batches * THREADS + threadIdx.x;
    const unsigned position = index / packs, pack = index % packs, token = batch * seq + position;
    if (position >= seq) return;

    Pack halves[AHEAD][2];
    const auto read = [&](int i, unsigned head) {
        const Pack* from = head < q_heads ? q + batch * q_batch + head * q_head + position * q_position
                                          : k + batch * k_batch + (head - q_heads) * k_head + position * k_position;
        if (head < stop) halves[i][0] = from[pack], halves[i][1] = from[packs + pack];
    };
    const auto entry = [&](const Pack* table, i64 rows) {
        return Entry{table + 2 * i64(rows == seq ? position : token) * packs + pack, 2 * rows * packs};
    };
    UNROLLED (int i = 0; i < AHEAD; ++i) read(i, start + i);
    const Bands bands{second, third};
    const int channel = pack * PER_PACK<T>;
    const Entry entries[2] = {entry(cos, cos_rows), entry(sin, sin_rows)};
    const Pack own[2] = {entries[0].in(bands.of(channel)), entries[1].in(bands.of(channel))};
    const Values<T> cosine = merged<T>(own[0], entries[0], channel, bands);
    const Values<T> sine = merged<T>(own[1], entries[1], channel, bands);

    _Pragma("unroll 1") for (unsigned first = start; first < stop; first += AHEAD) {
        UNROLLED (int i = 0; i < AHEAD; ++i) {
            if (first + i >= stop) return;
            const bool is_key = first + i >= q_heads;
            const i64 head = first + i - is_key * q_heads, count = is_key ? k_heads : q_heads;
            const i64 row = positions_first ? token * count + head : (batch * count + head) * seq + position;
            const Values<T> u = unpack<T>(halves[i][0]), w = unpack<T>(halves[i][1]);
            Values<T> turned[2];
            UNROLLED (int j = 0; j < PER_PACK<T>; ++j) {
                const float s = BACKWARD ? -sine[j] : sine[j];
                turned[0][j] = u[j] * cosine[j] - w[j] * s, turned[1][j] = w[j] * cosine[j] + u[j] * s;
            }
            read(i, first + i + AHEAD);
            Pack* to = (is_key ? k_out : q_out) + 2 * row * packs + pack;
            to[0] = to_pack<T>(turned[0]), to[packs] = to_pack<T>(turned[1]);
        }
    }
}
