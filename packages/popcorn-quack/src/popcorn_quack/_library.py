"""Imports QuACK, and puts back the settings that it and the CuTe DSL change on import."""

import functools
import importlib
import sys
import warnings
from typing import Any

import torch


@functools.cache
def quack(module: str) -> Any:
    from popcorn._compat import config

    hook, limit = sys.excepthook, config.recompile_limit
    try:
        with warnings.catch_warnings(record=True):  # newer DSLs deprecate dozens of the names that QuACK uses
            return importlib.import_module(f"quack.{module}")
    finally:
        sys.excepthook, config.recompile_limit = hook, limit


@functools.cache
def cute_dtype(dtype: torch.dtype | None) -> Any:
    return dtype and quack("cute_dsl_utils").torch2cute_dtype_map[dtype]
