// One row of each input, held in the shared memory of its team, so that two passes read device memory once.
#pragma once
#include "team.cuh"

// A thread touches only its own slots, so no barrier is needed. Of a row that is too wide it holds `held` packs at a
// time, and the second pass starts with those that the first one left.
template <typename T, int INPUTS, bool ALIGNED> class HeldRow {
public:
    Rows<T> inputs[INPUTS];

    HeldRow(const Team& team, i64 row, i64 rows, int width, int held)
        : team(team), row(row), rows(rows), columns(team.columns<T, ALIGNED>(row, width)), width(width), held(held),
          packs(row < rows ? unsigned(width - columns.first + columns.step - 1) / columns.step : 0) {}

    // Each calls visit(first column, a pack of each input) for all of this thread's packs.
    template <typename Visit> void first_pass(Visit visit) const {
        for (int start = packs > held ? (packs - 1) / held * held : 0; start >= 0; start -= held) {
            bring(start);
            read(start, visit);
        }
    }

    template <typename Visit> void second_pass(Visit visit) const {
        for (int start = 0; start < packs; start += held) {
            if (start) bring(start);
            read(start, visit);
        }
    }

private:
    const Team& team;
    const i64 row, rows;
    const Columns columns;
    const int width, held, packs;

    template <typename Visit> void each_held(int start, Visit visit) const {
        int count = min(held, packs - start), col = columns[start];
        _Pragma("unroll 2") for (int i = 0; i < count; ++i, col += columns.step) visit(i, col);
    }

    void bring(int start) const {
        UNROLLED (int k = 0; k < INPUTS; ++k) {
            fetch<ALIGNED>(inputs[k], row, rows, columns[0], width, [&](auto bring_pack) {
                each_held(start, [&](int i, int col) { bring_pack(team.slot(i * INPUTS + k), col); });
            });
        }
        end_copy_group();
        await_copies<0>();
    }

    template <typename Visit> void read(int start, Visit visit) const {
        each_held(start, [&](int i, int col) {
            Pack found[INPUTS];
            UNROLLED (int k = 0; k < INPUTS; ++k) found[k] = team.slot(i * INPUTS + k);
            visit(col, found);
        });
    }
};
