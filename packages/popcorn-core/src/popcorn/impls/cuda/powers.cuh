// The sum of e^x over a row in one pass, kept as {peak, sum of e^(x - peak)}.
#pragma once
#include "packs.cuh"

using Powers = Floats<2>;

// The lowest finite peak, so that an entry of minus infinity adds zero and not NaN.
inline Powers no_powers() { return {-3.40282347e38f, 0}; }
inline float minus_infinity() { return __uint_as_float(0xff800000); }

template <int N> Powers absorb(Powers powers, Floats<N> x) {
    float peak = powers[0];
    UNROLLED (int j = 0; j < N; ++j) peak = fmaxf(peak, x[j]);
    float sum = powers[1] * fast_exp(powers[0] - peak);
    UNROLLED (int j = 0; j < N; ++j) sum += fast_exp(x[j] - peak);
    return {peak, sum};
}

inline Powers join_powers(Powers a, Powers b) {
    float peak = fmaxf(a[0], b[0]);
    return {peak, a[1] * fast_exp(a[0] - peak) + b[1] * fast_exp(b[0] - peak)};
}
