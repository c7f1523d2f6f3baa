"""The `cudnn` adapters, through the frontend's own checks and graph builders, up to each plan or launch."""

import contextlib
import os
from types import SimpleNamespace

import torch

from backends import interpreter, rehearsal


def patch():
    """Each operator's CUDA implementation runs on CPU tensors. Its graph is validated, and never built."""
    os.environ["CUDNN_FRONTEND_CPP_LAUNCHER"] = "0"
    rehearsal.compile_cute_for_hopper()
    import cudnn
    from cudnn import _device
    from cudnn.linear_attention.ops import gdn
    from cudnn.ops.norm import layernorm, rmsnorm
    from cudnn.sdpa.fwd import torch_op as sdpa

    for name in ("build_operation_graph", "create_execution_plans", "check_support", "build_plans", "execute"):
        setattr(cudnn.pygraph, name, lambda self, *args, **kwargs: None)
    cudnn.pygraph.get_workspace_size = lambda self: 0
    rmsnorm.get_handle = layernorm.get_handle = sdpa._get_handle = lambda device: None
    _device._driver = lambda: None
    lowerable = cudnn.pygraph._backend_lowerable  # a norm's graph would be handed to cuDNN itself, which needs a GPU
    cudnn.pygraph._backend_lowerable = lambda self: "NORM" not in self._nodes[0].node_type.name and lowerable(self)
    gdn.select_plan = lambda graph, name: graph.validate()
    gdn.make_execution_resources, gdn.execute_graph = lambda *_: (None, None), lambda *_: None
    rmsnorm._lib.impl("rmsnorm", rmsnorm._rmsnorm_impl_on_device, "CPU")
    rmsnorm._lib.impl("rmsnorm_bwd", rmsnorm._rmsnorm_bwd_impl_on_device, "CPU")
    layernorm._lib.impl("layernorm", layernorm._layernorm_impl_on_device, "CPU")
    layernorm._lib.impl("layernorm_bwd", layernorm._layernorm_bwd_impl_on_device, "CPU")
    sdpa._lib.impl("sdpa_fwd", sdpa._sdpa_fwd_impl, "CPU")
    sdpa._lib.impl("sdpa_bwd", sdpa._sdpa_bwd_impl, "CPU")
    patch_convolutions()


def patch_convolutions():
    """These are compiled for real, and manage their own streams."""
    from cudnn.causal_conv1d_bulk_sm100 import api, backward
    from cudnn.causal_conv1d_update_sm100 import api as update

    for plan in (api.CausalConv1dBulkFwdSm100, backward.CausalConv1dBulkBwdPrototype, update._CausalConv1dUpdatePlan):
        plan._require_cuda = staticmethod(lambda *_: None)
    torch.cuda.is_available, torch.cuda.current_device = lambda: True, lambda: 0
    torch.cuda.device = torch.cuda.stream = lambda _: contextlib.nullcontext()
    torch.cuda.current_stream = lambda device=None: SimpleNamespace(cuda_stream=0)
    torch.Tensor.record_stream = lambda self, stream: None


HEADS = {"key_dim": 128, "value_dim": 128, "heads": 1, "v_heads": 2}
SIZES = {"gated_delta_rule": HEADS, "delta_rule": HEADS, "causal_conv1d": {"kernel_size": 4}}
STAGE = rehearsal.Stage("cudnn", "cudnn", patch, SIZES | {"causal_conv1d_step": {"kernel_size": 4}})


def test_the_frontend_accepts_every_call():
    interpreter.check(STAGE, __file__)


if __name__ == "__main__":
    rehearsal.main(STAGE)
