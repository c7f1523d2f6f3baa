"""The harness: grades implementations against the reference in float64, and times them."""

from popcorn.bench._check import check
from popcorn.bench._suite import suite

__all__ = ["check", "suite"]
