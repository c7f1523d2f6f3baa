"""Scans along the sequence with one number of state for each channel."""

from popcorn.impls.triton._backend import family

add = family(__name__)
add("chunk_global_cumsum", "cumsum")
add("chunk_local_cumsum", "cumsum")
add("hgrn", "hgrn")
add("rwkv4", "rwkv4")
