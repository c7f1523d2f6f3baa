"""The loop over tokens, in place of `GenerationMixin._sample`. All else in `generate` is `transformers`' own.

The host runs a few steps ahead of the device, and learns late that every row has ended. Those steps are then undone.
"""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from popcorn._models.generation import coverage
from popcorn._models.generation.choosing import Chooser
from popcorn._models.generation.decoder import LOG, Decoder
from popcorn._models.host import HostCopy
from popcorn._models.keywords import CACHES, cache_in
from popcorn._models.rebinding import shallow_copy
from popcorn._models.swap import Unfit
from popcorn._runtime.graphs import generator_of
from popcorn._runtime.step_graph import generating, is_alone

DEVICES = ("cuda",)  # elsewhere the loop works too, but without a graph it gains nothing
_MOST_AHEAD = 4  # steps; when streaming, one


class _Watcher:
    """Follows the steps from the host, to stream their tokens and to find the last one."""

    def __init__(self, streamer: Any, may_stop: bool, generator: torch.Generator | None) -> None:
        self._streamer, self._may_stop, self._generator = streamer, may_stop, generator
        self._pending: list[tuple[Any, Any, Any]] = []
        self.count, self.has_ended = 0, False  # of the steps that are known to count

    def add(self, tokens: Tensor, goes_on: Tensor) -> None:
        copies = HostCopy(tokens) if self._streamer is not None else None, HostCopy(goes_on) if self._may_stop else None
        self._pending.append((*copies, self._generator and self._may_stop and self._generator.get_state()))
        if len(self._pending) > (_MOST_AHEAD if self._streamer is None else 1):
            self.read(leave=1)

    def read(self, leave: int = 0) -> None:
        due = self._pending[: len(self._pending) - leave]
        del self._pending[: len(due)]
        if due and self._may_stop and not self.has_ended:
            due[-1][1].read()  # one wait for all
        for tokens, goes_on, random_state in due:
            if self.has_ended:
                break
            self.count += 1
            if tokens:
                self._streamer.put(tokens.read().clone())  # a streamer may keep it, and pinned memory is scarce
            self.has_ended = bool(goes_on) and not goes_on.read()
            if self.has_ended and self._generator and is_alone():
                self._generator.set_state(random_state)


def _decode(
    decoder: Decoder, choose: Chooser, sequences: Tensor, logits: Tensor, criteria: Any, config: Any, streamer: Any
) -> Tensor:
    (batch, prompt), device, most = sequences.shape, sequences.device, _most_length(criteria)
    stops = [criterion for criterion in criteria if coverage.kind_of(criterion) != "MaxLengthCriteria"]
    pad = config._pad_token_tensor.to(device) if any(hasattr(stop, "eos_token_id") for stop in stops) else None
    unfinished, active = torch.ones(batch, dtype=torch.bool, device=device), decoder.cache.active[:batch]
    watcher, goes_on = _Watcher(streamer, bool(stops), generator_of(device) if config.do_sample else None), unfinished
    while True:
        tokens = choose(sequences, logits)
        tokens = tokens if pad is None else torch.where(unfinished, tokens, pad)
        sequences = torch.cat([sequences, tokens[:, None]], 1)
        for stop in stops:
            unfinished = unfinished > stop(sequences, None)
        if stops:
            goes_on = unfinished if batch == 1 else unfinished.any()
            active.copy_(goes_on)
        watcher.add(tokens, goes_on)
        if watcher.has_ended or sequences.shape[1] >= most:
            break
        logits = decoder(tokens)
    watcher.read()
    return sequences[:, : prompt + watcher.count].contiguous()


def _most_length(criteria: Any) -> int:
    return min(criterion.max_length for criterion in criteria if coverage.kind_of(criterion) == "MaxLengthCriteria")


def _output(sequences: Tensor, choose: Chooser, count: int, cache: Any) -> Any:
    from transformers.generation.utils import GenerateDecoderOnlyOutput

    name = next(field.name for field in fields(GenerateDecoderOnlyOutput) if field.name in CACHES)
    scores, logits = (None if kept is None else tuple(kept[:count]) for kept in (choose.scores, choose.logits))
    return GenerateDecoderOnlyOutput(sequences, scores, logits, **{name: cache})  # type: ignore[arg-type]


def _begin(
    model: Any, input_ids: Tensor, most_new: int, config: Any, inputs: dict[str, Any], prompted: list[Any]
) -> tuple[Decoder, Tensor]:
    """Runs the prompt, and returns its logits too. If `transformers` ran it, `prompted` gets its outputs."""
    cache, mask, positions = cache_in(inputs), inputs.get("attention_mask"), inputs["position_ids"]
    decoder = Decoder(model, cache, input_ids, most_new)
    try:
        logits = decoder.replay_prompt(input_ids, config, inputs)
        decoder.check()
        if logits is not None:
            return decoder, logits
        coverage.check_lengths(model, cache, mask, positions, most_new)
        prompted.append(
            decoder.prefill(input_ids) or model._prefill(input_ids, config, inputs, is_first_iteration=True)
        )
        logits, length = prompted[0].logits[:, -1], int(cache.get_seq_length())
        coverage.check_cache(cache, length, mask)
        real = logits.new_ones(len(logits), length, dtype=torch.bool) if mask is None else mask.to(logits.device).bool()
        decoder.take_over(real, positions[:, -1] + 1, logits)
    except Unfit:
        decoder.leave()
        raise
    return decoder, logits


def sample_loop(
    ordinary: Callable[..., Any],
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **inputs: Any,
) -> Any:
    """`ordinary` is the class's own `_sample`, which gets whatever is not covered."""
    arguments = input_ids, logits_processor, stopping_criteria, generation_config
    if input_ids.device.type not in DEVICES or synced_gpus:
        return ordinary(model, *arguments, synced_gpus, streamer, **inputs)
    with generating():
        cache, prompted, decoder = cache_in(inputs), list[Any](), None
        try:
            coverage.check_call(model, *arguments, inputs)
            most_new = _most_length(stopping_criteria) - input_ids.shape[1]
            decoder, logits = _begin(model, input_ids, most_new, generation_config, inputs, prompted)
        except Unfit as reason:
            LOG.info("generate takes the ordinary path, because %s", str(reason))
        if decoder is None:
            if prompted:  # the ordinary loop goes on from the prompt's outputs
                model = shallow_copy(model, _prefill=lambda *_, **__: prompted[0])
            return ordinary(model, *arguments, synced_gpus, streamer, **inputs)
        choose, as_dict = Chooser(logits_processor, generation_config), generation_config.return_dict_in_generate
        has_failed = True
        try:
            sequences = _decode(decoder, choose, input_ids, logits, stopping_criteria, generation_config, streamer)
            has_failed = False
        finally:
            decoder.finish(as_dict or coverage.outlives_call(model, cache), has_failed)
    if streamer is not None:
        streamer.end()
    return _output(sequences, choose, sequences.shape[1] - input_ids.shape[1], cache) if as_dict else sequences
