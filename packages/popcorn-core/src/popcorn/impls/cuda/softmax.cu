#include "held_row.cuh"
#include "powers.cuh"

template <typename T, bool ALIGNED>
__global__ __launch_bounds__(MOST_THREADS, 2) void softmax_forward(
    const T* x, T* y, i64 rows, i64 x_stride, int width, int lanes, int held
) {
    Team team(lanes, cluster_size(), held);
    i64 row = team.first_row();
    HeldRow<T, 1, ALIGNED> source(team, row, rows, width, held);
    source.inputs[0] = {x, x_stride};

    Powers powers = no_powers();
    source.first_pass([&](int col, Pack* packs) {
        powers = absorb(powers, masked<ALIGNED>(unpack<T>(packs[0]), col, width, minus_infinity()));
    });
    powers = team.reduce(powers, join_powers, no_powers());

    float peak = powers[0], scale = fast_inverse(powers[1]);
    source.second_pass([&](int col, Pack* packs) {
        Values<T> values = unpack<T>(packs[0]);
        UNROLLED (int j = 0; j < PER_PACK<T>; ++j) values[j] = fast_exp(values[j] - peak) * scale;
        store<ALIGNED>(y + row * width, col, width, to_pack<T>(values));
    });
}

template <typename T, bool ALIGNED>
__global__ __launch_bounds__(MOST_THREADS, 2) void softmax_backward(
    const T* y, const T* dy, T* dx, i64 rows, i64 y_stride, i64 dy_stride, int width, int lanes, int held
) {
    Team team(lanes, cluster_size(), 2 * held);
    i64 row = team.first_row();
    HeldRow<T, 2, ALIGNED> source(team, row, rows, width, held);
    source.inputs[0] = {y, y_stride};
    source.inputs[1] = {dy, dy_stride};

    Floats<1> mean = {};  // of dy, weighted by y
    source.first_pass([&](int col, Pack* packs) {
        Values<T> p = masked<ALIGNED>(unpack<T>(packs[0]), col, width);
        mean[0] += dot(p, masked<ALIGNED>(unpack<T>(packs[1]), col, width));
    });
    mean = team.reduce(mean);

    source.second_pass([&](int col, Pack* packs) {
        Values<T> p = unpack<T>(packs[0]), upstream = unpack<T>(packs[1]);
        UNROLLED (int j = 0; j < PER_PACK<T>; ++j) p[j] *= upstream[j] - mean[0];
        store<ALIGNED>(dx + row * width, col, width, to_pack<T>(p));
    });
}
