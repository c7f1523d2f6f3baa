// One row times up to three weights, which takes as long as reading them.
//
// A thread block loads a few whole rows of a weight into its registers, and only then waits for the kernel ahead. So
// the memory stays busy from one kernel of a step to the next. On an H100, staging the rows in shared memory or in L2
// was slower.
#include "packs.cuh"
#include "streaming_ptx.cuh"
#include "warp_ptx.cuh"

constexpr int MOST_WARPS = 8;
enum Gate { NO_GATE, SWIGLU, GEGLU };

template <typename T> float widened(T x) { return unpack<T>({x.bits})[0]; }

// Lane 4g + t of a matrix product holds the diagonal's entry g if t is g / 2. These eight lanes add theirs up.
inline float sum_of_diagonal(float even, float odd) {
    float sum = threadIdx.x / 4 % 2 ? odd : even;
    UNROLLED (int i = 0; i < 3; ++i) sum += __shfl_xor_sync(~0u, sum, i ? 9 * i : 4);
    return sum;
}

// A thread holds PACKS packs of each of 2 · PAIRS rows. With a gate, a pair is a row of `w0` and the same one of `up`.
template <typename T, int PACKS, int PAIRS, bool NORMED, int GATE>
__global__ __launch_bounds__(32 * MOST_WARPS) void multiply_row(
    T* y0, T* y1, T* y2, const Pack* w0, const Pack* w1, const Pack* w2, const T* bias0, const T* bias1, const T* bias2,
    const Pack* x, const Pack* gain, const Pack* up, const T* residual,
    int height0, int height1, int height2, int hidden, int prefetch, float eps, float offset
) {
    constexpr int OUTS = GATE ? PAIRS : 2 * PAIRS;
    float *squares = (float*)shared, *sums = squares + MOST_WARPS;
    int thread = threadIdx.x, warp = thread / 32, warps = blockDim.x / 32, width = hidden / PER_PACK<T>;
    let_next_kernel_start();

    int first = blockIdx.x * OUTS, end0 = (height0 + OUTS - 1) / OUTS * OUTS, end1 = (height1 + OUTS - 1) / OUTS * OUTS;
    if (first >= end0 + end1) first -= end0 + end1, y0 = y2, w0 = w2, bias0 = bias2, height0 = height2;
    else if (first >= end0) first -= end0, y0 = y1, w0 = w1, bias0 = bias1, height0 = height1;
    int count = min(height0 - first, OUTS);
    auto column = [&](int p) { return p * int(blockDim.x) + thread; };

    if (!prefetch) await_previous_kernel();
    Pack weights[2 * PAIRS][PACKS] = {}, gains[PACKS] = {}, inputs[PACKS] = {};
    UNROLLED (int p = 0; p < PACKS; ++p) {
        if (NORMED && column(p) < width) gains[p] = gain[column(p)];
    }
    float added = bias0 && thread < count ? widened(bias0[first + thread]) : 0;
    const Pack *rows = w0 + i64(first) * width, *up_rows = GATE ? up + i64(first) * width : nullptr;
    UNROLLED (int n = 0; n < 2 * PAIRS; ++n) UNROLLED (int p = 0; p < PACKS; ++p) {
        const Pack* from = (n < OUTS ? rows : up_rows) + n % OUTS * width + column(p);
        if (n % OUTS < count && column(p) < width) weights[n][p] = read_in_passing(from);
    }
    await_previous_kernel();

    UNROLLED (int p = 0; p < PACKS; ++p) {
        if (column(p) < width) inputs[p] = x[column(p)];
    }
    if (residual && thread < count) added += widened(residual[first + thread]);
    if constexpr (NORMED) {
        float own = 0, total = 0;
        UNROLLED (int p = 0; p < PACKS; ++p) own += dot(unpack<T>(inputs[p]), unpack<T>(inputs[p]));
        UNROLLED (int distance = 1; distance < 32; distance *= 2) own += __shfl_xor_sync(~0u, own, distance);
        if (thread % 32 == 0) squares[warp] = own;
        __syncthreads();
        UNROLLED (int i = 0; i < MOST_WARPS; ++i) total += i < warps ? squares[i] : 0;
        float scale = rsqrtf(total / hidden + eps);
        UNROLLED (int p = 0; p < PACKS; ++p) {
            Values<T> values = unpack<T>(inputs[p]), factors = unpack<T>(gains[p]);
            UNROLLED (int j = 0; j < PER_PACK<T>; ++j) values[j] *= scale * (factors[j] + offset);
            inputs[p] = to_pack<T>(values);
        }
    }

    // Each lane gives the matrix unit its own weights and inputs, so the diagonal holds their products.
    UNROLLED (int n = 0; n < PAIRS; ++n) {
        float products[4] = {};
        UNROLLED (int p = 0; p < PACKS; ++p) UNROLLED (int i = 0; i < 4; i += 2) {
            const unsigned *a = weights[n][p].words, *b = weights[n + PAIRS][p].words, *input = inputs[p].words;
            add_product<T>(products, {a[i], b[i], a[i + 1], b[i + 1]}, input[i], input[i + 1]);
        }
        float a = sum_of_diagonal(products[0], products[1]), b = sum_of_diagonal(products[2], products[3]);
        if (thread % 32 == 0) sums[warp * 2 * PAIRS + n] = a, sums[warp * 2 * PAIRS + PAIRS + n] = b;
    }
    __syncthreads();
    if (thread >= count) return;

    float y = 0, gated = 0;
    UNROLLED (int i = 0; i < MOST_WARPS; ++i) {
        if (i < warps) y += sums[i * 2 * PAIRS + thread];
        if (GATE && i < warps) gated += sums[i * 2 * PAIRS + PAIRS + thread];
    }
    // GELU's (1 + tanh(u)) / 2 is sigmoid(2u).
    float logit = GATE == GEGLU ? 1.59576912f * y * (1 + 0.044715f * y * y) : y;
    if (GATE) y = y * fast_inverse(1 + fast_exp(-logit)) * gated;
    y0[first + thread].bits = round_pair<T>(y + added, 0);
}
