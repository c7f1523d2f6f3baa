"""The `popcorn` backend: our own Triton kernels, in a folder for each family of ops.

A family's `__init__.py` has a row for each op, with its file and its limits. It must not import Triton.
"""

import importlib
import pkgutil

from popcorn.impls.triton._backend import POPCORN

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")

__all__ = ["POPCORN"]
