// A team's rows, one after another, with the next few already on their way to shared memory.
#pragma once
#include "team.cuh"

// A thread has the same columns of all its rows, so it can keep their weights and sums in registers. Where rows are
// not aligned, that takes a number of teams whose rows together are a whole number of packs.
// A thread touches only its own slots, so no barrier is needed.
template <typename T, int INPUTS, bool ALIGNED, int WIDTH, int PACKS, int STAGES> class RowStream {
public:
    static constexpr int SLOTS = STAGES * INPUTS * PACKS;
    Rows<T> inputs[INPUTS];
    i64 row;

    RowStream(const Team& team, i64 rows)
        : row(team.first_row()), team(team), columns(team.columns<T, ALIGNED>(row, WIDTH)), rows(rows) {}

    void start() const {
        _Pragma("unroll 1") for (int ahead = 0; ahead < STAGES; ++ahead) {
            bring(ahead, row + ahead * team.teams_in_grid());
        }
    }

    // For a grid with a team for every row. Without a loop, the compiler keeps far less in registers.
    template <typename Visit> void only_row(Visit visit) {
        await_copies<0>();
        visit();
    }

    // All the teams of a block take the same number of turns, as they share its barrier.
    template <typename Visit> void each_row(Visit visit) {
        do {
            await_copies<STAGES - 1>();
            visit();
            bring(stage, row + STAGES * team.teams_in_grid());
            stage = stage + 1 == STAGES ? 0 : stage + 1;
            row += team.teams_in_grid();
        } while (row - team.index < rows);
    }

    // Each calls visit(i, first column) for this thread's packs: always, or unless the row is past the last.
    template <typename Visit> void each_column(Visit visit) const {
        UNROLLED (int i = 0; i < PACKS; ++i) {
            if (columns[i] < WIDTH) visit(i, columns[i]);
        }
    }

    template <typename Visit> void each_pack(Visit visit) const {
        if (row < rows) each_column(visit);
    }

    Pack& slot(int input, int i) const { return slot(stage, input, i); }
    Values<T> read(int input, int i) const { return masked<ALIGNED>(unpack<T>(slot(input, i)), columns[i], WIDTH); }

private:
    const Team& team;
    const Columns columns;
    const i64 rows;
    int stage = 0;

    Pack& slot(int at, int input, int i) const { return team.slot((at * INPUTS + input) * PACKS + i); }

    void bring(int at, i64 next) const {
        if (next < rows) {
            UNROLLED (int k = 0; k < INPUTS; ++k) {
                fetch<ALIGNED>(inputs[k], next, rows, columns[0], WIDTH, [&](auto bring_pack) {
                    each_column([&](int i, int col) { bring_pack(slot(at, k, i), col); });
                });
            }
        }
        end_copy_group();
    }
};
