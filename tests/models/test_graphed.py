from types import SimpleNamespace

import pytest
import torch

import popcorn
from models.tiny import DEVICE
from popcorn import _errors
from popcorn.nn import _graphed

needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


class Summing(torch.nn.Linear):
    calls = 0

    def forward(self, x, state, gain=1.0):
        self.calls += 1
        state["sum"] += super().forward(x) * gain
        return {"sum": state["sum"], "pair": (x + 1, None)}


def test_a_step_obeys_its_inputs_its_state_and_its_weights():
    model = Summing(4, 4, device=DEVICE)
    step, results = popcorn.graphed(model), []
    states = [{"sum": torch.zeros(2, 4, device=DEVICE)} for _ in range(2)]
    for turn in range(20):
        if turn == 5:
            model.weight.data.mul_(2)
        if turn == 10:
            model.bias = torch.nn.Parameter(-model.bias)
        x, gain = torch.randn(2, 4, device=DEVICE), 1.0 + (turn >= 15)
        results.append((step(x, states[0], gain=gain), model(x, states[1], gain)["sum"].detach().clone(), x + 1))
    for got, total, following in results:
        torch.testing.assert_close(got, {"sum": total, "pair": (following, None)})
    assert model.calls - 20 == (6 if DEVICE == "cuda" else 20)


@pytest.fixture
def warm_ups(monkeypatch):
    """Gets an entry for each call that no graph could have served."""
    found, warm_up = [], _graphed._warm_up
    monkeypatch.setattr(_graphed, "_warm_up", lambda *args: found.append(1) or warm_up(*args))
    return found


class Slotted:
    __slots__ = ("owners", "total")


@pytest.mark.parametrize("kind", [type("Cache", (), {}), Slotted, SimpleNamespace, torch.nn.Module])
def test_a_tensor_that_is_replaced_in_an_object_gets_another_graph(warm_ups, kind):
    step, cache = popcorn.graphed(lambda x, cache: {0: cache.total.add_(x)}), kind()
    cache.owners = [cache]
    for total in torch.zeros(2, 1, device=DEVICE):
        cache.total = total
        assert [step(torch.ones(1, device=DEVICE), cache)[0].item() for _ in range(3)] == [1, 2, 3]
    assert len(warm_ups) == 2


def test_a_tensor_that_is_replaced_in_a_modules_list_gets_another_graph(warm_ups):
    class Totals(torch.nn.Module):
        def forward(self, x):
            return self.layers[0]["total"].add_(x)

    step = popcorn.graphed(model := Totals())
    for total in torch.zeros(2, 1, device=DEVICE):
        model.layers = [{"total": total}]
        assert [step(torch.ones(1, device=DEVICE)).item() for _ in range(3)] == [1, 2, 3]
    assert len(warm_ups) == 2


def test_a_step_that_changes_its_state_in_python_is_never_replayed(warm_ups, monkeypatch):
    @popcorn.graphed
    def step(x, state):
        state["position"] += 1
        return x * state["position"]

    monkeypatch.setattr(_errors, "_warned", set())
    states, x = [{"position": 0} for _ in range(3)], torch.ones(1, device=DEVICE)
    with pytest.warns(RuntimeWarning, match="in place"):
        assert [step(x, state).item() for state in states for _ in range(2)] == [1, 2] * 3
    assert len(warm_ups) == 6


def test_another_precision_gets_another_graph(warm_ups):
    step, matmul = popcorn.graphed(lambda x: x @ x), torch.backends.cuda.matmul
    for _ in range(2):
        matmul.allow_bf16_reduced_precision_reduction = not matmul.allow_bf16_reduced_precision_reduction
        step(torch.ones(2, 2, device=DEVICE))
    assert len(warm_ups) == 2


@needs_gpu
def test_captures_inside_and_outside_inference_mode_get_along():
    steps, x = [popcorn.graphed(torch.rand_like) for _ in range(2)], torch.ones(1, device="cuda")
    with torch.inference_mode():
        drawn = {steps[0](x).item() for _ in range(3)}
    assert len(drawn | {steps[1](x).item() for _ in range(3)}) == 6


@pytest.mark.parametrize(
    ("step", "arguments", "says"),
    [
        (torch.Tensor.neg_, [torch.ones(2)], "wrote to a tensor argument"),
        (lambda x, other: x, [torch.ones(2), {1}], "cannot tell when a set changes"),
        (lambda x: object(), [torch.ones(2)], "cannot copy a object"),
        (abs, [1], "at least one tensor"),
    ],
)
def test_what_a_graph_would_get_wrong_is_refused(step, arguments, says):
    with pytest.raises((TypeError, ValueError), match=says):
        popcorn.graphed(step)(*arguments)


@needs_gpu
@pytest.mark.parametrize(
    "waits", [torch.Tensor.item, torch.Tensor.tolist, lambda x: x[x > 0], lambda x: torch.tensor([1.0], device="cuda")]
)
def test_a_step_that_waits_is_refused_and_the_device_lives_on(waits):
    step, x = popcorn.graphed(waits), torch.ones(1, device="cuda")
    step(x)
    with pytest.raises(RuntimeError):
        step(x)
    noisy = popcorn.graphed(torch.rand_like)
    assert len({noisy(x).item() for _ in range(4)} | {torch.rand_like(x).item()}) == 5
