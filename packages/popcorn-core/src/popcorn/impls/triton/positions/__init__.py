"""Rotary embeddings."""

from popcorn.impls.triton._backend import family

add = family(__name__)
add("llama4_rope", "rotary")
add("qwen2vl_mrope", "rotary")
add("rope", "rotary")
add("rotary_embedding", "rotary")
