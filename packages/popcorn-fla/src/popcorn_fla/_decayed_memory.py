"""FLA's three ways through a memory that each head decays as a whole.

Each takes the tokens (q, k, v, g, rates). The log decay is g for each token, `rates` for all of them, or absent.
"""

import math
from typing import Any

from torch import Tensor

from popcorn_fla._recurrence import CHUNK, recurrence

_BASE_2 = 1 / math.log(2)


def _in_chunks(g: Tensor | None, rates: Tensor | None, call: dict[str, Any]) -> tuple[Tensor | None, Tensor | None]:
    """The decays as the chunked kernels take them: in base 2, and summed within each chunk."""
    from fla.ops.utils import chunk_local_cumsum

    if g is not None:
        g = chunk_local_cumsum(g, CHUNK, scale=_BASE_2, **_packing(call))
    return g, rates if rates is None else rates * _BASE_2


def _packing(call: dict[str, Any]) -> dict[str, Any]:
    return {name: call[name] for name in ("cu_seqlens", "chunk_indices")}


def _chunk_fwd(q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, rates: Tensor | None, **call: Any) -> Any:
    from fla.ops.simple_gla.chunk import chunk_simple_gla_fwd

    tokens = (q, k, v, *_in_chunks(g, rates, call))
    return *chunk_simple_gla_fwd(*tokens, **call), tokens


def _chunk_bwd(*tokens: Tensor | None, **call: Any) -> Any:
    from fla.ops.simple_gla.chunk import chunk_simple_gla_bwd
    from fla.ops.utils import chunk_local_cumsum

    dq, dk, dv, dg, dstate = chunk_simple_gla_bwd(*tokens, **call)
    dg = dg if dg is None else chunk_local_cumsum(dg, CHUNK, reverse=True, **_packing(call))
    return dq, dk, dv, dg, None, dstate


def _fused_chunk_fwd(q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, rates: Tensor | None, **call: Any) -> Any:
    from fla.ops.common.fused_chunk import fused_chunk_fwd

    tokens = (q, k, v, *_in_chunks(g, rates, call))
    del call["chunk_indices"]
    return *fused_chunk_fwd(*tokens, chunk_size=CHUNK, **call), tokens


def _fused_chunk_bwd(*tokens: Tensor | None, chunk_indices: Tensor | None, **call: Any) -> Any:
    from fla.ops.common.fused_chunk import fused_chunk_bwd

    *grads, dstate = fused_chunk_bwd(*tokens, chunk_size=CHUNK, **call)
    return *grads, None, dstate


def _recurrent_fwd(*tokens: Any, **call: Any) -> Any:
    from fla.ops.common.fused_recurrent import fused_recurrent_fwd

    o, last = fused_recurrent_fwd(*tokens, **call)
    return o.to(tokens[0].dtype), last, tokens


def _recurrent_bwd(*tokens: Tensor | None, **call: Any) -> Any:
    from fla.ops.common.fused_recurrent import fused_recurrent_bwd

    dq, dk, dv, dg, _, _, dstate = fused_recurrent_bwd(*tokens, **call)
    return dq, dk, dv, dg, None, dstate


chunk = recurrence(_chunk_fwd, _chunk_bwd, CHUNK)
fused_chunk = recurrence(_fused_chunk_fwd, _fused_chunk_bwd, CHUNK)
recurrent = recurrence(_recurrent_fwd, _recurrent_bwd)
