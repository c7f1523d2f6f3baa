"""Asks an implementation's declared limits about a call on an H100."""

from dataclasses import replace

import pytest
import torch

import popcorn
from popcorn._records.record import Stack
from popcorn._registry import IMPLEMENTATIONS, limit_facts, unsupported
from popcorn.bench._cases.grid import template

H100 = Stack("cuda", "NVIDIA H100", "sm_90", "2.11.0", "3.6.0")


def spec_of(op):
    return popcorn.KERNELS[op]._spec


def refusal(op, name, grad=True, options=None, dtype=torch.bfloat16, **dims):
    """Dimensions that aren't given are 1."""
    if name not in IMPLEMENTATIONS[op]:
        pytest.skip(f"{name} is not installed")
    spec = spec_of(op)
    case = replace(template(spec, options or spec.options[0], dtype).resized(**dims), grad=grad)
    return unsupported(spec, IMPLEMENTATIONS[op][name], limit_facts(spec.facts(case), H100))
