"""`kda` and `gla` for Hopper, as plain C++ or on a GPU."""

import pytest
import torch

import popcorn
from first_party import cuda_on_cpu
from first_party.assembler import disassemble
from first_party.test_cuda_kernels import CPU, examine, faults, needs_compiler, needs_nvrtc, step  # noqa: F401
from first_party.test_flash_kernels import on_hopper
from first_party.test_recurrence_kernels import EXTREMES, PACKED, STATE
from popcorn.bench._cases.inputs import draw
from popcorn.bench._cases.text import parse_case
from popcorn.bench._grading.problem import Problem
from popcorn.impls.cuda import channel_recurrences

KDA = "key_dim=128,value_dim=128,q+k+v+beta=bf16,g=fp32,grad"
SPEC = popcorn.KERNELS["kda"]._spec


@pytest.fixture
def four_blocks(monkeypatch):
    cuda_on_cpu.pretend(monkeypatch, "sm_90")
    monkeypatch.setattr(channel_recurrences, "multiprocessors", lambda device: 4)


@needs_compiler
@pytest.mark.parametrize(
    ("op", "case"),
    [
        ("kda", f"batch=2,seq=20,heads=1,v_heads=2,{KDA}"),
        ("gla", f"seq=150,heads=1,key_dim=128,value_dim=128,q+k+v+g=fp16,{PACKED},grad"),
    ],
)
def test_kernels_pass_on_a_cpu(op, case, examine, capfd):  # noqa: F811
    assert faults(examine(op, "sm_90"), case) == []
    assert capfd.readouterr().err == ""


@needs_compiler
@pytest.mark.parametrize("extreme", EXTREMES)
def test_extreme_gates_and_keys_pass_on_a_cpu(extreme, four_blocks):
    arguments = draw(SPEC, parse_case(SPEC, f"batch=1,seq=70,heads=1,v_heads=1,{KDA},{STATE}"), CPU)
    extreme(arguments)
    assert Problem(SPEC, arguments, True).attempt(channel_recurrences.kda) < 1


@needs_compiler
def test_a_gate_that_forgets_everything_has_no_gradient_at_all(four_blocks):
    """Terms that only cancel would leave noise, which the huge gate then multiplies in its parameters' gradients."""
    arguments = draw(SPEC, parse_case(SPEC, f"batch=1,seq=70,heads=1,v_heads=1,{KDA},{STATE}"), CPU)
    g, resets = arguments["g"], torch.rand(1, 70, 1, 128, generator=torch.Generator().manual_seed(0)) < 0.05
    g.masked_fill_(resets, -1000).requires_grad_()
    sum(x.sum() for x in channel_recurrences.kda(**arguments)).backward()
    assert torch.equal(g.grad == 0, resets)


@needs_compiler
@pytest.mark.parametrize("reset", [None, 200])
def test_a_slowly_fading_state_crosses_several_blocks(reset, four_blocks):
    """The second document lies in all four blocks. After a reset, a summary leaves out what came before."""
    arguments = draw(SPEC, parse_case(SPEC, f"seq=340,heads=1,v_heads=1,{KDA},{PACKED}"), CPU)
    arguments["cu_seqlens"][:] = torch.tensor([0, 0, 330, 330, 340])
    arguments["g"] *= 0.005
    arguments["beta"] *= 0.2
    if reset:
        arguments["g"][:, reset] = -torch.inf
    assert Problem(SPEC, arguments, True).attempt(channel_recurrences.kda) < 1


@needs_nvrtc
def test_kernels_keep_their_products_asynchronous(examine):  # noqa: F811
    listings = {}

    class Compiling(cuda_on_cpu.Launch):
        def __call__(self, *arguments):
            listings[self.kernel.name] = disassemble(self.kernel.build(self.variant, self.arch).cubin)

    step(examine("kda", "sm_90", Compiling), f"batch=1,seq=64,heads=1,v_heads=1,{KDA}")
    for name in "channel_forward", "channel_backward":
        assert 0 < 3 * listings[name].count("WARPGROUP.DEPBAR") <= listings[name].count("HGMMA")


@on_hopper
@pytest.mark.parametrize("fading", [1, 1e-2, 1e-5])
@pytest.mark.parametrize("rows", [f"batch=1,heads=1,v_heads=2,{STATE}", f"heads=5,v_heads=5,{PACKED}"])
def test_long_sequences_that_are_shared_among_blocks_match_the_chunked_form(rows, fading):
    arguments = draw(SPEC, parse_case(SPEC, f"seq=9000,{rows},{KDA}"), torch.device("cuda"))
    arguments["g"] *= fading
    found = []
    for backend, widen in ("popcorn_cuda", torch.Tensor.clone), ("chunked", torch.Tensor.float):
        leaves = {
            name: widen(x.detach()).requires_grad_()
            for name, x in arguments.items()
            if isinstance(x, torch.Tensor) and x.is_floating_point()
        }
        results = popcorn.kernels.kda(**arguments | leaves, backend=backend)
        found.append(
            [*results, *torch.autograd.grad(sum(x.float().square().sum() for x in results), [*leaves.values()])]
        )
    for ours, expected in zip(*found, strict=True):
        assert (ours - expected).norm() < 2**-6 * expected.norm()
