// Stands in for `streaming_ptx.cuh`.
#pragma once
#include "warp_ptx.cuh"

inline Pack read_in_passing(const void* from) { return read_once(from); }
