// The backward pass of `kda` and `gla`, from a span's last chunk to its first. With D for the last state's gradient,
//
//     Z = (I + Nᵀ β) (Pᵀ dO + K̂ D)        dV = β Z        dβ = Z·Y        D ← Γ D + Q̃ᵀ dO − K̃ᵀ dV
//     dP = dO Uᵀ        dL = −dV Uᵀ        dQ̃ = dO Sᵀ        dK̃ = −dV Sᵀ        dK̂ = U Dᵀ
//
// and then the joins of `Decayed` are undone. A gate's gradient sums just the terms that it decays, so nothing cancels.
#include "channel_chunks.cuh"

struct States {
    StateTile first, d_last;
};

// What the warps add up between them.
struct Sums {
    // The gradients of the runs' log decays. Above the diagonal, [i][m] is from what run i writes across run m.
    // [i][i] is from what it reads of the state across all earlier runs, and [0][0] from what the state keeps.
    float runs[4][4][DIM];
};

// It fills a multiprocessor's shared memory, so each part has several uses.
template <typename T, typename G> struct BackwardMemory {
    // One has the inputs, which make way for their gradients. The other has the states, and then the next inputs.
    union {
        Inputs<T, G> inputs;
        States states;
    } turns[2];
    Operands operands;  // K̂ makes way for dV, and then all three for the same decayed within each warp's run
    PairTiles pairs;    // and then dP and dL
    TokenTile d_out;
    union {
        TokenTile values;  // and then U
        Sums sums;
    };
    Gates gates;
    Barrier loaded, restored, stored;  // the inputs, what the forward pass saved, and the last chunk's gradients

    // A worker's share of two tokens' dβ. It lies above the diagonal of dL, which nothing else uses.
    float2& d_beta(unsigned worker) {
        return ((float2*)(pairs.n.strips[0] + swizzled(worker / 8, 4 + worker % 8 / 2)))[worker % 2];
    }
};

// For a thread's two tokens and 16 channels.
struct Gradients {
    float q[32], k[32], ended[32];
};

// Adds the entries of d ⊙ x to their channels' sums, where x is the warp's own part of a tile.
template <typename T> void add_terms(float (&sums)[16], const float (&d)[32], const TokenTile& tile) {
    const char* strip = tile.strips[group_index()];
    const int run = warp_in_group();
    UNROLLED (int j = 0; j < 4; ++j) {
        float x[8];
        widen_fragment<T>(x, Block::read(strip, run, j).words);
        UNROLLED (int i = 0; i < 8; ++i) sums[channel_of(8 * j + i)] += d[8 * j + i] * x[i];
    }
}

// d += a · the nth 16 rows of the group's strip.
template <typename T> void add_rows(float (&d)[32], const Block& a, const TokenTile& tile, int n) {
    const char* strip = tile.strips[group_index()];
    UNROLLED (int j = 0; j < 4; ++j) add_row_products<T>(d + 8 * j, a, Block::read<true>(strip, n, j));
}

// From the gradients of Q̃, K̃ and K̂ to those of the warp's own run, with the pairs between it and the other runs.
template <typename T, bool DELTA>
void leave_chunk(Gradients& d, Sums& found, const Operands& runs, const PairTiles& pairs, const Gates& gates) {
    const int run = warp_in_group(), first = STRIP * group_index();
    const char *dp = pairs.p.strips[0], *dl = pairs.n.strips[0];
    // The sums still lack the decays of the runs from `start` up to m.
    const auto report = [&](float (&sums)[16], int start, int m) {
        const int slot = first + channel_slot(2 * lane_index());
        sum_over_rows(sums);
        UNROLLED (int between = 0; between < 3; ++between) {
            const float2 decay = *(const float2*)&gates.runs[between][slot];
            if (between >= start && between < m) sums[0] *= decay.x, sums[1] *= decay.y;
        }
        *(float2*)&found.runs[run][m][slot] = {sums[0], sums[1]};
    };
    if (run > 0) {
        float sums[16] = {};
        add_terms<T>(sums, d.q, runs.q);
        if constexpr (DELTA) add_terms<T>(sums, d.k, runs.k);
        report(sums, 0, run);
    }
    _Pragma("unroll 1") for (int m = 0; m < run; ++m) {
        scale_channels(d.q, gates.runs[m] + first);
        if constexpr (DELTA) scale_channels(d.k, gates.runs[m] + first);
        const Block of_q = Block::read(dp, run, m), of_k = Block::read(dl, run, m);
        UNROLLED (int j = 0; j < 4; ++j) {
            const Block keys = Block::read<true>(runs.ended.strips[first / STRIP], m, j);
            add_row_products<T>(d.q + 8 * j, of_q, keys);
            if constexpr (DELTA) add_row_products<T>(d.k + 8 * j, of_k, keys);
        }
    }
    _Pragma("unroll 1") for (int m = 3; m > run; --m) {
        float sums[16] = {};
        scale_channels(d.ended, gates.runs[m] + first);
        add_terms<T>(sums, d.ended, runs.ended);
        add_rows<T>(d.ended, Block::read<true>(dp, m, run), runs.q, m);
        if constexpr (DELTA) add_rows<T>(d.ended, Block::read<true>(dl, m, run), runs.k, m);
        report(sums, run + 1, m);
    }
}

