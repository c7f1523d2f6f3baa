// Inline PTX that grouped products need beyond `hopper_ptx.cuh`. The tests have a stand-in for this file.
#pragma once
#include "hopper_ptx.cuh"

// Starts a copy of from[index] to shared memory, or of zeros if that does not exist. `Barrier::arrive_after_floats`
// awaits it. A branch around unwanted copies would cost more, as ptxas puts three idle loads after each branch.
inline void load_pack(unsigned to, const Pack* from, unsigned index, bool exists, bool is_wanted) {
    asm volatile(
        "{ .reg .pred p; .reg .b64 from; setp.ne.u32 p, %4, 0; mad.wide.u32 from, %2, 16, %1;"
        "  @p cp.async.cg.shared.global [%0], [from], 16, %3; }"
        ::"r"(to), "l"(from), "r"(index), "r"(16 * exists), "r"(int(is_wanted)) : "memory");
}

// Like `store_matrices`, but each address takes a column of its matrix.
inline void store_transposed(unsigned address, const unsigned* words) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}

// The rest is for a cluster of two blocks. A box lands at the same place in both, and tells the same barrier.
inline void load_box_for_pair(void* to, Box box, Barrier& barrier) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%5], [%0, {%1, %2, %3, %4}], [%6], %7;"
        ::COORDINATES(box), "r"(shared_address(to)), "r"(shared_address(&barrier)), "h"((unsigned short)3) : "memory");
}

// A warp arrives once at the barrier in each block.
inline void arrive_at_pair(Barrier& barrier) {
    __syncwarp();
    asm volatile(
        "{ .reg .pred p; .reg .b32 place; setp.lt.u32 p, %1, 2; mapa.shared::cluster.u32 place, %0, %2;"
        "  @p mbarrier.arrive.shared::cluster.b64 _, [place]; }"
        ::"r"(shared_address(&barrier)), "r"(threadIdx.x % 32), "r"(threadIdx.x % 2) : "memory");
}

inline void meet_pair() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

#define NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define NAMES_32 TEN() "%10,%11,%12,%13,%14,%15"
#define NAMES_112 NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define NAMES_144 NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define NAMES_160 NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define NAMES_176 NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define NAMES_208 NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define NAMES_224 NAMES_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define NAMES_240 NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define PARTIAL(N, TYPE)                                                                                    \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %130, 0;" DESCRIBE(a, 128) DESCRIBE(b, 129) WGMMA(N, TYPE) \
                 "a, b, p, 1, 1, %131, %132; }"                                                             \
                 : SUMS_256("+f") : "r"(a), "r"(b), "r"(int(adds)), "n"(int(A_TRANSPOSED)), "n"(int(B_TRANSPOSED)))
#define COLUMNS(N)                                         \
    if constexpr (COUNT == N && SAME<T, bf16>) PARTIAL(N, bf16); \
    else if constexpr (COUNT == N) PARTIAL(N, f16);

// A product into the first COUNT of 256 columns.
template <typename T, int COUNT, bool A_TRANSPOSED, bool B_TRANSPOSED>
void partial_product(float (&d)[128], unsigned a, unsigned b, bool adds) {
    COLUMNS(16) COLUMNS(32) COLUMNS(48) COLUMNS(64) COLUMNS(80) COLUMNS(96) COLUMNS(112) COLUMNS(128)
    COLUMNS(144) COLUMNS(160) COLUMNS(176) COLUMNS(192) COLUMNS(208) COLUMNS(224) COLUMNS(240) COLUMNS(256)
}
