"""Every private name of torch and Triton that Popcorn uses. `tests/test_compat.py` checks what each is relied on for.

A row of `NAMES` is offered under its last word, without underscores: `from popcorn._compat import assert_async`.
It is the library's own object, so it costs nothing and Dynamo knows it. It is looked up on first use, so one that is
slow to import, or that only CUDA builds have, is written `_compat.name` where it is needed.
Private attributes of torch's objects are read by the functions at the end.
"""

import operator
import pkgutil
import sys
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar

import torch
from torch.nn import Module

_PATHS = """
    torch._C:_are_functorch_transforms_active
    torch._C:_functorch.get_interpreter_stack
    torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack

    torch._C:_FunctionBase
    torch._C:_InferenceMode
    torch._C:_current_autograd_node
    torch._C:_current_graph_task_id
    torch._C:_is_fwd_grad_enabled
    torch._C:_autograd._get_current_graph_task_keep_graph
    torch._C:_autograd._pop_saved_tensors_default_hooks
    torch._C:_autograd._push_saved_tensors_default_hooks
    torch._C:_autograd._top_saved_tensors_default_hooks
    torch.autograd:Variable._execution_engine.queue_callback
    torch.autograd.graph:_engine_run_backward

    torch._C:_DisableAutocast
    torch._C:_is_any_autocast_enabled
    torch._C:_get_deterministic_algorithms
    torch._C:_set_deterministic_algorithms
    torch._C:_get_mkldnn_enabled
    torch._C:_set_mkldnn_enabled

    torch._C:DisableTorchFunction
    torch._C:DispatchKey
    torch._C:DispatchKeySet
    torch._C:_ForceDispatchKeyGuard
    torch._C:_SetExcludeDispatchKeyGuard
    torch._C:_dispatch_tls_local_exclude_set
    torch._C:_dispatch_tls_local_include_set
    torch._C:_len_torch_dispatch_stack
    torch._C:_len_torch_function_stack
    torch._C:_pop_torch_dispatch_stack
    torch._C:_push_on_torch_dispatch_stack
    torch.overrides:_get_current_function_mode_stack
    torch.overrides:_pop_mode_temporarily
    torch.utils._mode_utils:no_dispatch
    torch.utils._python_dispatch:TorchDispatchMode
    torch.utils._python_dispatch:_disable_current_modes

    torch:Tensor._is_view
    torch:_assert_async
    torch:_check
    torch._C:_storage_Use_Count
    torch._C:_dynamo.guards._empty_strided_cpu
    torch._C:_dynamo.guards._empty_strided_cuda
    torch._C:_cuda_getCurrentRawStream
    torch._C:_cuda_getDevice

    torch._C:_nn.scaled_dot_product_attention
    torch:_foreach_copy_
    torch:_grouped_mm
    torch:_int_mm
    torch:_scaled_dot_product_cudnn_attention
    torch:_scaled_dot_product_efficient_attention
    torch:_scaled_dot_product_flash_attention
    torch:_scaled_dot_product_flash_attention_for_cpu
    torch:_scaled_mm
    torch:ops.aten._efficient_attention_forward
    torch:ops.aten._flash_attention_backward
    torch:ops.aten._flash_attention_forward

    torch._dispatch.python:enable_python_dispatcher
    torch._subclasses.fake_tensor:FakeTensor
    torch._subclasses.fake_tensor:FakeTensorMode
    torch._subclasses.fake_tensor:is_fake
    torch._subclasses.functional_tensor:FunctionalTensor
    torch._guards:TracingContext
    torch._guards:tracing

    torch:_disable_dynamo
    torch._dynamo:config
    torch._dynamo:graph_break
    torch._dynamo:maybe_mark_dynamic
    torch._dynamo.comptime:ComptimeContext
    torch._dynamo.comptime:comptime
    torch._dynamo.exc:FailOnRecompileLimitHit
    torch._dynamo.exc:RestartAnalysis
    torch._dynamo.symbolic_convert:InstructionTranslator
    torch._inductor:list_options
    torch._inductor.compile_fx:compile_fx
    torch._inductor.compile_fx:compile_fx_inner

    torch.distributed.distributed_c10d:_get_default_store
    torch.distributions:Distribution._validate_args
    torch.nn.modules.batchnorm:_NormBase
    torch.utils._pytree:tree_leaves

    triton.runtime._allocation:NullAllocator
    triton.runtime._allocation:_allocator
    triton.runtime._allocation:set_allocator
    triton.runtime.cache:triton_key
"""
NAMES = {path.replace(":", ".").rpartition(".")[2].lstrip("_"): path for path in _PATHS.split()} | {
    "cuda_sleep": "torch.cuda:_sleep",
    "functorch_config": "torch._functorch.config:",
}