// The warp's diagonal block of dP or dL.
template <typename T> struct Pairs {
    Block levels[3];              // the pairs that meet at each level, mirrored in the diagonal
    float first, second, across;  // of the thread's own two tokens

    Pairs(const PairTile& tile) {
        const int run = warp_in_group(), row = lane_index() / 4;
        const Block plain = Block::read(tile.strips[0], run, run);
        const Block mirrored = Block::read<true>(tile.strips[0], run, run);
        UNROLLED (int level = 0; level < 3; ++level) {
            UNROLLED (int i = 0; i < 4; ++i) {
                levels[level].words[i] = (is_late(level) ? plain.words[i] : mirrored.words[i]) & meeting_mask(level);
            }
        }
        const auto entry = [&](int i, int j) {
            const char* place = tile.strips[0] + swizzled(16 * run + 8 * i + row, 2 * run + j) + 2 * row;
            return unpack<T>({*(const unsigned short*)place})[0];
        };
        first = entry(0, 0), second = entry(1, 1), across = entry(1, 0);
    }
};

// sums += pairs · x, for the warp's 16 tokens and 8 channels.
template <typename T> struct Columns {
    unsigned words[2];

    Columns(const float (&x)[4]) {
        UNROLLED (int i = 0; i < 2; ++i) words[i] = transposed_matrix(round_pair<T>(x[2 * i], x[2 * i + 1]));
    }

    void add(float (&sums)[4], const Block& pairs) const { warp_product<T>(sums, pairs.words, words[0], words[1]); }
};

