"""Device code for the attention-like kernels.

All of them stream tiles past a resident one, and none keeps more than a diagonal strip of scores. Backward has two
passes, one with resident queries and one with resident keys, so no gradient is summed with atomics.
"""
