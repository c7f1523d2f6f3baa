"""Runs plain PyTorch on tensors that no kernel can read: those of subclasses, and those under a transform."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from torch.overrides import TorchFunctionMode

from popcorn import _autograd
from popcorn._compat import replicates_implicitly
from popcorn._dispatch.call import transforms
from popcorn._errors import DispatchError
from popcorn._records.record import REFERENCE


@contextlib.contextmanager
def opaque_modes(op: str, impl: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if impl != REFERENCE and (reason := transforms()):
            advice = "omit backend= to let Popcorn choose"
            stack.enter_context(_OnlyAutograd(f"{op}: {impl} cannot run with {reason}; {advice}"))
        # References make plain tensors, such as positions, which DTensor refuses to meet unless it is told to.
        module = sys.modules.get("torch.distributed.tensor")
        if module and not replicates_implicitly(module.DTensor):
            from torch.distributed.tensor.experimental import implicit_replication

            stack.enter_context(implicit_replication())
        yield


class _OnlyAutograd(TorchFunctionMode):
    """Refuses the passes that `differentiable` joins.

    A transform's tensors need not say that they require a gradient. It would then differentiate a forward pass that
    was never meant for that, and get wrong derivatives without an error.
    """

    def __init__(self, message: str) -> None:
        super().__init__()
        self._message = message

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame: Any = sys._getframe()
        while frame:
            if frame.f_globals is vars(_autograd):
                raise DispatchError(self._message)
            frame = frame.f_back
        return func(*args, **(kwargs or {}))
