"""The convolution and the Mamba scans against PyTorch, `transformers` and each other."""

import inspect

import pytest
import torch
import torch.nn.functional as F

from ops.recurrent import arguments_for, assert_same, function
from popcorn import kernels

STATEFUL = {"initial_state": True, "output_final_state": True}


def from_transformers(model, name):
    """The PyTorch code, without the wrapper that prefers an installed kernel."""
    module = pytest.importorskip(f"transformers.models.{model}.modeling_{model}")
    if not hasattr(module, name):
        pytest.skip(f"this version of transformers has no {name}")
    return inspect.unwrap(getattr(module, name))


@pytest.mark.parametrize("kernel_size", [1, 4, 9])
@pytest.mark.parametrize("options", [{"bias": True}, {"activation": None}])
def test_causal_conv1d_is_a_padded_depthwise_convolution(kernel_size, options):
    a = arguments_for("causal_conv1d", options, seq=7, kernel_size=kernel_size)
    y = F.conv1d(F.pad(a["x"].mT, (kernel_size - 1, 0)), a["weight"][:, None], a["bias"], groups=5).mT
    assert_same(function("causal_conv1d", "torch")(**a), F.silu(y) if a["activation"] else y, a)


def test_causal_conv1d_matches_transformers():
    a = arguments_for("causal_conv1d", {"bias": True}, seq=7)
    expected = from_transformers("mamba", "causal_conv1d_fn")(a["x"].mT, a["weight"], a["bias"], "silu").mT
    assert_same(function("causal_conv1d", "torch")(**a), expected, a)


@torch.no_grad()
def test_the_step_matches_transformers_and_leaves_its_state_alone():
    a = arguments_for("causal_conv1d_step", {"bias": True})
    before, updated = a["state"].clone(), a["state"].mT.clone()
    expected = from_transformers("mamba", "causal_conv1d_update")(
        a["x"][..., None], updated, a["weight"], a["bias"], "silu"
    )
    torch.testing.assert_close(function("causal_conv1d_step", "torch")(**a), (expected[..., 0], updated.mT))
    assert torch.equal(a["state"], before)


def test_steps_continue_a_convolution():
    a = arguments_for("causal_conv1d", {"bias": True, **STATEFUL}, seq=6)
    state, outputs = a["initial_state"], []
    for x in a["x"].unbind(1):
        y, state = kernels.causal_conv1d_step(x, state, a["weight"], a["bias"], "silu", backend="torch")
        outputs.append(y)
    assert_same((torch.stack(outputs, 1), state), function("causal_conv1d", "torch")(**a), a)


@pytest.mark.parametrize("options", [{}, {"D": False, "z": False, "delta_bias": False, "delta_softplus": False}])
def test_selective_scan_matches_transformers(options):
    a = arguments_for("selective_scan", {"output_final_state": True, **options}, dtype=torch.float32, seq=13)
    x, delta, B, C, z = (a[name] if a[name] is None else a[name].mT for name in ("x", "delta", "B", "C", "z"))
    y, state = from_transformers("mamba", "mamba_selective_scan")(
        x, delta, a["A"], B, C, a["D"], z, a["delta_bias"], a["delta_softplus"], return_last_state=True
    )
    assert_same(function("selective_scan", "torch")(**a), (y.mT, state), a, 1e-5)


@pytest.mark.parametrize("options", [{}, {"D": False, "dt_bias": False, "dt_softplus": False}])
def test_mamba2_scan_matches_transformers(options):
    a = arguments_for("mamba2_scan", STATEFUL | options, dtype=torch.float32, seq=13, heads=4)
    expected = from_transformers("mamba2", "mamba2_chunk_scan")(
        *(a[name] for name in ("x", "dt", "A", "B", "C")),
        chunk_size=4,
        initial_states=a["initial_state"],
        return_final_states=True,
        **{name: a[name] for name in ("D", "dt_bias", "dt_softplus")},
    )
    assert_same(function("mamba2_scan", "torch")(**a), expected, a, 1e-5)


def test_mamba2_scan_is_selective_scan_with_one_rate_for_each_head():
    a = arguments_for("mamba2_scan", seq=13, groups=1)
    dt, A, D, bias = (a[name].repeat_interleave(5, -1) for name in ("dt", "A", "D", "dt_bias"))
    y = kernels.selective_scan.reference(
        a["x"].flatten(2), dt, A[:, None].expand(-1, 3), a["B"][:, :, 0], a["C"][:, :, 0], D, None, bias, True
    )
    assert_same(function("mamba2_scan", "torch")(**a), y.view_as(a["x"]), a)
