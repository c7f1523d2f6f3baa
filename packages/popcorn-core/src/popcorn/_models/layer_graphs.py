"""Trains a small model's layers as CUDA graphs, where the host takes longer to launch their kernels than they run.

Layers that differ only in their weights share a graph, so a new length costs the capture of one layer.
"""

import contextlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from popcorn._compat import buffers_of, children_of, descendants, len_torch_dispatch_stack, parameters_of
from popcorn._config import SCOPE, enter, leave
from popcorn._config.checkpoint import saved_tensor_hooks
from popcorn._errors import DispatchError, one_line, warn_once
from popcorn._models.adapted import Adapted
from popcorn._models.attention import Attention
from popcorn._models.batch import Batch
from popcorn._models.layers import CACHE_NAMES, Layer
from popcorn._models.linear import is_plain, product_dtype
from popcorn._models.mlps import GatedMLP
from popcorn._models.module_state import Snapshot, frozen, has_foreign_forward, settings_of, weights_of, with_weights
from popcorn._models.norms import Norm, Unsummed
from popcorn._models.observers import is_compiled, is_tokenwise, is_watched
from popcorn._models.structure import Causal
from popcorn._models.swap import Unfit, stock_class, swap_of
from popcorn._runtime.autocast import autocast_dtype
from popcorn._runtime.graphs import kernel_switches
from popcorn._runtime.shared_graph import Arena, SharedGraph
from popcorn._runtime.step_graph import LOCK, is_alone

# These neither wait for the device nor keep anything between calls.
_SWAPS = (Layer, Attention, GatedMLP, Norm, Adapted)
_PACKED_KERNELS = ("popcorn_cuda", "popcorn")  # the others read the offsets on the host
_MOST_WEIGHTS = 2**26  # of a layer; two copies of them stay on the device
_MOST_WORK = 2**36  # a layer's weights times the positions; an H100 takes over a millisecond for that many
_FEWEST_LAYERS = 4  # of a kind, for its capture to pay within a step
_PLAIN_STEPS = 2  # in which dispatch settles its choices
_MOST_GRAPHS = 64
_MOST_DEVICE_SHARE = 0.7  # of the host's time without a graph; the copies in and out take some of the rest


