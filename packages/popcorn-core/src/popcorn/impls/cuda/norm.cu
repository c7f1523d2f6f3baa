// The row norms. With CENTRE it is a layer norm. The width and the shape of a team are constants, so that a thread's
// packs are straight-line code: with them as arguments, the layer norm was a fifth slower on an H100.
#include "row_stream.cuh"

// The weights or biases for one pack of T, in their own dtype. Unpacking waits for the load, so it is left till later.
template <typename T, typename P> struct Parameters {
    static constexpr int PARTS = (sizeof(P) + sizeof(T) - 1) / sizeof(T);
    Pack parts[PARTS];

    template <bool ALIGNED> void read(const P* source, int col, int width) {
        UNROLLED (int k = 0; k < PARTS; ++k) {
            parts[k] = load<ALIGNED && sizeof(P) >= sizeof(T)>(source, col + k * PER_PACK<P>, width);
        }
    }

    float operator[](int j) const { return unpack<P>(parts[j / PER_PACK<P>])[j % PER_PACK<P>]; }
};

template <bool ALIGNED, bool CENTRE, int N> Floats<N> centred(Floats<N> x, float mean, int col, int width) {
    if (CENTRE) {
        UNROLLED (int j = 0; j < N; ++j) x[j] -= mean;
    }
    return masked<ALIGNED>(x, col, width);
}

// With one stage, each team takes one row. `means` may be null.
template <
    typename T, typename W, typename B, bool RESIDUAL, bool CENTRE, bool ALIGNED,
    int WIDTH, int LANES, int BLOCKS, int PACKS, int STAGES>
