"""The chunked delta rules and their relatives, against the references."""

import pytest
import torch

from ops.delta_rule_inputs import arguments, assert_near, results
from popcorn import KERNELS
from popcorn.impls.chunked import CHUNKED, _chunks, _delta, _ridge

GATES = {
    "gated_delta_rule": "g",
    "gated_delta_product": "g",
    "gated_oja_rule": "gv",
    "kda": "g",
    "comba": "g",
    "rwkv7": "w",
    "mesa_net": "g",
}
NAMES = [*GATES, "delta_rule", "iplr_delta_rule", "ttt", "titans_linear"]
CASES = {
    "several chunks": {"seq": 75},
    "no state": {"seq": 39, "state": False, "v_heads": 2},
    "one chunk": {"seq": 6},
    "packed": {"offsets": [0, 0, 3, 75, 75, 111, 111]},
    "packed and empty": {"offsets": [0, 0, 0]},
    "no tokens": {"seq": 0},
    "no batch": {"batch": 0, "seq": 39},
    "one token": {"seq": 1, "mini_batch_size": 1},
    "packed single tokens": {"offsets": [0, 1, 1, 2], "mini_batch_size": 1},
}


def chunked(name):
    return next(impl.function for impl in CHUNKED._implementations if impl.op == name)


def assert_matches(name, given, tolerance=1e-9):
    found, expected = results(chunked(name), given), results(KERNELS[name].reference, given)
    assert [x.dtype for x in found] == [x.dtype for x in expected]
    assert_near(found, expected, tolerance)


def assert_accurate_in_float32(name, given, tolerance):
    exact = {k: x.double() if torch.is_tensor(x) and x.is_floating_point() else x for k, x in given.items()}
    assert_near(results(chunked(name), given), results(KERNELS[name].reference, exact), tolerance)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", NAMES)
def test_equals_the_reference(name, case):
    assert_matches(name, arguments(name, **CASES[case]))


@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("ttt", "titans_linear")])
def test_the_accelerator_schedule_equals_the_reference(name, monkeypatch):
    for module in (_chunks, _delta, _ridge):
        monkeypatch.setattr(module, "is_launch_bound", lambda x: True)
    assert_matches(name, arguments(name, [0, 70, 70, 205]))


@pytest.mark.parametrize("gate", [-30.0, -1e30, -torch.inf])
@pytest.mark.parametrize("name", GATES)
def test_stays_accurate_under_very_negative_gates(name, gate):
    given = arguments(name, dtype=torch.float32, batch=1, seq=70)
    given[GATES[name]][:, 3::17] = gate
    given[GATES[name]][:, 40:50] = gate
    assert_accurate_in_float32(name, given, 1e-5)


def test_titans_takes_rates_of_exactly_0_and_1():
    given = arguments("titans_linear", seq=21)
    given["eta"][:, ::3], given["alpha"][:, 1::5] = 0, 1
    assert_matches("titans_linear", given)


def test_mesa_net_factorises_where_iteration_stalls(monkeypatch):
    monkeypatch.setattr(_ridge, "_STEPS_FOR_EACH_ROW", 1)
    given = arguments("mesa_net", hazard="long keys", seq=75, key_dim=16, state=False)
    assert_matches("mesa_net", given | {"lamb": 1e-4 * given["lamb"]}, 1e-7)


def test_mesa_net_keeps_tiny_queries():
    given = arguments("mesa_net", dtype=torch.float32, seq=20, state=False)
    assert_near([1e30 * chunked("mesa_net")(**given | {"q": 1e-30 * given["q"]})], [chunked("mesa_net")(**given)], 1e-5)


@pytest.mark.parametrize("name", ["gated_delta_rule", "kda", "mesa_net"])
def test_has_second_derivatives(name):
    given = arguments(name, batch=1, seq=4, heads=1, v_heads=1, key_dim=2, value_dim=2, state=False)
    names = [k for k, x in given.items() if torch.is_tensor(x)]

    def call(*tensors):
        return chunked(name)(**dict(zip(names, tensors, strict=True)))

    assert torch.autograd.gradgradcheck(call, [given[k].requires_grad_() for k in names])
