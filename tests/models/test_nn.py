import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaRotaryEmbedding, apply_rotary_pos_emb

import popcorn
from models.tiny import DEVICE, assert_alike, build, calls, counts
from popcorn import nn


@pytest.fixture(autouse=True)
def _on_the_device():
    with torch.device(DEVICE):
        yield


def loaded(module, twin):
    for weight in twin.parameters():
        torch.nn.init.normal_(weight)
    module.load_state_dict(twin.state_dict())
    return module, twin


def check(op, modules, ours, theirs=None, shape=(2, 5, 32)):
    """The results and gradients of `ours(module, x)` are those of `theirs(twin, x)`, and come from `op`."""
    x, found = torch.randn(shape, requires_grad=True), []
    with calls() as seen:
        for module, run in zip(modules, (ours, theirs or ours), strict=True):
            y = run(module, x)
            gradients = torch.autograd.grad(y.sin().sum(), [x, *module.parameters()])
            found.append(dict(enumerate([y, *gradients])))
    assert counts(seen) == {op: 1}
    assert_alike(*found)


def call(module, x):
    return module(x)


def test_norms():
    check("rms_norm", loaded(nn.RMSNorm(32, 0.1), torch.nn.RMSNorm(32, 0.1)), call)
    check("layer_norm", loaded(nn.LayerNorm(32), torch.nn.LayerNorm(32)), call)
    check("layer_norm", loaded(nn.LayerNorm(32, bias=False), torch.nn.LayerNorm(32, bias=False)), call)
    check(
        "add_rms_norm",
        loaded(nn.RMSNorm(32), torch.nn.RMSNorm(32, 1e-6)),
        lambda norm, x: torch.cat(norm(x, x.flip(0))),
        lambda norm, x: torch.cat([norm(x + x.flip(0)), x + x.flip(0)]),
    )
    check(
        "rms_norm_gated",
        loaded(nn.GatedRMSNorm(32), torch.nn.RMSNorm(32, 1e-6)),
        lambda norm, x: norm(x, x.flip(0)),
        lambda norm, x: norm(x) * F.silu(x.flip(0)),
    )


@pytest.mark.parametrize(("op", "name"), [("rms_norm", "RMSNorm"), ("layer_norm", "LayerNorm")])
def test_norms_without_a_weight(op, name):
    ours, theirs = (getattr(home, name)(32, 0.1, elementwise_affine=False) for home in (nn, torch.nn))
    check(op, loaded(ours, theirs), call)
    with pytest.raises(ValueError, match="must end in an axis of 32, got"):
        ours(torch.ones(2, 31))


def test_a_float32_residual_stays_so():
    assert [y.dtype for y in nn.RMSNorm(4)(torch.ones(4).bfloat16(), torch.ones(4))] == [torch.float32] * 2


@pytest.mark.parametrize(("family", "gate"), [("llama", "swiglu"), ("gemma2", "geglu")])
def test_gated_mlp(family, gate):
    mlp, twin = nn.GatedMLP(32, 48, gate), build(family).model.layers[0].mlp
    mlp.load_state_dict(twin.state_dict())
    check(gate, (mlp, twin), call)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_linear_cross_entropy(reduction):
    options, labels = {"ignore_index": 3, "label_smoothing": 0.1, "reduction": reduction}, torch.randint(7, (2, 5))
    modules = loaded(nn.LinearCrossEntropy(32, 7, True, softcap=4.0, **options), torch.nn.Linear(32, 7))
    check(
        "linear_cross_entropy",
        modules,
        lambda head, x: head(x, labels),
        lambda head, x: F.cross_entropy(4 * (head(x) / 4).tanh().mT, labels, **options),
    )
    x = torch.randn(3, 32)
    torch.testing.assert_close(modules[0](x), 4 * (modules[1](x) / 4).tanh())


def test_causal_conv1d():
    conv, twin = loaded(nn.CausalConv1d(32, 3, "silu"), torch.nn.Conv1d(32, 32, 3, groups=32, padding=2))
    check("causal_conv1d", (conv, twin), call, lambda conv, x: F.silu(conv(x.mT).mT[:, :5]))
    x = torch.randn(2, 5, 32)
    state = conv(x[:, :3], output_final_state=True)[1]
    torch.testing.assert_close(conv(x[:, 3:], state), conv(x)[:, 3:])


def test_rotary_embedding():
    def llama(rotary, x):
        cos, sin = rotary(x, torch.arange(3, 8)[None])
        return torch.cat(apply_rotary_pos_emb(x, x[:, :, :2], cos, sin, unsqueeze_dim=2), 2)

    rotary = nn.RotaryEmbedding(8, 8, device="meta").to_empty(device=DEVICE)
    assert not rotary.state_dict()
    modules = rotary, build().model.rotary_emb
    check("rope", modules, lambda rotary, x: torch.cat(rotary(x, x[:, :, :2], 3), 2), llama, (2, 5, 4, 8))


