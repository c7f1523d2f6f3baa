import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers

import popcorn
from models.tiny import calls
from support.models import fetch_or_skip

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def smollm():
    return fetch_or_skip("HuggingFaceTB/SmolLM2-135M-Instruct")


def test_smollm_generates_the_same_text(smollm):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    chats = [[{"role": "user", "content": text}] for text in ("What is the capital of France?", "Why does corn pop?")]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")

    def answers():
        return tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=10, do_sample=False))

    expected, report = answers(), popcorn.patch(model)
    assert (len(report.replaced), report.left) == (3 + 5 * 30, {})
    assert answers() == expected
    assert "Paris" in expected[0]


def test_fine_tuning_smollm_follows_the_stock_curve(smollm, tmp_path):
    example = runpy.run_path(str(ROOT / "examples/finetune.py"))
    (text := tmp_path / "text").write_text("Corn pops when the water inside a kernel turns to steam. " * 12)
    arguments = ["--model", smollm, "--text", str(text), "--steps=3", "--batch=1", "--accumulate=2", "--length=16"]
    expected, answer = example["main"](example["parse"]([*arguments, "--stock"]))
    with calls() as seen:
        assert example["main"](example["parse"](arguments)) == (pytest.approx(expected, rel=1e-3), answer)
    assert expected[-1] < expected[0]
    assert sum(call["weight"].shape == (49152, 576) for call in seen["linear_cross_entropy"]) == 6


def test_the_hybrid_learns_and_decodes_what_it_would_predict():
    example = runpy.run_path(str(ROOT / "examples/hybrid.py"))
    model, text = example["Hybrid"](32, 2), torch.tensor(list(b"a kernel pops. " * 8))
    losses = example["train"](model, text, steps=60, batch=4, length=12)
    assert losses[-1] < losses[0] / 5
    decoded = example["decode"](model, text[:5], 15)
    assert torch.equal(decoded[5:], model(decoded[None])[0, 4:-1].argmax(-1))
    assert bytes(decoded.tolist()) == b"a kernel pops. a ker"


def test_the_hybrid_runs_as_a_script(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["hybrid.py", "--steps=1", "--length=8", "--hidden=32", "--prompt=Corn"])
    runpy.run_path(str(ROOT / "examples/hybrid.py"), run_name="__main__")
    assert "nats a byte\nCorn" in capsys.readouterr().out
