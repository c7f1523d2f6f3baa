"""The `cudnn` adapters, through the frontend's own checks and graph builders, up to each plan or launch."""

import contextlib
import os
from types import SimpleNamespace

import pytest
import torch

import popcorn
from backends import interpreter, rehearsal
from popcorn.bench._cases.inputs import draw
from popcorn.bench._cases.text import parse_case
from popcorn.bench._grading.problem import Problem


def patch():
    """Each operator's CUDA implementation runs on CPU tensors. Its graph is validated, and never built."""
    os.environ["CUDNN_FRONTEND_CPP_LAUNCHER"] = "0"
    rehearsal.compile_cute_for_hopper()
    import cudnn
    from cudnn import _device
    from cudnn.linear_attention.ops import gdn, kda
    from cudnn.ops.norm import layernorm, rmsnorm
    from cudnn.sdpa.fwd import torch_op as sdpa

    for name in ("build_operation_graph", "create_execution_plans", "check_support", "build_plans", "execute"):
        setattr(cudnn.pygraph, name, lambda self, *args, **kwargs: None)
    cudnn.pygraph.get_workspace_size = lambda self: 0
    rmsnorm.get_handle = layernorm.get_handle = sdpa._get_handle = lambda device: None
    _device._driver = lambda: None
    lowerable = cudnn.pygraph._backend_lowerable  # a norm's graph would be handed to cuDNN itself, which needs a GPU
    cudnn.pygraph._backend_lowerable = lambda self: "NORM" not in self._nodes[0].node_type.name and lowerable(self)
    for rule in (gdn, kda):
        rule.select_plan = lambda graph, name: graph.validate()
        rule.make_execution_resources, rule.execute_graph = lambda *_: (None, None), lambda *_: None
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
SIZES = {"gated_delta_rule": HEADS, "delta_rule": HEADS, "kda": HEADS, "causal_conv1d": {"kernel_size": 4}}
STAGE = rehearsal.Stage("cudnn", "cudnn", patch, SIZES | {"causal_conv1d_step": {"kernel_size": 4}})


def test_the_frontend_accepts_every_call():
    interpreter.check(STAGE, __file__)


@pytest.mark.parametrize("seed", range(3))
def test_spreading_steep_tokens_changes_no_result_or_gradient(seed, monkeypatch):
    """The reference stands in for cuDNN's KDA, and like it takes no gate below −5."""
    adapter, spec = pytest.importorskip("popcorn_cudnn._kda"), popcorn.KERNELS["kda"]._spec

    def scan(tokens, offsets, scale, state, final):
        assert tokens[3].min() >= -5.0001
        o, last = spec.reference(*(x[None] for x in tokens), scale, state.mT, True, offsets)
        return o[0], last.mT

    monkeypatch.setattr(adapter, "_scan", scan)
    sizes = "batch=1,seq=14,boundaries=5,heads=1,v_heads=2,key_dim=4,value_dim=3"
    case = f"{sizes},q+k+v+g+beta+initial_state=fp32,cu_seqlens=int32,output_final_state=True,grad"
    arguments = draw(spec, parse_case(spec, case), torch.device("cpu"))
    chosen = torch.randperm(14, generator=torch.Generator().manual_seed(seed))[:4]
    arguments["g"][0, chosen, seed % 2, :2] = torch.tensor([-5.5, -12, -1e4, -torch.inf])[:, None]
    assert Problem(spec, arguments, True).attempt(adapter.kda) < 1


if __name__ == "__main__":
    rehearsal.main(STAGE)
