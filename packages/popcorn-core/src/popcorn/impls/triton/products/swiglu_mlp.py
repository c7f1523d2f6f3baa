"""`swiglu_mlp` in Triton. It keeps the two projections for the backward pass, which works out their product again."""

from typing import Any

import torch
from torch import Tensor

from popcorn.impls._layout import Needs, Tensors, empty_rows
from popcorn.impls.triton.products import linear
from popcorn.plugin import dense, differentiable


def _fwd(needs: Needs, x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> tuple[Tensor, Tensors]:
    h, a, b = linear.gated(dense(x), gate, up, any(needs))
    return linear.project(x.new_empty(x.shape, dtype=torch.float32), h, down), (x, gate, up, down, a, b)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    x, gate, up, down, a, b = saved
    x, dy = dense(x), dense(grads[0].to(x.dtype))
    h, da, db = linear.through_activation(dy, down, a, b, any(needs[:3]))
    ddown = linear.weight_gradient(down, h, dy) if needs[3] else None
    del h
    return (
        linear.input_gradient(empty_rows(x), da, gate, db, up) if needs[0] else None,
        linear.weight_gradient(gate, x, da) if needs[1] else None,
        linear.weight_gradient(up, x, db) if needs[2] else None,
        ddown,
    )


_apply = differentiable(_fwd, _bwd)


def swiglu_mlp(x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor) -> Tensor:
    return _apply(x, gate_weight, up_weight, down_weight)
