"""The parts of `transformers` whose structure is known. A probe cannot show what an unknown forward never tries."""

import inspect
import re
import sys
from dataclasses import dataclass
from typing import Any

from packaging.version import Version
from torch.nn import Module

from popcorn._models.swap import Unfit


@dataclass(frozen=True)
class Family:
    """How a family differs from Llama. The first three fields name children of a decoder layer."""

    after_mixer: str | None = None
    before_mlp: str = "post_attention_layernorm"
    after_mlp: str | None = None
    partial_rotary: bool = False  # the rotary tables may be narrower than a head
    half_tables: bool = False  # the rotary tables hold each angle once, not twice
    sinks: bool = False  # eager attention gives a share of each row to `sinks`
    scored_mlp: bool = False  # the MLP also returns its router's scores
    capped_logits: bool = False  # by the config's `final_logit_softcapping`


_GEMMA = Family(
    "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm", capped_logits=True
)
FAMILIES = {
    "cwm": Family(),
    "gemma": Family(),
    "gemma2": _GEMMA,
    "gemma3": _GEMMA,
    "glm4": Family(after_mixer="post_self_attn_layernorm", after_mlp="post_mlp_layernorm", partial_rotary=True),
    "glm4_moe": Family(partial_rotary=True),
    "gpt_oss": Family(half_tables=True, sinks=True, scored_mlp=True),
    "hunyuan_v1_dense": Family(),
    "hunyuan_v1_moe": Family(),
    "llama": Family(),
    "ministral": Family(),
    "ministral3": Family(),
    "mistral": Family(),
    "mixtral": Family(),
    "phi3": Family(after_mixer="resid_attn_dropout", after_mlp="resid_mlp_dropout", partial_rotary=True),
    "qwen2": Family(),
    "qwen2_moe": Family(),
    "qwen3": Family(),
    "qwen3_5": Family(partial_rotary=True),
    "qwen3_5_moe": Family(partial_rotary=True),
    "qwen3_moe": Family(),
    "qwen3_next": Family(partial_rotary=True),
    "smollm3": Family(),
}
_OLDEST, _NEWEST = (5, 17), (5, 27)

# The keywords that a model hands down to its layers and its loss, and whose meaning the patch knows.
_KEYWORDS = frozenset(
    {
        *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids", "is_causal"),
        *("cache", "past_key_values", "use_cache", "cache_position"),
        *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),
        *("labels", "shift_labels", "ignore_index", "num_items_in_batch", "logits_to_keep"),
        *("return_dict", "output_hidden_states", "output_attentions", "output_router_logits"),
    }
)


def source_of(cls: type[Module]) -> Any:
    """The forward as it was written, under its decorators."""
    return inspect.unwrap(cls.forward)


def home_of(cls: type[Module]) -> Any:
    """The Python module that defines this class's forward, if it has one."""
    return sys.modules.get(getattr(source_of(cls), "__globals__", {}).get("__name__", ""))


def family_of(cls: type[Module]) -> Family:
    """The family whose file defines this class's forward."""
    home = getattr(home_of(cls), "__name__", "elsewhere")
    found = re.fullmatch(r"transformers\.models\.(\w+)\.modeling_\1", home)
    if not found or found[1] not in FAMILIES:
        raise Unfit(f"its forward comes from {home}, which is not a supported family")
    version = sys.modules["transformers"].__version__
    if not _OLDEST <= Version(version).release[:2] <= _NEWEST:
        raise Unfit("needs transformers {}.{} to {}.{}, not {}".format(*_OLDEST, *_NEWEST, version))
    return FAMILIES[found[1]]


def asks_for(output: str, module: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call wants this extra output. A 0 selects the first layer's."""
    choice = kwargs.get(output)
    choice = getattr(module.config, output, None) if choice is None else choice
    return choice is not None and choice is not False


def are_known(kwargs: dict[str, Any], also: tuple[str, ...] = ()) -> bool:
    """Whether the patch knows what each keyword of a call means."""
    return all(name in _KEYWORDS or name in also or value is None for name, value in kwargs.items())
