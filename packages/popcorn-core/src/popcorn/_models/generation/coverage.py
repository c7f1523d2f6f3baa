"""Which calls of `generate` the fast loop covers, and what a graph of the model's step takes for granted."""

import contextlib
import sys
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from popcorn._compat import (
    are_functorch_transforms_active,
    children_of,
    descendants,
    is_hooked,
    len_torch_dispatch_stack,
    parameters_of,
)
from popcorn._config import SCOPE
from popcorn._models.families import home_of
from popcorn._models.float8.linears import Float8Linear
from popcorn._models.float8.mlps import Float8Experts
from popcorn._models.keywords import CACHES, asks_for, cache_in, is_causal
from popcorn._models.layers import Layer, mixers_of
from popcorn._models.linear import is_plain
from popcorn._models.mixers.mixer import Mixer
from popcorn._models.module_state import HOOKS, Snapshot, has_foreign_forward
from popcorn._models.observers import is_compiled, is_intercepted, is_sdpa_replaced
from popcorn._models.stack import Stack
from popcorn._models.swap import Unfit, stock_class, swap_of
from popcorn._runtime.graphs import kernel_switches

# Each of these is a function of its arguments alone, so steps past the end leave no trace in it.
_PROCESSORS = """
    EncoderRepetitionPenaltyLogitsProcessor EpsilonLogitsWarper EtaLogitsWarper ExponentialDecayLengthPenalty
    ForcedBOSTokenLogitsProcessor ForcedEOSTokenLogitsProcessor InfNanRemoveLogitsProcessor LogitNormalization
    MinLengthLogitsProcessor MinNewTokensLengthLogitsProcessor MinPLogitsWarper NoBadWordsLogitsProcessor
    NoRepeatNGramLogitsProcessor RepetitionPenaltyLogitsProcessor SequenceBiasLogitsProcessor
    SuppressTokensAtBeginLogitsProcessor SuppressTokensLogitsProcessor TemperatureLogitsWarper TopKLogitsWarper
    TopPLogitsWarper TypicalLogitsWarper
""".split()  # noqa: SIM905
_CRITERIA = ("EosTokenCriteria", "MaxLengthCriteria", "MaxTimeCriteria", "StopStringCriteria")
_INPUTS = (*CACHES, "attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep", "tokenizer")
_CACHE_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "LinearAttentionLayer", "DummyLayer")
# The methods that the ordinary loop calls for each token.
_METHODS = ("_sample", "_prefill", "_update_model_kwargs_for_generation", "prepare_inputs_for_generation")
_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
# Where the code of a module may come from, beside its family's file. Other code may keep a state in Python.
_HOMES = (
    "torch.nn.modules.",
    "transformers.activations",
    "transformers.models.",
    "peft.tuners.lora.",
    "peft.utils.other",
)
# These hooks record outputs that are asked for, and mark embeddings as needing a gradient.
_HARMLESS_HOOKS = ("transformers.utils.output_capturing", "transformers.modeling_utils")
_MOST_ROWS = 1000  # from 1,024 on, FP8 layers use their scales in evaluation too
_FEWEST_TOKENS = 3  # that pay for a capture
_PASSED_IN = "_is_user_defined"

# Trainers make these anew around each call. A step doesn't depend on them, once `check_model` has seen the hooks.
_IGNORED = HOOKS | {
    "generation_config",
    "_gradient_checkpointing_func",
    "_require_grads_hook",
    "_require_grads_hooks",
}


def _require(holds: object, reason: str) -> None:
    if not holds:
        raise Unfit(reason)


def kind_of(value: object) -> str | None:
    """The name of its class, if that is one of `transformers`' own."""
    return type(value).__name__ if type(value).__module__.startswith("transformers.") else None


def check_call(
    model: Any, input_ids: Tensor, processors: Any, criteria: Any, config: Any, inputs: dict[str, Any]
) -> None:
    for value, known in (*((one, _PROCESSORS) for one in processors), *((one, _CRITERIA) for one in criteria)):
        _require(kind_of(value) in known, f"it is given a {type(value).__name__}")
    for name, value in inputs.items():
        _require(name in _INPUTS or value is None or (name in _OUTPUTS and value is False), f"it is given {name}")
    _require(not (config.output_attentions or config.output_hidden_states), "it returns the layers' outputs")
    pad, vocab = config._pad_token_tensor, getattr(model.config, "vocab_size", 0)
    _require(pad is None or 0 <= int(pad) < vocab, "steps past the end would read a pad token outside the vocabulary")
    _require(len(input_ids) <= _MOST_ROWS, "its batch is so large that the device sets the pace")
    _require(not config.is_assistant, "it drafts for another model")
    _require((criteria.max_length or 0) - input_ids.shape[1] >= _FEWEST_TOKENS and len(input_ids), "it is too short")
    cache, mask, positions = cache_in(inputs), inputs.get("attention_mask"), inputs.get("position_ids")
    _require(
        inputs.get("use_cache") and kind_of(cache) == "DynamicCache" and not cache.offloading,
        "it has no plain DynamicCache",
    )
    _require(
        positions is not None and positions.ndim == 2 and (mask is None or mask.ndim == 2),
        "it has no plain positions",
    )
    is_traced = torch.compiler.is_compiling() or (input_ids.is_cuda and torch.cuda.is_current_stream_capturing())
    has_mode = len_torch_dispatch_stack() or is_intercepted() or are_functorch_transforms_active()
    _require(not (is_traced or has_mode or is_sdpa_replaced() or torch.is_grad_enabled()), "a mode is active")


def stack_of(model: Any) -> Any:
    return children_of(model).get(swap_of(model).family.trunk)


