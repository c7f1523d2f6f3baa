"""RWKV-4's time mixing, and the layers around RWKV-7's."""

from typing import Any

from torch import Tensor

from popcorn.plugin import Rule
from popcorn_fla._backend import FLA, at_most, on_grid_axis
from popcorn_fla._borrowing import recompiling
from popcorn_fla._launch import Needs, Tensors, launcher, product_dtype

_ROW_IN_ONE_PROGRAM = at_most(16384, "hidden")


def _rwkv4_fwd(needs: Needs, w: Tensor, u: Tensor, k: Tensor, v: Tensor, state: Tensor) -> Any:
    from fla.ops.rwkv4.fused_recurrent import fused_recurrent_rwkv4_forward

    # k is widened for training: the kernel saves each step's state in its dtype, and the backward divides by that
    # state, which a rounded exponent ruins.
    inputs = (-w.float().exp(), u, k.float() if any(needs) else k, v)
    o, states = fused_recurrent_rwkv4_forward(*inputs, state)
    return (o.to(k.dtype), states[:, :, -1:].to(k.dtype, copy=True)), (*inputs, states)


def _rwkv4_bwd(needs: Needs, grads: Tensors, saved: Tensors, *_: Any) -> Any:
    from fla.ops.rwkv4.fused_recurrent import fused_recurrent_rwkv4_backward

    return fused_recurrent_rwkv4_backward(*saved, *grads)


_rwkv4 = launcher(_rwkv4_fwd, _rwkv4_bwd)


@FLA.implements(
    "rwkv4", Rule("indexes a sequence's states in 32 bits", lambda seq, hidden: 3 * (seq + 1) * hidden < 2**31)
)
def rwkv4(w: Tensor, u: Tensor, k: Tensor, v: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    return _rwkv4(w, u, k, v, state)


def _blends_fwd(needs: Needs, x: Tensor, delta: Tensor, *mixes: Tensor) -> Any:
    from fla.ops.rwkv7.fused_addcmul import fused_addcmul_fwd

    return fused_addcmul_fwd(x, delta, *mixes)[: len(mixes)], (delta, *mixes)


def _blends_bwd(needs: Needs, grads: Tensors, saved: Tensors, *_: Any) -> Any:
    from fla.ops.rwkv7.fused_addcmul import fused_addcmul_bwd

    absent = [None] * (6 - len(grads))
    with recompiling():
        return fused_addcmul_bwd(*(x.detach() for x in saved), *absent, *grads, *absent)[: len(needs)]


_blends = launcher(_blends_fwd, _blends_bwd)


@FLA.implements(
    "rwkv7_addcmul",
    _ROW_IN_ONE_PROGRAM,
    Rule(
        "doesn't promote, so needs the blends in the dtype of hidden_states",
        lambda dtype, xr, xw, xk, xv, xa, xg: {xr, xw, xk, xv, xa, xg or dtype} == {dtype},
    ),
)
def rwkv7_addcmul(
    hidden_states: Tensor, delta: Tensor, xr: Tensor, xw: Tensor, xk: Tensor, xv: Tensor, xa: Tensor, xg: Tensor | None
) -> tuple[Tensor | None, ...]:
    if xg is None:
        return *_blends(hidden_states, delta, xr, xw, xk, xv, xa), None
    return _blends(hidden_states, delta, xr, xw, xk, xv, xa, xg)


def _mixing_steps(x: Tensor, x_prev: Tensor, x_k: Tensor, key_weight: Tensor, *, keep: bool) -> tuple[Tensor, ...]:
    from fla.ops.rwkv7.channel_mixing import rwkv_mix_fwd, rwkv_relu_and_square_fwd

    mixed = rwkv_mix_fwd(x, x_prev, x_k)
    raw = mixed @ key_weight
    return mixed, raw, rwkv_relu_and_square_fwd(raw, inplace=not keep)


def _mixing_fwd(needs: Needs, *inputs: Any) -> Any:
    return _mixing_steps(*inputs[:4], keep=False)[2] @ inputs[4], inputs


def _mixing_bwd(needs: Needs, grads: Tensors, saved: Tensors, *_: Any) -> Any:
    from fla.ops.rwkv7.channel_mixing import rwkv_channel_mixing_bwd

    inputs = [x.detach() for x in saved]
    # As matrices, or FLA forms the weights' gradients for each batch entry apart.
    steps = [x.flatten(0, 1) for x in (grads[0], *_mixing_steps(*inputs[:4], keep=True))]
    with recompiling():
        dx, dx_prev, dx_k, *dweights = rwkv_channel_mixing_bwd(steps[0], *inputs, *steps[1:], inplace=False)
    return dx, dx_prev, dx_k.flatten(), *dweights


_mixing = launcher(_mixing_fwd, _mixing_bwd)


@FLA.implements("rwkv7_channel_mixing", Rule("indexes a sequence in 32 bits", lambda seq, hidden: seq * hidden < 2**31))
def rwkv7_channel_mixing(
    x: Tensor, x_prev: Tensor, x_k: Tensor, key_weight: Tensor, value_weight: Tensor
) -> tuple[Tensor, Tensor]:
    dtype = product_dtype(x)
    return _mixing(*(t.to(dtype) for t in (x, x_prev, x_k, key_weight, value_weight))), x[:, -1].clone()


def _gate_fwd(needs: Needs, o: Tensor, r: Tensor, k: Tensor, r_k: Tensor, v: Tensor, g: Tensor) -> Any:
    from fla.ops.rwkv7.gate_output_correction import gate_output_correction_fwd

    return gate_output_correction_fwd(o, r, k, r_k, v, g), (o, r, k, r_k, v, g)


def _gate_bwd(needs: Needs, grads: Tensors, saved: Tensors, *_: Any) -> Any:
    from fla.ops.rwkv7.gate_output_correction import gate_output_correction_bwd

    return gate_output_correction_bwd(*saved, grads[0])


_gate = launcher(_gate_fwd, _gate_bwd)


@FLA.implements("rwkv7_gate_output", at_most(1024, "head_dim"), on_grid_axis("heads"))
def rwkv7_gate_output(o: Tensor, r: Tensor, k: Tensor, r_k: Tensor, v: Tensor, g: Tensor) -> Tensor:
    return _gate(o, r, k, r_k, v, g)


def _key_fwd(needs: Needs, k: Tensor, a: Tensor, ka: Tensor) -> Any:
    from fla.ops.rwkv7.fused_k_update import k_update_fwd

    return k_update_fwd(k, a, ka)[0], (k, a, ka)


def _key_bwd(needs: Needs, grads: Tensors, saved: Tensors, *_: Any) -> Any:
    from fla.ops.rwkv7.fused_k_update import k_update_bwd

    batch, seq, _ = grads[0].shape
    dk, da, dka = k_update_bwd(grads[0], *saved, None, use_short=seq <= 512, N=batch, T=seq)  # as the forward chooses
    return dk, da, dka.flatten()


_key = launcher(_key_fwd, _key_bwd)


@FLA.implements("rwkv7_k_update", _ROW_IN_ONE_PROGRAM, on_grid_axis("batch"))
def rwkv7_k_update(k: Tensor, a: Tensor, ka: Tensor) -> Tensor:
    return _key(k, a, ka)
