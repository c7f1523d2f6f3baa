"""The harness: grades implementations against the reference in float64, and times them."""

from popcorn.bench._check import check

__all__ = ["check"]
