"""The first tier of the grids holds each kind of call that a patched model makes."""

import pytest
import torch

import popcorn
from models.tiny import DEVICE, build, greedy, on_device, tokens
from popcorn.bench._cases.models import model_cases


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_moe", "qwen3_5_text", "gpt_oss"])
def test_the_grids_begin_with_what_models_call(family, autocast):
    model, ids = build(family).to(torch.float32 if autocast else torch.bfloat16), tokens(2, 16)
    popcorn.patch(model)
    padded, packed = torch.arange(16) < torch.tensor([[6], [16]]), torch.arange(16).expand(2, 16) % 9
    batches = [
        {"labels": ids},
        {"labels": ids.where(padded.to(DEVICE), -100), "attention_mask": padded.long(), "num_items_in_batch": 20},
        {"labels": ids, "position_ids": packed},
    ]
    with popcorn.config(measure=False), popcorn.record() as workload:
        for batch in batches:
            with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
                model(input_ids=ids, use_cache=False, **on_device(batch))
        if not autocast:
            greedy(model, attention_mask=(torch.arange(6) >= torch.tensor([[2], [0]])).long())
    calls = [meta for meta, _ in workload._distinct()]
    assert calls
    listed = {spec: set(map(spec.variant, model_cases(spec))) for spec in {call.spec for call in calls}}
    assert [f"{c.spec.name} {c.case}" for c in calls if c.spec.variant(c.case) not in listed[c.spec]] == []