class LayerGraphs:
    """The graphs of one stack of layers."""

    def __init__(self) -> None:
        self._steps, self._most_positions = 0, float("inf")
        self._arena, self._graphs = Arena(), dict[Hashable, SharedGraph]()
        self._device: torch.device | None = None
        self._layers: dict[Any, _Layer] = {}

    def step(self, model: Any, home: str, batch: Batch) -> "Step | None":
        """The graphs for one call of the stack. None if the layers are large, or if anything watches their code."""
        positions, device = batch.tokens.shape[0] * batch.tokens.shape[1], batch.tokens.device
        if not (batch.is_readable and _may_capture(device)) or batch.past != 0 or positions > self._most_positions:
            return None
        count = sum(weight.numel() for weight in weights_of(descendants([model.layers[0]])))
        if count > _MOST_WEIGHTS or count * positions > _MOST_WORK or len(model.layers) < _FEWEST_LAYERS:
            return None
        self._steps += 1
        if self._steps <= _PLAIN_STEPS or is_watched(model.layers[0]):  # which also finds global hooks
            return None
        known = self._layers
        self._layers = {m: known[m] if m in known and known[m].matches(m) else _Layer(m, home) for m in model.layers}
        kinds: dict[Hashable, _Kind] = {}
        found: dict[Any, tuple[_Kind, list[Tensor]]] = {}
        try:
            shared = frozen(vars(model.config)), SCOPE.get(), kernel_switches(device)
            for module, layer in self._layers.items():
                weights = weights_of(layer.modules)
                key = layer.settings(), *[(type(w), w.shape, w.dtype, w.device, w.requires_grad) for w in weights]
                if (kind := kinds.get(key)) is None:
                    if not all(is_plain(weight) and weight.device == device for weight in weights):
                        return None
                    kind = kinds[key] = _Kind((shared, key))
                kind.count += 1
                found[module] = kind, weights
        except Unfit:
            return None
        if device != self._device:
            self._arena, self._graphs, self._device = Arena(), {}, device
        return Step(self, positions, {m: pair for m, pair in found.items() if pair[0].count >= _FEWEST_LAYERS})

    def graph_for(self, key: Hashable, call: "_Call", tensors: Sequence[Tensor], positions: int) -> SharedGraph | None:
        with self._arena.lock:
            graph = self._graphs.pop(key, None)
            if graph is None and positions <= self._most_positions:
                with LOCK:  # a capture would make another thread's sampling raise
                    graph = self._captured(call, tensors, positions) if is_alone() else None
            if graph is not None:
                self._graphs[key] = graph
                if len(self._graphs) > _MOST_GRAPHS:
                    del self._graphs[next(iter(self._graphs))]  # the one that was used longest ago
            return graph

    def _captured(self, call: "_Call", tensors: Sequence[Tensor], positions: int) -> SharedGraph | None:
        # The first layer's input may need no gradient, and it shares the graph of the others.
        wanted = [place < 2 or x.requires_grad for place, x in enumerate(tensors)]
        graph = SharedGraph(call.detached(self._arena.like("input", tensors)), tensors, wanted, trained=2)
        try:
            host_ms = _capture(graph, self._arena)
            if graph.device_ms() <= _MOST_DEVICE_SHARE * host_ms:
                return graph
            self._most_positions = positions - 1
        except Exception as error:  # the layer runs as usual instead, and raises whatever is the caller's to see
            self._most_positions = 0
            if not isinstance(error, Unfit):
                warn_once("layer graphs", f"popcorn.patch: the layers run without CUDA graphs: {one_line(error)}")
        if not self._graphs or not self._most_positions:
            self._arena, self._graphs = Arena(), {}
        return None


class _Layer(Snapshot):
    """What is known of a layer for as long as it does not change."""

    def __init__(self, layer: Any, home: str) -> None:
        super().__init__(layer, weights=False)
        self.modules = descendants([layer])
        self._swapped = [module for module in self.modules if swap_of(module)]
        self._settings: frozenset[Hashable] | None = None
        if all(_is_replayable(module, home) for module in self.modules):
            with contextlib.suppress(Unfit):  # a frozenset remembers its hash
                self._settings = frozenset(enumerate(map(settings_of, self.modules)))

    def settings(self) -> Hashable:
        if self._settings is None or not all(map(swap_of, self._swapped)):
            raise Unfit("has a module that must run its own code")
        return self._settings


def _is_replayable(module: Any, home: str) -> bool:
    if (
        buffers_of(module)
        or is_watched(module)
        or is_compiled(module)
        or has_foreign_forward(stock_class(module), home)
    ):
        return False
    if swap := swap_of(module):
        return type(swap) in _SWAPS
    # A family's own modules that are left, such as routers, may wait for the device.
    is_bare = not (children_of(module) or parameters_of(module))
    return is_tokenwise(module.__class__, home if is_bare else torch.nn.Linear.__module__)


class _Kind:
    """Layers with equal settings, and their graphs in one step."""

    def __init__(self, settings: Hashable) -> None:
        self.settings, self.count, self.graphs = settings, 0, dict[Hashable, SharedGraph | None]()


