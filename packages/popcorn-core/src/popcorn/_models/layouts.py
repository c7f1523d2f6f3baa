"""Runs a stack of layers on other tokens than the batch has: without its pads, or with filler up to a round length.

`stack` is the model's `Stack`. Every output gets the batch's layout back.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._models.batch import Batch
from popcorn._models.families import Family, setting
from popcorn._models.keywords import returns_dict
from popcorn._models.padding import Route
from popcorn._models.structure import Causal, Kept, Lengthened, Recurrence

DEEPSTACK = ("visual_pos_masks", "deepstack_visual_embeds")  # Qwen3-VL adds image features between its layers


def at_a_round_length(
    stack: Any, model: Any, batch: Batch, longer: Lengthened, starts: Any, kwargs: dict[str, Any]
) -> Any:
    """Runs the layers on rows with filler tokens at their ends, which no real token can see."""
    embeddings, positions = _embed(stack.family, model, kwargs), kwargs.get("position_ids")
    if positions is None:
        positions = torch.arange(longer.seq, device=embeddings.device)[None]
    offsets = None if starts is None else batch.offsets(F.pad(starts, (0, longer.filler)))
    route = Route(Causal(offsets=offsets, kept=longer if batch.caches else None), Recurrence(offsets=offsets))
    given: dict[str, Any] = {"inputs_embeds": longer.extend(embeddings, 1)}
    given["position_ids"] = longer.extend(positions, -1)
    given |= {"popcorn_recurrence": route.recurrence} if batch.recurs else {}
    return _run(stack, model, route, longer, kwargs | given)


def without_padding(stack: Any, model: Any, route: Route | dict[str, Any], kept: Kept, kwargs: dict[str, Any]) -> Any:
    """Runs the layers on the kept tokens."""
    embeddings, positions = _embed(stack.family, model, kwargs), kwargs.get("position_ids")
    if positions is None:
        positions, highest = (kept.rows % kept.seq)[None], kept.seq - 1
    else:
        rows = positions.expand(*positions.shape[:-2], kept.batch, kept.seq).flatten(-2)
        positions, highest = rows[..., None, kept.rows.to(rows.device)], positions.max()
    positions[..., -1].fill_(highest)  # dynamic and long RoPE choose their frequencies by it
    given = {"inputs_embeds": kept.gather(embeddings), "position_ids": positions}
    return _run(stack, model, route, kept, kwargs | given)


def _embed(family: Family, model: Any, kwargs: dict[str, Any]) -> Tensor:
    if kwargs.get("input_ids") is None:
        return kwargs["inputs_embeds"]
    embeddings, scale = getattr(model, family.embedding)(kwargs["input_ids"]), family.embedding_scale
    return embeddings * setting(model, scale, 1.0) if scale else embeddings


def _run(stack: Any, model: Any, route: Route | dict[str, Any], kept: Kept | Lengthened, kwargs: dict[str, Any]) -> Any:
    """Runs the layers on `inputs_embeds`, and gives each output the batch's layout again."""
    if kwargs.get(DEEPSTACK[1]) is not None:
        kwargs = kwargs | dict(zip(DEEPSTACK, _moved(kept, *(kwargs[name] for name in DEEPSTACK)), strict=True))
    outputs = stack.structured(model, **kwargs | {"input_ids": None, "attention_mask": route, "return_dict": True})
    last = outputs.last_hidden_state
    outputs.last_hidden_state = kept.restore(last)
    if "hidden_states" in outputs:
        outputs.hidden_states = tuple(
            outputs.last_hidden_state if x is last else None if x is None else kept.restore(x)
            for x in outputs.hidden_states
        )
    if "router_logits" in outputs:
        outputs.router_logits = tuple(kept.restore(x[None]).flatten(0, 1) for x in outputs.router_logits)
    return outputs if returns_dict(model, kwargs) else outputs.to_tuple()


def _moved(kept: Kept | Lengthened, is_image: Tensor, features: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Which tokens are of an image in the other layout, and their features."""
    places = is_image.flatten().cumsum(0).view_as(is_image).where(is_image, 0)
    places = kept.gather(places) if isinstance(kept, Kept) else kept.extend(places, 1)
    rows = places[places > 0] - 1
    return places > 0, [x[rows.to(x.device)] for x in features]
