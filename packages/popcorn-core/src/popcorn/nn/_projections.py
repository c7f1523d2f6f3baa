"""Linear layers together with what follows them."""

from typing import Any, Literal

import torch
from torch import Tensor

from popcorn._errors import unknown
from popcorn._models.gating import GATES, project_gated
from popcorn._models.projections import project
from popcorn.kernels import linear_cross_entropy


class GatedMLP(torch.nn.Module):
    """`down_proj(gate(gate_proj(x), up_proj(x)))`, with the state dict of a Llama or Gemma MLP."""

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        gate: Literal["swiglu", "geglu"] = "swiglu",
        *,
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if gate not in GATES:
            raise ValueError(f"GatedMLP: {unknown('gate', gate, GATES)}")
        super().__init__()
        self.gate = gate
        self.gate_proj = torch.nn.Linear(hidden, intermediate, bias, device, dtype)
        self.up_proj = torch.nn.Linear(hidden, intermediate, bias, device, dtype)
        self.down_proj = torch.nn.Linear(intermediate, hidden, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        a, b = project(x, [self.gate_proj, self.up_proj])
        return project_gated(GATES[self.gate], a, b, self.down_proj)

    def extra_repr(self) -> str:
        return self.gate


class LinearCrossEntropy(torch.nn.Linear):
    """An output layer: `head(x)` gives the logits, and `head(x, labels)` the loss, with no need to hold the logits.

    `labels` has the leading axes of x, and is not shifted. The options are those of `linear_cross_entropy`.
    """

    def __init__(
        self,
        hidden: int,
        vocab: int,
        bias: bool = False,
        *,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: Literal["mean", "sum", "none"] = "mean",
        softcap: float | None = None,
        z_loss: float = 0.0,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden, vocab, bias, device, dtype)
        self.ignore_index, self.label_smoothing, self.reduction = ignore_index, label_smoothing, reduction
        self.softcap, self.z_loss = softcap, z_loss

    def forward(self, input: Tensor, labels: Tensor | None = None) -> Tensor:
        if labels is None:
            logits = super().forward(input)
            return logits if self.softcap is None else self.softcap * torch.tanh(logits / self.softcap)
        if labels.shape != input.shape[:-1]:
            raise ValueError(
                f"LinearCrossEntropy: labels must have the input's leading axes, {tuple(input.shape[:-1])}, "
                f"got {tuple(labels.shape)}"
            )
        options = self.ignore_index, self.label_smoothing, self.reduction, self.softcap, self.z_loss
        rows = input.reshape(labels.numel(), input.shape[-1])
        loss = linear_cross_entropy(rows, self.weight, labels.flatten(), self.bias, *options)
        return loss.view(labels.shape) if self.reduction == "none" else loss
