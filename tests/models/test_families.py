import functools

import pytest
import torch

import popcorn
from models.tiny import DEVICE, KINDS, assert_alike, build, calls, counts, greedy, pair, step, tokens
from popcorn._models.projections import project

# The calls in one training step of a model with two layers. Only the first norm has no add before it.
USUAL = {"rms_norm": 1, "add_rms_norm": 4, "rope": 2, "attn": 2, "linear_cross_entropy": 1}
RECURRENT = {"causal_conv1d": 1, "l2_norm": 2, "kda_gate": 1, "gated_delta_rule": 1, "rms_norm_gated": 1}
CALLS = {
    "llama": USUAL | {"swiglu": 2},
    "mistral": USUAL | {"swiglu": 2},
    "gemma2": USUAL | {"geglu": 2, "rms_norm": 5},
    "gemma3_text": USUAL | {"geglu": 2, "rms_norm": 9},
    "gpt_oss": USUAL | {"clamped_moe": 2},
    "qwen3_next": USUAL | RECURRENT | {"moe": 2, "swiglu": 2, "rms_norm": 3, "rope": 1, "attn": 1},
    "deepseek_v3": USUAL | {"moe": 1, "swiglu": 2, "rms_norm": 5},
    "olmo2": {"rms_norm": 9, "rotary_embedding": 4, "attn": 2, "swiglu": 2, "linear_cross_entropy": 1},
    "falcon_h1": {"rms_norm": 5, "rope": 2, "attn": 2, "swiglu": 2, "linear_cross_entropy": 1}
    | {"causal_conv1d": 2, "mamba2_scan": 2},
}
every_family = pytest.mark.parametrize("family", KINDS)
shared_pair = functools.cache(pair)


def trained(family, attention=None):
    return [model.train() for model in shared_pair(family, attention)]


def padded(side):
    mask = (torch.arange(11) >= torch.tensor([[0], [3]])).to(DEVICE)
    mask = mask if side == "left" else mask.flip(1)
    return {"attention_mask": mask.long(), "labels": tokens().masked_fill(~mask, -100)}


@every_family
def test_a_step_matches_and_goes_through_the_ops(family):
    model = build(family)
    expected = step(model)
    report = popcorn.patch(model)
    with calls() as seen:
        assert_alike(step(model), expected)
    assert counts(seen) == CALLS[family]
    assert not report.left
    assert {op for ops in report.replaced.values() for op in ops} == {*CALLS[family], "attn_varlen", "cross_entropy"}
    assert all(call["mask"] is None for call in seen["attn"])

    popcorn.unpatch(model)
    with calls() as seen:
        assert_alike(step(model), expected, tolerance=0 if DEVICE == "cpu" else 1e-5)
    assert not seen


@every_family
@pytest.mark.parametrize(("cache", "padding"), [("dynamic", 0), ("static", 0), ("static", 2)])
def test_greedy_tokens(family, cache, padding):
    stock, patched = shared_pair(family, None)
    options = {
        "cache_implementation": cache,
        "attention_mask": (torch.arange(6) >= torch.tensor([[0], [padding]])).long(),
    }
    with calls() as seen:
        got = greedy(patched, **options)
    expected = greedy(stock, **options)
    assert torch.equal(got["tokens"], expected["tokens"])
    assert_alike(got, expected)
    assert len(seen["attn"] + seen["attn_varlen"]) == 5 * CALLS[family]["attn"]
    assert len(seen["gated_delta_rule"]) == 5 * CALLS[family].get("gated_delta_rule", 0)


@every_family
def test_a_prompt_in_pieces(family):
    def run(model):
        cache, logits = {}, {}
        for n, piece in enumerate(tokens().split([2, 5, 1, 3], 1)):
            outputs = model.eval()(piece, use_cache=True, **cache)
            cache = {name: value for name, value in outputs.items() if name in ("cache", "past_key_values")}
            logits[n] = outputs.logits
        return logits

    stock, patched = shared_pair(family, None)
    with torch.no_grad():
        assert_alike(run(patched), run(stock))


