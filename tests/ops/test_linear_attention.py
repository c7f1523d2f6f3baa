"""The linear, slot, polynomial and log-linear attentions against their closed forms, and against each other."""

import pytest
import torch
import torch.nn.functional as F

import popcorn
from ops.recurrent import arguments_for, assert_same, function

SEQ = 13
T = torch.arange(SEQ)


def reference(name, *args, **kwargs):
    return popcorn.KERNELS[name](*args, **kwargs, backend="torch")


def drawn(name, **options):
    arguments = arguments_for(name, options, seq=SEQ)
    return arguments, [x for x in arguments.values() if torch.is_tensor(x)]


def scores(q, k):
    return torch.einsum("bthk,bjhk->bhtj", q, k)


def attend(weights, v):
    return torch.einsum("bhtj,bjhv->bthv", weights.tril(), v)


def decays(g):
    """[batch, heads, ..., t, j] for gates [batch, seq, heads, ...]."""
    sums = g.cumsum(1).movedim(1, -1)
    return (sums[..., :, None] - sums[..., None, :]).tril().exp()


@pytest.mark.parametrize("scale", [None, 0.3, 0.0])
@pytest.mark.parametrize("normalize", [True, False])
def test_linear_attn_is_a_masked_product(normalize, scale):
    arguments, (q, k, v) = drawn("linear_attn", normalize=normalize)
    weights = scores(q, k).tril() * (5**-0.5 if scale is None else scale)
    expected = attend(weights / (weights.sum(-1, keepdim=True) + 1e-10) if normalize else weights, v)
    assert_same(reference("linear_attn", q, k, v, normalize, scale), expected, arguments)


def test_linear_attn_keeps_the_sum_of_keys_in_front_of_its_memory():
    arguments, (q, k, v) = drawn("linear_attn")
    expected = torch.cat([k.sum(1)[..., None], torch.einsum("bthk,bthv->bhkv", k, v)], -1)
    assert_same(reference("linear_attn", q, k, v, output_final_state=True)[1], expected, arguments)


@pytest.mark.parametrize(
    ("name", "scalars", "factors"),
    [("retention", (), [31 / 32, 63 / 64]), ("lightning_attn", (1, 4), [1, torch.e**-3])],
)
def test_fixed_decays_are_powers_of_the_distance(name, scalars, factors):
    arguments, (q, k, v) = drawn(name)
    powers = torch.tensor(factors, dtype=torch.float64)[:, None, None] ** (T[:, None] - T).clamp_min(0)
    assert_same(reference(name, q, k, v, *scalars, 1.0), attend(scores(q, k) * powers, v), arguments)


def test_simple_gla_decays_by_the_gates_between_two_tokens():
    arguments, (q, k, v, g) = drawn("simple_gla")
    assert_same(reference("simple_gla", q, k, v, g, 1.0), attend(scores(q, k) * decays(g), v), arguments)


def test_gla_decays_each_key_channel_by_its_own_gates():
    arguments, (q, k, v, g) = drawn("gla")
    weights = torch.einsum("bthk,bjhk,bhktj->bhtj", q, k, decays(g))
    assert_same(reference("gla", q, k, v, g, 1.0), attend(weights, v), arguments)


def test_hgrn_is_gla_with_a_head_for_each_channel():
    arguments, (x, g) = drawn("hgrn")
    ones = torch.ones_like(x)[..., None]
    assert_same(reference("hgrn", x, g), reference("gla", ones, ones, x[..., None], g[..., None])[..., 0], arguments)


def through_slots(q, k, v, weights):
    """`weights` are those of token j in each slot at time t, [batch, heads, slots, t, j]."""
    shares = torch.einsum("bhmtj,bhtj->bhtm", weights, scores(q, k)).softmax(-1)
    return attend(torch.einsum("bhtm,bhmtj->bhtj", shares, weights), v)


def test_gsa_attends_over_decayed_slots_that_query_heads_share():
    arguments, (q, *shared) = drawn("gsa")
    k, v, s, g = (x.repeat_interleave(2, 2) for x in shared)
    expected = through_slots(q, k, v, (decays(g) * s.movedim(1, -1)[..., None, :]).tril())
    assert_same(reference("gsa", q, *shared, 1.0), expected, arguments)


