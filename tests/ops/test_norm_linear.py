from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ops.agreement import assert_agree, normal
from popcorn import kernels

ROWS, WIDTH = (6, 12), (12,)
PARAMETERS = WIDTH, WIDTH, (5, 12), (5,)
EPS = 0.01

NORMS = {
    "rms_norm": lambda x, weight, bias: F.rms_norm(x, WIDTH, weight, EPS) + bias,
    "layer_norm": lambda x, weight, bias: F.layer_norm(x, WIDTH, weight, bias, EPS),
    "group_norm": lambda x, weight, bias: F.group_norm(x, 3, weight, bias, EPS),
}


@pytest.mark.parametrize(("name", "options"), [("rms_norm", {}), ("layer_norm", {}), ("group_norm", {"num_groups": 3})])
def test_a_norm_and_a_linear_layer_match_pytorch(name, options):
    def theirs(x, weight, bias, *layer):
        return F.linear(NORMS[name](x, weight, bias), *layer)

    ours = partial(getattr(kernels, f"{name}_linear")["torch"], eps=EPS, **options)
    assert_agree(ours, theirs, *normal(ROWS, *PARAMETERS))


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
def test_the_gate_comes_between_the_norm_and_the_layer(name):
    def theirs(x, g, weight, bias, *layer):
        return F.linear(NORMS[name](x, weight, bias) * F.silu(g), *layer)

    ours = partial(getattr(kernels, f"{name}_swish_linear")["torch"], eps=EPS)
    assert_agree(ours, theirs, *normal(ROWS, ROWS, *PARAMETERS))


def test_an_absent_bias_is_zero():
    x, gain, bias, weight, linear_bias = normal(ROWS, *PARAMETERS)
    op = kernels.layer_norm_linear["torch"]
    assert_close(op(x, gain, None, weight), op(x, gain, 0 * bias, weight, 0 * linear_bias))


def test_float32_parameters_leave_the_result_in_the_dtype_of_x():
    x, *parameters = normal(ROWS, *PARAMETERS, dtype=torch.float32)
    assert kernels.rms_norm_linear(x.bfloat16(), *parameters, backend="torch").dtype == torch.bfloat16


def test_bad_input():
    x, gain, bias, weight, _ = normal(ROWS, *PARAMETERS)
    with pytest.raises(ValueError, match=r"rms_norm_linear: linear_weight must have shape .* hidden = 12"):
        kernels.rms_norm_linear(x, gain, bias, weight.T)
    with pytest.raises(ValueError, match="group_norm_linear: num_groups must divide hidden"):
        kernels.group_norm_linear(x, gain, bias, weight, num_groups=5)
