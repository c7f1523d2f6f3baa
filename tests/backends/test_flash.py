"""The `flash` adapters, compiled for an H100 and taken up to each launch."""

import os

from backends import interpreter, rehearsal


def patch():
    os.environ |= {"FLASH_ATTENTION_ARCH": "sm_90", "FLASH_ATTENTION_NUM_SMS": "132"}
    rehearsal.compile_cute_for_hopper()


STAGE = rehearsal.Stage("flash", "flash_attn", patch)


def test_kernels_compile_for_hopper_and_accept_their_arguments():
    interpreter.check(STAGE, __file__)


if __name__ == "__main__":
    rehearsal.main(STAGE)
