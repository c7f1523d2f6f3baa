// The gradients of all tokens, once each chunk's state, its gradient, Y and dV are known.
//
// A block takes a chunk and the value heads of one key head, 64 value columns at a time. One warp loads. One warp group
// sums the gradient of the queries and one that of the keys, and both hand their terms of the gates' to another warp.
//
// States are most of the backward pass's traffic. So where a key head's fit in shared memory, a block takes a run of
// chunks, loads only the first one's states, and finds the others from Y.
#include "recurrence.cuh"

struct Arguments {
    Operand q, k, d_out, values, dq, dk;  // the values are dV with the delta rule, and V without
    const Span* plan;
    const Gates* gates;
    const char *states, *d_states;
    const Square* y;
    const void* slopes;
    void *dg, *d_beta;
    float* head_sums;  // [slots, 3, v_heads]: each chunk's share of the gradients of the slopes, biases and skips
    Problem problem;
    int parts;  // that a key head's value heads are divided into, each with a dq and dk of its own
};

enum Side { QUERIES, KEYS };

// The gradient of token t's gate is the sum over all paths from before t to t or later, and that of its β the sum
// over all paths from t, without that factor.
struct Terms {
    float arriving[2][CHUNK];  // at each token, by side
    float leaving[8][CHUNK];  // from each token to a later one in the chunk, by warp, without β
    float outliving[CHUNK];  // from each token to the next state, without β
    float own[CHUNK];  // from each token to its own output, without β
    float skipping[CHUNK];  // dO · Y
    float crossing[4];  // ⟨S, dS⟩, by warp
};

inline float sum_over_row(float value) {
    value += __shfl_xor_sync(ALL_LANES, value, 1);
    return value + __shfl_xor_sync(ALL_LANES, value, 2);
}

