// Carries a state, or its gradient, through the chunks of a segment.
//
// A warp group holds 64 value columns of the state, transposed, in its accumulators. Every result on the way to the
// next state is then the left side of the next product, and never leaves the registers. One more warp group runs a
// chunk ahead: it loads the tiles, and finds P and the weights of the tokens.
#include "recurrence.cuh"

struct Arguments {
    Operand q, k, v, out, d_out, w;  // `out` gets Y in the backward pass
    Span* plan;
    const Gates* gates;
    const char* inverses;
    const void* skips;
    // By direction: the caller's states where it starts and ends, those of the pieces, and those of the chunks.
    const float* starts[2];
    float* ends[2];
    float* pieces[2];
    char* states[2];
    char* transitions;
    float* decays;
    Problem problem;
};

enum Mode {
    OUTPUTS,
    STATES,  // keeps each chunk's state, and Y or W
    SUMMARY,  // finds what a piece adds to a state of zero; forwards also its transition
};

// A number for each token, in an order that lets a thread read those of its columns four at a time.
struct alignas(16) Weights {
    float values[CHUNK];

    void set(int token, float value) { values[token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2] = value; }

    // Calls visit(i, weight) for each entry of a fragment.
    template <typename Visit> void each(Visit visit) const {
        UNROLLED (int i = 0; i < 4; ++i) {
            const float4 four = ((const float4*)values)[4 * i + lane_index() % 4];
            const float own[4] = {four.x, four.y, four.z, four.w};
            UNROLLED (int j = 0; j < 8; ++j) visit(8 * i + j, own[j / 4 * 2 + j % 2]);
        }
    }

    template <typename T, typename Value> void round(unsigned (&to)[16], Value value) const {
        float weighted[32];
        each([&](int i, float weight) { weighted[i] = weight * value(i); });
        round_fragment<T>(to, weighted);
    }
};

struct ChunkWeights {
    Weights rates;  // β
    Weights reads;  // c · e; in a forward summary, the factor of the values
    Weights keys;  // of the state's products with the keys: −e forwards, f in reverse
    Weights writes;  // f · β forwards, −e · β in reverse
    float decay;
};

// Where this lane points `load_transposed_matrices` for the first 16 tokens of its warp's value columns.
inline unsigned transposed_address(const Square& tile) {
    const unsigned lane = lane_index(), piece = threadIdx.x % GROUP / 32 * 2 + lane / 8 % 2;
    return shared_address(&tile) + (lane / 16 * 8 + lane % 8) * LINE + (piece ^ lane % 8) * 16;
}

