"""Keeps caches and their graphs from one call of `generate` to the next, within bounds."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from popcorn._models.generation.cache import StepCache
from popcorn._runtime.step_graph import LOCK, drop_large_pools, free_large_pools

_MOST_IDLE = 8
_MOST_SHARE = 0.02  # of a GPU's memory, for all idle caches together
_MOST_HOST_BYTES = 2**26  # the same bound without a GPU


@dataclass
class Capture:
    graph: Any = None
    is_possible: bool | None = None  # None until one has been tried

    def replay(self) -> None:
        with LOCK:
            self.graph.replay()


@dataclass(eq=False)
class Session:
    """The cache and graphs for one state of a model, used by one call at a time. It holds no module or weight."""

    key: Hashable  # with the snapshot, all that its graphs take for granted
    snapshot: Any = None
    cache: StepCache | None = None
    step: Capture = field(default_factory=Capture)
    prompts: dict[int, Capture] | None = None  # by the lengths that a prompt is padded to, once they have been tried
    refusal: str = ""  # why the model's step is not covered
    warm_slots: set[int] = field(default_factory=set)  # the sizes of the cache at which the step has run
    owner: Any = None

    def drop_graphs(self) -> None:
        for capture in (self.step, *(self.prompts or {}).values()):
            capture.graph = None

    def free(self) -> None:
        self.drop_graphs()
        self.cache = None


IDLE: list[Session] = []  # the most recent first


def take(model: Any, key: Hashable) -> Session | None:
    with LOCK:
        for session in [*IDLE]:
            if session.owner() is model and session.key == key and session.snapshot.matches(model):
                IDLE.remove(session)
                return session
    return None


def keep(model: Any, session: Session, device: torch.device) -> None:
    room = _MOST_HOST_BYTES
    if device.type == "cuda":
        room = int(_MOST_SHARE * torch.cuda.get_device_properties(device).total_memory)
    session.owner = weakref.ref(model, _forget_orphans)
    with LOCK:
        IDLE[:] = [session, *IDLE][:_MOST_IDLE]
        for one in [*IDLE]:
            if one.cache and (size := one.cache.nbytes) <= room:
                room -= size
            else:
                one.free()


def _forget_orphans(_: object) -> None:
    with LOCK:
        IDLE[:] = [session for session in IDLE if session.owner() is not None]
        if not IDLE:  # so no training step will call `release`
            drop_large_pools()


def release() -> None:
    """Frees the caches and the graphs, as before a training step."""
    with LOCK:
        for session in [*IDLE]:
            session.free()
        free_large_pools()


def forget() -> None:
    with LOCK:
        IDLE.clear()
        free_large_pools()