@pytest.mark.parametrize("hazard", [None, "large", "shifted"])
def test_abc_attends_over_softmax_means_of_the_prefix(hazard):
    arguments = arguments_for("abc", {"softmax_scale": 1.0}, hazard, seq=SEQ)
    q, k, v, s = (arguments[name] for name in "qkvs")
    weights = s.movedim(1, -1)[..., None, :].where(T[:, None] >= T, -torch.inf).softmax(-1)
    assert_same(function("abc", "torch")(**arguments), through_slots(q, k, v, weights), arguments)


def test_abc_is_gsa_with_gates_from_the_running_normalizer():
    arguments, (q, k, v, s) = drawn("abc")
    z = s.logcumsumexp(1)
    g = torch.cat([z[:, :1], z[:, :-1]], 1) - z
    assert_same(reference("abc", q, k, v, s), reference("gsa", q, k, v, (s - z).exp(), g), arguments)


def test_the_polynomials_are_linear_attn_of_their_features():
    arguments, (q, k, v) = drawn("based")
    q2, k2 = (torch.einsum("bthi,bthj->bthij", x, x).flatten(-2) for x in (q, k))
    ones = torch.ones_like(q[..., :1])
    taylor = torch.cat([ones, q, q2 / 2], -1), torch.cat([ones, k, k2], -1)
    for name, options, features, eps in [
        ("based", {"softmax_scale": 1.0}, taylor, 1e-6),
        ("rebased", {"use_scale": False, "eps": 0.1}, (q2, k2), 0.1),
    ]:
        sums, totals = (reference("linear_attn", *features, x, False, 1.0) for x in (v, ones))
        assert_same(reference(name, q, k, v, **options), sums / (totals + eps), arguments)


def test_log_linear_attn_weights_a_pair_by_the_digits_of_its_xor():
    arguments, (q, k, v, g, scales) = drawn("log_linear_attn")
    levels = torch.tensor([[(t ^ j).bit_length() for j in range(SEQ)] for t in range(SEQ)])
    assert levels[6, :7].tolist() == [3, 3, 3, 3, 2, 2, 0]
    weights = torch.einsum("bthl,tjl->bhtj", scales, F.one_hot(levels, scales.shape[-1]).double())
    expected = attend(weights * decays(g) * scores(q, k), v)
    assert_same(reference("log_linear_attn", q, k, v, g, scales), expected, arguments)


def test_log_linear_attn_with_unit_scales_is_simple_gla():
    arguments, (q, k, v, g, scales) = drawn("log_linear_attn")
    o, state = reference("log_linear_attn", q, k, v, g, torch.ones_like(scales), output_final_state=True)
    assert state[:, 0].tolist() == [SEQ, SEQ]
    memory = state[:, 1:].unflatten(1, (2, 10, 5, 3)).sum(2)
    assert_same((o, memory), reference("simple_gla", q, k, v, g, 1.0, output_final_state=True), arguments)


@pytest.mark.parametrize("name", ["linear_attn", "gsa", "abc", "based", "rebased", "log_linear_attn"])
def test_a_packed_state_of_zeros_is_a_fresh_one(name):
    arguments, fn = arguments_for(name, {"output_final_state": True}, seq=SEQ), function(name, "torch")
    fresh = fn(**arguments)
    assert_same(fn(**arguments | {"initial_state": torch.zeros_like(fresh[1])}), fresh, arguments)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("lightning_attn", lambda a: {"layer_idx": 5, "num_layers": 4}, "layer_idx must lie between"),
        ("lightning_attn", lambda a: {"layer_idx": 0, "num_layers": 0}, "num_layers must be positive"),
        ("log_linear_attn", lambda a: {"level_scales": a["level_scales"][..., :4]}, "levels must be at least"),
        ("gsa", lambda a: {"q": a["q"][:, :, :3]}, "multiple of kv_heads"),
        ("linear_attn", lambda a: {"initial_state": torch.zeros(2, 2, 5, 3)}, "initial_state must have shape"),
    ],
)
def test_bad_arguments_are_named(name, change, message):
    arguments, _ = drawn(name)
    with pytest.raises(ValueError, match=message):
        reference(name, **arguments | change(arguments))
