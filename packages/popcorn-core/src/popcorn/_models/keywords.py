"""Reads the keywords of a call to a model of `transformers`, or to one of its modules."""

from typing import Any

# The keywords that a model hands down to its layers and its loss, and whose meaning the patch knows.
_KEYWORDS = frozenset(
    {
        *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids", "is_causal"),
        *("cache", "past_key_values", "cache_params", "use_cache", "cache_position"),
        *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),
        *("labels", "shift_labels", "ignore_index", "num_items_in_batch", "logits_to_keep"),
        *("return_dict", "output_hidden_states", "output_attentions", "output_router_logits"),
    }
)
CACHES = ("cache", "past_key_values", "cache_params")


def cache_in(kwargs: dict[str, Any]) -> Any:
    for name in CACHES:
        if kwargs.get(name) is not None:
            return kwargs[name]
    return None


def asks_for(output: str, module: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call wants this extra output. A 0 selects the first layer's."""
    choice = kwargs.get(output)
    choice = getattr(module.config, output, None) if choice is None else choice
    return choice is not None and choice is not False


def are_known(kwargs: dict[str, Any], also: tuple[str, ...] = ()) -> bool:
    """Whether the patch knows what each keyword of a call means."""
    return all(name in _KEYWORDS or name in also or value is None for name, value in kwargs.items())


def is_causal(model: Any, kwargs: dict[str, Any]) -> bool:
    config = model.config
    bidirectional = kwargs.get("is_causal") is False or getattr(config, "use_bidirectional_attention", False)
    return not bidirectional and getattr(config, "is_causal", True)


def returns_dict(model: Any, kwargs: dict[str, Any]) -> bool:
    return model.config.return_dict if kwargs.get("return_dict") is None else kwargs["return_dict"]
