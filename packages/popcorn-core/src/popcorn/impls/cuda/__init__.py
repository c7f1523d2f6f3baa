"""The `popcorn_cuda` backend: our own kernels in CUDA C++, which NVRTC compiles when they are first called."""

import torch

from popcorn.impls._attention_limits import PACKED_LIMITS, ROW_LIMITS
from popcorn.impls._records import RECORDS
from popcorn.plugin import Backend, Rule


def _unavailable(kind: str) -> str | None:
    from popcorn._runtime import nvrtc

    gpus = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return nvrtc.unavailable([f"sm_{major}{minor}" for major, minor in gpus])


def _holds_row(hidden: int, arch: str) -> bool:
    """A cluster's shared memory has to take three float32 rows."""
    major = int(arch[3:-1])
    return 0 < hidden <= (8192 if major < 9 else 262144 if major in (9, 10) else 32768)


def _maps(rows: int, *widths: int) -> bool:
    return rows * max(widths) <= 2**33


def _fit(tokens: int, heads: int) -> bool:
    """A head's float32 gates are 256 words of a map, and places inside a chunk are counted in 32 bits."""
    return _maps(tokens * heads, 256) and heads <= 2**19


_AMPERE = Rule("needs an NVIDIA GPU from Ampere on", lambda arch: arch.startswith("sm_") and int(arch[3:]) >= 80)
_HELD = Rule(
    "holds a row in shared memory, so takes widths from 1 to 262144 on Hopper and data-centre Blackwell, "
    "to 32768 on other GPUs with clusters, and to 8192 without",
    _holds_row,
)
_SHORT = "counts columns in 32 bits, so takes widths up to 2**30"
_HALF = Rule("takes bfloat16 or float16", lambda dtype: dtype.itemsize == 2)
_MAPS = "reaches 16 GiB through a tensor map, so takes up to 2**33 elements in a tensor"
_HOPPER = Rule("needs a Hopper GPU", lambda arch: arch == "sm_90")
_FILLED = Rule("takes no empty input", lambda empty: not empty)
_ATTENTION = (
    _HOPPER,
    _HALF,
    Rule("needs head sizes divisible by 8", lambda head_dim, value_dim: head_dim % 8 == value_dim % 8 == 0),
)
_ROWS = (
    *ROW_LIMITS,
    Rule(_MAPS, lambda batch, seq, q_heads, head_dim, value_dim: _maps(batch * seq * q_heads, head_dim, value_dim)),
    Rule(
        _MAPS,
        lambda batch, kv_seq, kv_heads, head_dim, value_dim: _maps(batch * kv_seq * kv_heads, head_dim, value_dim),
    ),
)
_PACKED = (
    *PACKED_LIMITS,
    Rule(_MAPS, lambda total, q_heads, head_dim, value_dim: _maps(total * q_heads, head_dim, value_dim)),
    Rule(_MAPS, lambda kv_total, kv_heads, head_dim, value_dim: _maps(kv_total * kv_heads, head_dim, value_dim)),
)
_DECODING = (
    _HALF,
    Rule("is for decoding, so has no gradient", lambda grad: not grad),
    Rule(
        "needs head sizes of 64, 128, 192 or 256",
        lambda head_dim, value_dim: {head_dim, value_dim} <= {64, 128, 192, 256},
    ),
    Rule(
        "holds a key head's queries in registers, so takes up to 16 of them, or 8 with head sizes over 128",
        lambda seq, q_heads, kv_heads, head_dim, value_dim: (
            seq * q_heads <= kv_heads * (16 if max(head_dim, value_dim) <= 128 else 8)
        ),
    ),
    Rule("counts a batch's tiles of keys in 32 bits, so takes fewer than 2**27 keys", lambda kv_seq: kv_seq < 2**27),
    Rule("takes no float64 sinks", lambda sinks: sinks != torch.float64),
    _FILLED,
)
_GROUPED = _HOPPER, _HALF, _FILLED
_GROUPED_MATMUL = (
    Rule("needs inner and cols divisible by 8", lambda inner, cols: inner % 8 == cols % 8 == 0),
    Rule(_MAPS, lambda tokens, groups, inner, cols: _maps(tokens, inner, cols) and _maps(groups * inner, cols)),
    Rule(
        "numbers rows and groups in 32 bits, so takes up to 2**28", lambda tokens, groups: max(tokens, groups) <= 2**28
    ),
)
_EXPERTS = (
    Rule("gives each expert a thread of one block, so takes up to 1024", lambda experts: experts <= 1024),
    Rule(
        "needs hidden and intermediate divisible by 8", lambda hidden, intermediate: hidden % 8 == intermediate % 8 == 0
    ),
    Rule(_MAPS, lambda tokens, top_k, hidden, intermediate: _maps(tokens * top_k, hidden, 2 * intermediate)),
    Rule(_MAPS, lambda experts, hidden, intermediate: _maps(experts * hidden, 2 * intermediate)),
    Rule("takes no float64 routing weights", lambda routing_weights: routing_weights != torch.float64),
)
_BIASES = Rule(
    "takes no float64 biases", lambda gate_up_bias, down_bias: torch.float64 not in (gate_up_bias, down_bias)
)
_MROPE = (
    _FILLED,
    Rule("needs tables in the dtype of q", lambda dtype, cos, sin: dtype == cos == sin),
    Rule("needs head_dim divisible by 16", lambda head_dim: head_dim % 16 == 0),
    Rule(
        "numbers blocks in 32 bits, so takes up to 2**34 elements",
        lambda batch, seq, q_heads, kv_heads, head_dim: batch * seq * (q_heads + kv_heads) * head_dim <= 2**34,
    ),
)
_RECURRENCE = (
    _HOPPER,
    _HALF,
    _FILLED,
    Rule("works on chunks of tokens, so leaves decoding to the Triton kernel", lambda seq: seq > 1),
)
_WIDTHS = "holds a state's keys in registers, so takes up to 128, and needs widths divisible by 8"
_KEYS = Rule(_WIDTHS, lambda key_dim, value_dim: key_dim <= 128 and key_dim % 8 == value_dim % 8 == 0)
_HEADS = Rule(_MAPS, lambda batch, seq, heads, key_dim, value_dim: _maps(batch * seq * heads, key_dim, value_dim))
_VALUE_HEADS = Rule(
    _MAPS, lambda batch, seq, v_heads, key_dim, value_dim: _maps(batch * seq * v_heads, key_dim, value_dim)
)
_MAMBA = (
    Rule(_WIDTHS, lambda state_dim, head_dim: state_dim <= 128 and state_dim % 8 == head_dim % 8 == 0),
    Rule(_MAPS, lambda batch, seq, heads, state_dim, head_dim: _maps(batch * seq * heads, state_dim, head_dim)),
)
_UPDATE = (
    Rule("needs clusters, so a GPU from Hopper on", lambda arch: arch.startswith("sm_") and int(arch[3:]) >= 90),
    _HALF,
    Rule("needs a head size of 64, 128 or 256", lambda head_dim: head_dim in (64, 128, 256)),
    Rule(
        "holds a key head's queries in registers, so takes up to 16 of them, or 8 with a head size of 256",
        lambda q_heads, kv_heads, head_dim: q_heads <= kv_heads * (16 if head_dim <= 128 else 8),
    ),
    Rule(
        "needs norm weights of the heads' dtype",
        lambda dtype, q_norm_weight, k_norm_weight: {q_norm_weight, k_norm_weight} <= {dtype, None},
    ),
    Rule("counts keys in 32 bits, so takes fewer than 2**30", lambda kv_seq: kv_seq < 2**30),
    *_DECODING[-2:],
)
_ONE_ROW = (
    _HALF,
    Rule("is for decoding, so takes one row and has no gradient", lambda rows, grad: rows <= 1 and not grad),
    Rule(
        "holds a weight's rows in registers, so takes widths up to 28672 that are divisible by 8",
        lambda hidden: 0 < hidden <= 28672 and hidden % 8 == 0,
    ),
    Rule("counts outputs in 32 bits, so takes up to 2**28", lambda out_features: out_features <= 2**28),
)
_GAIN = Rule("needs a norm weight of the row's dtype", lambda dtype, norm_weight: norm_weight == dtype)
_GATES = "reaches 16 GiB of gates through a tensor map, so takes up to 2**25 tokens × heads, and 2**19 heads"
_CHANNELS = (
    *_RECURRENCE,
    Rule("needs key_dim and value_dim of 128", lambda key_dim, value_dim: key_dim == value_dim == 128),
)

