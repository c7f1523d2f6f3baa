"""`attn` and `attn_varlen`: the Triton kernels in the interpreter, and Hopper's as plain C++ or on a GPU."""

import random
import re

import pytest
import torch

import popcorn
from first_party import cuda_on_cpu
from first_party.assembler import disassemble
from first_party.test_cuda_kernels import examine, faults, needs_compiler, needs_nvrtc, step  # noqa: F401
from first_party.without_gpu import run
from popcorn._loop import candidate
from popcorn._runtime.tensor_maps import mappable
from popcorn.impls.cuda import attention
from support.processes import run_python

HALF = "q+k+v=fp16, grad"
LENGTHS = "kv_starts+kv_ends+q_starts+q_ends=int32"
# Each has several tiles and a ragged last one, and the windows end within a tile.
BANDED = f"attn@batch=1, seq=150, kv_seq=400, q_heads=2, kv_heads=1, window=200, causal=True, sinks=fp32, {HALF}"
PADDED = f"attn@batch=3, seq=270, kv_seq=270, q_heads=1, kv_heads=1, return_lse=True, sinks=fp16, {LENGTHS}, {HALF}"
PACKED = (
    "attn_varlen@boundaries=5, total=500, kv_total=420, q_heads=2, kv_heads=1, causal=True, "
    f"cu_seqlens+cu_seqlens_k=int64, {HALF}"
)
MASKED = f"attn@batch=1, seq=140, kv_seq=200, q_heads=2, kv_heads=1, mask=bool, {HALF}"
on_hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU"
)


def sized(target, head_dim, value_dim=None):
    return f"{target}, head_dim={head_dim}, value_dim={value_dim or head_dim}"


def test_triton_kernels_pass_in_the_interpreter():
    half_words = sized("attn@batch=1, seq=20, kv_seq=50, q_heads=1, kv_heads=1, mask=bool, q+k+v=fp32, grad", 72)
    narrow = [sized(case, 16) for case in (PADDED, PACKED, MASKED)]
    run("interpret", sized(f"{BANDED}, softcap=2.0", 24, 8), half_words, *narrow)


HIDDEN_TILES = """
import os
os.environ["TRITON_INTERPRET"] = "1"
import torch
from backends.interpreter import complete_the_interpreter
complete_the_interpreter()
from popcorn.impls.triton.flash.ops import attn

q, k, v, dy = torch.randn(4, 1, 384, 1, 16, dtype=torch.float16)
mask = torch.block_diag(*torch.ones(3, 128, 128, dtype=torch.bool))  # the largest tile; leading axes may be left out
v[:, 128:256] = dy[:, 128:256] = torch.nan
leaves = [x.clone().requires_grad_() for x in (q, k, v)]
y = attn(*leaves, False, None, mask, *[None] * 7, False)
for x in (y, *torch.autograd.grad(y, leaves, dy)):
    print(x.view(3, -1).isnan().any(1).tolist())
"""


def test_tiles_that_a_dense_mask_hides_are_not_visited():
    """A visit would multiply the middle block's NaN by zero, and so spread it."""
    pytest.importorskip("triton")
    assert run_python("-c", HIDDEN_TILES).count("[False, True, False]") == 4


ON_A_SMALL_GPU = """
import triton
from triton.backends.compiler import GPUTarget
from first_party import without_gpu
from popcorn.impls.triton.flash import ops

compile, target = triton.compile, GPUTarget("cuda", 86, 32)
triton.compile = lambda source, _, options: compile(source, target, options)
without_gpu.SHARED_MEMORY, ops.shared_bytes = 99 * 1024, lambda device: 99 * 1024
without_gpu.main()
"""


def test_triton_kernels_fit_the_shared_memory_of_a_small_gpu():
    pytest.importorskip("triton")
    assert "key_kernel" in run_python("-c", ON_A_SMALL_GPU, "compile", sized(MASKED, 128))


@needs_compiler
@pytest.mark.parametrize(
    "target", [sized(BANDED, 128), sized(PADDED, 40), sized(PACKED, 192, 128), sized(f"{PACKED}, softcap=2.0", 72, 256)]
)
def test_hopper_kernels_pass_on_a_cpu(target, examine, capfd):  # noqa: F811
    op, case = target.split("@")
    assert faults(examine(op, "sm_90"), case) == []
    assert capfd.readouterr().err == ""


@needs_compiler
@pytest.mark.parametrize("offsets", [[1, 4, 9], [0, 4, 8], [0, 10, 9], [0, -1, 9], [0, 2**32 + 4, 9], [0, 5, 4, 9]])
def test_the_plan_checks_offsets_in_place_of_the_index_guard(offsets, monkeypatch):
    cuda_on_cpu.pretend(monkeypatch, "sm_90")
    q = torch.randn(9, 1, 8, dtype=torch.float16)
    with pytest.raises(AssertionError, match="attn_varlen: cu_seqlens"):
        attention.attn_varlen(q, q, q, torch.tensor(offsets), True, *[None] * 5, False)


