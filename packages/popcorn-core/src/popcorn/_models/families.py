"""The families of models whose structure is known. A probe cannot show what an unknown forward never tries."""

import inspect
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from packaging.version import Version
from torch.nn import Module

from popcorn._errors import unknown
from popcorn._models.known_code import families_with
from popcorn._models.swap import Unfit, stock_class


def setting(owner: Any, path: str | None, default: Any) -> Any:
    """The value at a dotted path of attributes, if there is one."""
    for name in path.split(".") if path else ():
        owner = getattr(owner, name, None)
    return default if path is None or owner is None else owner


@dataclass(frozen=True)
class Family:
    """How a family differs from Llama. Strings name children and settings."""

    # A decoder layer.
    fuses_adds: bool = True  # each residual add is followed by a norm; if not, the layer runs its own code
    before_mixer: str = "input_layernorm"
    after_mixer: str | None = None
    before_mlp: str = "post_attention_layernorm"
    mlps: tuple[str, ...] = ("mlp",)  # those that a layer has are summed
    after_mlp: str | None = None
    branch_scale: str | None = None
    scored_mlp: bool = False  # an MLP with experts also returns its router's scores
    returns_tuple: bool = False
    # Attention.
    partial_rotary: bool = False  # the rotary tables may be narrower than a head
    half_tables: bool = False  # the rotary tables hold each angle once, not twice
    sinks: bool = False  # eager attention gives a share of each row to `sinks`
    chunks: bool = False  # long rows are cut into chunks, and their queries scaled by place, as in Llama 4
    # The stack of layers.
    embedding: str = "embed_tokens"
    embedding_scale: str | None = None  # of looked-up tokens, but not of `inputs_embeds`
    last_norm: str = "norm"
    # The model with its head.
    trunk: str = "model"
    capped_logits: bool = False  # by the text config's `final_logit_softcapping`; the probe finds this out
    logits_times: str | None = None
    logits_over: str | None = None
    logits_loss: str | None = None  # the weight of a further loss on the logits

    def logit_scale(self, model: Any) -> float:
        return setting(model, self.logits_times, 1.0) / setting(model, self.logits_over, 1.0)


_LLAMA, _PARTIAL, _OWN_LAYERS = Family(), Family(partial_rotary=True), Family(fuses_adds=False)
_COHERE = replace(_OWN_LAYERS, logits_times="logit_scale")
_GEMMA = Family(
    after_mixer="post_attention_layernorm",
    before_mlp="pre_feedforward_layernorm",
    after_mlp="post_feedforward_layernorm",
)
_GLM = replace(_PARTIAL, after_mixer="post_self_attn_layernorm", after_mlp="post_mlp_layernorm")
_GRANITE = Family(branch_scale="residual_multiplier", logits_over="config.logits_scaling")
_GRANITE_MOE = replace(_GRANITE, mlps=("block_sparse_moe", "shared_mlp"))
_HYBRID = replace(_OWN_LAYERS, returns_tuple=True, last_norm="final_layernorm")
_LFM = replace(_OWN_LAYERS, last_norm="embedding_norm")
_MAMBA = replace(_OWN_LAYERS, embedding="embeddings", last_norm="norm_f")
FAMILIES = {
    "afmoe": Family(
        after_mixer="post_attention_layernorm", before_mlp="pre_mlp_layernorm", after_mlp="post_mlp_layernorm"
    ),
    "apertus": Family(before_mixer="attention_layernorm", before_mlp="feedforward_layernorm"),
    "arcee": _LLAMA,
    "axk1": _LLAMA,
    "bamba": replace(_HYBRID, partial_rotary=True, logits_loss="z_loss_coefficient"),
    "bitnet": _LLAMA,
    "cohere": _COHERE,
    "cohere2": _COHERE,
    "cohere2_moe": _COHERE,
    "cwm": _LLAMA,
    "deepseek_v2": _LLAMA,
    "deepseek_v3": _LLAMA,
    "dots1": _LLAMA,
    "ernie4_5": _LLAMA,
    "ernie4_5_moe": _LLAMA,
    "exaone4": _OWN_LAYERS,
    "exaone_moe": _LLAMA,
    "falcon_h1": replace(_HYBRID, embedding_scale="embedding_multiplier", logits_times="model.lm_head_multiplier"),
    "falcon_mamba": replace(_MAMBA, trunk="backbone"),
    "flex_olmo": _OWN_LAYERS,
    "gemma": _LLAMA,
    "gemma2": _GEMMA,
    "gemma3": _GEMMA,
    "glm": _PARTIAL,
    "glm4": _GLM,
    "glm4_moe": _PARTIAL,
    "glm4_moe_lite": _LLAMA,
    "glm4v": _GLM,
    "glm4v_moe": _PARTIAL,
    "gpt_oss": Family(half_tables=True, sinks=True, scored_mlp=True),
    "granite": _GRANITE,
    "granite_swa": replace(_GRANITE, sinks=True),
    "granitemoe": _GRANITE_MOE,
    "granitemoe_swa": replace(_GRANITE_MOE, sinks=True),
    "granitemoehybrid": _GRANITE_MOE,
    "granitemoeshared": _GRANITE_MOE,
    "helium": _LLAMA,
    "hunyuan_v1_dense": _LLAMA,
    "hunyuan_v1_moe": _LLAMA,
    "hy_v3": _LLAMA,
    "hyperclovax": Family(
        after_mixer="post_norm1",
        after_mlp="post_norm2",
        branch_scale="residual_multiplier",
        logits_times="config.logits_scaling",
    ),
    "idefics3": _LLAMA,
    "internvl": _LLAMA,
    "jamba": Family(before_mlp="pre_ff_layernorm", mlps=("feed_forward",), last_norm="final_layernorm"),
    "kimi_linear": _LLAMA,
    "laguna": _PARTIAL,
    "lfm2": _LFM,
    "lfm2_moe": _LFM,
    "llama": _LLAMA,
    "llama4": Family(mlps=("feed_forward",), scored_mlp=True, chunks=True),
    "llava": _LLAMA,
    "llava_next": Family(logits_over="config.text_config.logits_scaling"),
    "llava_onevision": _LLAMA,
    "mamba": replace(_MAMBA, trunk="backbone"),
    "mamba2": replace(_MAMBA, trunk="backbone"),
    "mellum": _LLAMA,
    "mimo_v2_flash": replace(_PARTIAL, sinks=True),
    "minicpm3": Family(branch_scale="residual_scale"),
    "minimax_m2": _PARTIAL,
    "ministral": _LLAMA,
    "ministral3": _LLAMA,
    "mistral": _LLAMA,
    "mistral3": _LLAMA,
    "mistral4": _LLAMA,
    "mixtral": _LLAMA,
    "nemotron": replace(_OWN_LAYERS, partial_rotary=True),
    "nemotron_h": _MAMBA,
    "olmo": _OWN_LAYERS,
    "olmo2": _OWN_LAYERS,
    "olmo3": _OWN_LAYERS,
    "olmo_hybrid": _OWN_LAYERS,
    "olmoe": _LLAMA,
    "phi": replace(_OWN_LAYERS, last_norm="final_layernorm"),
    "phi3": replace(_PARTIAL, after_mixer="resid_attn_dropout", after_mlp="resid_mlp_dropout"),
    "phimoe": _OWN_LAYERS,
    "qwen2": _LLAMA,
    "qwen2_5_vl": _LLAMA,
    "qwen2_moe": _LLAMA,
    "qwen2_vl": _LLAMA,
    "qwen3": _LLAMA,
    "qwen3_5": _PARTIAL,
    "qwen3_5_moe": _PARTIAL,
    "qwen3_moe": _LLAMA,
    "qwen3_next": _PARTIAL,
    "qwen3_vl": _LLAMA,
    "qwen3_vl_moe": _LLAMA,
    "seed_oss": _LLAMA,
    "smollm3": _LLAMA,
    "smolvlm": _LLAMA,
    "solar_open": _LLAMA,
    "stablelm": _OWN_LAYERS,
    "starcoder2": _OWN_LAYERS,
    "vaultgemma": replace(_GEMMA, after_mixer=None, after_mlp=None),
    "youtu": _LLAMA,
}
# Of these families only the head is known.
HEADS = dict.fromkeys(("gemma4", "mllama", "paligemma"), _LLAMA)
OLDEST, NEWEST = (5, 17), (5, 27)  # the versions of transformers that are tested
_ADDED: dict[str, Family] = {}  # by the name of the Python module


