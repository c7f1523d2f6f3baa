"""Runs a model's steps for one call of `generate`, from a graph once it has one."""

import contextlib
import functools
import logging
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from popcorn._config import for_a_graph
from popcorn._errors import one_line
from popcorn._models.generation import sessions
from popcorn._models.generation.cache import StepCache, empty_out, layout_of, rows_for, windows_of
from popcorn._models.generation.coverage import check_model, modes_of, precision_of, snapshot_of
from popcorn._models.generation.prompt import is_plain_prompt, padded, padded_lengths, prefill, run_prompt
from popcorn._models.generation.sessions import Capture, Session
from popcorn._models.generation.step import step
from popcorn._models.swap import Unfit
from popcorn._records.blame import lacks_memory
from popcorn._runtime.autocast import autocast_dtype
from popcorn._runtime.step_graph import LOCK, capture_step, is_alone, stepping, warming_up

LOG = logging.getLogger("popcorn.generate")
_FIRST_TOKENS = 128  # new tokens that the cache has room for at the start


class Decoder:
    """Begins with `replay_prompt`, or else with `take_over` once the prompt has filled the cache of `transformers`."""

    cache: Any

    def __init__(self, model: Any, own_cache: Any, input_ids: Tensor, most_new: int) -> None:
        self._model, self._own_cache, self._device = model, own_cache, input_ids.device
        self._rows, self._room = rows_for(len(input_ids)), min(most_new, _FIRST_TOKENS)
        self._precision, self._session = precision_of(model), Session(None)
        self._lengths: list[int] = []  # that a plain prompt may be padded to
        self._longest = 0
        self.check = functools.cache(partial(check_model, model, self._device))

    @contextlib.contextmanager
    def _modes(self) -> Iterator[None]:
        with self._precision, stepping(), for_a_graph():
            yield

    def _key(self) -> Hashable:
        with self._precision:
            return self._rows, windows_of(self._own_cache), modes_of(self._device)

    def _take_session(self) -> Session:
        """A new one comes after the prompt, which may leave marks on modules."""
        if self._session.owner is None:
            key = self._key()
            self._session = sessions.take(self._model, key) or Session(key, snapshot_of(self._model))
        return self._session

    def replay_prompt(self, input_ids: Tensor, config: Any, inputs: dict[str, Any]) -> Tensor | None:
        """The logits that follow a plain prompt, if an earlier call has prepared for that.

        A graph runs none of the model's code, so `check` may come after it, while the device is busy.
        """
        if len(input_ids) > 1:
            return None
        session = self._session = sessions.take(self._model, self._key()) or self._session
        if not session.prompts:
            self.check()
        if not is_plain_prompt(self._model, input_ids, config, inputs):
            self.leave()  # such a prompt may change the model, as when it switches the rotary frequencies
            return None
        self._lengths = padded_lengths(self._model, self._own_cache) if session.prompts is None else [*session.prompts]
        self._longest, length = max(self._lengths, default=0), input_ids.shape[1]
        if not (session.cache and session.prompts and (tokens := self._padded_length(length))):
            return None
        self.cache, self._length = session.cache, length
        with self._precision, stepping():
            self.cache.prompt[:, :tokens] = padded(input_ids, tokens)
            self._run_prompt(session.prompts[tokens], length, tokens)
        self.cache.active.fill_(True)
        self._real = torch.ones_like(input_ids, dtype=torch.bool)
        return self.cache.logits

    def _padded_length(self, length: int) -> int:
        return next((tokens for tokens in self._lengths if 0 < length <= tokens), 0)

    def prefill(self, input_ids: Tensor) -> Any:
        """The outputs for a prompt that a later call could replay, and None for any other."""
        if not (tokens := self._padded_length(input_ids.shape[1])):
            return None
        with self._precision:
            return prefill(self._model, input_ids, tokens, self._own_cache)

    def _run_prompt(self, capture: Capture, length: int, tokens: int) -> None:
        self._reserve(max(self._longest, length + self._room))
        self.cache.start_after(length)
        if capture.graph is None:
            self.check()
        self._replay(capture, partial(run_prompt, self._model, self.cache, tokens, self._own_cache))

    def _prepare_for_prompts(self) -> None:
        """Captures the prompts' graphs at the end of the first call, so that no later call waits for their kernels."""
        session = self._session
        session.prompts = {tokens: Capture() for tokens in self._lengths}
        try:
            for tokens, capture in session.prompts.items():
                with self._precision, stepping():
                    self.cache.start_after(1)
                    run_prompt(self._model, self.cache, tokens, self._own_cache)
                    self._run_prompt(capture, 1, tokens)
                if capture.is_possible is False:
                    session.prompts = {}
                    break
        except Exception as error:  # as in `take_over`
            session.prompts = {}
            LOG.info("generate runs each prompt without a graph, as a padded one raised %s", one_line(error))

    def take_over(self, real: Tensor, positions: Tensor, logits: Tensor) -> None:
        """If this raises `Unfit`, the cache of `transformers` is as it was."""
        session, filled = self._take_session(), self._own_cache
        self._real, self._length = real, real.shape[1]
        try:
            if session.refusal:
                raise Unfit(session.refusal)
            with self._modes():
                if not session.cache or session.cache.layout != layout_of(filled):
                    session.free()
                    session.cache = StepCache(filled, self._rows, logits, autocast_dtype(self._device))
                self.cache = session.cache
                self._reserve(max(self._length + self._room, self._longest))
                self.cache.load(filled, real, positions)
                if self.cache.slots not in session.warm_slots:
                    self._warm_up()  # with no row active, so that a failure can still take the ordinary path
        except Exception as error:  # the step runs the model's own code, around stand-ins that it may not expect
            reason = str(error) if isinstance(error, Unfit) else f"its step raised {one_line(error)}"
            session.refusal, self.cache = "" if lacks_memory(error) else reason, None
            session.free()
            raise Unfit(reason) from None
        self.cache.active[: len(real)] = True
        empty_out(filled)

    def _reserve(self, tokens: int) -> None:
        session = self._session
        was_warm = self.cache.slots in session.warm_slots
        has_moved = self.cache.reserve(tokens, before_moving=session.drop_graphs)
        if was_warm and not has_moved:  # every layer has a window, and that is full
            session.warm_slots.add(self.cache.slots)

    def _warm_up(self) -> None:
        with warming_up():
            step(self._model, self.cache)
        self._session.warm_slots.add(self.cache.slots)

    def _replay(self, capture: Capture, run: Callable[[], None]) -> None:
        """Does what `run` does, from a graph if there is one or one can be made."""
        if capture.graph is None and capture.is_possible is not False and self._device.type == "cuda":
            with LOCK:
                try:
                    if is_alone():
                        capture.graph = capture_step(run, self._device, may_wait=not capture.is_possible)
                        capture.is_possible = True
                except RuntimeError as error:
                    capture.is_possible = capture.is_possible if lacks_memory(error) else False
                    LOG.info("generate runs without a graph, as capturing one raised %s", one_line(error))
        (capture.replay if capture.graph else run)()

    def __call__(self, tokens: Tensor) -> Tensor:
        """The logits that follow these tokens. The next call overwrites them."""
        session, self._length = self._session, self._length + 1
        self.cache.tokens[: len(tokens), 0] = tokens
        if session.step.graph and self._length < self.cache.slots:
            session.step.replay()
        else:
            with self._modes():
                self._reserve(self._length + 1)
                if self.cache.slots in session.warm_slots:
                    self._replay(session.step, partial(step, self._model, self.cache))
                else:
                    self._warm_up()
        return self.cache.logits[: len(tokens)]

    def finish(self, returns_cache: bool, has_failed: bool) -> None:
        if returns_cache:
            self.cache.store(self._own_cache, self._real)
        if self._lengths and self._session.prompts is None and not has_failed:
            self._prepare_for_prompts()
        self.leave()

    def leave(self) -> None:
        if self._session.snapshot:
            sessions.keep(self._model, self._session, self._device)
        self._session = Session(None)
