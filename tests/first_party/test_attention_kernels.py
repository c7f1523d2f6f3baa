from first_party.without_gpu import run

NSA = "q+k+v+g_cmp+g_slc+g_swa=fp16, grad"
# Each has several tiles and a ragged last one. The windows end within a tile, and nsa drops blocks from two words.
LONG = [
    "wall_attn@batch=1, seq=200, q_heads=2, kv_heads=1, head_dim=24, window_size=150, "
    "q+k+v=fp16, g+g_scalar+sink_bias=fp32, grad",
    "forgetting_attn@batch=1, seq=150, q_heads=2, kv_heads=1, head_dim=16, q+k+v+g=fp16, grad",
    "deltaformer@batch=1, seq=200, heads=2, head_dim=24, q+k+v+beta=fp16, grad",
    "nsa_compression@batch=1, seq=220, kv_seq=70, block_size=3, q_heads=3, kv_heads=1, head_dim=24, value_dim=8, "
    "q+k+v=fp16, grad",
    f"nsa@batch=1, seq=140, q_heads=3, kv_heads=1, head_dim=16, block_size=4, block_count=5, window_size=40, {NSA}",
]


def test_kernels_pass_in_the_interpreter():
    run("interpret", "deltaformer", "nsa", "nsa_compression", "wall_attn", *LONG)


def test_kernels_compile_for_hopper():
    wall, _, deltaformer, _, nsa = LONG
    run("compile", wall, deltaformer, nsa)  # the narrow head of the second meets a fault of ptxas
