// What becomes of a grouped product's rounded sums. They pass through shared memory in lines of 64 columns. From there
// either the copy engine stores them, or each thread takes one pack of a line at a time.
#pragma once
#include "grouped.cuh"

enum Kind { PLAIN, GATE, GATE_GRADIENT, OUTER_TRANSPOSED, OUTER_DIRECT };

struct Gated { float h, a_slope, b_slope; };

template <bool CLAMPED> Gated gate(const Arguments& arguments, float a, float b) {
    const float limit = arguments.limit, alpha = CLAMPED ? arguments.alpha : 1;
    const bool a_is_cut = CLAMPED && a > limit, b_is_cut = CLAMPED && fabsf(b) > limit;
    if (a_is_cut) a = limit;  // `fminf` would drop a NaN
    if (b_is_cut) b = b < 0 ? -limit : limit;
    if (CLAMPED) b += 1;
    const float open = fast_inverse(1 + fast_exp(-alpha * a)), gated = a * open;
    return {gated * b, a_is_cut ? 0 : fmaf(alpha * gated, 1 - open, open) * b, b_is_cut ? 0 : gated};
}

// One warp group's part of a tile. CLAMPED experts have biases, and their a and b alternate; others have two halves.
template <typename T, int KIND, bool CLAMPED> struct Epilogue {
    static constexpr bool HALVES = KIND == GATE && !CLAMPED;  // a line has 32 columns of a, then those of b
    static constexpr bool COPIED = KIND != GATE && KIND != GATE_GRADIENT, BIASED = CLAMPED && KIND <= GATE;
    static constexpr int LINES = COPIED ? SPAN / 2 : HALVES ? 32 : 16;  // that the group takes in one turn

    unsigned origin;  // the first row of the result
    int strip, first, count = 0, line = 0;
    Pack z[2];
    float share;

    static int own_line() {
        const int thread = threadIdx.x % GROUP;
        return HALVES ? thread / 32 * 8 + thread / 4 % 2 * 4 + thread / 8 % 4 : thread / 8;  // no two in one bank
    }

    static unsigned own_pack() { return threadIdx.x % (HALVES ? 4 : 8); }
    unsigned pack_in_row() const { return strip * (HALVES ? 4 : 8) + own_pack(); }
    unsigned row() const { return origin + line + own_line(); }
    bool exists(const Arguments& a) const { return line + own_line() < count && pack_in_row() < packs(a); }
    static unsigned packs(const Arguments& a) { return unsigned(a.width) / 8; }

    // Where z has one of the two packs that belong to this thread's pack of h.
    unsigned in_z(const Arguments& a, int which) const {
        return 2 * row() * packs(a) + (CLAMPED ? 2 * pack_in_row() + which : pack_in_row() + which * packs(a));
    }

    // `warp` is counted in the group.
    void begin(const Arguments& a, const Item& item, int half, int warp) {
        strip = 2 * item.column + half, first = item.first, count = item.count, line = 0;
        if constexpr (KIND == OUTER_DIRECT) origin = item.group * a.width;
        else origin = first + (KIND == OUTER_TRANSPOSED ? item.group * a.other : item.start);
        if (KIND == GATE_GRADIENT) prefetch(a, 0, warp);
    }

    // Brings the part of z that belongs to 64 lines to L2.
    void prefetch(const Arguments& a, int at, int warp) const {
        if (warp || at >= count || !is_elected()) return;
        UNROLLED (int i = 0; i < 2; ++i) {
            const int column = CLAMPED ? (2 * strip + i) * STRIP : strip * STRIP + i * a.width;
            prefetch_box(a.result.box(a.result.rows(0, origin, count, 0), at, column));
        }
    }

    // Starts the loads that the next turn needs.
    void fetch(const Arguments& a) {
        if constexpr (KIND == GATE_GRADIENT) {
            const bool is_inside = exists(a);
            UNROLLED (int i = 0; i < 2; ++i) z[i] = a.z[is_inside ? in_z(a, i) : 0];
            share = a.shares[is_inside ? row() : 0];
        }
    }

    void copy(const Arguments& a, const Pack (&staged)[SPAN / 2][8]) const {
        constexpr bool DIRECT = KIND == OUTER_DIRECT;
        const HeadRows rows = a.result.rows(0, origin, DIRECT ? a.width : count, 0);
        UNROLLED (int i = 0; i < LINES; i += STRIP) {
            const int along = line + i, across = strip * STRIP;
            const Box box = DIRECT ? a.result.box(rows, across, first + along) : a.result.box(rows, along, across);
            if (along < count) store_box(box, staged[i]);
        }
    }

    void activate(const Arguments& a, Pack left, Pack right) const {
        const unsigned at = row() * packs(a) + pack_in_row();
        Values<T> h = unpack<T>(left);
        if constexpr (CLAMPED) {
            UNROLLED (int i = 0; i < 4; ++i) h[i] = gate<true>(a, h[2 * i], h[2 * i + 1]).h;
            struct alignas(8) Half { unsigned words[2]; };
            ((Half*)a.h)[at] = {{round_pair<T>(h[0], h[1]), round_pair<T>(h[2], h[3])}};
            if (a.z) a.z[at] = left;
        } else {
            const Values<T> b = unpack<T>(right);
            UNROLLED (int i = 0; i < 8; ++i) h[i] = gate<false>(a, h[i], b[i]).h;
            a.h[at] = to_pack<T>(h);
            if (a.z) a.z[in_z(a, 0)] = left, a.z[in_z(a, 1)] = right;
        }
    }

    // `sums` are the gradient of an unweighted h. Writes z's gradient, share · h, and the line's sum of dh · h.
    void differentiate(const Arguments& a, Pack sums) const {
        const Values<T> dh = unpack<T>(sums), given[2] = {unpack<T>(z[0]), unpack<T>(z[1])};
        Values<T> h, dz[2];
        float term = 0;
        UNROLLED (int i = 0; i < 8; ++i) {
            const int at = CLAMPED ? 2 * i : i, bt = CLAMPED ? 2 * i + 1 : i + 8;
            const Gated gated = gate<CLAMPED>(a, given[at / 8][at % 8], given[bt / 8][bt % 8]);
            dz[at / 8][at % 8] = dh[i] * share * gated.a_slope, dz[bt / 8][bt % 8] = dh[i] * share * gated.b_slope;
            h[i] = gated.h * share, term += dh[i] * gated.h;
        }
        Pack results[3] = {to_pack<T>(dz[0]), to_pack<T>(dz[1]), to_pack<T>(h)};
        if (!exists(a)) term = 0;
        UNROLLED (int by = 1; by < 8; by *= 2) term += __shfl_xor_sync(ALL_LANES, term, by);
        if (!exists(a)) return;
        UNROLLED (int i = 0; i < 2; ++i) a.out[in_z(a, i)] = results[i];
        a.h[row() * packs(a) + pack_in_row()] = results[2];
        if (!own_pack()) a.terms[row() * divide_up(a.width, STRIP) + strip] = term;
    }

    // One turn. `staged` has the half of the tile that `line` is in.
    void take(const Arguments& a, const Pack (&staged)[SPAN / 2][8], int warp) {
        const auto read = [&](int pack) { return staged[(line & SPAN / 2 - 1) + own_line()][pack ^ own_line() % 8]; };
        if constexpr (COPIED) {
            if (!warp && is_elected()) copy(a, staged);
            end_stores();
        } else if constexpr (KIND == GATE_GRADIENT) {
            if (line % 64 == 16) prefetch(a, line + 48, warp);
            differentiate(a, read(own_pack()));
        } else if (exists(a)) {
            activate(a, read(own_pack()), read(own_pack() + 4 * HALVES));
        }
        __syncwarp();
        line += LINES;
    }
};
