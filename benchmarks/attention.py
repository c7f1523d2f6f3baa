"""Times Popcorn's own attention kernels beside ATen, cuDNN, FlexAttention, FlashAttention 4 and Transformer Engine.

    python benchmarks/attention.py [--seed N] [--only TEXT] [--without LIBRARY] [--json FILE]
    python benchmarks/attention.py --load FILE

Times are the device's, in bfloat16 with a cold L2 cache, forward and backward except in decoding. Each library
gets its best form and layout: a padded batch is also handed over already packed, or with its padding ignored. Flex is
compiled for each shape, with its block mask built beforehand. Only the scores that the mask leaves count as work.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from attention_workloads import DECODING, MASKED, PLAIN, Workload, call_of, spans, workloads
from comparison import OURS, Arguments, Job, Row, gpu, lead, load, means, parser_for, time_jobs
from torch import Tensor

import popcorn
from popcorn._dispatch.call import Call
from popcorn._errors import one_line
from popcorn._registry import runner, unsupported
from popcorn._text import duration, table
from popcorn.bench._timing.timer import Step, measure
from popcorn.bench._workers.schedule import runnable
from popcorn.impls import FIRST_PARTY

FLEX, FLASH = "flex", "flash"
PEERS = (FLEX, FLASH, "aten", "cudnn", "transformer_engine", "fla")  # the slowest to compile come first
LARGE_CACHE = 64e6


def flex_for(work: Workload, arguments: Arguments) -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

    q, k, device, packed = arguments["q"], arguments["k"], arguments["q"].device, work.layout == "packed"
    seq, kv_seq = q.shape[-3], k.shape[-3]
    starts, ends = torch.tensor(spans(work, work.layout), device=device).T.contiguous()
    document = torch.repeat_interleave(ends)

    def sees(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        position = i if work.trains else ends[b] - 1
        seen = j <= position if work.window is None else (j <= position) & (j > position - work.window)
        if packed:
            return seen & (document[i] == document[j])
        return seen if work.layout == "dense" else seen & (j >= starts[b]) & (position < ends[b])

    def capped(score: Tensor, *position: Tensor) -> Tensor:
        return work.softcap * torch.tanh(score / work.softcap)

    rows = len(q) if work.layout in ("left", "right") else None
    blocks = create_block_mask(sees, rows, None, seq, kv_seq, device)

    @torch.compile(dynamic=False)
    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        q, k, v = ((x[None] if packed else x).transpose(1, 2) for x in (q, k, v))
        request, change = AuxRequest(lse=work.sinks), capped if work.softcap else None
        y, more = flex_attention(q, k, v, change, blocks, enable_gqa=True, return_aux=request)
        if sinks is not None:
            y = (y * (more.lse - sinks[:, None]).sigmoid()[..., None]).to(y.dtype)
        return y.transpose(1, 2)

    torch._dynamo.config.recompile_limit = 64
    at = list(arguments).index("sinks")
    return lambda *values: attend(*values[:3], values[at])


def forms(library: str, work: Workload, op: str, arguments: Arguments) -> Iterator[tuple[str, Callable[..., Any]]]:
    """The library's implementations that take the call."""
    if library == FLEX:
        yield FLEX, flex_for(work, arguments)
        return
    kernel, q = popcorn.KERNELS[op], arguments["q"]
    facts = {**Call.of(kernel._spec, arguments).facts, "grad": work.trains}
    for impl in runnable(kernel, q.device.type, []):
        # Shapes are fixed here, so a plan for each costs nothing. These forms of ATen would be given a dense mask.
        impl = replace(impl, limits=[rule for rule in impl.limits if "plan for each" not in rule.says])
        is_pointless = impl.form in ("efficient", "cudnn_padded") or (impl.form == "cudnn" and bool(work.window))
        is_pointless |= library == OURS and (impl.form == "decoding") == work.trains
        is_wanted = impl.backend.name in (FIRST_PARTY if library == OURS else [library]) and not is_pointless
        if is_wanted and not unsupported(kernel._spec, impl, facts):
            yield impl.name, runner(kernel._spec, impl)


