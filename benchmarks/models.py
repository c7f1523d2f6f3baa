"""Times whole models with random weights: stock, and with Liger, FLA, torch.compile and Popcorn.

    python benchmarks/models.py [WORKLOAD...] [--variants V...] [--profile] [--json]

A variant is `stock`, or some of liger, fla, popcorn and compile joined by `+`. Each has a process of its own, because
Liger patches globally. A workload's variants compile side by side, and are then timed one at a time.
Without a GPU the models are tiny, which only shows that the script works.
"""

import argparse
import gc
import itertools
import json
import multiprocessing
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from multiprocessing.connection import Connection
from typing import Any

import torch

import popcorn
from popcorn._errors import one_line, unknown
from popcorn._text import duration, table

FEATURES = ("liger", "fla", "popcorn", "compile")
CONFIGS: dict[str, dict[str, Any]] = {
    "llama": {  # Llama 3.2 1B
        "vocab_size": 128256,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
    },
    "qwen3_next": {  # its mixers, three gated delta layers to each of attention, with dense MLPs
        "vocab_size": 151936,
        "intermediate_size": 6144,
        "num_hidden_layers": 8,
        "num_experts": 0,
    },
}
SHARED = {"hidden_size": 2048, "tie_word_embeddings": True, "max_position_embeddings": 8192, "eos_token_id": None}
TINY = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
REHEARSED_LAYERS = 4  # every kind of layer, in little memory
ROUNDS = 3


@dataclass(frozen=True)
class Workload:
    family: str
    trains: bool
    variants: tuple[str, ...]


WORKLOADS = {
    "llama": Workload("llama", True, ("stock", "liger", "compile", "liger+compile", "popcorn", "popcorn+compile")),
    "hybrid": Workload("qwen3_next", True, ("stock", "fla", "liger+fla", "popcorn", "popcorn+compile")),
    "llama-decode": Workload("llama", False, ("stock", "liger", "popcorn")),
    "hybrid-decode": Workload("qwen3_next", False, ("stock", "fla", "popcorn")),
}


@dataclass(frozen=True)
class Job:
    name: str
    variant: str
    options: argparse.Namespace

    def has(self, feature: str) -> bool:
        return feature in self.variant.split("+")