template <typename T, int DK, bool DELTA> struct Gradients {
    using Keys = Tile<CHUNK, DK>;

    struct Stage {
        Square lefts[1 + DELTA], y;  // dO and dV
        Keys d_state;
    };

    static constexpr int STAGES = DK == 64 ? 4 : DELTA ? 2 : 3;
    static constexpr bool HAS_RUNS = DELTA && DK == 128;
    static constexpr int STATES = HAS_RUNS ? 4 : STAGES;  // `_HELD_STATES` in recurrence.py

    Stage stages[STAGES];
    Keys rows[2][2];  // Q and K of two items
    Keys states[STATES];
    Gates gates[STAGES];
    Terms terms[2];
    Ring<STAGES> ring;
    Ring<2> row_ring, term_ring;

    void open() { ring.open(1, 8), row_ring.open(1, 2), term_ring.open(8, 1); }

    struct Item {
        Span span;
        int slot, part, first_head, end_head;
        bool loads_states, finds_states;  // its own, and the next chunk's

        HeadRows of(const Operand& x, int head) const { return x.rows(span.batch, span.first, span.count, head); }
    };

    template <typename Visit> static void each_item(const Arguments& a, Visit visit) {
        const Problem& p = a.problem;
        const int parts = p.heads * a.parts, heads = p.v_heads / parts, run = HAS_RUNS ? p.run : 1;
        _Pragma("unroll 1") for (int i = blockIdx.x; i < (p.slots + run - 1) / run * parts; i += gridDim.x) {
            const int part = i % parts, first = i / parts * run, end = min(first + run, p.slots);
            _Pragma("unroll 1") for (int slot = first; slot < end; ++slot) {
                Span span = a.plan[slot];
                span.count = uniform(span.count);
                const bool loads = slot == first || span.opens;
                const bool finds = HAS_RUNS && uniform(slot + 1 < end && !span.closes);
                visit(Item{span, slot, part, part * heads, (part + 1) * heads, loads, finds});
            }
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
                    const i64 index = record * slices + slice;
                    const char *state = a.states + index * sizeof(Keys), *d_state = a.d_states + index * sizeof(Keys);
                    const Box d_out = a.d_out.box(item.of(a.d_out, head), 0, 64 * slice);
                    const Box values = a.values.box(item.of(a.values, head), 0, 64 * slice);
                    Barrier& barrier = ring.reserve(used);
                    if (!is_elected()) continue;
                    Stage& to = stages[used % STAGES];
                    barrier.expect(sizeof(Stage) + sizeof(Gates) + item.loads_states * sizeof(Keys));
                    load_box(to.lefts + QUERIES, d_out, barrier);
                    load_box(DELTA ? to.lefts + KEYS : &to.y, values, barrier);
                    if constexpr (DELTA) load_bytes(&to.y, a.y + index, sizeof(Square), barrier);
                    if (item.loads_states) load_bytes(states + used % STATES, state, sizeof(Keys), barrier);
                    load_bytes(&to.d_state, d_state, sizeof(Keys), barrier);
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
                    const float decay = power_of_2(own.sums[CHUNK - 1]);
                    const float rates[2] = {own.rates[first], own.rates[first + 1]};
                    const float slope = a.slopes ? p.read(SLOPES, a.slopes, head) : 0;
                    const Terms& t = terms[used % 2];
                    float net[2], outliving[2], d_rates[2];
                    term_ring.await(used);
                    UNROLLED (int i = 0; i < 2; ++i) {
                        float leaving = 0;
                        UNROLLED (int warp = 0; warp < (DELTA ? 8 : 4); ++warp) leaving += t.leaving[warp][first + i];
                        net[i] = t.arriving[QUERIES][first + i] - rates[i] * leaving;
                        if constexpr (DELTA) net[i] += t.arriving[KEYS][first + i];
                        outliving[i] = rates[i] * t.outliving[first + i];
                        d_rates[i] = leaving + t.outliving[first + i] + t.own[first + i];
                        if constexpr (!DELTA) sums[2] += t.skipping[first + i];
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

    // Adds the weighted rows of left · stateᵀ to `sums`, and the plain rows' products with those of `own` to `dots`.
    static void add_through_state(
        float (&sums)[DK / 2], float (&dots)[2], const Square& left, const Keys& state, const Keys& own,
        const float (&weights)[2]
    ) {
        UNROLLED (int strip = 0; strip < Keys::STRIPS; ++strip) {
            const unsigned a = left.descriptor(), b = state.descriptor() + state.across(4 * strip);
            float found[32];
            unsigned words[16];
            begin_products();
            group_product<T, false, 1, false, true>(found, a, b);
            UNROLLED (int i = 1; i < 4; ++i) {
                group_product<T, true, 1, false, true>(found, a + left.across(i), b + state.down(i));
            }
            end_products();
            read_rows(words, own.strips[strip]);
            await_products<0>(found);
            UNROLLED (int i = 0; i < 32; ++i) {
                sums[32 * strip + i] = fmaf(found[i], weights[i / 2 % 2], sums[32 * strip + i]);
                dots[i / 2 % 2] = fmaf(found[i], entry<T>(words, i), dots[i / 2 % 2]);
            }
        }
    }

    // The next chunk's state, rounded once more. `next` may be `state`.
    static void advance(Keys& next, const Keys& state, const Square& y, const Keys& k, const Gates& g) {
        const float *sums = g.sums + fragment_column(0), *rates = g.rates + fragment_column(0);
        const float total = g.sums[CHUNK - 1];
        float values[32];
        unsigned writes[16], words[16];
        read_columns(words, y);
        UNROLLED (int i = 0; i < 32; ++i) {
            values[i] = entry<T>(words, i) * (rates[column_step(i)] * power_of_2(total - sums[column_step(i)]));
        }
        round_fragment<T>(writes, values);
        _Pragma("unroll 1") for (int strip = 0; strip < Keys::STRIPS; ++strip) {
            read_rows(words, state.strips[strip]);
            UNROLLED (int i = 0; i < 32; ++i) values[i] = entry<T>(words, i) * power_of_2(total);
            start_weighted_sum<T>(values, writes, reinterpret_cast<const Square&>(k.strips[strip]));
            await_products<0>(values, writes);
            round_fragment<T>(words, values);
            write_rows(next.strips[strip], words);
        }
        publish_shared();
    }

    // A lane's share of ⟨S, dS⟩. It lies on the diagonal of a product, which saves widening each number.
    static float multiply_states(const Keys& state, const Keys& d_state) {
        float upper[4] = {}, lower[4] = {};
        UNROLLED (int i = 0; i < sizeof(Keys) / sizeof(Pack) / GROUP; ++i) {
            const int at = i * GROUP + threadIdx.x % GROUP;
            const Pack s = ((const Pack*)&state)[at], ds = ((const Pack*)&d_state)[at];
            warp_product<T>(upper, s.words, ds.words[0], ds.words[2]);
            warp_product<T>(lower, s.words, ds.words[1], ds.words[3]);
        }
        const int diagonal = fragment_row(0) - fragment_column(0);
        return diagonal == 0 ? upper[0] + lower[2] : diagonal == 1 ? upper[1] + lower[3] : 0;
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
        constexpr bool CROSSES = (SIDE == QUERIES) == DELTA;  // the side that has less to do finds ⟨S, dS⟩
        const float factor = SIDE == QUERIES ? a.problem.scale : -1;
        const int slices = a.problem.slices(), warp = uniform(threadIdx.x % GROUP / 32);
        const int tokens[2] = {16 * warp + fragment_row(0), 16 * warp + fragment_row(2)};
        unsigned taken = 0, used = 0, finished = 0;
        each_item(a, [&](const Item& item) {
            if (!item.span.count) return;
            Keys &own = rows[taken % 2][SIDE], &q = rows[taken % 2][QUERIES], &k = rows[taken % 2][KEYS];
            float sums[DK / 2], pair_sums[32];
            set_to_zero(sums), set_to_zero(pair_sums);
            row_ring.await(taken);
            _Pragma("unroll 1") for (int head = item.first_head; head < item.end_head; ++head) {
                float pairs[32], arriving[2] = {}, outliving[2] = {}, crossing = 0, gate_sums[2], reads[2], ends[2];
                set_to_zero(pairs);
                _Pragma("unroll 1") for (int slice = 0; slice < slices; ++slice, ++used) {
                    if (slice) ring.release(used - 1);
                    ring.await(used);
                    const Stage& stage = stages[used % STAGES];
                    const Gates& g = gates[used % STAGES];
                    const Keys& state = states[used % STATES];
                    float writes[2];
                    UNROLLED (int i = 0; i < 2; ++i) {
                        gate_sums[i] = g.sums[tokens[i]], reads[i] = factor * power_of_2(gate_sums[i]);
                        ends[i] = power_of_2(g.sums[CHUNK - 1] - gate_sums[i]);
                        writes[i] = g.rates[tokens[i]] * ends[i];
                    }
                    if constexpr (READS) {
                        const unsigned left = stage.lefts[SIDE].descriptor(), right = stage.y.descriptor();
                        pin(pairs);
                        begin_products();
                        UNROLLED (int i = 0; i < 4; ++i) {
                            product<T, true, false>(pairs, left + Square::across(i), right + Square::across(i));
                        }
                        end_products();
                        add_through_state(sums, arriving, stage.lefts[SIDE], state, own, reads);
                        await_products<0>(pairs);
                    }
                    if (SIDE == KEYS && item.finds_states) signal(4 + used % 2, 2 * GROUP);  // done with the state
                    if constexpr (SIDE == KEYS) add_through_state(sums, outliving, stage.y, stage.d_state, own, writes);
                    if constexpr (CROSSES) crossing += multiply_states(state, stage.d_state);
                    if (SIDE == QUERIES && item.finds_states) {
                        meet(4 + used % 2, 2 * GROUP);
                        const unsigned next = used + (item.end_head - item.first_head) * slices;
                        advance(states[next % STATES], state, stage.y, k, g);
                    }
                }

                const Gates& g = gates[(used - 1) % STAGES];
                float leaving[16], own_terms[2] = {}, skipping[2] = {};
                if constexpr (READS) {
                    const float *column_sums = g.sums + fragment_column(0), *rates = g.rates + fragment_column(0);
                    const int diagonal = tokens[0] - fragment_column(0);
                    float scores[32];
                    start_row_products<T>(scores, own, 0, k);
                    arriving[0] *= reads[0], arriving[1] *= reads[1];
                    await_products<0>(scores);
                    UNROLLED (int i = 0; i < 32; ++i) {
                        const int row = i / 2 % 2, column = column_step(i), place = column - 8 * row;
                        const float decayed = pairs[i] * factor * power_of_2(gate_sums[row] - column_sums[column]);
                        // A token's term with itself would cancel in the gates, and drown what a strong decay leaves.
                        const float term = place < diagonal ? decayed * scores[i] : 0;
                        const bool is_own = SIDE == QUERIES && place == diagonal;
                        if (place - (SIDE == QUERIES) < diagonal) pair_sums[i] += decayed * rates[column];
                        if (is_own) own_terms[row] = decayed * scores[i], skipping[row] = pairs[i];
                        arriving[row] = fmaf(term, rates[column], arriving[row]);
                        leaving[i / 4 * 2 + i % 2] = row ? leaving[i / 4 * 2 + i % 2] + term : term;
                    }
                }
                if (head + 1 < item.end_head) ring.release(used - 1);
                Barrier& barrier = term_ring.reserve(finished);
                Terms& to = terms[finished++ % 2];
                const auto put = [&](float* by_token, const float (&values)[2]) {
                    UNROLLED (int i = 0; i < 2; ++i) {
                        const float sum = sum_over_row(values[i]);
                        if (lane_index() % 4 == 0) by_token[tokens[i]] = sum;
                    }
                };
                if constexpr (READS) store_column_sums(to.leaving[4 * SIDE + warp], leaving);
                if constexpr (READS) put(to.arriving[SIDE], arriving);
                if constexpr (SIDE == KEYS) put(to.outliving, {outliving[0] * ends[0], outliving[1] * ends[1]});
                if constexpr (SIDE == QUERIES) put(to.own, own_terms);
                if constexpr (SIDE == QUERIES && !DELTA) put(to.skipping, skipping);
                if constexpr (CROSSES) {
                    crossing = LaneSums(crossing).all;
                    if (lane_index() == 0) to.crossing[warp] = crossing;
                }
                barrier.arrive_as_warp();
            }

            Square* pair_gradients = stages[(used - 1) % STAGES].lefts;  // of Q Kᵀ and K Kᵀ
            unsigned words[16], rounded[DK / 4];
            round_fragment<T>(words, pair_sums);
            if constexpr (READS) write_rows(pair_gradients + SIDE, words);
            publish_shared();
            meet(1, 2 * GROUP);
            if constexpr (READS) start_weighted_sum<T>(sums, words, k);
            if constexpr (SIDE == KEYS) start_column_products<T, true>(sums, pair_gradients[QUERIES], q);
            if constexpr (SIDE == KEYS && DELTA) start_column_products<T, true>(sums, pair_gradients[KEYS], k);
            await_products<0>(sums, words);
            ring.release(used - 1);
            round_fragment<T>(rounded, sums);
            meet(1, 2 * GROUP);  // the gradients leave through the tiles of Q and K
            write_rows(&own, rounded);
            publish_shared();
            meet(2 + SIDE, GROUP);
            if (warp == 0) {
                const Operand& to = SIDE == QUERIES ? a.dq : a.dk;
                if (is_elected()) {
                    UNROLLED (int i = 0; i < Keys::STRIPS; ++i) {
                        store_box(to.box(item.of(to, item.part), 0, i * STRIP), own.strips[i]);
                    }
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