__global__ __launch_bounds__(MOST_THREADS) void norm_forward(
    const T* x, const T* residual, const W* weight, const B* bias, T* y, T* total, float* means,
    i64 rows, i64 x_stride, i64 residual_stride, float eps, float offset
) {
    constexpr int N = PER_PACK<T>;
    using Stream = RowStream<T, 1 + RESIDUAL, ALIGNED, WIDTH, PACKS, STAGES>;
    Team team(LANES, BLOCKS, Stream::SLOTS);
    Stream stream(team, rows);
    stream.inputs[0] = {x, x_stride};
    if constexpr (RESIDUAL) stream.inputs[1] = {residual, residual_stride};
    stream.start();

    Parameters<T, W> gain[PACKS];
    Parameters<T, B> shift[PACKS];
    stream.each_column([&](int i, int col) {
        gain[i].template read<ALIGNED>(weight, col, WIDTH);
        if constexpr (PRESENT<B>) shift[i].template read<ALIGNED>(bias, col, WIDTH);
    });

    auto normalize = [&] {
        if constexpr (RESIDUAL) {
            stream.each_pack([&](int i, int col) {
                Pack sum = to_pack<T>(Add()(unpack<T>(stream.slot(0, i)), unpack<T>(stream.slot(1, i))));
                store<ALIGNED>(total + stream.row * WIDTH, col, WIDTH, stream.slot(0, i) = sum);
            });
        }
        float mean = 0;
        if constexpr (CENTRE) {
            stream.each_pack([&](int i, int col) { mean += sum_of(stream.read(0, i)); });
            mean = team.reduce<1>({mean})[0] / WIDTH;
            if (means && team.leads() && stream.row < rows) means[stream.row] = mean;
        }
        float squares = 0;
        stream.each_pack([&](int i, int col) {
            Values<T> values = centred<ALIGNED, CENTRE>(unpack<T>(stream.slot(0, i)), mean, col, WIDTH);
            squares += dot(values, values);
        });
        float rstd = rsqrtf(team.reduce<1>({squares})[0] * (1.f / WIDTH) + eps);

        stream.each_pack([&](int i, int col) {
            Values<T> values = unpack<T>(stream.slot(0, i));
            UNROLLED (int j = 0; j < N; ++j) values[j] = (values[j] - mean) * rstd;
            if (!CENTRE) values = unpack<T>(to_pack<T>(values));  // as the reference rounds
            UNROLLED (int j = 0; j < N; ++j) {
                values[j] *= gain[i][j] + offset;
                if constexpr (PRESENT<B>) values[j] += shift[i][j];
            }
            store<ALIGNED>(y + stream.row * WIDTH, col, WIDTH, to_pack<T>(values));
        });
    };
    if constexpr (STAGES == 1) stream.only_row(normalize);
    else stream.each_row(normalize);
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
// Only the means are saved: the variance comes with the one reduction that a row needs anyway.
template <
    typename T, typename W, int SUMS, bool RESIDUAL, bool CENTRE, bool ALIGNED,
    int WIDTH, int LANES, int BLOCKS, int PACKS, int STAGES>
__global__ __launch_bounds__(MOST_THREADS) void norm_backward(
    const T* x, const W* weight, const float* means, const T* dy, const T* dtotal, T* dx, float* shares,
    i64 rows, i64 x_stride, i64 dy_stride, i64 dtotal_stride, float eps, float offset
) {
    constexpr int N = PER_PACK<T>;
    using Stream = RowStream<T, 2 + RESIDUAL, ALIGNED, WIDTH, PACKS, STAGES>;
    Team team(LANES, BLOCKS, Stream::SLOTS);
    Stream stream(team, rows);
    stream.inputs[0] = {x, x_stride};
    stream.inputs[1] = {dy, dy_stride};
    if constexpr (RESIDUAL) stream.inputs[2] = {dtotal, dtotal_stride};
    stream.start();

    Parameters<T, W> gain[PACKS];
    stream.each_column([&](int i, int col) { gain[i].template read<ALIGNED>(weight, col, WIDTH); });
    auto mean_of = [&](i64 row) { return CENTRE && row < rows ? means[row] : 0; };
    float next_mean = mean_of(stream.row);
    Values<T> dweight[PACKS] = {}, dbias[PACKS] = {};

    // No fused multiply-add may take this product in, as a centred row of one must have no gradient at all.
    auto times_gain = [&](Values<T> values, int i) {
        UNROLLED (int j = 0; j < N; ++j) values[j] = __fmul_rn(values[j], gain[i][j] + offset);
        return values;
    };

    stream.each_row([&] {
        float mean = next_mean;
        next_mean = mean_of(stream.row + team.teams_in_grid());
        Floats<2 + CENTRE> sums = {};
        stream.each_pack([&](int i, int col) {
            Values<T> values = centred<ALIGNED, CENTRE>(unpack<T>(stream.slot(0, i)), mean, col, WIDTH);
            Values<T> dunit = times_gain(stream.read(1, i), i);
            sums[0] += dot(values, values);
            sums[1] += dot(values, dunit);
            if constexpr (CENTRE) sums[2] += sum_of(dunit);
        });
        Floats<3> totals = slice<3>(team.reduce(sums));
        float rstd = rsqrtf(totals[0] * (1.f / WIDTH) + eps);
        float along = totals[1] * (1.f / WIDTH) * rstd, level = totals[2] * (1.f / WIDTH);

        stream.each_pack([&](int i, int col) {
            Values<T> values = unpack<T>(stream.slot(0, i)), upstream = unpack<T>(stream.slot(1, i));
            Values<T> dunit = times_gain(upstream, i);
            UNROLLED (int j = 0; j < N; ++j) {
                float unit = (values[j] - mean) * rstd;
                values[j] = ((CENTRE ? dunit[j] - level : dunit[j]) - unit * along) * rstd;
                dweight[i][j] += upstream[j] * unit;
                dbias[i][j] += upstream[j];
            }
            if constexpr (RESIDUAL) values = Add()(values, unpack<T>(stream.slot(2, i)));
            store<ALIGNED>(dx + stream.row * WIDTH, col, WIDTH, to_pack<T>(values));
        });
    });

    float* own = shares + i64(team.group()) * SUMS * WIDTH;
    if constexpr (SUMS > 0) write_share<ALIGNED>(own, dweight, stream, team, WIDTH);
    if constexpr (SUMS > 1) write_share<ALIGNED>(own + WIDTH, dbias, stream, team, WIDTH);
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
