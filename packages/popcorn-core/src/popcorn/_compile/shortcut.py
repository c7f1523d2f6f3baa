"""Takes a custom op's calls from compiled code straight to its body.

`torch.library.custom_op` enters Python for autograd, returns to the dispatcher, and enters Python again for the body.
Compiled code runs without gradients and on plain tensors, where that round trip only costs time.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from popcorn._compat import DispatchKey, DispatchKeySet, disable_dynamo

_AUTOGRAD_KEYS = (DispatchKey.AutogradCPU, DispatchKey.AutogradCUDA)
# Any other key stands for something that has to see the call, such as a tracer, a dispatch mode or a tensor subclass.
_PLAIN_KEYS = functools.reduce(DispatchKeySet.add, (DispatchKey.CUDA, *_AUTOGRAD_KEYS), DispatchKeySet(DispatchKey.CPU))
_OTHER_KEYS = ~_PLAIN_KEYS.raw_repr()


def add_shortcut(library: torch.library.Library, name: str, body: Callable[..., Any]) -> None:
    """`body` is that of the custom op `name`. Its results must share no memory, as PyTorch no longer checks that."""
    for key in _AUTOGRAD_KEYS:
        general = torch.library.get_kernel(f"{library.ns}::{name}", key)
        library.impl(name, _kernel(body, general.call_boxed), key.name, with_keyset=True)


def _kernel(body: Callable[..., Any], general: Callable[..., Any]) -> Callable[..., Any]:
    @disable_dynamo
    def kernel(keys: Any, *args: Any) -> Any:
        return general(keys, *args) if torch.is_grad_enabled() or keys.raw_repr() & _OTHER_KEYS else body(*args)

    return kernel
