"""One token through the whole model. The model and its stack run their own code, around stand-ins for the layers."""

import inspect
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from popcorn._compat import children_of
from popcorn._models.families import source_of
from popcorn._models.generation.attention import StepAttention, identity
from popcorn._models.generation.cache import States, StepCache
from popcorn._models.generation.coverage import stack_of
from popcorn._models.generation.prefetching import prefetched
from popcorn._models.generation.products import add_projected, norm_and_mlp, norm_and_project
from popcorn._models.layers import mixers_of
from popcorn._models.linear import is_bare_linear
from popcorn._models.mixers.delta import GatedDelta
from popcorn._models.mixers.mixer import Scan
from popcorn._models.norms import GatedNorm
from popcorn._models.padding import Route
from popcorn._models.rebinding import Proxy, Redirected, shallow_copy
from popcorn._models.structure import Causal, Recurrence
from popcorn._models.swap import Unfit, swap_of
from popcorn.kernels import causal_conv1d_update, gated_delta_rule_update

_MOST_FUSED_HEAD = 2**28  # weights; a larger head would gain under 1% of a step, and its check needs over 6 GB


def _mixer_inputs(mixer: Any, x: Tensor, norm: Any) -> tuple[list[Tensor], list[Tensor], Tensor]:
    """`Mixer.inputs` for `norm(x)`, or for x if there is no norm."""
    swap, children = swap_of(mixer), children_of(mixer)
    if norm is not None and type(swap) is GatedDelta and children.keys() & {"in_proj_qkv", "in_proj_qkvz"}:
        # The small product comes first, where it runs while the large one's weights arrive.
        names = ("b", "a", "qkv", "z") if "in_proj_qkv" in children else ("qkvz", "ba")
        results = norm_and_project(x, norm, [children[f"in_proj_{name}"] for name in names])
        *parts, z, b, a = (
            (*results[2:], *results[:2]) if len(names) == 4 else mixer.fix_query_key_value_ordering(*results)
        )
        return [part.flatten(2) for part in parts], [b, a], z.flatten(2)
    return swap.inputs(mixer, x if norm is None else norm(x))


def _delta_update(mixer: Any, cache: StepCache, tokens: list[Tensor], gate: Tensor) -> tuple[Tensor, Any]:
    """`Mixer.scan` and `Mixer.output` of a gated delta layer, in one op if its norm is the usual one."""
    swap, state = swap_of(mixer), cast(States, cache.layers[mixer.layer_idx]).recurrence
    (*parts, b, a), (norm, last) = (x[:, 0] for x in tokens), swap.last_layers(mixer)
    widths = mixer.head_k_dim, mixer.head_k_dim, mixer.head_v_dim
    q, k, v = (part.unflatten(1, (-1, width)) for part, width in zip(parts, widths, strict=True))
    arguments = q, k, v, a, b, state, None, True, mixer.A_log, mixer.dt_bias, cache.active
    if type(how := swap_of(norm)) is not GatedNorm or how.activation != "swish" or gate.dtype != v.dtype:
        return swap.output(mixer, prefetched(gated_delta_rule_update, *arguments).view(gate.shape), gate)
    gating = gate.reshape(v.shape), norm.weight, getattr(norm, how.eps_name)
    return prefetched(gated_delta_rule_update, *arguments, *gating).view(gate.shape), last


def _scan(mixer: Any, cache: StepCache, tokens: list[Tensor], gate: Tensor) -> tuple[Tensor, Any]:
    swap, held = swap_of(mixer), cast(States, cache.layers[mixer.layer_idx]).recurrence
    y = swap.scan(mixer, tokens, Scan(None, held, True, None))
    if isinstance(y, tuple):
        y, state = y
        held.copy_(state.where(cache.active.view(-1, *[1] * (state.ndim - 1)), held))
    return swap.output(mixer, y.reshape(gate.shape), gate)