@every_family
def test_autocast_keeps_every_dtype(family):
    def run(model):
        dtypes, modules = {}, [m for m in model.named_modules() if m[0].endswith(("norm", "mlp", "linear_attn"))]
        hooks = [m.register_forward_hook(lambda m, x, y, name=n: dtypes.update({name: y[0].dtype})) for n, m in modules]
        with torch.autocast(DEVICE, torch.bfloat16):
            model(tokens())
            for hook in hooks:
                hook.remove()
            outputs = model(tokens(), labels=tokens())
        outputs.loss.backward()
        return dtypes, {"loss": outputs.loss, "logits": outputs.logits}

    (expected_dtypes, expected), (dtypes, got) = map(run, trained(family))
    assert dtypes == expected_dtypes
    assert_alike(got, expected, tolerance=0.05)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "phi3"])
def test_bfloat16_is_as_close_to_float32_as_before(family):
    stock, patched = pair(family)
    truth = step(stock.bfloat16().float())
    errors = [
        torch.stack(
            [(x - truth[name]).norm() / truth[name].norm() for name, x in step(model.bfloat16()).items()]
        ).mean()
        for model in (stock, patched)
    ]
    assert errors[1] < 1.5 * errors[0]


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_next"])
def test_eager_attention(family):
    stock, patched = trained(family, "eager")
    for inputs in ({}, padded("right")):
        with calls() as seen:
            assert_alike(step(patched, **inputs), step(stock, **inputs))
        assert len(seen["attn"] + seen["attn_varlen"]) == CALLS[family]["attn"]
    assert_alike(step(patched, **padded("left")), step(stock, **padded("left")))


@pytest.mark.parametrize("inputs", [{}, {"attention_mask": torch.ones(2, 11, dtype=torch.long)}])
def test_a_window_needs_no_mask(inputs):
    stock, patched = trained("qwen2")
    with calls() as seen:
        assert_alike(step(patched, **inputs), step(stock, **inputs))
    assert [(call["causal"], call["window"], call["mask"]) for call in seen["attn"]] == [
        (True, 4, None),
        (True, None, None),
    ]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("falcon_h1", {"mamba_rms_norm": True, "mamba_norm_before_gate": False}),
        ("mamba2", {"use_bias": True}),  # through which leading pads reach the convolution
        ("deepseek_v3", {"rope_interleave": False, "q_lora_rank": None}),
        ("llama4_text", {"attention_chunk_size": 4}),
        ("llama4_text", {"floor_scale": 4}),
    ],
)
def test_settings_that_take_other_paths(family, changes):
    stock, patched = pair(family, **changes)
    for inputs in ({}, padded("left")):
        assert_alike(step(patched, **inputs), step(stock, **inputs))


def test_bidirectional_models_stay_so():
    stock, patched = pair("gemma3_text", use_bidirectional_attention=True)
    assert_alike(step(patched), step(stock))
    stock, patched = trained("llama")
    assert_alike(step(patched, is_causal=False), step(stock, is_causal=False))


@pytest.mark.parametrize(("family", "attention"), [("mistral", "sdpa"), ("gemma2", "eager"), ("phi3", "sdpa")])
def test_dropout_draws_the_same_numbers(family, attention):
    results = []
    for model in pair(family, attention, attention_dropout=0.3, resid_pdrop=0.2):
        torch.manual_seed(1)
        results.append(step(model))
    assert_alike(*results)