def build(job: Job) -> Any:
    workload = WORKLOADS[job.name]
    if not (job.has("fla") or job.has("popcorn")):
        sys.modules["fla"] = None  # type: ignore[assignment]  # or transformers would use it unasked
    if not workload.trains:  # cuDNN plans anew for each length, which made stock decoding ten times slower
        torch.backends.cuda.enable_cudnn_sdp(False)
    import transformers

    if job.has("liger"):
        import liger_kernel.transformers

        getattr(liger_kernel.transformers, f"apply_liger_kernel_to_{workload.family}")()
    sizes = CONFIGS[workload.family] | SHARED | (TINY if job.options.tiny else {})
    config = transformers.AutoConfig.for_model(workload.family, use_cache=not workload.trains, **sizes)
    torch.manual_seed(0)
    with torch.device(job.options.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
    if job.has("popcorn") and (report := popcorn.patch(model, skip=job.options.skip)).left:
        print(report, file=sys.stderr)
    if job.has("compile") and workload.trains:  # layer by layer, as large training runs do
        for layer in model.model.layers:
            layer.compile(dynamic=False)
        if not (job.has("liger") or job.has("popcorn")):
            model.loss_function = torch.compile(model.loss_function, dynamic=False)
    return model.train(workload.trains)


def work(job: Job, model: Any) -> tuple[Callable[[], torch.Tensor | None], int]:
    """A step, which returns its loss if it has one, and the tokens that it stands for."""
    tiny, rng = job.options.tiny, torch.Generator().manual_seed(0)
    if not WORKLOADS[job.name].trains:
        given, new = (4, 4) if tiny else (128, 64)
        cache = {"cache_implementation": "static"} if job.has("compile") else {}  # with which generate compiles
        # No length comes twice, as in a real conversation, so nothing gains from remembering shapes.
        lengths = itertools.count(given, 0 if cache else new)

        def decode() -> None:
            prompt = torch.randint(model.config.vocab_size, (1, next(lengths)), generator=rng).to(model.device)
            model.generate(prompt, max_new_tokens=new, do_sample=False, **cache)

        return decode, new
    tokens = torch.randint(model.config.vocab_size, (2, 16) if tiny else (4, 2048), generator=rng).to(model.device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def train() -> torch.Tensor:
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return train, tokens.numel()


def rehearse(job: Job) -> None:
    """Compile what the variant needs, on a model that it shares its code with."""
    model = build(job)
    if WORKLOADS[job.name].trains:
        model.config.num_hidden_layers = REHEARSED_LAYERS
    try:
        work(job, model)[0]()
    except torch.OutOfMemoryError:  # the others are rehearsing too; the rest compiles in this variant's own turn
        print(f"{job.variant} ran out of memory in its rehearsal", file=sys.stderr)


def settle(job: Job) -> float:
    """The time once the device is idle."""
    if job.options.device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def profile(job: Job, step: Callable[[], Any]) -> dict[str, list[tuple[str, int, float]]]:
    """Each kernel's and each host operation's name, count and own milliseconds, longest first."""
    with torch.profiler.profile() as profiler:
        step()
        settle(job)
    found: dict[str, list[tuple[str, int, float]]] = {"device": [], "host": []}
    for event in profiler.key_averages():
        if event.device_type == torch.autograd.DeviceType.CPU:
            found["host"].append((event.key, event.count, event.self_cpu_time_total / 1e3))
        elif not event.is_user_annotation:
            found["device"].append((event.key, event.count, event.self_device_time_total / 1e3))
    return {side: sorted(rows, key=lambda row: -row[2]) for side, rows in found.items() if rows}


def measure(job: Job) -> dict[str, Any]:
    on_gpu, options = job.options.device == "cuda", job.options
    step, tokens = work(job, build(job))
    with popcorn.config(bench=options.measure or None):
        first = step()
    step()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    steps, seconds, last = options.steps if WORKLOADS[job.name].trains else 1, [], None
    for _ in range(ROUNDS):
        start = settle(job)
        for _ in range(steps):
            last = step()
        seconds.append((settle(job) - start) / steps)
    return {
        "tokens_per_s": tokens / statistics.median(seconds),
        "step_ms": 1e3 * statistics.median(seconds),
        "spread": max(seconds) / min(seconds) - 1,
        "peak_bytes": torch.cuda.max_memory_allocated() if on_gpu else None,
        "losses": None if first is None or last is None else [first.item(), last.item()],
        "profile": profile(job, step) if options.profile else None,
    }


def serve(job: Job, parent: Connection) -> None:
    """A variant's process: says when it is ready, and measures when it is told to."""
    sys.stdout = sys.stderr  # the results have the real one to themselves
    try:
        if job.variant != "stock":
            rehearse(job)
        gc.collect()
        torch.cuda.empty_cache()
        parent.send({})
        parent.recv()
        parent.send(measure(job))
    except Exception as error:  # a library that fails here is a result too
        traceback.print_exc()
        parent.send({"error": one_line(error)})


def receive(child: Connection, deadline: float) -> dict[str, Any]:
    try:
        return child.recv() if child.poll(max(0, deadline - time.monotonic())) else {"error": "ran past --timeout"}
    except (EOFError, ConnectionError):
        return {"error": "its process died"}


def run(jobs: list[Job], timeout: float) -> Iterator[dict[str, Any]]:
    context, running = multiprocessing.get_context("spawn"), []
    try:
        for job in jobs:
            ours, theirs = context.Pipe()
            (process := context.Process(target=serve, args=(job, theirs))).start()
            theirs.close()
            running.append((job, process, ours))
        deadline = time.monotonic() + timeout
        states = [receive(pipe, deadline) for _, _, pipe in running]
        for (_, process, _), state in zip(running, states, strict=True):
            if state:  # one that is still compiling must not disturb the timing
                process.kill()
        for (job, process, pipe), state in zip(running, states, strict=True):
            if not state:
                pipe.send("measure")
                state = receive(pipe, time.monotonic() + timeout)
            process.join(0 if "error" in state else 30)
            process.kill()
            process.join()  # its memory is free before the next one starts
            yield {"workload": job.name, "variant": job.variant, **state}
    finally:
        for _, process, _ in running:
            process.kill()


def describe(row: dict[str, Any], first: dict[str, Any]) -> str:
    label = f"{row['workload']:<14} {row['variant']:<16}"
    if "error" in row:
        return f"{label} failed: {row['error']}"
    line = f"{label} {row['tokens_per_s']:>9,.1f} tokens/s  {row['step_ms']:>8.1f} ms ±{row['spread'] / 2:.1%}"
    line += f"  {row['tokens_per_s'] / first['tokens_per_s']:.2f}x {first['variant']}"
    line += f"  peak {row['peak_bytes'] / 2**30:.2f} GiB" if row["peak_bytes"] else ""
    line += "  loss {:.3f} to {:.3f}".format(*row["losses"]) if row["losses"] else ""
    for side, events in (row["profile"] or {}).items():
        total = sum(ms for _, _, ms in events)
        cells = [("   ", duration(ms), f"{ms / total:.1%}", f"{count}x", name[:110]) for name, count, ms in events[:25]]
        line += f"\n  {side}: {duration(total)} in {sum(count for _, count, _ in events)} events\n{table(cells)}"
    return line


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"default: {', '.join(WORKLOADS)}")
    parser.add_argument("--variants", nargs="+", metavar="V", help="default: each workload's own")
    parser.add_argument("--steps", type=int, default=5, help=f"training steps in each of {ROUNDS} timed rounds")
    parser.add_argument("--skip", nargs="+", default=[], metavar="OP", help="ops for popcorn.patch to leave out")
    parser.add_argument(
        "--measure", action="store_true", help="grade and time Popcorn's candidates on these calls first"
    )
    parser.add_argument("--profile", action="store_true", help="also show where one step's device and host time goes")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for rehearsal, and for each measurement")
    parser.add_argument("--tiny", action="store_true", help="tiny models on a GPU too")
    parser.add_argument("--json", action="store_true", help="one object on each line")
    options = parser.parse_args()
    for name in set(options.workloads) - set(WORKLOADS):
        parser.error(unknown("workload", name, WORKLOADS))
    for feature in {part for v in options.variants or () if v != "stock" for part in v.split("+")} - set(FEATURES):
        parser.error(unknown("feature", feature, FEATURES))
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, got {options.steps}")
    options.device = "cuda" if torch.cuda.is_available() else "cpu"
    options.tiny |= options.device == "cpu"
    return options


def main() -> None:
    options = parse()
    machine = {"device": torch.cuda.get_device_name() if options.device == "cuda" else "CPU", "tiny": options.tiny}
    machine |= {name: version(name) for name in ("torch", "transformers")}
    if not options.json:
        print("{device}, torch {torch}, transformers {transformers}, bfloat16".format(**machine), end="")
        print(", tiny models" * options.tiny, flush=True)
    for name in options.workloads or WORKLOADS:
        usual = [v for v in WORKLOADS[name].variants if options.device == "cuda" or not ("liger" in v or "fla" in v)]
        first = None
        for row in run([Job(name, variant, options) for variant in options.variants or usual], options.timeout):
            first = first or (None if "error" in row else row)
            print(json.dumps(row | machine) if options.json else describe(row, first or row), flush=True)


if __name__ == "__main__":
    main()