DUAL_LEVEL = "_current_level"  # of torch.autograd.forward_ad, for warm paths that cannot afford `is_in_dual_level`
FORWARD_CLASS = "_forward_cls"  # of a Function's node: the class whose backward it calls
COMPILED_CALL = "_compiled_call_impl"  # what `module.compile()` sets
COMPILED_CHILD = "_orig_mod"  # where `torch.compile(module)` keeps the module
# Where torch.compile, checkpoint_wrapper and FSDP keep the module that they wrap, and where they are defined.
WRAPPED_CHILDREN = (COMPILED_CHILD, "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
WRAPPER_PACKAGES = ("torch._dynamo.eval_frame", "torch.distributed.algorithms._checkpoint", "torch.distributed.fsdp")
PENDING_COLLECTIVE = "AsyncCollectiveTensor"  # the class of a result that has yet to arrive
CONTEXT_PARALLEL = "torch.distributed.tensor.experimental._context_parallel._attention"
GLOBAL_HOOKS = tuple(
    getattr(torch.nn.modules.module, f"_global_{kind}_hooks")
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
)

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Missing(ImportError):
    """Not an AttributeError, which `hasattr` and `getattr` with a default would hide."""


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        found = pkgutil.resolve_name(NAMES[name])
    except (ImportError, AttributeError) as error:
        library = NAMES[name].replace(":", ".").partition(".")[0]
        release = getattr(sys.modules.get(library), "__version__", "")
        raise Missing(
            f"Popcorn needs {NAMES[name]}, which {library} {release} lacks ({error}); "
            f"upgrade Popcorn, or install an earlier {library}"
        ) from error
    if not isinstance(found, bool):  # a switch is read anew each time
        globals()[name] = found
    return found


def address(x: Any) -> int:
    """Of the C++ object behind a tensor or a storage, which may have several Python objects in turn."""
    return x._cdata


def is_in_dual_level() -> bool:
    """Whether forward-mode differentiation is under way."""
    return torch.autograd.forward_ad._current_level >= 0


def unbacked_size(least: int) -> Any:
    """A size that depends on data, for an op's fake form. `new_dynamic_size` would break Dynamo's graph by default."""
    shape_env = torch.library.get_ctx()._shape_env
    return least if shape_env is None else torch._library.fake_impl.allocate_size(shape_env, least)


def offer_shared_memory_limit() -> None:
    """Gives ROCm's device properties the name under which CUDA's have the most shared memory for a block."""
    properties: Any = torch.cuda._CudaDeviceProperties
    if not hasattr(properties, "shared_memory_per_block_optin"):
        properties.shared_memory_per_block_optin = property(operator.attrgetter("shared_memory_per_block"))


def unwrapped(op: Any) -> Any:
    """An operator overload without the Python that is around it."""
    return op._op


version_of = operator.attrgetter("_version")  # a tensor's count of writes in place
backward_hooks = operator.attrgetter("_backward_hooks")  # those that `register_hook` gave a tensor, if any
input_metadata = operator.attrgetter("_input_metadata")  # the shape and dtype of each gradient that a node takes


def at_trace_time(fn: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would import the compiler."""
    vars(fn)["_dynamo_marked_constant"] = True
    return fn


@at_trace_time
def may_break_graph() -> bool:
    """For code that Dynamo is tracing: whether it is without `fullgraph=True`."""
    return not __getattr__("InstructionTranslator").current_tx().one_graph


def replicates_implicitly(dtensor: Any) -> bool:
    """Whether the `DTensor` class is inside `implicit_replication`."""
    return dtensor._op_dispatcher._allow_implicit_replication


def context_parallel_mesh(attention: Any) -> Any:
    """From the function that `context_parallel` puts in place of PyTorch's attention."""
    return attention.__closure__[attention.__code__.co_freevars.index("device_mesh")].cell_contents


def is_load_balanced() -> bool:
    """Whether `context_parallel` has given each rank two pieces of the sequence."""
    return sys.modules[CONTEXT_PARALLEL]._cp_options.enable_load_balance


def children_of(module: Module) -> dict[str, Any]:
    return module._modules


def parameters_of(module: Module) -> dict[str, Any]:
    """Its own, including those that are None."""
    return module._parameters


def buffers_of(module: Module) -> dict[str, Any]:
    return module._buffers


def descendants(modules: Iterable[Module]) -> list[Any]:
    """These modules and all inside them. `Module.modules` takes five times as long, since it also builds names."""
    found: list[Any] = list(modules)
    for module in found:
        if module._modules:
            found.extend(child for child in module._modules.values() if child is not None)
    return found


def is_hooked(module: Module, harmless: tuple[str, ...]) -> bool:
    """Whether calling it runs a hook, other than forward hooks that come from the `harmless` packages."""
    if module._backward_hooks or module._backward_pre_hooks or any(GLOBAL_HOOKS):
        return True
    if module._forward_hooks or module._forward_pre_hooks:
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
            if not (getattr(hook, "__module__", None) or "").startswith(harmless):
                return True
    return False


class BufferWatcher(Module):
    """Calls `buffers_replaced` after `to_empty`, a move or a cast has given it new buffers."""

    def buffers_replaced(self) -> None:
        raise NotImplementedError

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        before = dict(self._buffers)
        super()._apply(fn, recurse)
        if any(self._buffers[name] is not buffer for name, buffer in before.items()):
            self.buffers_replaced()
        return self
