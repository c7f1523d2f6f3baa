"""The RWKV references against `transformers`, their closed forms and gated linear attention."""

import pytest
import torch
import torch.nn.functional as F

from ops.recurrent import arguments_for, assert_same, function
from popcorn import kernels


def run(name, **sizes):
    arguments = arguments_for(name, **sizes)
    return function(name, "torch")(**arguments), arguments, [x for x in arguments.values() if torch.is_tensor(x)]


@pytest.mark.parametrize("hazard", [None, "no history"])
def test_rwkv4_matches_transformers(hazard):
    rwkv = pytest.importorskip("transformers.models.rwkv.modeling_rwkv")
    got, arguments, (w, u, k, v, state) = run("rwkv4", hazard=hazard, dtype=torch.float32, seq=13)
    o, last = rwkv.rwkv_linear_attention_cpu(w, u, k, v, state[:, :, 0].unbind(1))
    assert_same(got, (o, torch.stack(last, 1)[:, :, None]), arguments, 1e-5)


def test_rwkv4_is_a_softmax_over_the_past():
    (o, _), _, (w, u, k, v, _) = run("rwkv4", hazard="no history", seq=13)
    behind = (torch.arange(13)[:, None] - torch.arange(13))[..., None]
    logits = k[:, None] + torch.where(behind == 0, u, (1 - behind) * w.exp()).where(behind >= 0, -torch.inf)
    assert_same(o, (logits.softmax(2) * v[:, None]).sum(2), {"w": w, "u": u, "k": k, "v": v})


def test_rwkv4_chunked_splits_ties_of_the_maximum_as_the_reference_does():
    arguments = arguments_for("rwkv4", seq=9)
    with torch.no_grad():
        arguments["w"].zero_()
        arguments["state"][:, 2] = 1
        arguments["k"].copy_(-torch.arange(9)[:, None])  # falls as fast as the maximum does
    assert_same(function("rwkv4", "chunked")(**arguments), function("rwkv4", "torch")(**arguments), arguments)


def test_rwkv6_is_gla_read_one_step_late_plus_the_current_token():
    o, arguments, (r, k, v, w, u) = run("rwkv6", seq=13)
    past = F.pad(kernels.gla.reference(r[:, 1:], k[:, :-1], v[:, :-1], w[:, :-1]), (0, 0, 0, 0, 1, 0))
    assert_same(o, past + torch.einsum("bthk,hk,bthk,bthv->bthv", r, u, k, v) / 5**0.5, arguments)


def test_token_shift_is_the_negated_difference():
    y, arguments, (x,) = run("token_shift")
    assert_same(y, -x.diff(dim=1, prepend=torch.zeros_like(x[:, :1])), arguments)


def test_addcmul_of_a_token_shift_blends_with_the_previous_token():
    _, arguments, (x, _, *mixes) = run("rwkv7_addcmul")
    delta, previous = kernels.token_shift.reference(x), F.pad(x, (0, 0, 1, -1))
    assert_same(kernels.rwkv7_addcmul.reference(x, delta, *mixes), [x.lerp(previous, m) for m in mixes], arguments)
    assert kernels.rwkv7_addcmul.reference(x, delta, *mixes[:5])[5] is None


def test_channel_mixing_is_a_squared_relu_layer_on_the_blend():
    got, arguments, (x, x_prev, x_k, key_weight, value_weight) = run("rwkv7_channel_mixing", intermediate=7)
    blend = x.lerp(torch.cat([x_prev[:, None], x[:, :-1]], 1), x_k)
    assert_same(got, (F.linear(F.relu(F.linear(blend, key_weight.T)) ** 2, value_weight.T), x[:, -1]), arguments)


def test_gate_output_adds_the_bonus_of_each_head_before_the_gate():
    y, arguments, (o, r, k, r_k, v, g) = run("rwkv7_gate_output")
    assert_same(y, g * (o + torch.einsum("bthi,bthi,hi,bthj->bthj", r, k, r_k, v)), arguments)


def test_k_update_moves_from_k_towards_k_times_a():
    y, arguments, (k, a, ka) = run("rwkv7_k_update")
    assert_same(y, k.lerp(k * a, ka), arguments)
