// What the kernels share that run a recurrence with a decay for each key channel, on heads of 128.
//
// Take a chunk with first state S. Q̃ and K̃ are its scaled queries and its keys decayed from its start, K̂ its keys
// decayed to its end, Γ its whole decay, and P and L the products q_t·k_j (j ≤ t) and k_t·k_j (j < t) decayed from j
// to t. With N = −L (I + β L)⁻¹,
//
//     Y = (I + N β) (V − K̃ S)        U = β Y        O = Q̃ S + P U        S ← Γ S + K̂ᵀ U
//
// Without DELTA, U is V. Two warp groups of workers keep Sᵀ in their registers. A third, the helpers, moves the data.
//
// Tokens are reordered inside a block: rows g and g + 8 of a fragment are the tokens 2g and 2g + 1, so that neighbours
// meet in a thread.
#pragma once
#include "fragments.cuh"
#include "spans.cuh"

constexpr int DIM = 128, WORKERS = 2 * GROUP, THREADS = WORKERS + GROUP;
constexpr int WORKERS_MEET = 4;  // the first barrier's name after those of the groups

inline void meet_workers() { meet(WORKERS_MEET, WORKERS); }

using TokenTile = Tile<CHUNK, DIM>;
using PairTile = Tile<CHUNK, CHUNK>;
using StateTile = Tile<DIM, DIM>;

inline int token_at(int row) { return row / 16 * 16 + row % 8 * 2 + row / 8 % 2; }

// A row of floats for the channels is kept in another order, in which a thread reads its own 8 of each 32 at once.
inline int channel_slot(int c) { return c / 32 * 32 + c % 8 / 2 * 8 + c % 32 / 8 * 2 + c % 2; }

// Each warp of a group loads β for its own 16 rows.
inline int rate_row() { return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 16; }

struct PairTiles {
    PairTile p, n;
};

// What the forward pass keeps of a chunk, as it lies in shared memory.
struct Saved {
    char state[sizeof(StateTile)], pairs[sizeof(PairTiles)];
};

// A span's part of the sequence that goes on in the next block. It turns a state S into Φ S + `added`.
struct Summary {
    enum Reach { FORGETS, FROM_ENTRY, FROM_NEIGHBOUR };  // whether Φ is 0, and otherwise where S comes from

    // Φ as a tile, without its diagonal, which is often near 1 and so needs more bits.
    Pack mixing[sizeof(StateTile) / sizeof(Pack)];
    float added[DIM * DIM], diagonal[DIM];
    Reach reach;
};

// A chunk's rows of a [tokens, heads, DIM] tensor, which one warp group moves.
template <typename X> struct ChunkRows {
    X* start;
    unsigned stride;
    int count;

    ChunkRows(X* x, const Chunk& c, int heads)
        : start(x + (i64(c.token) * heads + c.head) * DIM), stride(heads * DIM), count(c.left) {}

    Pack* at(int token, int channel) const { return (Pack*)(start + (token * stride + channel)); }

    void prefetch() const {
        const int token = threadIdx.x % GROUP / 2;
        if (token < count) prefetch_line(at(token, threadIdx.x % 2 * STRIP));
    }

    // Calls move(place in the tile, place in the tensor, whether that exists) for this thread's part.
    template <typename Move> void each_pack(TokenTile& tile, Move move) const {
        const unsigned line = threadIdx.x % GROUP / 16, n = threadIdx.x % 16;
        char* near = tile.strips[n / 8] + swizzled(line, n % 8);
        _Pragma("unroll 1") for (int token = 2 * line; token < CHUNK; token += 16, near += 16 * LINE) {
            UNROLLED (int i = 0; i < 2; ++i) {
                move((Pack*)(near + 8 * i * LINE), at(token + i, 8 * n), token + i < count);
            }
        }
    }

    void start_loading(TokenTile& tile) const {
        each_pack(tile, [](Pack* near, Pack* far, bool exists) { start_copy_or_clear(near, far, exists); });
        end_copy_group();
    }

    void store(TokenTile& tile) const {
        each_pack(tile, [](Pack* near, Pack* far, bool exists) {
            store_if(far, *near, exists);
        });
    }
};

// As `channel_recurrences.py` packs them. In the backward pass the states are gradients, and `out` is given.
template <typename T> struct Arguments {
    Operand q, k, g, dq, dk, dg;
    const T* v;
    const float *beta, *entering;
    float* leaving;
    Saved* saved;
    Summary* summaries;
    T *out, *dv;
    float* dbeta;
    Sequences sequences;
    float scale;

    template <typename X> ChunkRows<X> rows(X* x, const Chunk& c) const { return {x, c, sequences.heads}; }
    i64 state(const Chunk& c) const { return (i64(c.sequence) * sequences.heads + c.head) * (DIM * DIM); }

    i64 place(const Chunk& c, int token) const { return i64(c.token + token) * sequences.heads + c.head; }

    float rate(const Chunk& c) const {
        const int token = token_at(rate_row());
        return token < min(c.left, CHUNK) ? beta[place(c, token)] : 0;
    }
};

