"""One token of attention against a `StepCache`.

The module runs its own code. Its norms and its rotation are put off until it attends, where one op does them with the
write to the cache. If it turns out to do anything else in between, it runs again with nothing put off.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from popcorn._compat import children_of, version_of
from popcorn._models.attention import OPTIONS
from popcorn._models.families import source_of
from popcorn._models.generation.cache import Ring, StepCache
from popcorn._models.generation.prefetching import prefetched, prefetches
from popcorn._models.generation.products import norm_and_project, norm_settings
from popcorn._models.keywords import CACHES, are_known
from popcorn._models.norms import absorbs_add
from popcorn._models.rebinding import Proxy, Redirected, rebound
from popcorn._models.rotary import Rotation, stand_in_for
from popcorn._models.swap import Unfit, swap_of
from popcorn.kernels import attn, attn_update, rope_cache_update

_ROTARY, _NORMS = "apply_rotary_pos_emb", ("q_norm", "k_norm")
_INPUTS = (("q_proj", "k_proj", "v_proj"), ("qkv_proj",))
_NO_NORM = 1e-6, 0.0  # the ops' defaults for eps and offset
_MOST_FUSED = 2**19  # channels of one head's keys; a longer cache needs `attn`, which spreads it over the whole GPU


class _InBetween(Exception):
    """The module uses a value that has been put off."""


def identity(x: Tensor) -> tuple[Any, ...]:
    """Equal for one token's heads in any order of axes, as long as nothing writes to them."""
    return x.data_ptr(), x.numel(), x.shape[-1], version_of(x)


class _Call:
    """Takes the place of the cache in one call, and attends."""

    def __init__(self, module: Any, step: "StepAttention", defers: bool) -> None:
        self.module, self.step, self.cache, self.defers = module, step, step.cache, defers
        self.ring: Any = step.cache.layers[module.layer_idx]
        self.seen: dict[str, set[Any]] = {"q": set(), "k": set(), "v": set()}  # identities, when something was put off
        self.norms: dict[str, Any] = {}
        self.tables: tuple[Tensor, ...] = ()
        self.is_cached = False

    def norm(self, name: str, x: Tensor) -> Tensor:
        norm = self.norms[name] = getattr(self.module, f"{name}_norm")
        if (
            self.tables
            or self.is_cached
            or norm.weight.shape != self.ring.keys.shape[3:]
            or norm.weight.dtype != x.dtype
        ):
            raise _InBetween
        self.seen[name].add(identity(x))
        return x

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        if self.tables or self.is_cached or cos.shape[:-1] != (len(q), 1):
            raise _InBetween
        self.tables = cos[:, 0], sin[:, 0]
        self._see(q=q, k=k)
        return q, k

    def _see(self, **tensors: Tensor) -> None:
        for name, x in tensors.items():
            self.seen[name].add(identity(x))

    def update(self, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.is_cached = True
        if self.defers:
            self._see(k=k, v=v)
            return k, v
        place = torch.arange(len(k), device=k.device), self.cache.counts % self.ring.keys.shape[1]
        keys, values = (
            ring.index_put_(place, x[:, :, 0].to(ring.dtype))
            for ring, x in ((self.ring.keys, k), (self.ring.values, v))
        )
        return keys.transpose(1, 2), values.transpose(1, 2)

    def _put_off(self, q: Tensor, k: Tensor, v: Tensor) -> list[Any]:
        """The arguments of `rope_cache_update`."""
        self._see(q=q, k=k, v=v)
        settings = {norm_settings(norm, q) for norm in self.norms.values()}
        dtypes = {x.dtype for x in (q, k, v, self.ring.keys, self.ring.values, *self.tables)}
        if max(map(len, (*self.seen.values(), settings, dtypes))) > 1 or k.shape != v.shape:
            raise _InBetween
        tables, gains = self.tables or (None, None), [getattr(self.norms.get(name), "weight", None) for name in "qk"]
        if self.tables and swap_of(self.module).rotations[_ROTARY].tables == "once":
            tables = tuple(torch.cat([table, table], -1) for table in self.tables)
        others = self.cache.counts, *tables, *gains, *min(settings, default=_NO_NORM)
        return [q[:, :, 0], k[:, :, 0], v[:, :, 0], self.ring.keys, self.ring.values, *others]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, kwargs: dict[str, Any]) -> Tensor:
        swap = swap_of(self.module)
        extras = swap.interface.extras if self.module.config._attn_implementation == "eager" else ()
        if kwargs.get("dropout") or not are_known(kwargs, (*OPTIONS, *extras)):
            raise Unfit("its attention takes unknown keywords")
        if not self.is_cached or mask.window != self.ring.window:
            raise Unfit("its attention does not see what its cache holds")
        scale, softcap, sinks = kwargs.get("scaling"), kwargs.get("softcap"), kwargs.get("s_aux")
        if self.defers:
            arguments, (_, slots, _, width) = self._put_off(q, k, v), self.ring.keys.shape
            whole: list[Any] = [*arguments, scale, softcap, sinks]
            if slots * width <= _MOST_FUSED and prefetches(attn_update, *whole):
                return prefetched(attn_update, *whole)[:, None]
            q, k, v = rope_cache_update(*arguments)[:, None], self.ring.keys, self.ring.values
        else:
            q, k, v = q.transpose(1, 2).to(v.dtype), k.transpose(1, 2).to(v.dtype), v.transpose(1, 2)
        return attn(q, k, v, True, scale, None, None, softcap, sinks, self.cache.starts, self.step.ends(self.ring))


