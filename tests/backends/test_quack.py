"""The `quack` adapters, compiled for an H100 and taken up to each launch."""

import pytest

from backends import interpreter, rehearsal
from backends.limits import spec_of
from popcorn._registry import IMPLEMENTATIONS
from popcorn.bench._cases import parse_case


def patch():
    rehearsal.compile_cute_for_hopper()
    import triton
    from cutlass import utils

    utils.HardwareInfo.__init__ = lambda self, device_id=0: None
    utils.HardwareInfo.get_max_active_clusters = lambda self, cluster_size: 132 // cluster_size
    triton.JITFunction.run = lambda self, *args, grid, warmup, **kwargs: None  # two small ones in the fused loss


STAGE = rehearsal.Stage("quack", "quack", patch, {"rotary_embedding": {"pairs": 16}})


def test_kernels_compile_for_hopper_and_accept_their_arguments():
    interpreter.check(STAGE, __file__)


@pytest.mark.parametrize(
    ("sizes", "taken"),
    [
        ("tokens=200,hidden=256,grad", False),
        ("tokens=4346,hidden=256,grad", False),
        ("tokens=4200,hidden=4096,grad", False),
        ("tokens=200,hidden=256", True),
        ("tokens=4396,hidden=256,grad", True),
        ("tokens=8192,hidden=256,grad", True),
    ],
)
def test_the_fused_loss_declines_the_square_chunks_on_which_quack_raises(sizes, taken):
    spec, impl = spec_of("linear_cross_entropy"), IMPLEMENTATIONS["linear_cross_entropy"]["quack:fused"]
    assert rehearsal.accepted(spec, impl, parse_case(spec, f"vocab=1024,x+weight=bf16,labels=int64,{sizes}")) == taken


if __name__ == "__main__":
    rehearsal.main(STAGE)
