"""Rotary position embeddings. The tables are constants: they get no gradient even if they ask for one."""

from typing import Annotated

import torch
from torch import Tensor

from popcorn._ops._common import UNIT, wide
from popcorn._ops._needed import each
from popcorn._ops._shapes import sequences
from popcorn.spec import Float, MixedFloat, Rule, Tries, Values, constant
from popcorn.spec._contract import declare

Queries = Float[Tensor, "batch q_heads seq head_dim"]
Keys = Float[Tensor, "batch kv_heads seq head_dim"]

REPEATED_HALVES = Values(
    "repeats the first half of its last axis in the second",
    lambda z: torch.cat([(3 * z[..., : z.shape[-1] // 2]).cos()] * 2, -1),
)
Table = MixedFloat[Tensor, "#batch seq head_dim", REPEATED_HALVES, constant]

EVEN_HEAD = Rule("head_dim must be even", lambda head_dim: head_dim % 2 == 0)
LENGTHS = [(1, 1), (64, 1), (1, 512), (4, 2048), (1, 8192)]
SHAPES = sequences(
    {"q_heads": 9, "kv_heads": 3, "head_dim": 64},
    {"q_heads": 32, "kv_heads": 8, "head_dim": 64},
    {"q_heads": 32, "kv_heads": 8, "head_dim": 128},
    {"q_heads": 16, "kv_heads": 8, "head_dim": 256},
    {"q_heads": 64, "kv_heads": 64, "head_dim": 128},
    lengths=LENGTHS,
)


def rotate_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def _gradients_in_and_out(batch: int, seq: int, q_heads: int, kv_heads: int, head_dim: int) -> int:
    return 2 * batch * seq * (q_heads + kv_heads) * head_dim


@declare(requires=[EVEN_HEAD], shapes=SHAPES, backward_elements=_gradients_in_and_out)
def rope(q: Queries, k: Keys, cos: Table, sin: Table) -> tuple[Queries, Keys]:
    """Rotary embedding of queries and keys, pairing channel i with j = i + head_dim / 2.

        y_i = x_i · cos_i − x_j · sin_i        y_j = x_j · cos_j + x_i · sin_j

    Returns the rotated (q, k), in the common dtype of the data and the tables.

    Source: RoFormer, https://arxiv.org/abs/2104.09864
    """
    cos, sin = cos.detach().unsqueeze(-3), sin.detach().unsqueeze(-3)
    return rotate_halves(q, cos, sin), rotate_halves(k, cos, sin)


def _usual_sections(head_dim: int) -> tuple[int, int, int]:
    """Qwen2-VL's proportions, which are (16, 24, 24) at a head_dim of 128."""
    spatial = 3 * head_dim // 16
    return head_dim // 2 - 2 * spatial, spatial, spatial


Tables = MixedFloat[Tensor, "3 #batch seq head_dim", REPEATED_HALVES, constant]


SECTIONS = Rule(
    "mrope_section must be three non-negative integers that sum to head_dim / 2",
    lambda mrope_section, head_dim: (
        len(mrope_section) == 3
        and all(isinstance(size, int) and size >= 0 for size in mrope_section)
        and 2 * sum(mrope_section) == head_dim
    ),
)


@declare(
    requires=[EVEN_HEAD, SECTIONS],
    shapes=sequences(
        {"q_heads": 12, "kv_heads": 2, "head_dim": 128},
        {"q_heads": 28, "kv_heads": 4, "head_dim": 128},
        {"q_heads": 64, "kv_heads": 8, "head_dim": 128},
        lengths=LENGTHS,
    ),
    backward_elements=_gradients_in_and_out,
    needed=each(lambda: 1 / 3, "cos", "sin"),
)
def qwen2vl_mrope(
    q: Queries, k: Keys, cos: Tables, sin: Tables, mrope_section: Annotated[list[int], Tries(_usual_sections)]
) -> tuple[Queries, Keys]:
    """`rope` for images and video, with one table each for time, height and width.

        (q′, k′) = rope(q, k, C, S),    C_i = cos[a(i)]_i,    S_i = sin[a(i)]_i

    `mrope_section` cuts each half of a head into three bands of these sizes, and a(i) is the band that channel i
    lies in. Returns the rotated (q, k), in the common dtype of the data and the tables.

    Source: Qwen2-VL, https://arxiv.org/abs/2409.12191
    """

    def merged(tables: Tensor) -> Tensor:
        bands = tables.split([*mrope_section, *mrope_section], -1)
        return torch.cat([band[n % 3] for n, band in enumerate(bands)], -1)

    return rope(q, k, merged(cos), merged(sin))


def turn(u: Tensor, w: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate the points (u, w) of [batch, seq, heads, pairs] by tables of [seq, pairs]."""
    cos, sin = cos.detach()[:, None], sin.detach()[:, None]
    return u * cos - w * sin, u * sin + w * cos


def turn_neighbours(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.stack(turn(x[..., 0::2], x[..., 1::2], cos, sin), -1).flatten(-2)


Heads = Float[Tensor, "batch seq heads head_dim"]
PairTable = MixedFloat[Tensor, "seq pairs", Values("", lambda z: (3 * z).cos()), constant]


@declare(
    requires=[Rule("head_dim must be at least 2 · pairs", lambda head_dim, pairs: 2 * pairs <= head_dim)],
    shapes=sequences(
        {"heads": 12, "head_dim": 64, "pairs": 32},
        {"heads": 16, "head_dim": 256, "pairs": 32},
        {"heads": 32, "head_dim": 128, "pairs": 64},
        lengths=LENGTHS,
    ),
    options=[{}, {"interleaved": True}],
    backward_elements=lambda batch, seq, heads, head_dim: 2 * batch * seq * heads * head_dim,
)
def rotary_embedding(x: Heads, cos: PairTable, sin: PairTable, interleaved: bool = False) -> Heads:
    """Rotary embedding of one tensor, over all of each head or only its first 2 · pairs channels.

        y_a = x_a · cos_i − x_b · sin_i        y_b = x_a · sin_i + x_b · cos_i

    Pair i is the channels (a, b) = (i, i + pairs), or (2i, 2i + 1) with `interleaved`. The other channels pass
    through. Evaluated in float32; the result has the shape and dtype of x.

    Source: RoFormer, https://arxiv.org/abs/2104.09864
    """
    pairs = cos.shape[1]
    h, rest = wide(x).split([2 * pairs, x.shape[3] - 2 * pairs], -1)
    turned = [turn_neighbours(h, cos, sin)] if interleaved else turn(h[..., :pairs], h[..., pairs:], cos, sin)
    return torch.cat([*turned, rest], -1).to(x.dtype).contiguous()


@declare(
    requires=[EVEN_HEAD],
    shapes=sequences(
        {"q_heads": 12, "kv_heads": 4, "head_dim": 64},
        {"q_heads": 40, "kv_heads": 8, "head_dim": 128},
        lengths=LENGTHS,
    ),
    backward_elements=_gradients_in_and_out,
)
def llama4_rope(
    q: Float[Tensor, "batch seq q_heads head_dim"],
    k: Float[Tensor, "batch seq kv_heads head_dim"],
    freqs: MixedFloat[Tensor, "seq head_dim//2 2", UNIT, constant],
) -> tuple[Tensor, Tensor]:
    """Rotary embedding of queries and keys as a complex product, pairing neighbouring channels.

        y_(2n) + i · y_(2n+1) = (x_(2n) + i · x_(2n+1)) · (cos_n + i · sin_n)

    The last axis of `freqs` is (cos, sin), which is `torch.view_as_real` of Llama 4's complex table. Returns
    the rotated (q, k), in the common dtype of the data and the table.

    Source: RoFormer, https://arxiv.org/abs/2104.09864
    """
    cos, sin = freqs.unbind(-1)
    return turn_neighbours(q, cos, sin), turn_neighbours(k, cos, sin)
