"""The calls that patched models make in training and in `generate`, which the grids of GPUs begin with."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from popcorn.spec._case import Case, dtype_name
from popcorn.spec._contract import SPECS, Spec

Call = tuple[str, dict[str, Any]]  # an op, with its dimensions, scalars and tensors' dtypes by name


@dataclass(frozen=True)
class Precision:
    """Under autocast the weights, and with them the residual stream and the rotary tables, are float32."""

    products: torch.dtype
    weights: torch.dtype


BFLOAT16, FLOAT16, FLOAT32 = (Precision(dtype, dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32))
AUTOCAST, AUTOCAST_FLOAT16 = (Precision(dtype, torch.float32) for dtype in (torch.bfloat16, torch.float16))


@dataclass(frozen=True)
class Model:
    hidden: int
    intermediate: int | None  # of a dense MLP or a shared expert
    heads: tuple[int, int, int]  # of queries, of keys, and their width
    vocab: int
    usual: tuple[Precision, ...] = (BFLOAT16,)  # these come first, and at more sizes
    gate: str = "swiglu"
    offset: float = 0.0  # of the norms' weights
    norms_heads: bool = False
    norms_branches: bool = False  # the outputs of attention and the MLP, before they join the residual stream
    rotary: int | None = None  # the rotated channels, if not all
    window: int | None = None  # of some layers
    sinks: bool = False
    softcaps: tuple[float | None, float | None] = (None, None)  # of attention's scores, and of the logits
    experts: tuple[int, int, int] | None = None  # their number, how many a token takes, and their width
    clamps: bool = False  # the experts are those of gpt-oss
    delta: tuple[int, int, int] | None = None  # the gated delta rule's heads of keys, of values, and their width


_GEMMA: dict[str, Any] = {"gate": "geglu", "offset": 1.0, "norms_branches": True}
_HYBRID: dict[str, Any] = {"offset": 1.0, "norms_heads": True, "rotary": 64}
MODELS = {
    "Qwen3 1.7B": Model(2048, 6144, (16, 8, 128), 151936, norms_heads=True),
    "Gemma 3 1B": Model(1152, 6912, (4, 1, 256), 262144, norms_heads=True, window=512, **_GEMMA),
    "Qwen2.5 1.5B": Model(1536, 8960, (12, 2, 128), 151936, usual=(AUTOCAST, AUTOCAST_FLOAT16)),
    "Llama 3.2 1B": Model(2048, 8192, (32, 8, 64), 128256, usual=(BFLOAT16, FLOAT16)),
    "gpt-oss 20B": Model(2880, None, (64, 8, 64), 201088, window=128, sinks=True, experts=(32, 4, 2880), clamps=True),
    "Llama 3 8B": Model(4096, 14336, (32, 8, 128), 128256),
    "SmolLM2 135M": Model(576, 1536, (9, 3, 64), 49152, usual=(AUTOCAST, FLOAT32)),
    "Qwen3 30B-A3B": Model(2048, None, (32, 4, 128), 151936, norms_heads=True, experts=(128, 8, 768)),
    "Qwen3.5 2B": Model(2048, 6144, (8, 2, 256), 248320, delta=(16, 16, 128), **_HYBRID),
    # Without its 512 experts, whose float64 answers no GPU holds.
    "Qwen3-Next": Model(2048, 512, (16, 2, 256), 151936, delta=(16, 32, 128), **_HYBRID),
    "Gemma 2 2B": Model(2304, 9216, (8, 4, 256), 256000, window=4096, softcaps=(50.0, 30.0), **_GEMMA),
}
_IN_FLOAT8 = {"Llama 3 8B": BFLOAT16, "Llama 3.2 1B": BFLOAT16, "Qwen2.5 1.5B": AUTOCAST}


@dataclass(frozen=True)
class Step:
    """Training, a prompt, or with `seq` 1 a decoding step."""

    batch: int
    seq: int
    grad: bool
    cached: int = 0  # earlier tokens


_TRAINING, _DECODING = Step(4, 2048, True), Step(32, 1, False, 511)
_FURTHER_STEPS = Step(4, 256, True), Step(1, 1, False, 2047), Step(4, 256, False)


def _layer_calls(model: Model, precision: Precision, step: Step) -> Iterator[Call]:
    narrow, weights, tokens = precision.products, precision.weights, step.batch * step.seq
    norm = {"rows": tokens, "hidden": model.hidden, "weight": weights, "offset": model.offset}
    yield "rms_norm", {**norm, "x": weights}
    yield "add_rms_norm", {**norm, "x": weights, "residual": weights}
    if narrow != weights:
        yield "mixed_add_rms_norm", {**norm, "x": narrow, "residual": weights}
    if model.norms_branches:
        yield "rms_norm", {**norm, "x": narrow}
    if model.intermediate:
        yield model.gate, {"rows": tokens, "hidden": model.intermediate, "a": narrow, "b": narrow}
        if step.grad and step.seq > 256:  # a large MLP keeps only the factors, and differentiates the gate itself
            factors = {"rows": tokens, "hidden": model.intermediate, "a": narrow, "b": narrow, "grad": False}
            yield model.gate, factors
            yield (
                "glu_backward",
                {**factors, "dy": narrow, "activation": "swish" if model.gate == "swiglu" else "gelu_tanh"},
            )
    if model.experts:
        sizes = dict(zip(("experts", "top_k", "intermediate"), model.experts, strict=True))
        dtypes = {"x": narrow, "routing_weights": narrow, "gate_up_weight": weights, "down_weight": weights}
        op = "clamped_moe" if model.clamps else "moe"
        dtypes |= {"gate_up_bias": weights, "down_bias": weights} if model.clamps else {}
        yield op, {"tokens": tokens, "hidden": model.hidden, "expert_indices": torch.int64, **sizes, **dtypes}
    # The head's tokens are capped, as the float64 logits of all of them would not fit in memory.
    head = {"tokens": tokens // 4, "hidden": model.hidden, "vocab": model.vocab, "softcap": model.softcaps[1]}
    dtypes = {"x": narrow, "weight": weights, "labels": torch.int64}
    if step.grad:
        for reduction in ("mean", "sum"):  # a trainer that accumulates gradients asks for the sum
            yield "linear_cross_entropy", {**head, **dtypes, "reduction": reduction}
    if step.seq > 1:  # TRL's trainers; without gradients, their reference models
        yield "linear_log_probs", {**head, **dtypes, "detach_entropy": True}


def _attention_calls(model: Model, precision: Precision, step: Step) -> Iterator[Call]:
    narrow, weights, tokens = precision.products, precision.weights, step.batch * step.seq
    q_heads, kv_heads, width = model.heads
    # A norm without an offset multiplies by its weight last, which widens the heads under autocast.
    rotated = weights if model.norms_heads and not model.offset else narrow
    if model.norms_heads:
        norm = {"rows": tokens * q_heads, "hidden": width, "offset": model.offset}
        yield "rms_norm", {**norm, "x": rotated, "weight": weights}
    heads = {"q_heads": q_heads, "kv_heads": kv_heads}
    dtypes = {"q": rotated, "k": rotated, "cos": weights, "sin": weights}
    yield "rope", {"batch": step.batch, "seq": step.seq, "head_dim": model.rotary or width, **heads, **dtypes}
    shared = {**heads, "head_dim": width, "value_dim": width, **dict.fromkeys("qkv", narrow), "causal": True}
    shared |= {"softcap": model.softcaps[0], "sinks": weights if model.sinks else None}
    # A sliding layer's cache holds one window, so a decoding step needs none.
    for window in dict.fromkeys([None, model.window if step.seq > 1 else None]):
        rows = {"batch": step.batch, "seq": step.seq, "kv_seq": step.cached + step.seq, **shared, "window": window}
        yield "attn", rows
        if step.seq == 1:
            yield "attn", {**rows, "mask": torch.bool}
            yield "attn", {**rows, "kv_starts": torch.int32, "kv_ends": torch.int32}
        else:
            packing = {"total": tokens, "kv_total": tokens, "boundaries": 2 * step.batch + 1, "cu_seqlens": torch.int32}
            yield "attn_varlen", {**packing, **shared, "window": window}


def _recurrence_calls(model: Model, precision: Precision, step: Step) -> Iterator[Call]:
    if not model.delta:
        return
    narrow, weights, tokens = precision.products, precision.weights, step.batch * step.seq
    heads, v_heads, width = model.delta
    yield "l2_norm", {"rows": tokens * heads, "hidden": width, "x": narrow}
    gates = {"g": narrow, "A_log": weights, "dt_bias": weights}
    yield "kda_gate", {"batch": step.batch, "seq": step.seq, "heads": v_heads, "key_dim": 1, **gates}
    yield "rms_norm_gated", {"rows": tokens * v_heads, "hidden": width, "x": narrow, "g": narrow, "weight": weights}
    layouts: list[dict[str, Any]] = [{"batch": step.batch, "seq": step.seq}]
    if step.grad:
        layouts.append({"batch": 1, "seq": tokens, "boundaries": 2 * step.batch + 1, "cu_seqlens": torch.int32})
    # In training, queries, keys and values each get their own convolution call.
    channels = width * (v_heads if step.grad else 2 * heads + v_heads)
    convolution = {"hidden": channels, "kernel_size": 4, "x": narrow, "weight": weights, "activation": "silu"}
    rule = {"heads": heads, "v_heads": v_heads, "key_dim": width, "value_dim": width, "g": torch.float32}
    rule |= {**dict.fromkeys(("q", "k", "v", "beta"), narrow), "output_final_state": not step.grad}
    for layout in layouts:
        yield "causal_conv1d", {**layout, **convolution, "initial_state": narrow if step.cached else None}
        # Long sequences are shortened, as the reference keeps a float64 state for every token.
        shorter = {"seq": layout["seq"] // 8} if step.seq > 256 else {}
        yield "gated_delta_rule", {**layout, **shorter, **rule, "initial_state": torch.float32 if step.cached else None}


def _float8_calls(model: Model, weights: torch.dtype) -> Iterator[Call]:
    """Of a training step with `precision="fp8"`. Weights are cast through their transposes."""
    (q_heads, kv_heads, width), hidden, inner = model.heads, model.hidden, model.intermediate or 0
    tokens, narrow, scale = _TRAINING.batch * _TRAINING.seq, torch.bfloat16, torch.float32
    e4m3, e5m2, queries, keys = torch.float8_e4m3fn, torch.float8_e5m2, q_heads * width, kv_heads * width
    operands = {"a": e5m2, "b": e4m3, "a_scale": scale, "b_scale": scale}

    def cast(rows: int, widths: tuple[int, ...], dtype: torch.dtype = narrow, **options: str) -> Call:
        sizes = dict(zip(("cols", "y_cols", "z_cols"), widths, strict=False))
        parts = dict.fromkeys("xyz"[: len(widths)], dtype)
        return "fp8_cast_transpose", {"rows": rows, **sizes, **parts, "guess": scale, **options}

    def product(cols: int, inner: int, **others: Any) -> Call:
        return "fp8_matmul", {"rows": tokens, "cols": cols, "inner": inner, **operands, **others}

    layers = (hidden, (queries, keys, keys)), (queries, (hidden,)), (hidden, (inner, inner)), (inner, (hidden,))
    for inputs, outputs in layers:
        yield from (cast(inputs, outputs, weights, layout=layout) for layout in ("plain", "transposed"))
        yield from (product(cols, inputs, a=e4m3) for cols in outputs)
        yield from (product(cols, inputs, a=e4m3, bias=narrow) for cols in outputs if len(outputs) == 3)
        yield from (product(inputs, sum(outputs), out_dtype=dtype_name(dtype)) for dtype in (narrow, weights))
        yield (
            "fp8_outer",
            {"height": sum(outputs), "cols": inputs, "tokens": tokens, **operands, "out_dtype": dtype_name(weights)},
        )
    yield from (cast(tokens, (hidden,), weights), cast(tokens, (queries,)), cast(tokens, (inner,)))
    yield from (cast(tokens, widths, format="e5m2") for widths in ((hidden,), (queries, keys, keys)))
    for format in ("e4m3", "e5m2"):  # around frozen weights
        yield from (cast(tokens, (cols,), format=format, layout="plain") for cols in (keys, hidden, inner))
    gate = {"rows": tokens, "hidden": inner, "a": narrow, "b": narrow, "guess": scale}
    yield from (("fp8_glu", gate), ("fp8_glu_backward", {**gate, "dy": narrow, "product_scale": scale}))
    norm = {"rows": tokens, "hidden": hidden, "weight": narrow, "guess": scale}
    yield "fp8_rms_norm", {**norm, "x": narrow}
    for residual in (narrow, None):
        yield "fp8_rms_norm", {**norm, "x": narrow, "residual": residual, "transposed": False}
        yield "fp8_rms_norm_backward", {**norm, "dy": narrow, "s": narrow, "ds": residual, "transposed": bool(residual)}


def _step_calls(model: Model, precision: Precision, step: Step) -> Iterator[Call]:
    """Those of the fast loop in `generate`."""
    if step.seq > 1:
        return

    def tensors(names: str) -> dict[str, Any]:
        return dict.fromkeys(names.split(), precision.products)

    sizes: dict[str, Any]
    (q_heads, kv_heads, width), rows = model.heads, {"rows": step.batch}
    is_narrow = precision.products.itemsize == 2
    rows["prefetch"] = is_narrow and step.batch == 1
    normed = {**rows, "hidden": model.hidden, **tensors("x norm_weight")}
    queries, keys = q_heads * width * (2 if model.delta else 1), kv_heads * width  # a hybrid's come with a gate
    sizes = {"out_features": queries, "second_features": keys, "third_features": keys}
    yield "rms_norm_projections", {**normed, **sizes, **tensors("weight second_weight third_weight")}
    sizes = {"batch": step.batch, "kv_seq": step.cached + 1, "q_heads": q_heads, "kv_heads": kv_heads}
    given = tensors("q k v k_cache v_cache cos sin" + " q_norm_weight k_norm_weight" * model.norms_heads)
    given |= {"head_dim": width, "rotary_dim": model.rotary or width}
    yield "rope_cache_update", {**sizes, **given, "slots": torch.int32}
    if is_narrow:
        yield "attn_update", {**sizes, **given, "counts": torch.int32, "prefetch": True}
    for inner in () if model.norms_branches else filter(None, (q_heads * width, model.intermediate)):
        yield "linear_add", {**rows, "hidden": inner, "out_features": model.hidden, **tensors("x weight residual")}
    if model.intermediate:
        sizes = {"out_features": model.intermediate, "gate": model.gate}
        yield "rms_norm_glu", {**normed, **sizes, **tensors("gate_weight up_weight")}
    yield "sample", {"rows": step.batch, "vocab": model.vocab, "top_k": 50, "noise": torch.float32, **tensors("logits")}
    if model.delta:
        heads, v_heads, width = model.delta
        channels, batch = width * (2 * heads + v_heads), {"batch": step.batch, "active": torch.bool}
        for first, second in ((channels, v_heads * width), (v_heads, v_heads)):
            sizes = {"out_features": first, "second_features": second}
            yield "rms_norm_projections", {**normed, **sizes, **tensors("weight second_weight")}
        sizes = {"hidden": v_heads * width, "out_features": model.hidden}
        yield "linear_add", {**rows, **sizes, **tensors("x weight residual")}
        sizes = {"hidden": channels, "kernel_size": 4, "activation": "silu"}
        yield "causal_conv1d_update", {**batch, **sizes, **tensors("x state weight")}
        sizes = {"heads": heads, "v_heads": v_heads, "key_dim": width, "value_dim": width, "normalize": True}
        given = tensors("q k v g beta A_log dt_bias gate norm_weight") | {"state": torch.float32, "prefetch": True}
        yield "gated_delta_rule_update", {**batch, **sizes, **given}


def _case(spec: Spec, given: Mapping[str, Any], grad: bool) -> Case:
    given = {name: value for name, value in given.items() if value is not None}
    grad = given.pop("grad", grad)
    dims = {name: size for name, size in given.items() if name in spec.dims}
    dtypes = {name: dtype for name, dtype in given.items() if name in spec.tensors}
    rest = {name: value for name, value in given.items() if name not in dims | dtypes}
    return Case.of(dims, dtypes, {name: v for name, v in rest.items() if v != spec.scalars[name].default}, grad)


def calls_of(model: Model, precision: Precision) -> Iterator[tuple[str, Case]]:
    steps = _TRAINING, _DECODING, *(_FURTHER_STEPS if precision in model.usual else ())
    for step in steps:
        if step.grad or precision.weights == precision.products:  # nobody generates under autocast
            for calls in (_layer_calls, _attention_calls, _recurrence_calls, _step_calls):
                yield from ((op, _case(SPECS[op], given, step.grad)) for op, given in calls(model, precision, step))


@functools.cache
def _cases_by_op() -> Mapping[Spec, Mapping[Case, None]]:
    runs = [(model, precision) for model in MODELS.values() for precision in model.usual]
    runs += [(model, precision) for precision in (BFLOAT16, AUTOCAST, FLOAT16) for model in MODELS.values()]
    found: dict[Spec, dict[Case, None]] = {}
    for model, precision in dict.fromkeys(runs):
        for op, case in calls_of(model, precision):
            found.setdefault(SPECS[op], {})[case] = None
    for op, given in (
        call for name, usual in _IN_FLOAT8.items() for call in _float8_calls(MODELS[name], usual.weights)
    ):
        found.setdefault(SPECS[op], {})[_case(SPECS[op], given, False)] = None
    return found


def model_cases(spec: Spec) -> list[Case]:
    """Each model in its usual precision first, and then in the others."""
    return list(_cases_by_op().get(spec, ()))
