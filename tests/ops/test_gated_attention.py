from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ops.agreement import assert_agree, normal
from popcorn import kernels

OPS = pytest.mark.parametrize("name", ["forgetting_attn", "wall_attn", "path_attn", "deltaformer"])
BACKENDS = pytest.mark.parametrize("backend", ["torch", "chunked"])
EXACT = {"atol": 1e-9, "rtol": 1e-9}


def inputs(name, seq, batch=1, decay=0.02):
    """Every tensor that has a sequence axis. The gates are weak, so that distant blocks matter."""
    many, few = (batch, seq, 4, 6), (batch, seq, 2, 6)
    q, k, v, w, channel_gates, gates, beta = normal(many, few, few, few, many, many[:3], few[:3])
    return {
        "forgetting_attn": [q, k, v, -decay * gates.abs()],
        "wall_attn": [q, k, v, -decay * channel_gates.abs(), -decay * gates.abs()],
        "path_attn": [q, k, v, F.normalize(w, dim=-1), 2.0 * (beta > 0) + 0.01 * -beta.tanh(), -decay * gates.abs()],
        "deltaformer": [w, k, v, beta.sigmoid()],
    }[name]


def assert_chunked_agrees(name, *tensors, **options):
    op = getattr(kernels, name)
    assert_agree(partial(op["chunked"], **options), partial(op.reference, **options), *tensors, **EXACT)


@OPS
@pytest.mark.parametrize(("batch", "seq"), [(2, 150), (1, 650), (2, 5), (1, 1), (2, 0), (0, 5)])
def test_chunked(name, batch, seq):
    assert_chunked_agrees(name, *inputs(name, seq, batch))


@pytest.mark.parametrize("name", ["wall_attn", "path_attn", "deltaformer"])
def test_chunked_without_the_last_tensor(name):
    assert_chunked_agrees(name, *inputs(name, 140)[:-1])


@pytest.mark.parametrize("window", [1, 30, 130])
def test_chunked_wall_with_window_and_sinks(window):
    assert_chunked_agrees("wall_attn", *inputs("wall_attn", 280), *normal((4,)), window_size=window, softmax_scale=0.2)


@OPS
@BACKENDS
def test_the_future_is_ignored(name, backend):
    run, tensors = partial(getattr(kernels, name), backend=backend), inputs(name, 150)
    assert_close(run(*(x[:, :135] for x in tensors)), run(*tensors)[:, :135])


def test_without_decay_or_reflection_they_are_attn():
    q, k, v, w, beta, g = inputs("path_attn", 11)
    plain, (sinks,) = kernels.attn.reference(q, k, v, causal=True), normal((4,))
    assert_close(kernels.forgetting_attn.reference(q, k, v, 0 * g), plain)
    assert_close(kernels.path_attn.reference(q, k, v, w, 0 * beta), plain)
    windowed = kernels.attn.reference(q, k, v, causal=True, window=3, sinks=sinks)
    assert_close(kernels.wall_attn.reference(q, k, v, 0 * q, sink_bias=sinks, window_size=3), windowed)


def test_path_scales_its_gate_and_the_others_do_not():
    q, k, v, w, beta, g = inputs("path_attn", 11, decay=1.0)
    forgetting = kernels.forgetting_attn.reference(q, k, v, g, softmax_scale=0.25)
    assert_close(kernels.path_attn.reference(q, k, v, w, 0 * beta, 4 * g, softmax_scale=0.25), forgetting)
    assert_close(kernels.wall_attn.reference(q, k, v, 0 * q, g, softmax_scale=0.25), forgetting)


def test_deltaformer_solves_its_recursion():
    def token_by_token(q, k, v, beta):
        u = v[:, :1]
        for i in range(1, q.shape[1]):
            held = kernels.attn.reference(q[:, i, None], k[:, :i], u)
            u = torch.cat([u, v[:, i, None] - beta[:, i, None, :, None] * held], 1)
        return kernels.attn.reference(q, k, u, causal=True)

    assert_agree(kernels.deltaformer.reference, token_by_token, *inputs("deltaformer", 12, batch=2))
