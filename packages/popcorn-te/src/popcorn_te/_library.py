"""Imports Transformer Engine, and puts back what it changes on import."""

import contextlib
import ctypes
import functools
import importlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from popcorn.plugin import dense


@contextlib.contextmanager
def _cudnn_of_torch() -> Iterator[None]:
    """Makes TE load PyTorch's cuDNN. It prefers the system's, which fails to load beside another version."""
    home = Path(torch.__file__).parents[1] / "nvidia" / "cudnn"
    parts = [] if "CUDNN_HOME" in os.environ else sorted(home.glob("lib/libcudnn*.so.*"))
    for part in parts:
        ctypes.CDLL(str(part))
    if parts:
        os.environ["CUDNN_HOME"] = str(home)
    try:
        yield
    finally:
        if parts:
            del os.environ["CUDNN_HOME"]


@functools.cache
def engine(module: str) -> Any:
    from popcorn._compat import config

    patched = [(config, "error_on_nested_jit_trace"), *((torch.nn.Module, n) for n in ("float", "half", "bfloat16"))]
    before = [(owner, name, getattr(owner, name)) for owner, name in patched]
    try:
        # It adds filters, and warns if JAX is there without its extension.
        with warnings.catch_warnings(record=True), _cudnn_of_torch():
            return importlib.import_module(f"transformer_engine.pytorch.{module}")
    finally:
        for owner, name, value in before:
            setattr(owner, name, value)


@functools.cache
def extension() -> Any:
    engine("constants")  # importing this loads the extension
    return importlib.import_module("transformer_engine_torch")


def te_dtype(dtype: torch.dtype) -> Any:
    return engine("constants").TE_DType[dtype]


def matrix(x: Tensor) -> Tensor:
    """The extension ignores strides, and its norms take exactly two axes."""
    return dense(x).view(-1, x.shape[-1])
