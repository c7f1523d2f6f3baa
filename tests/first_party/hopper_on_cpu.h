// Stands in for `hopper_ptx.cuh`, on top of `cuda_on_cpu.h`.
//
// Loads land at once, but products and stores read shared memory only when they are awaited. So a buffer that is given
// back too early shows. Tensor maps are as `cuda_on_cpu.pretend` encodes them.
#pragma once
#include <deque>
#include <functional>

#include "ptx.cuh"

#define __grid_constant__
#define __shared__ static
#define tile_memory ((char*)shared)
#define fminf __builtin_fminf
#define fmaf __builtin_fmaf
#define __log2f __builtin_log2f
#define __popc __builtin_popcount

struct float2 { float x, y; };
struct float4 { float x, y, z, w; };

namespace cpu {

struct Pending { int group; std::function<void()> run; };

struct Groups {
    std::deque<Pending> work;
    int ended;

    void add(std::function<void()> run) { work.push_back({ended, run}); }

    void finish(int but) {
        for (; !work.empty() && work.front().group < ended - but; work.pop_front()) work.front().run();
    }
};

struct Unit { Groups products, stores; };
static Unit units[4][1024];
static Barrier named[4][16];

inline Unit& unit() { return units[self->block - blocks][self->index.x]; }
inline unsigned lane() { return self->index.x % 32; }
inline unsigned swizzled(unsigned address) { return address ^ (address >> 3 & 0x70); }

}  // namespace cpu

inline float __int_as_float(unsigned word) { return __uint_as_float(word); }
inline void __syncwarp() { exchange(0); }
inline void __threadfence() {}
inline float4 __ldcg(const float4* from) { return *from; }
inline void __stcg(float4* to, float4 value) { *to = value; }
inline int __shfl_sync(unsigned, int value, int from) { return exchange(value)[from]; }
inline int __shfl_up_sync(unsigned, int value, int by) { return exchange(value)[max(int(cpu::lane()) - by, 0)]; }
template <typename T, typename U> T atomicAdd(T* to, U value) { return (*to += value) - value; }

inline unsigned __ballot_sync(unsigned, bool vote) {
    const bool* votes = exchange(vote);
    unsigned bits = 0;
    for (int i = 0; i < 32; ++i) bits |= unsigned(votes[i]) << i;
    return bits;
}

inline bool __any_sync(unsigned lanes, bool vote) { return __ballot_sync(lanes, vote); }
inline unsigned shared_address(const void* pointer) { return (const char*)pointer - tile_memory; }
inline float power_of_2(float x) { return flushed(__builtin_exp2f(x)); }
inline float rough_tanh(float x) { return tanhf(x); }
inline void fail(const char* message) { cpu::fault = message; }
inline bool is_elected() { return __syncwarp(), cpu::lane() == 0; }
template <int COUNT> void shrink_registers() {}
template <int COUNT> void grow_registers() {}
inline void let_next_kernel_start() {}
inline void await_previous_kernel() {}
inline void publish_shared() {}
inline void meet(int name, int threads) { cpu::meet(cpu::named[cpu::self->block - cpu::blocks][name], threads); }

inline void signal(int name, int threads) {
    cpu::Barrier& barrier = cpu::named[cpu::self->block - cpu::blocks][name];
    __syncwarp();
    if (++barrier.arrived == threads) barrier = {0, barrier.passed + 1};
}

struct Barrier {
    int bytes;
    unsigned char arrivals, missing, phase;

    void open(int count) { bytes = phase = 0, arrivals = missing = count; }
    void arrive() { change(1, 0); }
    void arrive_after_floats() { arrive(); }
    void expect(int count) { change(1, count); }
    void await(unsigned ended) { cpu::wait_until([&] { return (phase ^ ended) & 1; }); }

    void arrive_as_warp() {
        if (is_elected()) arrive();
    }

    void change(int arrived, int count) {
        if (arrived > missing) cpu::fault = "a barrier has too many arrivals";
        missing -= arrived, bytes += count, ++cpu::steps;
        if (!missing && !bytes) missing = arrivals, ++phase;
    }
};

struct Box {
    const void* map;
    int at[4];

    // Calls move(place in shared memory, place in the tensor or null) for each 16 bytes, and returns the box's size.
    template <typename Move> int each(const void* tile, Move move) const {
        struct Map { unsigned long long address, sizes[4], strides[3], columns, rows; } m = cpu::read<Map>(map);
        if (shared_address(tile) % 1024) cpu::fault = "a box does not start where the swizzle does";
        for (int i = 0; i < m.rows * 8; ++i) {
            const unsigned long long column = at[0] + i % 8 * 8, row = at[1] + i / 8;
            const bool inside = column < m.sizes[0] && row < m.sizes[1] && at[2] < m.sizes[2] && at[3] < m.sizes[3];
            const auto address =
                m.address + 2 * column + row * m.strides[0] + at[2] * m.strides[1] + at[3] * m.strides[2];
            move((Pack*)(tile_memory + cpu::swizzled(shared_address(tile) + 16 * i)),
                 inside ? (Pack*)address : nullptr);
        }
        return m.rows * m.columns * 2;
    }
};

