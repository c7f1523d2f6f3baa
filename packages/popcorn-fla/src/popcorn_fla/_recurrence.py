"""The state, scale and packing that all of FLA's recurrences share."""

from typing import Any

from torch import Tensor

from popcorn_fla._launch import Function, Needs, Tensors, launcher, packing, scale_of

Result = Tensor | tuple[Tensor, Tensor]

CHUNK = 64


def recurrence(forward: Function, backward: Function | None = None, chunk: int | None = None) -> Function:
    """Returns run(tokens, softmax_scale, initial_state, output_final_state, cu_seqlens). Queries come first.

    forward(*tokens, **call) returns the output, the last state and the residuals.
    backward(*residuals, do=, dht=, **call) returns a gradient for each token tensor, then the state's.

    `call` has FLA's keywords `scale`, `initial_state` and `cu_seqlens`, with `chunk_indices` if `chunk` is given,
    and for the forward `output_final_state`.
    """
    keywords = ("initial_state", "cu_seqlens", "chunk_indices")[: 3 if chunk else 2]

    def forward_pass(needs: Needs, *arguments: Any) -> Any:
        *tokens, state, offsets, scale, final = arguments
        call = {"initial_state": state if state is None else state.float(), "cu_seqlens": offsets}
        if chunk:
            call |= packing(offsets, chunk)
        o, last, residuals = forward(*tokens, scale=scale, output_final_state=final, **call)
        return (o, last) if final else o, (*call.values(), *residuals)

    def backward_pass(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Any:
        *_, scale, final = constants
        call = dict(zip(keywords, saved, strict=False))
        return backward(*saved[len(call) :], do=grads[0], dht=grads[1] if final else None, scale=scale, **call)  # type: ignore[misc]

    launch = launcher(forward_pass, backward_pass) if backward else launcher(forward_pass)

    def run(tokens: Tensors, scale: float | None, state: Tensor | None, final: bool, offsets: Tensor | None) -> Any:
        return launch(*tokens, state, offsets, scale_of(scale, tokens[0]), final)

    return run


def for_each_head(heads: int, *tensors: Tensor) -> list[Tensor]:
    """For kernels that cannot share a head: a copy of it for each of the `heads` that would."""
    return [x if x.shape[2] == heads else x.repeat_interleave(heads // x.shape[2], 2) for x in tensors]
