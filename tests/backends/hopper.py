"""Lets Triton compile for an H100 on a machine without one."""

from types import SimpleNamespace

SHARED_MEMORY = 227 * 1024


def stand_in_for_the_driver():
    """Enough to compile a kernel, and not to launch one."""
    import triton
    from triton.backends.compiler import GPUTarget

    target = GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
