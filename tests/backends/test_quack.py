"""The `quack` adapters, compiled for an H100 and taken up to each launch."""

from backends import interpreter, rehearsal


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


if __name__ == "__main__":
    rehearsal.main(STAGE)
