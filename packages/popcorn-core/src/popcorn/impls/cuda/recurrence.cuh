// What the kernels of the recurrences share. `recurrence.py` gives the formulas.
#pragma once
#include "fragment_ptx.cuh"
#include "hopper.cuh"

constexpr int CHUNK = 64;  // tokens
constexpr float LOG2_E = 1.44269504f;
constexpr float LOWEST_GATE = -128;  // in base 2; float32 flushes such a decay to zero
constexpr int BLOCK_BYTES = 227 * 1024, SUMMARY_BYTES = 112 * 1024;  // of shared memory, for one block or two at a time

using Square = Tile<CHUNK, 64>;

// The tensors whose dtype is known only at run time, in the order of their bits in `Problem::kinds`.
enum Input { GATES, RATES, SLOPES, BIASES, SKIPS, OFFSETS };
enum Kind { FLOAT32, BFLOAT16, FLOAT16, FLOAT64, INT32 = 0, INT64 };

// The tokens of a chunk.
struct alignas(16) Span {
    int batch, first, count;
    bool opens, closes;  // its sequence
};

// The tokens that one block carries a state through: a sequence, or one of the pieces that it is cut into.
struct alignas(16) Segment {
    int sequence;  // negative past the end of a table
    int batch, first, count;
    int slot;  // of its first chunk
    int index, pieces;
};

// A chunk's gates for one head. Past the end of a sequence, nothing decays and nothing is written.
struct alignas(16) Gates {
    float sums[CHUNK];  // of the log decays up to each token, in base 2
    float rates[CHUNK];  // β
};

// `_Problem` in recurrence.py.
struct Problem {
    int sequences, seq, heads, v_heads, key_dim, value_dim;
    int slots;  // for chunks; packed sequences leave some empty
    int capacity;  // of a table of segments
    int kinds, softplus, transposes_state;
    int run;  // only every nth slot's state is stored, and each sequence's first; a power of 2
    float scale;

    bool starts_run(int slot) const { return !(slot & run - 1); }
    int slices() const { return (value_dim + 63) / 64; }
    int key_head(int head) const { return head / (v_heads / heads); }
    int kind(Input input) const { return kinds >> 2 * input & 3; }
    i64 gate_index(Span span, int token, int head) const {
        return (i64(span.batch) * seq + span.first + token) * v_heads + head;
    }

    // A plan has a span for each slot, and then the tables of the forward and the backward pass.
    Segment* table(Span* plan, bool backward) const { return (Segment*)(plan + slots) + backward * capacity; }

    float read(Input input, const void* from, i64 i) const {
        if (kind(input) == FLOAT32) return ((const float*)from)[i];
        if (kind(input) == FLOAT64) return ((const double*)from)[i];
        const unsigned short bits = ((const unsigned short*)from)[i];
        return kind(input) == BFLOAT16 ? __uint_as_float(bits << 16) : from_fp16(bits);
    }

    void write(Input input, void* to, i64 i, float value) const {
        if (kind(input) == FLOAT32) ((float*)to)[i] = value;
        else if (kind(input) == FLOAT64) ((double*)to)[i] = value;
        else if (kind(input) == BFLOAT16) ((unsigned short*)to)[i] = round_pair<bf16>(value, 0);
        else ((unsigned short*)to)[i] = round_pair<fp16>(value, 0);
    }
};

inline int count_chunks(int tokens) { return (tokens + CHUNK - 1) / CHUNK; }

template <typename Block> Block& opened_block() {
    static_assert(sizeof(Block) <= BLOCK_BYTES);
    Block& block = *reinterpret_cast<Block*>(tile_memory);
    if (threadIdx.x == 0) block.open(), publish_shared();
    __syncthreads();
    return block;
}

// The sums of a value over the lanes before this one, those after it, and all.
struct LaneSums {
    float before = 0, after = 0, all;

    explicit LaneSums(float value) : all(value) {
        UNROLLED (int distance = 1; distance < 32; distance *= 2) {
            const float other = __shfl_xor_sync(ALL_LANES, all, distance);
            if (lane_index() & distance) before += other;
            else after += other;
            all += other;
        }
    }
};

// Where this lane points a move of 8 × 8 matrices for the first 16 columns of its warp's rows of a tile.
inline unsigned row_address(const void* tile) {
    const unsigned lane = lane_index();
    return shared_address(tile) + (threadIdx.x % GROUP / 32 * 16 + lane % 16) * LINE + (lane / 16 ^ lane % 8) * 16;
}

// The same for a transposing move, and the first 16 rows of its warp's columns.
inline unsigned column_address(const Square& tile) {
    const unsigned lane = lane_index(), piece = threadIdx.x % GROUP / 32 * 2 + lane / 8 % 2;
    return shared_address(&tile) + (lane / 16 * 8 + lane % 8) * LINE + (piece ^ lane % 8) * 16;
}