def _sample(work: Workload, y: Tensor) -> list[float]:
    """Of the first sequence's last result, by which the report sees that all contenders computed the same."""
    return y.flatten(0, -3)[work.lengths[0] - 1 if work.trains else 0, -1, :16].tolist()


def prepare(job: Job, device: torch.device) -> Callable[[], Iterator[Row]]:
    library, works = job
    ready, failures = defaultdict(list), []
    for work in works:
        for layout in work.layouts[: 1 if library in (OURS, FLEX) else None]:
            op, arguments = call_of(work, layout, device)
            for name, run in forms(library, work, op, arguments):
                try:
                    Step(popcorn.KERNELS[op]._spec, run, arguments, work.trains)()
                    ready[work, layout].append((name, run))
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:
                    failures.append({"failure": f"{name} on {work.name}, {layout}: {one_line(error)}"})

    def timed() -> Iterator[Row]:
        yield from failures
        for (work, layout), runs in ready.items():
            op, arguments = call_of(work, layout, device)
            for name, run in runs:
                step = Step(popcorn.KERNELS[op]._spec, run, arguments, work.trains)
                timing = measure(step)
                row = {"work": repr(work), "library": library, "form": name, "layout": layout}
                row |= {"forward_ms": timing.fwd_ms, "ms": timing.fwd_ms + timing.bwd_ms, "peak": timing.peak_bytes}
                with torch.set_grad_enabled(work.trains):
                    yield row | {"sample": _sample(work, step.forward())}

    return timed


def jobs_for(works: list[Workload], without: list[str]) -> list[Job]:
    jobs = []
    for library in (name for name in (*PEERS, OURS) if name not in without):
        kinds = defaultdict(list)
        for work in works:
            # Flex's mask for 32k tokens takes gigabytes to build, and FLA is here for its decoding kernel.
            skips = {FLEX: work.section == PLAIN and work.lengths[0] > 4096, "fla": work.trains}
            if not skips.get(library):
                kinds[work if library == FLEX else work.kind].append(work)
        jobs += [(library, tuple(alike)) for alike in kinds.values()]
    return jobs


def first_call(work: Workload, device: torch.device) -> float:
    op, arguments = call_of(work, work.layout, device)
    torch.cuda.synchronize(device)
    start = time.perf_counter()
    runs = dict(forms(OURS, work, op, arguments))
    run = runs[min(runs, key=lambda name: not name.startswith("popcorn_cuda"))]
    Step(popcorn.KERNELS[op]._spec, run, arguments, work.trains)()
    torch.cuda.synchronize(device)
    return time.perf_counter() - start


def first_calls(options: argparse.Namespace, works: list[Workload]) -> dict[str, float]:
    """Seconds for one workload of each section, each in a new process with empty caches."""
    with tempfile.TemporaryDirectory() as folder:
        started = {}
        for section, index in {work.section: works.index(work) for work in reversed(works)}.items():
            caches = dict.fromkeys(("TRITON_CACHE_DIR", "POPCORN_CACHE_DIR", "CUDA_CACHE_PATH"), f"{folder}/{index}")
            command = [sys.executable, *sys.argv, "--first-call", str(index)]
            started[section] = subprocess.Popen(command, env=os.environ | caches, stdout=subprocess.PIPE, text=True)
        printed = {section: process.communicate()[0].split() for section, process in started.items()}
    return {section: float(words[-1]) for section, words in printed.items() if words}


def copy_bytes_per_ms(device: torch.device) -> float:
    """Bytes read and written by a copy of 512 MiB."""
    x = torch.ones(2**28, device=device, dtype=torch.bfloat16)
    return 2**30 / measure(Step(popcorn.KERNELS["sigmoid"]._spec, torch.clone, {"x": x}, grad=False)).fwd_ms


