"""Linear recurrences over a key_dim × value_dim state in Triton, with or without a decay and the delta rule.

    S′ = Diag(e^(g_t)) S_(t−1)        y_t = v_t − S′ᵀ k_t        S_t = S′ + β_t · k_t y_tᵀ        o_t = c · S_tᵀ q_t

Without the delta rule y is v and β is 1. Take a chunk of tokens with first state S. Let Q̃ and K̃ be its queries and
keys decayed from its start, K̂ its keys decayed to its end, and P and L the products c · q_t·k_j (j ≤ t) and
k_t·k_j (j < t) decayed from j to t. With β as a diagonal matrix,

    N = −L (I + β L)⁻¹        Y = (I + N β) (V − K̃ S)        O = c · Q̃ S + P β Y        S ← e^(Σg) S + K̂ᵀ β Y

`_scores` finds P and N for all chunks at once, `_carry` takes S and its gradient from chunk to chunk, and `_gradients`
finds the rest for all chunks at once. `_steps` goes token by token, for decoding.
"""
