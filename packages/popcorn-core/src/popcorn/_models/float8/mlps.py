"""Gated MLPs and experts in FP8. The gate writes 8 bits in both passes, and its product is not kept."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from popcorn._models.experts import Experts
from popcorn._models.float8.linears import are_bare, are_trained, refuse_second_derivative, takes_float8
from popcorn._models.float8.operands import (
    ALIGNMENT,
    Guesses,
    Rounded,
    input_gradient,
    product,
    round_rows,
    round_weights,
    save_input,
    shaped,
    transposed_input,
    weight_gradients,
)
from popcorn._models.linear import product_dtype
from popcorn._models.mlps import GatedMLP, is_unchanged
from popcorn.kernels import fp8_glu, fp8_glu_backward

_ACTIVATIONS = {"swiglu": "swish", "geglu": "gelu_tanh"}


class _Gated(torch.autograd.Function):
    """The MLP up to its gated product, and the backward pass of all of it.

    The first result stands for the MLP's, and has no values. `_Down` computes those and saves nothing, so that a
    checkpoint stops recomputing before that product.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, offsets: Tensor | None, guesses: Guesses, activation: Any, trains: bool, *weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        (*inward, down), dtype, rows = weights, product_dtype(x), round_rows([x], guesses, "x", trains)
        joined, scale = round_weights(inward, guesses, "inward", transposed=False)
        if len(inward) == 1:
            a, b = product(rows, joined, scale, dtype, None, offsets).chunk(2, -1)
        else:
            a, b = (product(rows, half, scale, dtype) for half in joined.chunk(2))
        h, h_scale = fp8_glu(a, b, guesses.get("h", a), activation)
        guesses.keep("h", h_scale)
        save_input(ctx, rows, trains, a, b, h_scale, offsets, *weights)
        ctx.guesses, ctx.activation, ctx.dtype, ctx.trains = guesses, activation, x.dtype, trains
        ctx.mark_non_differentiable(h, h_scale)
        ctx.set_materialize_grads(False)
        return a.new_empty(()).expand(*x.shape[:-1], down.shape[-2]).detach(), h, h_scale

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        saved = ctx.saved_tensors
        x, (a, b, h_scale, offsets, *inward, down) = saved[:3], saved[3:]
        guesses, trains, dx, dweights = ctx.guesses, ctx.trains, None, [None] * (len(inward) + 1)
        dy = round_rows([grad], guesses, "dy", trains)
        dh = input_gradient(dy, [down], guesses, "down", a.dtype, offsets)
        *found, h = fp8_glu_backward(dh, a, b, h_scale if trains else None, guesses.get("dab", a), ctx.activation)
        dab = Rounded(*found)  # type: ignore[arg-type]
        guesses.keep("dab", dab.scale)
        del dh, found
        if trains:
            dweights[-1:] = weight_gradients(dy, h, h_scale, [down], offsets)  # type: ignore[arg-type, assignment]
        del dy, h
        if ctx.needs_input_grad[0]:
            dx = shaped(input_gradient(dab, inward, guesses, "inward", ctx.dtype, offsets), grad.shape[:-1])
        if trains:
            dweights[:-1] = weight_gradients(dab, *transposed_input(ctx, x), inward, offsets)  # type: ignore[assignment]
        return dx, None, None, None, None, *dweights


class _Down(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, result: Tensor, h: Tensor, h_scale: Tensor, down: Tensor, offsets: Tensor | None, guesses: Guesses
    ) -> Tensor:
        weight, scale = round_weights([down], guesses, "down", transposed=False)
        return shaped(product(Rounded(h, None, h_scale), weight, scale, result.dtype, None, offsets), result.shape[:-1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, None, None, None, None


def _mlp(x: Tensor, weights: Sequence[Tensor], op: str, guesses: Guesses, offsets: Tensor | None = None) -> Tensor:
    gated = _Gated.apply(x, offsets, guesses, _ACTIVATIONS[op], are_trained(weights), *weights)
    return _Down.apply(*gated, weights[-1].detach(), offsets, guesses)


@dataclass
class Float8MLP(GatedMLP):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.guesses = Guesses()

    @property
    def ops(self) -> tuple[str, ...]:
        return "fp8_glu", "fp8_glu_backward"

    def forward(self, mlp: Any, x: Tensor) -> Tensor:
        """With a bias, an adapter or a hook, each projection is in FP8 on its own."""
        linears = [getattr(mlp, name) for name in self.projections]
        if is_unchanged(mlp, self.activation) and are_bare(linears) and all(layer.bias is None for layer in linears):
            weights = [linear.weight for linear in linears]
            if takes_float8(mlp, x, weights):
                return _mlp(x, weights, self.op, self.guesses)
        return super().forward(mlp, x)


class _Gather(torch.autograd.Function):
    """x[sources], where `places` lists for each row of x where it went. So the gradient needs no atomic sums."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return x.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (places,) = ctx.saved_tensors
        copies = grad.index_select(0, places.flatten())
        return copies if places.ndim == 1 else copies.unflatten(0, places.shape).sum(1), None, None


@dataclass
class Float8Experts(Experts):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.guesses = Guesses()

    @property
    def ops(self) -> tuple[str, ...]:
        return "fp8_grouped_matmul", "fp8_grouped_outer", "fp8_glu", "fp8_glu_backward"

    def forward(self, experts: Any, x: Tensor, indices: Tensor, shares: Tensor) -> Tensor:
        weights = experts.gate_up_proj, experts.down_proj
        if not (is_unchanged(experts, self.activation) and takes_float8(experts, x, weights)):
            return super().forward(experts, x, indices, shares)
        count, routed = weights[0].shape[0], indices != weights[0].shape[0]  # that index marks another rank's expert
        chosen, order = indices.where(routed, count - 1).flatten().sort(stable=True)
        slots = order.shape[0]
        places = torch.empty_like(order).scatter(0, order, torch.arange(slots, device=x.device))
        starts = torch.searchsorted(chosen, torch.arange(count, dtype=chosen.dtype, device=x.device))
        end = slots + (-slots % ALIGNMENT if are_trained(weights) else 0)  # the last expert gets the rows of zeros
        offsets = torch.cat([starts, starts.new_full((1,), end)])
        rows = _Gather.apply(x.to(product_dtype(x)), order // indices.shape[1], places.view(indices.shape))
        results = _Gather.apply(_mlp(rows, weights, "swiglu", self.guesses, offsets), places, order)
        shares = shares.where(routed, 0).to(results.dtype)
        return (results.unflatten(0, indices.shape) * shares[..., None]).sum(1).to(x.dtype)
