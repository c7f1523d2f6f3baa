// Grouped matrix products. Each block stays on its multiprocessor, and takes tiles from a queue.
//
// The instruction has 64 rows and any multiple of 8 columns. So a product of rows with weights is taken transposed, and
// a group's rows are cut into equal tiles that waste at most 15 in all. A weight's gradient (OUTER) sums over the rows.
//
// In the first warp group, one warp finds tiles and up to three load them. Each of the other two groups owns 64 of the
// width. It only rounds its sums at the end of a tile, and stores them while the tensor cores run the next.
#include "grouped_epilogues.cuh"

// With GATHERS, the rows come from `tokens`. INPUT_FIRST weights are [groups, depth, width].
template <typename T, int KIND, bool CLAMPED, bool INPUT_FIRST, bool GATHERS> struct Product {
    using Finish = Epilogue<T, KIND, CLAMPED>;
    static constexpr bool OUTER = KIND >= OUTER_TRANSPOSED;
    static constexpr int STAGES = 4, WARPS = 8, LOADERS = GATHERS ? 3 : 1;
    // Two blocks take neighbours along the width, and each loads half of the other operand for both, unless that is
    // gathered. On an H100 this makes large products up to 14% faster.
    static constexpr int CLUSTER = GATHERS && !OUTER ? 1 : 2;
    static constexpr int BOX = OUTER ? STRIP : 32;  // of the variable side, in one copy

    Tile<64, DEPTH> left[STAGES][2];
    Tile<OUTER ? DEPTH : SPAN, OUTER ? SPAN : DEPTH> right[STAGES];
    Pack staged[2][SPAN / 2][8];
    Pack sources[2][SPAN / 4];  // the tokens of an item's first rows
    Pack sent[4];               // tickets from the cluster's first block, which is at most three ahead
    Inbox inboxes[4];
    Item items[2];
    Ring<STAGES> ring;
    Ring<2> item_ring;
    Barrier wanted;  // a tile is claimed late, so that the blocks end together

    void open() {
        ring.open(1 + 32 * LOADERS * GATHERS, CLUSTER * WARPS), item_ring.open(1, LOADERS + WARPS), wanted.open(1);
        UNROLLED (int i = 0; i < 4; ++i) inboxes[i].open();
    }

    static int count_steps(const Arguments& a, const Item& item) {
        return max(divide_up(OUTER ? item.size : a.other, DEPTH), 1);
    }

    void schedule(const Arguments& a) {
        Tiles<OUTER> tiles;
        int* tickets = a.offsets + a.groups + 1;
        const int columns = divide_up(a.width, (Finish::HALVES ? 64 : 128) * CLUSTER);
        const int rank = blockIdx.x % CLUSTER, clusters = gridDim.x / CLUSTER;
        for (int taken = 0, ticket = blockIdx.x / CLUSTER;; ++taken) {
            Item item = tiles.find(a, columns, ticket);
            item.column = item.column * CLUSTER + rank;
            Barrier& barrier = item_ring.reserve(taken);
            if constexpr (GATHERS) {
                const int first = item.start + (OUTER ? 0 : item.first), count = OUTER ? item.size : item.count;
                UNROLLED (int i = 0; i < (OUTER ? DEPTH : SPAN); i += 32) {
                    const int row = i + lane_index();
                    ((int*)sources[taken % 2])[row] = count ? a.sources[first + min(row, count - 1)] : 0;
                }
            }
            if (!lane_index()) items[taken % 2] = item;
            barrier.arrive_as_warp();
            // Each tile draws one ticket, and whoever draws the last leaves the counter ready for the next kernel.
            if (!item.count && ticket - clusters == tiles.total - 1 && taken && !rank && !lane_index()) *tickets = 0;
            if (!item.count) return;
            wanted.await(taken);
            if (rank) {
                if (!lane_index()) inboxes[taken % 4].expect(sizeof(Pack));
                inboxes[taken % 4].await(taken / 4);
                ticket = sent[taken % 4].words[0];
            } else {
                ticket = clusters + uniform(lane_index() ? 0 : atomicAdd(tickets, 1));
                if (CLUSTER > 1 && !lane_index()) inboxes[taken % 4].send(1, sent + taken % 4, {{unsigned(ticket)}});
            }
        }
    }

    // Calls visit(item, its first rows' tokens, its steps, the steps before it).
    template <typename Visit> void each_item(const Arguments& a, Visit visit) {
        for (unsigned taken = 0, used = 0;; item_ring.release(taken++)) {
            item_ring.await(taken);
            const Item& item = items[taken % 2];
            if (!item.count) return;
            const int steps = count_steps(a, item);
            visit(item, sources[taken % 2], steps, used);
            used += steps;
        }
    }

    void copy_step(const Arguments& a, const Item& item, int stage, int depth, Barrier& barrier) {
        const int boxes = GATHERS && !OUTER ? 0 : divide_up(item.count, BOX);
        barrier.expect((GATHERS && OUTER ? 0 : sizeof(left[0])) + boxes * BOX * LINE);
        UNROLLED (int half = 0; half < 2; ++half) {
            char* to = left[stage][half].strips[0];
            const int strip = 2 * item.column + half;
            if constexpr (OUTER) {
                const HeadRows rows = a.a.rows(0, item.start, item.size, 0);
                if (!GATHERS) load_box(to, a.a.box(rows, depth, 64 * strip), barrier);
            } else if constexpr (INPUT_FIRST) {
                load_box(to, a.a.box(a.a.rows(item.group, 0, a.other, 0), depth, 64 * strip), barrier);
            } else if constexpr (Finish::HALVES) {
                UNROLLED (int i = 0; i < 2; ++i) {
                    const HeadRows rows = a.a.rows(item.group, i * a.width, a.width, 0);
                    load_box(to + i * 32 * LINE, a.a.box(rows, 32 * strip, depth), barrier);
                }
            } else {
                load_box(to, a.a.box(a.a.rows(item.group, 0, a.width, 0), 64 * strip, depth), barrier);
            }
        }
        const HeadRows rows = a.b.rows(0, item.start, item.size, 0);
        UNROLLED (int n = 0; n < SPAN / BOX; n += CLUSTER) {
            const int i = n + blockIdx.x % CLUSTER, along = item.first + i * BOX;
            const Box box = OUTER ? a.b.box(rows, depth, along) : a.b.box(rows, along, depth);
            char* to = (char*)&right[stage] + i * BOX * LINE;
            if (i < boxes) CLUSTER > 1 ? load_box_for_pair(to, box, barrier) : load_box(to, box, barrier);
        }
    }

    // Waits for a free stage. The last warp, which gathers least, has the copy engine fill its part.
    Barrier& start_step(const Arguments& a, const Item item, int step, int steps, unsigned used, int warp) {
        const bool copies = warp == LOADERS - 1;
        if (copies && step == max(steps - 6, 0)) wanted.arrive_as_warp();
        Barrier& barrier = ring.reserve(used);
        if (copies && is_elected()) copy_step(a, item, used % STAGES, step * DEPTH, barrier);
        return barrier;
    }

    // Eight lanes copy a row's line, and take four rows in turn. So a warp has every nth run of 16 rows.
    void gather_rows(const Arguments& a, const Item& item, const Pack* tokens, int steps, unsigned used, int warp) {
        constexpr int APART = 16 * LOADERS, RUNS = (SPAN + APART - 1) / APART;
        const unsigned lane = lane_index(), packs = a.other / 8, first = 16 * warp + lane / 8 * 4;
        const int count = item.count - 16 * warp;
        unsigned starts[RUNS][4];
        UNROLLED (int run = 0; run < RUNS; ++run) {
            const Pack four = tokens[min(first + run * APART, SPAN - 4u) / 4];
            UNROLLED (int i = 0; i < 4; ++i) starts[run][i] = four.words[i] * packs;
        }
        _Pragma("unroll 1") for (int step = 0; step < steps; ++step, ++used) {
            const unsigned pack = 8 * step + lane % 8;
            const Pack* from = a.tokens + min(pack, packs - 1);
            const unsigned to = shared_address(&right[used % STAGES]) + first * LINE + (lane % 8 ^ first % 8) * 16;
            Barrier& barrier = start_step(a, item, step, steps, used, warp);
            UNROLLED (int run = 0; run < RUNS; ++run) {
                const bool is_wanted = run * APART < count;
                UNROLLED (int i = 0; i < 4; ++i) {
                    load_pack((to ^ i * 16) + (run * APART + i) * LINE, from, starts[run][i], pack < packs, is_wanted);
                }
            }
            barrier.arrive_after_floats();
        }
    }

    // Sixteen lanes copy a row's two lines. The tokens of a warp's rows are read a step ahead, one by each lane.
    void gather_columns(const Arguments& a, const Item item, const int* tokens, int steps, unsigned used, int warp) {
        constexpr int ROWS = 24;  // of which the last warp has 16
        const unsigned lane = lane_index(), packs = a.width / 8, pack = 16 * item.column + lane % 16;
        const int first = ROWS * warp + lane / 16, own = min(ROWS * warp + int(lane), DEPTH - 1);
        const Pack* from = a.tokens + min(pack, packs - 1);
        unsigned token = tokens[own];
        _Pragma("unroll 1") for (int step = 0; step < steps; ++step, ++used) {
            unsigned starts[ROWS / 2];
            UNROLLED (int i = 0; i < ROWS / 2; ++i) {
                starts[i] = __shfl_sync(ALL_LANES, token * packs, 2 * i + lane / 16);
            }
            if (const int next = (step + 1) * DEPTH + own; next < item.size) token = a.sources[item.start + next];
            const int count = pack < packs ? item.size - step * DEPTH - first : 0;
            const unsigned to =
                shared_address(&left[used % STAGES][lane / 8 % 2]) + first * LINE + (lane % 8 ^ lane / 16) * 16;
            Barrier& barrier = start_step(a, item, step, steps, used, warp);
            UNROLLED (int row = 0; row < ROWS; row += 2) {
                const bool is_wanted = row < DEPTH - 2 * ROWS || warp < 2;
                load_pack((to ^ row % 8 * 16) + row * LINE, from, starts[row / 2], row < count, is_wanted);
            }
            barrier.arrive_after_floats();
        }
    }

    void load(const Arguments& a, const int warp) {
        each_item(a, [&](const Item& item, Pack* tokens, int steps, unsigned used) {
            if constexpr (GATHERS && OUTER) {
                gather_columns(a, item, (int*)tokens, steps, used, warp);
            } else if constexpr (GATHERS) {
                gather_rows(a, item, tokens, steps, used, warp);
            } else {
                _Pragma("unroll 1") for (int i = 0; i < steps; ++i) start_step(a, item, i, steps, used + i, warp);
            }
        });
        end_copy_group(), await_copies<0>();
    }

    // Starts a step's products, with the narrowest instruction that covers `count` columns.
    template <int LEAST, int MOST>
    void multiply(float (&sums)[SPAN / 2], int count, int stage, int half, bool adds, int depth) {
        if constexpr (LEAST == MOST) {
            const auto& a = left[stage][half];
            const auto& b = right[stage];
            // In a cluster, an address has the block's rank from bit 24 on, which would change the strips' distance.
            const unsigned rank = OUTER ? shared_address(this) >> 24 << 20 : 0;
            const auto slice = [&](int i) {
                const unsigned from_a = a.descriptor() + (OUTER || INPUT_FIRST ? a.down(i) : a.across(i));
                const unsigned from_b = b.descriptor() - rank + (OUTER ? b.down(i) : b.across(i));
                partial_product<T, MOST, OUTER || INPUT_FIRST, OUTER>(sums, from_a, from_b, adds || i);
            };
            if (!OUTER || depth > 48) begin_products(), slice(0), slice(1), slice(2), slice(3), end_products();
            else if (depth > 32) begin_products(), slice(0), slice(1), slice(2), end_products();
            else if (depth > 16) begin_products(), slice(0), slice(1), end_products();
            else begin_products(), slice(0), end_products();
        } else {
            constexpr int UNIT = Tiles<OUTER>::UNIT, MIDDLE = (LEAST + MOST) / 2 / UNIT * UNIT;
            if (count <= MIDDLE) multiply<LEAST, MIDDLE>(sums, count, stage, half, adds, depth);
            else multiply<MIDDLE + UNIT, MOST>(sums, count, stage, half, adds, depth);
        }
    }

    void consume(const Arguments& a, const int warp) {
        const int half = warp / 4;
        float sums[SPAN / 2], bias[2] = {};
        unsigned held[SPAN / 8];  // the second half of the last tile, for which shared memory has no room
        Finish finish;

        const auto hold = [&](const float* from) {
            UNROLLED (int i = 0; i < SPAN / 8; ++i) {
                const auto biased = [&](float sum) { return Finish::BIASED ? sum + bias[i % 2] : sum; };
                held[i] = round_pair<T>(biased(from[2 * i]), biased(from[2 * i + 1]));
            }
        };
        const auto stage_held = [&] {
            if (Finish::COPIED) await_stores_read();
            meet(1 + half, GROUP);
            if constexpr (KIND == OUTER_DIRECT) {
                write_fragment((char*)staged[half][warp % 4 * 16], 64 * LINE, held);
            } else {
                const unsigned lane = lane_index(), pack = (warp % 4 * 2 + lane / 8 % 2) ^ lane % 8;
                const unsigned to = shared_address(&staged[half][lane / 16 * 8 + lane % 8][pack]);
                UNROLLED (int i = 0; i < SPAN / 32; ++i) store_transposed(to + 16 * i * LINE, held + 4 * i);
            }
        };
        // The first turn's loads must have been started.
        const auto finish_until = [&](int stop) {
            _Pragma("unroll 1") while (finish.line < stop) {
                if (finish.line == SPAN / 2) stage_held();
                if (Finish::COPIED) publish_shared();
                if (finish.line % (SPAN / 2) == 0) meet(1 + half, GROUP);
                finish.take(a, staged[half], warp % 4);
                if (finish.line >= stop) break;
                finish.fetch(a);
            }
        };
        const auto release = [&](unsigned use) {
            if constexpr (CLUSTER > 1) arrive_at_pair(ring.empty[use % STAGES]);
            else ring.release(use);
        };

        each_item(a, [&](const Item& item, Pack*, int steps, unsigned used) {
            const int count = item.count, size = item.size;
            if constexpr (Finish::BIASED) {
                UNROLLED (int i = 0; i < 2; ++i) {
                    const int at = min(128 * item.column + 16 * warp + fragment_row(2 * i), a.width - 1);
                    bias[i] = read_number((const T*)a.bias + i64(item.group) * a.width + at);
                }
            }
            // The last tile's lines are spread evenly over the steps, with the two groups half a turn apart.
            const int pace = divide_up(finish.count << 8, steps);
            const int lag = Finish::COPIED ? 0 : (half + (KIND == GATE_GRADIENT)) * Finish::LINES / 2;
            _Pragma("unroll 1") for (int step = 0; step < steps; ++step, ++used) {
                const int stop = step + 1 < steps ? min(((step + 1) * pace >> 8) - lag, finish.count) : finish.count;
                ring.await(used);
                // Loads from an earlier step would hold this one up, as ptxas awaits them at the barrier.
                if (finish.line < stop) finish.fetch(a);
                multiply<Tiles<OUTER>::UNIT, SPAN>(sums, count, used % STAGES, half, step, size - step * DEPTH);
                finish_until(stop);
                await_products<0>(sums), release(used);
            }
            hold(sums), stage_held(), hold(sums + SPAN / 4);
            finish.begin(a, item, half, warp % 4);
        });
        finish.fetch(a), finish_until(finish.count);
        if (Finish::COPIED) await_stores_read();
    }
};

