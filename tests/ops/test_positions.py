import pytest
import torch
from transformers import Qwen2VLTextConfig
from transformers.models.gpt_neox import modeling_gpt_neox as neox
from transformers.models.gptj import modeling_gptj as gptj
from transformers.models.llama import modeling_llama as llama
from transformers.models.llama4 import modeling_llama4 as llama4
from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen2_vl

from ops.agreement import assert_agree, normal
from popcorn import kernels

BATCH, SEQ, DIM = 2, 5, 16
HEADS_FIRST = normal((BATCH, 4, SEQ, DIM), (BATCH, 2, SEQ, DIM), dtype=torch.float32)
SEQ_FIRST = [x.transpose(1, 2) for x in HEADS_FIRST]


def tables(*shape):
    (angles,) = normal(shape, dtype=torch.float32)
    return angles.cos(), angles.sin()


def doubled(halves):
    return [torch.cat([half, half], -1) for half in halves]


@pytest.mark.parametrize("table_batch", [1, BATCH])
def test_rope_matches_llama(table_batch):
    cos, sin = doubled(tables(table_batch, SEQ, DIM // 2))
    assert_agree(
        lambda q, k: kernels.rope(q, k, cos, sin, backend="torch"),
        lambda q, k: llama.apply_rotary_pos_emb(q, k, cos, sin),
        *HEADS_FIRST,
    )


@pytest.mark.parametrize("pairs", [3, DIM // 2])
def test_rotary_embedding_matches_gpt_neox(pairs):
    cos, sin = tables(SEQ, pairs)
    assert_agree(
        lambda x: kernels.rotary_embedding(x, cos, sin, backend="torch"),
        lambda x: neox.apply_rotary_pos_emb(x, x, *doubled([cos[None], sin[None]]), unsqueeze_dim=2)[0],
        SEQ_FIRST[0],
    )


@pytest.mark.parametrize("pairs", [3, DIM // 2])
def test_interleaved_rotary_embedding_matches_gptj(pairs):
    cos, sin = tables(SEQ, pairs)

    def theirs(x):
        return torch.cat(
            [gptj.apply_rotary_pos_emb(x[..., : 2 * pairs], sin[None], cos[None]), x[..., 2 * pairs :]], -1
        )

    assert_agree(lambda x: kernels.rotary_embedding(x, cos, sin, True, backend="torch"), theirs, SEQ_FIRST[0])


def test_llama4_rope_matches_llama4():
    turns = torch.complex(*tables(SEQ, DIM // 2))
    assert_agree(
        lambda q, k: kernels.llama4_rope(q, k, torch.view_as_real(turns), backend="torch"),
        lambda q, k: llama4.apply_rotary_emb(q, k, turns[None]),
        *SEQ_FIRST,
    )


@pytest.mark.parametrize("sections", [[2, 3, 3], [5, 0, 3]])
def test_qwen2vl_mrope_matches_qwen2_vl(sections):
    rope = {"rope_type": "default", "rope_theta": 10.0, "mrope_section": sections}
    config = Qwen2VLTextConfig(hidden_size=4 * DIM, num_attention_heads=4, rope_parameters=rope)
    rotary = qwen2_vl.Qwen2VLRotaryEmbedding(config)
    positions = torch.randint(50, (3, BATCH, SEQ), generator=torch.Generator().manual_seed(0))
    angles = positions[..., None] * rotary.inv_freq
    cos, sin = doubled([angles.cos(), angles.sin()])
    assert_agree(
        lambda q, k: kernels.qwen2vl_mrope(q, k, cos, sin, sections, backend="torch"),
        lambda q, k: qwen2_vl.apply_rotary_pos_emb(q, k, *rotary(q, positions)),
        *HEADS_FIRST,
    )


@pytest.mark.parametrize(
    ("name", "data", "table_shapes", "rest", "dtype"),
    [
        ("rope", HEADS_FIRST, [(1, SEQ, DIM)] * 2, [], torch.float32),
        ("qwen2vl_mrope", HEADS_FIRST, [(3, 1, SEQ, DIM)] * 2, [(4, 2, 2)], torch.float32),
        ("llama4_rope", SEQ_FIRST, [(SEQ, DIM // 2, 2)], [], torch.float32),
        ("rotary_embedding", SEQ_FIRST[:1], [(SEQ, 3)] * 2, [], torch.bfloat16),
    ],
)
def test_float32_tables_beside_bfloat16_data_get_no_gradient(name, data, table_shapes, rest, dtype):
    trainable = [table.requires_grad_() for table in normal(*table_shapes, dtype=torch.float32)]
    results = getattr(kernels, name)(*(x.bfloat16() for x in data), *trainable, *rest, backend="torch")
    for y in results if isinstance(results, tuple) else [results]:
        assert y.dtype == dtype
        assert not y.requires_grad


THREE_TABLES = tables(3, BATCH, SEQ, DIM)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("rope", [*(x[..., :7] for x in HEADS_FIRST), *tables(1, SEQ, 7)], "head_dim must be even"),
        ("rotary_embedding", [SEQ_FIRST[0], *tables(SEQ, 9)], "head_dim must be at least 2 · pairs"),
        ("rotary_embedding", [SEQ_FIRST[0], *tables(SEQ + 1, 8)], "cos must have shape .* seq = 5"),
        ("llama4_rope", [*SEQ_FIRST, torch.ones(SEQ, DIM, 2)], "freqs must have shape .* = 8"),
        *(
            ("qwen2vl_mrope", [*HEADS_FIRST, *THREE_TABLES, sections], "mrope_section must be three non-negative")
            for sections in ([4, 4], [4, 4, 4], [10, -1, -1], [4.0, 2, 2], [[4], 2, 2])
        ),
    ],
)
def test_bad_input(name, args, message):
    with pytest.raises(ValueError, match=f"{name}: {message}"):
        getattr(kernels, name)(*args, backend="torch")
