"""Hopper's grouped products and experts, as plain C++ or on a GPU."""

import pytest
import torch

import popcorn
from first_party import cuda_on_cpu
from first_party.assembler import disassemble
from first_party.test_cuda_kernels import examine, faults, needs_compiler, needs_nvrtc  # noqa: F401
from first_party.test_flash_kernels import assert_near, on_hopper
from popcorn.impls.cuda import grouped, grouped_matmul, routing

HALF = "x+gate_up_weight+down_weight=fp16, grad"
BIASES = "gate_up_bias=fp16, down_bias+routing_weights=fp32"
# Between them: several tiles each way with ragged ends, more experts than a warp holds, and experts without a row.
CASES = {
    "moe": f"tokens=290,top_k=2,experts=2,hidden=72,intermediate=136,routing_weights=fp16,expert_indices=int64,{HALF}",
    "clamped_moe": f"tokens=9,top_k=2,experts=35,hidden=16,intermediate=40,expert_indices=int32,{BIASES},{HALF}",
    "grouped_matmul": "tokens=300, groups=3, inner=136, cols=24, x=fp16, weight=fp32, offsets=int64, grad",
}


@needs_compiler
@pytest.mark.parametrize("op", CASES)
def test_kernels_pass_on_a_cpu(op, examine, capfd):  # noqa: F811
    assert faults(examine(op, "sm_90"), CASES[op]) == []
    assert capfd.readouterr().err == ""


@needs_compiler
@pytest.mark.parametrize(("tokens", "top_k", "experts"), [(1, 1, 1), (700, 3, 5), (450, 10, 1024)])
def test_slots_are_sorted_stably_and_those_without_an_expert_get_no_row(tokens, top_k, experts, monkeypatch):
    cuda_on_cpu.pretend(monkeypatch, "sm_90")
    rng = torch.Generator().manual_seed(tokens)
    indices = torch.randint(experts + 1, (tokens, top_k), generator=rng)
    shares = torch.rand(tokens, top_k, generator=rng).half()
    found, (chosen, order) = routing.sort_slots(indices, shares, experts, True), indices.flatten().sort(stable=True)
    order = order[chosen < experts]
    assert found.offsets.tolist() == [*torch.searchsorted(chosen, torch.arange(experts + 1)).tolist(), 0]
    assert found.places.flatten()[order].tolist() == list(range(len(order)))
    assert torch.equal(found.places < 0, indices == experts)
    assert found.sources[: len(order)].tolist() == (order // top_k).tolist()
    assert torch.equal(found.shares[: len(order)], shares.flatten()[order].float())


@needs_compiler
@pytest.mark.parametrize("index", [-1, 4, 2**32])
def test_the_sort_checks_indices_in_place_of_the_index_guard(index, monkeypatch):
    cuda_on_cpu.pretend(monkeypatch, "sm_90")
    with pytest.raises(AssertionError, match="moe: expert_indices must lie in"):
        routing.sort_slots(torch.tensor([[0, index]]), torch.ones(1, 2).half(), 3, False)


@needs_compiler
@pytest.mark.parametrize("offsets", [[1, 4, 9], [0, 4, 8], [0, 10, 9], [0, -1, 9], [0, 2**32 + 4, 9]])
def test_offsets_are_checked_in_place_of_the_index_guard(offsets, monkeypatch):
    cuda_on_cpu.pretend(monkeypatch, "sm_90")
    with pytest.raises(AssertionError, match="grouped_matmul: offsets must rise"):
        grouped_matmul.grouped_matmul(torch.ones(9, 8).half(), torch.ones(2, 8, 8).half(), torch.tensor(offsets))


@needs_nvrtc
def test_the_longest_epilogue_leaves_the_products_asynchronous():
    variant = torch.bfloat16, grouped.GATE_GRADIENT, True, False, True
    listing = disassemble(grouped._kernel.build(variant, "sm_90").cubin)
    assert 0 < 8 * listing.count("WARPGROUP.DEPBAR") <= listing.count("HGMMA")
    assert listing.count("STL") <= 16


def _gradients(x, indices, *weights, backend):
    leaves = [tensor.detach().requires_grad_() for tensor in (x, *weights)]
    y = popcorn.KERNELS["moe"](leaves[0], indices, *leaves[1:], backend=backend)
    return y.detach(), *torch.autograd.grad(y, leaves, x)


@on_hopper
def test_a_graph_replays_with_another_routing_and_repeats_to_the_bit():
    shapes = (3000, 520), (3000, 4), (40, 528, 520), (40, 520, 264)
    x, *weights = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) / 4 for shape in shapes)
    indices, graph = torch.rand(3000, 40, device="cuda").topk(4).indices, torch.cuda.CUDAGraph()
    for _ in range(3):
        _gradients(x, indices, *weights, backend="popcorn_cuda")
    with torch.cuda.graph(graph):
        found = _gradients(x, indices, *weights, backend="popcorn_cuda")
    indices.copy_((torch.rand(3000, 41, device="cuda") + torch.arange(41, device="cuda") / 9).topk(4).indices)
    graph.replay()
    assert_near(found, _gradients(x.float(), indices, *(w.float() for w in weights), backend="torch"))
    assert all(map(torch.equal, found, _gradients(x, indices, *weights, backend="popcorn_cuda")))