@dataclass
class Step:
    owner: LayerGraphs
    positions: int
    layers: dict[Any, tuple[_Kind, list[Tensor]]]

    def run(self, layer: Any, x: Tensor | Unsummed, kwargs: dict[str, Any]) -> Unsummed | None:
        """The layer's result, or None if it has no graph."""
        mask, tables = kwargs["attention_mask"], kwargs.get("position_embeddings")
        if (
            layer not in self.layers
            or type(mask) is not Causal
            or mask.visible is not None
            or type(tables) is not tuple
        ):
            return None
        if isinstance(x, Tensor):
            x = Unsummed(torch.zeros_like(x, dtype=product_dtype(x)), x)
        kind, weights = self.layers[layer]
        optional = {"position_ids": kwargs.get("position_ids"), "offsets": mask.offsets, "blind": mask.blind}
        given = {name: value for name, value in optional.items() if value is not None}
        cache_name = next((name for name in CACHE_NAMES if kwargs.get(name) is not None), None)
        fixed = [*tables, *given.values()]
        shapes = [(t.shape, t.dtype, t.device) for t in (*x, *fixed)]
        key = mask.window, cache_name, *given, *shapes, *[t.requires_grad for t in fixed]
        tensors = [*x, *fixed, *weights]
        if key not in kind.graphs:
            call = _Call(layer, len(tables), tuple(given), mask.window, cache_name, autocast_dtype(x.residual.device))
            kind.graphs[key] = self.owner.graph_for((kind.settings, key), call, tensors, self.positions)
        if (graph := kind.graphs[key]) is None:
            return None
        branch, residual, *states = graph(tensors)
        if cache_name:
            kwargs[cache_name].update(*states, layer.self_attn.layer_idx)
        return Unsummed(branch, residual)


class _NewStates(list[Tensor]):
    """Stands for an empty cache."""

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.extend((k, v))
        return k, v


@dataclass(frozen=True)
class _Call:
    """A layer as a function of its input's two terms, its rotary tables, the tensors in `given` and its weights."""

    layer: Any
    tables: int
    given: tuple[str, ...]
    window: int | None
    cache_name: str | None
    autocast: torch.dtype | None

    def detached(self, tensors: Sequence[Tensor]) -> "_Call":
        """One that holds neither the model's layer nor its weights."""
        return replace(self, layer=with_weights(self.layer, iter(tensors[2 + self.tables + len(self.given) :])))

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        rest = iter(tensors)
        x, tables = Unsummed(next(rest), next(rest)), tuple(next(rest) for _ in range(self.tables))
        given: dict[str, Any] = {name: next(rest) for name in self.given}
        mask = Causal(self.window, offsets=given.pop("offsets", None), blind=given.pop("blind", None))
        twin, states = with_weights(self.layer, rest), _NewStates()
        given |= {self.cache_name: states} if self.cache_name else {}
        # Autocast's cache would keep the casts of the weights out of the graph.
        with torch.autocast(x.residual.device.type, self.autocast, self.autocast is not None, cache_enabled=False):
            y = swap_of(twin).forward(
                twin, x, attention_mask=mask, position_embeddings=tables, popcorn_unsummed=True, **given
            )
        if len(states) != 2 * bool(self.cache_name):
            raise Unfit("does not write its keys and values to the cache once")
        return [*y, *states]


def _may_capture(device: torch.device) -> bool:
    if not _has_graphs(device) or not torch.is_grad_enabled() or torch.is_anomaly_enabled():
        return False
    if len_torch_dispatch_stack() or saved_tensor_hooks(True):
        return False
    scope = SCOPE.get()
    return not (scope.listeners or scope.forced or scope.policy().plan)  # these must see or choose each call


def _has_graphs(device: torch.device) -> bool:
    """Calls on several streams would race for the graphs' memory."""
    if device.type != "cuda" or torch.version.hip:
        return False
    return device.index == torch.cuda.current_device() and torch.cuda.current_stream() == torch.cuda.default_stream()


def _capture(graph: SharedGraph, arena: Arena) -> float:
    """Captures with the first kernel for packed attention that takes the call and passes its check."""
    for kernel in _PACKED_KERNELS:
        enter((("vets_forced", True),), (("attn_varlen", kernel),))
        try:
            with contextlib.suppress(DispatchError):
                graph.rehearse(arena)
                return graph.capture()
        finally:
            leave()
    raise Unfit("has no kernel for its attention that can be captured")
