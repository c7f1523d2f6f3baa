"""Sampling: the next token from a row of logits."""

from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._ops._common import (
    LOGITS,
    positive,
    wide,
)
from popcorn.spec import Float, MixedFloat, Rule, Tries, Values, constant
from popcorn.spec._contract import declare

_SCORES = Values(
    "may hold −∞",
    lambda z: 2 * z,
    {name: LOGITS.hazards[name] for name in ("large", "tiny", "shifted", "masked")} | {"tied": lambda z: z.round()},
)
_WAITS = Values("is positive", lambda z: -torch.special.log_ndtr(z).clamp_max(-1e-4))


@declare(
    requires=[
        positive("vocab"),
        positive("temperature"),
        Rule("top_k must not be negative", lambda top_k: top_k >= 0),
        Rule("top_p and min_p must lie in [0, 1]", lambda top_p, min_p: 0 <= top_p <= 1 and 0 <= min_p <= 1),
    ],
    shapes=[{"vocab": vocab, "rows": (1, 32, 256)} for vocab in (32000, 151936, 262144)],
    options=[{"noise": torch.float32, "temperature": 0.7, "top_k": 50, "top_p": 0.87}],
)
def sample(
    logits: Float[Tensor, "... vocab", _SCORES, constant],
    noise: MixedFloat[Tensor, "... vocab", _WAITS, constant],
    temperature: Annotated[float, Tries(0.7, 1.6, 0.2)] = 1.0,
    top_k: Annotated[int, Tries(50, 1, 9000, 5)] = 0,
    top_p: Annotated[float, Tries(0.87, 0.31, 0.0)] = 1.0,
    min_p: Annotated[float, Tries(0.07)] = 0.0,
) -> Tensor:
    """Draws a token from each row of logits, by a race.

        p = softmax(logits / temperature)        token = argmax over the kept i of p_i / noise_i

    Draw `noise` with `exponential_()`, as `torch.multinomial` does. Three filters apply in turn, and the likeliest
    token passes them all. `top_k` keeps that many and whatever ties with the last, or all if it is 0. `top_p` keeps a
    token if those ahead of it hold less than that share of what is left; of equal tokens, the later is ahead. `min_p`
    keeps those with at least that share of the highest p. The result is int64 with the leading axes of `logits`. It is
    −1 for a row that holds NaN or +∞, or nothing but −∞.

    Source: The Curious Case of Neural Text Degeneration, https://arxiv.org/abs/1904.09751
    """
    scores, order = wide(logits.detach()).sort(stable=True)
    p = ((scores - scores[..., -1:]) / temperature).exp()
    is_valid = p.sum(-1).isfinite()
    if top_k:
        p = p * (scores >= scores[..., -min(top_k, scores.shape[-1]), None])
    if top_p < 1:
        ahead = F.pad(p.flip(-1).cumsum(-1), (1, 0)).flip(-1)
        p = p * ((ahead[..., 1:] < top_p * ahead[..., :1]) | (ahead[..., 1:] == 0))
    p = torch.empty_like(p).scatter(-1, order, p * (p >= min_p))
    return (p / noise.detach()).where(p > 0, 0).argmax(-1).where(is_valid, -1)