template <typename T, int KIND, bool CLAMPED, bool INPUT_FIRST, bool GATHERS>
__global__ void __launch_bounds__(3 * GROUP, 1) grouped_product(const __grid_constant__ Arguments a) {
    using Block = Product<T, KIND, CLAMPED, INPUT_FIRST, GATHERS>;
    static_assert(sizeof(Block) <= 227 * 1024);
    constexpr int LOADING = !GATHERS ? 40 : KIND == GATE ? 72 : 56;  // registers; a block has 504 for three threads
    Block& block = *reinterpret_cast<Block*>(tile_memory);
    if (threadIdx.x == 0) block.open(), publish_shared();
    Block::CLUSTER > 1 ? meet_pair() : __syncthreads();
    await_previous_kernel(), let_next_kernel_start();
    const int warp = uniform(threadIdx.x / 32);
    if (warp < 4) {
        shrink_registers<LOADING>();
        if (warp == 3) block.schedule(a);
        else if (warp < Block::LOADERS) block.load(a, warp);
        if (Block::CLUSTER > 1) meet_pair();  // a block must outlast what the other sends it
    } else {
        grow_registers<(504 - LOADING) / 2>();
        block.consume(a, warp - 4);
        if (Block::CLUSTER > 1) meet_pair();
    }
}
