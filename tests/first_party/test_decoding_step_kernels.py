from first_party.without_gpu import run

OPS = ["rms_norm_projections", "rms_norm_glu", "linear_add", "moe:decoding", "rope_cache_update"]
OPS += ["causal_conv1d_update", "gated_delta_rule_update", "sample"]
ONE_ROW = [
    "rms_norm_projections@rows=1,hidden=1100,out_features=9,second_features=6,third_features=3,"
    "bias+norm_weight+second_bias+second_weight+third_bias+third_weight+weight+x=fp32",
    "rms_norm_glu@rows=1,hidden=72,out_features=7,gate_weight+norm_weight+up_weight+x=fp16,gate=geglu",
    "linear_add@rows=1,hidden=72,out_features=7,residual+weight+x=fp32",
]
GATED = (
    "gated_delta_rule_update@batch=2,heads=1,v_heads=2,key_dim=8,value_dim=20,"
    "beta+g+gate+k+norm_weight+q+v=fp16,state=fp32,prefetch=true"
)
# Several blocks in a row, and more tokens wanted than a block has lanes.
LONG_ROWS = [f"sample@rows=2,vocab=20000,logits=fp16,noise=fp32,top_k={k},top_p=0.31" for k in (300, 9000)]


def test_kernels_pass_in_the_interpreter():
    run("interpret", *OPS, *ONE_ROW, GATED, *LONG_ROWS)


def test_kernels_compile_for_hopper():
    run("compile", *OPS, *ONE_ROW, GATED)
