"""The `quack` adapters, compiled for an H100 and taken up to each launch."""

import pytest

from backends import interpreter, rehearsal
from backends.limits import refusal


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


@pytest.mark.parametrize(("tokens", "hidden"), [(200, 256), (4346, 256), (4200, 4096)])
def test_the_fused_loss_declines_the_square_chunks_on_which_quack_raises(tokens, hidden):
    call = {"op": "linear_cross_entropy", "name": "quack:fused", "vocab": 1024, "tokens": tokens}
    assert "as long as `hidden`" in refusal(**call, hidden=hidden)
    assert refusal(**call, hidden=hidden, grad=False) is None
    assert refusal(**call, hidden=hidden + 128) is None


if __name__ == "__main__":
    rehearsal.main(STAGE)
