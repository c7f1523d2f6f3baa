// The gradients of all tokens, once each chunk's state, its gradient, Y and W are known.
//
// A block takes a chunk and the value heads of one key head, 64 value columns at a time. One warp loads. One warp group
// sums the gradient of the queries and one that of the keys, and both hand their terms of the gates' to another warp.
#include "recurrence.cuh"

struct Arguments {
    Operand q, k, y, d_out, w, dq, dk;
    const Span* plan;
    const Gates* gates;
    const char *states, *d_states;
    Pack* dv;  // the same memory as w
    const void *slopes, *skips;
    void *dg, *d_beta;
    float* head_sums;  // [slots, 3, v_heads]: each chunk's share of the gradients of the slopes, biases and skips
    Problem problem;
    int parts;  // that a key head's value heads are divided into, each with a dq and dk of its own
};

enum Side { QUERIES, KEYS };

// The gradient of token t's gate is the sum over all paths from before t to t or later.
struct Terms {
    float arriving[2][CHUNK];  // at each token, by side
    float leaving[8][CHUNK];  // from each token to one in the chunk, by warp
    float outliving[CHUNK];  // from each token to the next state
    float diagonals[2][CHUNK];  // dO · Y and W · Y
    float crossing[4];  // ⟨S, dS⟩, by warp
};

inline float sum_over_row(float value) {
    value += __shfl_xor_sync(ALL_LANES, value, 1);
    return value + __shfl_xor_sync(ALL_LANES, value, 2);
}