// From the gradients of the warp's run to those of its tokens, for its nth 8 channels. They replace the inputs.
template <typename T, typename G, bool DELTA>
void leave_run(float* q, float* k, float* ended, float2 d_run, Inputs<T, G>& inputs, int n, const Pairs<T>& dp,
               const Pairs<T>& dl, float scale) {
    const Plain<4> plain(inputs, n);
    const Decayed<4> x(plain, scale);
    float others[3][2], factors[3][2], d_whole[2] = {d_run.x, d_run.y};
    UNROLLED (int c = 0; c < 2; ++c) {
        float before = 1, after = 1, whole = x.whole[c];
        UNROLLED (int level = 0; level < 3; ++level) {
            const float other = others[level][c] = __shfl_xor_sync(ALL_LANES, whole, 4 << level);
            factors[level][c] = is_late(level) ? before : after;
            if (is_late(level)) before *= other;
            else after *= other;
            whole *= other;
        }
    }
    UNROLLED (int level = 2; level >= 0; --level) {
        const bool late = is_late(level);
        float queries[4], keys[4], for_q[4] = {}, for_k[4] = {}, for_ended[4];
        UNROLLED (int i = 0; i < 4; ++i) {
            const float factor = level ? factors[level][i % 2] : 1;
            queries[i] = x.q[i] * factor, keys[i] = (DELTA && late ? x.k[i] : x.ended[i]) * factor;
        }
        const Columns<T> of_keys(keys);
        of_keys.add(for_q, dp.levels[level]);
        if constexpr (DELTA) of_keys.add(for_k, dl.levels[level]);
        UNROLLED (int i = 0; i < 4; ++i) for_ended[i] = for_k[i];
        Columns<T>(queries).add(for_ended, dp.levels[level]);
        UNROLLED (int c = 0; c < 2; ++c) {
            const float other = others[level][c];
            float reads = q[c] * queries[c] + q[c + 2] * queries[c + 2];
            if constexpr (DELTA) reads = reads + k[c] * keys[c] + k[c + 2] * keys[c + 2];
            const float writes = ended[c] * keys[c] + ended[c + 2] * keys[c + 2];
            d_whole[c] += __shfl_xor_sync(ALL_LANES, d_whole[c] + other * (late ? reads : writes), 4 << level);
            UNROLLED (int i = c; i < 4; i += 2) {
                q[i] = late ? q[i] * other + for_q[i] : q[i];
                if constexpr (DELTA) k[i] = late ? k[i] * other + for_k[i] : k[i];
                ended[i] = late ? ended[i] : ended[i] * other + for_ended[i];
            }
        }
    }
    float found[8], dg[4];  // dq, and then dk
    UNROLLED (int i = 0; i < 2; ++i) {
        const int j = i + 2;
        const float q_i = scale * plain.q[i], q_j = scale * plain.q[j];
        float early = ended[i] + dp.across * q_j, both = d_whole[i] + q[j] * x.q[j];
        if constexpr (DELTA) early += dl.across * plain.k[j], both += k[j] * x.k[j];
        dg[i] = both + q[i] * x.q[i], dg[j] = both + early * x.ended[i];
        found[i] = scale * (q[i] * plain.decay[i] + dp.first * plain.k[i]);
        found[j] = scale * (q[j] * x.whole[i] + dp.second * plain.k[j] + dp.across * x.ended[i]);
        found[4 + i] = early * plain.decay[j] + dp.first * q_i, found[4 + j] = ended[j] + dp.second * q_j;
        if constexpr (DELTA) {
            dg[i] += k[i] * x.k[i], found[4 + i] += k[i] * plain.decay[i];
            found[4 + j] = found[4 + j] + k[j] * x.whole[i] + dl.across * x.ended[i];
        }
    }
    store_matrices(inputs.matrices(n), Block::of<T>(found).words);
    UNROLLED (int i = 0; i < 2; ++i) {
        if constexpr (SAME<G, float>) inputs.gates(n, i) = {dg[2 * i], dg[2 * i + 1]};
        else (unsigned&)inputs.gates(n, i) = round_pair<G>(dg[2 * i], dg[2 * i + 1]);
    }
}

template <typename T, typename G, bool DELTA>
void leave_runs(Gradients& d, Inputs<T, G>& inputs, const Sums& sums, const PairTiles& pairs, float scale) {
    const Pairs<T> dp(pairs.p), dl(pairs.n);
    // Four lanes take a part each of the run's gradient. Undoing the joins adds up the parts of all eight.
    const int run = warp_in_group(), source = lane_index() / 4 % 4;
    const float* part = (source == run ? sums.runs[0][0] : sums.runs[source][max(source, run)]) + own_slots(0);
    UNROLLED (int n = 0; n < 8; ++n) {
        const float2 d_run = lane_index() < 16 ? *(const float2*)(part + n / 4 * 32 + n % 4 * 2) : float2{};
        leave_run<T, G, DELTA>(d.q + 4 * n, d.k + 4 * n, d.ended + 4 * n, d_run, inputs, n, dp, dl, scale);
    }
}

// Leaves U and dV in their tiles, and takes D back to the chunk's start.
template <typename T, typename G, bool DELTA>
void step_back(float (&d_state)[64], BackwardMemory<T, G>& memory, const States& states) {
    const int group = group_index();
    const Gates& gates = memory.gates;
    float y[32], z[32], sums[16] = {};
    unsigned u[16], dv[16];
    if constexpr (DELTA) {
        read_columns<T>(y, memory.values);
        start_product<T, DIM, true, -1>(y, down(states.first, group), along(memory.operands.k));
    }
    start_product<T, DIM>(z, down(states.d_last, group), along(memory.operands.ended));
    start_product<T, CHUNK, true>(z, down(memory.d_out, group), down(memory.pairs.p));
    scale_channels(d_state, gates.whole);
    if constexpr (DELTA) {
        await_products<2>(y);
        gates.round_rated<T>(u, y);
        start_product<T>(y, u, along(memory.pairs.n));
        await_products<1>(z);
        gates.round_rated<T>(dv, z);
        start_product<T>(z, dv, down(memory.pairs.n));
        await_products<1>(y, u);
        gates.round_rated<T>(u, y);
        write_columns(memory.values, u);
    }
    await_products<0>(z);
    if constexpr (DELTA) {
        pin(dv);
        gates.round_rated<T>(dv, z);
        UNROLLED (int i = 0; i < 32; ++i) sums[channel_of(i)] += y[i] * z[i];
    } else {
        round_fragment<T>(dv, z);
    }
    meet_workers();  // both groups have read K̂
    write_columns(memory.operands.ended, dv);
    publish_shared();
    if constexpr (DELTA) start_product<T, true, -1>(d_state, dv, down(memory.operands.k));
    start_product<T, CHUNK, true>(d_state, down(memory.d_out, group), down(memory.operands.q));
    if constexpr (DELTA) sum_over_rows(sums), memory.d_beta(threadIdx.x) = {sums[0], sums[1]};
    await_products<0>(d_state, dv);
}

