// What the parts of the grouped product share: its arguments, and the tiles that its work is cut into.
#pragma once
#include "grouped_ptx.cuh"
#include "hopper.cuh"
#include "packs.cuh"

struct Arguments {
    Operand a, b, result;  // the last describes `out`, or z where that is read
    int* offsets;        // where each group's rows start and end, and then the counter of tickets, which is 0
    const int* sources;  // the token of each row
    const Pack *tokens, *bias;
    Pack *out, *z, *h;
    const float* shares;  // of each row
    float* terms;         // of the shares' gradients, one for each row and strip of the width
    int groups;
    int width;  // of the result, along the instruction's fixed side
    int other;  // the depth of a product of rows, or the second width of a weight's gradient
    float alpha, limit;
};

constexpr int SPAN = 256;  // the most that a tile has along the instruction's variable side
constexpr int DEPTH = 64;  // of a step

struct Item {
    int group, start, size;  // the group, and its rows
    int column;              // counts tiles along the width
    int first, count;        // along the variable side; a count of 0 ends the block
};

inline int divide_up(int size, int by) { return (size + by - 1) / by; }

template <typename T> float read_number(const T* from) {
    if constexpr (SAME<T, float>) return *from;
    else return unpack<T>({{from->bits}})[0];
}

// The sum of the values of this lane and those below it.
inline int running_sum(int value) {
    UNROLLED (int by = 1; by < 32; by *= 2) {
        const int below = __shfl_up_sync(ALL_LANES, value, by);
        if (lane_index() >= by) value += below;
    }
    return value;
}

// Numbers the tiles group by group. A warp holds 32 groups at a time, and only moves on, as tickets only rise.
//
// A weight's gradient has the same tiles for every group, but their cost follows the group's size. Its groups are
// passed over twice, the large ones first, so that no long tile is left for the end.
template <bool OUTER> struct Tiles {
    static constexpr int UNIT = OUTER ? STRIP : 16;
    static constexpr int BAND = 12;  // the most tiles of the variable side that advance together, to share L2

    int base = -32, total = 0;
    int start, size, tiles, end;  // of this lane's group

    Item find(const Arguments& a, int columns, int ticket) {
        for (const int places = a.groups << OUTER; ticket >= total; total = __shfl_sync(ALL_LANES, end, 31)) {
            if ((base += 32) >= places) return {};
            const int place = base + lane_index(), group = place % a.groups;
            start = a.offsets[group], size = a.offsets[group + 1] - start;
            const bool is_due = !OUTER || (size / 2 > a.offsets[a.groups] / a.groups) == (place < a.groups);
            tiles = place < places && is_due ? divide_up(OUTER ? a.other : size, SPAN) * columns : 0;
            end = total + running_sum(tiles);
        }
        const int lane = __popc(__ballot_sync(ALL_LANES, end <= ticket));
        const int tile = ticket - __shfl_sync(ALL_LANES, end - tiles, lane);
        Item item{(base + lane) % a.groups, __shfl_sync(ALL_LANES, start, lane), __shfl_sync(ALL_LANES, size, lane)};

        const int length = OUTER ? a.other : item.size, spans = divide_up(length, SPAN);
        const int band = divide_up(spans, divide_up(spans, BAND)), top = tile / (band * columns) * band;
        const int height = min(spans - top, band), within = tile - top * columns, span = top + within % height;
        const int units = divide_up(length, UNIT), each = units / spans, longer = units % spans;
        item.column = within / height, item.first = (span * each + min(span, longer)) * UNIT;
        item.count = min((each + (span < longer)) * UNIT, length - item.first);
        return item;
    }
};
