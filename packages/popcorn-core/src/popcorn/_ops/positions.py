"""Rotary position embeddings. The tables are constants: they get no gradient even if they ask for one."""

import torch
from torch import Tensor

from popcorn._ops._shapes import sequences
from popcorn.spec import Float, MixedFloat, Rule, Values, constant
from popcorn.spec._contract import declare

Queries = Float[Tensor, "batch q_heads seq head_dim"]
Keys = Float[Tensor, "batch kv_heads seq head_dim"]

REPEATED_HALVES = Values(
    "repeats the first half of its last axis in the second",
    lambda z: torch.cat([(3 * z[..., : z.shape[-1] // 2]).cos()] * 2, -1),
)
Table = MixedFloat[Tensor, "#batch seq head_dim", REPEATED_HALVES, constant]

EVEN_HEAD = Rule("head_dim must be even", lambda head_dim: head_dim % 2 == 0)
SHAPES = sequences(
    {"q_heads": 9, "kv_heads": 3, "head_dim": 64},
    {"q_heads": 32, "kv_heads": 8, "head_dim": 64},
    {"q_heads": 32, "kv_heads": 8, "head_dim": 128},
    {"q_heads": 16, "kv_heads": 8, "head_dim": 256},
    {"q_heads": 64, "kv_heads": 64, "head_dim": 128},
    lengths=[(1, 1), (64, 1), (1, 512), (4, 2048), (1, 8192)],
)


def rotate_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


@declare(requires=[EVEN_HEAD], shapes=SHAPES)
def rope(q: Queries, k: Keys, cos: Table, sin: Table) -> tuple[Queries, Keys]:
    """Rotary embedding of queries and keys, pairing channel i with j = i + head_dim / 2.

        y_i = x_i · cos_i − x_j · sin_i        y_j = x_j · cos_j + x_i · sin_j

    Returns the rotated (q, k), in the common dtype of the data and the tables.

    Source: RoFormer, https://arxiv.org/abs/2104.09864
    """
    cos, sin = cos.detach().unsqueeze(-3), sin.detach().unsqueeze(-3)
    return rotate_halves(q, cos, sin), rotate_halves(k, cos, sin)
