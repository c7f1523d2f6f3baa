import weakref

import pytest
import torch
from torch import nn

from popcorn._models.module_state import HOOKS, Snapshot


class Config:
    def __init__(self):
        self.rope = {"theta": 1.0}

    def get_text_config(self):
        return self


def model():
    built = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.ReLU())
    built[0].config, built[0].active, built[0].run = Config(), ["default"], built[0].extra_repr
    return built


CHANGES = {
    "a mode": lambda m: m[2].eval(),
    "a new attribute": lambda m: setattr(m[2], "scale", 2),
    "a list in place": lambda m: m[0].active.append("other"),
    "a config in place": lambda m: m[0].config.rope.update(theta=2.0),
    "a setting that becomes a tensor": lambda m: setattr(m[1], "eps", torch.ones(2)),
    "an equal child": lambda m: m.__setitem__(2, nn.ReLU()),
    "a class": lambda m: setattr(m[2], "__class__", nn.SiLU),
    "a buffer's address": lambda m: setattr(m[1], "running_var", m[1].running_var.clone()),
    "a weight's layout": lambda m: setattr(m[0].weight, "data", m[0].weight.data.T),
    "a hook": lambda m: m[0].register_forward_hook(print),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen_unless_it_is_ignored(name):
    built = model()
    snapshots = Snapshot(built), Snapshot(built, HOOKS), Snapshot(built, weights=False)
    built[0].weight.data.add_(1)
    assert all(snapshot.matches(built) for snapshot in snapshots)
    CHANGES[name](built)
    assert [one.matches(built) for one in snapshots] == [False, name == "a hook", name == "a weight's layout"]


def test_another_forward_of_a_class_is_seen(monkeypatch):
    snapshot = Snapshot(built := model())
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x)
    assert not snapshot.matches(built)


def test_it_keeps_no_module_or_weight_alive():
    snapshot = Snapshot(built := model())
    del built[0].run
    held = [weakref.ref(x) for x in (built, built[0], built[0].weight)]
    del built
    assert [ref() for ref in held] == [None] * 3
    assert not snapshot.matches(model())
