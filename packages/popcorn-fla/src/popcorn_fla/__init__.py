"""The `fla` backend: the Triton kernels of Flash Linear Attention."""

import importlib
import pkgutil

from popcorn.plugin import Backend, hookimpl
from popcorn_fla._backend import FLA

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


@hookimpl
def popcorn_backends() -> list[Backend]:
    return [FLA]
