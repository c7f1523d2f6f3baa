"""Imports Transformer Engine, and puts back the settings that it changes on import."""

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

    nested_trace = config.error_on_nested_jit_trace
    try:
        with warnings.catch_warnings(record=True):  # it adds filters, and warns if JAX is there without its extension
            return importlib.import_module(f"transformer_engine.pytorch.{module}")
    finally:
        config.error_on_nested_jit_trace = nested_trace


@functools.cache
def extension() -> Any:
    engine("constants")  # which loads it
    return importlib.import_module("transformer_engine_torch")


def te_dtype(dtype: torch.dtype) -> Any:
    return engine("constants").TE_DType[dtype]


def matrix(x: Tensor) -> Tensor:
    """The extension ignores strides, and its norms take exactly two axes."""
    return dense(x).view(-1, x.shape[-1])
