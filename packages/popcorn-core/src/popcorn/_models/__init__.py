"""Runs the modules of one model through Popcorn's ops."""

from popcorn._models.patching import patch, unpatch

__all__ = ["patch", "unpatch"]
