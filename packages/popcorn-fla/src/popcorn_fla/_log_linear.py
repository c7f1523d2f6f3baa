"""Log-linear attention. FLA's state holds a chunk of raw tokens, so it is not the op's."""

from typing import Any

from torch import Tensor

from popcorn.plugin import Rule
from popcorn_fla._backend import FLA, at_most, matrix_sides, power_of_two
from popcorn_fla._borrowing import Context
from popcorn_fla._launch import Needs, Tensors, launcher
from popcorn_fla._recurrence import CHUNK


def _forward(needs: Needs, q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, offsets: Tensor | None) -> Any:
    from fla.ops.log_linear_attn.chunk import ChunkLogLinearAttentionFunction

    context, offsets = Context(), offsets if offsets is None else offsets.clone()  # see `packing`
    o, _ = ChunkLogLinearAttentionFunction.forward(context, q, k, v, g, scales, None, False, offsets, 1.0)
    return o, context.saved_tensors


def _backward(needs: Needs, grads: Tensors, saved: Tensors, *_: Any) -> Any:
    from fla.ops.log_linear_attn.chunk import ChunkLogLinearAttentionFunction

    q, offsets = saved[0], saved[-1]
    longest = q.shape[1] if offsets is None else int(offsets.diff().max())
    context = Context(saved_tensors=saved, chunk_size=CHUNK, max_num_chunks=-(-longest // CHUNK), scale=1.0)
    return ChunkLogLinearAttentionFunction.backward(context, grads[0], None)[:5]


_log_linear = launcher(_forward, _backward)


@FLA.implements(
    "log_linear_attn",
    Rule("needs key_dim to be a multiple of 64", lambda key_dim: key_dim % 64 == 0),
    power_of_two("key_dim"),
    power_of_two("value_dim"),
    matrix_sides("value_dim"),
    at_most(256, "key_dim", "value_dim"),
    Rule("needs seq of at most 2¹⁷, as it has eleven levels of chunks", lambda seq: seq <= 2**17),
    Rule("needs a level for every distance within seq", lambda seq, levels: seq <= 2 ** (levels - 1)),
    form="chunk",
)
def log_linear_attn(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, level_scales: Tensor, cu_seqlens: Tensor | None
) -> Tensor:
    return _log_linear(q, k, v, g, level_scales.to(q.dtype), cu_seqlens)  # the scales enter a matrix product
