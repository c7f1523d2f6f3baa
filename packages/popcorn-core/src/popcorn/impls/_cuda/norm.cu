// The row norms. With CENTRE it is a layer norm. The backward pass works the statistics out again from x.
#include "row_stream.cuh"

// The weights or biases for one pack of T, which may be of another dtype.
template <typename T, bool ALIGNED, typename P>
Values<T> parameters(const P* source, int col, int width, float offset = 0) {
    Values<T> values;
    UNROLLED (int first = 0; first < PER_PACK<T>; first += PER_PACK<P>) {
        Values<P> part = unpack<P>(load<ALIGNED && sizeof(P) >= sizeof(T)>(source, col + first, width));
        UNROLLED (int j = 0; j < PER_PACK<P>; ++j) {
            if (first + j < PER_PACK<T>) values[first + j] = part[j] + offset;
        }
    }
    return values;
}

template <bool ALIGNED, bool CENTRE, int N> Floats<N> centred(Floats<N> x, float mean, int col, int width) {
    if (!CENTRE) return x;
    UNROLLED (int j = 0; j < N; ++j) x[j] -= mean;
    return masked<ALIGNED>(x, col, width);
}

template <typename T, typename W, typename B, bool RESIDUAL, bool CENTRE, bool ALIGNED, int PACKS>
__global__ __launch_bounds__(MOST_THREADS) void norm_forward(
    const T* x, const T* residual, const W* weight, const B* bias, T* y, T* total,
    i64 rows, i64 x_stride, i64 residual_stride, int width, int lanes, int stages, float eps, float offset
) {
    constexpr int N = PER_PACK<T>, INPUTS = 1 + RESIDUAL;
    Team team(lanes, stages * INPUTS * PACKS);
    RowStream<T, INPUTS, PACKS, ALIGNED> stream(team, rows, width, stages);
    stream.inputs[0] = {x, x_stride};
    if constexpr (RESIDUAL) stream.inputs[1] = {residual, residual_stride};
    stream.start();

    Values<T> gain[PACKS], shift[PACKS];
    stream.each_column([&](int i, int col) {
        gain[i] = parameters<T, ALIGNED>(weight, col, width, offset);
        if constexpr (PRESENT<B>) shift[i] = parameters<T, ALIGNED>(bias, col, width);
    });

    stream.each_row([&] {
        if constexpr (RESIDUAL) {
            stream.each_pack([&](int i, int col) {
                Pack sum = to_pack<T>(Add()(stream.read(0, i), stream.read(1, i)));
                store<ALIGNED>(total + stream.row * width, col, width, stream.slot(0, i) = sum);
            });
        }
        float mean = 0;
        if constexpr (CENTRE) {
            stream.each_pack([&](int i, int col) {
                Values<T> values = stream.read(0, i);
                UNROLLED (int j = 0; j < N; ++j) mean += values[j];
            });
            mean = team.reduce<1>({mean})[0] / width;
        }
        float squares = 0;
        stream.each_pack([&](int i, int col) {
            Values<T> values = centred<ALIGNED, CENTRE>(stream.read(0, i), mean, col, width);
            UNROLLED (int j = 0; j < N; ++j) squares += values[j] * values[j];
        });
        float rstd = rsqrtf(team.reduce<1>({squares})[0] * fast_inverse(width) + eps);

        stream.each_pack([&](int i, int col) {
            Values<T> values = unpack<T>(stream.slot(0, i));
            UNROLLED (int j = 0; j < N; ++j) values[j] = (values[j] - mean) * rstd;
            if (!CENTRE) values = unpack<T>(to_pack<T>(values));  // as the reference rounds
            UNROLLED (int j = 0; j < N; ++j) {
                values[j] = PRESENT<B> ? values[j] * gain[i][j] + shift[i][j] : values[j] * gain[i][j];
            }
            store<ALIGNED>(y + stream.row * width, col, width, to_pack<T>(values));
        });
    });
}

// Adds up the block's teams, through the slots that they are done with, and writes one row of floats.
template <bool ALIGNED, int N, int PACKS, typename Stream>
void write_share(float* share, const Floats<N> (&sums)[PACKS], const Stream& stream, const Team& team, int width) {
    auto write = [&](float* row) {
        stream.each_column([&](int i, int col) {
            UNROLLED (int first = 0; first < N; first += 4) {
                store<ALIGNED>(row, col + first, width, to_pack<float>(slice<4>(sums[i], first)));
            }
        });
    };
    if (team.per_block == 1) return write(share);
    float* table = (float*)shared;
    __syncthreads();
    write(table + team.index * width);
    __syncthreads();
    for (int col = threadIdx.x; col < width; col += blockDim.x) {
        float sum = 0;
        for (int other = 0; other < team.per_block; ++other) sum += table[other * width + col];
        share[col] = sum;
    }
}

