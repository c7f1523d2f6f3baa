import pytest
import torch
import torch.nn.functional as F

from popcorn import kernels

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")


def noise(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape) + len(shape)))


def test_fused_products_are_their_parts():
    x, gain, a, b, bias = noise(3, 8), noise(8), noise(5, 8), noise(5, 8).flip(0), noise(5)
    h = F.rms_norm(x, [8], gain + 1, 0.1)
    first, second, third = kernels.rms_norm_projections(x, gain, a, b, second_bias=bias, eps=0.1, offset=1.0)
    torch.testing.assert_close((first, second, third), (h @ a.T, h @ b.T + bias, None))
    gated = kernels.rms_norm_glu(x, gain, a, b, "geglu", 0.1, 1.0)
    torch.testing.assert_close(gated, F.gelu(h @ a.T, approximate="tanh") * (h @ b.T))
    torch.testing.assert_close(kernels.linear_add(x, a, gated, bias), gated + x @ a.T + bias)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_cache_is_a_ring_of_rotated_keys(compiled):
    q, k, v, angles = noise(2, 4, 8), noise(2, 2, 8), noise(2, 2, 8).flip(1), noise(2, 4).repeat(1, 2)
    caches, update = noise(2, 2, 3, 2, 8), lambda *args: kernels.rope_cache_update(*args)
    keys, values, expected = caches[0].clone(), caches[1].clone(), caches.clone()
    run = torch.compile(update, backend="aot_eager", fullgraph=True) if compiled else update
    got = run(q, k, v, keys, values, torch.tensor([4, -1]), angles.cos(), angles.sin())
    turned = kernels.rope(q[:, :, None], k[:, :, None], angles.cos()[:, None], angles.sin()[:, None])
    expected[:, [0, 1], [1, 2]] = torch.stack([turned[1][:, :, 0], v])
    torch.testing.assert_close((got, keys, values), (turned[0][:, :, 0], *expected))


def test_attention_token_by_token_gives_a_window_of_the_cache_size():
    q, k, v, caches = noise(2, 6, 4, 8), noise(2, 6, 2, 8), noise(2, 6, 2, 8).flip(1), noise(2, 2, 4, 2, 8) * torch.nan
    options = {"softcap": 2.0, "sinks": noise(4)}
    ys = [kernels.attn_update(q[:, t], k[:, t], v[:, t], *caches, torch.tensor([t, t]), **options) for t in range(6)]
    torch.testing.assert_close(torch.stack(ys, 1), kernels.attn(q, k, v, True, window=4, **options))


def test_updates_token_by_token_give_the_whole_sequence():
    x, weight, window = noise(2, 6, 12), noise(12, 4), torch.zeros(2, 12, 4, dtype=torch.float64)
    ys = [kernels.causal_conv1d_update(token, window, weight, None, "silu") for token in x.unbind(1)]
    torch.testing.assert_close(torch.stack(ys, 1), kernels.causal_conv1d(x, weight, None, "silu"))
    torch.testing.assert_close(window, x[:, -4:].mT)

    q, k, v, a, b = noise(2, 6, 1, 4), noise(2, 6, 1, 4).flip(1), noise(2, 6, 2, 3), noise(2, 6, 2), -noise(2, 6, 2)
    state, rates, shift = torch.zeros(2, 2, 4, 3, dtype=torch.float64), noise(2), noise(2).flip(0)
    tokens = zip(*(y.unbind(1) for y in (q, k, v, a, b)), strict=True)
    ys = [kernels.gated_delta_rule_update(*token, state, None, True, rates, shift) for token in tokens]
    gates = -rates.exp() * F.softplus(a + shift), b.sigmoid()
    whole = kernels.gated_delta_rule(kernels.l2_norm(q), kernels.l2_norm(k), v, *gates, output_final_state=True)
    torch.testing.assert_close((torch.stack(ys, 1), state), whole)

    first, gate, gain = [y[:, 0] for y in (q, k, v, a, b)], v[:, 1], noise(3)
    gated = kernels.gated_delta_rule_update(*first, 0 * state, None, True, rates, shift, None, gate, gain, 0.1)
    torch.testing.assert_close(gated, F.rms_norm(ys[0], [3], gain, 0.1) * F.silu(gate))


def test_a_row_that_is_not_active_keeps_its_state():
    window, before = noise(2, 5, 4), noise(2, 5, 4)
    kernels.causal_conv1d_update(noise(2, 5), window, noise(5, 4), active=torch.tensor([False, True]))
    assert [torch.equal(*pair) for pair in zip(window, before, strict=True)] == [True, False]


@pytest.mark.parametrize("seed", range(6))
def test_sample_draws_what_transformers_and_multinomial_do(seed):
    processors = pytest.importorskip("transformers.generation.logits_process")
    temperature, top_k, top_p, min_p = (0.7, 1.3)[seed % 2], (50, 5, 90)[seed % 3], (0.9, 0.4)[seed > 2], 0.02 * seed
    logits = scores = 2 * noise(200 + seed, 80).float()
    for warper, value in zip(("Temperature", "TopK", "TopP", "MinP"), (temperature, top_k, top_p, min_p), strict=True):
        scores = getattr(processors, f"{warper}LogitsWarper")(value)(None, scores)
    expected = torch.multinomial(scores.softmax(-1), 1, generator=torch.Generator().manual_seed(seed))[:, 0]
    waits = torch.empty_like(logits).exponential_(generator=torch.Generator().manual_seed(seed))
    assert torch.equal(kernels.sample(logits, waits, temperature, top_k, top_p, min_p), expected)


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(("device", "backend"), [("cpu", "torch"), pytest.param("cuda", "popcorn", marks=needs_gpu)])
def test_sampled_tokens_have_the_filtered_distribution(device, backend):
    draws = 20000
    logits = torch.tensor([0.05, 0.3, 0.1, 0.4, 0.15], device=device).log().expand(draws, -1).contiguous()
    waits = torch.empty_like(logits).exponential_(generator=torch.Generator(device).manual_seed(0))
    tokens = kernels.sample(logits, waits, top_k=4, top_p=0.8, backend=backend)
    counts, expected = tokens.bincount(minlength=5).cpu(), draws * torch.tensor([0.3, 0.4, 0.15]) / 0.85
    assert counts[[0, 2]].tolist() == [0, 0]
    assert ((counts[[1, 3, 4]] - expected).square() / expected).sum() < 13.8  # χ² with 2 degrees of freedom, at 0.1%


def test_a_row_with_no_distribution_gives_no_token():
    logits = torch.tensor([[0, torch.nan], [torch.inf, 0], [-torch.inf, -torch.inf], [-torch.inf, 0]])
    assert kernels.sample(logits, torch.ones(4, 2)).tolist() == [-1, -1, -1, 1]