POPCORN_CUDA = Backend(
    "popcorn_cuda", devices=("cuda",), limits=[_AMPERE], records=RECORDS, unavailable=_unavailable, _first_party=True
)


def _add(op: str, file: str, *limits: Rule, checks_indices: bool = False) -> None:
    POPCORN_CUDA.add(op, f"{__name__}.{file}:{op}", *limits, _checks_indices=checks_indices)


_add("add_rms_norm", "norms", _HELD)
POPCORN_CUDA.add("attn", f"{__name__}.decoding:attn", *_DECODING, form="decoding", _checks_indices=True)
_add("attn", "attention", *_ATTENTION, *_ROWS, checks_indices=True)
_add("attn_update", "attention_update", *_UPDATE)
_add("attn_varlen", "attention", *_ATTENTION, *_PACKED, checks_indices=True)
_add("clamped_moe", "experts", *_GROUPED, *_EXPERTS, _BIASES, checks_indices=True)
_add("cross_entropy", "cross_entropy", Rule(_SHORT, lambda vocab: vocab <= 2**30))
_add("delta_rule", "recurrence", *_RECURRENCE, _KEYS, _VALUE_HEADS)
_add("gated_delta_rule", "recurrence", *_RECURRENCE, _KEYS, _VALUE_HEADS)
_add("gla", "channel_recurrences", *_CHANNELS, Rule(_GATES, lambda batch, seq, heads: _fit(batch * seq, heads)))
_add("grouped_matmul", "grouped_matmul", *_GROUPED, *_GROUPED_MATMUL, checks_indices=True)
_add("kda", "channel_recurrences", *_CHANNELS, Rule(_GATES, lambda batch, seq, v_heads: _fit(batch * seq, v_heads)))
_add("layer_norm", "norms", _HELD)
_add("lightning_attn", "recurrence", *_RECURRENCE, _KEYS, _HEADS)
_add("linear_add", "row_product", *_ONE_ROW)
_add("mamba2_scan", "recurrence", *_RECURRENCE, *_MAMBA)
_add("moe", "experts", *_GROUPED, *_EXPERTS, checks_indices=True)
_add("qwen2vl_mrope", "mrope", *_MROPE)
_add("retention", "recurrence", *_RECURRENCE, _KEYS, _HEADS)
_add("rms_norm", "norms", _HELD)
_add("rms_norm_glu", "row_product", *_ONE_ROW, _GAIN)
_add("rms_norm_projections", "row_product", *_ONE_ROW, _GAIN)
_add("simple_gla", "recurrence", *_RECURRENCE, _KEYS, _HEADS)
_add("softmax", "softmax", Rule(_SHORT, lambda hidden: hidden <= 2**30))
_add("swiglu", "swiglu")
