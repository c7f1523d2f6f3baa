// The forward pass of `kda` and `gla`. It reads each input once.
#include "channel_scores.cuh"

template <typename T, typename G, bool DELTA> struct ForwardMemory {
    Inputs<T, G> inputs;
    Operands operands;
    PairTiles pairs;
    TokenTile values;  // and then the outputs
    Scores<T, true, DELTA> scores;
    Gates gates;
    Barrier loaded;
};

// Where workers and helpers meet in each chunk, in this order.
enum { INPUTS_READ = WORKERS_MEET + 1, PAIRS_WRITTEN, SOLVED, OUTPUTS_WRITTEN };

template <typename T, typename G, bool DELTA>
void help(const Arguments<T>& a, ForwardMemory<T, G, DELTA>& memory, Span span, Chunk chunk) {
    auto& [inputs, operands, pairs, values, scores, gates, loaded] = memory;
    constexpr int LEADER = WORKERS / 32;  // which has nothing to solve below the diagonal
    if (is_leader(LEADER)) inputs.start_loading(a, chunk, loaded);
    a.rows(a.v, chunk).prefetch();
    float rate = DELTA ? a.rate(chunk) : 0;
    do {
        meet(INPUTS_READ, THREADS);

        a.rows(a.v, chunk).start_loading(values);
        gates.finish(rate);
        const Chunk next = a.sequences.template after<1>(chunk);
        if (span.holds(next) && is_leader(LEADER)) inputs.start_loading(a, next, loaded);
        Block left;
        if constexpr (DELTA) left = scores.solve_diagonal(pairs, gates.beta);
        Block::of<T>(scores.diagonal(true).values).write(pairs.p.strips[0], warp_in_group(), warp_in_group());
        meet(PAIRS_WRITTEN, THREADS);

        if constexpr (DELTA) scores.solve_lower(pairs, left, gates.beta);
        await_copies<0>(), publish_shared(), meet(SOLVED, THREADS);

        if (span.holds(next)) a.rows(a.v, next).prefetch();
        if (DELTA && span.holds(next)) rate = a.rate(next);
        meet(OUTPUTS_WRITTEN, THREADS);

        if (a.saved && is_leader(LEADER)) {
            store_bytes(a.saved[chunk.index].state, &scores.spare, sizeof(StateTile));
            store_bytes(a.saved[chunk.index].pairs, &pairs, sizeof(pairs)), end_stores();
        }
        a.rows(a.out, chunk).store(values);
        await_stores_read();  // with no copies in flight, since it would wait for those too
        chunk = next;
    } while (span.holds(chunk));
}

template <typename T, typename G, bool DELTA>
void work(const Arguments<T>& a, ForwardMemory<T, G, DELTA>& memory, Span span, Chunk chunk) {
    auto& [inputs, operands, pairs, values, scores, gates, loaded] = memory;
    float state[64];
    scores.clear(pairs);
    enter_span<1>(state, a, chunk, scores.spare);
    for (int done = 0;; ++done) {
        loaded.await(done);
        Decayed<32> x = scores.within_warp(inputs, a.scale);
        gates.write_run(x);
        meet(INPUTS_READ, THREADS);

        scores.across_warps(x, gates);
        write_operands<T, true, DELTA>(operands, x);
        publish_shared(), meet_workers();

        float products[32], y[32], out[32], v[32];
        unsigned rounded[32], u[16];
        scores.start_products(products);
        round_fragment<T>(rounded, state);
        if constexpr (DELTA) start_product<T, false>(y, rounded, along(operands.k));
        await_products<DELTA>(products);
        scores.write_products(pairs, products);
        publish_shared(), signal(PAIRS_WRITTEN, THREADS);
        start_product<T, false>(out, rounded, along(operands.q));
        meet(SOLVED, THREADS);

        scale_channels(state, gates.whole);
        if (a.saved) write_columns(scores.spare, rounded);
        await_products<0>(out, rounded);
        if constexpr (DELTA) pin(y);
        read_columns<T>(v, values);
        UNROLLED (int i = 0; i < 32; ++i) y[i] = DELTA ? v[i] - y[i] : v[i];
        advance<T, DELTA>(state, y, out, u, pairs, operands, gates);
        write_columns<T>(values, out);
        if (a.saved) publish_shared();
        signal(OUTPUTS_WRITTEN, THREADS);
        await_products<0>(state, u);

        if (chunk.enters<-1>()) leave_sequence(state, a, chunk);
        chunk = a.sequences.template after<1>(chunk);
        if (!span.holds(chunk)) break;
        if (chunk.enters<1>()) enter_sequence(state, a, chunk);
    }
}

template <typename T, typename G, bool DELTA>
__global__ void __launch_bounds__(THREADS, 1) channel_forward(const __grid_constant__ Arguments<T> a) {
    auto& memory = *(ForwardMemory<T, G, DELTA>*)tile_memory;
    const Span span = a.sequences.span();
    const Chunk chunk = a.sequences.template first<1>(span);
    if (!span.holds(chunk)) return;
    if (is_leader(0)) memory.loaded.open(1), publish_shared();
    __syncthreads();
    if (group_index() == 2) shrink_registers<56>(), help(a, memory, span, chunk);
    else grow_registers<224>(), work(a, memory, span, chunk);
}
