"""The `aten` backend: PyTorch's own fused kernels."""

from popcorn.impls.aten import _attention, _convolutions, _experts, _gated_norms, _other_attention, _products, _rows  # noqa: F401
from popcorn.impls.aten._backend import ATEN

__all__ = ["ATEN"]
