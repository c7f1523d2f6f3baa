"""Imports FlashQLA."""

import functools
import importlib
import os
import sys
import warnings
from typing import Any

# TileLang sets these for its copy of TVM, and keeps its own note of each.
_VARIABLES = ("PYTHONPATH", "TVM_LIBRARY_PATH", "TL_CUTLASS_PATH", "TL_TEMPLATE_PATH")


@functools.cache
def library(module: str) -> Any:
    """A module of FlashQLA. What TileLang's import does to the search path and the exception hook is put back."""
    hook, path, variables = sys.excepthook, [*sys.path], {name: os.environ.get(name) for name in _VARIABLES}
    try:
        with warnings.catch_warnings():
            return importlib.import_module(f"flash_qla.{module}")
    finally:
        sys.excepthook, sys.path[:] = hook, path
        for name, value in variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
