"""Walks a model, and swaps each module that passes its probe."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch.nn import Module

from popcorn._compat import children_of
from popcorn._errors import one_line, unknown
from popcorn._models.adapted import ADAPTER_OPS, set_unfused, swap_adapted
from popcorn._models.attention import swap_attention
from popcorn._models.experts import swap_experts, swap_scaled_inputs
from popcorn._models.float8.choice import Precision, check_precision, use_float8
from popcorn._models.generation import sessions
from popcorn._models.layers import swap_layer
from popcorn._models.loss import Loss, swap_loss
from popcorn._models.mixers.matching import kind_of, swap_mixer
from popcorn._models.mlps import projections_of, swap_mlp
from popcorn._models.multimodal import Multimodal, swap_multimodal
from popcorn._models.norms import swap_norm
from popcorn._models.probe import isolated
from popcorn._models.report import Report
from popcorn._models.stack import Stack, swap_stack
from popcorn._models.swap import Swap, Unfit, install, remove, stock_class, swap_of
from popcorn._models.trainers import as_module, heads_taken_over, uncover
from popcorn._models.vision import is_packed_tower, swap_packed_attention

_OPS = (
    *("rms_norm", "add_rms_norm", "layer_norm", "rms_norm_gated", "swiglu", "geglu", "moe", "rope"),
    *("clamped_moe", "grouped_matmul", "rotary_embedding", "kda", "mamba2_scan", "selective_scan"),
    *("attn", "attn_varlen"),
    *("causal_conv1d", "l2_norm", "kda_gate", "gated_delta_rule", "linear_cross_entropy", "cross_entropy"),
    *ADAPTER_OPS,
    "linear_log_probs",
)
# The fast loop of `generate`, and the ops that only it calls. Skipping any of them skips the loop.
_GENERATE = (
    *("generate", "rms_norm_projections", "rms_norm_glu", "linear_add", "rope_cache_update", "sample"),
    *("attn_update", "causal_conv1d_update", "gated_delta_rule_update"),
)
_HEAD = r"For(CausalLM|ConditionalGeneration)\b"


def _no_swap(module: Module, stock: type[Module]) -> Swap:
    """For a costly kind of module, so that the report names it."""
    raise Unfit("the patch has no replacement for this kind of layer")


def _swap_any_attention(module: Module, stock: type[Module], skip: frozenset[str]) -> Swap:
    return swap_packed_attention(module, stock) if is_packed_tower(stock) else swap_attention(module, stock, skip)


def _maker(module: Module, skip: frozenset[str]) -> Callable[[Module, type[Module]], Swap] | None:
    """Names only nominate a module. The probe decides."""
    names = " ".join(cls.__name__ for cls in type(module).__mro__)
    if any(cls.__module__.startswith("popcorn.nn.") for cls in type(module).__mro__):
        return None
    if "lora_A" in children_of(module):
        return swap_adapted
    if projections_of(module):
        return swap_mlp
    children = children_of(module).keys()
    if "layers" in children and children & {"embed_tokens", "embeddings", "rotary_emb"}:
        return swap_stack
    if ("language_model" in children or {"text_model", "connector"} <= children) and not re.search(_HEAD, names):
        return swap_multimodal
    if kind_of(module):
        return swap_mixer
    if "experts" in children:  # the experts are swapped, not their block, except in Llama 4
        return swap_scaled_inputs if "Llama4TextMoe" in names else None
    makers: dict[str, Callable[[Module, type[Module]], Swap]] = {
        r"Norm(Gated|\dd)?\b": swap_norm,
        r"(MLP|FeedForward)\b": swap_mlp,
        r"Experts\b": swap_experts,
        r"Attention\b": partial(_swap_any_attention, skip=skip),
        r"(RecurrentBlock|MLA|LSTMLayer|FFN|LMHeadModel)\b": _no_swap,
        r"(DecoderLayer|Mamba2?Block|NemotronHBlock)\b": partial(swap_layer, skip=skip),
        _HEAD: swap_loss,
    }
    # Stacks of matrices are experts, whatever their name. Convolutions have those too.
    has_stacks = "Conv" not in names and any(w.ndim == 3 and min(w.shape) > 1 for w in module.parameters(False))
    fallback = _no_swap if has_stacks else None
    return next((maker for pattern, maker in makers.items() if re.search(pattern, names)), fallback)


def modules_of(caller: str, model: Module) -> dict[str, Module]:
    if not isinstance(model, Module):
        raise TypeError(f"popcorn.{caller}: model must be a torch.nn.Module, got {type(model).__name__}")
    return dict(model.named_modules())


def _children_first(modules: dict[str, Module]) -> list[str]:
    return sorted(modules, key=lambda name: -name.count(".") - bool(name))


def _mark_unknown_heads(modules: dict[str, Module]) -> None:
    """A model whose loss is left may take it from any position, so the stacks inside it must compute their pads."""
    for module in modules.values():
        is_model = any(cls.__name__ == "PreTrainedModel" for cls in type(module).__mro__)
        if is_model and type(swap_of(module)) not in (Loss, Stack, Multimodal):
            for inner in module.modules():
                if type(swap := swap_of(inner)) is Stack:
                    swap.pads_are_read = True


def patch(model: Any, *, skip: Iterable[str] = (), precision: Precision = None) -> Report:
    """Make this model call Popcorn's ops, and return a report that prints what was replaced and what was left.

    A module is replaced only if it matches its op on a probe. Weights, hooks and the config stay as they are, and
    no other model is affected. Modules that would call an op named in `skip` are left. Patching again starts afresh.
    Given a trainer of transformers or TRL, it patches the trainer's model and its reference model.

    With `precision="fp8"`, linear layers that are large enough to gain multiply in 8-bit floats, and with "fp8_all"
    small ones and experts too. That changes the results.
    """
    model = as_module(model)
    modules, skipped = modules_of("patch", model), frozenset([skip] if isinstance(skip, str) else skip)
    for name in skipped - {*_OPS, *_GENERATE}:
        raise ValueError(f"popcorn.patch: cannot skip the {unknown('name', name, (*_OPS, *_GENERATE))}")
    check_precision(precision, modules)
    unpatch(model)
    replaced: dict[str, tuple[str, ...]] = {}
    left: dict[str, str] = {}
    with isolated(_OPS), heads_taken_over(modules, skipped, replaced, left):
        for name in _children_first(modules):
            module = modules[name]
            if (make := _maker(module, skipped)) is None:
                continue
            try:
                swap = make(module, stock_class(module))
                if unwanted := skipped.intersection(swap.ops):
                    raise Unfit(f"{min(unwanted)} is skipped")
                if type(swap) is Loss:
                    swap.generates = skipped.isdisjoint(_GENERATE)
                install(module, swap)
            except Unfit as reason:
                left[name] = str(reason)
            except Exception as error:  # the probe runs code that is not ours, on inputs that it may not expect
                left[name] = f"could not be probed: {one_line(error, 120)}"
            else:
                replaced[name] = swap.ops
                if swap.shortfall:
                    left[name] = swap.shortfall
    _mark_unknown_heads(modules)
    set_unfused(model, not skipped.isdisjoint(ADAPTER_OPS))
    for name in replaced:  # a block that takes over its experts' work leaves nothing for them
        left.pop(f"{name}.experts".lstrip("."), None)
    if precision:
        use_float8(modules, precision, replaced, left)
    return Report(
        {name: replaced[name] for name in modules if name in replaced},
        {name: left[name] for name in modules if name in left},
        {name: type(modules[name]).__name__ for name in (*replaced, *left)},
    )


def unpatch(model: Any) -> None:
    """Undo `patch`. A model that is not patched stays as it is."""
    model = as_module(model)
    for module in modules_of("unpatch", model).values():
        uncover(module)
        remove(module)
    sessions.forget()
    set_unfused(model, False)