// SUMS is 1 for the weight's gradient, and 2 for the bias's too. Each group leaves its share of them in `shares`.
template <typename T, typename W, int SUMS, bool RESIDUAL, bool CENTRE, bool ALIGNED, int PACKS>
__global__ __launch_bounds__(MOST_THREADS) void norm_backward(
    const T* x, const W* weight, const T* dy, const T* dtotal, T* dx, float* shares,
    i64 rows, i64 x_stride, i64 dy_stride, i64 dtotal_stride, int width, int lanes, int stages, float eps, float offset
) {
    constexpr int N = PER_PACK<T>, INPUTS = 2 + RESIDUAL;
    Team team(lanes, stages * INPUTS * PACKS);
    RowStream<T, INPUTS, PACKS, ALIGNED> stream(team, rows, width, stages);
    stream.inputs[0] = {x, x_stride};
    stream.inputs[1] = {dy, dy_stride};
    if constexpr (RESIDUAL) stream.inputs[2] = {dtotal, dtotal_stride};
    stream.start();

    Values<T> gain[PACKS], dweight[PACKS] = {}, dbias[PACKS] = {};
    stream.each_column([&](int i, int col) { gain[i] = parameters<T, ALIGNED>(weight, col, width, offset); });

    stream.each_row([&] {
        // With g = dy * gain, which no fused multiply-add may take in: g - mean(g) must be zero in a row of one.
        Floats<2> means = {};  // of x and g
        if constexpr (CENTRE) {
            stream.each_pack([&](int i, int col) {
                Values<T> values = stream.read(0, i), upstream = stream.read(1, i);
                UNROLLED (int j = 0; j < N; ++j) means = Add()(means, {values[j], __fmul_rn(upstream[j], gain[i][j])});
            });
            means = team.reduce(means);
            means = {means[0] / width, means[1] / width};
        }
        Floats<2> sums = {};  // of x * x and x * g, both centred
        stream.each_pack([&](int i, int col) {
            Values<T> values = centred<ALIGNED, CENTRE>(stream.read(0, i), means[0], col, width);
            Values<T> upstream = stream.read(1, i);
            UNROLLED (int j = 0; j < N; ++j) {
                sums[0] += values[j] * values[j];
                sums[1] += values[j] * (__fmul_rn(upstream[j], gain[i][j]) - means[1]);
            }
        });
        sums = team.reduce(sums);
        float rstd = rsqrtf(sums[0] * fast_inverse(width) + eps), along = sums[1] * rstd * fast_inverse(width);

        stream.each_pack([&](int i, int col) {
            Values<T> values = unpack<T>(stream.slot(0, i)), upstream = unpack<T>(stream.slot(1, i));
            UNROLLED (int j = 0; j < N; ++j) {
                float unit = (values[j] - means[0]) * rstd;
                values[j] = (__fmul_rn(upstream[j], gain[i][j]) - means[1] - unit * along) * rstd;
                dweight[i][j] += upstream[j] * unit;
                dbias[i][j] += upstream[j];
            }
            if constexpr (RESIDUAL) values = Add()(values, unpack<T>(stream.slot(2, i)));
            store<ALIGNED>(dx + stream.row * width, col, width, to_pack<T>(values));
        });
    });

    float* own = shares + i64(team.group()) * SUMS * width;
    if constexpr (SUMS > 0) write_share<ALIGNED>(own, dweight, stream, team, width);
    if constexpr (SUMS > 1) write_share<ALIGNED>(own + width, dbias, stream, team, width);
}

template <typename T> void store_one(T* place, float value) {
    if constexpr (SAME<T, float>) *place = value;
    else place->bits = round_pair<T>(value, 0);
}

// Adds the shares in a fixed order, so the gradients are deterministic. A block of 256 threads takes 32 columns.
template <typename W, typename B, bool ALIGNED>
__global__ void norm_sum_shares(const float* shares, W* dweight, B* dbias, int count, int width) {
    constexpr int SUMS = 1 + PRESENT<B>, COLUMNS = 32, PACKS = COLUMNS / 4, AT_ONCE = 256 / PACKS;
    int which = blockIdx.x % SUMS, first = blockIdx.x / SUMS * COLUMNS, col = first + threadIdx.x % PACKS * 4;
    Floats<4> sums = {};
    _Pragma("unroll 8") for (int share = threadIdx.x / PACKS; share < (col < width ? count : 0); share += AT_ONCE) {
        sums = Add()(sums, unpack<float>(load<ALIGNED>(shares + (i64(share) * SUMS + which) * width, col, width)));
    }
    shared[threadIdx.x] = to_pack<float>(sums);
    __syncthreads();
    col = first + threadIdx.x;
    if (threadIdx.x >= COLUMNS || col >= width) return;
    float sum = 0;
    UNROLLED (int part = 0; part < AT_ONCE; ++part) sum += ((float*)shared)[part * COLUMNS + threadIdx.x];
    if (which == 0) store_one(dweight + col, sum);
    else if constexpr (PRESENT<B>) store_one(dbias + col, sum);
}
