"""The `popcorn` backend: our own Triton kernels and their limits. Each is imported when it is first a candidate."""

from popcorn.impls._first_party import _attention, _losses, _norms, _pointwise, _products, _recurrences  # noqa: F401
from popcorn.impls._first_party._backend import POPCORN

__all__ = ["POPCORN"]