// A warp has 16 tokens and its group's 64 channels. These are the slots of a thread's 8 channels in each half of them.
inline int own_slots(int half) { return threadIdx.x / GROUP * STRIP + 32 * half + lane_index() % 4 * 8; }

template <typename X> struct alignas(2 * sizeof(X)) Two { X values[2]; };

// A chunk's q, k and g, or their gradients, with the tokens in their own order.
template <typename T, typename G> struct Inputs {
    static constexpr int GATE_STRIPS = sizeof(G) / 2;  // for each group

    TokenTile q, k;
    Tile<CHUNK, GATE_STRIPS * DIM> g;

    template <bool QUERIES = true> void start_loading(const Arguments<T>& a, const Chunk& c, Barrier& loaded) {
        loaded.expect(sizeof(*this) - !QUERIES * sizeof(q));
        g.load(a.g, a.g.rows(0, c.token, c.left, c.head), 0, loaded);
        k.load(a.k, a.k.rows(0, c.token, c.left, c.key_head), 0, loaded);
        if constexpr (QUERIES) q.load(a.q, a.q.rows(0, c.token, c.left, c.key_head), 0, loaded);
    }

    void start_storing(const Arguments<T>& a, const Chunk& c) const {
        const auto store = [&](const Operand& to, const auto& tile) {
            const HeadRows rows = to.rows(0, c.token, c.left, c.head);
            UNROLLED (int i = 0; i < sizeof(tile) / sizeof(tile.strips[0]); ++i) {
                store_box(to.box(rows, 0, i * STRIP), tile.strips[i]);
            }
        };
        store(a.dq, q), store(a.dk, k), store(a.dg, g), end_stores();
    }

    // For the warp's nth 8 channels, as four matrices: q's first and second tokens, and then k's.
    unsigned matrices(int n) const {
        const int lane = lane_index(), token = threadIdx.x / 32 % 4 * 16 + token_at(lane % 16);
        return shared_address(q.strips[threadIdx.x / GROUP]) + lane / 16 * sizeof(q) + swizzled(token, 0) ^ 16 * n;
    }

    // The thread's two gates among those channels, for its first or second token.
    Two<G>& gates(int n, int second) const {
        const unsigned token = threadIdx.x % GROUP / 4 * 2 + second, byte = lane_index() % 4 * sizeof(Two<G>);
        const unsigned strip = threadIdx.x / GROUP * GATE_STRIPS, moved = n * 8 * sizeof(G);
        const unsigned own = strip * sizeof(g.strips[0]) + swizzled(token, byte / 16) + byte % 16;
        return *(Two<G>*)(g.strips[moved / LINE] + (own ^ moved % LINE));
    }
};

// Of a fragment's entry i: which of the thread's channels it has.
constexpr int channel_of(int i) { return i / 4 * 2 + i % 2; }
// The entry with a channel's first token. Its second is two entries on.
constexpr int entry_of(int channel) { return channel / 2 * 4 + channel % 2; }

// The fragments of q, k and each token's own decay, from the warp's `first` 8 channels on.
template <int N> struct Plain {
    float q[N], k[N], decay[N];

    template <typename T, typename G> Plain(const Inputs<T, G>& inputs, int first = 0) {
        UNROLLED (int n = 0; n < N / 4; ++n) {
            unsigned words[4];
            load_matrices<false>(words, inputs.matrices(first + n));
            UNROLLED (int second = 0; second < 2; ++second) {
                const Two<G> gates = inputs.gates(first + n, second);
                UNROLLED (int c = 0; c < 2; ++c) {
                    const int i = 4 * n + 2 * second + c;
                    q[i] = unpack<T>({words[second]})[c], k[i] = unpack<T>({words[2 + second]})[c];
                    if constexpr (SAME<G, float>) decay[i] = fast_exp(gates.values[c]);
                    else decay[i] = fast_exp(unpack<G>({gates.values[c].bits})[0]);
                }
            }
        }
    }
};

// Runs of 2, 4, 8 and 16 tokens are levels 0 to 3. At the first three, this says whether a lane is in the later of
// two runs that make one of the next level.
inline bool is_late(int level) { return lane_index() & 4 << level; }

// Selects, in each word of a block of pairs, those whose tokens lie in two such runs.
inline unsigned meeting_mask(int level) {
    const unsigned distance = lane_index() / 4 ^ fragment_column(0);
    return (distance >> level == 1 ? 0xffffu : 0) | ((distance ^ 1) >> level == 1 ? 0xffff0000u : 0);
}