// A warp's rows of a strip of 64 rows, or of its transpose, as a rounded fragment.
inline void read_rows(unsigned (&words)[16], const void* strip) {
    UNROLLED (int i = 0; i < 4; ++i) load_matrices<false>(words + 4 * i, row_address(strip) ^ i * 32);
}

inline void read_columns(unsigned (&words)[16], const Square& tile) {
    UNROLLED (int i = 0; i < 4; ++i) load_matrices<true>(words + 4 * i, column_address(tile) + i * 16 * LINE);
}

// Writes a warp's rows of one or more strips of 64 rows.
template <int N> void write_rows(void* strips, const unsigned (&words)[N]) {
    write_fragment((char*)strips + threadIdx.x % GROUP / 32 * 16 * LINE, CHUNK * LINE, words);
}

// `fragment_column(i)` less `fragment_column(0)`. With the lane's share apart, no register has to hold each column.
constexpr int column_step(int i) { return i / 4 * 8 + i % 2; }

template <int N> void set_to_zero(float (&values)[N]) {
    UNROLLED (int i = 0; i < N; ++i) values[i] = 0;
}

// Entry i of a rounded fragment.
template <typename T> float entry(const unsigned* words, int i) {
    const unsigned word = words[i / 2];
    if constexpr (SAME<T, bf16>) return __uint_as_float(i % 2 ? word & 0xffff0000 : word << 16);
    else return from_fp16(i % 2 ? word >> 16 : word);
}

// Starts d = a · bᵀ or d += a · bᵀ, for a rounded fragment and 64 rows of b.
template <typename T, bool ADDS, int ROWS, int WIDTH>
void start_with_rows(float (&d)[32], unsigned (&a)[WIDTH / 4], const Tile<ROWS, WIDTH>& b, int row = 0) {
    const unsigned right = b.descriptor(row);
    pin(a);
    if constexpr (ADDS) pin(d);
    begin_products();
    group_product<T, ADDS, 1, false>(d, a, right);
    UNROLLED (int i = 1; i < WIDTH / 16; ++i) group_product<T, true, 1, false>(d, a + 4 * i, right + b.across(i));
    end_products();
}

// Starts d = aᵀ · b or d += aᵀ · b.
template <typename T, bool ADDS, int WIDTH>
void start_column_products(float (&d)[WIDTH / 2], const Square& a, const Tile<CHUNK, WIDTH>& b) {
    const unsigned left = a.descriptor(), right = b.descriptor();
    if constexpr (ADDS) pin(d);
    begin_products();
    product<T, ADDS, true>(d, left, right);
    UNROLLED (int i = 1; i < CHUNK / 16; ++i) product<T, true, true>(d, left + a.down(i), right + b.down(i));
    end_products();
}

// A warp group's part of a state or its gradient: 64 value columns as rows, by all keys.
template <int DK> struct State {
    static constexpr int FLOATS = 64 * DK;

    float values[DK / 2];

    // Calls visit(entry, index) for the entries that exist in a caller's tensor of states.
    template <typename Visit> void each(const Problem& p, int sequence, int head, int slice, Visit visit) {
        const int key_stride = p.transposes_state ? 1 : p.value_dim, value_stride = p.transposes_state ? p.key_dim : 1;
        const i64 start = (i64(sequence) * p.v_heads + head) * p.key_dim * p.value_dim;
        UNROLLED (int i = 0; i < DK / 2; ++i) {
            const int value = 64 * slice + threadIdx.x % GROUP / 32 * 16 + fragment_row(i), key = fragment_column(i);
            const int offset = key * key_stride + value * value_stride;
            if (value < p.value_dim && key < p.key_dim) visit(values[i], start + offset);
        }
    }

    void read(const float* from, const Problem& p, int sequence, int head, int slice) {
        set_to_zero(values);
        if (from) each(p, sequence, head, slice, [&](float& value, i64 i) { value = from[i]; });
    }

    void write(float* to, const Problem& p, int sequence, int head, int slice) {
        if (to) each(p, sequence, head, slice, [&](float& value, i64 i) { to[i] = value; });
    }

    // These two keep it between kernels, in the threads' own order.
    void load(const float* from) {
        UNROLLED (int i = 0; i < DK / 8; ++i) {
            const float4 four = ((const float4*)from)[i * GROUP + threadIdx.x % GROUP];
            values[4 * i] = four.x, values[4 * i + 1] = four.y, values[4 * i + 2] = four.z, values[4 * i + 3] = four.w;
        }
    }

    void store(float* to) const {
        UNROLLED (int i = 0; i < DK / 8; ++i) {
            const float* four = values + 4 * i;
            ((float4*)to)[i * GROUP + threadIdx.x % GROUP] = {four[0], four[1], four[2], four[3]};
        }
    }
};
