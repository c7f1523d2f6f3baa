"""Other ways into an op than a plain call, as steps that can be timed: its `popcorn.nn` module, and a CUDA graph."""

from collections.abc import Callable
from types import SimpleNamespace

import torch
from comparison import Arguments

from popcorn import nn
from popcorn.bench._timing.timer import Step
from popcorn.spec._contract import Spec

# For each op, its module at a call's sizes, and the arguments that the module is called with. The rest are its own.
MODULES: dict[str, tuple[Callable[[SimpleNamespace], torch.nn.Module], tuple[str, ...]]] = {
    "rms_norm": (lambda a: nn.RMSNorm(a.x.shape[-1]), ("x",)),
    "add_rms_norm": (lambda a: nn.RMSNorm(a.x.shape[-1]), ("x", "residual")),
    "rms_norm_gated": (lambda a: nn.GatedRMSNorm(a.x.shape[-1]), ("x", "g")),
    "layer_norm": (lambda a: nn.LayerNorm(a.x.shape[-1]), ("x",)),
    "swiglu_mlp": (lambda a: nn.GatedMLP(a.x.shape[-1], a.gate_weight.numel() // a.x.shape[-1]), ("x",)),
    "linear_cross_entropy": (lambda a: nn.LinearCrossEntropy(*a.weight.shape[::-1]), ("x", "labels")),
    "causal_conv1d": (lambda a: nn.CausalConv1d(*a.weight.shape, a.activation, bias=a.bias is not None), ("x",)),
}


class ModuleStep(Step):
    """The op's module in place of the op, with gradients for its parameters."""

    def __init__(self, spec: Spec, arguments: Arguments, grad: bool) -> None:
        (build, inputs), x = MODULES[spec.name], arguments["x"]
        with x.device:
            module = build(SimpleNamespace(**arguments)).to(x.dtype)
        places = [list(arguments).index(name) for name in inputs]
        super().__init__(spec, lambda *values: module(*[values[i] for i in places]), arguments, grad, inputs)
        self._leaves += module.parameters() if grad else []


def graphed(spec: Spec, step: Step, arguments: Arguments) -> Step | None:
    """Both passes as one replay. None if the step waits for the device, since that cannot be captured."""
    graph = torch.cuda.CUDAGraph()
    with torch.set_grad_enabled(step.grad), torch.autograd.set_multithreading_enabled(False):
        step()
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            return None
        finally:
            torch.cuda.set_sync_debug_mode("default")
        with torch.cuda.graph(graph):
            step()
    # The graph reads the tensors of `step`, so the new step holds on to it.
    return Step(spec, lambda *values, source=step: graph.replay(), arguments, grad=False)
