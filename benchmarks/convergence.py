"""Trains one Llama of 103M parameters on real text, and compares FP8's loss with bfloat16's.

    python benchmarks/convergence.py [--text FILE] [--steps N] [--seeds N] [--out FILE]
    python benchmarks/convergence.py --show FILE [--plot PNG]

Each seed has a run in stock bfloat16, in Popcorn's FP8, and in torchao's tensorwise float8 under torch.compile. Both
FP8 runs have all seven products of every block in FP8. A seed draws the weights and the order of the text.
Weights are float32, under bfloat16 autocast. The runs share the GPU, each in a process of its own.

The model reads bytes. The default text is the source of Python's standard library, of which no row comes twice.
The final loss is taken on rows that were held out. The exit status is 1 unless Popcorn's is within 1% of bfloat16's
for every seed, and on average no further from it than torchao's by more than two seeds differ.
"""

import argparse
import importlib.util
import itertools
import json
import math
import multiprocessing
import statistics
import sys
import sysconfig
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

BFLOAT16, POPCORN, TORCHAO = "bfloat16", "Popcorn FP8", "torchao float8"
Runs = dict[str, list[dict[str, Any]]]  # each kind's, by seed
PEAK_RATE, WARMUP_SHARE, HELD_OUT_BATCHES = 6e-4, 0.1, 32
SMOOTHING = 25  # steps that a point of a curve averages


def read_rows(options: argparse.Namespace) -> Tensor:
    """The text as rows of bytes, in an order that all runs share."""
    library = Path(sysconfig.get_path("stdlib"))
    unwanted = {"site-packages", "dist-packages", "encodings"}  # the last is generated tables
    files = options.text or sorted(
        path
        for folder in library.iterdir()
        if folder.name not in unwanted
        for path in [folder, *folder.rglob("*.py")]
        if path.suffix == ".py"
    )
    text = torch.frombuffer(bytearray(b"".join(path.read_bytes() for path in files)), dtype=torch.uint8)
    needed, rows = (options.steps + HELD_OUT_BATCHES) * options.batch, len(text) // options.seq
    if rows < needed:
        sys.exit(f"the run needs {needed * options.seq:,} bytes of text, got {len(text):,}; give more with --text")
    order = torch.randperm(rows, generator=torch.Generator().manual_seed(0))
    return text[: rows * options.seq].view(rows, options.seq)[order[:needed]]


def build(kind: str, seed: int, options: argparse.Namespace) -> Any:
    import transformers

    hidden, intermediate, layers = (64, 96, 2) if options.tiny else (1024, 2816, 8)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=layers,
        num_attention_heads=hidden // 64,
        use_cache=False,
    )
    torch.manual_seed(seed)
    with torch.device(options.device):
        model: Any = transformers.LlamaForCausalLM(config)
    if kind == POPCORN:
        import popcorn

        report = popcorn.patch(model, precision="fp8_all")
        assert sum(name.endswith("_proj") for name in report.replaced) == 7 * layers, report
    elif kind == TORCHAO:
        importlib.import_module("torchao.float8").convert_to_float8_training(model.model)
        for layer in model.model.layers if options.device != "cpu" else ():
            layer.compile()
    return model


def train(kind: str, seed: int, options: argparse.Namespace) -> dict[str, Any]:
    torch.set_num_threads(1)
    model, rows = build(kind, seed, options), read_rows(options).to(options.device).long()
    held_out, rows = rows.split([HELD_OUT_BATCHES * options.batch, options.steps * options.batch])
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))]
    weights, warmup = list(model.parameters()), max(1, round(WARMUP_SHARE * options.steps))
    optimizer = torch.optim.AdamW(weights, PEAK_RATE, (0.9, 0.95), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warmup, (1 + math.cos(math.pi * step / options.steps)) / 2)
    )

    def loss_of(batch: Tensor) -> Tensor:
        with torch.autocast(options.device, torch.bfloat16):
            return model(batch, labels=batch).loss

    losses = []
    for batch in rows.split(options.batch):
        (loss := loss_of(batch)).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    # With gradients on, each run takes the path that it trained with, and nothing compiles again.
    final = torch.stack([loss_of(batch).detach() for batch in held_out.split(options.batch)]).mean()
    curve = [round(loss, 4) for loss in torch.stack(losses).tolist()]
    return {"parameters": sum(weight.numel() for weight in weights), "held_out": final.item(), "losses": curve}


