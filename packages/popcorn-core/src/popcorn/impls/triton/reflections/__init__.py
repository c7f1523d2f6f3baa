"""PaTH attention, in which every token reflects the keys before it.

`chunks` finds the scores within each chunk, carries its keys to its end and its queries to its start, and gives its
whole effect on a key as k ← k + k Δ. `tree` joins the chunks in pairs, level by level. Any two chunks meet at one
level, the keys in a left node and the queries in the right one, so both are carried to the point between those nodes.
That takes one product for each chunk and level, and leaves plain attention, with no reflection in its inner loops.
"""

from popcorn.impls.triton._backend import family
from popcorn.plugin import Rule

add = family(__name__)
add(
    "path_attn",
    "path_attn",
    Rule("holds a product of reflections in registers, so takes head_dim up to 128", lambda head_dim: head_dim <= 128),
    Rule(
        "finds each row's peak before it scales the scores, so needs a positive softmax_scale",
        lambda softmax_scale: softmax_scale is None or softmax_scale > 0,
    ),
    Rule("counts a sequence's tokens in 32 bits, so takes fewer than 2**30", lambda seq: seq < 2**30),
)
