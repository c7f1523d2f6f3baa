// Everything that takes inline PTX. The tests put a stand-in for this file in its place, to run kernels on a CPU.
#pragma once
#include "types.cuh"

extern __shared__ __align__(128) Pack shared[];

inline float from_fp16(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// Rounds two numbers to 16 bits each.
template <typename T> unsigned round_pair(float low, float high) {
    unsigned word;
    if constexpr (SAME<T, bf16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}

// Both are good to two units in the last place, and flush subnormal numbers.
inline float fast_exp(float x) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504f));
    return x;
}

inline float fast_inverse(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

inline unsigned shared_address(const void* pointer) { return unsigned(__cvta_generic_to_shared(pointer)); }

// Starts a copy from global to shared memory.
inline void start_copy(Pack* to, const void* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

inline void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups of copies but the latest IN_FLIGHT.
template <int IN_FLIGHT> void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(IN_FLIGHT) : "memory"); }

#if __CUDA_ARCH__ >= 900
#define HAS_CLUSTERS

inline unsigned cluster_size() {
    unsigned size;
    asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
    return size;
}

inline void arrive_at_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
inline void await_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Counts the bytes that other blocks send to this one. A cluster-wide barrier in its place would have to wait for
// every global store before it.
struct Inbox {
    unsigned long long state;

    void open() {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(
                         shared_address(this))
                     : "memory");
    }

    // One thread calls this once for each delivery.
    void expect(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }

    // Writes to the same `place` in the block `rank`, and tells the same inbox there.
    void send(int rank, Pack* place, Pack pack) {
        asm volatile(
            "{ .reg .b32 place, inbox;"
            "  mapa.shared::cluster.u32 place, %0, %2;"
            "  mapa.shared::cluster.u32 inbox, %1, %2;"
            "  st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [place], {%3, %4, %5, %6}, [inbox]; }"
            ::"r"(shared_address(place)), "r"(shared_address(this)), "r"(rank),
              "r"(pack.words[0]), "r"(pack.words[1]), "r"(pack.words[2]), "r"(pack.words[3])
            : "memory");
    }

    void await(unsigned delivery) {
        unsigned done;
        do {
            asm volatile(
                "{ .reg .pred done;"
                "  mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%1], %2;"
                "  selp.u32 %0, 1, 0, done; }"
                : "=r"(done) : "r"(shared_address(this)), "r"(delivery & 1) : "memory");
        } while (!done);
    }
};
#else
inline unsigned cluster_size() { return 1; }
#endif
