"""Activations of one tensor."""

from typing import Any

from torch import Tensor

from popcorn.plugin import Rule
from popcorn_fla._backend import FLA
from popcorn_fla._borrowing import recompiling
from popcorn_fla._launch import Function, Needs, Tensors, launcher


def _activation(name: str) -> Function:
    """FLA's kernels `name`_fwd and `name`_bwd, which take any row stride and copy other layouts."""

    def forward(needs: Needs, x: Tensor, *options: float) -> Any:
        from fla.modules.activations import ops

        return getattr(ops, f"{name}_fwd")(x, *options), (x,)

    def backward(needs: Needs, grads: Tensors, saved: Tensors, _: None, *options: float) -> Any:
        from fla.modules.activations import ops

        return (getattr(ops, f"{name}_bwd")(*saved, *grads, *options),)

    return launcher(forward, backward, strided=True)


_sigmoid, _swish, _log_sigmoid = _activation("sigmoid"), _activation("swish"), _activation("logsigmoid")


@FLA.implements("sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return _sigmoid(x)


@FLA.implements("swish")
def swish(x: Tensor) -> Tensor:
    return _swish(x)


@FLA.implements("log_sigmoid")
def log_sigmoid(x: Tensor, temperature: float) -> Tensor:
    return _log_sigmoid(x, float(temperature))


def _compiled(forward_name: str, backward_name: str) -> Function:
    """A pair that FLA writes in PyTorch and compiles. As matrices, inputs of any rank share the compiled code."""

    def forward(needs: Needs, x: Tensor, *parameters: Tensor) -> Any:
        from fla.modules.activations import ops

        inputs = [t.detach() for t in (x.view(-1, x.shape[-1]), *parameters)]
        with recompiling():
            return getattr(ops, forward_name)(*inputs).view(x.shape), (x, *parameters)

    def backward(needs: Needs, grads: Tensors, saved: Tensors, *_: Any) -> Any:
        from fla.modules.activations import ops

        x, *parameters = (t.detach() for t in saved)
        with recompiling():
            found = getattr(ops, backward_name)(*(t.view(-1, x.shape[-1]) for t in (grads[0], x)), *parameters)
        dx, *others = found if parameters else (found,)
        return dx.view(x.shape), *others

    return launcher(forward, backward)


_gelu = _compiled("gelu_fwd", "gelu_bwd")
_bias_gelu = _compiled("bias_gelu", "bias_gelu_bwd")
_sqrelu = _compiled("sqrelu_fwd", "sqrelu_bwd")


@FLA.implements("gelu", Rule("has the tanh form only", lambda approximate: approximate == "tanh"))
def gelu(x: Tensor, approximate: str) -> Tensor:
    return _gelu(x)


@FLA.implements("bias_gelu")
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return _bias_gelu(x, bias.float())  # FLA sums its gradient in the dtype of the bias


@FLA.implements("sqrelu")
def sqrelu(x: Tensor) -> Tensor:
    return _sqrelu(x)
