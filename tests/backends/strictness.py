"""Makes Triton's interpreter object to what a GPU or its compiler would, and follow the compiler in loops."""

import builtins

import numpy as np
import torch


class _Launch:
    spans = None  # of the memory that the running kernel was given


def be_strict():
    """A kernel may touch only its arguments, must mask what it reads of fresh memory, and has a GPU's least tile."""
    from triton.runtime import interpreter

    def launch(self, *args, **kwargs):
        storages = [x.untyped_storage() for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
        _Launch.spans = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
        try:
            return execute(self, *args, **kwargs)
        except interpreter.InterpreterError as error:
            raise interpreter.InterpreterError(f"{self.fn.__name__}: {_first_cause(error)!r}") from error
        finally:
            _Launch.spans = None

    def load(self, pointers, mask, *args, **kwargs):
        _check_bounds("read", pointers, mask)
        return masked_load(self, pointers, mask, *args, **kwargs)

    def store(self, pointers, value, mask, *args, **kwargs):
        _check_bounds("wrote", pointers, mask)
        return masked_store(self, pointers, value, mask, *args, **kwargs)

    def with_counters(language, scope):
        patch(language, scope)
        scope.set_attr(language, "range", lambda *bounds, **hints: counting_range(*bounds))

    patch, interpreter._patch_lang_core = interpreter._patch_lang_core, with_counters
    builder = interpreter.InterpreterBuilder
    execute, interpreter.GridExecutor.__call__ = interpreter.GridExecutor.__call__, launch
    masked_load, builder.create_masked_load = builder.create_masked_load, load
    masked_store, builder.create_masked_store = builder.create_masked_store, store
    interpreter.interpreter_builder.codegen_fns["min_dot_size"] = lambda left, right: (1, 1, 16)
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # fills torch.empty with NaN


def add_bfloat16():
    """For kernels that use bfloat16 inside, whatever they are given. The interpreter takes its bits for integers."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def widened(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def cast(self, x, into):
        if into.scalar != tl.bfloat16:
            return convert(self, widened(x), into)
        rounded = torch.tensor(widened(x).data.astype(np.float32)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def dot(self, a, b, *others):
        return multiply(self, widened(a), widened(b), *others)

    def binary_op(self, a, b, function):
        result = operate(self, widened(a), widened(b), function)
        return cast(self, result, tl.bfloat16) if (a.dtype, result.dtype) == (tl.bfloat16, tl.float32) else result

    operate, InterpreterBuilder.binary_op = InterpreterBuilder.binary_op, binary_op
    convert, InterpreterBuilder.cast_impl = InterpreterBuilder.cast_impl, cast
    multiply, InterpreterBuilder.create_dot = InterpreterBuilder.create_dot, dot


def _first_cause(error):
    return _first_cause(error.__cause__) if error.__cause__ else error


def _check_bounds(verb, pointers, mask):
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if addresses.size:
        low, high = int(addresses.min()), int(addresses.max())
        if not any(start <= low and high < end for start, end in _Launch.spans):
            raise MemoryAccess(f"{verb} out of bounds")


class MemoryAccess(Exception):
    """A kernel went outside its arguments."""


def counting_range(*bounds):
    """For a module's `range`. Compiled, a loop's counter is a tensor; interpreted, it would be an int."""
    if _Launch.spans is None:
        return builtins.range(*bounds)
    import triton.language as tl

    dtype = tl.int64 if any(getattr(bound, "dtype", None) == tl.int64 for bound in bounds) else tl.int32
    return (tl.full((), index, dtype) for index in builtins.range(*bounds))
