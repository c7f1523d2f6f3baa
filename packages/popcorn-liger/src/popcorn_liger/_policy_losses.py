"""Policy gradients. The kernels are launched here, as Liger's Function surrounds them with reductions for logging."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import Rule, dense, differentiable
from popcorn_liger._backend import LIGER
from popcorn_liger._tensors import check_range

Settings = tuple[float, float, float, float]  # temperature, beta, eps_low, eps_high

_BLOCK = 2048  # logits that the forward kernels read at a time
_GRID = Rule("needs a response of at most 65535 tokens", lambda response: response <= 65535)


def _with_finite_start(logits: Tensor, ids: Tensor) -> Tensor:
    """Dense logits in which no row's first block is all −∞, which would give NaN.

    Of two leading −∞, the one that wasn't sampled becomes a number whose probability is still 0.
    """
    if logits.shape[2] <= _BLOCK or not logits[:, :-1, 0].isneginf().any():
        return dense(logits)
    logits = logits.clone(memory_format=torch.contiguous_format)
    start = logits[:, :-1, :2]
    spare = torch.stack([ids != 0, ids == 0], -1) & start.isneginf().all(-1, keepdim=True)
    start.masked_fill_(spare, max(torch.finfo(logits.dtype).min, -1e30))  # finite when divided by the temperature
    return logits


def _constants(logits: Tensor, settings: Settings) -> dict[str, Any]:
    """The arguments that select the plain GRPO objective."""
    unused = {"VLLM_IS_RATIO": None, "VLLM_IS_RATIO_STRIDE": 1, "PHI_SEQ": None, "USE_BIAS_CORRECTION_KL": False}
    unused |= {"LOSS_TYPE": 0, "SAPO_TEMP_POS": 1, "SAPO_TEMP_NEG": 1, "DELTA": 0}
    named = dict(zip(("TEMPERATURE", "BETA", "EPS_LOW", "EPS_HIGH"), settings, strict=True))
    return {**unused, **named, "L": logits.shape[1] - 1, "N": logits.shape[2]}


def _contiguous(x: Tensor | None) -> Any:
    return x if x is None else x.contiguous()


def _grpo_fwd(needs: Sequence[bool], logits: Tensor, *others: Any) -> Any:
    from liger_kernel.ops.grpo_loss import _grpo_loss_fwd_kernel

    old_logp, ref_logp, ids, advantages, mask = map(_contiguous, others[:-1])
    logits, settings = _with_finite_start(logits, ids), others[-1]
    loss, logp, kl, clipped = (logits.new_zeros(ids.shape, dtype=torch.float32) for _ in range(4))
    with device_of(logits):
        _grpo_loss_fwd_kernel[tuple(ids.shape)](
            *(logits, old_logp, ref_logp, ids, mask, advantages),
            LOSS=loss,
            LOGP=logp,
            KL=kl,
            IS_CLIPPED=clipped,
            **_constants(logits, settings),
            BLOCK_N=_BLOCK,
            num_stages=2,
            num_warps=1,
        )
    return (loss, kl, clipped), (logits, old_logp, ref_logp, ids, advantages, mask, logp)


def _grpo_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Any], *constants: Any) -> Any:
    from liger_kernel.ops.grpo_loss import _grpo_loss_bwd_kernel

    logits, upstream = saved[0], grads[0]
    grad = torch.empty_like(logits)
    grad[:, -1] = 0
    _grpo_loss_bwd_kernel[tuple(upstream.shape)](
        upstream,
        grad,
        *saved,
        loss_stride0=upstream.stride(0),
        loss_stride1=upstream.stride(1),
        **_constants(logits, constants[-1]),
        BLOCK_N=4096,
        num_stages=1,
        num_warps=16,
    )
    return (grad,)


_grpo = differentiable(_grpo_fwd, _grpo_bwd)


def _detached(x: Tensor | None) -> Tensor | None:
    return x if x is None else x.detach()


@LIGER.implements("grpo", _GRID)
def grpo(
    logits: Tensor, ref_logp: Tensor, input_ids: Tensor, advantages: Tensor, beta: float, completion_mask: Tensor | None
) -> Tensor:
    check_range("grpo", "input_ids", input_ids[:, 1:], logits.shape[2])
    given = map(_detached, (None, ref_logp, input_ids[:, 1:], advantages, completion_mask))
    return _grpo(logits, *given, (1.0, float(beta), 0.5, 0.5))[0]  # the ratio is 1, which no bounds clip


@LIGER.implements("grpo_offpolicy", _GRID)
def grpo_offpolicy(
    logits: Tensor,
    old_logp: Tensor,
    ref_logp: Tensor,
    completion_ids: Tensor,
    advantages: Tensor,
    completion_mask: Tensor | None,
    temperature: float,
    beta: float,
    eps_low: float,
    eps_high: float,
) -> tuple[Tensor, Tensor | None, Tensor]:
    check_range("grpo_offpolicy", "completion_ids", completion_ids, logits.shape[2])
    given = map(_detached, (old_logp, ref_logp, completion_ids, advantages, completion_mask))
    loss, kl, clipped = _grpo(logits, *given, tuple(map(float, (temperature, beta, eps_low, eps_high))))
    return loss, kl if beta else None, clipped


def _logp_fwd(needs: Sequence[bool], logits: Tensor, ids: Tensor, mask: Tensor | None, temperature: float) -> Any:
    from liger_kernel.ops.grpo_loss import fused_selective_log_softmax

    logits = _with_finite_start(logits, ids)
    with device_of(logits):
        logp = fused_selective_log_softmax(logits, ids, temperature, mask)
    return logp, (logits, ids, mask, logp)


def _logp_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Any], *constants: Any) -> Any:
    """Liger has no backward for this. It is that of on-policy GRPO with β = 0 and every advantage −1."""
    logits, ids, mask, logp = saved
    as_grpo = logits, None, None, ids.contiguous(), logp.new_full((len(logp),), -1), _contiguous(mask), logp
    return _grpo_bwd(needs, grads, as_grpo, (constants[-1], 0.0, 0.5, 0.5))


_logp = differentiable(_logp_fwd, _logp_bwd)


@LIGER.implements("selective_log_softmax", _GRID)
def selective_log_softmax(logits: Tensor, input_ids: Tensor, temperature: float, mask: Tensor | None) -> Tensor:
    check_range("selective_log_softmax", "input_ids", input_ids, logits.shape[2])
    return _logp(logits, input_ids, mask, float(temperature))