template <typename T, int DK, bool DELTA> struct Gradients {
    static constexpr int STAGES = 2;

    using Keys = Tile<CHUNK, DK>;

    struct Stage {
        Square lefts[2], y;  // dO and W
        Keys state, d_state;
    };

    Stage stages[STAGES];
    Keys rows[2][2];  // Q and K of two items
    Square pair_gradients[2];  // of Q Kᵀ and K Kᵀ
    Gates gates[STAGES];
    Terms terms[2];
    Ring<STAGES> ring;
    Ring<2> row_ring, term_ring;

    void open() { ring.open(1, 8), row_ring.open(1, 2), term_ring.open(8, 1); }

    struct Item {
        Span span;
        int slot, part, first_head, end_head;

        HeadRows of(const Operand& x, int head) const { return x.rows(span.batch, span.first, span.count, head); }
    };

    template <typename Visit> static void each_item(const Arguments& a, Visit visit) {
        const int parts = a.problem.heads * a.parts, heads = a.problem.v_heads / parts;
        _Pragma("unroll 1") for (int i = blockIdx.x; i < a.problem.slots * parts; i += gridDim.x) {
            const Span span = a.plan[i / parts];
            const int part = i % parts;
            visit(Item{{span.batch, span.first, uniform(span.count)}, i / parts, part, part * heads, (part + 1) * heads});
        }
    }

    void load(const Arguments& a) {
        const int slices = a.problem.slices();
        unsigned taken = 0, used = 0;
        each_item(a, [&](const Item& item) {
            if (!item.span.count) return;
            Barrier& first = row_ring.reserve(taken);
            if (is_elected()) {
                first.expect(2 * sizeof(Keys));
                rows[taken % 2][QUERIES].load(a.q, item.of(a.q, item.part / a.parts), 0, first);
                rows[taken % 2][KEYS].load(a.k, item.of(a.k, item.part / a.parts), 0, first);
            }
            ++taken;
            _Pragma("unroll 1") for (int head = item.first_head; head < item.end_head; ++head) {
                const i64 record = i64(item.slot) * a.problem.v_heads + head;
                _Pragma("unroll 1") for (int slice = 0; slice < slices; ++slice, ++used) {
                    Barrier& barrier = ring.reserve(used);
                    if (!is_elected()) continue;
                    Stage& to = stages[used % STAGES];
                    const i64 offset = (record * slices + slice) * sizeof(Keys);
                    barrier.expect(sizeof(Stage) + sizeof(Gates));
                    load_box(to.lefts + QUERIES, a.d_out.box(item.of(a.d_out, head), 0, 64 * slice), barrier);
                    load_box(to.lefts + KEYS, a.w.box(item.of(a.w, head), 0, 64 * slice), barrier);
                    load_box(&to.y, a.y.box(item.of(a.y, head), 0, 64 * slice), barrier);
                    load_bytes(&to.state, a.states + offset, sizeof(Keys), barrier);
                    load_bytes(&to.d_state, a.d_states + offset, sizeof(Keys), barrier);
                    load_bytes(gates + used % STAGES, a.gates + record, sizeof(Gates), barrier);
                }
            }
        });
    }

    // With slopes, a gate is the slope times the rate, which is softplus of an input plus a bias.
    void finish_gates(const Arguments& a) {
        const Problem& p = a.problem;
        const int first = 2 * lane_index();
        unsigned used = 0;
        each_item(a, [&](const Item& item) {
            _Pragma("unroll 1") for (int head = item.first_head; head < item.end_head; ++head) {
                float sums[3] = {};
                if (item.span.count) {
                    const Gates& own = a.gates[i64(item.slot) * p.v_heads + head];
                    const float decay = power_of_2(own.sums[CHUNK - 1]), rates[2] = {own.rates[first], own.rates[first + 1]};
                    const float slope = a.slopes ? p.read(SLOPES, a.slopes, head) : 0;
                    const Terms& t = terms[used % 2];
                    float net[2], outliving[2], d_rates[2];
                    term_ring.await(used);
                    UNROLLED (int i = 0; i < 2; ++i) {
                        net[i] = t.arriving[QUERIES][first + i] + t.arriving[KEYS][first + i];
                        UNROLLED (int warp = 0; warp < (DELTA ? 8 : 4); ++warp) net[i] -= t.leaving[warp][first + i];
                        outliving[i] = t.outliving[first + i], d_rates[i] = t.diagonals[KEYS][first + i];
                        sums[2] += t.diagonals[QUERIES][first + i];
                    }
                    float common = decay * (t.crossing[0] + t.crossing[1] + t.crossing[2] + t.crossing[3]);
                    term_ring.release(used++);
                    common += LaneSums(net[0] + net[1]).after + net[1] + LaneSums(outliving[0] + outliving[1]).before;
                    UNROLLED (int i = 0; i < 2; ++i) {
                        if (first + i >= item.span.count) continue;
                        const i64 at = p.gate_index(item.span, first + i, head);
                        const float dg = common + (i ? outliving[0] : net[0]);
                        const float d_rate = fmaf(slope, dg, d_rates[i]) * (p.softplus ? -expm1f(-rates[i]) : 1);
                        if (a.dg) p.write(GATES, a.dg, at, dg);
                        if (a.d_beta) p.write(RATES, a.d_beta, at, d_rate);
                        sums[0] += dg * rates[i], sums[1] += d_rate;
                    }
                }
                if (!a.head_sums) continue;
                UNROLLED (int i = 0; i < 3; ++i) {
                    const float sum = LaneSums(sums[i]).all;
                    if (lane_index() == 0) a.head_sums[(i64(item.slot) * 3 + i) * p.v_heads + head] = sum;
                }
            }
        });
    }

    // Adds the weighted rows of left · stateᵀ to `sums`, and their products with the same rows of `own` to `dots`.
    static void add_through_state(
        float (&sums)[DK / 2], float (&dots)[2], const Square& left, const Keys& state, const Keys& own,
        const float (&weights)[2]
    ) {
        const unsigned lane = lane_index(), row = threadIdx.x % GROUP / 32 * 16 + lane % 16;
        const unsigned start = shared_address(&own) + row * LINE + (lane / 16 ^ lane % 8) * 16;
        UNROLLED (int strip = 0; strip < Keys::STRIPS; ++strip) {
            const unsigned a = left.descriptor(), b = state.descriptor() + state.across(4 * strip);
            float found[32], dot[2] = {};
            unsigned words[16];
            begin_products();
            product_with_columns<T, false>(found, a, b);
            UNROLLED (int i = 1; i < 4; ++i) product_with_columns<T, true>(found, a + left.across(i), b + state.down(i));
            end_products();
            UNROLLED (int i = 0; i < 4; ++i) load_matrices(words + 4 * i, (start ^ i * 32) + strip * CHUNK * LINE);
            await_products<0>(found);
            UNROLLED (int i = 0; i < 32; ++i) {
                sums[32 * strip + i] = fmaf(found[i], weights[i / 2 % 2], sums[32 * strip + i]);
                dot[i / 2 % 2] = fmaf(found[i], entry<T>(words, i), dot[i / 2 % 2]);
            }
            UNROLLED (int i = 0; i < 2; ++i) dots[i] = fmaf(dot[i], weights[i], dots[i]);
            pin(sums), pin(dots);
        }
    }

    static float multiply_states(const Stage& stage) {
        float sums[2] = {};
        UNROLLED (int i = 0; i < sizeof(Keys) / sizeof(Pack) / GROUP; ++i) {
            const int at = i * GROUP + threadIdx.x % GROUP;
            const Pack s = ((const Pack*)&stage.state)[at], ds = ((const Pack*)&stage.d_state)[at];
            UNROLLED (int j = 0; j < 8; ++j) sums[j % 2] = fmaf(entry<T>(s.words, j), entry<T>(ds.words, j), sums[j % 2]);
        }
        return sums[0] + sums[1];
    }

    // dV = β W, plus the skip connection's share.
    static void store_values(const Arguments& a, const Item& item, int head, int slice, const Stage& stage, const Gates& own) {
        const Problem& p = a.problem;
        const float skip = !DELTA && a.skips ? p.read(SKIPS, a.skips, head) : 0;
        UNROLLED (int i = 0; i < 4; ++i) {
            const int at = i * GROUP + threadIdx.x % GROUP, token = at / 8, piece = 8 * slice + (at ^ token) % 8;
            const Pack w = ((const Pack*)(stage.lefts + KEYS))[at], d_out = ((const Pack*)(stage.lefts + QUERIES))[at];
            float values[8];
            UNROLLED (int j = 0; j < 8; ++j) {
                values[j] = own.rates[token] * entry<T>(w.words, j);
                if constexpr (!DELTA) values[j] = fmaf(skip, entry<T>(d_out.words, j), values[j]);
            }
            Pack pack;
            round_fragment<T>(pack.words, values);
            if (token < item.span.count && 8 * piece < p.value_dim) {
                a.dv[p.gate_index(item.span, token, head) * (p.value_dim / 8) + piece] = pack;
            }
        }
    }

    // Sums a warp's columns. Each exchange halves the columns that a lane holds.
    template <int N> static void store_column_sums(float* to, const float (&sums)[N]) {
        const bool is_upper = lane_index() & N;
        float kept[N / 2];
        UNROLLED (int i = 0; i < N / 2; ++i) {
            const float low = sums[i], high = sums[N / 2 + i];
            kept[i] = (is_upper ? high : low) + __shfl_xor_sync(ALL_LANES, is_upper ? low : high, N);
        }
        if constexpr (N == 4) ((float2*)to)[lane_index()] = {kept[0], kept[1]};
        else store_column_sums(to, kept);
    }

    template <Side SIDE> void sum(const Arguments& a) {
        constexpr bool READS = SIDE == QUERIES || DELTA;  // whether this side's rows read the state and earlier tokens
        const Problem& p = a.problem;
        const int slices = p.slices(), warp = uniform(threadIdx.x % GROUP / 32);
        const int tokens[2] = {16 * warp + fragment_row(0), 16 * warp + fragment_row(2)};
        unsigned taken = 0, used = 0, finished = 0;
        each_item(a, [&](const Item& item) {
            if (!item.span.count) return;
            Keys &own = rows[taken % 2][SIDE], &q = rows[taken % 2][QUERIES], &k = rows[taken % 2][KEYS];
            float sums[DK / 2], pair_sums[32];
            set_to_zero(sums), set_to_zero(pair_sums);
            row_ring.await(taken);
            _Pragma("unroll 1") for (int head = item.first_head; head < item.end_head; ++head) {
                float pairs[32], arriving[2] = {}, outliving[2] = {}, crossing = 0, gate_sums[2], factors[2];
                set_to_zero(pairs);
                _Pragma("unroll 1") for (int slice = 0; slice < slices; ++slice, ++used) {
                    if (slice) ring.release(used - 1);
                    ring.await(used);
                    const Stage& stage = stages[used % STAGES];
                    const Gates& g = gates[used % STAGES];
                    const unsigned left = stage.lefts[SIDE].descriptor(), right = stage.y.descriptor();
                    pin(pairs);
                    begin_products();
                    UNROLLED (int i = 0; i < 4; ++i) {
                        product<T, true, false>(pairs, left + Square::across(i), right + Square::across(i));
                    }
                    end_products();
                    float reads[2], writes[2];
                    UNROLLED (int i = 0; i < 2; ++i) {
                        gate_sums[i] = g.sums[tokens[i]], factors[i] = SIDE == QUERIES ? p.scale : -g.rates[tokens[i]];
                        reads[i] = factors[i] * power_of_2(gate_sums[i]);
                        writes[i] = g.rates[tokens[i]] * power_of_2(g.sums[CHUNK - 1] - gate_sums[i]);
                    }
                    if constexpr (READS) add_through_state(sums, arriving, stage.lefts[SIDE], stage.state, own, reads);
                    if constexpr (SIDE == KEYS) add_through_state(sums, outliving, stage.y, stage.d_state, own, writes);
                    await_products<0>(pairs);
                    if constexpr ((SIDE == QUERIES) == DELTA) {  // the side that has less to do
                        crossing += multiply_states(stage);
                        if (a.d_beta) store_values(a, item, head, slice, stage, g);
                    }
                }

                const Gates& g = gates[(used - 1) % STAGES];
                const float *column_sums = g.sums + fragment_column(0), *rates = g.rates + fragment_column(0);
                const int own_column = tokens[0] - fragment_column(0);
                float scores[32], leaving[16] = {}, diagonal[2] = {};
                UNROLLED (int i = 0; i < 32; ++i) {
                    const int row = i / 2 % 2, column = column_step(i);
                    if (column - 8 * row == own_column) diagonal[row] = pairs[i];
                    const float weight = factors[row] * rates[column] * power_of_2(gate_sums[row] - column_sums[column]);
                    pairs[i] = column - 8 * row - (SIDE == QUERIES) < own_column ? pairs[i] * weight : 0;
                }
                ring.release(used - 1);
                if constexpr (READS) {
                    pin(pairs), start_row_products<T>(scores, own, 0, k);
                    await_products<0>(scores);
                    UNROLLED (int i = 0; i < 32; ++i) {
                        // The diagonal would cancel, and drown what a strong decay leaves.
                        const bool is_own = SIDE == QUERIES && column_step(i) - i / 2 % 2 * 8 == own_column;
                        const float term = is_own ? 0 : pairs[i] * scores[i];
                        pair_sums[i] += pairs[i], arriving[i / 2 % 2] += term, leaving[i / 4 * 2 + i % 2] += term;
                    }
                }
                if constexpr (READS) pin(pair_sums), pin(leaving), pin(arriving);
                Barrier& barrier = term_ring.reserve(finished);
                Terms& to = terms[finished++ % 2];
                if constexpr (READS) store_column_sums(to.leaving[4 * SIDE + warp], leaving);
                UNROLLED (int i = 0; i < 2; ++i) {
                    arriving[i] = sum_over_row(arriving[i]), diagonal[i] = sum_over_row(diagonal[i]);
                    if constexpr (SIDE == KEYS) outliving[i] = sum_over_row(outliving[i]);
                    if (lane_index() % 4) continue;
                    to.arriving[SIDE][tokens[i]] = arriving[i], to.diagonals[SIDE][tokens[i]] = diagonal[i];
                    if constexpr (SIDE == KEYS) to.outliving[tokens[i]] = outliving[i];
                }
                if constexpr ((SIDE == QUERIES) == DELTA) {
                    crossing = LaneSums(crossing).all;
                    if (lane_index() == 0) to.crossing[warp] = crossing;
                }
                barrier.arrive_as_warp();
            }

            unsigned words[16], rounded[DK / 4];
            round_fragment<T>(words, pair_sums);
            if constexpr (READS) write_fragment(pair_gradients[SIDE].strips[0] + 16 * warp * LINE, 0, words);
            publish_shared();
            meet(1, 2 * GROUP);
            if constexpr (READS) start_weighted_sum<T>(sums, words, k);
            if constexpr (SIDE == KEYS) start_column_products<T, true>(sums, pair_gradients[QUERIES], q);
            if constexpr (SIDE == KEYS && DELTA) start_column_products<T, true>(sums, pair_gradients[KEYS], k);
            await_products<0>(sums, words);
            round_fragment<T>(rounded, sums);
            meet(1, 2 * GROUP);  // the gradients leave through the tiles of Q and K
            write_fragment(own.strips[0] + 16 * warp * LINE, CHUNK * LINE, rounded);
            publish_shared();
            meet(2 + SIDE, GROUP);
            if (warp == 0) {
                const Operand& to = SIDE == QUERIES ? a.dq : a.dk;
                if (is_elected()) {
                    UNROLLED (int i = 0; i < Keys::STRIPS; ++i) store_box(to.box(item.of(to, item.part), 0, i * STRIP), own.strips[i]);
                }
                end_stores(), await_stores_read();
                row_ring.release(taken);
            }
            ++taken;
        });
    }
};

template <typename T, int DK, bool DELTA>
__global__ void __launch_bounds__(3 * GROUP, 1) recurrence_gradients(const __grid_constant__ Arguments a) {
    auto& block = opened_block<Gradients<T, DK, DELTA>>();
    await_previous_kernel();
    const int warp = uniform(threadIdx.x / 32);
    if (warp < 4) {
        shrink_registers<40>();
        if (warp == 0) block.load(a);
        if (warp == 1) block.finish_gates(a);
    } else {
        grow_registers<232>();
        if (warp < 8) block.template sum<QUERIES>(a);
        else block.template sum<KEYS>(a);
    }
}