EXTENDED = {"factor": 8.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize("shape", [(2, 5), (1, 5), (5,)], ids=str)
@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **EXTENDED},
        {"rope_type": "yarn", **EXTENDED},
        {"type": "yarn", "beta_fast": 4.0, "beta_slow": 0.5, "truncate": False, "attention_factor": 1.5, **EXTENDED},
        {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.7, **EXTENDED},
        {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 0, "partial_rotary_factor": 1.0, **EXTENDED},
    ],
)
def test_rotary_embedding_at_any_positions_with_a_config_s_scaling(scaling, shape):
    config = LlamaConfig(head_dim=32, max_position_embeddings=512, rope_parameters={"rope_theta": 500.0, **scaling})
    x, positions = torch.randn(2, 5, 4, 32), torch.randint(512, shape)
    tables = LlamaRotaryEmbedding(config)(x, positions.view(-1, 5))
    got = nn.RotaryEmbedding(32, 512, scaling=config.rope_parameters)(x, x[:, :, :2], positions=positions)
    assert_alike(dict(enumerate(got)), dict(enumerate(apply_rotary_pos_emb(x, x[:, :, :2], *tables, unsqueeze_dim=2))))


def test_positions_for_each_token_add_no_graph_break():
    rotary, x, positions = nn.RotaryEmbedding(8, 16), torch.randn(2, 5, 4, 8), torch.randint(16, (2, 5))
    compiled = torch.compile(rotary, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x, x, positions=positions), rotary(x, x, positions=positions))


@pytest.mark.parametrize(
    ("positions", "message"), [([0, 8], "0 to 8.*raise max_positions"), ([-1, 0], "-1 to 0.*pads")]
)
def test_positions_outside_the_tables_are_refused(positions, message):
    with torch.device("cpu"), pytest.raises(ValueError, match=message):
        nn.RotaryEmbedding(2, 8)(*torch.ones(2, 1, 2, 1, 2), positions=torch.tensor(positions))


@pytest.mark.parametrize(
    "prepare",
    [
        lambda model: model.to_empty(device=DEVICE),
        lambda model: model.to_empty(device=DEVICE).bfloat16().float(),
        lambda model: model.load_state_dict({}, assign=True),
    ],
)
def test_rotary_tables_outlast_a_start_on_the_meta_device(prepare):
    model, x = torch.nn.Sequential(nn.RotaryEmbedding(8, 64, device="meta")), torch.randn(1, 64, 2, 8)
    prepare(model)
    torch.testing.assert_close(model[0](x, x), nn.RotaryEmbedding(8, 64)(x, x), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.RMSNorm((4, 4)), "RMSNorm: hidden must be the size of the last axis"),
        (lambda: nn.GatedMLP(4, 4, "silu"), "GatedMLP: unknown gate 'silu'"),
        (lambda: nn.RotaryEmbedding(3, 8), "head_dim must be even"),
        (lambda: nn.RotaryEmbedding(2, 8)(*torch.ones(2, 1, 3, 1, 2), 6), "positions 6 to 8"),
        (lambda: nn.RotaryEmbedding(2, 8)(*torch.ones(2, 1, 3, 1, 2), -1), "start must be at least 0, got -1"),
        (lambda: nn.RotaryEmbedding(2, 8)(*torch.ones(2, 3, 2)), r"q must have shape \[batch seq heads 2\]"),
        (lambda: nn.RotaryEmbedding(2, 8)(*torch.ones(2, 1, 3, 1, 4)), r"heads 2\], got \(1, 3, 1, 4\)"),
        (lambda: nn.RotaryEmbedding(2, 8)(*torch.ones(2, 1, 3, 1, 2), torch.arange(3)), "as positions="),
        (lambda: nn.RotaryEmbedding(2, 8)(*torch.ones(2, 1, 3, 1, 2), 1, torch.arange(3)), "both start=1 and"),
        (lambda: nn.RotaryEmbedding(2, 8)(*torch.ones(2, 1, 3, 1, 2), 0, torch.ones(3)), "got torch.float32"),
        (lambda: nn.RotaryEmbedding(2, 8, scaling={"rope_type": "dynamic"}), "unknown rope_type 'dynamic'"),
        (lambda: nn.RotaryEmbedding(2, 8, scaling={"factor": 2}), "default scaling: .*'factor'; it takes nothing else"),
        (lambda: nn.RotaryEmbedding(2, 8, scaling={"type": "linear", "factor": 0}), "factor must be a positive number"),
        (lambda: nn.RotaryEmbedding(2, 8, scaling={"partial_rotary_factor": 0.5}), "whole heads.* got 0.5"),
        (lambda: popcorn.patch(torch.nn.Linear(1, 1), skip=["softmax"]), "'softmax'; choose from .* swiglu"),
        (lambda: popcorn.add_family(torch.nn.Linear, like="t5"), "'t5'; choose from .* llama,"),
        (lambda: nn.LinearCrossEntropy(4, 4)(torch.ones(2, 3, 4), torch.ones(3, 2).long()), r"\(2, 3\), got \(3, 2\)"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def test_patch_passes_over_these_modules():
    report = popcorn.patch(torch.nn.Sequential(nn.RMSNorm(4), nn.GatedMLP(4, 4)))
    assert (report.replaced, report.left) == ({}, {})
