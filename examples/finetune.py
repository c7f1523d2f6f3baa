"""Fine-tunes SmolLM2-135M with the Hugging Face Trainer. Popcorn is the one line that calls `popcorn.patch`.

    python examples/finetune.py [--text FILE] [--steps N] [--stock]

Needs `transformers` and `accelerate`. On a CPU, try `--steps 4 --batch 1 --length 64`.
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import popcorn


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; default: the language reference that Python ships")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--accumulate", type=int, default=1, help="batches in each optimizer step")
    parser.add_argument("--length", type=int, default=512, help="tokens in each example")
    parser.add_argument("--prompt", default="The assert statement", help="what the model continues afterwards")
    parser.add_argument("--save", type=Path, help="a folder for the result, which loads without Popcorn")
    parser.add_argument("--stock", action="store_true", help="leave the model unpatched, to compare")
    options = parser.parse_args(argv)
    if options.text and not options.text.is_file():
        parser.error(f"--text: there is no file {options.text}")
    return options


def main(options: argparse.Namespace) -> tuple[list[float], str]:
    """Returns the loss of each step, and the continuation of the prompt."""
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = options.text.read_text(encoding="utf-8") if options.text else "\n".join(topics.values())
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < options.length:
        raise SystemExit(f"the text has {len(tokens)} tokens, fewer than --length {options.length}")
    examples = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, options.length, options.length)]

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    if not options.stock:
        print(popcorn.patch(model))

    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            scratch,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch,
            gradient_accumulation_steps=options.accumulate,
            learning_rate=1e-4,
            bf16=torch.cuda.is_available(),
            dataloader_pin_memory=torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        trainer = Trainer(model, arguments, train_dataset=examples)
        trainer.train()
    if options.save:
        model.save_pretrained(options.save)
        tokenizer.save_pretrained(options.save)

    prompt = tokenizer(options.prompt, return_tensors="pt").to(model.device)
    answer = tokenizer.decode(model.eval().generate(**prompt, max_new_tokens=16, do_sample=False, use_cache=True)[0])
    print(answer)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], answer


if __name__ == "__main__":
    main(parse())
