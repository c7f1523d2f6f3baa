// Stands in for `ptx.cuh` and CUDA's built-ins, so that a C++ compiler can run the kernels.
//
// Each thread is a coroutine, and a warp runs until it has to wait, so a missing barrier shows. Shared memory starts
// as NaN, and a copy to it lands only when it is awaited. Nothing here says whether the PTX itself is right.
#pragma once
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "types.cuh"

#define __global__
#define __launch_bounds__(...)

namespace cpu {

constexpr int STACK = 32768, MOST_COPIES = 512, GUARD = 8192;

struct Index { unsigned x; };
struct Barrier { unsigned arrived, passed; };
struct Copy { Pack* to; const void* from; int group; };
struct Extent { const char *start, *end; };
struct Warp { Barrier barrier; alignas(16) char values[2][32 * 32]; };
struct Block { Index index; Pack* memory; Barrier barrier; Warp warps[32]; };

struct Thread {
    Index index;
    Block* block;
    bool done;
    int shuffles, groups, started, landed;
    ucontext_t context;
    Copy copies[MOST_COPIES];
    alignas(16) char stack[STACK];
};

static Index block_size, grid_size;
static unsigned cluster_size, arrivals, steps;
static Block blocks[16];
static Thread* self;
static ucontext_t scheduler;
static const char* fault;
static void (*body)();
static void** arguments;
static const Extent* extents;  // of the tensors' storage, up to an empty one

template <typename Condition> void wait_until(Condition holds) {
    while (!holds()) swapcontext(&self->context, &scheduler);
    ++steps;
}

inline void meet(Barrier& barrier, unsigned threads) {
    unsigned passed = barrier.passed;
    if (++barrier.arrived == threads) barrier = {0, passed + 1};
    ++steps;
    wait_until([&] { return barrier.passed != passed; });
}

inline void enter() {
    body();
    if (self->landed != self->started) fault = "a thread ended with a copy in flight";
    self->done = true;
    ++steps;
}

inline void run_cluster(Thread* threads, int count) {
    for (int i = 0; i < count; ++i) {
        Thread& thread = threads[i];
        memset(&thread, 0, __builtin_offsetof(Thread, context));
        thread.index = {i % block_size.x};
        thread.block = blocks + i / block_size.x;
        getcontext(&thread.context);
        thread.context.uc_stack = {};
        thread.context.uc_stack.ss_sp = thread.stack;
        thread.context.uc_stack.ss_size = STACK;
        thread.context.uc_link = &scheduler;
        makecontext(&thread.context, enter, 0);
    }
    for (unsigned sweep = steps - 1; sweep != steps;) {
        sweep = steps;
        for (Thread* warp = threads; warp < threads + count; warp += 32) {
            for (unsigned turn = steps - 1; turn != steps;) {
                turn = steps;
                for (self = warp; self < warp + 32; ++self) {
                    if (!self->done) swapcontext(&scheduler, &self->context);
                }
            }
        }
    }
    for (int i = 0; i < count; ++i) {
        if (!threads[i].done) fault = "a thread waits for ever";
    }
}

// Returns what went wrong, or null.
extern "C" const char* launch(unsigned grid, unsigned threads, int shared, unsigned cluster, void** given, Extent* own) {
    if (threads % 32 || threads > 1024 || cluster > 16 || grid % cluster) return "the launch's sizes do not fit";
    block_size = {threads}, grid_size = {grid}, cluster_size = cluster, arguments = given, extents = own;
    fault = nullptr;
    Thread* pool = (Thread*)malloc(cluster * threads * sizeof(Thread));
    unsigned char* memory = (unsigned char*)aligned_alloc(1024, cluster * (shared + GUARD));
    for (unsigned first = 0; first < grid && !fault; first += cluster) {
        memset(memory, 0xff, cluster * (shared + GUARD));
        for (unsigned i = 0; i < cluster; ++i) blocks[i] = {{first + i}, (Pack*)(memory + i * (shared + GUARD))};
        arrivals = 0;
        run_cluster(pool, cluster * threads);
        for (unsigned i = 0; i < cluster * GUARD; ++i) {
            if (((unsigned char*)blocks[i / GUARD].memory)[shared + i % GUARD] != 0xff) fault = "shared memory overran";
        }
    }
    free(pool), free(memory);
    return fault;
}

template <typename T> T read(const void* from) {
    T value;
    memcpy(&value, from, sizeof(T));
    return value;
}

template <typename... Types> constexpr int parameter_bytes(void (*)(Types...)) { return (sizeof(Types) + ... + 0); }

template <typename... Parameters> void call(void (*kernel)(Parameters...)) {
    void** next = arguments;
    struct InOrder { InOrder(void (*f)(Parameters...), Parameters... given) { f(given...); } };
    InOrder{kernel, read<Parameters>(*next++)...};
}

}  // namespace cpu