// Queries and keys decayed from the start of their run, keys decayed to its end, and its whole decay.
//
// Two tokens' decay is split where their runs meet, so it is a product of factors that are at most 1. Nothing is
// divided or subtracted, and no gate is too steep.
template <int N> struct Decayed {
    float q[N], k[N], ended[N], whole[N / 2];

    Decayed() = default;

    Decayed(const Plain<N>& x, float scale) {
        UNROLLED (int c = 0; c < N / 2; ++c) {
            const int i = entry_of(c), j = i + 2;
            whole[c] = x.decay[i] * x.decay[j];
            q[i] = x.q[i] * scale * x.decay[i], q[j] = x.q[j] * scale * whole[c];
            k[i] = x.k[i] * x.decay[i], k[j] = x.k[j] * whole[c];
            ended[i] = x.k[i] * x.decay[j], ended[j] = x.k[j];
        }
    }

    // Joins a channel's run with its neighbour.
    void join(int c, int level) {
        const float other = __shfl_xor_sync(ALL_LANES, whole[c], 4 << level);
        UNROLLED (int i = entry_of(c); i < entry_of(c) + 4; i += 2) {
            if (is_late(level)) q[i] *= other, k[i] *= other;
            else ended[i] *= other;
        }
        whole[c] *= other;
    }

    // The same for all three levels and every channel, with fewer products.
    void join_all() {
        UNROLLED (int c = 0; c < N / 2; ++c) {
            float before = 1, after = 1;
            UNROLLED (int level = 0; level < 3; ++level) {
                const float other = __shfl_xor_sync(ALL_LANES, whole[c], 4 << level);
                if (is_late(level)) before *= other;
                else after *= other;
                whole[c] *= other;
            }
            UNROLLED (int i = entry_of(c); i < entry_of(c) + 4; i += 2) {
                q[i] *= before, k[i] *= before, ended[i] *= after;
            }
        }
    }
};

// A thread's 8 channels of a row of floats.
inline Floats<8> read_channels(const float* from) {
    const float4 a = *(const float4*)from, b = *(const float4*)(from + 4);
    return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
}

// Multiplies a fragment's columns by a row of floats with a slot for each channel.
template <int N> void scale_channels(float (&x)[N], const float* by) {
    UNROLLED (int first = 0; first < N; first += 16) {
        const Floats<8> factors = read_channels(by + 2 * first + lane_index() % 4 * 8);
        UNROLLED (int i = 0; i < 16; ++i) x[first + i] *= factors[channel_of(i)];
    }
}

// Writes a warp's fragment of tokens as the nth 16 rows of a tile.
inline void write_tokens(TokenTile& tile, int n, const unsigned (&words)[16]) {
    write_fragment(tile.strips[group_index()] + 16 * n * LINE, 0, words);
}

template <typename T> void write_tokens(TokenTile& tile, int n, const float (&x)[32]) {
    unsigned words[16];
    round_fragment<T>(words, x);
    write_tokens(tile, n, words);
}

struct Operands {
    TokenTile q, k, ended;
};

struct alignas(16) Gates {
    float runs[4][DIM], whole[DIM];  // the decays of each warp's tokens, and Γ
    float beta[CHUNK];

    void write_run(const Decayed<32>& x) {
        if (lane_index() >= 4) return;
        UNROLLED (int c = 0; c < 16; c += 4) {
            float* to = runs[threadIdx.x / 32 % 4] + own_slots(c / 8) + c % 8;
            *(float4*)to = {x.whole[c], x.whole[c + 1], x.whole[c + 2], x.whole[c + 3]};
        }
    }

    // For one warp group, once every worker has written its run.
    void finish(float rate) {
        const int i = threadIdx.x % GROUP;
        if (i % 32 < 16) beta[rate_row()] = rate;
        whole[i] = runs[0][i] * runs[1][i] * (runs[2][i] * runs[3][i]);
        __syncwarp();
    }

    // Joins runs of 16 tokens (level 3) or of 32. Calls `late` or `early` first, as the warp's run is.
    template <int LEVEL, typename Late, typename Early> void join(Decayed<32>& x, Late late, Early early) const {
        const int run = warp_in_group(), other = run ^ LEVEL - 2;
        float factors[16];
        UNROLLED (int half = 0; half < 2; ++half) {
            const Floats<8> a = read_channels(runs[other] + own_slots(half));
            const Floats<8> b = read_channels(runs[other ^ 1] + own_slots(half));
            UNROLLED (int c = 0; c < 8; ++c) factors[8 * half + c] = LEVEL == 3 ? a[c] : a[c] * b[c];
        }
        if (run > other) {
            late();
            UNROLLED (int i = 0; i < 32; ++i) x.q[i] *= factors[channel_of(i)], x.k[i] *= factors[channel_of(i)];
        } else {
            early();
            UNROLLED (int i = 0; i < 32; ++i) x.ended[i] *= factors[channel_of(i)];
        }
    }

