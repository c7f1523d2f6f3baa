"""The `flex` adapters. PyTorch has no CPU backward to compile them to, so they are traced and then run unfused."""

import random
from dataclasses import replace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import flex_attention

from backends.interpreter import CPU, small_case
from backends.limits import refusal, spec_of
from popcorn._registry import IMPLEMENTATIONS
from popcorn.bench._cases.grid import template
from popcorn.bench._grading.grader import Grader
from popcorn.bench._grading.probes import probes
from popcorn.impls import _inductor
from popcorn.impls.flex import _attention, _kernel
from popcorn.impls.flex._reach import BLOCK, bands, finished_blocks, neighbourhoods, padded_rows

LENGTHS = dict.fromkeys(("kv_starts", "kv_ends", "q_starts", "q_ends"), True)
SIZES = {"head_dim": 24, "value_dim": 16, "q_heads": 4, "kv_heads": 2, "heads": 2, "block_size": 3, "kernel_size": 3}


@pytest.fixture
def compiles(monkeypatch):
    counter = CompileCounterWithBackend("eager")
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *tensors: None)
    monkeypatch.setattr(_inductor, "_compile_graph", counter)
    monkeypatch.setattr(_kernel, "_COMPILED", {})
    return counter


def try_out(op, options, dtype=torch.float32, grad=True, names=("plain",), form="", **sizes):
    spec = spec_of(op)
    case = replace(small_case(spec, template(spec, options, dtype), SIZES | sizes), grad=grad)
    grader = Grader(spec, IMPLEMENTATIONS[op][f"flex{form}"], CPU)
    assert grader.refusal(case) is None
    outcomes = [grader.outcome(p.run, p.name) for p in probes(spec, case, CPU) if p.name.startswith(names)]
    assert len(outcomes) >= len(names)
    assert [outcome.detail for outcome in outcomes if outcome.status != "pass"] == []


@pytest.mark.parametrize(
    ("op", "options", "how"),
    [
        ("attn", {"mask": torch.bool, "softcap": 2.0, "sinks": True}, {"names": ("plain", "hidden rows")}),
        ("attn", {"mask": True, "window": 3}, {"grad": False, "names": ("plain", "leading axes")}),
        ("attn_varlen", {"causal": True, "cu_seqlens_k": True, "window": 3}, {"names": ("plain", "empty segments")}),
        ("attn_varlen", {"return_lse": True, "sinks": True}, {}),
        ("attn", LENGTHS | {"causal": True, "return_lse": True}, {"form": ":padded", "names": ("NaN", "empty seg")}),
        ("neighborhood_attn", {"dilation": 2}, {}),
        ("forgetting_attn", {"g": torch.float32}, {"dtype": torch.bfloat16}),
        ("nsa_compression", {}, {"kv_seq": 3}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_formulas_match_the_references(compiles, op, options, how):
    try_out(op, options, **how)


def test_new_sizes_masks_and_layouts_do_not_compile_again(compiles):
    try_out("attn", {"causal": True, "window": 3}, batch=2, seq=130, kv_seq=130, names=("plain", "views", "autocast"))
    try_out("attn", {"window": 3}, batch=3, seq=300, kv_seq=140, window=70)
    try_out("attn", {"causal": True, "window": 3}, batch=4, seq=256, kv_seq=512, window=200)
    assert compiles.frame_count == 1


@pytest.mark.parametrize("limit", [1, 8])
def test_a_new_setting_of_pytorch_compiles_neighborhood_attn_once_more_whatever_the_limit(compiles, limit):
    def check(batch, seq, layout=torch.clone):
        q, k, v = (torch.randn(batch, 2, seq, 16) for _ in range(3))
        found = _attention.neighborhood_attn(layout(q), k, v, 7, 1, None)
        torch.testing.assert_close(found, spec_of("neighborhood_attn").reference(q, k, v))

    with torch._dynamo.config.patch(recompile_limit=limit):
        check(2, 130)
        torch.set_num_threads(2)
        try:
            for arguments in [(2, 130), (3, 260), (1, 140), (2, 150, lambda x: x.mT.contiguous().mT)]:
                check(*arguments)
        finally:
            torch.set_num_threads(1)
    assert compiles.frame_count == 2


def listed(reach, name):
    counts, indices = (reach.tables[f"{name}_{part}"][0, 0] for part in ("num_blocks", "indices"))
    return torch.zeros(indices.shape, dtype=torch.bool).scatter(
        1, indices.long(), torch.arange(indices.shape[1]) < counts[:, None]
    )


@pytest.mark.parametrize("seed", range(30))
def test_tables_list_every_visible_block_and_skip_the_mask_only_in_full_ones(seed):
    """The unfused run reads the mask alone, so it cannot show a wrong table."""
    rng = random.Random(seed)
    seq, keys = (rng.choice([1, 127, 128, 129, 384, rng.randrange(1, 900)]) for _ in range(2))
    if seed >= 24:
        first = torch.tensor([[rng.randrange(keys)], [0]]).expand(2, seq)
        reach, keys = padded_rows(first, (torch.arange(seq) * 2).clamp_max(keys).expand(2, seq), keys), 2 * keys
    elif seed % 4 == 0:
        reach = finished_blocks(seq, keys, rng.randrange(1, 4), CPU)
    elif seed % 4 == 1:
        reach, keys = neighbourhoods(seq, rng.randrange(400), False, CPU), seq
    else:
        count = rng.randrange(3)
        own, seen = ((0, *sorted(rng.randrange(n + 1) for _ in range(count)), n) for n in (seq, keys))
        reach = bands(own, seen, rng.random() < 0.5, rng.choice([None, 1, 200, 300]), CPU)
    visible = (torch.arange(keys) >= reach.first[:, None]) & (torch.arange(keys) < reach.last[:, None])
    blocks = [row.split(BLOCK, 1) for row in visible.split(BLOCK)]
    some = torch.tensor([[block.any() for block in row] for row in blocks])
    whole = torch.tensor([[block.all() and block.shape[1] == BLOCK for block in row] for row in blocks])
    partial, full = listed(reach, "kv"), listed(reach, "full_kv")
    assert torch.equal(full, whole) if seed < 24 else not (full & ~whole).any()
    assert not (partial & full).any()
    assert not (some & ~partial & ~full).any()
    assert torch.equal(listed(reach, "q"), partial.T)
    assert torch.equal(listed(reach, "full_q"), full.T)


def test_a_window_skips_blocks_and_a_dilation_masks_them_all():
    reach = bands((0, 8 * BLOCK), (0, 8 * BLOCK), True, 2 * BLOCK, CPU)
    assert (listed(reach, "kv") | listed(reach, "full_kv")).sum(1).tolist() == [1, 2, 3, 3, 3, 3, 3, 3]
    assert not listed(neighbourhoods(4 * BLOCK, 4 * BLOCK, True, CPU), "full_kv").any()


def test_plain_attention_is_left_to_kernels_that_need_no_compiling():
    assert "leaves the rest to aten" in refusal("attn", "flex", head_dim=64, value_dim=64)
    assert refusal("attn", "flex", options={"softcap": 30.0}, head_dim=64, value_dim=64) is None
