"""Agreement between the ranks of a distributed job.

The first rank to meet a kind of call publishes its choice in the job's key-value store, and the others adopt it.
Nobody waits for another rank, so ranks may make different calls in any order.
"""

import hashlib
import os
import weakref
from collections.abc import Hashable
from typing import Any

import torch.distributed as dist

from popcorn import _compat
from popcorn._errors import one_line, warn_once
from popcorn.spec._case import Case
from popcorn.spec._contract import Spec

_ANSWERS: weakref.WeakKeyDictionary[Any, dict[str, str]] = weakref.WeakKeyDictionary()  # by process group
_forked = False


def _after_fork() -> None:
    """A data loader's worker inherits the connection to the store, and must not talk over its parent."""
    global _forked
    _forked = _forked or _in_group()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def are_present() -> bool:
    return _in_group() and not _forked and dist.get_world_size() > 1


def are_expected() -> bool:
    """Whether a launcher started several ranks, and this one has not joined them yet."""
    return os.environ.get("WORLD_SIZE", "1") not in ("", "0", "1") and dist.is_available() and not _in_group()


def kind_of(spec: Spec, case: Case) -> Hashable:
    """Lengths count by their power of two, which keeps the store small however many there are."""
    dims = tuple((name, int(size - 1).bit_length() if name in spec.varying else size) for name, size in case.dims)
    return spec.name, spec.variant(case), dims, case.traits


def agree(question: object, answer: str, publish: bool = True) -> str:
    """The first answer that any rank gave. `question` must have the same repr on every rank."""
    store, known = _compat.get_default_store(), _ANSWERS.setdefault(dist.group.WORLD, {})
    key = "popcorn/" + hashlib.sha256(repr(question).encode()).hexdigest()[:32]
    if key not in known:
        try:
            if not publish and not store.check([key]):
                return answer
            known[key] = store.compare_set(key, "", answer).decode()
        except RuntimeError as error:  # the process that served the store has gone
            warn_once("store", f"cannot reach the other ranks ({one_line(error)}), so this one chooses alone")
            known[key] = answer
    return known[key]