template <typename T, int DK, bool DELTA, Mode MODE, bool REVERSE, int GROUPS> struct Carry {
    static constexpr int STAGES = 3;
    static constexpr bool HAS_Q = MODE == OUTPUTS || REVERSE, FINDS_TRANSITION = MODE == SUMMARY && !REVERSE && DELTA;
    static constexpr bool STORES_TOKENS = MODE == OUTPUTS || (MODE == STATES && (DELTA || REVERSE));

    using Keys = Tile<CHUNK, DK>;

    // All tiles, of which each mode has only those that it needs.
    static constexpr int Q_AT = sizeof(Keys), V_AT = Q_AT + HAS_Q * sizeof(Keys), N_AT = V_AT + GROUPS * sizeof(Square);
    static constexpr int STAGE = N_AT + DELTA * sizeof(Square), P_AT = STAGES * STAGE;
    static constexpr int OUT_AT = P_AT + HAS_Q * 2 * sizeof(Square);
    static constexpr int STATE_AT = OUT_AT + STORES_TOKENS * 2 * GROUPS * sizeof(Square);
    alignas(1024) char tiles[STATE_AT + (MODE == STATES) * GROUPS * sizeof(Keys)];
    Gates gates[STAGES];
    ChunkWeights weights[2];
    Ring<STAGES> ring;
    Barrier ready[2];

    template <typename Kind> Kind& at(int offset) { return *reinterpret_cast<Kind*>(tiles + offset); }
    Keys& k(unsigned step) { return at<Keys>(step % STAGES * STAGE); }
    Keys& q(unsigned step) { return at<Keys>(step % STAGES * STAGE + Q_AT); }
    Square& v(unsigned step, int group) { return (&at<Square>(step % STAGES * STAGE + V_AT))[group]; }
    Square& n(unsigned step) { return at<Square>(step % STAGES * STAGE + N_AT); }
    Square& p(unsigned step) { return (&at<Square>(P_AT))[step % 2]; }

    void open() { ring.open(1, 4 * GROUPS), ready[0].open(4), ready[1].open(4); }

    struct Item {
        Segment segment;
        int place, head, slice, steps;  // slices past the values' are those of the transition

        int chunk(int step) const { return REVERSE ? steps - 1 - step : step; }
        i64 record(const Problem& problem, int step) const {
            return i64(segment.slot + chunk(step)) * problem.v_heads + head;
        }
        HeadRows rows(const Operand& of, int own_head) const {
            return of.rows(segment.batch, segment.first, segment.count, own_head);
        }
    };

    // Where a segment's tiles come from. The values of a transition's slice are keys.
    struct Sources {
        const Operand& values;
        HeadRows q, k, v;
        int column;
    };

    static Sources find_sources(const Arguments& a, const Item& item) {
        const int key_head = a.problem.key_head(item.head), key_slice = item.slice - a.problem.slices();
        const bool of_keys = FINDS_TRANSITION && key_slice >= 0;
        const Operand& values = REVERSE ? a.d_out : of_keys ? a.k : a.v;
        const HeadRows v = item.rows(values, of_keys ? key_head : item.head);
        return {values, item.rows(a.q, key_head), item.rows(a.k, key_head), v, 64 * (of_keys ? key_slice : item.slice)};
    }

    void load(const Arguments& a, const Item& item, const Sources& from, int step) {
        Barrier& barrier = ring.reserve(step);
        if (uniform(threadIdx.x / 32) || step >= item.steps) return;
        const int row = item.chunk(step) * CHUNK;
        const i64 record = item.record(a.problem, step);
        if (is_elected()) {
            barrier.expect(STAGE + sizeof(Gates));
            k(step).load(a.k, from.k, row, barrier);
            if constexpr (HAS_Q) q(step).load(a.q, from.q, row, barrier);
            load_bytes(gates + step % STAGES, a.gates + record, sizeof(Gates), barrier);
            UNROLLED (int i = 0; i < GROUPS; ++i) {
                load_box(&v(step, i), from.values.box(from.v, row, from.column + 64 * i), barrier);
            }
            if constexpr (DELTA) load_bytes(&n(step), a.inverses + record * sizeof(Square), sizeof(Square), barrier);
        }
        __syncwarp();
    }

    // Forwards P has β and the skip connection in it.
    void finish_scores(float (&scores)[32], int step, float scale, float skip) {
        const Gates& own = gates[step % STAGES];
        const int first = threadIdx.x / 32 * 16;
        const float sums[2] = {own.sums[first + fragment_row(0)], own.sums[first + fragment_row(2)]};
        const float *column_sums = own.sums + fragment_column(0), *rates = own.rates + fragment_column(0);
        float factors[32];
        UNROLLED (int i = 0; i < 32; ++i) {
            const int column = column_step(i);
            factors[i] = power_of_2(sums[i / 2 % 2] - column_sums[column]) * (REVERSE ? scale : scale * rates[column]);
        }
        pin(factors);
        await_products<0>(scores);
        const int diagonal = first + fragment_row(0) - fragment_column(0);
        UNROLLED (int i = 0; i < 32; ++i) {
            const int place = column_step(i) - i / 2 % 2 * 8;
            scores[i] = place > diagonal ? 0 : scores[i] * factors[i];
            if (!DELTA && !REVERSE && place == diagonal) scores[i] += skip;
        }
        unsigned words[16];
        round_fragment<T>(words, scores);
        write_fragment(p(step).strips[0] + first * LINE, 0, words);
        publish_shared();
    }

    void run_ahead(const Arguments& a, const Item& item) {
        const Problem& problem = a.problem;
        const float skip = a.skips ? problem.read(SKIPS, a.skips, item.head) : 0;
        float decay = 1;  // since the segment's start
        const Sources sources = find_sources(a, item);
        load(a, item, sources, 0);
        _Pragma("unroll 1") for (int step = 0; step < item.steps; ++step) {
            load(a, item, sources, step + 1);  // waits for the step before last, which frees its P and weights
            ring.await(step);
            float scores[32];
            if constexpr (HAS_Q) start_row_products<T>(scores, q(step), 0, k(step));
            const Gates& own = gates[step % STAGES];
            ChunkWeights& to = weights[step % 2];
            const int token = threadIdx.x % CHUNK;
            const float total = own.sums[CHUNK - 1], rate = own.rates[token];
            const float e = power_of_2(own.sums[token]), f = power_of_2(total - own.sums[token]);
            if (threadIdx.x < CHUNK) {
                to.rates.set(token, rate);
                to.reads.set(token, HAS_Q ? problem.scale * e : item.slice < problem.slices() ? 1 : -decay * e);
                to.keys.set(token, REVERSE ? f : -e);
                to.writes.set(token, rate * (REVERSE ? -e : f));
                if (token == CHUNK - 1) to.decay = e;
            }
            if constexpr (MODE == SUMMARY) decay *= power_of_2(total);
            if constexpr (HAS_Q) finish_scores(scores, step, problem.scale, skip);
            ready[step % 2].arrive_as_warp();
        }
        if (MODE == SUMMARY && !REVERSE && item.slice == 0 && threadIdx.x == 0) {
            a.decays[item.place * problem.v_heads + item.head] = decay;
        }
    }

    // Stores a warp's rows of a rounded state by way of `buffer`. The strips at `to` are `rows` high.
    static void store_state(char* to, int rows, Keys& buffer, const unsigned (&words)[DK / 4]) {
        const int offset = threadIdx.x % GROUP / 32 * 16 * LINE;
        await_stores_read();
        __syncwarp();
        write_fragment(buffer.strips[0] + offset, CHUNK * LINE, words);
        publish_shared();
        __syncwarp();
        if (is_elected()) {
            UNROLLED (int i = 0; i < Keys::STRIPS; ++i) {
                store_bytes(to + i * rows * LINE + offset, buffer.strips[i] + offset, 16 * LINE);
            }
        }
        end_stores();
    }

    void store_tokens(const Operand& to, const Item& item, int step, int group, const float (&values)[32]) {
        Square& buffer = (&at<Square>(OUT_AT))[2 * group + step % 2];
        unsigned words[16];
        round_fragment<T>(words, values);
        UNROLLED (int i = 0; i < 4; ++i) store_transposed_matrices(transposed_address(buffer) + i * 16 * LINE, words + 4 * i);
        publish_shared();
        if constexpr (MODE == OUTPUTS) await_stores_read();  // frees the other buffer, as `store_state` does elsewhere
        meet(1 + group, GROUP);
        if (uniform(threadIdx.x % GROUP / 32) == 0 && is_elected()) {
            store_box(to.box(item.rows(to, item.head), item.chunk(step) * CHUNK, 64 * (item.slice + group)), &buffer);
        }
        end_stores();
    }

    void carry(const Arguments& a, const Item& item, const int group) {
        const Problem& problem = a.problem;
        const Segment& segment = item.segment;
        const int slice = item.slice + group, slices = problem.slices();
        const i64 piece = i64(item.place) * problem.v_heads + item.head;
        float* const kept = a.pieces[REVERSE] + (piece * slices + slice) * State<DK>::FLOATS;
        State<DK> state;
        float (&s)[DK / 2] = state.values;
        if constexpr (MODE == SUMMARY) set_to_zero(s);
        else if (segment.pieces > 1) state.load(kept);
        else state.read(a.starts[REVERSE], problem, segment.sequence, item.head, slice);

        unsigned rounded[DK / 4];
        await_products<0>(s);  // or ptxas waits for the first products of a step before it lets the state decay
        _Pragma("unroll 1") for (int step = 0; step < item.steps; ++step) {
            const ChunkWeights& w = weights[step % 2];
            float x[32], o[32];
            unsigned values[16], left[16], writes[16];
            const auto value = [&](int i) { return entry<T>(values, i); };
            const auto solved = [&](int i) { return x[i]; };

            round_fragment<T>(rounded, s);
            ready[step % 2].await(step / 2), ring.await(step);
            if constexpr (DELTA || REVERSE) start_with_rows<T, false>(x, rounded, k(step));
            if constexpr (MODE == OUTPUTS) start_with_rows<T, false>(o, rounded, q(step));
            if constexpr (REVERSE) start_column_products<T, false>(o, v(step, group), p(step));
            UNROLLED (int i = 0; i < 4; ++i) {
                load_transposed_matrices(values + 4 * i, transposed_address(v(step, group)) + i * 16 * LINE);
            }
            const float decay = w.decay;
            UNROLLED (int i = 0; i < DK / 2; ++i) s[i] *= decay;
            pin(s);
            if constexpr (MODE == STATES) {
                char* to = a.states[REVERSE] + (item.record(problem, step) * slices + slice) * sizeof(Keys);
                store_state(to, CHUNK, (&at<Keys>(STATE_AT))[group], rounded);
            }

            if constexpr (REVERSE) {
                w.reads.template round<T>(writes, value);
                start_weighted_sum<T>(s, writes, q(step));
                await_products<1>(x, o, rounded);
                w.keys.each([&](int i, float f) { x[i] = fmaf(x[i], f, o[i]); });
                if constexpr (DELTA) {
                    w.rates.template round<T>(left, solved);
                    start_weighted_sum<T>(x, left, n(step));
                    await_products<0>(x, s, left, writes);
                    w.writes.template round<T>(writes, solved);
                    start_weighted_sum<T>(s, writes, k(step));
                }
                if constexpr (STORES_TOKENS) store_tokens(a.w, item, step, group, x);
            } else if constexpr (DELTA) {
                float r[32];
                if constexpr (FINDS_TRANSITION) w.reads.each([&](int i, float factor) { r[i] = factor * value(i); });
                await_products<MODE == OUTPUTS>(x);
                w.keys.each([&](int i, float e) { x[i] = fmaf(x[i], e, FINDS_TRANSITION ? r[i] : value(i)); });
                w.rates.template round<T>(left, solved);
                start_with_rows<T, true>(x, left, n(step));
                if constexpr (MODE == OUTPUTS) {
                    await_products<1>(o, rounded);
                    w.reads.each([&](int i, float e) { o[i] *= e; });
                }
                await_products<0>(x, left, rounded);
                if constexpr (MODE == OUTPUTS) round_fragment<T>(left, x), start_with_rows<T, true>(o, left, p(step));
                w.writes.template round<T>(writes, solved);
                start_weighted_sum<T>(s, writes, k(step));
                if constexpr (MODE == OUTPUTS) await_products<1>(o, left);
                if constexpr (STORES_TOKENS) store_tokens(a.out, item, step, group, MODE == OUTPUTS ? o : x);
            } else {
                w.writes.template round<T>(writes, value);
                start_weighted_sum<T>(s, writes, k(step));
                if constexpr (MODE == OUTPUTS) {
                    await_products<1>(o, rounded);
                    w.reads.each([&](int i, float e) { o[i] *= e; });
                    start_with_rows<T, true>(o, values, p(step));
                    await_products<0>(o, values);
                    store_tokens(a.out, item, step, group, o);
                }
            }
            await_products<0>(s, writes);
            ring.release(step);
        }

        if (FINDS_TRANSITION && slice >= slices) {
            round_fragment<T>(rounded, s);
            meet(1 + group, GROUP);  // the first keys become the buffer
            store_state(a.transitions + piece * sizeof(Tile<DK, DK>) + (slice - slices) * 64 * LINE, DK, k(0), rounded);
        } else if (MODE == SUMMARY) {
            state.store(kept);
        } else if (segment.index == (REVERSE ? 0 : segment.pieces - 1)) {
            state.write(a.ends[REVERSE], problem, segment.sequence, item.head, slice);
        }
        await_stores_read();
    }

    static void run(const Arguments& a, unsigned index) {
        const Problem& problem = a.problem;
        const int blocks = (problem.slices() + FINDS_TRANSITION * DK / 64) / GROUPS;  // for a head
        const int place = index / blocks / problem.v_heads;
        Carry& block = opened_block<Carry>();
        await_previous_kernel();
        Segment segment = problem.table(a.plan, MODE == STATES || REVERSE)[place];
        if (segment.sequence < 0 || (MODE == SUMMARY && segment.pieces == 1)) return;
        const int head = index / blocks % problem.v_heads, slice = index % blocks * GROUPS;
        const Item item{segment, place, head, slice, uniform(count_chunks(segment.count))};
        const int group = uniform(threadIdx.x / GROUP);
        if (group == 0) {
            if constexpr (GROUPS == 2) shrink_registers<88>();
            if constexpr (MODE == SUMMARY && !REVERSE) shrink_registers<40>();
            block.run_ahead(a, item);
        } else {
            if constexpr (GROUPS == 2) grow_registers<208>();
            if constexpr (MODE == SUMMARY && !REVERSE) grow_registers<216>();
            block.carry(a, item, group - 1);
        }
    }
};

