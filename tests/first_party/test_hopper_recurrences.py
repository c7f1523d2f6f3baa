"""Hopper's recurrences, as plain C++ or on a GPU."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

import popcorn
from first_party import cuda_on_cpu
from first_party.assembler import disassemble
from first_party.test_cuda_kernels import examine, faults, needs_compiler, needs_nvrtc  # noqa: F401
from first_party.test_flash_kernels import assert_near, on_hopper
from popcorn.impls.cuda import recurrence

STATE = "initial_state=fp32, output_final_state=True"


class InTurn(cuda_on_cpu.Launch):
    """These blocks never wait for each other, so they can run one at a time."""

    def __init__(self, *fields):
        super().__init__(*fields[:-1])


@pytest.fixture
def override(monkeypatch):
    """Replaces a function that sizes the launches by a constant."""
    recurrence._describe.cache_clear()
    yield lambda name, value: monkeypatch.setattr(recurrence, name, lambda *_: value)
    recurrence._describe.cache_clear()


def offsets_of(lengths, device="cpu"):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def slow_to_forget(tokens, sequences, heads, v_heads, width, device):
    """q, k, v, g, β and a state, such that the first tokens still count at the end."""
    rng = torch.Generator(device).manual_seed(0)
    q, k = torch.randn(2, 1, tokens, heads, width, generator=rng, device=device)
    v = torch.randn(1, tokens, v_heads, width, generator=rng, device=device)
    g, beta = torch.rand(2, 1, tokens, v_heads, generator=rng, device=device)
    state = torch.randn(sequences, v_heads, width, width, generator=rng, device=device)
    return [q.half(), F.normalize(k, dim=-1).half(), v.half(), -2 * g / tokens, 2 * width * beta / tokens, state]


def differentiated(run, tensors, offsets, **options):
    leaves = [x.detach().requires_grad_() for x in tensors]
    y, last = run(*leaves[:5], None, leaves[5], True, offsets, **options)
    return y.detach(), last.detach(), *torch.autograd.grad((y, last), leaves, (tensors[2].to(y.dtype), tensors[5]))


def expected(tensors, offsets):
    return differentiated(
        popcorn.KERNELS["gated_delta_rule"], [x.double() for x in tensors], offsets, backend="chunked"
    )


@needs_compiler
def test_mamba_passes_on_a_cpu(examine, override, capfd):  # noqa: F811
    override("_parts", 2)
    case = "batch=1, seq=100, heads=4, groups=1, state_dim=40, head_dim=72, x+B+C+dt+D=bf16, A+dt_bias=fp32"
    assert faults(examine("mamba2_scan", "sm_90", InTurn), f"{case}, dt_softplus=True, {STATE}, grad") == []
    assert capfd.readouterr().err == ""


@needs_compiler
@pytest.mark.parametrize(("resets", "backward_limit"), [([], 0), ([75, 150], 0), ([], 9)])
def test_pieces_join_exactly_whatever_is_forgotten(resets, backward_limit, monkeypatch, override, capfd):
    cuda_on_cpu.pretend(monkeypatch, "sm_90", InTurn)
    override("_cuts", recurrence._Cuts(2, 0, backward_limit))
    override("_run", 4)
    tensors, offsets = slow_to_forget(295, 3, 1, 1, 72, "cpu"), offsets_of([5, 0, 290])
    tensors[3][:, resets] = -100  # a summary skips the first piece's first chunk, and in reverse the second's last
    assert_near(differentiated(recurrence.gated_delta_rule, tensors, offsets), expected(tensors, offsets))
    assert capfd.readouterr().err == ""


@needs_compiler
@pytest.mark.parametrize("seed", range(6))
def test_a_plan_covers_each_token_once(seed, monkeypatch, override):
    class OnlyThePlan(InTurn):
        def __call__(self, *arguments):
            if self.kernel.name == "recurrence_prepare":
                super().__call__(*arguments)

    cuda_on_cpu.pretend(monkeypatch, "sm_90", OnlyThePlan)
    override("multiprocessors", 132)
    draw = random.Random(seed)
    lengths = [*draw.choices([0, 1, 63, 64, 65, 700], k=draw.randrange(12)), draw.choice([100, 1900, 6000])]
    draw.shuffle(lengths)
    offsets, x = offsets_of(lengths), torch.zeros(1, sum(lengths), 1, 40, dtype=torch.bfloat16)
    options = recurrence._Options(False, None, False)
    saved = recurrence._fwd((), x, x, x, *[None] * 6, offsets, options)[1]
    call = recurrence._call_of(x, x, saved[4:10], options)
    spans, tables = saved[10].split([4 * call.problem.slots, 16 * call.problem.capacity])
    spans = spans.view(-1, 4)[:, 1:3].tolist()
    assert [token for first, count in spans for token in range(first, first + count)] == [*range(sum(lengths))]
    for table in tables.view(2, -1, 8).tolist():
        ends = offsets[:-1].tolist()
        for place, (sequence, _, first, count, slot, index, pieces, _) in enumerate(table):
            if sequence >= 0:
                assert first == ends[sequence]
                assert not count or spans[slot] == [first, min(count, 64)]
                assert pieces == 1 or (place < call.pieces and table[place - index][0] == sequence)
                ends[sequence] += count
        assert ends == offsets[1:].tolist()
        assert {segment[0] for segment in table} - {-1} == {*range(len(lengths))}  # an empty one has a final state too


@needs_nvrtc
def test_the_chain_of_products_stays_asynchronous():
    """ptxas adds waits where it cannot prove that registers are left alone, and says nothing."""
    listing = disassemble(recurrence._outputs_kernel.build((torch.bfloat16, 128, True, 1), "sm_90").cubin)
    assert 0 < listing.count("WARPGROUP.DEPBAR") <= 7


@on_hopper
@pytest.mark.parametrize(("heads", "v_heads"), [(1, 2), (8, 16), (16, 48)])
def test_long_documents_are_right_and_repeat_to_the_bit(heads, v_heads):
    lengths = [70, 5200 if v_heads <= 16 else 900, 0, 730]
    tensors, offsets = slow_to_forget(sum(lengths), 4, heads, v_heads, 128, "cuda"), offsets_of(lengths, "cuda")
    first, *others = (differentiated(recurrence.gated_delta_rule, tensors, offsets) for _ in range(5))
    assert_near(first, expected(tensors, offsets))
    assert all(torch.equal(x, y) for other in others for x, y in zip(first, other, strict=True))


@on_hopper
def test_a_graph_replays_with_offsets_that_need_other_cuts():
    tensors, offsets = slow_to_forget(6000, 6, 1, 2, 128, "cuda"), offsets_of([1000] * 6, "cuda")
    differentiated(recurrence.gated_delta_rule, tensors, offsets)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = differentiated(recurrence.gated_delta_rule, tensors, offsets)
    offsets.copy_(offsets_of([0, 3, 5900, 0, 90, 7]))
    graph.replay()
    assert_near(found, expected(tensors, offsets))