def best_of(work: Workload, times: list[Row]) -> dict[str, Row]:
    """Each library's fastest row. One whose result differs from the median is named and left out."""
    rows = sorted((row for row in times if row["work"] == repr(work)), key=lambda row: -row["ms"])
    if not rows:
        return {}
    samples = torch.tensor([row["sample"] for row in rows])
    median, best = samples.nanmedian(0).values, {}
    for row, sample in zip(rows, samples, strict=True):
        if (sample - median).norm() <= 0.05 * median.norm():
            best[row["library"]] = row
        else:
            print(f"{row['form']} on {work.name}, {row['layout']}: its result differs", file=sys.stderr)
    return best


def report_section(results: dict[Workload, dict[str, Row]], copy: float) -> None:
    trains = next(iter(results)).trains
    libraries = [name for name in (OURS, *PEERS) if any(name in best for best in results.values())]
    lines = [("TFLOP/s" if trains else "time", "heads", "tokens", *libraries, "best peer/ours")]
    lines[0] += ("our KiB a token",) if trains else ("MB", "of a copy")
    for work, best in results.items():
        times = [best[name]["ms"] if name in best else None for name in libraries]
        cells = ["-" if ms is None else f"{work.flops / ms / 1e9:.0f}" if trains else duration(ms) for ms in times]
        cells.append(f"{ahead:.2f}" if (ahead := lead(best, PEERS)) else "-")
        if trains:
            cells.append(f"{best[OURS]['peak'] / sum(work.lengths) / 1024:.0f}" if OURS in best else "-")
        else:
            cells.append(f"{work.cache_bytes / 1e6:.0f}")
            cells.append(f"{work.cache_bytes / best[OURS]['ms'] / copy:.0%}" if OURS in best else "-")
        lines.append((work.name, "{}/{} of {}".format(*work.heads), str(sum(work.lengths)), *cells))
    print(f"\n{table(lines)}")


def report(found: dict[str, Any]) -> None:
    print(f"{found['device']}, seed {found['seed']}; a copy moves {found['copy'] / 1e9:.2f} TB/s")
    sections: dict[str, dict[Workload, dict[str, Row]]] = defaultdict(dict)
    for work in workloads(found["seed"], found["scale"]):
        if best := best_of(work, found["times"]):
            sections[work.section][work] = best
    for results in sections.values():
        report_section(results, found["copy"])
    leads = {}
    rivals = {"ATen, cuDNN and Flex": ("aten", "cudnn", FLEX), "FlashAttention 4": (FLASH,), "the best": PEERS}
    for section, results in sections.items():
        figures = {
            label: [ahead for best in results.values() if (ahead := lead(best, peers))]
            for label, peers in rivals.items()
            if section == MASKED or peers == PEERS
        }
        if section == DECODING:
            large = [(w, best[OURS]) for w, best in results.items() if w.cache_bytes > LARGE_CACHE and OURS in best]
            figures["a copy, over 64 MB"] = [work.cache_bytes / row["ms"] / found["copy"] for work, row in large]
        leads |= {(section, label): ratios for label, ratios in figures.items()}
    print(f"\n{means(leads)}\n")
    for section, seconds in found["first_calls"].items():
        print(f"first call with nothing compiled, {section}: {seconds:.1f} s")


def main() -> None:
    parser = parser_for(__doc__, timeout=90)
    parser.add_argument("--without", action="append", default=[], choices=[*PEERS, OURS], help="leave a library out")
    parser.add_argument("--first-call", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.load:
        return report(load(parser, options.load))
    works = [work for work in workloads(options.seed, options.scale) if options.only in f"{work.section} {work.name}"]
    if not works:
        parser.error(f"no workload has {options.only!r} in its section or name; try {MASKED!r} or {DECODING!r}")
    device = gpu(parser, options)
    if options.first_call is not None:
        return print(first_call(works[options.first_call], device))
    more = {"copy": copy_bytes_per_ms(device), "first_calls": first_calls(options, works)}
    return report(time_jobs(jobs_for(works, options.without), prepare, device, options, **more))


if __name__ == "__main__":
    main()
