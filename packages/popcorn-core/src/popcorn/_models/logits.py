"""Model outputs whose logits are only computed if someone reads them."""

import functools
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import InitVar, dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._compat import assert_async
from popcorn._models.host import is_readable
from popcorn._models.linear import is_transformed, product_dtype

_WAY_OUT = 'read them sooner, or patch with skip=["linear_cross_entropy"]'
_CHANGED = f"outputs.logits are computed when first read, but lm_head has changed since the forward pass; {_WAY_OUT}"
_SUMS = 1021  # a prime, so that moving a row or a column of a weight moves its entries to other sums
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _word(x: Tensor) -> torch.dtype:
    """The widest integers as which x can be read in place. A compiler fuses a view only if it keeps the width."""
    size = x.dtype.itemsize
    if torch.compiler.is_compiling() or is_transformed():
        return _INTEGERS[size]
    return _INTEGERS[size if x.numel() * size % 8 or x.storage_offset() * size % 8 else 8]


def _checksum(x: Tensor, word: torch.dtype) -> Tensor:
    """Exact sums of x's bits, found in one pass on its device.

    Fused optimizers and writes through `.data` leave `_version` as it is, so only the values can show a change.
    """
    words = x.detach().reshape(-1).view(word)
    whole = len(words) // _SUMS * _SUMS
    return torch.cat([words[:whole].view(-1, _SUMS).sum(0, dtype=word), words[whole:]])


class PendingLogits:
    """Wrappers that walk over a model's outputs pass this on. Accelerate's also looks at `dtype` and calls `float`."""

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, softcap: float | None, product: Any = F.linear
    ) -> None:
        self._hidden, self._weight, self._bias, self._softcap, self._product = hidden, weight, bias, softcap, product
        self.dtype = self._product_dtype = product_dtype(hidden)
        self._checksums = [(x, x.dtype, _checksum(x, _word(x))) for x in (weight, bias) if x is not None]
        self._logits: Tensor | None = None

    def float(self) -> "PendingLogits":
        self.dtype = torch.float32
        return self

    def compute(self) -> Tensor:
        if self._logits is None:
            self._check_weight()
            with torch.enable_grad(), torch.autocast(self._hidden.device.type, enabled=False):
                operands = self._hidden, self._weight, self._bias
                z = self._product(*(x if x is None else x.to(self._product_dtype) for x in operands))
                self._logits = z if self._softcap is None else torch.tanh(z / self._softcap) * self._softcap
        return self._logits.to(self.dtype)

    def _check_weight(self) -> None:
        readable = is_readable(self._hidden)
        if readable and not self._weight.untyped_storage().size():
            raise RuntimeError(f"logits are computed when first read, but lm_head is sharded again; {_WAY_OUT}")
        for x, dtype, before in self._checksums:
            now = _checksum(x, before.dtype) if (x.dtype, x.device) == (dtype, before.device) else None
            if now is None or now.shape != before.shape or (readable and not torch.equal(now, before)):
                raise RuntimeError(_CHANGED)
            if not (readable or is_transformed()):
                assert_async((now == before).all(), _CHANGED)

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
