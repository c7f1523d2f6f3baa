// Finds what does not depend on the state. A warp takes one chunk and head, and the first block makes the plan.
#include "recurrence_plan.cuh"
#include "triangular_inverse.cuh"

struct Arguments {
    Operand k;
    const void *g, *beta, *slopes, *biases, *offsets;
    Span* plan;
    Gates* gates;
    Square* inverses;  // N
    Problem problem;
    Cuts cuts;
    float head_slope;
    int is_retention;
};

constexpr int WARPS = 4;

inline void find_gates(Gates& to, const Arguments& a, Span span, int head) {
    const Problem& p = a.problem;
    const float fixed = a.is_retention ? log1pf(-power_of_2(-5 - head)) : a.head_slope * head / p.v_heads;
    float gates[2] = {}, rates[2] = {};
    UNROLLED (int i = 0; i < 2; ++i) {
        if (2 * lane_index() + i >= span.count) continue;
        const i64 at = p.gate_index(span, 2 * lane_index() + i, head);
        float rate = a.beta ? p.read(RATES, a.beta, at) : 1;
        if (a.biases) rate += p.read(BIASES, a.biases, head);
        if (p.softplus && rate < 20) rate = log1pf(expf(rate));
        const float gate = a.g ? p.read(GATES, a.g, at) : a.slopes ? rate * p.read(SLOPES, a.slopes, head) : fixed;
        // Without a floor, one gate of −∞ would spoil the differences of all later sums.
        rates[i] = rate, gates[i] = gate * LOG2_E < LOWEST_GATE ? LOWEST_GATE : gate * LOG2_E;
    }
    const float first = LaneSums(gates[0] + gates[1]).before + gates[0];
    ((float2*)to.sums)[lane_index()] = {first, first + gates[1]};
    ((float2*)to.rates)[lane_index()] = {rates[0], rates[1]};
}

template <typename T, int DK> struct Inverter {
    Tile<CHUNK, DK> tiles[WARPS];  // the keys, and then N
    Gates gates[WARPS];
    Barrier loaded[WARPS];

    void open() {
        for (Barrier& barrier : loaded) barrier.open(1);
    }

    void invert(const Arguments& a, int warp, int item, Span span, int head) {
        Gates& own = gates[warp];
        const HeadRows rows = a.k.rows(span.batch, span.first, span.count, a.problem.key_head(head));
        if (is_elected()) loaded[warp].expect(tiles->BYTES), tiles[warp].load(a.k, rows, 0, loaded[warp]);
        find_gates(own, a, span, head);
        __syncwarp();
        const unsigned lane = lane_index();
        const unsigned start = shared_address(tiles + warp) + lane % 16 * LINE + (lane / 16 ^ lane % 8) * 16;
        const auto address = [&](int row, int column) {  // of a block of 16 × 16
            return (start ^ column % 4 * 32) + (16 * row + column / 4 * CHUNK) * LINE;
        };
        Block16 lower[4][4] = {};
        loaded[warp].await(0);
        UNROLLED (int column = 0; column < DK / 16; ++column) {
            Pack keys[4];
            UNROLLED (int i = 0; i < 4; ++i) {
                load_matrices<false>(keys[i].words, address(i, column));
                UNROLLED (int j = 0; j <= i; ++j) lower[i][j].add_product<T>(keys[i], keys[j]);
            }
        }
        const float *row_sums = own.sums + fragment_row(0), *column_sums = own.sums + fragment_column(0);
        UNROLLED (int row = 0; row < 4; ++row) {
            UNROLLED (int column = 0; column <= row; ++column) {
                UNROLLED (int i = 0; i < 8; ++i) {
                    const float gap = row_sums[16 * row + i / 2 % 2 * 8] - column_sums[16 * column + column_step(i)];
                    lower[row][column][i] *= power_of_2(gap);
                }
            }
        }
        invert_triangle(lower, own.rates, [&](int row, int column, Block16& n) {
            store_matrices(address(row, column), rounded_block<T>(WHOLE, [&](int i) { return n[i]; }).words);
            if (row != column) store_matrices(address(column, row), Pack{}.words);
        });
        publish_shared();
        __syncwarp();
        if (is_elected()) {
            store_bytes(a.inverses + item, tiles + warp, sizeof(Square));
            store_bytes(a.gates + item, &own, sizeof(Gates));
            end_stores(), await_stores_read();
        }
    }
};

template <typename T, int DK, bool DELTA>
__global__ void __launch_bounds__(32 * WARPS, DELTA ? 3 : 8) recurrence_prepare(const __grid_constant__ Arguments a) {
    const Problem& p = a.problem;
    const Sequences all{p, a.offsets};
    if (blockIdx.x == 0) return reinterpret_cast<Planner*>(tile_memory)->plan(a.plan, all, a.cuts);
    Inverter<T, DK>* inverter = DELTA ? &opened_block<Inverter<T, DK>>() : nullptr;
    const int warp = uniform(threadIdx.x / 32), item = (blockIdx.x - 1) * WARPS + warp;
    const int slot = item / p.v_heads, head = item % p.v_heads;
    if (slot >= p.slots) return;
    const Span span = all.span(slot);
    if (head == 0 && lane_index() == 0) a.plan[slot] = span;
    if (!span.count) return;
    if constexpr (DELTA) inverter->invert(a, warp, item, span, head);
    else find_gates(a.gates[item], a, span, head);
}