@needs_compiler
@pytest.mark.parametrize("place", range(4))
@pytest.mark.parametrize("bound", [-1, 10])
def test_the_plan_checks_lengths_in_place_of_the_index_guard(place, bound, monkeypatch):
    cuda_on_cpu.pretend(monkeypatch, "sm_90")
    q, bounds = torch.randn(2, 9, 1, 8, dtype=torch.float16), [None] * 4
    bounds[place] = torch.tensor([3, bound], dtype=torch.int32)
    with pytest.raises(AssertionError, match="attn: starts and ends"):
        attention.attn(q, q, q, True, *[None] * 4, *bounds, False)


@needs_nvrtc
@pytest.mark.parametrize("widths", [(64,), (128,), (192, 128)])
def test_hopper_kernels_keep_their_products_asynchronous(widths, examine):  # noqa: F811
    """ptxas waits after every product if it cannot prove that the registers are left alone, and says nothing."""
    listings = []

    class Compiling(cuda_on_cpu.Launch):
        def __call__(self, *arguments):
            if self.early:
                listings.append(disassemble(self.kernel.build(self.variant, self.arch).cubin))

    step(examine("attn", "sm_90", Compiling), sized(BANDED, *widths).split("@")[1])
    assert len(listings) >= 2
    for listing in listings:
        assert 0 < 3 * listing.count("WARPGROUP.DEPBAR") <= listing.count("HGMMA")
        assert len(re.findall(r"\bSTL\b", listing)) <= 16


@pytest.mark.parametrize("seed", range(5))
def test_the_buffers_have_a_slot_for_every_tile_that_needs_one(seed):
    draw = random.Random(seed).choice
    for count in range(1, 60):
        q, k = ([draw([0, 1, 64, 65, 128, 129, 130, 700]) for _ in range(count)] for _ in "qk")
        call = attention._Call(count, *[1] * 13)
        needed = sum(-(-own // 64) for own, others in zip(q, k, strict=True) if others > 128)
        assert needed <= attention._slots(call, sum(q), 64, sum(k), True) <= (sum(q) + sum(k)) // 64


def test_the_loop_names_every_file_of_an_op():
    with pytest.raises(ValueError, match="name one with --candidate") as raised:
        candidate.find("attn", None)
    assert {"ops.py", "attention.py", "decoding.py"} <= set(re.findall(r"\w+\.py", str(raised.value)))


def test_only_layouts_that_no_map_describes_are_copied():
    fused = torch.randn(2, 5, 6, 16, dtype=torch.float16)
    for view in (fused, fused[:, :, 2:4], fused.transpose(1, 2), fused[..., 8:], fused[:1].expand(3, -1, -1, -1)):
        assert mappable(view) is view
    for view in (fused[..., 4:12], fused[..., ::2], fused[:, :1].expand(-1, 3, -1, -1)):
        copy = mappable(view)
        assert copy.is_contiguous()
        assert torch.equal(copy, view)
    far = torch.empty_strided((3, 4, 1, 8), (2**33, 8, 8, 1), dtype=torch.float16, device="meta")
    assert mappable(far).is_contiguous()


def gradients(op, tensors, *arguments, **options):
    leaves = [x.detach().requires_grad_() for x in tensors]
    y = op(*leaves, *arguments, **options)
    return y.detach(), *torch.autograd.grad(y, leaves, tensors[0].to(y.dtype))


def drawn(tokens, width, heads=8, kv_heads=2):
    return [torch.randn(tokens, h, width, device="cuda", dtype=torch.bfloat16) for h in (heads, kv_heads, kv_heads)]


def assert_near(found, expected):
    for x, y in zip(found, expected, strict=True):
        assert (x.float() - y.float()).norm() < 0.01 * y.float().norm()


@on_hopper
@pytest.mark.parametrize("backend", ["popcorn", "popcorn_cuda"])
def test_a_graph_replays_with_other_offsets(backend):
    tensors, offsets = drawn(3000, 128), torch.tensor([0, 1000, 2000, 3000], device="cuda", dtype=torch.int32)
    op, graph = popcorn.KERNELS["attn_varlen"], torch.cuda.CUDAGraph()
    for _ in range(3):
        gradients(op, tensors, offsets, True, backend=backend)
    with torch.cuda.graph(graph):
        found = gradients(op, tensors, offsets, True, backend=backend)
    offsets.copy_(torch.tensor([0, 0, 2871, 3000]))
    graph.replay()
    assert_near(found, gradients(op, [x.float() for x in tensors], offsets, True, backend="torch"))


@on_hopper
@pytest.mark.parametrize("width", [64, 128, 256])
def test_long_sequences_repeat_to_the_bit_when_asked(width):
    tensors, offsets = drawn(9000, width), torch.tensor([0, 300, 8000, 9000], device="cuda")
    torch.use_deterministic_algorithms(True)
    try:
        first, *others = (
            gradients(attention.attn_varlen, tensors, offsets, True, *[None] * 5, False) for _ in range(9)
        )
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(all(map(torch.equal, first, other)) for other in others)
