"""The `chunked` backend: plain PyTorch with a better algorithm than the reference's."""

import importlib
import pkgutil

from popcorn.impls.chunked._backend import CHUNKED

__all__ = ["CHUNKED"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
