// The logits are read once forward, and once more backward. Those of an ignored token are never read.
//
// `stats` has each token's peak and the logarithm of its sum of powers, apart because their sum would round. Behind the
// last token's comes the divisor of a reduced loss.
#include "held_row.cuh"
#include "piece.cuh"
#include "powers.cuh"

// The product is rounded, never fused, so that a logit has the same value wherever it is used.
template <bool CAPPED, int N> Floats<N> capped(Floats<N> logits, float softcap) {
    if (CAPPED) {
        UNROLLED (int j = 0; j < N; ++j) logits[j] = __fmul_rn(softcap, tanhf(logits[j] * (1 / softcap)));
    }
    return logits;
}

template <typename T, typename Label, bool ALIGNED, bool CAPPED, bool SMOOTHED>
__global__ __launch_bounds__(MOST_THREADS, 2) void cross_entropy_forward(
    const T* logits, const Label* labels, float* losses, float* stats, i64 tokens, i64 stride, i64 ignore_index,
    int vocab, int lanes, int held, float smoothing, float softcap, float z_loss
) {
    Team team(lanes, cluster_size(), held);
    i64 token = team.first_row(), label = token < tokens ? labels[token] : ignore_index;
    HeldRow<T, 1, ALIGNED> source(team, token, label == ignore_index ? 0 : tokens, vocab, held);
    source.inputs[0] = {logits, stride};

    // A label outside the vocabulary gives NaN, as raising would take a wait for the device.
    bool valid = label != ignore_index && label >= 0 && label < vocab;
    Pack labelled = valid && team.leads() ? gather(logits + token * stride + label, 0, 1) : Pack();

    Powers powers = no_powers();
    Floats<1> total = {};
    source.first_pass([&](int col, Pack* packs) {
        Values<T> z = capped<CAPPED>(unpack<T>(packs[0]), softcap);
        powers = absorb(powers, masked<ALIGNED>(z, col, vocab, minus_infinity()));
        if (SMOOTHED) total[0] += sum_of(masked<ALIGNED>(z, col, vocab));
    });
    powers = team.reduce(powers, join_powers, no_powers());
    if (SMOOTHED) total = team.reduce(total);
    if (token >= tokens || !team.leads()) return;

    float peak = powers[0], log_sum = logf(valid ? powers[1] : -1);
    float loss = peak - capped<CAPPED>(slice<1>(unpack<T>(labelled)), softcap)[0] + log_sum;
    if (SMOOTHED) loss = (1 - smoothing) * loss + smoothing * (peak - total[0] / vocab + log_sum);
    if (z_loss != 0) loss += z_loss * (peak + log_sum) * (peak + log_sum);
    losses[token] = label == ignore_index ? 0 : loss;
    stats[2 * token] = peak;
    stats[2 * token + 1] = log_sum;
}

// One block, so the sum has a fixed order.
template <typename Label>
__global__ __launch_bounds__(MOST_THREADS) void cross_entropy_reduce(
    const float* losses, const Label* labels, float* stats, float* loss, i64 tokens, i64 ignore_index, int mean
) {
    Team team(MOST_THREADS, 1, 0);
    Floats<2> sums = {};  // of the losses, and of the tokens that count
    _Pragma("unroll 8") for (i64 token = threadIdx.x; token < tokens; token += MOST_THREADS) {
        sums = Add()(sums, {losses[token], float(labels[token] != ignore_index)});
    }
    sums = team.reduce(sums);
    if (team.leads()) *loss = sums[0] / (stats[2 * tokens] = mean ? sums[1] : 1);
}

template <typename T, typename Label, bool ALIGNED, bool CAPPED, int PACKS>
__global__ void cross_entropy_backward(
    const T* logits, const Label* labels, const float* stats, const float* dloss, T* dlogits, i64 tokens, i64 stride,
    i64 ignore_index, int vocab, int pieces, int reduced, float smoothing, float softcap, float z_loss
) {
    Piece<T, ALIGNED, PACKS> piece(vocab, pieces);
    i64 token = piece.row, label = labels[token];
    if (label == ignore_index) return piece.each_pack([&](int i, int col) { piece.write(dlogits, vocab, col, {}); });
    auto loaded = piece.read(logits, stride);
    float peak = stats[2 * token], log_sum = stats[2 * token + 1];
    float upstream = reduced ? *dloss * fast_inverse(stats[2 * tokens]) : dloss[token];
    float scale = fast_exp(-log_sum), growth = 2 * z_loss * (peak + log_sum), even = smoothing * fast_inverse(vocab);
    piece.each_pack([&](int i, int col) {
        Values<T> z = capped<CAPPED>(loaded[i], softcap), dz;
        int target = label - piece.start - col;
        UNROLLED (int j = 0; j < PER_PACK<T>; ++j) {
            float p = fast_exp(z[j] - peak) * scale;
            dz[j] = (p - (j == target ? 1 - (smoothing - even) : even) + growth * p) * upstream;
            if (CAPPED) dz[j] *= (1 - z[j] * (1 / softcap)) * (1 + z[j] * (1 / softcap));
        }
        piece.write(dlogits, vocab, col, dz);
    });
}