def source_of(cls: type[Module]) -> Any:
    """The forward as it was written, under its decorators."""
    return inspect.unwrap(cls.forward)


def home_of(cls: type[Module]) -> Any:
    """The Python module that defines this class's forward, if it has one."""
    return sys.modules.get(getattr(source_of(cls), "__globals__", {}).get("__name__", ""))


def add_family(model: Module | type[Module], like: str = "llama") -> None:
    """Let `patch` treat a model with code of its own, such as remote code, as one of the family `like`.

    This covers each class in the file that defines the model's forward. Each module must still pass its probe. You
    vouch for what a probe cannot see: that only attention and recurrent layers mix tokens or look at their layout,
    and that the code does nothing else with other inputs or settings that `like` would not do.
    """
    cls = stock_class(model) if isinstance(model, Module) else model
    if not (isinstance(cls, type) and issubclass(cls, Module)):
        raise TypeError(f"popcorn.add_family: model must be a torch.nn.Module or its class, got {model!r}")
    if like not in FAMILIES:
        raise ValueError(f"popcorn.add_family: {unknown('family', like, FAMILIES)}")
    home = getattr(home_of(cls), "__name__", "torch")
    if home.partition(".")[0] in ("torch", "peft"):
        raise ValueError(f"popcorn.add_family: {cls.__name__} has no model's forward; pass the model inside it")
    _ADDED[home] = FAMILIES[like]


def family_of(cls: type[Module], table: Mapping[str, Family] = FAMILIES) -> Family:
    """The family whose file defines this class's forward, or that has a class with the same code."""
    home = getattr(home_of(cls), "__name__", "elsewhere")
    found = re.fullmatch(r"transformers\.models\.(\w+)\.modeling_\1", home)
    own = found[1] if found and found[1] in table else None
    foreign = Unfit(f"its forward comes from {home}, which is not a supported family; see popcorn.add_family")
    if "transformers" not in sys.modules:
        raise foreign
    version = Version(sys.modules["transformers"].__version__)
    if version.release[:2] < OLDEST:
        raise Unfit("needs transformers {}.{} or later, not {}".format(*OLDEST, version))
    if home in _ADDED:
        return _ADDED[home]
    if own and version.release[:2] <= NEWEST:
        return table[own]
    path, name = getattr(home_of(cls), "__file__", None) or "", getattr(source_of(cls), "__qualname__", "")
    if alike := [family for family in families_with(path, name.removesuffix(".forward")) if family in table]:
        return table[next(name for name in (own, "llama", *alike) if name in alike)]
    if own:
        raise Unfit("its code has changed since transformers {}.{}; see popcorn.add_family".format(*NEWEST))
    raise foreign


def is_known(cls: type[Module]) -> bool:
    try:
        return bool(family_of(cls))
    except Unfit:
        return False
