"""Runs Popcorn's own kernels under NVIDIA's compute-sanitizer, which finds accesses out of bounds, and races.

    python tools/sanitize.py [OP...] [--tool racecheck] [--workers N]

Each kernel runs forward and backward at odd sizes, with its usual options and with all at once, and on wide rows.
A kernel that is wrong on purpose runs beside them, and has to be caught.
"""

import argparse
import functools
import itertools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

import popcorn
from popcorn._errors import unknown
from popcorn._records.record import Stack, stack_of
from popcorn._registry import IMPLEMENTATIONS, limit_facts, runner, unsupported
from popcorn._runtime import driver, nvrtc, nvrtc_cache
from popcorn._runtime.tuning import architecture
from popcorn.bench._cases.grid import edge_cases, modes, other_options, template
from popcorn.bench._cases.inputs import draw
from popcorn.bench._cases.text import parse_case
from popcorn.bench._timing.timer import Step
from popcorn.bench._workers.run import default_workers
from popcorn.impls import FIRST_PARTY
from popcorn.plugin import Implementation
from popcorn.spec._case import Case

# PyTorch's own kernels are left out, as they would take most of the time.
SANITIZER = "compute-sanitizer", "--kernel-name-exclude", "kns=2at6native", "--error-exitcode", "1"
# cuda-bindings asks the driver for every function that it knows, and an older driver refuses some.
SANITIZER += "--report-api-errors", "no"
_STEP = "q_heads=6, kv_heads=2, head_dim=128, value_dim=64, q+k+v=bf16, causal=True"
_EXPERTS = (
    "tokens=701, top_k=3, experts=5, hidden=200, intermediate=328, expert_indices=int64, "
    "x+routing_weights+gate_up_weight+down_weight=bf16, grad"
)
_DELTA = "heads=1, v_heads=2, key_dim=120, value_dim=72, q+k+v+beta=bf16, g=fp32, grad"
# For kernels that take no gradient, or that work differently at other sizes than the odd ones.
FURTHER = {
    "gla": ["batch=2, seq=1001, heads=3, key_dim=128, value_dim=128, q+k+v+g=fp16, grad"],
    "kda": [
        "batch=1, seq=3001, boundaries=6, heads=1, v_heads=2, key_dim=128, value_dim=128, q+k+v+beta=bf16, "
        "g+initial_state=fp32, cu_seqlens=int32, output_final_state=True, grad"
    ],
    "attn": [
        f"batch=3, seq=1, kv_seq=3001, {_STEP}, kv_starts+kv_ends=int32",
        f"batch=131, seq=1, kv_seq=37, {_STEP}",
        f"batch=97, seq=5, kv_seq=1001, window=700, {_STEP}, kv_ends=int64, sinks=fp32, return_lse=True",
    ],
    "clamped_moe": [f"{_EXPERTS}, gate_up_bias+down_bias=bf16"],
    "grouped_matmul": ["tokens=1501, groups=5, inner=200, cols=328, x+weight=bf16, offsets=int64, grad"],
    "moe": [_EXPERTS],
    "qwen2vl_mrope": [
        "batch=3, seq=37, q_heads=5, kv_heads=2, head_dim=48, mrope_section=3:2:19, q+k+cos+sin=bf16, grad"
    ],
    "softmax": ["rows=3, hidden=40008, x=bf16, grad"],
    "gated_delta_rule": [  # sequences that are cut, and more of them than multiprocessors
        f"batch=1, seq=4001, boundaries=3, cu_seqlens=int32, {_DELTA}",
        f"batch=67, seq=301, {_DELTA}",
    ],
}


def calls(op: str, stack: Stack) -> Iterator[tuple[Implementation, Case]]:
    spec = popcorn.KERNELS[op]._spec
    usual = template(spec, spec.options[0], torch.bfloat16)
    every = template(spec, [*spec.options, *other_options(spec)][-1], torch.bfloat16)
    edges = [*edge_cases(spec, usual, ["odd", "wide"]), *edge_cases(spec, every, ["odd"])]
    cases = dict.fromkeys(modes(spec, case)[0] for case in edges)
    cases |= dict.fromkeys(parse_case(spec, text) for text in FURTHER.get(op, ()))
    impls = [impl for impl in IMPLEMENTATIONS[op].values() if impl.backend.name in FIRST_PARTY]
    for impl, case in itertools.product(impls, cases):
        if not unsupported(spec, impl, limit_facts(spec.facts(case), stack)):
            yield impl, case


