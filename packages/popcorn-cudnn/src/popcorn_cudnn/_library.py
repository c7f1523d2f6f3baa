"""Imports the cuDNN frontend."""

import contextlib
import functools
import importlib
import sys
import warnings
from typing import Any

import torch


@functools.cache
def frontend(module: str) -> Any:
    """The frontend may import the CuTe DSL in any call, which replaces the exception hook and adds warning filters.

    So the DSL is imported here, where both can be put back.
    """
    hook = sys.excepthook
    try:
        with warnings.catch_warnings(record=True):
            with contextlib.suppress(ImportError):  # attention, the norms and the delta rule work without it
                importlib.import_module("cutlass.cute")
            return importlib.import_module(f"cudnn.{module}")
    finally:
        sys.excepthook = hook


@functools.cache
def operator(module: str, name: str) -> Any:
    """An operator that importing `module` registers."""
    frontend(module)
    return getattr(torch.ops.cudnn, name).default
