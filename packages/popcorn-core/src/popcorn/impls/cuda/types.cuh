// The types that kernels are instantiated with. They are our own, so that compiling needs no toolkit's headers.
#pragma once

using i64 = long long;

struct bf16 { unsigned short bits; };
struct fp16 { unsigned short bits; };
struct absent {};  // stands for the dtype of a tensor that was left out

template <typename A, typename B> constexpr bool SAME = false;
template <typename A> constexpr bool SAME<A, A> = true;
template <typename T> constexpr bool PRESENT = !SAME<T, absent>;

// Sixteen bytes of a row, which is the most that a thread moves at once.
struct alignas(16) Pack { unsigned words[4]; };
template <typename T> constexpr int PER_PACK = sizeof(Pack) / sizeof(T);

template <int N> struct Floats {
    float values[N];
    float& operator[](int i) { return values[i]; }
    float operator[](int i) const { return values[i]; }
};

#define UNROLLED _Pragma("unroll") for