def overrun(device: torch.device) -> None:
    """One element past the end of a tensor, by a kernel that is told its rows are wider than they are."""
    from popcorn.impls.triton.losses.linear_loss import _scale_kernel

    x, factor = torch.ones(203, device=device), torch.ones((), device=device)
    _scale_kernel(1, 4, (x, factor, torch.empty(204, device=device)), (1, 204, 0), (1.0,), (204, 1, 256))


def race(device: torch.device) -> None:
    """Two warps swap values through shared memory, with no barrier."""
    body = "__shared__ volatile int s[64]; s[threadIdx.x] = 1; x[threadIdx.x] = s[threadIdx.x ^ 32];"
    source = {"race.cu": f"__global__ void race(int* x) {{ {body} }}"}
    symbol, cubin = nvrtc.compile_kernel(source, "race", architecture(device.index))
    x = torch.empty(64, dtype=torch.int32, device=device)
    driver.Launch(driver.load(cubin, symbol, device.index, "P"), 64)(1, (x,), ())


# For each of the sanitizer's tools, a kernel that is wrong on purpose, and what the tool must say of it.
CONTROLS = {"memcheck": (overrun, "Invalid __global__ read"), "racecheck": (race, "Race reported")}


def with_every_lane_arriving(sources: Mapping[str, str]) -> dict[str, str]:
    """racecheck does not see that one lane's arrival at a barrier after `__syncwarp` stands for its whole warp.

    In these sources all 32 lanes arrive there, and any other arrival counts 32 times.
    """
    if "hopper_ptx.cuh" not in sources or "grouped_ptx.cuh" in sources:  # which has an arrival of its own
        return dict(sources)
    more = '{ asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], 31;" ::"r"(shared_address(this)) : "memory");'
    edits = {"@p mbarrier.arrive": "mbarrier.arrive", '"r"(arrivals)': '"r"(32 * arrivals)'}
    edits |= {f"{head} {{": f"{head} {more}" for head in ("void arrive()", "(int bytes)", "arrive_after_floats()")}
    header = sources["hopper_ptx.cuh"]
    for old, new in edits.items():
        before, after = header.split(old)
        header = before + new + after
    return {**sources, "hopper_ptx.cuh": header}


def run_inside(tool: str, ops: Sequence[str]) -> None:
    """Without ops, this runs the tool's control."""
    device = torch.device("cuda", 0)
    if tool == "racecheck":
        build = nvrtc_cache.build
        nvrtc_cache.build = lambda folder, sources, *rest: build(folder, with_every_lane_arriving(sources), *rest)
    if not ops:
        CONTROLS[tool][0](device)
    for op in set(ops):
        spec = popcorn.KERNELS[op]._spec
        for impl, case in calls(op, stack_of(device)):
            print(f"call {op} {impl.name} {case}", flush=True)
            Step(spec, runner(spec, impl), draw(spec, case, device), case.grad)()
    torch.cuda.synchronize()


def sanitize(tool: str, ops: Sequence[str]) -> subprocess.CompletedProcess[str]:
    """Without PyTorch's cache each tensor is an allocation of its own, so the sanitizer knows where it ends."""
    command = *SANITIZER, "--tool", tool, sys.executable, __file__, "--inside", "--tool", tool, *ops
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def main() -> None:
    own = [op for op, impls in IMPLEMENTATIONS.items() if impls.keys() & {*FIRST_PARTY}]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ops", nargs="*", metavar="OP", help="by default all that have such a kernel")
    parser.add_argument("--tool", choices=CONTROLS, default="memcheck")
    parser.add_argument("--workers", type=int, default=default_workers())
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        return run_inside(options.tool, options.ops)
    for op in set(options.ops) - {*own}:
        parser.error(unknown("op with a first-party kernel", op, own))
    if options.workers < 1:
        parser.error(f"--workers must be at least 1, got {options.workers}")
    if not (shutil.which(SANITIZER[0]) and torch.cuda.is_available()):
        parser.error("this needs a GPU, and the CUDA toolkit's compute-sanitizer on the PATH")
    ops, faults, run = options.ops or own, 0, functools.partial(sanitize, options.tool)
    shards = [ops[i :: options.workers] for i in range(min(options.workers, len(ops)))]
    with ThreadPoolExecutor(len(shards) + 1) as threads:
        control, results = threads.submit(run, []), threads.map(run, shards)
        if CONTROLS[options.tool][1] not in control.result().stdout:
            sys.exit(f"The sanitizer missed a planted fault, so it shows nothing here:\n{control.result().stdout}")
        for shard, done in zip(shards, results, strict=True):
            count = len(re.findall("^call ", done.stdout, re.MULTILINE))
            print(done.stdout if done.returncode else f"{count} calls are clean: {' '.join(shard)}", flush=True)
            faults += bool(done.returncode)
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
