"""Gated MLPs. The projections stay modules, so adapters and quantized layers keep working."""

import inspect
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor
from torch.nn import Module

from popcorn._compat import buffers_of, children_of, parameters_of
from popcorn._models.adapted import adapted_mlp
from popcorn._models.gating import GATES, project_gated
from popcorn._models.observers import must_be_called
from popcorn._models.probe import Probe, mismatch, stand_in
from popcorn._models.projections import project
from popcorn._models.swap import Swap, Unfit

# The gate, up and down projections, or one for the first two.
_NAMINGS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("gate_up_proj", "down_proj"),
    ("input_linear", "output_linear"),
)
_HIDDEN, _INNER = 8, 12

Activation = tuple[str, type[Module]] | None  # the child's name and class, if it is a module


def is_unchanged(module: Module, activation: Activation) -> bool:
    if activation is None:
        return True
    child = getattr(module, activation[0])
    return type(child) is activation[1] and not must_be_called(child)


def activation_of(module: Module, projections: tuple[str, ...]) -> tuple[Activation, dict[str, Module]]:
    """The one other child, and its stand-in."""
    others = {name: child for name, child in module.named_children() if name not in projections}
    for name, child in others.items():
        if len(others) > 1 or child.state_dict() or children_of(child) or "Dropout" in type(child).__name__:
            raise Unfit("holds more than its projections and an activation")
        if "forward" in vars(child) and "_old_forward" not in vars(child):
            raise Unfit("something else has replaced its activation's forward")
        return (name, type(child)), {name: stand_in(child)}
    return None, {}


@dataclass
class GatedMLP(Swap):
    op: str
    projections: tuple[str, ...]
    activation: Activation
    takes_keywords: ClassVar[bool] = False

    @property
    def ops(self) -> tuple[str, ...]:
        return (self.op,)

    @property
    def input_readers(self) -> tuple[str, ...]:
        return self.projections[:-1]

    def forward(self, mlp: Module, x: Tensor) -> Tensor:
        if not is_unchanged(mlp, self.activation):
            return self.stock.forward(mlp, x)
        *inward, down = modules = [getattr(mlp, name) for name in self.projections]
        if (y := adapted_mlp(self.op, x, modules)) is not None:
            return y
        a, b = inward[0](x).chunk(2, -1) if len(inward) == 1 else project(x, inward)
        return project_gated(GATES[self.op], a, b, down)


@dataclass
class ScaledMLP(GatedMLP):
    """Falcon-H1's, which scales its gate and its result."""

    def forward(self, mlp: Any, x: Tensor) -> Tensor:
        if not is_unchanged(mlp, self.activation):
            return self.stock.forward(mlp, x)
        a, b = project(x, [mlp.gate_proj, mlp.up_proj])
        return project_gated(GATES[self.op], a * mlp.gate_multiplier, b, mlp.down_proj) * mlp.down_multiplier


def projections_of(mlp: Module) -> tuple[str, ...]:
    return next((names for names in _NAMINGS if all(name in children_of(mlp) for name in names)), ())


def swap_mlp(mlp: Module, stock: type[Module]) -> Swap:
    names, probe = projections_of(mlp), Probe()
    if not names:
        raise Unfit("has no gate, up and down projections")
    if parameters_of(mlp) or buffers_of(mlp):
        raise Unfit("holds weights outside its projections")
    if len(inspect.signature(stock.forward).parameters) != 2:
        raise Unfit("takes more than one argument")
    activation, children = activation_of(mlp, names)
    children |= {name: probe.linear(_HIDDEN, _INNER if len(names) == 3 else 2 * _INNER) for name in names[:-1]}
    twin = stand_in(mlp, **children, **{names[-1]: probe.linear(_INNER, _HIDDEN)})
    inputs = probe.tensor(2, 3, _HIDDEN), probe.tensor(5, _HIDDEN, scale=300)  # the second would meet a clamp
    kind = ScaledMLP if hasattr(mlp, "gate_multiplier") else GatedMLP
    for swap in (kind(stock, op, names, activation) for op in GATES):
        if all(probe.matches(swap, twin, x) for x in inputs):
            return swap
    raise mismatch(*GATES)
