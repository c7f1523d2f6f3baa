"""The lock around every decision. It is one for all ops: a kernel may call another op, and two could deadlock."""

import os
import sys
import threading
from contextlib import AbstractContextManager

_FORK_WAIT_SECONDS = 2.0

_lock = threading.RLock()
_held_for_fork = threading.local()
_forked_in_a_check = False


def deciding() -> AbstractContextManager[bool]:
    return _lock


def may_measure() -> bool:
    """Not in a DataLoader's worker, nor in a fork that may hold the locks of a check that will never finish."""
    data = sys.modules.get("torch.utils.data")
    return not _forked_in_a_check and not (data and data.get_worker_info())


def _before_fork() -> None:
    """A decision may be importing a module, which would stay half imported in the fork. A check takes too long."""
    _held_for_fork.held = _lock.acquire(timeout=_FORK_WAIT_SECONDS)


def _in_parent() -> None:
    if _held_for_fork.held:
        _lock.release()


def _in_child() -> None:
    global _lock, _forked_in_a_check
    _lock, _forked_in_a_check = threading.RLock(), _forked_in_a_check or not _held_for_fork.held


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
