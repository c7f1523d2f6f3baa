"""For the kernels that FLA launches only from inside an autograd Function or a compiled one."""

from types import SimpleNamespace
from typing import Any

from torch import Tensor

from popcorn import _compat


class Context(SimpleNamespace):
    """Stands in for autograd's, so that a Function's two halves can be called as plain functions.

    The forward leaves its residuals in `saved_tensors`. The backward gets a new one, with what it reads.
    """

    _fwd_used_autocast, _dtype = False, None

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors


def recompiling() -> Any:
    """Raises Dynamo's recompile limit. Past it, FLA's compiled helpers raise, or run eagerly and round differently."""
    return _compat.config.patch(recompile_limit=256)
