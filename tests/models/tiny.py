"""Small models of every family, with weights that hide no mistake."""

import collections
import contextlib
import copy
import inspect

import pytest
import torch
import transformers

import popcorn
from popcorn._models import families

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCAB = 67
_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_ALTERNATING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "partial_rotary_factor": 0.5,
}
_SCALED_QUERIES = {  # from the third position on
    "rope_type": "default",
    "rope_theta": 1e4,
    "llama_4_scaling_beta": 0.5,
    "original_max_position_embeddings": 2,
}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 4},
    "qwen2": {"use_sliding_window": True, **_ALTERNATING},
    "qwen3": {},
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 6}
    | _ALTERNATING,
    "gemma3_text": {"query_pre_attn_scalar": 6, **_ALTERNATING},
    "phi3": {"partial_rotary_factor": 0.5},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"mlp_only_layers": [1], **_EXPERTS},
    "qwen3_next": {"shared_expert_intermediate_size": 16, **_HYBRID, **_EXPERTS},
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": {"shared_expert_intermediate_size": 16, **_HYBRID, **_EXPERTS},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, **_ALTERNATING},
    "cwm": _ALTERNATING,
    "glm4_moe": {"n_routed_experts": 4, "use_qk_norm": True, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "hunyuan_v1_moe": {"num_experts": 4, "moe_topk": 2},
    "ministral": _ALTERNATING,
    "ministral3": {"rope_parameters": _SCALED_QUERIES},
    "qwen2_moe": {"shared_expert_intermediate_size": 16, **_EXPERTS},
    "smollm3": {"no_rope_layers": [1, 0]},
}
# A family that is only in the patch's table is tested with the sizes above.
FAMILIES |= {name: {} for name in families.FAMILIES if not {name, f"{name}_text"} & set(FAMILIES)}


def build(family="llama", attention=None, **changes):
    config = transformers.AutoConfig.for_model(family, **_SIZES | FAMILIES.get(family, {}) | changes)
    attention = attention or ("eager" if family in ("gemma2", "gpt_oss") else "sdpa")
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, 0.5 * (weight.ndim == 1), 0.2)
    return model if model.device.type == "meta" else model.to(DEVICE)


def pair(family="llama", attention=None, **changes):
    """A model and its patched copy."""
    stock = build(family, attention, **changes)
    patched = copy.deepcopy(stock)
    popcorn.patch(patched)
    return stock, patched


def tokens(batch=2, seq=11):
    return torch.randint(2, VOCAB, (batch, seq), generator=torch.Generator().manual_seed(seq), device="cpu").to(DEVICE)


def on_device(inputs):
    return {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in inputs.items()}


def step(model, **inputs):
    """The loss, the logits of real tokens and the gradients of one training step."""
    model.zero_grad()
    inputs = {"input_ids": tokens(), "labels": inputs.get("input_ids", tokens())} | inputs
    outputs = model(**on_device(inputs))
    outputs.loss.backward()
    mask = inputs.get("attention_mask")
    logits = outputs.logits[mask.bool().to(DEVICE)] if torch.is_tensor(mask) and mask.ndim == 2 else outputs.logits
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    return {"loss": outputs.loss, "logits": logits, **gradients}


def assert_alike(got, expected, tolerance=1e-4):
    """Each tensor has the same dtype, and is within `tolerance` of the other's norm."""
    assert got.keys() == expected.keys()
    for name, x in expected.items():
        assert (got[name].shape, got[name].dtype) == (x.shape, x.dtype), name
        assert (got[name] - x).float().norm() <= tolerance * x.float().norm(), name


def greedy(model, **options):
    inputs = {"input_ids": tokens(2, 6), "attention_mask": torch.ones(2, 6, dtype=torch.long)} | options
    outputs = model.eval().generate(
        **on_device(inputs),
        max_new_tokens=5,
        do_sample=False,
        disable_compile=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return {"tokens": outputs.sequences, "logits": torch.stack(outputs.logits)}


@contextlib.contextmanager
def calls():
    """Notes the arguments of every op call, by op and parameter name."""
    seen = collections.defaultdict(list)

    def spy(op, call):
        def run(self, *args, **kwargs):
            seen[op.__name__].append(inspect.signature(op).bind(*args, **kwargs).arguments)
            return call(self, *args, **kwargs)

        return run

    with pytest.MonkeyPatch.context() as patcher:
        for op in popcorn.KERNELS.values():
            with contextlib.suppress(TypeError):
                op()  # an op replaces its own `__call__` on the first call
            patcher.setattr(type(op), "__call__", spy(op, type(op).__call__))
        yield seen


def counts(seen):
    return {op: len(made) for op, made in seen.items()}
