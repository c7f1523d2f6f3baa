"""Imports Transformer Engine, and puts back what it changes on import."""

import functools
import importlib
import warnings
from typing import Any

import torch
from torch import Tensor

from popcorn.plugin import dense


@functools.cache
def engine(module: str) -> Any:
    from torch._dynamo import config

    patched = [(config, "error_on_nested_jit_trace"), *((torch.nn.Module, n) for n in ("float", "half", "bfloat16"))]
    before = [(owner, name, getattr(owner, name)) for owner, name in patched]
    try:
        with warnings.catch_warnings(record=True):  # it adds filters, and warns if JAX is there without its extension
            return importlib.import_module(f"transformer_engine.pytorch.{module}")
    finally:
        for owner, name, value in before:
            setattr(owner, name, value)


@functools.cache
def extension() -> Any:
    engine("constants")  # which loads it
    return importlib.import_module("transformer_engine_torch")


def te_dtype(dtype: torch.dtype) -> Any:
    return engine("constants").TE_DType[dtype]


def matrix(x: Tensor) -> Tensor:
    """The extension ignores strides, and its norms take exactly two axes."""
    return dense(x).view(-1, x.shape[-1])
