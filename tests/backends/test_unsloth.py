"""The `unsloth` adapters, on Unsloth's real kernels in Triton's interpreter."""

from backends import interpreter


def patch():
    """The interpreter replaces `tl.cast` at each launch, which a name bound earlier doesn't see."""
    import triton.language as tl

    from popcorn_unsloth import _library

    _library._file("utils").module.triton_cast = lambda x, dtype: tl.cast(x, dtype)


SUITE = interpreter.Suite("unsloth", "unsloth", patch)


def test_kernels_match_the_reference_in_the_interpreter():
    interpreter.check(SUITE, __file__)


if __name__ == "__main__":
    interpreter.main(SUITE)
