from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP

from ops.agreement import as_function, assert_agree, normal, with_gradients
from popcorn import kernels

addmm, matmul = kernels.addmm["torch"], kernels.matmul["torch"]
hadamard_transform = kernels.hadamard_transform["torch"]


def test_addmm():
    ours = partial(addmm, alpha=0.5, beta=-3)
    assert_agree(ours, lambda x, a, b: 0.5 * a @ b - 3 * x, *normal((4, 5), (4, 7), (7, 5)))


def test_addmm_does_not_read_x_at_beta_zero():
    x = torch.full((4, 5), torch.nan, dtype=torch.float64)
    assert_agree(partial(addmm, beta=0), lambda x, a, b: a @ b, x, *normal((4, 7), (7, 5)))


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        ("", lambda z: z),
        ("relu", lambda z: z.where(z > 0, 0)),
        ("leaky_relu", lambda z: z.where(z > 0, 0.01 * z)),
        ("sigmoid", torch.sigmoid),
        ("tanh", torch.tanh),
    ],
)
def test_matmul_with_a_row_at_the_kink(activation, function):
    a, b = normal((4, 7), (7, 5))
    a[0] = 0
    assert_agree(partial(matmul, activation=activation), lambda a, b: function(a @ b), a, b)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_embedding_sums_the_gradients_of_repeated_indices(dtype):
    indices = torch.tensor([[0, 5, 5], [2, 5, 0]])
    ours = partial(kernels.embedding["torch"], indices=indices.to(dtype))
    assert_agree(ours, partial(F.embedding, indices), *normal((6, 4)))
    assert_agree(ours, lambda weight: F.one_hot(indices).double() @ weight, *normal((6, 4)))


@pytest.mark.parametrize("width", [1, 2, 32])
def test_hadamard_transform_is_in_sylvester_order(width):
    signs = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(width)] for i in range(width)])
    assert_agree(partial(hadamard_transform, scale=0.3), lambda x: 0.3 * x @ signs.double(), *normal((2, 3, width)))


def test_scaled_hadamard_transform_is_its_own_inverse():
    (x,) = normal((1024,))
    assert_close(hadamard_transform(hadamard_transform(x, 1 / 32), 1 / 32), x)


def test_swiglu_linear():
    tensors = normal((2, 3, 7), (2, 3, 7), (5, 7), (5,))
    assert_agree(kernels.swiglu_linear["torch"], lambda x, y, *layer: F.linear(F.silu(x) * y, *layer), *tensors)


MLP = (2, 3, 8), (12, 8), (12, 8), (8, 12)


def test_swiglu_mlp_matches_llama():
    module = LlamaMLP(LlamaConfig(hidden_size=8, intermediate_size=12, num_attention_heads=1))
    theirs = as_function(module, "gate_proj.weight", "up_proj.weight", "down_proj.weight")
    assert_agree(kernels.swiglu_mlp["torch"], theirs, *normal(*MLP))


@pytest.mark.parametrize("autocast", [False, True])
def test_swiglu_mlp_leaves_its_result_in_float32(autocast):
    with torch.autocast("cpu", enabled=autocast):
        y, *gradients = with_gradients(kernels.swiglu_mlp["torch"], *normal(*MLP, dtype=torch.bfloat16))
    assert y.dtype == torch.float32
    assert {gradient.dtype for gradient in gradients} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("name", "shapes", "message"),
    [
        ("addmm", [(5,), (4, 7), (7, 5)], "x must have shape .* .2 axes."),
        ("matmul", [(4, 7), (6, 5)], "b must have shape .* inner = 7"),
        ("hadamard_transform", [(2, 12)], "hidden must be a power of two, got hidden=12"),
        ("hadamard_transform", [(2, 0)], "hidden must be a power of two"),
        ("swiglu_linear", [(3, 7), (3, 7), (7, 5)], "weight must have shape .* hidden = 7"),
        ("swiglu_mlp", [*MLP[:3], (12, 8)], "down_weight must have shape"),
        ("embedding", [(6, 4), (2, 3)], "indices must have dtype int64 or int32"),
    ],
)
def test_bad_input(name, shapes, message):
    with pytest.raises((TypeError, ValueError), match=f"{name}: {message}"):
        getattr(kernels, name)(*normal(*shapes), backend="torch")
