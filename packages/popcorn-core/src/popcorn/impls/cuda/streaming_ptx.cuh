// Inline PTX for data that passes through once. The tests have a stand-in for this file.
#pragma once
#include "types.cuh"

// Reads around L1, and has L2 drop the line first, so that what is read again stays there.
inline Pack read_in_passing(const void* from) {
    unsigned long long policy;
    Pack pack;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(pack.words[0]), "=r"(pack.words[1]), "=r"(pack.words[2]), "=r"(pack.words[3])
                 : "l"(from), "l"(policy) : "memory");
    return pack;
}