def test_packed_sequences_do_not_meet_in_a_gated_delta_layer():
    stock, patched = (model.model.layers[0].linear_attn for model in shared_pair("qwen3_next", None))
    x = torch.randn(1, 9, 32, device=DEVICE)
    apart = torch.cat([stock(piece) for piece in x.split([4, 5], 1)], 1)
    assert_alike(
        {"y": patched(x, cu_seq_lens_q=torch.tensor([0, 4, 9], dtype=torch.int32, device=DEVICE))}, {"y": apart}
    )


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("family", "changes"), [("llama", {"mlp_bias": True}), ("gemma2", {}), ("phi3", {})])
def test_a_large_gated_product_is_not_kept_for_backward(monkeypatch, family, changes, autocast):
    mlp, x = pair(family, **changes)[1].model.layers[0].mlp, torch.randn(2, 5, 32, device=DEVICE, requires_grad=True)

    def run(autocast=autocast):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            y = mlp(x).mul_(2)
        return dict(enumerate(torch.autograd.grad(y.square().sum(), [x, *mlp.parameters()])))

    def product_is_kept():
        op, kept = popcorn.KERNELS["geglu" if family == "gemma2" else "swiglu"], []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t), calls() as seen:
            mlp(x)
        product = op(**seen[op.__name__][0]).flatten()
        return any(torch.equal(t.flatten(), product) for t in kept)

    expected, exact = run(), run(autocast=False)
    assert product_is_kept()
    monkeypatch.setattr("popcorn._models.gating._LARGE", 0)
    assert not product_is_kept()
    if not autocast:
        assert_alike(run(), expected)
        return
    for index, got in run().items():  # it rounds in another order, and must stay as near to float32
        assert got.dtype == expected[index].dtype
        assert (got - exact[index]).norm() < 1.5 * (expected[index] - exact[index]).norm()


def test_a_large_gated_product_has_a_second_derivative(monkeypatch):
    mlp, x = pair()[1].model.layers[0].mlp, torch.randn(2, 5, 32, device=DEVICE, requires_grad=True)

    def run():
        first = torch.autograd.grad(mlp(x).square().sum(), [x, mlp.down_proj.weight], create_graph=True)
        return dict(enumerate(torch.autograd.grad(sum(g.square().sum() for g in first), [x, *mlp.parameters()])))

    expected = run()
    monkeypatch.setattr("popcorn._models.gating._LARGE", 0)
    assert_alike(run(), expected)


@pytest.mark.parametrize("small", [0, 2**24], ids=["apart", "joined"])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("bias", "frozen"), [(False, False), (True, False), (True, True)])
def test_projections_of_one_input_match_to_the_second_derivative(monkeypatch, small, autocast, bias, frozen):
    monkeypatch.setattr("popcorn._models.projections._SMALL", small)
    linears = torch.nn.ModuleList(torch.nn.Linear(32, n, bias, DEVICE) for n in (16, 8, 24)).requires_grad_(not frozen)
    x = torch.randn(2, 5, 32, device=DEVICE, requires_grad=True)
    leaves = [x] if frozen else [x, *linears.parameters()]

    def run(project):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            y = torch.cat(project(x, linears), -1)
        loss = y.float().sin().sum()
        first = torch.autograd.grad(loss, leaves, retain_graph=True)
        second = torch.autograd.grad(torch.autograd.grad(loss, x, create_graph=True)[0].square().sum(), leaves)
        return dict(enumerate([y, *first, *second]))

    expected = run(lambda x, linears: [linear(x) for linear in linears])
    assert_alike(run(project), expected, tolerance=0.02 if autocast else 1e-4)


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gemma3_text", "qwen3_5_text"])
def test_autocast_keeps_each_input_once_and_rotates_in_16_bits(family):
    def run(model):
        kept = {}
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda x: kept.setdefault(x.data_ptr(), x) is None or x, lambda x: x
        )
        with hooks, torch.autocast(DEVICE, torch.bfloat16):
            loss = model.model(tokens(), use_cache=False)[0].sin().sum()
        gradients = torch.autograd.grad(loss, list(model.model.parameters()))
        inputs = sum(x.dtype == torch.bfloat16 and x.shape in ((22, 32), (2, 11, 32)) for x in kept.values())
        return {0: torch.cat([x.flatten() for x in gradients])}, inputs

    stock, patched = trained(family)
    with calls() as seen, popcorn.kernels.rms_norm["torch"]:  # a GPU's norm keeps 16-bit inputs of the same shape
        (got, ours), (expected, theirs) = run(patched), run(stock)
    assert_alike(got, expected, tolerance=0.15)
    assert ours < theirs
    assert {call[name].dtype for call in seen["rope"] for name in ("q", "k", "cos")} == {torch.bfloat16}


def test_with_the_kernels_that_shipped_records_choose():
    with popcorn.config(skip_reports=False, measure=True):
        stock, patched = trained("qwen3_next")
        assert_alike(step(patched), step(stock))
        assert_alike(greedy(patched), greedy(stock))
