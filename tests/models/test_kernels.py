"""Models in 16 bits, with heads of a real width and the kernels that dispatch chooses for users."""

import copy

import pytest
import torch

import popcorn
from models.test_structure import batch, positions
from models.tiny import DEVICE, build, step, tokens

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
WINDOW = {"sliding_window": 48}


@pytest.mark.parametrize(
    ("family", "changes", "autocast"),
    [
        ("llama", {}, None),
        ("qwen2", WINDOW, torch.float16),
        ("qwen3", {}, torch.bfloat16),
        ("gemma3_text", WINDOW | {"query_pre_attn_scalar": 64}, None),
        ("qwen3_5_text", {"linear_key_head_dim": 64, "linear_value_head_dim": 64}, None),
        ("gpt_oss", WINDOW | {"num_experts_per_tok": 4}, None),  # every expert, so that rounding changes no routing
    ],
)
def test_padded_and_packed_steps_are_as_close_to_float32_as_stock(family, changes, autocast):
    def run(model, inputs, dtype=None):
        with torch.autocast(DEVICE, dtype, enabled=dtype is not None):
            return {name: x.float() for name, x in step(model, **inputs).items()}

    def error(results, truth):
        return torch.stack([(results[name] - x).norm() / x.norm() for name, x in truth.items()]).mean()

    exact = build(family, **SIZES | changes, use_cache=False)
    for weight in exact.parameters():
        weight.data = (weight.data * (0.2 if weight.ndim > 1 else 1)).bfloat16().float()
    stock = copy.deepcopy(exact).to(torch.float32 if autocast else torch.bfloat16)
    patched = copy.deepcopy(stock)
    padded = batch("1" * 160, "1" * 70 + "0" * 90, "1" * 101 + "0" * 59)
    packed = {"input_ids": tokens(1, 384), "position_ids": positions([(130, 3, 251)])}
    truth = run(exact, padded)
    allowed = 2 * error(run(stock, padded, autocast), truth)
    popcorn.patch(exact)  # stock lets a recurrence run on from one document into the next
    packed_truth = run(exact, packed)
    popcorn.patch(patched)
    with popcorn.config(skip_reports=False, measure=True):
        assert error(run(patched, padded, autocast), truth) < allowed
        assert error(run(patched, packed, autocast), packed_truth) < allowed
