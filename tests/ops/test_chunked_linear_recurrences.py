"""The chunked forms of the recurrences without feedback, against their references."""

import pytest
import torch

from ops.recurrent import arguments_for, assert_same, function, spec_of, with_gradients
from popcorn.impls.chunked import _memory, _split_decay, polynomial_attention, selective_scan

GATES = {"simple_gla": "g", "gla": "g", "gsa": "g", "hgrn": "g", "log_linear_attn": "g", "rwkv6": "w"}
GATES |= {"selective_scan": "A", "mamba2_scan": "A"}
OPS = [*GATES, "linear_attn", "retention", "lightning_attn", "abc", "based", "rebased", "rwkv4"]


def stateful(name):
    return {} if name == "rwkv4" else {"initial_state": True, "output_final_state": True}


def assert_matches_reference(name, arguments, tolerance=1e-9):
    assert_same(function(name, "chunked")(**arguments), function(name, "torch")(**arguments), arguments, tolerance)


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(selective_scan, "_CPU_BLOCK", 1)


@pytest.mark.parametrize("name", OPS)
def test_several_chunks_from_a_state(name):
    assert_matches_reference(name, arguments_for(name, stateful(name), seq=139, heads=4))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("linear_attn", {"normalize": False, "softmax_scale": 0.3}),
        ("based", {"use_norm": False, "softmax_scale": 0.3}),
        ("rebased", {"use_normalize": False, "use_scale": False}),
        ("selective_scan", {"D": False, "z": False, "delta_bias": False, "delta_softplus": False}),
        ("mamba2_scan", {"D": False, "dt_bias": False, "dt_softplus": False}),
        ("abc", {"softmax_scale": 0.3}),
    ],
)
def test_other_options_without_a_state(name, options):
    assert_matches_reference(name, arguments_for(name, options, seq=70))


@pytest.mark.parametrize(
    ("name", "hazard"),
    [(name, "strong decay") for name in [*GATES, "rwkv4"]]
    + [(name, hazard) for name in ("abc", "rwkv4") for hazard in ("large", "shifted")],
)
def test_extreme_values(name, hazard):
    assert_matches_reference(name, arguments_for(name, stateful(name), hazard, seq=70))


@pytest.mark.parametrize(
    ("name", "gate"),
    # An infinite rate has no finite gradient in the step size.
    [(name, gate) for name, key in GATES.items() for gate in (-1e4, -1e30 if key == "A" else -torch.inf)],
)
def test_very_negative_gates_stay_finite_and_right_in_float32(name, gate):
    arguments = arguments_for(name, stateful(name), dtype=torch.float32, seq=70)
    with torch.no_grad():
        arguments[GATES[name]].flatten()[::3] = gate
        arguments[GATES[name]][-1] = gate
    assert all(x.isfinite().all() for x in with_gradients(function(name, "chunked")(**arguments), arguments).values())
    assert_matches_reference(name, arguments, 1e-5)


@pytest.mark.parametrize("name", ["gla", "rwkv6", "gsa", "abc", "linear_attn", "based", "rebased"])
def test_the_path_of_accelerators(name, monkeypatch):
    for module in (_memory, _split_decay, polynomial_attention):
        monkeypatch.setattr(module, "is_launch_bound", lambda x: True)
    assert_matches_reference(name, arguments_for(name, stateful(name), dtype=torch.float32, seq=70), 1e-5)


@pytest.mark.parametrize("seq", [1, 16, 41])
def test_selective_scan_of_a_state_large_enough_to_go_token_by_token(seq):
    arguments = arguments_for("selective_scan", stateful("selective_scan"), seq=seq, hidden=64, state_size=16)
    assert arguments["initial_state"].numel() >= selective_scan._STEP_WORTH_A_CALL
    assert_matches_reference("selective_scan", arguments)


@pytest.mark.parametrize("positions", [None, (0, 63), (64, 1000), (4000, 2**14 - 130), (2**16 - 70, 2**20)])
def test_log_linear_attn_continues_from_any_position(positions):
    options = {"initial_state": positions is not None, "output_final_state": True}
    arguments = arguments_for("log_linear_attn", options, "weak decay", seq=330, levels=16, heads=1)
    if positions:
        arguments["initial_state"].data[:, 0] = torch.tensor(positions)
    assert_matches_reference("log_linear_attn", arguments)


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("sizes", [{"seq": 0}, {"batch": 0, "seq": 70}, {"seq": 1}], ids=str)
def test_no_tokens_and_one(name, sizes):
    assert_matches_reference(name, arguments_for(name, stateful(name), **sizes))


@pytest.mark.parametrize("name", OPS)
def test_narrow_inputs_give_the_dtypes_of_the_reference(name):
    arguments = arguments_for(name, stateful(name), dtype=torch.bfloat16, seq=3)
    with torch.autocast("cpu"):
        got, expected = (function(name, backend)(**arguments) for backend in ("chunked", "torch"))
    state = torch.float32 if "initial_state" in spec_of(name).tensors else torch.bfloat16
    assert [x.dtype for x in got] == [x.dtype for x in expected] == [torch.bfloat16, state]
    assert all(x.is_contiguous() for x in (*got, *expected))
