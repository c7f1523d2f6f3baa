from first_party.without_gpu import run

OPS = ["cross_entropy", "softmax"]


def test_kernels_pass_in_the_interpreter():
    run("interpret", *OPS)


def test_kernels_compile_for_hopper():
    run("compile", *OPS)
