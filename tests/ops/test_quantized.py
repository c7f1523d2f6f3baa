from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers.integrations.bitnet import ActQuant, WeightQuant

from ops.agreement import assert_agree, normal, with_gradients
from popcorn import kernels
from popcorn._ops.quantized import quantize_matrix, quantize_rows

WIDTH = (12,)
X, GAIN, SHIFT, WEIGHT, BIAS = normal((2, 3, 12), WIDTH, WIDTH, (5, 12), (5,), dtype=torch.float32)


@pytest.fixture
def bitnet():
    """BitNet's product as `transformers` has it, without the compilation that it asks for."""
    with torch.compiler.set_stance("force_eager"):
        yield lambda h, weight, bias=None: F.linear(ActQuant.apply(h), WeightQuant.apply(weight), bias)


def test_bit_linear_matches_transformers(bitnet):
    def theirs(x, weight, bias=None, gain=None, shift=0):
        return bitnet(F.rms_norm(x, WIDTH, gain, 1e-6) + shift, weight, bias)

    assert_agree(kernels.bit_linear["torch"], theirs, X, WEIGHT)
    assert_agree(kernels.bit_linear["torch"], theirs, X, WEIGHT, BIAS, GAIN, SHIFT)


@pytest.mark.parametrize(("name", "norm"), [("rms_norm", F.rms_norm), ("layer_norm", F.layer_norm)])
def test_quantized_norm_layers_match_transformers(bitnet, name, norm):
    def theirs(x, gain, shift, weight, bias):
        return bitnet(norm(x, WIDTH, gain, eps=0.1) + shift, weight, bias)

    ours = partial(getattr(kernels, f"{name}_linear_quant")["torch"], eps=0.1)
    assert_agree(ours, theirs, X, GAIN, SHIFT, WEIGHT, BIAS)


def test_halves_go_to_the_even_level():
    assert quantize_rows(torch.tensor([127, 0.5, 1.5, -2.5])).tolist() == [127, 0, 2, -2]
    assert quantize_matrix(torch.tensor([[0.5, -0.5], [0.75, -2.25]])).tolist() == [[0, 0], [1, -1]]


def test_zeros_in_float16_leave_only_the_bias():
    y, *gradients = with_gradients(kernels.bit_linear["torch"], 0 * X.half(), 0 * WEIGHT.half(), BIAS.half())
    assert_close(y, BIAS.half().expand(2, 3, 5))
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_int8_int2_matmul_is_exact_beyond_float32():
    rng = torch.Generator().manual_seed(0)
    a = torch.randint(-128, 128, (3, 140_001), generator=rng, dtype=torch.int8)
    b = torch.randint(-1, 2, (140_001, 2), generator=rng, dtype=torch.int8)
    a[0], b[:, 0] = 127, 1
    with torch.autocast("cpu"):
        y = kernels.int8_int2_matmul(a, b, backend="torch")
    assert_close(y, a.int() @ b.int())
    assert y[0, 0] == 127 * 140_001 > 2**24


def test_bad_input():
    with pytest.raises(TypeError, match="int8_int2_matmul: a must have dtype int8"):
        kernels.int8_int2_matmul(WEIGHT, WEIGHT.T.to(torch.int8))
    with pytest.raises(ValueError, match=r"bit_linear: norm_bias must have shape .* hidden = 12"):
        kernels.bit_linear(X, WEIGHT, norm_bias=BIAS)
    with pytest.raises(ValueError, match="bit_linear: hidden must be positive"):
        kernels.bit_linear(X[..., :0], WEIGHT[:, :0])
