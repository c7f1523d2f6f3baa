// Carries a state, or its gradient, through the chunks of a segment.
//
// A warp group holds 64 value columns of the state, transposed, in its accumulators. Every result on the way to the
// next state is then the left side of the next product, and never leaves the registers. All else is done beside that
// chain: one warp loads, one stores, two find the weights of the tokens, and a warp group finds P.
#include "recurrence.cuh"

struct Arguments {
    Operand q, k, v, out, d_out;  // `out` gets dV in the backward pass
    Span* plan;
    const Gates* gates;
    const Square* inverses;
    const void* skips;
    // By direction: the caller's states where it starts and ends, those of the pieces, and those of the chunks.
    const float* starts[2];
    float* ends[2];
    float* pieces[2];
    char* states[2];
    char* transitions;
    float* decays;
    Square* y;
    Problem problem;
};

enum Mode {
    OUTPUTS,
    STATES,  // keeps each chunk's state, and Y or dV
    SUMMARY,  // finds what a piece adds to a state of zero; forwards also its transition
};

// A number for each token, in an order that lets a thread read those of its columns four at a time.
struct alignas(16) Weights {
    float values[CHUNK];

    void set(int t, float value) { values[t / 16 * 16 + t % 8 / 2 * 4 + t / 8 % 2 * 2 + t % 2] = value; }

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

template <typename T, int DK, bool DELTA, Mode MODE, bool REVERSE, int GROUPS> struct Carry {
    static constexpr bool HAS_Q = MODE == OUTPUTS || REVERSE, FINDS_TRANSITION = !HAS_Q && MODE == SUMMARY && DELTA;
    static constexpr bool STORES_TOKENS = MODE == OUTPUTS || (MODE == STATES && (DELTA || REVERSE));
    static constexpr bool SHARES = MODE == SUMMARY && !REVERSE;  // its multiprocessor with another block

    using Keys = Tile<CHUNK, DK>;

    // The tiles of a stage and of a step's results. Each mode has only those that it needs.
    static constexpr int Q_AT = sizeof(Keys), V_AT = Q_AT + HAS_Q * sizeof(Keys);
    static constexpr int N_AT = V_AT + GROUPS * sizeof(Square), STAGE = N_AT + DELTA * sizeof(Square);
    static constexpr int STATE_AT = STORES_TOKENS * GROUPS * sizeof(Square);
    static constexpr int RESULTS = STATE_AT + (MODE == STATES) * sizeof(Keys), P_AT = 2 * RESULTS;
    static constexpr int STAGES_AT = P_AT + HAS_Q * 2 * sizeof(Square);
    static constexpr int ROOM = (SHARES ? SUMMARY_BYTES : BLOCK_BYTES) - STAGES_AT - 256;
    static constexpr int FITTING = ROOM / (STAGE + sizeof(Gates) + sizeof(ChunkWeights));
    static constexpr int STAGES = FITTING < 4 ? FITTING : 4;

    alignas(1024) char tiles[STAGES_AT + STAGES * STAGE];
    Gates gates[STAGES];
    ChunkWeights weights[STAGES];
    Ring<STAGES> ring;
    Ring<2> results;
    Barrier weighed[STAGES], scored[2];

    template <typename Kind> Kind& at(int offset) { return *reinterpret_cast<Kind*>(tiles + offset); }
    template <typename Kind> Kind& staged(unsigned step, int offset) {
        return at<Kind>(STAGES_AT + step % STAGES * STAGE + offset);
    }
    Keys& k(unsigned step) { return staged<Keys>(step, 0); }
    Keys& q(unsigned step) { return staged<Keys>(step, Q_AT); }
    Square& v(unsigned step, int group) { return staged<Square>(step, V_AT + group * sizeof(Square)); }
    Square& n(unsigned step) { return staged<Square>(step, N_AT); }
    Square& p(unsigned step) { return at<Square>(P_AT + step % 2 * sizeof(Square)); }
    Square& found_tokens(unsigned step, int group) { return at<Square>(step % 2 * RESULTS + group * sizeof(Square)); }
    Keys& found_state(unsigned step) { return at<Keys>(step % 2 * RESULTS + STATE_AT); }

    void open() {
        ring.open(1, 4 * GROUPS), results.open(4 * GROUPS, 1);
        for (Barrier& barrier : weighed) barrier.open(2);
        for (Barrier& barrier : scored) barrier.open(4);
    }

    struct Item {
        Segment segment;
        int place, head, slice;  // slices past the values' are those of the transition
        int first, steps;  // in chunks

        int chunk(int step) const { return REVERSE ? first - step : first + step; }
        i64 record(const Problem& problem, int step) const {
            return i64(segment.slot + chunk(step)) * problem.v_heads + head;
        }
        i64 piece(const Problem& problem) const { return i64(place) * problem.v_heads + head; }
        HeadRows rows(const Operand& of, int own_head) const {
            return of.rows(segment.batch, segment.first, segment.count, own_head);
        }
    };

    // A summary starts at the first chunk of which float32 could still hold a trace at the piece's end.
    static void skip_what_underflows(const Arguments& a, Item& item) {
        float later = 0;
        int kept = 0;
        for (int done = 0; done < item.steps && later > LOWEST_GATE; done += 32) {
            const int step = item.steps - 1 - done - lane_index();
            const LaneSums sums(step < 0 ? 0 : a.gates[item.record(a.problem, step)].sums[CHUNK - 1]);
            kept += __popc(__ballot_sync(ALL_LANES, step >= 0 && !(later + sums.before <= LOWEST_GATE)));
            later += sums.all;
            if (later != later) kept = item.steps;
        }
        if (!REVERSE && item.slice == 0 && threadIdx.x == 0) a.decays[item.piece(a.problem)] = power_of_2(later);
        const bool is_idle = later <= LOWEST_GATE || (item.segment.index == 0 && !a.starts[0]);  // its transition
        if (item.slice >= a.problem.slices() && is_idle) kept = 0;
        item.first = item.chunk(item.steps - uniform(kept)), item.steps = uniform(kept);
    }

    // The values of a transition's slice are keys.
    void load(const Arguments& a, const Item& item) {
        const int key_head = a.problem.key_head(item.head), key_slice = item.slice - a.problem.slices();
        const bool of_keys = FINDS_TRANSITION && key_slice >= 0;
        const Operand& values = REVERSE ? a.d_out : of_keys ? a.k : a.v;
        const HeadRows q_rows = item.rows(a.q, key_head), k_rows = item.rows(a.k, key_head);
        const HeadRows v_rows = item.rows(values, of_keys ? key_head : item.head);
        const int column = 64 * (of_keys ? key_slice : item.slice);
        _Pragma("unroll 1") for (int step = 0; step < item.steps; ++step) {
            const int row = item.chunk(step) * CHUNK;
            const i64 record = item.record(a.problem, step);
            Barrier& barrier = ring.reserve(step);
            if (!is_elected()) continue;
            barrier.expect(STAGE + sizeof(Gates));
            k(step).load(a.k, k_rows, row, barrier);
            if constexpr (HAS_Q) q(step).load(a.q, q_rows, row, barrier);
            load_bytes(gates + step % STAGES, a.gates + record, sizeof(Gates), barrier);
            UNROLLED (int i = 0; i < GROUPS; ++i) {
                load_box(&v(step, i), values.box(v_rows, row, column + 64 * i), barrier);
            }
            if constexpr (DELTA) load_bytes(&n(step), a.inverses + record, sizeof(Square), barrier);
        }
    }

    void store(const Arguments& a, const Item& item) {
        const HeadRows rows = item.rows(a.out, item.head);
        _Pragma("unroll 1") for (int step = 0; step < item.steps; ++step) {
            const i64 index = item.record(a.problem, step) * a.problem.slices() + item.slice;
            results.await(step);
            if (is_elected()) {
                const bool opens = step == 0 && item.segment.index == 0;
                if (MODE == STATES && (REVERSE || opens || a.problem.starts_run(item.segment.slot + step))) {
                    store_bytes(a.states[REVERSE] + index * sizeof(Keys), &found_state(step), sizeof(Keys));
                }
                if constexpr (HAS_Q) {
                    UNROLLED (int i = 0; i < GROUPS; ++i) {
                        const Box box = a.out.box(rows, item.chunk(step) * CHUNK, 64 * (item.slice + i));
                        store_box(box, &found_tokens(step, i));
                    }
                } else if constexpr (DELTA) {
                    store_bytes(a.y + index, &found_tokens(step, 0), sizeof(Square));
                }
            }
            end_stores(), await_stores_read();
            results.release(step);
        }
    }

    void weigh(const Arguments& a, const Item& item) {
        const int token = threadIdx.x % CHUNK;
        const bool of_keys = item.slice >= a.problem.slices();
        float before = 0;  // the log decay since the segment's start
        _Pragma("unroll 1") for (int step = 0; step < item.steps; ++step) {
            ring.await(step);
            const Gates& own = gates[step % STAGES];
            ChunkWeights& to = weights[step % STAGES];
            const float sum = own.sums[token], total = own.sums[CHUNK - 1], rate = own.rates[token];
            const float e = power_of_2(sum), f = power_of_2(total - sum);
            to.rates.set(token, rate);
            to.reads.set(token, HAS_Q ? a.problem.scale * e : of_keys ? -power_of_2(before + sum) : 1);
            to.keys.set(token, REVERSE ? f : -e);
            to.writes.set(token, rate * (REVERSE ? -e : f));
            if (token == CHUNK - 1) to.decay = e;
            before += total;
            weighed[step % STAGES].arrive_as_warp();
        }
    }

    // Forwards P has β and the skip connection in it.
    void score(const Arguments& a, const Item& item) {
        const float skip = a.skips ? a.problem.read(SKIPS, a.skips, item.head) : 0, scale = a.problem.scale;
        const int first = threadIdx.x % GROUP / 32 * 16, diagonal = first + fragment_row(0) - fragment_column(0);
        _Pragma("unroll 1") for (int step = 0; step < item.steps; ++step) {
            const Gates& own = gates[step % STAGES];
            float scores[32];
            ring.await(step);
            start_row_products<T>(scores, q(step), 0, k(step));
            const float sums[2] = {own.sums[first + fragment_row(0)], own.sums[first + fragment_row(2)]};
            const float *column_sums = own.sums + fragment_column(0), *rates = own.rates + fragment_column(0);
            await_products<0>(scores);
            UNROLLED (int i = 0; i < 32; ++i) {
                const int column = column_step(i), place = column - i / 2 % 2 * 8;
                const float factor = REVERSE ? scale : scale * rates[column];
                const float score = scores[i] * factor * power_of_2(sums[i / 2 % 2] - column_sums[column]);
                scores[i] = place > diagonal ? 0 : !DELTA && !REVERSE && place == diagonal ? score + skip : score;
            }
            unsigned words[16];
            round_fragment<T>(words, scores);
            ring.reserve(step - 2 + STAGES);  // the step before last has used this tile
            write_rows(&p(step), words);
            publish_shared();
            scored[step % 2].arrive_as_warp();
        }
    }

    void put_tokens(int step, int group, const float (&values)[32]) {
        unsigned words[16];
        round_fragment<T>(words, values);
        if constexpr (MODE == OUTPUTS) results.reserve(step);
        const unsigned address = column_address(found_tokens(step, group));
        UNROLLED (int i = 0; i < 4; ++i) store_matrices_transposed(address + i * 16 * LINE, words + 4 * i);
    }

    void advance(float (&s)[DK / 2], const int step, const int group, const float skip) {
        const ChunkWeights& w = weights[step % STAGES];
        float x[32], o[32];
        unsigned rounded[DK / 4], values[16], left[16], writes[16];
        const auto value = [&](int i) { return entry<T>(values, i); };
        const auto solved = [&](int i) { return x[i]; };
        const auto await_scores = [&] { scored[step % 2].await(step / 2); };

        round_fragment<T>(rounded, s);
        ring.await(step);
        if constexpr (DELTA || REVERSE) start_with_rows<T, false>(x, rounded, k(step));
        if constexpr (MODE == OUTPUTS) start_with_rows<T, false>(o, rounded, q(step));
        if constexpr (REVERSE) await_scores(), start_column_products<T, false>(o, v(step, group), p(step));
        read_columns(values, v(step, group));
        weighed[step % STAGES].await(step / STAGES);
        const float decay = w.decay;
        UNROLLED (int i = 0; i < DK / 2; ++i) s[i] *= decay;
        pin(s);
        if constexpr (MODE == STATES) {
            results.reserve(step);
            write_rows(&found_state(step), rounded);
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
            if constexpr (STORES_TOKENS) {
                w.rates.each([&](int i, float rate) {
                    o[i] = DELTA ? rate * x[i] : fmaf(rate, x[i], skip * value(i));
                });
                put_tokens(step, group, o);
            }
        } else if constexpr (DELTA) {
            if constexpr (FINDS_TRANSITION) w.reads.each([&](int i, float factor) { o[i] = factor * value(i); });
            await_products<MODE == OUTPUTS>(x);
            w.keys.each([&](int i, float e) { x[i] = fmaf(x[i], e, FINDS_TRANSITION ? o[i] : value(i)); });
            w.rates.template round<T>(left, solved);
            start_with_rows<T, true>(x, left, n(step));
            if constexpr (MODE == OUTPUTS) {
                await_products<1>(o, rounded);
                w.reads.each([&](int i, float e) { o[i] *= e; });
                pin(o), await_scores();
            }
            await_products<0>(x, left, rounded);
            if constexpr (MODE == OUTPUTS) round_fragment<T>(left, x), start_with_rows<T, true>(o, left, p(step));
            w.writes.template round<T>(writes, solved);
            start_weighted_sum<T>(s, writes, k(step));
            if constexpr (MODE == OUTPUTS) await_products<1>(o, left);
            if constexpr (STORES_TOKENS) put_tokens(step, group, MODE == OUTPUTS ? o : x);
        } else {
            w.writes.template round<T>(writes, value);
            start_weighted_sum<T>(s, writes, k(step));
            if constexpr (MODE == OUTPUTS) {
                await_products<1>(o, rounded);
                w.reads.each([&](int i, float e) { o[i] *= e; });
                await_scores(), start_with_rows<T, true>(o, values, p(step));
                await_products<0>(o, values);
                put_tokens(step, group, o);
            }
        }
        if constexpr (MODE != SUMMARY) publish_shared(), results.full[step % 2].arrive_as_warp();
        await_products<0>(s, writes);
        ring.release(step);
    }

    // A slice of Z, as rows of a tile in global memory.
    static void store_transition(char* to, const float (&s)[DK / 2]) {
        unsigned rounded[DK / 4];
        round_fragment<T>(rounded, s);
        UNROLLED (int i = 0; i < DK / 4; ++i) {
            const int row = threadIdx.x % GROUP / 32 * 16 + fragment_row(2 * i), piece = (i / 2 ^ row) % 8;
            *(unsigned*)(to + (i / 16 * DK + row) * LINE + piece * 16 + lane_index() % 4 * 4) = rounded[i];
        }
    }

    void carry(const Arguments& a, const Item& item, const int group) {
        const Problem& problem = a.problem;
        const Segment& segment = item.segment;
        const int slice = item.slice + group, slices = problem.slices();
        const float skip = REVERSE && !DELTA && a.skips ? problem.read(SKIPS, a.skips, item.head) : 0;
        float* const kept = a.pieces[REVERSE] + (item.piece(problem) * slices + slice) * State<DK>::FLOATS;
        State<DK> state;
        if constexpr (MODE == SUMMARY) set_to_zero(state.values);
        else if (segment.pieces > 1) state.load(kept);
        else state.read(a.starts[REVERSE], problem, segment.sequence, item.head, slice);
        await_products<0>(state.values);  // or ptxas waits for the first products of a step before the state decays
        _Pragma("unroll 1") for (int step = 0; step < item.steps; ++step) advance(state.values, step, group, skip);
        if (FINDS_TRANSITION && slice >= slices) {
            char* tile = a.transitions + item.piece(problem) * sizeof(Tile<DK, DK>);
            store_transition(tile + (slice - slices) * 64 * LINE, state.values);
        } else if (MODE == SUMMARY) {
            state.store(kept);
        } else if (segment.index == (REVERSE ? 0 : segment.pieces - 1)) {
            state.write(a.ends[REVERSE], problem, segment.sequence, item.head, slice);
        }
    }

    static void run(const Arguments& a, unsigned index) {
        const Problem& problem = a.problem;
        const int blocks = (problem.slices() + FINDS_TRANSITION * DK / 64) / GROUPS;  // for a head
        const int place = index / blocks / problem.v_heads, head = index / blocks % problem.v_heads;
        Carry& block = opened_block<Carry>();
        await_previous_kernel();
        const Segment segment = problem.table(a.plan, MODE == STATES || REVERSE)[place];
        if (segment.sequence < 0) return;
        // Nothing follows the last piece, but a backward pass that is cut goes through its transition.
        const bool is_last = segment.index == (REVERSE ? 0 : segment.pieces - 1);
        if (MODE == SUMMARY && is_last && (REVERSE || problem.table(a.plan, true)[place].pieces < 2)) return;
        const int steps = uniform(count_chunks(segment.count)), warp = uniform(threadIdx.x / 32);
        Item item{segment, place, head, int(index % blocks) * GROUPS, REVERSE ? steps - 1 : 0, steps};
        if constexpr (MODE == SUMMARY) skip_what_underflows(a, item);
        if (warp < 4) {
            shrink_registers<GROUPS == 2 ? 24 : 40>();
            if (warp == 0) block.load(a, item);
            else if (warp > 1) block.weigh(a, item);
            else if constexpr (MODE != SUMMARY) block.store(a, item);
        } else if (warp < 4 + 4 * GROUPS) {
            grow_registers<GROUPS == 2 ? 208 : SHARES ? 216 : 240>();
            block.carry(a, item, warp / 4 - 1);
        } else if constexpr (!SHARES) {
            shrink_registers<GROUPS == 2 ? 72 : 128>();
            if constexpr (HAS_Q) block.score(a, item);
        }
    }
};

template <typename T, int DK, bool DELTA, int GROUPS>
__global__ void __launch_bounds__(GROUP * (GROUPS + 2), 1) recurrence_outputs(const __grid_constant__ Arguments a) {
    Carry<T, DK, DELTA, OUTPUTS, false, GROUPS>::run(a, blockIdx.x);
}

// The states and their gradients do not depend on each other, so they share a launch. The slower goes first.
template <typename T, int DK, bool DELTA>
__global__ void __launch_bounds__(3 * GROUP, 1) recurrence_states(const __grid_constant__ Arguments a) {
    const unsigned lanes = a.problem.v_heads * a.problem.slices(), turn = blockIdx.x / lanes;
    const unsigned index = turn / 2 * lanes + blockIdx.x % lanes;
    if (turn % 2) Carry<T, DK, DELTA, STATES, false, 1>::run(a, index);
    else Carry<T, DK, DELTA, STATES, true, 1>::run(a, index);
}

template <typename T, int DK, bool DELTA, bool REVERSE>
__global__ void __launch_bounds__((2 + REVERSE) * GROUP, 2 - REVERSE)
recurrence_summaries(const __grid_constant__ Arguments a) {
    Carry<T, DK, DELTA, SUMMARY, REVERSE, 1>::run(a, blockIdx.x);
}