def _recur(mixer: Any, cache: StepCache, /, hidden_states: Tensor, norm: Any = None, **others: Any) -> Any:
    """With a norm, the result is what goes into the output layer and that layer."""
    swap, window = swap_of(mixer), cast(States, cache.layers[mixer.layer_idx]).convolution
    (parts, rest, gate), conv = _mixer_inputs(mixer, hidden_states, norm), getattr(mixer, swap.conv)
    x = (parts[0] if len(parts) == 1 else torch.cat(parts, -1))[:, 0].to(window.dtype)
    x = causal_conv1d_update(x, window, conv.weight.squeeze(1), conv.bias, swap.activation, cache.active)
    is_delta = type(swap) is GatedDelta and not getattr(mixer, "allow_neg_eigval", False)
    y, last = (_delta_update if is_delta else _scan)(
        mixer, cache, [*x[:, None].split(swap.widths(mixer), -1), *rest], gate
    )
    return last(y) if norm is None else (y, last)


def _layer(layer: Any, cache: StepCache, attend: StepAttention, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    swap, (attention, mixer) = swap_of(layer), mixers_of(layer)
    shape = swap.family.before_mixer, swap.family.mlps, swap.family.branch_scale
    if args or not swap.fused or shape != ("input_layernorm", ("mlp",), None):
        children = {swap.attention: Redirected(attention, run=partial(attend, attention))} if attention else {}
        children |= {swap.recurrent: Redirected(mixer, run=partial(_recur, mixer, cache))} if mixer else {}
        return source_of(swap.stock)(Proxy(layer, **children), x, *args, **kwargs)
    after_mixer, after_mlp = (name and getattr(layer, name) for name in (swap.after_mixer, swap.after_mlp))
    if mixer is None:
        y, last = attend.after_norm(attention, x, layer.input_layernorm, kwargs)
    else:
        y, last = _recur(mixer, cache, x, layer.input_layernorm)
    x = add_projected(x, y, last, after_mixer)
    return add_projected(x, *norm_and_mlp(x, getattr(layer, swap.before_mlp), layer.mlp), after_mlp)


def forward_by_route(model: Any, stack: Any, route: Route, head: Any = None, **inputs: Any) -> Any:
    """The model's own forward over this stack and head. The stack takes the batch's structure as given."""
    swap, trunk = swap_of(model), Redirected(stack, run=partial(swap_of(stack).structured, stack))
    proxy = Proxy(model, **{swap.family.trunk: trunk}, lm_head=head or model.lm_head)
    return swap.stock.forward(proxy, attention_mask=route, return_dict=True, **inputs)


def _norm_in_head(model: Any, stack: Any) -> tuple[dict[str, Any], Any]:
    """Stand-ins for the stack's last norm and for the head, which then does the work of both. Or else none."""
    swap, head, put_off = swap_of(stack), model.lm_head, list[Any]()
    is_usual = swap.adds and not swap.has_new_code and swap.family.logit_scale(model) == 1 and is_bare_linear(head)
    if not is_usual or head.weight.numel() > _MOST_FUSED_HEAD:
        return {}, None
    norm = getattr(stack, swap.family.last_norm)

    def note(x: Tensor) -> Tensor:
        if x.dtype != head.weight.dtype:  # the model may cast it
            return norm(x)
        put_off.append(identity(x))
        return x

    def project(x: Tensor) -> Tensor:
        if put_off not in ([], [identity(x)]):
            raise Unfit("it changes what its last norm returns")
        return norm_and_project(x, norm, [head])[0] if put_off else head(x)

    return {swap.family.last_norm: Redirected(norm, run=note)}, Redirected(head, run=project)


def step(model: Any, cache: StepCache) -> None:
    """Reads `cache.tokens`, and leaves their logits in `cache.logits`."""
    stack, attend = stack_of(model), StepAttention(cache)
    children, head = _norm_in_head(model, stack) if cache.rows == 1 else ({}, None)
    children["layers"] = [Redirected(layer, run=partial(_layer, layer, cache, attend)) for layer in stack.layers]
    if rotary := children_of(stack).get("rotary_emb"):
        # Its decorator waits for the device to see whether the frequencies must change. In a covered call they don't.
        children["rotary_emb"] = Redirected(rotary, run=partial(inspect.unwrap(type(rotary).forward), rotary))
    twin = shallow_copy(stack, **children)  # the forward's decorators look at its class
    inputs = {"input_ids": cache.tokens, "position_ids": cache.positions[:, None], "use_cache": False}
    outputs = forward_by_route(model, twin, Route(Causal(), Recurrence()), head, **inputs)
    cache.logits.copy_(outputs.logits[:, -1])
    cache.advance()