def precision_of(model: Any) -> Any:
    """The context in which the model's forward runs. A trainer wraps it in an autocast."""
    from popcorn._models.trainers import autocast_around  # which imports the swap that calls this

    return autocast_around(model) or contextlib.nullcontext()


def check_model(model: Any, device: torch.device) -> None:
    stack = stack_of(model)
    swap = stack and swap_of(stack)
    _require(type(swap) is Stack and is_causal(stack, {}), "its stack of layers was not replaced")
    precision_of(model)  # raises `Unfit` if anything but an autocast wraps the forward
    home, layers = swap.home.__name__, list(stack.layers)
    for name in _METHODS:
        # A family's own versions only set `logits_to_keep`. Phi-3's also drops its cache; see `length_limits`.
        source = getattr(stock_class(model), name).__module__
        is_usual = source.startswith("transformers.") and source in ("transformers.generation.utils", home)
        _require(is_usual and name not in vars(model), f"it has its own {name}")
    _require(not any(asks_for(name, stack, {}) for name in _OUTPUTS), "its config asks for the layers' outputs")
    _require(all(type(swap_of(layer)) is Layer for layer in layers), "not all of its layers were replaced")
    _require(not swap.family.chunks and swap.attends_by_ops(stack, layers), "its attention runs its own code")
    _require(not (stack.training and stack.gradient_checkpointing), "it trains with checkpoints")
    for mixer in filter(None, (mixers_of(layer)[1] for layer in layers)):
        _require(isinstance(swap_of(mixer), Mixer), f"it holds a {type(mixer).__name__}")
    places = [(place, mixer) for place, layer in enumerate(layers) for mixer in mixers_of(layer) if mixer is not None]
    is_numbered = all(getattr(mixer, "layer_idx", None) == place for place, mixer in places)
    _require(is_numbered, "its layers were removed or reordered, and keep their old places in the cache")
    modules = descendants([model])
    for cls in {stock_class(module) for module in modules}:
        source = getattr(home_of(cls), "__name__", "")
        is_known = (source == home or source.startswith(_HOMES)) and not has_foreign_forward(cls, home)
        _require(is_known, f"it holds a {cls.__name__} with code from elsewhere")
    for module in modules:
        is_wrapped = module is not model and "forward" in vars(module)
        if is_wrapped or is_hooked(module, _HARMLESS_HOOKS) or is_compiled(module):
            raise Unfit(f"a {type(module).__name__} is hooked, wrapped or compiled")
        if module.training and any(_is_a_rate(name) and value for name, value in vars(module).items()):
            raise Unfit("it trains with dropout")
        if module.training and isinstance(swap_of(module), Float8Linear | Float8Experts):
            raise Unfit("it trains in FP8, whose scales carry over from call to call")
        for weight in parameters_of(module).values():
            if weight is not None and not (is_plain(weight) and weight.device == device):
                raise Unfit("its weights are sharded, quantized or on another device")


def _is_a_rate(name: str) -> bool:
    return name == "p" or name.endswith(("dropout", "jitter_noise", "dropout_rate"))


def length_limits(model: Any) -> list[tuple[int, bool]]:
    """The lengths past which the rotary frequencies change, and for each whether they do so only once."""
    config, limits = model.config, []
    rotary: Any = children_of(stack_of(model)).get("rotary_emb")
    kinds = getattr(rotary, "rope_type", "")
    for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
        if "dynamic" in kind:
            limits.append((rotary.original_max_seq_len, False))
        elif kind == "longrope":
            settings = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
            limits.append((settings["original_max_position_embeddings"], True))
    if config.model_type == "phi3":  # which drops its cache at this length
        limits.append((getattr(config, "original_max_position_embeddings", sys.maxsize), True))
    return limits


def check_lengths(model: Any, cache: Any, mask: Tensor | None, positions: Tensor, most_new: int) -> None:
    """Waits for the device, but only for a model with a window or with frequencies that follow the length."""
    if mask is not None and any(hasattr(layer, "sliding_window") for layer in cache.layers):
        real = mask.bool()
        _require((real[:, 1:] >= real[:, :-1]).all(), "a window would count the pads after a real token")
    if limits := length_limits(model):
        lengths = positions.shape[1], int(positions.max()) + 1, int(positions[:, -1].max()) + 1
        for limit, switches_once in limits:
            stays = max(lengths) + most_new <= limit or (switches_once and min(lengths) > limit)
            _require(stays, "its rotary frequencies may change with the length")


def outlives_call(model: Any, cache: Any) -> bool:
    """Whether the caller may hold the cache. Only some versions of `transformers` mark one that was passed in."""
    prepare = getattr(model, "_prepare_cache_for_generation", None)
    marks = _PASSED_IN in getattr(getattr(prepare, "__code__", None), "co_names", ())
    return not marks or getattr(cache, _PASSED_IN, False)


def check_cache(cache: Any, length: int, mask: Tensor | None) -> None:
    """After the prompt has filled it."""
    for layer in cache.layers:
        is_plain_layer = kind_of(layer) in _CACHE_LAYERS and not getattr(layer, "record_past", False)
        is_plain_layer &= getattr(layer, "is_initialized", True)
        _require(is_plain_layer and getattr(layer, "sliding_window", 2) > 1, f"its cache has a {type(layer).__name__}")
    _require(mask is None or mask.shape[1] == length, "its mask does not match its cache")


def snapshot_of(model: Any) -> Snapshot:
    """What a graph takes for granted about the model. It reads the weights themselves, so their values may change."""
    return Snapshot(model, _IGNORED)


def modes_of(device: torch.device) -> Hashable:
    """Those that select a graph's kernels, and its stream."""
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    return SCOPE.get(), kernel_switches(device), device, stream
