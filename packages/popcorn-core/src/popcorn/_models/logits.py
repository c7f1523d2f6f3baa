"""Model outputs whose logits are only computed if someone reads them."""

import functools
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import InitVar, dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._errors import warn_once
from popcorn._models.linear import product_dtype

_WAY_OUT = 'read them sooner, or patch with skip=["linear_cross_entropy"]'


class PendingLogits:
    """Wrappers that walk over a model's outputs pass this on. Accelerate's also looks at `dtype` and calls `float`."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, softcap: float | None) -> None:
        self._hidden, self._weight, self._bias, self._softcap = hidden, weight, bias, softcap
        self.dtype = self._product_dtype = product_dtype(hidden)
        self._version = None if torch.compiler.is_compiling() else weight._version
        self._logits: Tensor | None = None

    def float(self) -> "PendingLogits":
        self.dtype = torch.float32
        return self

    def compute(self) -> Tensor:
        if self._logits is None:
            self._check_weight()
            with torch.enable_grad(), torch.autocast(self._hidden.device.type, enabled=False):
                operands = self._hidden, self._weight, self._bias
                z = F.linear(*(x if x is None else x.to(self._product_dtype) for x in operands))  # type: ignore[arg-type]
                self._logits = z if self._softcap is None else torch.tanh(z / self._softcap) * self._softcap
        return self._logits.to(self.dtype)

    def _check_weight(self) -> None:
        if torch.compiler.is_compiling():
            return
        if not self._weight.untyped_storage().size():
            raise RuntimeError(f"logits are computed when first read, but lm_head is sharded again; {_WAY_OUT}")
        if self._version not in (None, self._weight._version):
            warn_once("late logits", f"logits are computed when first read, and lm_head has changed since; {_WAY_OUT}")

    def __repr__(self) -> str:
        return "<logits that are computed when read as outputs.logits>"


def _computed(value: Any) -> Any:
    return value.compute() if type(value) is PendingLogits else value


_LOGITS = property(lambda output: output.get("logits"), lambda output, x: OrderedDict.__setitem__(output, "logits", x))


@functools.cache
def with_pending_logits(stock: Any) -> Callable[..., Any]:
    """A subclass of this `ModelOutput`. Only `items` and `values` show that the logits are pending."""

    @dataclass(init=False, repr=False, eq=False)
    class Output(stock):
        # Not a field any more, because FSDP reads every field.
        logits: InitVar[Any] = _LOGITS

        def __init__(self, items: Any = (), **fields: Any) -> None:
            for name, value in (dict(items) | fields).items():
                if value is not None:
                    self[name] = value

        def __getitem__(self, key: Any) -> Any:
            return _computed(list(self.values())[key] if isinstance(key, int) else super().__getitem__(key))

        def get(self, key: str, default: Any = None) -> Any:
            return _computed(super().get(key, default))

        def __reduce__(self) -> tuple[Any, ...]:
            return stock, ({name: self[name] for name in self},)

    Output.__name__ = Output.__qualname__ = stock.__name__
    return Output
