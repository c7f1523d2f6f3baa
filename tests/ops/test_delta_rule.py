"""The references of the delta rules and their relatives, against `transformers` and against each other."""

import inspect
import types

import pytest
import torch
import torch.nn.functional as F

from ops.delta_rule_inputs import arguments, assert_near, results
from popcorn import KERNELS


def run(name, given, **changes):
    """The reference, on those of the arguments that it has."""
    reference = KERNELS[name].reference
    return reference(**{k: x for k, x in (given | changes).items() if k in inspect.signature(reference).parameters})


def model_code(name):
    return pytest.importorskip(f"transformers.models.{name}.modeling_{name}")


@pytest.mark.parametrize(
    ("name", "model", "function"),
    [
        ("gated_delta_rule", "qwen3_next", "torch_recurrent_gated_delta_rule"),
        ("gated_delta_rule", "qwen3_next", "torch_chunk_gated_delta_rule"),
        ("kda", "kimi_linear", "recurrent_kimi_delta_attention"),
        ("kda", "kimi_linear", "chunk_kimi_delta_attention"),
    ],
)
def test_matches_transformers(name, model, function):
    plain = inspect.unwrap(getattr(model_code(model), function))  # the wrapper would pick a GPU library

    def theirs(q, k, v, g, beta, initial_state, **_):
        q, k = q.repeat_interleave(2, 2), k.repeat_interleave(2, 2)
        return plain(q, k, v, g, beta, initial_state=initial_state, output_final_state=True)

    given = arguments(name, dtype=torch.float32, seq=70)
    assert_near(results(KERNELS[name].reference, given), results(theirs, given), 2e-5)


def test_kda_gate_matches_transformers():
    config = types.SimpleNamespace(linear_head_dim=6, linear_num_heads=2, hidden_size=12)
    gate = model_code("kimi_linear").KimiLinearForgetGate(config)
    given = arguments("kda_gate", state=False, dtype=torch.float32) | {"dt_bias": torch.linspace(-3, 25, 12)}
    gate.f_a_proj = gate.f_b_proj = torch.nn.Identity()
    gate.A_log.data, gate.dt_bias.data = given["A_log"].view(1, 1, 2, 1), given["dt_bias"]
    torch.testing.assert_close(run("kda_gate", given), gate(given["g"].flatten(2)))


@pytest.mark.parametrize("lower_bound", [None, -5.0, 0.0])
@pytest.mark.parametrize("chunk_size", [1, 4, 50])
def test_kda_gate_cumsum_restarts_in_each_chunk(chunk_size, lower_bound):
    given = arguments("kda_gate", state=False, dtype=torch.float32) | {"lower_bound": lower_bound}
    bias = torch.linspace(-1, 1, 12)
    sums = [y.cumsum(1) for y in run("kda_gate", given, dt_bias=bias).split(chunk_size, 1)]
    found = run("kda_gate_cumsum", given, dt_bias=bias.view(2, 6), chunk_size=chunk_size, scale=0.5)
    torch.testing.assert_close(found, 0.5 * torch.cat(sums, 1))


def test_special_cases_of_the_gated_delta_rule():
    given = arguments("gated_delta_rule", v_heads=2)
    q, k, v, g, beta = (given[name] for name in ("q", "k", "v", "g", "beta"))
    gated, ungated = run("gated_delta_rule", given), run("gated_delta_rule", given, g=torch.zeros_like(g))
    channels, beta = g[..., None].expand_as(k), beta[..., None]
    assert_near(run("gated_delta_product", given), gated)
    assert_near(run("kda", given, g=channels), gated)
    assert_near(run("comba", given, p=channels.exp() * k), gated)
    assert_near(run("delta_rule", given), ungated)
    assert_near(run("iplr_delta_rule", given, a=k, b=-beta * k, v=beta * v), ungated)
    scale = q.shape[-1] ** -0.5
    assert_near(run("rwkv7", given, r=q, w=0 * k, a=k, b=-beta * k, v=beta * v, softmax_scale=scale), ungated)


def test_kda_is_a_rank_one_transition():
    given = arguments("kda", v_heads=2) | {"softmax_scale": 0.3}
    k, g, beta = given["k"], given["g"], given["beta"][..., None]
    found = run("rwkv7", given, r=given["q"], w=g, a=g.exp() * k, b=-beta * k, v=beta * given["v"])
    assert_near(found, run("kda", given))


def test_delta_product_is_several_tokens_of_the_gated_delta_rule():
    given = arguments("gated_delta_product")
    g = torch.zeros_like(given["beta"])
    g[:, ::3] = given["g"]
    o, state = run("gated_delta_rule", given, q=given["q"].repeat_interleave(3, 1), g=g)
    assert_near(run("gated_delta_product", given), (o[:, 2::3], state))


def test_oja_rule_is_kda_transposed():
    given = arguments("gated_oja_rule", v_heads=2) | {"softmax_scale": 1.0}
    o, state = run("gated_oja_rule", given)
    swapped = {"q": given["v"], "k": given["v"], "v": given["k"], "g": given["gv"]}
    _, transposed = run("kda", given | swapped, initial_state=given["initial_state"].mT)
    assert_near((state, o[:, -1]), (transposed.mT, (transposed @ given["q"][:, -1, ..., None])[..., 0]))


def test_mesa_net_is_ridge_regression():
    given = arguments("mesa_net", state=False)
    k, v, g = (given[name][0, :, 0] for name in ("k", "v", "g"))
    weight = (given["beta"][0, :, 0] * (g.sum() - g.cumsum(0)).exp()).sqrt()[:, None]
    inputs = torch.cat([weight * k, given["lamb"][0].sqrt().diag()])
    fit = torch.linalg.lstsq(inputs, F.pad(weight * v, (0, 0, 0, 6))).solution
    assert_near([run("mesa_net", given)[0, -1, 0]], [given["q"][0, -1, 0] @ fit])


def test_mesa_net_decode_continues_mesa_net():
    given = arguments("mesa_net", seq=1)
    o, state = run("mesa_net", given)
    token = {name: given[name][:, 0] for name in ("q", "k", "v", "g", "beta")}
    prev_h_kk, prev_h_kv = given["initial_state"].chunk(2, -1)
    found, *statistics = run("mesa_net_decode", given | token, prev_h_kk=prev_h_kk, prev_h_kv=prev_h_kv)
    assert_near(statistics, state.chunk(2, -1))
    assert_near([found], [o[:, 0]], 5e-3)  # the iteration stalls at a residual of about √δ


def test_ttt_takes_a_gradient_step_on_each_block():
    given = arguments("ttt", seq=3)
    k, v, w, b = (given[name] for name in "kvwb")
    state = given["initial_state"].clone().requires_grad_()
    x = torch.einsum("bthk,bhkv->bthv", k, state[:, :, :-1]) + state[:, None, :, -1]
    loss = (w * F.layer_norm(x, [6], eps=1e-6) + b - (v - k)).square().sum() / 2
    stepped = state - given["eta"][:, -1, :, None, None] * torch.autograd.grad(loss, state)[0]
    assert_near([run("ttt", given)[1]], [stepped])


def test_ttt_rejects_partial_blocks():
    for backend in ("torch", "chunked"):
        with pytest.raises(ValueError, match="must divide seq"):
            KERNELS["ttt"](**arguments("ttt", seq=10), backend=backend)
        with pytest.raises(ValueError, match=r"cu_seqlens must .* multiples of mini_batch_size"):
            KERNELS["ttt"](**arguments("ttt", [0, 4, 9]), backend=backend)
