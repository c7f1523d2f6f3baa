"""The seeded training calls that benchmarks/libraries.py times."""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from comparison import Arguments, Lengths
from torch import Tensor

import popcorn
from popcorn.bench._cases.grid import modes, template
from popcorn.bench._cases.inputs import draw, generator
from popcorn.bench._cases.sizes import resize
from popcorn.spec._case import Case
from popcorn.spec._contract import Spec

Sizes = dict[str, int]

LOWEST_GATE = -5.0  # cuDNN's KDA and FLA's fastest form of it are right only above this
LOWEST_RWKV7_GATE = -math.exp(-0.5)  # the model's own bound


def _heads(heads: int, key_dim: int, value_dim: int, **more: int) -> Sizes:
    return {"heads": heads, "key_dim": key_dim, "value_dim": value_dim, **more}


def _mamba(heads: int, groups: int) -> Sizes:
    return {"heads": heads, "head_dim": 64, "groups": groups, "state_dim": 128}


# Two whole models, and the share of a model that one of eight GPUs holds. Most peers compile for each count of heads.
RECURRENCES: dict[str, tuple[Sizes, Sizes, Sizes]] = {
    # Qwen3-Next 80B and Qwen3.5 27B
    "gated_delta_rule": tuple(_heads(h, 128, 128, v_heads=v) for h, v in ((16, 32), (16, 48), (2, 4))),
    # Kimi Linear 48B, and a model half as wide
    "kda": tuple(_heads(h, 128, 128) for h in (32, 16, 4)),
    # Mamba-2 2.7B and Codestral Mamba 7B
    "mamba2_scan": (_mamba(80, 1), _mamba(128, 8), _mamba(16, 1)),
}
EXPERTS: dict[str, Sizes] = {
    "OLMoE": {"experts": 64, "top_k": 8, "hidden": 2048, "intermediate": 1024},
    "Qwen3 30B": {"experts": 128, "top_k": 8, "hidden": 2048, "intermediate": 768},
    "fine-grained 7B": {"experts": 128, "top_k": 8, "hidden": 1536, "intermediate": 256},  # SonicMoE's own
    "Mixtral": {"experts": 8, "top_k": 2, "hidden": 4096, "intermediate": 14336},
}
# One model each, of one to three billion weights.
FAMILY: dict[str, Sizes] = {
    "rwkv7": _heads(32, 64, 64),
    "rwkv6": _heads(32, 64, 64),
    "gated_delta_product": _heads(8, 128, 128, num_householder=2),
    "comba": _heads(16, 128, 128),
    "iplr_delta_rule": _heads(16, 128, 128),
    "hgrn": {"hidden": 2048},
    "gsa": {"q_heads": 4, "kv_heads": 4, "key_dim": 256, "value_dim": 256, "slots": 64},
    "abc": _heads(4, 256, 256, slots=64),
    "based": _heads(16, 16, 128),
    "rebased": _heads(16, 16, 128),
    "log_linear_attn": _heads(12, 128, 64, levels=16),
    "mesa_net": {"heads": 16, "key_dim": 128},
    "path_attn": {"q_heads": 32, "kv_heads": 32, "head_dim": 64},
    "ttt": {"heads": 32, "head_dim": 64, "mini_batch_size": 16},
    "titans_linear": {"heads": 32, "head_dim": 64, "chunk_size": 16},
}
_UNPACKED = ("hgrn", "abc", "based", "rebased", "path_attn", "ttt")  # FLA's chunked forms train on rows only
OPS = (*RECURRENCES, "moe", *FAMILY)


