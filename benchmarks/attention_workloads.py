"""The seeded calls that benchmarks/attention.py times, and the ways in which a library can be given each."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from comparison import Arguments, Lengths
from torch import Tensor

import popcorn
from popcorn._runtime.offsets import known_offsets

MASKED, PLAIN, DECODING = "masked", "plain causal", "decoding"


@dataclass(frozen=True)
class Workload:
    """Causal attention over sequences of these `lengths`. In decoding, each has one query."""

    section: str
    name: str
    heads: tuple[int, int, int, int]  # of queries, of keys, and the widths of keys and values
    lengths: tuple[int, ...]
    layout: str = "dense"  # or "packed", or the side that is padded: "left" or "right"
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False

    @property
    def trains(self) -> bool:
        return self.section != DECODING

    @property
    def kind(self) -> tuple[Any, ...]:
        """Workloads of one kind share their compiled kernels."""
        return self.trains, self.heads, self.layout, self.window is None, self.softcap, self.sinks

    @property
    def flops(self) -> float:
        """Of the scores that the mask leaves, forward and backward. Backward has five products to forward's two."""
        reach = [min(n, self.window or n) for n in self.lengths]
        scores = sum(seen * (seen + 1) / 2 + (n - seen) * seen for n, seen in zip(self.lengths, reach, strict=True))
        heads, _, head_dim, value_dim = self.heads
        return 2 * heads * scores * (4 * head_dim + 3 * value_dim)

    @property
    def cache_bytes(self) -> int:
        """That a decoding step has to read."""
        return sum(min(n, self.window or n) for n in self.lengths) * self.heads[1] * sum(self.heads[2:]) * 2

    @property
    def layouts(self) -> list[str]:
        """Its own, then those that give the same results for real tokens. Converting is not timed."""
        if self.layout in ("dense", "packed"):
            return [self.layout]
        return [self.layout, "packed", *["dense"] * (self.layout == "right" and self.trains)]


def workloads(seed: int, scale: float = 1.0) -> list[Workload]:
    """`scale` shrinks every length, for a rehearsal."""
    lengths = Lengths(seed, scale)
    about, sized, rows, documents = lengths.about, lengths.sized, lengths.rows, lengths.documents
    llama, small, gemma, oss = (32, 8, 128, 128), (32, 8, 64, 64), (8, 4, 256, 256), (64, 8, 64, 64)
    found = [
        Workload(MASKED, "padded on the right", llama, rows(8, about(2048), 0.3), "right"),
        Workload(MASKED, "padded on the left", small, rows(4, about(4096), 0.1), "left"),
        Workload(MASKED, "packed, short documents", llama, documents(about(16384), 400, 1.0), "packed"),
        Workload(MASKED, "packed, very uneven", llama, documents(about(32768), 1500, 1.8), "packed"),
        Workload(MASKED, "packed, values of 128", (16, 16, 192, 128), documents(about(16384), 2000, 1.0), "packed"),
        Workload(MASKED, "window of 4096", llama, rows(1, about(16384), 1), window=sized(4096)),
        Workload(MASKED, "window of 1024", gemma, rows(2, about(8192), 1), window=sized(1024)),
        Workload(MASKED, "soft cap", (32, 16, 128, 128), rows(2, about(4096), 1), softcap=50.0),
        Workload(MASKED, "sinks", oss, rows(2, about(4096), 1), sinks=True),
        Workload(MASKED, "packed, sinks, window", oss, documents(about(16384), 1500, 1), "packed", 128, sinks=True),
    ]  # fmt: skip
    for heads, seq in itertools.product((small, llama), (1024, 4096, 16384, 32768)):
        found.append(Workload(PLAIN, f"{seq} tokens", heads, rows(32768 // seq, seq, 1)))
    for batch, keys in [(1, 4096), (1, 20000), (1, 131072), (8, 5000), (16, 16384), (64, 5000)]:
        found.append(Workload(DECODING, f"batch of {batch}", llama, rows(batch, max(4096, about(keys)), 1)))
    return [
        *found,
        Workload(DECODING, "32 uneven rows", llama, rows(32, about(16384), 0.05), "right"),
        Workload(DECODING, "batch of 16, sinks", oss, rows(16, about(8192), 1), sinks=True),
        Workload(DECODING, "batch of 8, window, soft cap", gemma, rows(8, about(8192), 1), "dense", sized(4096), 50.0),
    ]


def spans(work: Workload, layout: str) -> list[tuple[int, int]]:
    """Where each sequence begins and ends in its row."""
    longest = max(work.lengths)
    return [(longest - n, longest) if layout == "left" else (0, n) for n in work.lengths]


def call_of(work: Workload, layout: str, device: torch.device) -> tuple[str, Arguments]:
    """The op and all of its arguments. The first sequence holds the same values in every layout."""
    heads, kv_heads, head_dim, value_dim = work.heads
    rng, batch = torch.Generator(device), len(work.lengths)
    queries = work.lengths if work.trains else (1,) * batch

    def drawn(seed: int, lengths: tuple[int, ...], *head: int) -> Tensor:
        x = torch.empty(
            sum(lengths) if layout == "packed" else batch * max(lengths), *head, device=device, dtype=torch.bfloat16
        )
        x.normal_(generator=rng.manual_seed(0))[: lengths[0]].normal_(generator=rng.manual_seed(seed))
        return x if layout == "packed" else x.unflatten(0, (batch, -1))

    def offsets(lengths: tuple[int, ...]) -> Tensor:
        return known_offsets([0, *itertools.accumulate(lengths)], device)

    given: Arguments = {"causal": True, "window": work.window, "softcap": work.softcap}
    given["q"] = drawn(1, queries, heads, head_dim)
    given["k"], given["v"] = drawn(2, work.lengths, kv_heads, head_dim), drawn(3, work.lengths, kv_heads, value_dim)
    given["sinks"] = torch.linspace(-2, 2, heads, device=device) if work.sinks else None
    starts, ends = torch.tensor(spans(work, layout), dtype=torch.int32, device=device).T.contiguous()
    if layout == "packed":
        given |= {"cu_seqlens": offsets(queries), "cu_seqlens_k": None if work.trains else offsets(work.lengths)}
    elif layout == "left":
        given |= {"kv_starts": starts, "q_starts": starts}
    elif layout == "right":
        given |= {"kv_ends": ends, "q_ends": ends if work.trains else None}
    op = "attn_varlen" if layout == "packed" else "attn"
    return op, {p.name: given.get(p.name, p.default) for p in popcorn.KERNELS[op]._spec.params}
