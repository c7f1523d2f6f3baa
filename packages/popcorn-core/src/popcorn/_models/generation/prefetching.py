"""Finds out whether an op has a kernel that reads its weights early. No kernel of a step writes to a weight."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from popcorn._config import SCOPE
from popcorn._errors import DispatchError
from popcorn._records.record import REFERENCE

_KNOWN: dict[Hashable, bool] = {}  # so that a capture makes the calls that the step before it has had checked
_MOST_KNOWN = 1024


def prefetches(op: Any, *arguments: Any) -> bool:
    """Whether a kernel would run this call with `prefetch=True`."""
    key = op, SCOPE.get(), *[(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for x in arguments]
    if (found := _KNOWN.get(key)) is None:
        try:
            choice = op.explain(*arguments, prefetch=True, validate=False, bench=False)
            found = choice.winner != REFERENCE or bool(choice._rivals)  # which a step's first run measures
        except DispatchError:  # the backend that is forced has no such kernel
            found = False
        if len(_KNOWN) >= _MOST_KNOWN:
            _KNOWN.clear()
        _KNOWN[key] = found
    return found


def prefetched(op: Any, *arguments: Any) -> Any:
    """Calls the op, with `prefetch` if a kernel takes that."""
    return op(*arguments, prefetch=prefetches(op, *arguments))