    void join_all(Decayed<32>& x) const {
        join<3>(x, [] {}, [] {});
        join<4>(x, [] {}, [] {});
    }

    // Rounds β x, for a fragment whose columns are tokens.
    template <typename T> void round_rated(unsigned (&words)[16], const float (&x)[32]) const {
        UNROLLED (int i = 0; i < 16; ++i) {
            const float2 rates = *(const float2*)(beta + fragment_column(2 * i));
            words[i] = round_pair<T>(x[2 * i] * rates.x, x[2 * i + 1] * rates.y);
        }
    }

    // x += (β x) · n, and then rounds β x. That finds U from V − K̃ S, and with N transposed, their gradients.
    template <typename T, typename N> void solve(unsigned (&words)[16], float (&x)[32], N n) const {
        round_rated<T>(words, x);
        start_product<T>(x, words, n);
        await_products<0>(x, words);
        round_rated<T>(words, x);
    }
};

template <typename T, bool QUERIES, bool DELTA> void write_operands(Operands& to, const Decayed<32>& x) {
    if constexpr (QUERIES) write_tokens<T>(to.q, warp_in_group(), x.q);
    if constexpr (DELTA) write_tokens<T>(to.k, warp_in_group(), x.k);
    write_tokens<T>(to.ended, warp_in_group(), x.ended);
}

// The row of a warp group's product that entry i of a fragment lies in, counted over both groups.
inline int own_row(int i) { return threadIdx.x / 32 * 16 + fragment_row(i); }

// Where entry i of the fragment of Sᵀ lies in a [key_dim, value_dim] state.
inline int state_place(int i) {
    return fragment_column(0) * DIM + own_row(0) + (i / 4 * 8 + i % 2) * DIM + i / 2 % 2 * 8;
}

template <typename T> void enter_sequence(float (&state)[64], const Arguments<T>& a, const Chunk& c) {
    UNROLLED (int i = 0; i < 64; ++i) state[i] = 0;
    if (!a.entering) return;
    const float* from = a.entering + a.state(c);
    UNROLLED (int i = 0; i < 64; ++i) state[i] = from[state_place(i)];
}

template <typename T> void leave_sequence(const float (&state)[64], const Arguments<T>& a, const Chunk& c) {
    if (!a.leaving) return;
    float* to = a.leaving + a.state(c);
    UNROLLED (int i = 0; i < 64; ++i) to[state_place(i)] = state[i];
}

// The state before the first chunk of a span, from the summaries of the blocks that have the sequence's earlier part.
template <int STEP, typename T>
void enter_span(float (&state)[64], const Arguments<T>& a, const Chunk& c, StateTile& spare) {
    enter_sequence(state, a, c);
    await_previous_kernel();
    if (c.enters<STEP>()) return;
    int block = int(blockIdx.x) - STEP;
    while (unsigned(block - STEP) < gridDim.x && a.summaries[block].reach == Summary::FROM_NEIGHBOUR) block -= STEP;
    for (block = uniform(block); block != blockIdx.x; block += STEP) {
        const Summary& summary = a.summaries[block];
        float added[64];
        UNROLLED (int i = 0; i < 64; ++i) added[i] = summary.added[state_place(i)];
        if (uniform(summary.reach) == Summary::FORGETS) {
            UNROLLED (int i = 0; i < 64; ++i) state[i] = added[i];
            continue;
        }
        UNROLLED (int i = 0; i < sizeof(StateTile) / sizeof(Pack); i += WORKERS) {
            start_copy((Pack*)&spare + threadIdx.x + i, summary.mixing + threadIdx.x + i);
        }
        end_copy_group();
        unsigned words[32];
        round_fragment<T>(words, state);
        scale_channels(state, summary.diagonal);
        await_copies<0>(), publish_shared(), meet_workers();
        start_product<T>(state, words, down(spare));
        await_products<0>(state, words);
        UNROLLED (int i = 0; i < 64; ++i) state[i] += added[i];
        meet_workers();
    }
}

// From (V − K̃ S)ᵀ in `y` and (Q̃ S)ᵀ in `out`, finishes Oᵀ and starts the next state.
template <typename T, bool DELTA>
void advance(float (&state)[64], float (&y)[32], float (&out)[32], unsigned (&u)[16], const PairTiles& pairs,
             const Operands& operands, const Gates& gates) {
    if constexpr (DELTA) gates.solve<T>(u, y, along(pairs.n));
    else round_fragment<T>(u, y);
    start_product<T>(out, u, along(pairs.p));
    start_product<T>(state, u, down(operands.ended));
    await_products<1>(out);
}
