// Finds what does not depend on the state. A warp takes one chunk and head, and the first block makes the plan.
#include "recurrence_plan.cuh"
#include "triangular_inverse.cuh"

struct Arguments {
    const char* k;
    const void *g, *beta, *slopes, *biases, *offsets;
    Span* plan;
    Gates* gates;
    Pack* inverses;  // N, as it lies in shared memory
    i64 batch_stride, token_stride, head_stride;  // of k, in bytes
    Problem problem;
    Cuts cuts;
    float head_slope;
    int is_retention;
};

constexpr int WARPS = 4;
// A decay of 2⁻¹²⁸ is zero already. Without a floor, one gate of −∞ would spoil the differences of all later sums.
constexpr float LOWEST_GATE = -128;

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
        rates[i] = rate, gates[i] = gate * LOG2_E < LOWEST_GATE ? LOWEST_GATE : gate * LOG2_E;
    }
    const float first = LaneSums(gates[0] + gates[1]).before + gates[0];
    ((float2*)to.sums)[lane_index()] = {first, first + gates[1]};
    ((float2*)to.rates)[lane_index()] = {rates[0], rates[1]};
}

// The products of a chunk's keys. A sum has no order, so each lane loads 16 bytes and takes them for its columns.
template <typename T, int DK> void multiply_keys(Block16 (&lower)[4][4], const Arguments& a, Span span, int head) {
    const char* keys = a.k + span.batch * a.batch_stride + a.problem.key_head(head) * a.head_stride;
    UNROLLED (int start = 0; start < DK; start += 32) {
        const int column = start + lane_index() % 4 * 8;
        Pack rows[8];
        UNROLLED (int i = 0; i < 8; ++i) {
            const int row = 8 * i + lane_index() / 4;
            const bool exists = row < span.count && column < a.problem.key_dim;
            rows[i] = exists ? *(const Pack*)(keys + (span.first + row) * a.token_stride + 2 * column) : Pack{};
        }
        UNROLLED (int w = 0; w < 4; w += 2) {
            UNROLLED (int i = 0; i < 4; ++i) {
                const unsigned *top = rows[2 * i].words + w, *bottom = rows[2 * i + 1].words + w;
                UNROLLED (int j = 0; j <= i; ++j) {
                    const unsigned *left = rows[2 * j].words + w, *right = rows[2 * j + 1].words + w;
                    lower[i][j].add_product<T>({top[0], bottom[0], top[1], bottom[1]}, {left[0], left[1], right[0], right[1]});
                }
            }
        }
    }
}

template <typename T, int DK, bool DELTA>
__global__ void __launch_bounds__(32 * WARPS, 3) recurrence_prepare(const __grid_constant__ Arguments a) {
    const Problem& p = a.problem;
    const Sequences all{p, a.offsets};
    if (blockIdx.x == 0) return reinterpret_cast<Planner*>(tile_memory)->plan(a.plan, all, a.cuts);
    const int warp = uniform(threadIdx.x / 32), item = (blockIdx.x - 1) * WARPS + warp;
    const int slot = item / p.v_heads, head = item % p.v_heads;
    if (slot >= p.slots) return;
    const Span span = all.span(slot);
    if (head == 0 && lane_index() == 0) a.plan[slot] = span;
    if (!span.count) return;
    if constexpr (!DELTA) {
        find_gates(a.gates[item], a, span, head);
    } else {
        Square& inverse = reinterpret_cast<Square*>(tile_memory)[warp];
        Gates& gates = reinterpret_cast<Gates*>(tile_memory + WARPS * sizeof(Square))[warp];
        Block16 lower[4][4] = {};
        find_gates(gates, a, span, head);
        multiply_keys<T, DK>(lower, a, span, head);
        __syncwarp();
        const float *row_sums = gates.sums + fragment_row(0), *column_sums = gates.sums + fragment_column(0);
        UNROLLED (int row = 0; row < 4; ++row) {
            UNROLLED (int column = 0; column <= row; ++column) {
                UNROLLED (int i = 0; i < 8; ++i) {
                    const float gap = row_sums[16 * row + i / 2 % 2 * 8] - column_sums[16 * column + column_step(i)];
                    lower[row][column][i] *= power_of_2(gap);
                }
            }
        }
        const unsigned lane = lane_index();
        const unsigned start = shared_address(&inverse) + lane % 16 * LINE + (lane / 16 ^ lane % 8) * 16;
        const auto put = [&](int row, int column, Pack pack) {
            store_matrices((start ^ column * 32) + row * 16 * LINE, pack.words);
        };
        invert_triangle(lower, gates.rates, [&](int row, int column, Block16& n) {
            put(row, column, as_left<T>([&](int i) { return n[i]; }));
            if (row != column) put(column, row, {});
        });
        publish_shared();
        __syncwarp();
        if (is_elected()) {
            store_bytes(a.inverses + i64(item) * (sizeof(Square) / sizeof(Pack)), &inverse, sizeof(Square));
            store_bytes(a.gates + item, &gates, sizeof(Gates));
            end_stores(), await_stores_read();
        }
    }
}
