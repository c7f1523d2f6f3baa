#include "piece.cuh"

inline float sigmoid(float x) { return fast_inverse(1 + fast_exp(-x)); }

template <typename T, bool ALIGNED, int PACKS>
__global__ void swiglu_forward(const T* a, const T* b, T* y, i64 width, i64 a_stride, i64 b_stride, int pieces) {
    Piece<T, ALIGNED, PACKS> piece(width, pieces);
    auto gates = piece.read(a, a_stride), ups = piece.read(b, b_stride);
    piece.each_pack([&](int i, int col) {
        Values<T> gate = gates[i], up = ups[i];
        UNROLLED (int j = 0; j < PER_PACK<T>; ++j) up[j] *= gate[j] * sigmoid(gate[j]);
        piece.write(y, width, col, up);
    });
}

// A gradient that nobody needs has a null pointer.
template <typename T, bool ALIGNED, int PACKS>
__global__ void swiglu_backward(
    const T* a, const T* b, const T* dy, T* da, T* db, i64 width, i64 a_stride, i64 b_stride, i64 dy_stride, int pieces
) {
    Piece<T, ALIGNED, PACKS> piece(width, pieces);
    typename decltype(piece)::Loaded gates = piece.read(a, a_stride), upstreams = piece.read(dy, dy_stride), ups = {};
    if (da) ups = piece.read(b, b_stride);
    piece.each_pack([&](int i, int col) {
        Values<T> gate = gates[i], up = ups[i], upstream = upstreams[i], dgate, dup;
        UNROLLED (int j = 0; j < PER_PACK<T>; ++j) {
            float open = sigmoid(gate[j]);
            dgate[j] = upstream[j] * up[j] * (open * (1 + gate[j] * (1 - open)));
            dup[j] = upstream[j] * (gate[j] * open);
        }
        if (da) piece.write(da, width, col, dgate);
        if (db) piece.write(db, width, col, dup);
    });
}
