"""Modules that work along a sequence, in the ops' layout: batch first, then positions."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._compat import BufferWatcher
from popcorn.kernels import causal_conv1d, rope
from popcorn.nn._frequencies import frequencies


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
    """Rotates queries and keys of [batch, seq, heads, head_dim] as Llama does. Its tables are not in the state dict.

    `scaling` is a Hugging Face config's `rope_parameters`, of type "default", "linear", "llama3" or "yarn". If it has a
    `rope_theta`, that is the base.
    """

    cos: Tensor
    sin: Tensor
    scaling: dict[str, Any] | None = None

    def __init__(
        self,
        head_dim: int,
        max_positions: int,
        base: float = 10000.0,
        *,
        scaling: Mapping[str, Any] | None = None,
        device: Any = None,
    ) -> None:
        if head_dim % 2:
            raise ValueError(f"RotaryEmbedding: head_dim must be even, got {head_dim}")
        super().__init__()
        self.base = base
        if scaling:
            self.scaling, self.base = dict(scaling), scaling.get("rope_theta") or base
        for name in ("cos", "sin"):
            self.register_buffer(name, torch.empty(max_positions, head_dim, device=device), persistent=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Fill the tables."""
        positions, width = self.cos.shape
        rates, amplitude = frequencies(width, self.base, self.scaling or {})
        angles = torch.outer(torch.arange(positions, dtype=torch.float64, device="cpu"), rates)
        self.cos.copy_(amplitude * angles.cos().repeat(1, 2))
        self.sin.copy_(amplitude * angles.sin().repeat(1, 2))

    def buffers_replaced(self) -> None:
        """No checkpoint restores the tables, so they are filled again after `to_empty`, a move or a cast."""
        self.reset_parameters()

    def forward(self, q: Tensor, k: Tensor, start: int = 0, positions: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The first token is at position `start`, or each is at its entry of `positions`, [batch, seq] or [seq]."""
        width = self.cos.shape[1]
        for name, x in (("q", q), ("k", k)):
            if x.ndim != 4 or x.shape[-1] != width:
                raise ValueError(
                    f"RotaryEmbedding: {name} must have shape [batch seq heads {width}], got {tuple(x.shape)}"
                )
        if isinstance(start, Tensor) and start.ndim:
            raise TypeError("RotaryEmbedding: start must be one number; pass a position for each token as positions=")
        if self.cos.is_meta and not q.is_meta:  # `load_state_dict(assign=True)` leaves them there
            self.to_empty(device=q.device)
        cos, sin = self._rows_from(start, q.shape[1]) if positions is None else self._rows_at(positions, start, q)
        q, k = rope(q.transpose(1, 2), k.transpose(1, 2), cos.to(q.dtype), sin.to(q.dtype))
        return q.transpose(1, 2), k.transpose(1, 2)

    def _rows_from(self, start: int, seq: int) -> tuple[Tensor, Tensor]:
        if start < 0:
            raise ValueError(f"RotaryEmbedding: start must be at least 0, got {start}")
        if (end := start + seq) > len(self.cos):
            raise self._out_of_range(start, end - 1)
        return self.cos[start:end], self.sin[start:end]

    def _rows_at(self, positions: Tensor, start: int, q: Tensor) -> tuple[Tensor, Tensor]:
        batch, seq = q.shape[:2]
        if start:
            raise ValueError(f"RotaryEmbedding: got both start={start} and positions; add start to the positions")
        if positions.shape not in ((batch, seq), (1, seq), (seq,)) or positions.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"RotaryEmbedding: positions must be int32 or int64 of shape [{batch} {seq}] or [{seq}], "
                f"got {positions.dtype} of {tuple(positions.shape)}"
            )
        positions = positions.to(self.cos.device)
        try:  # indexing would let a negative position wrap around
            return F.embedding(positions, self.cos), F.embedding(positions, self.sin)
        except IndexError:
            raise self._out_of_range(int(positions.min()), int(positions.max())) from None

    def _out_of_range(self, first: int, last: int) -> ValueError:
        fix = "give pads position 0" if first < 0 else "raise max_positions"
        return ValueError(f"RotaryEmbedding: positions {first} to {last} must lie in [0, {len(self.cos)}); {fix}")

    def extra_repr(self) -> str:
        scaling = f", scaling={self.scaling}" if self.scaling else ""
        return f"{self.cos.shape[1]}, max_positions={len(self.cos)}, base={self.base}{scaling}"