template <typename T, int DK, bool DELTA, int GROUPS>
__global__ void __launch_bounds__(GROUP * (GROUPS + 1), 1) recurrence_outputs(const __grid_constant__ Arguments a) {
    Carry<T, DK, DELTA, OUTPUTS, false, GROUPS>::run(a, blockIdx.x);
}

// The states and their gradients do not depend on each other, so they share a launch.
template <typename T, int DK, bool DELTA>
__global__ void __launch_bounds__(2 * GROUP, 1) recurrence_states(const __grid_constant__ Arguments a) {
    if (blockIdx.x % 2) Carry<T, DK, DELTA, STATES, false, 1>::run(a, blockIdx.x / 2);
    else Carry<T, DK, DELTA, STATES, true, 1>::run(a, blockIdx.x / 2);
}

template <typename T, int DK, bool DELTA, bool REVERSE>
__global__ void __launch_bounds__(2 * GROUP, REVERSE ? 1 : 2) recurrence_summaries(const __grid_constant__ Arguments a) {
    using Block = Carry<T, DK, DELTA, SUMMARY, REVERSE, 1>;
    static_assert(REVERSE || sizeof(Block) <= 104 * 1024);  // `_SUMMARY_BYTES` in recurrence.py
    Block::run(a, blockIdx.x);
}
