"""Every private name of torch and Triton that Popcorn uses. `tests/test_compat.py` checks what each is relied on for.

A row of `NAMES` is offered under its last word, without underscores: `from popcorn._compat import assert_async`.
It is the library's own object, so it costs nothing and Dynamo knows it. It is looked up on first use, so one that is
slow to import, or that only CUDA builds have, is written `_compat.name` where it is needed.
"""

import pkgutil
import sys
from typing import Any

import torch

_PATHS = """
    torch._C:_are_functorch_transforms_active
    torch._C:_functorch.get_interpreter_stack
    torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack

    torch._C:_FunctionBase
    torch._C:_current_autograd_node
    torch._C:_current_graph_task_id
    torch._C:_is_fwd_grad_enabled
    torch._C:_autograd._get_current_graph_task_keep_graph
    torch._C:_autograd._pop_saved_tensors_default_hooks
    torch._C:_autograd._push_saved_tensors_default_hooks
    torch._C:_autograd._top_saved_tensors_default_hooks
    torch.autograd:Variable._execution_engine.queue_callback

    torch._C:_DisableAutocast
    torch._C:_is_any_autocast_enabled
    torch._C:_get_deterministic_algorithms
    torch._C:_set_deterministic_algorithms
    torch._C:_get_mkldnn_enabled
    torch._C:_set_mkldnn_enabled

    torch._C:DisableTorchFunction
    torch._C:DispatchKey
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

    torch._dynamo:graph_break
    torch._dynamo:maybe_mark_dynamic
    torch._dynamo.comptime:comptime
    torch._dynamo.exc:RestartAnalysis
    torch._dynamo.symbolic_convert:InstructionTranslator
    torch._inductor:list_options
    torch._inductor.compile_fx:compile_fx
    torch._inductor.compile_fx:compile_fx_inner

    torch.distributed.distributed_c10d:_get_default_store
    torch.nn.modules.batchnorm:_NormBase
    torch.nn.modules.module:_global_backward_hooks
    torch.nn.modules.module:_global_backward_pre_hooks
    torch.nn.modules.module:_global_forward_hooks
    torch.nn.modules.module:_global_forward_pre_hooks
    torch.utils._pytree:tree_leaves

    triton.runtime.cache:triton_key
"""
NAMES = {path.replace(":", ".").rpartition(".")[2].lstrip("_"): path for path in _PATHS.split()} | {
    "cuda_sleep": "torch.cuda:_sleep",
    "dynamo_config": "torch._dynamo:config",
    "functorch_config": "torch._functorch.config:",
}


class Missing(ImportError):
    """Not an AttributeError, which `hasattr` and `getattr` with a default would hide."""


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        found = globals()[name] = pkgutil.resolve_name(NAMES[name])
    except (ImportError, AttributeError) as error:
        library = NAMES[name].replace(":", ".").partition(".")[0]
        release = getattr(sys.modules.get(library), "__version__", "")
        raise Missing(
            f"Popcorn needs {NAMES[name]}, which {library} {release} lacks ({error}); "
            f"upgrade Popcorn, or install an earlier {library}"
        ) from error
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


def unwrapped(op: Any) -> Any:
    """An operator overload without the Python that is around it."""
    return op._op
