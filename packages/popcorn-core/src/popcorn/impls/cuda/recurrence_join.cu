// Turns what each piece of a cut sequence adds to the state into the state that it starts with.
//
// A piece takes S to (E · I + Z) S + H, where E is its decay, H is the state that it makes from zero, and Z the one
// that it makes if each value is minus the token's key times the decay up to it. Gradients go through the transpose.
#include "recurrence.cuh"

struct Arguments {
    Span* plan;
    const float* starts;
    float* pieces;
    const char* transitions;
    const float* decays;
    Problem problem;
};

template <int DK> struct Summaries {
    static constexpr int STAGES = 3;

    Tile<DK, DK> tiles[STAGES];  // Z
    float added[STAGES][State<DK>::FLOATS];  // H
    Barrier full[STAGES];

    void open() {
        for (Barrier& barrier : full) barrier.open(1);
    }
};

template <typename T, int DK, bool DELTA, bool REVERSE>
__global__ void __launch_bounds__(GROUP) recurrence_join(const __grid_constant__ Arguments a) {
    constexpr int STAGES = Summaries<DK>::STAGES, Z_BYTES = sizeof(Tile<DK, DK>), H_BYTES = sizeof(State<DK>) * GROUP;
    const Problem& p = a.problem;
    const int slices = p.slices(), slice = blockIdx.x % slices;
    const int head = blockIdx.x / slices % p.v_heads, place = blockIdx.x / slices / p.v_heads;
    Summaries<DK>& z = opened_block<Summaries<DK>>();
    await_previous_kernel();
    const Segment segment = p.table(a.plan, REVERSE)[place];
    if (segment.sequence < 0 || segment.pieces == 1 || segment.index) return;

    const int steps = uniform(segment.pieces - 1);
    const auto piece = [&](int step) { return i64(place + (REVERSE ? steps - step : step)) * p.v_heads + head; };
    const auto kept = [&](int step) { return a.pieces + (piece(step) * slices + slice) * State<DK>::FLOATS; };
    const auto load = [&](int step) {
        if (threadIdx.x || step >= steps) return;
        Barrier& barrier = z.full[step % STAGES];
        barrier.expect(H_BYTES + DELTA * Z_BYTES);
        load_bytes(z.added[step % STAGES], kept(step), H_BYTES, barrier);
        if (DELTA) load_bytes(z.tiles + step % STAGES, a.transitions + piece(step) * Z_BYTES, Z_BYTES, barrier);
    };
    for (int step = 0; step < STAGES; ++step) load(step);
    State<DK> state, added;
    float next_decay = a.decays[piece(0)];
    state.read(a.starts, p, segment.sequence, head, slice);
    _Pragma("unroll 1") for (int step = 0; step < steps; ++step) {
        const float decay = next_decay;
        next_decay = a.decays[piece(min(step + 1, steps - 1))];
        unsigned rounded[DK / 4];
        round_fragment<T>(rounded, state.values);
        z.full[step % STAGES].await(step / STAGES);
        state.store(kept(step));
        added.load(z.added[step % STAGES]);
        UNROLLED (int i = 0; i < DK / 2; ++i) state.values[i] = fmaf(state.values[i], decay, added.values[i]);
        if constexpr (DELTA) {
            const Tile<DK, DK>& tile = z.tiles[step % STAGES];
            if constexpr (REVERSE) {
                auto& strips = reinterpret_cast<float (&)[DK / 64][32]>(state.values);
                pin(state.values);
                UNROLLED (int i = 0; i < DK / 64; ++i) start_with_rows<T, true>(strips[i], rounded, tile, 64 * i);
            } else {
                start_weighted_sum<T>(state.values, rounded, tile);
            }
            await_products<0>(state.values, rounded);
        }
        __syncthreads();
        load(step + STAGES);
    }
    state.store(kept(steps));
}