def judge(runs: Runs) -> bool:
    """Prints the final losses, and whether FP8's are close enough."""
    losses = {kind: [run["held_out"] for run in own] for kind, own in runs.items()}
    gaps = {kind: [a / b - 1 for a, b in zip(own, losses[BFLOAT16], strict=True)] for kind, own in losses.items()}
    for kind, own in losses.items():
        cells = (f"{loss:.4f} ({gap:+.2%})" for loss, gap in zip(own, gaps[kind], strict=True))
        print(f"{kind:16}", *cells, f"mean {statistics.mean(gaps[kind]):+.2%}", sep="  ")
    apart = statistics.mean(abs(a / b - 1) for a, b in itertools.combinations(losses[BFLOAT16], 2))
    print(f"two seeds differ by {apart:.2%} on average")
    distances = {kind: statistics.mean(map(abs, own)) for kind, own in gaps.items()}
    checks = {"within 1% of bfloat16": all(abs(gap) <= 0.01 for gap in gaps[POPCORN])}
    if TORCHAO in runs:
        checks["as close as torchao, up to the seeds' gap"] = distances[POPCORN] <= distances[TORCHAO] + apart
    for check, holds in checks.items():
        print(f"{check}: {'yes' if holds else 'NO'}")
    return all(checks.values())


def plot(runs: Runs, path: Path) -> None:
    from matplotlib.figure import Figure

    def curve_of(run: dict[str, Any]) -> Tensor:
        return torch.stack([part.mean() for part in torch.tensor(run["losses"]).split(SMOOTHING)])

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    whole, gap = figure.subplots(1, 2)
    for index, (kind, own) in enumerate(runs.items()):
        for seed, curve in enumerate(map(curve_of, own)):
            steps, style = SMOOTHING * (torch.arange(len(curve)) + 0.5), {"color": f"C{index}", "linewidth": 1}
            whole.plot(steps, curve, label=None if seed else kind, **style)
            gap.plot(steps, 100 * (curve / curve_of(runs[BFLOAT16][seed]) - 1), **style)
    whole.set(xlabel="step", ylabel="training loss, nats a byte")
    gap.set(xlabel="step", ylabel="over bfloat16 from the same seed, %")
    whole.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, nargs="+", metavar="FILE")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3, help="how many; each takes about 20 GB of the GPU")
    parser.add_argument("--batch", type=int, default=16, help="rows in a step")
    parser.add_argument("--seq", type=int, default=512, help="bytes in a row")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tiny", action="store_true", help="a model that only shows that the script works")
    parser.add_argument("--out", type=Path, default=Path("build/convergence.json"))
    parser.add_argument("--show", type=Path, metavar="FILE", help="judge an earlier run's file")
    parser.add_argument("--plot", type=Path, metavar="PNG", help="needs matplotlib")
    options = parser.parse_args()
    if options.seeds < 2:
        parser.error(f"--seeds must be at least 2, to tell a gap from chance, got {options.seeds}")
    if not options.show:
        kinds = [BFLOAT16, POPCORN, *[TORCHAO] * bool(importlib.util.find_spec("torchao"))]
        if TORCHAO not in kinds:
            print("torchao is not installed, so its runs and the comparison with it are left out")
        with ProcessPoolExecutor(len(kinds) * options.seeds, multiprocessing.get_context("spawn")) as pool:
            started = {kind: [pool.submit(train, kind, n, options) for n in range(options.seeds)] for kind in kinds}
            runs = {kind: [run.result() for run in own] for kind, own in started.items()}
        device = torch.cuda.get_device_name() if options.device == "cuda" else options.device
        settings = {"device": device, "torch": torch.__version__, "batch": options.batch, "seq": options.seq}
        options.out.parent.mkdir(parents=True, exist_ok=True)
        options.out.write_text(json.dumps(settings | {"runs": runs}))
    runs = json.loads((options.show or options.out).read_text())["runs"]
    if options.plot:
        plot(runs, options.plot)
    sys.exit(0 if judge(runs) else 1)


if __name__ == "__main__":
    main()
