"""Each library's own public function for an op, with none of Popcorn's adapters in between.

A library yields its forms for a workload: functions of the op's arguments `a`. What a training job would work out once
for a batch, such as offsets and a partition, is made here, off the clock.
"""

import functools
import importlib
import importlib.util
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from library_workloads import LOWEST_RWKV7_GATE, Workload
from torch import Tensor

Form = Callable[[SimpleNamespace], Any]
Forms = Iterator[tuple[str, Form]]


def _offsets(work: Workload, device: torch.device) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(work.lengths)], dtype=torch.int32, device=device)


def _for_each_head(heads: int, *tensors: Tensor) -> list[Tensor]:
    return [x if x.shape[2] == heads else x.repeat_interleave(heads // x.shape[2], 2) for x in tensors]


def flash_qla(work: Workload, given: SimpleNamespace) -> Forms:
    from flash_qla import chunk_gated_delta_rule
    from flash_qla.ops.gated_delta_rule.chunk import build_cp_context

    def run(a: SimpleNamespace, **more: Any) -> Tensor:
        return chunk_gated_delta_rule(a.q, a.k, a.v, a.g, a.beta, cu_seqlens=a.cu_seqlens, **more)[0]

    yield "automatic", run
    if len(given.q) == 1:  # only a single row is split
        offsets, heads = _offsets(work, given.q.device), given.v.shape[2]
        partition = build_cp_context(offsets, enable_inter=False, num_v_heads=heads, g=given.g)
        yield "split by its gates", functools.partial(run, cp_context=partition)
        if heads >= 16:  # with fewer, most of the GPU would idle
            yield "unsplit", functools.partial(run, auto_cp=False)


def cudnn(work: Workload, given: SimpleNamespace) -> Forms:
    from cudnn.linear_attention.ops import gated_delta_net, kimi_delta_attention

    function, offsets = (
        kimi_delta_attention if work.section == "kda" else gated_delta_net,
        _offsets(work, given.q.device),
    )

    def run(a: SimpleNamespace) -> Tensor:
        tokens = *_for_each_head(a.v.shape[2], a.q, a.k), a.v, a.g, a.beta  # its Hopper kernels share no heads
        return function(*(x.flatten(0, 1) for x in tokens), offsets)[0].view(a.v.shape)

    yield "default", run


def mamba_ssm(work: Workload, given: SimpleNamespace) -> Forms:
    # The package's __init__ imports a CUDA extension and its models, which the Triton scan doesn't need.
    if "mamba_ssm" not in sys.modules:
        sys.modules["mamba_ssm"] = importlib.util.module_from_spec(importlib.util.find_spec("mamba_ssm"))
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    lengths = torch.tensor(work.lengths, dtype=torch.int32)
    documents = torch.repeat_interleave(lengths)[None].to(given.x.device) if work.packed else None

    def run(a: SimpleNamespace, chunk: int) -> Tensor:
        more = {"D": a.D, "dt_bias": a.dt_bias, "dt_softplus": a.dt_softplus, "seq_idx": documents}
        return mamba_chunk_scan_combined(a.x, a.dt, a.A, a.B, a.C, chunk, **more)

    for chunk in (128, 256):  # Nemotron-H's and Mamba-2's
        yield f"chunks of {chunk}", functools.partial(run, chunk=chunk)


def liger(work: Workload, given: SimpleNamespace) -> Forms:
    from liger_kernel.ops import LigerFusedMoEFunction

    chosen, fused = given.expert_indices.int(), LigerFusedMoEFunction.apply
    yield "fused", lambda a: fused(a.x, a.gate_up_weight, a.down_weight, chosen, a.routing_weights)


def _time_briefly(fn: Callable[..., Any], arguments: Any, options: Any, extra_kwargs: Any, quantiles: Any) -> Any:
    """Times one of quack's configurations as Triton's are timed. Its own 250 calls would take minutes for a shape."""
    import triton.testing

    return triton.testing.do_bench(lambda: fn(*arguments[0], **options[0], **extra_kwargs), quantiles=quantiles)


def sonicmoe(work: Workload, given: SimpleNamespace) -> Forms:
    """Its public layer has the router inside, so this is what that layer does after routing."""
    from quack import autotuner
    from sonicmoe import functional
    from sonicmoe.enums import ActivationType

    autotuner._bench_cuda_graph_l2_rotate = _time_briefly
    chosen, experts = given.expert_indices.int(), len(given.down_weight)
    tokens, top_k = chosen.shape

    def run(a: SimpleNamespace) -> Tensor:
        gather, scatter, reverse = (chosen.new_empty(tokens * top_k) for _ in range(3))
        counts, offsets = chosen.new_empty(experts), chosen.new_empty(experts + 1)
        functional.TC_topk_router_metadata_triton(chosen, experts, counts, offsets, gather, scatter, reverse)
        routing = gather, scatter, reverse, None, False, ActivationType.SWIGLU
        gate_up, down = a.gate_up_weight.permute(1, 2, 0), a.down_weight.permute(1, 2, 0)
        h, z = functional._UpProjection.apply(a.x, gate_up, None, offsets, tokens * top_k, top_k, *routing, False, True)
        shares = a.routing_weights.float()
        return functional._DownProjection.apply(h, z, down, None, shares, offsets, tokens, top_k, *routing)

    yield "default", run


def _mamba2_as_gla(chunk_simple_gla: Callable[..., Any], a: SimpleNamespace) -> Tensor:
    steps = F.softplus(a.dt.float() + a.dt_bias)
    q, k, v = *_for_each_head(a.x.shape[2], a.C, a.B), a.x * steps[..., None].to(a.x.dtype)
    y, _ = chunk_simple_gla(q, k, v, steps * a.A, scale=1.0, cu_seqlens=a.cu_seqlens)
    return torch.addcmul(y, a.x, a.D[:, None])


def _plain(names: str, **settings: Any) -> Callable[..., Tensor]:
    """For a function that takes these arguments of the op by position, and returns its output and maybe a state."""

    def run(function: Callable[..., Any], a: SimpleNamespace) -> Tensor:
        packing = {} if getattr(a, "cu_seqlens", None) is None else {"cu_seqlens": a.cu_seqlens}
        result = function(*(getattr(a, name) for name in names.split()), **settings, **packing)
        return result[0] if isinstance(result, tuple) else result

    return run


def _ttt(function: Callable[..., Any], a: SimpleNamespace) -> Tensor:
    return function(a.q, a.k, a.v, a.w, a.b, a.eta[..., None], eps=a.eps, chunk_size=a.mini_batch_size)[0]


# FLA's chunked forms that have a backward pass, under `fla.ops`. They keep their intermediates where that is an option,
# and are told the bounds of the gates.
_FLA: dict[str, dict[str, Callable[..., Tensor]]] = {
    "gated_delta_rule": {"gated_delta_rule.chunk_gated_delta_rule": _plain("q k v g beta", disable_recompute=True)},
    "kda": {"kda.chunk_kda": _plain("q k v g beta", safe_gate=True, disable_recompute=True)},
    "mamba2_scan": {"simple_gla.chunk_simple_gla": _mamba2_as_gla},
    "rwkv7": {"rwkv7.chunk_rwkv7": _plain("r w k v a b", lower_bound=LOWEST_RWKV7_GATE, disable_recompute=True)},
    "rwkv6": {"rwkv6.chunk_rwkv6": _plain("r k v w u")},
    "gated_delta_product": {"gated_delta_product.chunk_gated_delta_product": _plain("q k v g beta num_householder")},
    "comba": {"comba.chunk_comba": _plain("q k v p g beta")},
    "hgrn": {"hgrn.chunk_hgrn": _plain("x g")},
    "gsa": {"gsa.chunk_gsa": _plain("q k v s g", checkpoint_level=0)},
    "abc": {"abc.chunk_abc": _plain("q k v s")},
    "based": {"based.fused_chunk_based": _plain("q k v"), "based.parallel_based": _plain("q k v")},
    "rebased": {"rebased.parallel_rebased": _plain("q k v")},
    "log_linear_attn": {"log_linear_attn.chunk_log_linear_attn": _plain("q k v g level_scales")},
    "mesa_net": {"mesa_net.chunk_mesa_net": _plain("q k v g beta lamb")},
    "path_attn": {"path_attn.parallel_path_attn": _plain("q k v w beta")},
    "ttt": {"ttt.chunk_ttt_linear": _ttt, "ttt.fused_chunk_ttt_linear": _ttt},
}


def fla(work: Workload, given: SimpleNamespace) -> Forms:
    os.environ["FLA_FLASH_QLA"] = "0"  # or FLA hands the call to FlashQLA, which has its own column
    for path, run in _FLA[work.section].items():
        module, name = path.split(".")
        yield name, functools.partial(run, getattr(importlib.import_module(f"fla.ops.{module}"), name))


# By the name that each is imported under: its forms and its ops. The slowest to compile come first.
LIBRARIES: dict[str, tuple[Callable[[Workload, SimpleNamespace], Forms], tuple[str, ...]]] = {
    "flash_qla": (flash_qla, ("gated_delta_rule",)),
    "mamba_ssm": (mamba_ssm, ("mamba2_scan",)),
    "fla": (fla, tuple(_FLA)),
    "liger_kernel": (liger, ("moe",)),
    "sonicmoe": (sonicmoe, ("moe",)),
    "cudnn": (cudnn, ("gated_delta_rule", "kda")),
}
