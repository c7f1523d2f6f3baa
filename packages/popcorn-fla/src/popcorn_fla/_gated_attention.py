"""Softmax attention whose keys or values change from token to token."""

from typing import Any

from torch import Tensor

from popcorn.plugin import Rule
from popcorn_fla._attention import attend
from popcorn_fla._backend import FLA, FLOAT16_INSIDE, at_most, matrix_sides, on_grid_axis, power_of_two
from popcorn_fla._borrowing import Context
from popcorn_fla._launch import Needs, Tensors, launcher, scale_of

_GRID = on_grid_axis("batch", "q_heads")
_DELTAFORMER_CHUNK = 512  # FLA's default


def _wall_fwd(needs: Needs, *arguments: Any) -> Any:
    from fla.ops.wall_attn.parallel import WallParallelAttentionFunction

    *inputs, g_scalar, scale, window = arguments
    context = Context()
    y = WallParallelAttentionFunction.forward(context, *inputs, scale, window, None, g_scalar)
    *saved, scalar_sums = context.saved_tensors
    return y, (*saved, g_scalar if g_scalar is None else scalar_sums)


def _wall_bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Any:
    from fla.ops.wall_attn.parallel import WallParallelAttentionFunction

    *_, scale, window = constants
    context = Context(
        saved_tensors=saved, scale=scale, window_size=window, cu_seqlens=None, has_scalar_g=saved[-1] is not None
    )
    found = WallParallelAttentionFunction.backward(context, grads[0])
    return *found[:5], found[8]


_wall = launcher(_wall_fwd, _wall_bwd)


@FLA.implements("wall_attn", at_most(256, "head_dim"), _GRID)
def wall_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    g_scalar: Tensor | None,
    sink_bias: Tensor | None,
    softmax_scale: float | None,
    window_size: int | None,
) -> Tensor:
    sinks = sink_bias if sink_bias is None else sink_bias.float()
    return _wall(q, k, v, g, sinks, g_scalar, scale_of(softmax_scale, q), window_size)


def _path_fwd(needs: Needs, q: Tensor, *others: Any) -> Any:
    from fla.ops.path_attn.parallel import ParallelPATHAttentionFunction

    context = Context()
    y, _ = ParallelPATHAttentionFunction.forward(context, q, *others, None)
    return y.to(q.dtype), context.saved_tensors


def _path_bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Any:
    from fla.ops.path_attn.parallel import ParallelPATHAttentionFunction

    context = Context(saved_tensors=saved, scale=constants[-1], cu_seqlens=None)
    return ParallelPATHAttentionFunction.backward(context, grads[0], None)[:6]


_path = launcher(_path_fwd, _path_bwd)


@FLA.implements(
    "path_attn",
    FLOAT16_INSIDE,
    Rule("needs head_dim of 16, 32, 64 or 128", lambda head_dim: head_dim in (16, 32, 64, 128)),
    _GRID,
)
def path_attn(
    q: Tensor, k: Tensor, v: Tensor, w: Tensor, beta: Tensor, g: Tensor | None, softmax_scale: float | None
) -> Tensor:
    return _path(q, k, v, w.float(), beta.float(), g if g is None else g.float(), scale_of(softmax_scale, q))


def _corrected_fwd(needs: Needs, q: Tensor, k: Tensor, v: Tensor, beta: Tensor | None) -> Any:
    from fla.ops.deltaformer.parallel import ParallelDeltaformerFunction

    context = Context()
    return ParallelDeltaformerFunction.forward(context, q, k, v, beta, _DELTAFORMER_CHUNK), context.saved_tensors


def _corrected_bwd(needs: Needs, grads: Tensors, saved: Tensors, *_: Any) -> Any:
    from fla.ops.deltaformer.parallel import ParallelDeltaformerFunction

    # Without beta, the forward saved ones in its place.
    context = Context(saved_tensors=saved, C=min(_DELTAFORMER_CHUNK, grads[0].shape[1]), beta_is_none=False)
    *found, dbeta = ParallelDeltaformerFunction.backward(context, grads[0])[:4]
    return *found, dbeta if needs[3] else None


_corrected = launcher(_corrected_fwd, _corrected_bwd)


@FLA.implements(
    "deltaformer",
    power_of_two("head_dim"),
    matrix_sides("head_dim"),
    at_most(256, "head_dim"),
    on_grid_axis("batch", "heads"),
)
def deltaformer(q: Tensor, k: Tensor, v: Tensor, beta: Tensor | None) -> Tensor:
    """FLA's own attention reads the corrected values, where its `deltaformer_attn` needs the flash-attn package."""
    return attend(q, k, _corrected(q, k, v, beta), scale_of(None, q))