inline void prefetch_box(Box) {}

inline void load_box(void* to, Box box, Barrier& barrier) {
    barrier.change(0, -box.each(to, [](Pack* near, Pack* far) { *near = far ? *far : Pack{}; }));
}

inline void store_box(Box box, const void* from) {
    cpu::unit().stores.add([=] { box.each(from, [](Pack* near, Pack* far) { if (far) *far = *near; }); });
}

inline void load_bytes(void* to, const void* from, int bytes, Barrier& barrier) {
    memcpy(to, from, bytes), barrier.change(0, -bytes);
}

inline void store_bytes(void* to, const void* from, int bytes) {
    cpu::unit().stores.add([=] { memcpy(to, from, bytes); });
}

inline void add_floats(float* to, const void* from, int bytes) {
    cpu::unit().stores.add([=] { for (int i = 0; i < bytes / 4; ++i) to[i] += ((const float*)from)[i]; });
}

inline void load_float(float* to, const float* from, bool exists) { *to = exists ? *from : 0; }
inline void discard_line(const void* line) { memset((void*)line, 0xff, 128); }
inline void end_stores() { ++cpu::unit().stores.ended; }
inline void await_stores_read() { cpu::unit().stores.finish(0); }
inline void await_count(const int* counter, int least) { cpu::wait_until([&] { return *counter >= least; }); }
inline void count_stores(int* counter) { await_stores_read(), ++*counter, ++cpu::steps; }

inline void store_matrices(unsigned address, const unsigned* words) {
    const unsigned* rows = exchange(address);
    for (int i = 0; i < 4; ++i) ((unsigned*)(tile_memory + rows[8 * i + cpu::lane() / 4]))[cpu::lane() % 4] = words[i];
}

inline void begin_products() { meet(12 + threadIdx.x / 128, 128); }  // the four warps of a group multiply as one
inline void end_products() { ++cpu::unit().products.ended; }
template <typename Array> void pin(Array&) {}
template <int PENDING, typename... Arrays> void await_products(Arrays&...) { cpu::unit().products.finish(PENDING); }

#pragma GCC push_options
#pragma GCC optimize("O2")

namespace cpu {

template <typename T> const float* widened() {
    static float table[65536];
    for (int bits = table[0x3c00] ? 65536 : 0; bits < 65536; ++bits) {
        table[bits] = SAME<T, bf16> ? __uint_as_float(bits << 16) : from_fp16(bits);
    }
    return table;
}

// The 16 numbers that a descriptor gives for one row of a product's left side, or one column of its right side.
__attribute__((no_sanitize("alignment")))
static void read_line(float* to, const float* table, unsigned descriptor, unsigned line, bool transposed) {
    const unsigned start = (descriptor & 0x3fff) * 16, strip = (descriptor >> 16 & 0x3fff) * 16;
    const char* memory = tile_memory;
    for (int k = 0; k < 16; ++k) {
        const unsigned at = start + (transposed ? line / 64 * strip + line % 64 * 2 + k * 128 : line * 128 + k * 2);
        to[k] = table[*(const unsigned short*)(memory + (at ^ (at >> 3 & 0x70)))];
    }
}

struct Left { float rows[2][16]; };

__attribute__((no_sanitize("alignment")))
static void multiply(float* d, int count, bool adds, const Left& a, const float* table, unsigned b, bool transposed) {
    for (int i = 0; i < count; i += i % 2 ? 3 : 1) {
        float column[16];
        read_line(column, table, b, i / 4 * 8 + lane() % 4 * 2 + i % 2, transposed);
        for (int row = 0; row < 2; ++row) {
            float sum = adds ? d[i + 2 * row] : 0;
            for (int k = 0; k < 16; ++k) sum += a.rows[row][k] * column[k];
            d[i + 2 * row] = sum;
        }
    }
}

}  // namespace cpu

#pragma GCC pop_options

template <typename T, bool ADDS, bool TRANSPOSED, int N> void product(float (&d)[N], unsigned a, unsigned b) {
    cpu::unit().products.add([=, &d] {
        cpu::Left left;
        const unsigned first = threadIdx.x % 128 / 32 * 16 + cpu::lane() / 4;
        for (int row = 0; row < 2; ++row) {
            cpu::read_line(left.rows[row], cpu::widened<T>(), a, first + 8 * row, TRANSPOSED);
        }
        cpu::multiply(d, N, ADDS, left, cpu::widened<T>(), b, TRANSPOSED);
    });
}

template <typename T, int N> void product(float (&d)[N], const unsigned* a, unsigned b) {
    const Pack* quad = exchange(Pack{{a[0], a[1], a[2], a[3]}}) + cpu::lane() / 4 * 4;
    const float* table = cpu::widened<T>();
    cpu::Left left;
    for (int i = 0; i < 32; ++i) {
        left.rows[i / 16][i % 16] = table[quad[i % 8 / 2].words[i % 16 / 8 * 2 + i / 16] >> i % 2 * 16 & 0xffff];
    }
    cpu::unit().products.add([=, &d] { cpu::multiply(d, N, true, left, table, b, true); });
}
