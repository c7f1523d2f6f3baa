// Finds each span's `Summary`, so that the blocks of one sequence can all start at once.
//
// It walks away from the cut with the transposed recurrence, starting from the identity, which gives Φ of ever more
// chunks. Once Φ has vanished the rest of the span cannot matter, so gates that forget make this pass short.
// It needs all the registers for its workers, and so has no helpers.
#include "channel_scores.cuh"

constexpr float VANISHED = 0x1p-24f;  // below the rounding of a float32 state

template <typename T, typename G, bool DELTA> struct SummaryMemory {
    Inputs<T, G> inputs;
    Operands operands;
    PairTiles pairs;
    TokenTile values;
    Scores<T, false, DELTA> scores;
    Gates gates;
    Barrier loaded, scored;
    bool remembers[WORKERS / 32];
};

// STEP is the direction of the pass that the summaries are for.
template <typename T, typename G, bool DELTA, int STEP>
__global__ void __launch_bounds__(WORKERS, 1) channel_summary(const __grid_constant__ Arguments<T> a) {
    auto& [inputs, operands, pairs, values, scores, gates, loaded, scored, remembers] =
        *(SummaryMemory<T, G, DELTA>*)tile_memory;
    constexpr bool QUERIES = STEP < 0, SCORES = STEP > 0 && DELTA;
    let_next_kernel_start();
    const Span span = a.sequences.span();
    Chunk chunk = a.sequences.template first<-STEP>(span);
    if (!span.holds(chunk) || chunk.enters<-STEP>()) return;

    if (is_leader(0)) {
        loaded.open(1), scored.open(1), publish_shared();
        inputs.template start_loading<QUERIES>(a, chunk, loaded);
    }
    float map[64], added[64];
    UNROLLED (int i = 0; i < 64; ++i) map[i] = own_row(i) == fragment_column(i), added[i] = 0;
    if constexpr (SCORES) scores.clear(pairs);
    __syncthreads();

    Summary::Reach reach;
    for (int done = 0;; ++done) {
        const float rate = DELTA ? a.rate(chunk) : 0;
        const Chunk next = chunk.enters<STEP>() ? Chunk{-1} : a.sequences.template after<-STEP>(chunk);
        if (group_index() == 1) a.rows(STEP > 0 ? a.v : a.out, chunk).start_loading(values);
        if (STEP < 0 && is_leader(0)) {
            scored.expect(sizeof(pairs)), load_bytes(&pairs, a.saved[chunk.index].pairs, sizeof(pairs), scored);
        }
        if (group_index() == 0 && span.holds(next)) {
            a.rows(STEP > 0 ? a.v : a.out, next).prefetch();
            if (DELTA && threadIdx.x < min(next.left, CHUNK)) prefetch_line(a.beta + a.place(next, threadIdx.x));
        }
        Decayed<32> x;
        loaded.await(done);
        if constexpr (SCORES) x = scores.within_warp(inputs, a.scale);
        else x = Decayed<32>(Plain<32>(inputs), a.scale), x.join_all();
        gates.write_run(x);
        __syncthreads();

        if (span.holds(next) && is_leader(4)) inputs.template start_loading<QUERIES>(a, next, loaded);
        Block left;
        if (group_index() == 0) {
            gates.finish(rate);
            if constexpr (SCORES) left = scores.solve_diagonal(pairs, gates.beta);
        }
        if constexpr (SCORES) scores.across_warps(x, gates);
        else gates.join_all(x);
        write_operands<T, QUERIES, DELTA>(operands, x);
        await_copies<0>(), publish_shared(), __syncthreads();

        float y[32], out[32];
        unsigned rounded[32], weights[16], u[16];
        if constexpr (STEP > 0) {
            if constexpr (DELTA) {
                scores.start_products(out);
                await_products<0>(out);
                scores.write_products(pairs, out);
            }
            if (DELTA && group_index() == 0) meet_group(), scores.solve_lower(pairs, left, gates.beta);
            round_fragment<T>(rounded, map);
            start_product<T, false>(y, rounded, along(operands.ended));
            scale_channels(map, gates.whole);
            if constexpr (DELTA) publish_shared(), __syncthreads();
            await_products<0>(y, rounded);
            if constexpr (DELTA) {
                gates.template solve<T>(weights, y, down(pairs.n));
                start_product<T, true, -1>(map, weights, down(operands.k));
            } else {
                round_fragment<T>(weights, y);
            }
        } else {
            round_fragment<T>(rounded, map);
            if constexpr (DELTA) start_product<T, false, -1>(y, rounded, along(operands.k));
            start_product<T, false>(out, rounded, along(operands.q));
            scale_channels(map, gates.whole);
            await_products<0>(out, rounded);
            if constexpr (DELTA) pin(y);
            scored.await(done);
            if constexpr (DELTA) advance<T, true>(map, y, out, u, pairs, operands, gates);
            round_fragment<T>(weights, out);
        }
        start_product<T>(added, weights, down(values));
        await_products<0>(map, added, weights);
        if constexpr (STEP < 0 && DELTA) pin(u);

        float most = 0;
        UNROLLED (int i = 0; i < 64; ++i) most = fmaxf(most, fabsf(map[i]));
        const bool in_warp = __any_sync(ALL_LANES, most > VANISHED);
        if (lane_index() == 0) remembers[threadIdx.x / 32] = in_warp;
        __syncthreads();
        const bool in_block = __any_sync(ALL_LANES, remembers[lane_index() % (WORKERS / 32)]);
        reach = !in_block ? Summary::FORGETS : chunk.enters<STEP>() ? Summary::FROM_ENTRY : Summary::FROM_NEIGHBOUR;
        if (!span.holds(next)) break;
        if (!in_block) {
            loaded.await(done + 1);  // a block must outlive its loads
            break;
        }
        chunk = next;
    }

    Summary& summary = a.summaries[blockIdx.x];
    if (threadIdx.x == 0) summary.reach = reach;
    UNROLLED (int i = 0; i < 64; i += 2) {
        *(float2*)&summary.added[own_row(i) * DIM + fragment_column(i)] = {added[i], added[i + 1]};
    }
    if (reach == Summary::FORGETS) return;
    UNROLLED (int i = 0; i < 64; ++i) {
        if (own_row(i) == fragment_column(i)) summary.diagonal[channel_slot(own_row(i))] = map[i], map[i] = 0;
    }
    write_columns<T>(scores.spare, map);
    publish_shared(), __syncthreads();
    if (threadIdx.x == 0) {
        store_bytes(summary.mixing, &scores.spare, sizeof(StateTile)), end_stores(), await_stores_read();
    }
}
