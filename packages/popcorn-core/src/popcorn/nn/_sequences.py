"""Modules that work along a sequence, in the ops' layout: batch first, then positions."""

from typing import Any, Literal

import torch
from torch import Tensor

from popcorn._compat import BufferWatcher
from popcorn.kernels import causal_conv1d, rope


class CausalConv1d(torch.nn.Conv1d):
    """A causal convolution of [batch, seq, hidden], with a filter for each channel and the state dict of `Conv1d`.

    The state and `cu_seqlens` are those of `causal_conv1d`.
    """

    def __init__(
        self,
        hidden: int,
        kernel_size: int = 4,
        activation: Literal["silu"] | None = None,
        *,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden, hidden, kernel_size, groups=hidden, bias=bias, device=device, dtype=dtype)
        self.activation = activation

    def forward(
        self,
        input: Tensor,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
    ) -> Any:
        weight = self.weight.squeeze(1)
        return causal_conv1d(input, weight, self.bias, self.activation, initial_state, output_final_state, cu_seqlens)


class RotaryEmbedding(BufferWatcher):
    """Rotates queries and keys of [batch, seq, heads, head_dim] as Llama does. Its tables are not in the state dict."""

    cos: Tensor
    sin: Tensor

    def __init__(self, head_dim: int, max_positions: int, base: float = 10000.0, *, device: Any = None) -> None:
        if head_dim % 2:
            raise ValueError(f"RotaryEmbedding: head_dim must be even, got {head_dim}")
        super().__init__()
        self.base = base
        for name in ("cos", "sin"):
            self.register_buffer(name, torch.empty(max_positions, head_dim, device=device), persistent=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Fill the tables."""
        positions, width = self.cos.shape
        steps = torch.arange(0, width, 2, dtype=torch.float64, device="cpu")
        angles = torch.outer(torch.arange(positions, dtype=torch.float64, device="cpu"), self.base ** (-steps / width))
        self.cos.copy_(angles.cos().repeat(1, 2))
        self.sin.copy_(angles.sin().repeat(1, 2))

    def buffers_replaced(self) -> None:
        """No checkpoint restores the tables, so they are filled again after `to_empty`, a move or a cast."""
        self.reset_parameters()

    def forward(self, q: Tensor, k: Tensor, start: int = 0) -> tuple[Tensor, Tensor]:
        """The first token is at position `start`."""
        positions, width = self.cos.shape
        for name, x in (("q", q), ("k", k)):
            if x.ndim != 4 or x.shape[-1] != width:
                raise ValueError(
                    f"RotaryEmbedding: {name} must have shape [batch seq heads {width}], got {tuple(x.shape)}"
                )
        if start < 0:
            raise ValueError(f"RotaryEmbedding: start must be at least 0, got {start}")
        end = start + q.shape[1]
        if end > positions:
            raise ValueError(
                f"RotaryEmbedding: positions {start} to {end - 1} must lie in [0, {positions}); raise max_positions"
            )
        if self.cos.is_meta and not q.is_meta:  # `load_state_dict(assign=True)` leaves them there
            self.to_empty(device=q.device)
        cos, sin = self.cos[start:end].to(q.dtype), self.sin[start:end].to(q.dtype)
        q, k = rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin)
        return q.transpose(1, 2), k.transpose(1, 2)

    def extra_repr(self) -> str:
        return f"{self.cos.shape[1]}, max_positions={len(self.cos)}, base={self.base}"