@dataclass(frozen=True)
class Workload:
    section: str  # the op
    name: str
    sizes: tuple[tuple[str, int], ...]
    lengths: tuple[int, ...]  # equal, unless they are packed into one row
    packed: bool = False

    @property
    def spec(self) -> Spec:
        return popcorn.KERNELS[self.section]._spec

    @property
    def kind(self) -> tuple[object, ...]:
        """Workloads of one kind share their compiled kernels."""
        return self.section, self.sizes, self.packed

    @property
    def case(self) -> Case:
        spec, sizes, tokens = self.spec, dict(self.sizes), sum(self.lengths)
        options = {**spec.options[0], "cu_seqlens": self.packed and torch.int32}
        if self.section in RECURRENCES:
            options["beta"] = torch.float32  # or cuDNN would be charged for a cast
        sizes = {name: sizes[twin] for name, twin in spec.twins.items() if twin in sizes} | sizes
        batch = 1 if self.packed else len(self.lengths)
        sizes |= {"batch": batch, "seq": tokens // batch, "tokens": tokens, "boundaries": len(self.lengths) + 1}
        case = modes(spec, template(spec, options, torch.bfloat16))[0]
        return resize(spec, case, {name: sizes[name] for name, _ in case.dims})


def workloads(op: str, seed: int, scale: float = 1.0) -> Iterator[Workload]:
    """An op's workloads are the same whichever other ops are run."""
    lengths = Lengths(f"{op} {seed}", scale)

    def rows(name: str, sizes: Sizes, count: int, tokens: int) -> Workload:
        seq = 16 * math.ceil(lengths.sized(lengths.about(tokens)) / 16)  # whole mini-batches of `ttt`
        return Workload(op, name, tuple(sizes.items()), (seq,) * count)

    def packed(name: str, sizes: Sizes, tokens: int, mean: int, spread: float) -> Workload:
        return Workload(op, name, tuple(sizes.items()), lengths.documents(lengths.about(tokens), mean, spread), True)

    if op in RECURRENCES:
        model, other, shard = RECURRENCES[op]
        yield rows("short rows", model, 16, 1024)
        yield rows("long rows", model, 4, 4096)
        yield rows("one row", model, 1, 8192)
        yield rows("one long row", model, 1, 32768)
        yield packed("packed, short documents", model, 16384, 400, 1.0)
        yield packed("packed, very uneven", model, 32768, 1500, 1.8)
        yield rows("long rows, second model", other, 4, 4096)
        yield rows("one long row, few heads", shard, 1, 32768)
        yield rows("one longer row, few heads", shard, 1, 131072)
        yield packed("packed, very uneven, few heads", shard, 65536, 4000, 1.8)
    elif op == "moe":
        for (name, sizes), (size, tokens) in itertools.product(EXPERTS.items(), (("small", 4096), ("large", 16384))):
            yield rows(f"{name}, {size} batch", sizes, 1, tokens)
    else:
        yield rows("short rows", FAMILY[op], 8, 2048)
        yield rows("long rows", FAMILY[op], 2, 4096)
        yield rows("one row", FAMILY[op], 1, 8192)
        if op not in _UNPACKED:
            yield packed("packed", FAMILY[op], 8192, 1000, 1.0)


def _decays(heads: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """For each head, a rate and a bias for its steps, as Mamba-2 and the gated delta rules initialise them."""
    rng = random.Random(heads)
    rates = [rng.uniform(1, 16) for _ in range(heads)]
    biases = [math.log(math.expm1(10 ** rng.uniform(-3, -1))) for _ in range(heads)]
    return like.new_tensor(rates), like.new_tensor(biases)


def arguments_of(work: Workload, device: torch.device) -> Arguments:
    """The op's own draw, with a model's gates and routing, since some peers' speed depends on them."""
    op, arguments, rng = work.section, draw(work.spec, work.case, device), generator(device, work)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=rng, device=device)

    def replace(**values: Tensor) -> None:
        arguments.update({name: x.to(arguments[name]) for name, x in values.items()})

    if work.packed:
        replace(cu_seqlens=torch.tensor([0, *itertools.accumulate(work.lengths)]))
    if op in ("gated_delta_rule", "kda"):
        z = normal(*arguments["g"].shape)
        rates, biases = (x if op != "kda" else x[:, None] for x in _decays(z.shape[2], z))
        replace(g=(-rates * F.softplus(z + biases)).clamp_min(0.99 * LOWEST_GATE))
    elif op == "mamba2_scan":
        z = normal(*arguments["dt"].shape)
        rates, biases = _decays(z.shape[2], z)
        replace(dt=z, A=-rates, dt_bias=biases)
    elif op == "rwkv7":
        replace(w=0.99 * LOWEST_RWKV7_GATE * normal(*arguments["w"].shape).sigmoid())
    elif op == "moe":  # the busiest expert gets two or three times its share
        sizes = dict(work.sizes)
        logits, chosen = (normal(sum(work.lengths), sizes["experts"]) + normal(sizes["experts"]) / 4).topk(
            sizes["top_k"]
        )
        replace(expert_indices=chosen, routing_weights=logits.softmax(-1))
    return arguments
