"""What all recurrent layers share: pads, documents, the convolution and the cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Module

from popcorn._compat import children_of
from popcorn._models.keywords import CACHES, are_known, cache_in
from popcorn._models.observers import is_intercepted, must_be_called
from popcorn._models.probe import Probe
from popcorn._models.structure import Recurrence
from popcorn._models.swap import Swap, swap_of
from popcorn.kernels import causal_conv1d

HIDDEN = 8  # of the stand-ins


@dataclass(frozen=True)
class Scan:
    """What a recurrence gets beside its tokens."""

    mask: Tensor | None  # [batch, seq, 1]
    state: Tensor | None
    caches: bool
    offsets: Tensor | None


@dataclass
class Mixer(Swap):
    """Handles pads, documents and the cache. A subclass has the steps of one kind of layer."""

    conv: ClassVar[str] = "conv1d"
    activation: ClassVar[Any] = "silu"
    resumes_prompts: ClassVar[bool] = True  # if not, only single tokens continue from a cache
    has_state: ClassVar[bool] = True  # beside the convolution's

    def inputs(self, mixer: Any, x: Tensor) -> tuple[list[Tensor], list[Tensor], Tensor]:
        """What is convolved, whole or in parts; what else the recurrence reads; and the output gate."""
        raise NotImplementedError

    def widths(self, mixer: Any) -> list[int]:
        """Of the parts that are convolved."""
        raise NotImplementedError

    def scan(self, mixer: Any, tokens: Sequence[Tensor], scan: Scan) -> Any:
        """The result, and the last state too if the scan `caches`."""
        raise NotImplementedError

    def output(self, mixer: Any, y: Tensor, gate: Tensor) -> tuple[Tensor, Module]:
        """What goes into the output layer, and that layer. Both arguments are [batch, seq, channels]."""
        raise NotImplementedError

    def small(self, mixer: Any, probe: Probe) -> dict[str, Any]:
        """The sizes, weights and children of a stand-in, but for its convolution."""
        raise NotImplementedError

    def ignores_leading_pads(self, mixer: Any) -> bool:
        """A pad's input is zeroed, but a projection's bias would still reach the convolution."""
        return getattr(children_of(mixer).get("in_proj"), "bias", None) is None

    def serves(self, mixer: Any, kwargs: dict[str, Any]) -> bool:
        cache = cache_in(kwargs)
        if must_be_called(getattr(mixer, self.conv)) or is_intercepted() or not are_known(kwargs):
            return False
        return cache is None or not cache.layers[mixer.layer_idx].record_past

    def forward(
        self, mixer: Any, hidden_states: Tensor, *args: Any, popcorn_offsets: Tensor | None = None, **kwargs: Any
    ) -> Tensor:
        cache, mask, index = cache_in(kwargs), kwargs.get("attention_mask"), mixer.layer_idx
        offsets = kwargs.get("cu_seq_lens_q") if popcorn_offsets is None else popcorn_offsets
        resumed = cache is not None and cache.has_previous_state(index)
        unserved = kwargs.get("seq_idx") is not None if offsets is None else resumed
        unserved = unserved or (resumed and hidden_states.shape[1] > 1 and not self.resumes_prompts)
        if args or unserved or not self.serves(mixer, kwargs):
            return self.stock.forward(mixer, hidden_states, *args, **kwargs)
        mask = None if mask is None else mask[:, :, None]
        x = hidden_states if mask is None else (hidden_states * mask).to(hidden_states.dtype)
        (batch, seq), conv = x.shape[:2], getattr(mixer, self.conv)
        parts, others, gate = self.inputs(mixer, x)
        last = None
        if offsets is not None:
            offsets = offsets.to(x.device)
            if cache is not None:  # which holds the state of each row's last document
                last, inside = Recurrence(offsets=offsets).last_documents(batch, seq)
                tail = torch.cat(parts, -1).masked_fill(~inside[..., None], 0)
                cache.update_conv_state(tail.mT, index, conv_kernel_size=conv.kernel_size[0])
            parts, others = ([y.flatten(0, 1)[None] for y in group] for group in (parts, others))
            mask = None if mask is None else mask.flatten(0, 1)[None]
        if cache is None or offsets is not None:
            convolved = _convolve(conv, self.activation, parts, self.widths(mixer), offsets)
        else:
            convolved = _convolve_cached(conv, self.activation, parts, cache, index, resumed).split(
                self.widths(mixer), -1
            )
        state = cache.layers[index].recurrent_states[0] if resumed and self.has_state else None
        y = self.scan(mixer, [*convolved, *others], Scan(mask, state, cache is not None, offsets))
        if isinstance(y, tuple):
            y, state = y
            cache.update_recurrent_state(state if last is None else state.index_select(0, last), index)
        y, layer = self.output(mixer, y.reshape(gate.shape), gate)
        return layer(y)


def _convolve(conv: Any, activation: Any, parts: list[Tensor], widths: list[int], offsets: Any) -> Sequence[Tensor]:
    """Part by part, as one result would have to be copied apart for the ops that follow."""
    pieces = parts if len(parts) == len(widths) else parts[0].split(widths, -1)
    biases = [None] * len(widths) if conv.bias is None else conv.bias.split(widths)
    filters = zip(pieces, conv.weight.squeeze(1).split(widths), biases, strict=True)
    return [causal_conv1d(x, weight, bias, activation, None, False, offsets) for x, weight, bias in filters]


def _convolve_cached(conv: Any, activation: Any, parts: list[Tensor], cache: Any, index: int, resumed: bool) -> Tensor:
    x, seq, taps = torch.cat(parts, -1) if len(parts) > 1 else parts[0], parts[0].shape[1], conv.kernel_size[0]
    seen = cache.update_conv_state(x.mT, index, conv_kernel_size=taps)
    before = seen[..., -seq - taps + 1 : -seq].mT if resumed else None
    return causal_conv1d(x, conv.weight.squeeze(1), conv.bias, activation, before)


def recur(mixer: Any, structure: Recurrence | None, hidden_states: Tensor, **kwargs: Any) -> Tensor:
    """Calls a recurrent mixer, replaced or not, so that no state flows from one document to the next."""
    x = hidden_states
    if structure is None:
        return mixer(hidden_states=x, **kwargs)
    if structure.kept is not None:
        whole = Recurrence(structure.real, structure.offsets)
        return structure.kept.gather(recur(mixer, whole, structure.kept.restore(x), **kwargs))
    kwargs = {name: value for name, value in kwargs.items() if name not in ("cu_seq_lens_q", "seq_idx")}
    if structure.offsets is None:
        return mixer(hidden_states=x, **kwargs)
    if isinstance(swap := swap_of(mixer), Mixer) and swap.serves(mixer, kwargs):
        return mixer(hidden_states=x, popcorn_offsets=structure.offsets, **kwargs)
    mask = x.new_ones(x.shape[:2]) if kwargs["attention_mask"] is None else kwargs["attention_mask"]
    if cache_in(kwargs) is not None:  # pads before a document leave the state empty
        inside = structure.last_documents(*x.shape[:2])[1].to(x.device)
        mixer(hidden_states=x, **kwargs | {"attention_mask": mask * inside})
    kwargs = {name: value for name, value in kwargs.items() if name not in (*CACHES, "attention_mask")}
    tokens, real, bounds = x.flatten(0, 1)[None], mask.flatten()[None], pairwise(structure.offsets.tolist())
    pieces = [mixer(hidden_states=tokens[:, a:b], attention_mask=real[:, a:b], **kwargs) for a, b in bounds]
    return torch.cat(pieces, 1).view_as(x)


def linears(mixer: Any, probe: Probe, **widths: int) -> dict[str, Any]:
    return {name: probe.linear(HIDDEN, width) for name, width in widths.items() if name in children_of(mixer)}