// Group 0 finds dL and group 1 dP. Each also returns Σ S ⊙ D for its channels, from the diagonal of a product.
template <typename T, typename G> Floats<2> find_pairs(BackwardMemory<T, G>& memory, const States& states) {
    const int group = group_index(), run = warp_in_group();
    float pairs[32], kept[32];
    start_product<T, DIM>(pairs, along(*(group ? &memory.d_out : &memory.operands.ended)), along(memory.values));
    start_product<T, DIM>(kept, along(states.first, STRIP * group), along(states.d_last, STRIP * group));
    await_products<1>(pairs);
    UNROLLED (int j = 0; j < 4; ++j) {
        Block block = Block::of<T>(pairs + 8 * j);
        UNROLLED (int i = 0; i < 4; ++i) block.words[i] ^= group ? 0 : Block::SIGNS;
        if (j <= run) block.write((&memory.pairs.n - group)->strips[0], run, j);
    }
    await_products<0>(kept);
    const bool is_odd = lane_index() / 4 % 2;
    Floats<2> diagonal = {};
    UNROLLED (int j = 0; j < 4; ++j) {
        if (j == run) diagonal = {is_odd ? kept[8 * j + 1] : kept[8 * j], is_odd ? kept[8 * j + 7] : kept[8 * j + 6]};
    }
    return pin(diagonal.values), diagonal;
}

// Where workers and helpers meet in each chunk, in this order.
enum { INPUTS_READ = WORKERS_MEET + 1, OPERANDS_WRITTEN, STEPPED, MULTIPLIED, GRADIENTS_WRITTEN };

template <typename T, typename G, bool DELTA>
void help(const Arguments<T>& a, BackwardMemory<T, G>& memory, Span span, Chunk chunk) {
    constexpr int LOADER = WORKERS / 32, STORER = LOADER + 1, ADDER = LOADER + 2;  // warps
    float rate = 0;
    const auto start_loading = [&](const Chunk& c, unsigned turn) {
        if (is_leader(LOADER)) {
            memory.turns[turn % 2].inputs.start_loading(a, c, memory.loaded);
            prefetch_bytes(a.saved + c.index, sizeof(Saved));
        }
        a.rows(a.out, c).start_loading(memory.d_out);
        a.rows(a.v, c).prefetch();
        if constexpr (DELTA) rate = a.rate(c);
    };
    start_loading(chunk, 0);
    meet(GRADIENTS_WRITTEN, THREADS);  // the workers have entered the span
    for (unsigned done = 0;; ++done) {
        const Saved& saved = a.saved[chunk.index];
        a.rows(a.v, chunk).start_loading(memory.values);
        if (is_leader(LOADER)) {
            memory.restored.expect(sizeof(Saved));
            load_bytes(&memory.pairs, saved.pairs, sizeof(saved.pairs), memory.restored);
        }
        meet(INPUTS_READ, THREADS);

        if (is_leader(STORER)) {
            await_stores_read(), memory.stored.arrive();
            load_bytes(&memory.turns[1 - done % 2].states.first, saved.state, sizeof(saved.state), memory.restored);
        }
        memory.gates.finish(rate);
        await_copies<0>(), publish_shared(), meet(OPERANDS_WRITTEN, THREADS);
        meet(STEPPED, THREADS);

        a.rows(a.dv, chunk).store(memory.operands.ended);
        if (DELTA && warp_index() >= ADDER) {
            const int row = threadIdx.x % CHUNK;
            float sum = 0;
            UNROLLED (int i = 0; i < WORKERS; i += 32) sum += (&memory.d_beta(i + row / 2).x)[row % 2];
            if (token_at(row) < chunk.left) a.dbeta[a.place(chunk, token_at(row))] = sum;
        }
        const Chunk next = a.sequences.template after<-1>(chunk);
        meet(MULTIPLIED, THREADS);

        if (span.holds(next)) start_loading(next, done + 1);
        meet(GRADIENTS_WRITTEN, THREADS);

        if (is_leader(STORER)) memory.turns[done % 2].inputs.start_storing(a, chunk);
        if (!span.holds(next)) break;
        chunk = next;
    }
    await_stores_read();
}

