"""Keeps a kernel whose backward cannot launch from ending the job.

A forward pass commits the job to its kernel: a checkpoint must recompute with the same one, and the inputs may be
freed. So the backward is tried before the first forward of each kind, where a failure gives way to the next candidate.
`second_order` covers a backward that fails all the same, and reports it here.
"""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from popcorn._autograd import as_tuple
from popcorn._compat import queue_callback
from popcorn._config.checkpoint import saved_tensor_hooks
from popcorn._dispatch.call import Call
from popcorn._dispatch.explanation import warn_of_skipping
from popcorn._dispatch.metadata import autocast, untraced
from popcorn._errors import one_line
from popcorn._records.blame import is_the_machines, lacks_memory
from popcorn._runtime.autocast import autocast_dtype
from popcorn.plugin import Implementation
from popcorn.spec._contract import Spec

_MOST_KINDS = 4096


class BackwardGuard:
    def __init__(self, spec: Spec, bar: Callable[[Implementation, Call, str, bool], None]) -> None:
        self._spec, self._bar = spec, bar
        self._tried: set[Hashable] = set()

    def try_once(self, impl: Implementation, kernel: Callable[..., Any], call: Call) -> None:
        """Runs both passes on the side, unless that was done for a call of this kind. Raises what the kernel does."""
        # Kernels are chosen and compiled by a length's magnitude, and by whether 16 divides it.
        sizes = [(n.bit_length(), not n % 16) if name in self._spec.varying else n for name, n in call.case.dims]
        kind = impl, call.device, call.variant, call.case.traits, *sizes
        # Anomaly detection raises for the caller's NaNs, which are not the kernel's fault.
        if kind in self._tried or torch.is_anomaly_enabled():
            return
        try:
            _run_both_passes(kernel, call)
        except Exception as error:
            if not lacks_memory(error):
                raise
        if len(self._tried) >= _MOST_KINDS:
            self._tried.clear()
        self._tried.add(kind)

    def on_failure(self, impl: Implementation, call: Call) -> Callable[[Exception], None]:
        """For a backward that raised in the job's own pass: bars the kernel, or raises again if it isn't at fault."""
        call = call._replace(arguments={})

        def give_up(error: Exception) -> None:
            if lacks_memory(error):
                raise error
            if call.device.type == "cuda":
                torch.cuda.synchronize(call.device)  # raises if the context is dead
            reason, for_now = f"raised {one_line(error)} in its backward", is_the_machines(error)
            # Not before the pass ends, as checkpoints still have to recompute with this kernel.
            queue_callback(lambda: self._bar(impl, call, reason, for_now))
            warn_of_skipping(impl, reason)

        return give_up


def _run_both_passes(kernel: Callable[..., Any], call: Call) -> None:
    """On the caller's tensors, but outside its graph, its dispatch modes and its hooks for saved tensors."""
    dtype = autocast_dtype(call.device)
    hooks = saved_tensors_hooks(Tensor.detach, lambda x: x) if saved_tensor_hooks(True) else contextlib.nullcontext()
    with untraced(), torch.enable_grad(), hooks:
        # Views, because autocast would keep its copy of a leaf until the caller's block ends.
        values = [
            x.detach().requires_grad_().view_as(x) if isinstance(x, Tensor) and x.requires_grad else x
            for x in call.arguments.values()
        ]
        with autocast(call.device, dtype):
            outputs = [y for y in as_tuple(kernel(*values)) if y is not None and y.requires_grad]
        if outputs:
            inputs = [x for x in values if isinstance(x, Tensor) and x.requires_grad]
            torch.autograd.grad(outputs, inputs, [torch.ones_like(y) for y in outputs], allow_unused=True)