class _Interface:
    """Answers for the registry of attention functions."""

    @staticmethod
    def get_interface(name: str, default: Any) -> Callable[..., Any]:
        def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **kwargs: Any) -> Any:
            return module.popcorn_call.attend(q, k, v, attention_mask, kwargs), None

        return attend


def _rotate_later(q: Tensor, k: Tensor, cos: Any, sin: Any) -> tuple[Tensor, Tensor]:
    if type(cos) is not Proxy:
        raise _InBetween
    return cos.call.rotate(q, k, cos.table, sin)


@functools.cache
def _cache_keyword(stock: Any) -> str:
    return next(name for name in CACHES if name in inspect.signature(source_of(stock)).parameters)


def _run(module: Any, call: _Call, replaced: dict[str, Any], args: Any, kwargs: dict[str, Any]) -> Any:
    swap = swap_of(module)
    names = {name: stand_in_for(swap.globals[name], how) for name, how in swap.rotations.items()}
    kwargs = {name: value for name, value in kwargs.items() if name not in CACHES} | {_cache_keyword(swap.stock): call}
    if call.defers:
        names[_ROTARY], (cos, sin) = _rotate_later, kwargs["position_embeddings"]
        kwargs["position_embeddings"] = Proxy(None, call=call, table=cos), sin
        norms = {name: functools.partial(call.norm, name[0]) for name in _NORMS if name in children_of(module)}
        replaced = replaced | norms
    forward = rebound(swap.stock.forward, names | {"ALL_ATTENTION_FUNCTIONS": _Interface})
    return forward(Proxy(module, popcorn_call=call, **replaced), *args, **kwargs)


def _may_defer(module: Any, kwargs: dict[str, Any]) -> bool:
    children, rotations = children_of(module), swap_of(module).rotations
    is_usual = rotations in ({_ROTARY: Rotation()}, {_ROTARY: Rotation(tables="once")})
    has_tables = kwargs.get("position_embeddings") is not None
    return is_usual and has_tables and all(absorbs_add(children[name]) for name in _NORMS if name in children)


class StepAttention:
    """For the attention layers of one step."""

    def __init__(self, cache: StepCache) -> None:
        self.cache, self._ends = cache, dict[int, Tensor]()

    def ends(self, ring: Ring) -> Tensor:
        if (size := ring.keys.shape[1]) not in self._ends:
            self._ends[size] = self.cache.ends.clamp_max(size) if size == ring.window else self.cache.ends
        return self._ends[size]

    def __call__(self, module: Any, *args: Any, popcorn_children: Any = None, **kwargs: Any) -> Any:
        """Stands in for a call of the module."""
        if not isinstance(self.cache.layers[module.layer_idx], Ring):
            raise Unfit("its cache has no keys for an attention layer")
        if _may_defer(module, kwargs):
            try:
                return _run(module, _Call(module, self, True), popcorn_children or {}, args, kwargs)
            except (_InBetween, AttributeError, TypeError):  # the last two come from using the tables' stand-in
                pass
        return _run(module, _Call(module, self, False), popcorn_children or {}, args, kwargs)

    def after_norm(self, module: Any, x: Tensor, norm: Any, kwargs: dict[str, Any]) -> tuple[Tensor, Any]:
        """The result for `norm(x)` and None, or else what goes into the output layer and that layer."""
        children = children_of(module)
        inputs = next((names for names in _INPUTS if all(name in children for name in names)), ())
        others = {name for name, child in children.items() if child is not None} - {*inputs, *_NORMS}
        if not inputs or others != {"o_proj"} or getattr(module.config, "clip_qkv", None) is not None:
            return self(module, hidden_states=norm(x), **kwargs)[0], None
        shape, results = (
            torch.empty_like(x, device="meta"),
            norm_and_project(x, norm, [children[name] for name in inputs]),
        )
        inner: list[Tensor] = []

        def projected(y: Tensor, given: Tensor) -> Tensor:
            if given is not shape:
                raise Unfit("its attention changes its input")
            return y

        def put_off(y: Tensor) -> Tensor:
            inner.append(y)
            return shape

        runs = {name: functools.partial(projected, y) for name, y in zip(inputs, results, strict=True)}
        replaced = {name: Redirected(children[name], run=run) for name, run in (runs | {"o_proj": put_off}).items()}
        if self(module, hidden_states=shape, popcorn_children=replaced, **kwargs)[0] is not shape:
            raise Unfit("its attention changes its output")
        return inner[-1], module.o_proj