#define threadIdx cpu::self->index
#define blockIdx cpu::self->block->index
#define blockDim cpu::block_size
#define gridDim cpu::grid_size
#define shared cpu::self->block->memory

template <typename T> T min(T a, T b) { return a < b ? a : b; }
template <typename T> T max(T a, T b) { return a > b ? a : b; }
inline float __uint_as_float(unsigned word) { return __builtin_bit_cast(float, word); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline int __clz(int n) { return __builtin_clz(n); }
inline float rsqrtf(float x) { return 1 / __builtin_sqrtf(x); }
#define fmaxf __builtin_fmaxf
#define fabsf __builtin_fabsf
#define logf __builtin_logf
#define tanhf __builtin_tanhf
inline void __syncthreads() { cpu::meet(cpu::self->block->barrier, blockDim.x); }

// Every lane's value, once the whole warp has given one.
template <typename T> const T* exchange(T value) {
    cpu::Warp& warp = cpu::self->block->warps[threadIdx.x / 32];
    T* values = (T*)warp.values[cpu::self->shuffles++ % 2];
    values[threadIdx.x % 32] = value;
    cpu::meet(warp.barrier, 32);
    return values;
}

inline float __shfl_xor_sync(unsigned, float value, int distance) {
    return exchange(value)[threadIdx.x % 32 ^ distance];
}

inline float from_fp16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

template <typename T> unsigned round_one(float value) {
    if (SAME<T, fp16>) return __builtin_bit_cast(unsigned short, _Float16(value));
    unsigned word = __float_as_uint(value);
    return value != value ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
}

template <typename T> unsigned round_pair(float low, float high) { return round_one<T>(low) | round_one<T>(high) << 16; }

inline float flushed(float x) { return fabsf(x) < __FLT_MIN__ ? 0 : x; }
inline float fast_exp(float x) { return flushed(__builtin_exp2f(x * 1.44269504f)); }
inline float fast_inverse(float x) { return flushed(1 / flushed(x)); }

inline void start_copy(Pack* to, const void* from) {
    const cpu::Extent* extent = cpu::extents;
    while (extent->end && (from < extent->start || (const char*)from + sizeof(Pack) > extent->end)) ++extent;
    if (i64(from) % 16 || !extent->end) cpu::fault = "a copy is misaligned, or reaches outside its tensor";
    if (cpu::self->started - cpu::self->landed == cpu::MOST_COPIES) cpu::fault = "too many copies to follow";
    memset(to, 0xff, sizeof(Pack));
    cpu::self->copies[cpu::self->started++ % cpu::MOST_COPIES] = {to, from, cpu::self->groups};
}

inline void end_copy_group() { ++cpu::self->groups; }

template <int IN_FLIGHT> void await_copies() {
    for (cpu::Thread& thread = *cpu::self; thread.landed < thread.started && !cpu::fault; ++thread.landed) {
        cpu::Copy copy = thread.copies[thread.landed % cpu::MOST_COPIES];
        if (copy.group >= thread.groups - IN_FLIGHT) break;
        memcpy(copy.to, copy.from, sizeof(Pack));
    }
}

inline unsigned cluster_size() { return cpu::cluster_size; }

#if __CUDA_ARCH__ >= 900
#define HAS_CLUSTERS

inline void arrive_at_cluster() { ++cpu::arrivals; }
inline void await_cluster() { cpu::wait_until([] { return cpu::arrivals == cpu::cluster_size * blockDim.x; }); }

struct Inbox {
    int owed;
    short expected, deliveries;

    void open() { *this = {}; }
    void expect(int bytes) { expected = 1, count(bytes); }
    void await(unsigned delivery) { cpu::wait_until([&] { return (deliveries ^ delivery) & 1; }); }

    void send(int rank, Pack* place, Pack pack) {
        i64 distance = (char*)cpu::blocks[rank].memory - (char*)shared;
        *(Pack*)((char*)place + distance) = pack;
        ((Inbox*)((char*)this + distance))->count(-int(sizeof(Pack)));
    }

    void count(int bytes) {
        owed += bytes;
        if (expected && !owed) expected = 0, ++deliveries;
        ++cpu::steps;
    }
};
#endif
