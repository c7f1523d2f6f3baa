"""The `stock` backend: what a model would call without Popcorn. It runs without a pass, so it takes no risks."""

from popcorn.impls.stock import _attention, _layers  # noqa: F401
from popcorn.impls.stock._backend import STOCK

__all__ = ["STOCK"]
