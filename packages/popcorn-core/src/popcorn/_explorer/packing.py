"""Turns each op and its records into the page's data, on several cores where that is worth it."""

import base64
import gc
import gzip
import json
import multiprocessing
import os
import signal
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from popcorn._explorer.cache import cached
from popcorn._explorer.definition import definition
from popcorn._explorer.measurements import measurements
from popcorn._records.record import Record
from popcorn.bench._stores import known_records
from popcorn.kernels._op import KERNELS, Op

# A worker's first op costs it about two seconds more, for imports, and a fully measured op takes about half a second.
_OPS_PER_WORKER = 8


@dataclass(frozen=True)
class Packed:
    entry: dict[str, Any]  # in the index, which is read when the page opens
    measurements: str  # read when a view needs them


def pack(op: Op[Any], records: Sequence[Record]) -> Packed:
    recorded = sorted({record.impl for record in records})
    counts = Counter((record.stack.device, record.stack.kind) for record in records)
    devices = [{"name": name, "kind": kind, "records": count} for (name, kind), count in counts.items()]
    entry = {**definition(op), "devices": devices, "recorded": recorded}
    return Packed(entry, encode(measurements(op, records)))


def encode(content: object) -> str:
    """JSON, gzip and base64, in which no text from a record can be taken for markup."""
    text = json.dumps(content, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()


def pack_known(names: Sequence[str]) -> Iterator[Packed]:
    """The named ops, with their shipped and local records."""
    # Forked workers have the user's own ops and settings. Forking is safe only on Linux, and before CUDA is in use.
    can_fork = sys.platform == "linux" and not torch.cuda.is_initialized()
    workers = min(len(os.sched_getaffinity(0)), len(names) // _OPS_PER_WORKER) if can_fork else 1
    if workers < 2:
        yield from map(_pack_known, names)
    else:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker) as pool:
            yield from pool.map(_pack_known, names)


def _pack_known(name: str) -> Packed:
    op = KERNELS[name]
    return Packed(**cached(op, lambda: vars(pack(op, known_records([name])))))


def _start_worker() -> None:
    gc.freeze()  # collections would walk all of torch, and copy its pages
    torch.set_num_threads(1)  # the parent's threads do not survive a fork
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops the workers