template <typename T, typename G, bool DELTA>
void work(const Arguments<T>& a, BackwardMemory<T, G>& memory, Span span, Chunk chunk) {
    Gates& gates = memory.gates;
    float d_state[64];
    enter_span<-1>(d_state, a, chunk, memory.turns[1].states.first);
    signal(GRADIENTS_WRITTEN, THREADS);
    for (unsigned done = 0;; ++done) {
        Inputs<T, G>& inputs = memory.turns[done % 2].inputs;
        States& states = memory.turns[1 - done % 2].states;
        const int run = warp_in_group(), first = STRIP * group_index();
        memory.loaded.await(done);
        Decayed<32> x(Plain<32>(inputs), a.scale);
        x.join_all();
        gates.write_run(x);
        meet(INPUTS_READ, THREADS);

        unsigned run_q[16], run_k[16], run_ended[16];
        round_fragment<T>(run_q, x.q), round_fragment<T>(run_k, x.k), round_fragment<T>(run_ended, x.ended);
        pin(run_q), pin(run_ended);  // or the compiler rounds them later, and holds twice the registers until then
        if constexpr (DELTA) pin(run_k);
        gates.join_all(x);
        write_operands<T, true, DELTA>(memory.operands, x);
        memory.stored.await(done);
        write_columns<T>(states.d_last, d_state);
        publish_shared(), meet(OPERANDS_WRITTEN, THREADS);

        memory.restored.await(done);
        step_back<T, G, DELTA>(d_state, memory, states);
        meet(STEPPED, THREADS);

        write_tokens(memory.operands.q, run, run_q);
        if constexpr (DELTA) write_tokens(memory.operands.k, run, run_k);
        const Floats<2> kept = find_pairs(memory, states);
        Gradients d;
        start_product<T, DIM>(d.q, along(memory.d_out), along(states.first, first));
        if constexpr (DELTA) {
            start_product<T, DIM, false, -1>(d.k, along(memory.operands.ended), along(states.first, first));
        }
        start_product<T, DIM>(d.ended, along(memory.values), along(states.d_last, first));
        await_products<0>(d.q, d.ended);
        if constexpr (DELTA) pin(d.k);
        meet(MULTIPLIED, THREADS);

        write_tokens(memory.operands.ended, run, run_ended);
        if (lane_index() % 4 == lane_index() / 8) {
            UNROLLED (int i = 0; i < 2; ++i) {
                const int slot = channel_slot(own_row(2 * i));
                memory.sums.runs[0][0][slot] = kept[i] * gates.whole[slot];
            }
        }
        meet_group();
        leave_chunk<T, DELTA>(d, memory.sums, memory.operands, memory.pairs, gates);
        meet_group();
        leave_runs<T, G, DELTA>(d, inputs, memory.sums, memory.pairs, a.scale);
        publish_shared(), signal(GRADIENTS_WRITTEN, THREADS);

        if (chunk.enters<1>()) leave_sequence(d_state, a, chunk);
        chunk = a.sequences.template after<-1>(chunk);
        if (!span.holds(chunk)) break;
        if (chunk.enters<-1>()) enter_sequence(d_state, a, chunk);
    }
}

template <typename T, typename G, bool DELTA>
__global__ void __launch_bounds__(THREADS, 1) channel_backward(const __grid_constant__ Arguments<T> a) {
    auto& memory = *(BackwardMemory<T, G>*)tile_memory;
    const Span span = a.sequences.span();
    const Chunk chunk = a.sequences.template first<-1>(span);
    if (!span.holds(chunk)) return;
    if (is_leader(0)) memory.loaded.open(1), memory.restored.open(1), memory.stored.open(1), publish_shared();
    __syncthreads();
    if (group_index() == 2) shrink_registers<24>(), help<T, G, DELTA>(a, memory, span, chunk);
    else grow_registers<240>(), work<T, G, DELTA>(a, memory, span, chunk);
}
