"""Short causal convolutions, written in the CuTe DSL. The frontend puts channels before tokens."""

import torch
from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import Rule, dense
from popcorn_cudnn._backend import CUDNN, HALF
from popcorn_cudnn._library import frontend

_LIMITS = (
    Rule("needs a kernel_size of 4", lambda kernel_size: kernel_size == 4),
    Rule("needs parameters in the dtype of x", lambda dtype, weight, bias: weight == dtype and bias in (None, dtype)),
)


def _align_upstream(y: Tensor) -> Tensor:
    """The backward makes its upstream gradient contiguous, but refuses one that is misaligned."""
    if y.requires_grad:
        y.register_hook(lambda grad: grad if grad is None else dense(grad))
    return y


# No `cu_seqlens`: the kernels take no empty sequence.
@CUDNN.implements(
    "causal_conv1d",
    *_LIMITS,
    Rule("takes bfloat16", lambda dtype: dtype == torch.bfloat16),
    Rule('needs activation="silu"', lambda activation: activation == "silu"),
    Rule("needs fewer than 2³¹ elements", lambda batch, seq, hidden: batch * max(seq, 4) * hidden < 2**31),
    Rule(
        "adds up the bias's gradient in no fixed order",
        lambda deterministic, grad, bias: not (deterministic and grad) or bias is None,
    ),
)
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    initial_state: Tensor | None,
    output_final_state: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    with device_of(x):
        result = frontend("ops.causal_conv1d").causal_conv1d(
            dense(x).mT,
            dense(weight),
            bias if bias is None else dense(bias),
            activation,
            initial_states=initial_state if initial_state is None else initial_state.mT.contiguous(),
            return_final_states=bool(output_final_state),
        )
    return (_align_upstream(result[0].mT), result[1].mT) if output_final_state else _align_upstream(result.mT)


@CUDNN.implements(
    "causal_conv1d_step",
    HALF,
    *_LIMITS,
    Rule("has no backward", lambda grad: not grad),
    Rule("needs fewer than 2³¹ elements", lambda batch, hidden: 4 * batch * hidden < 2**31),
)
def causal_conv1d_step(
    x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> tuple[Tensor, Tensor]:
    state = state.clone(memory_format=torch.contiguous_format)  # the kernel advances it in place
    update = frontend("ops._causal_conv1d_update").causal_conv1d_update
    with device_of(x):
        y = update(
            dense(x).flatten().view(x.shape), state.mT, dense(weight), bias if bias is None else dense(bias), activation
        )
    return y, state
