// Moving packs between a row and registers.
//
// A pack is named by its first column. Under ALIGNED every row starts on a 16-byte boundary and is a whole number of
// packs. Otherwise a pack may hang over either end of its row, and its first column may be negative.
#pragma once
#include "ptx.cuh"

template <typename T> using Values = Floats<PER_PACK<T>>;

template <typename T> Values<T> unpack(Pack pack) {
    Values<T> values;
    UNROLLED (int i = 0; i < 4; ++i) {
        unsigned word = pack.words[i];
        if constexpr (SAME<T, float>) {
            values[i] = __uint_as_float(word);
        } else if constexpr (SAME<T, bf16>) {
            values[2 * i] = __uint_as_float(word << 16);
            values[2 * i + 1] = __uint_as_float(word & 0xffff0000);
        } else {
            values[2 * i] = from_fp16(word);
            values[2 * i + 1] = from_fp16(word >> 16);
        }
    }
    return values;
}

template <typename T> Pack to_pack(Values<T> values) {
    Pack pack;
    UNROLLED (int i = 0; i < 4; ++i) {
        if constexpr (SAME<T, float>) pack.words[i] = __float_as_uint(values[i]);
        else pack.words[i] = round_pair<T>(values[2 * i], values[2 * i + 1]);
    }
    return pack;
}

// The N values from `first` on, padded with zeros.
template <int N, int M> Floats<N> slice(Floats<M> values, int first = 0) {
    Floats<N> part;
    UNROLLED (int j = 0; j < N; ++j) part[j] = first + j < M ? values[first + j] : 0;
    return part;
}

template <int N> float sum_of(Floats<N> a) {
    float sum = a[0];
    UNROLLED (int j = 1; j < N; ++j) sum += a[j];
    return sum;
}

template <int N> float dot(Floats<N> a, Floats<N> b) {
    float sum = a[0] * b[0];
    UNROLLED (int j = 1; j < N; ++j) sum += a[j] * b[j];
    return sum;
}

inline bool is_aligned(const void* pointer) { return i64(pointer) % sizeof(Pack) == 0; }
inline bool is_inside(int col, int width) { return unsigned(col) < unsigned(width); }
template <int N> bool is_whole(int col, int width) { return col >= 0 && col + N <= width; }

// How far a row's first pack starts before it. Packs are laid so that they are aligned in a contiguous tensor.
template <typename T, bool ALIGNED> int overhang(i64 row, i64 width) {
    return ALIGNED ? 0 : unsigned(row) * unsigned(width) % PER_PACK<T>;
}

// Puts `fill` in the columns that lie outside the row.
template <bool ALIGNED, int N> Floats<N> masked(Floats<N> values, int col, int width, float fill = 0) {
    if (!ALIGNED && !is_whole<N>(col, width)) {
        UNROLLED (int j = 0; j < N; ++j) values[j] = is_inside(col + j, width) ? values[j] : fill;
    }
    return values;
}

// One element at a time, with zeros outside the row.
template <typename T> Pack gather(const T* row, int col, int width) {
    Pack pack = {};
    UNROLLED (int j = 0; j < PER_PACK<T>; ++j) {
        if (!is_inside(col + j, width)) continue;
        if constexpr (SAME<T, float>) pack.words[j] = __float_as_uint(row[col + j]);
        else pack.words[j / 2] |= unsigned(row[col + j].bits) << j % 2 * 16;
    }
    return pack;
}

template <bool ALIGNED, typename T> Pack load(const T* row, int col, int width) {
    if (ALIGNED || (is_aligned(row + col) && is_whole<PER_PACK<T>>(col, width))) return *(const Pack*)(row + col);
    return gather(row, col, width);
}

template <bool ALIGNED, typename T> void store(T* row, int col, int width, Pack pack) {
    if (ALIGNED || (is_aligned(row + col) && is_whole<PER_PACK<T>>(col, width))) {
        *(Pack*)(row + col) = pack;
        return;
    }
    UNROLLED (int j = 0; j < PER_PACK<T>; ++j) {
        if (!is_inside(col + j, width)) continue;
        if constexpr (SAME<T, float>) row[col + j] = __uint_as_float(pack.words[j]);
        else row[col + j].bits = pack.words[j / 2] >> j % 2 * 16;
    }
}

template <typename T> struct Rows {
    const T* start;
    i64 stride;
};

// Brings packs of one row to shared memory by the next `await_copies`; their columns outside the row need `masked`.
// `each` calls its argument with the slot and the first column of each pack, of which `first` is one.
// Tensors start on a 16-byte boundary, so an aligned pack that begins before its row is still within the tensor. One
// that ends past the last row is not, and compute-sanitizer reports its copy even if that is told to stop short.
template <bool ALIGNED, typename T, typename Each>
void fetch(Rows<T> tensor, i64 index, i64 rows, int first, int width, Each each) {
    const T* row = tensor.start + index * tensor.stride;
    int readable = is_aligned(row + first) ? width + min((rows - 1 - index) * tensor.stride, i64(PER_PACK<T>)) : 0;
    each([&](Pack& slot, int col) {
        if (ALIGNED || col + PER_PACK<T> <= readable) start_copy(&slot, row + col);
        else slot = gather(row, col, width);
    });
}
