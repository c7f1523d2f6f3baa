from first_party.without_gpu import run

OPS = ["add_rms_norm", "layer_norm", "rms_norm"]


def test_kernels_pass_in_the_interpreter():
    run("interpret", *OPS)


def test_kernels_compile_for_hopper():
    run("compile", *OPS)
