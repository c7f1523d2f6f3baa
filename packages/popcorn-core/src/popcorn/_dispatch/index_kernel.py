"""The kernel that checks all of a call's offsets and indices in one launch.

It is written in PTX, which the CUDA driver compiles itself, so it needs neither Triton nor NVRTC.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from popcorn._runtime import driver

_THREADS, _MOST_BLOCKS = 256, 128
_SCALARS = "count", "width", "outer", "inner", "highest", "ignored", "step"  # for each tensor; strides are in bytes

_MODULE = """\
.version 6.0
.target sm_50
.address_size 64

.extern .func __assertfail(.param .b64 text, .param .b64 file, .param .b32 line, .param .b64 func, .param .b64 size);
{strings}

.visible .entry check_indices({parameters})
{{
    .reg .b32 %block, %blocks, %thread;
    .reg .s64 %first, %hop, %i, %row, %column, %address, %entry, %before, %rest, %text, %where;
    .reg .s64 %base, %count, %width, %outer, %inner, %highest, %ignored, %step;
    .reg .pred %p, %bad;

    mov.u32 %block, %ctaid.x;
    mov.u32 %blocks, %nctaid.x;
    mov.u32 %thread, %tid.x;
    cvt.u64.u32 %first, %thread;
    mad.wide.u32 %first, %block, {threads}, %first;
    mul.wide.u32 %hop, %blocks, {threads};
{loops}
    ret;
FAIL:
    cvta.global.u64 %where, source;
    {{
        .param .b64 text;
        .param .b64 file;
        .param .b32 line;
        .param .b64 func;
        .param .b64 size;
        st.param.b64 [text], %text;
        st.param.b64 [file], %where;
        st.param.b32 [line], 0;
        st.param.b64 [func], %where;
        st.param.b64 [size], 1;
        call __assertfail, (text, file, line, func, size);
    }}
    ret;
}}
"""
# The same conditions as `valid_entries`, for tensor n.
_LOOP = """
{loads}
    cvta.global.u64 %text, message{n};
    mov.s64 %i, %first;
NEXT{n}:
    setp.ge.s64 %p, %i, %count;
    @%p bra DONE{n};
    div.s64 %row, %i, %width;
    rem.s64 %column, %i, %width;
    mad.lo.s64 %address, %row, %outer, %base;
    mad.lo.s64 %address, %column, %inner, %address;
    ld.s{bits} %entry, [%address];
    add.s64 %i, %i, %hop;
    setp.lt.s64 %bad, %entry, 0;
    setp.gt.or.s64 %bad, %entry, %highest, %bad;
    setp.ne.and.s64 %bad, %entry, %ignored, %bad;
    @%bad bra FAIL;
    setp.eq.s64 %p, %step, 0;
    @%p bra NEXT{n};
    // Offsets: multiples of the step, which start at 0, never decrease and end at the highest.
    rem.s64 %rest, %entry, %step;
    setp.ne.s64 %bad, %rest, 0;
    @%bad bra FAIL;
    setp.eq.s64 %p, %column, 0;
    setp.ne.and.s64 %bad, %entry, 0, %p;
    @%bad bra FAIL;
    sub.s64 %address, %address, %inner;
    mov.s64 %before, 0;
    @!%p ld.s{bits} %before, [%address];
    setp.lt.s64 %bad, %entry, %before;
    @%bad bra FAIL;
    add.s64 %column, %column, 1;
    setp.eq.s64 %p, %column, %width;
    setp.ne.and.s64 %bad, %entry, %highest, %p;
    @%bad bra FAIL;
    bra NEXT{n};
DONE{n}:"""

Checked = tuple[int, Tensor, tuple[int, int, int], str]  # a place among the arguments, an example, limits, a message


def runs_on(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip


def _string(name: str, text: str) -> str:
    data = text.encode() + b"\0"
    return f".global .align 1 .b8 {name}[{len(data)}] = {{{', '.join(map(str, data))}}};"


def source(tensors: Sequence[tuple[int, str]]) -> str:
    """For tensors with these element sizes and messages. The kernel takes their addresses, then each one's scalars."""
    names = [f"base{n}" for n in range(len(tensors))]
    names += [f"{name}{n}" for n in range(len(tensors)) for name in _SCALARS]
    strings, loops = [_string("source", "popcorn")], []
    for n, (size, message) in enumerate(tensors):
        loads = "\n".join(f"    ld.param.s64 %{name}, [{name}{n}];" for name in ("base", *_SCALARS))
        strings.append(_string(f"message{n}", message))
        loops.append(_LOOP.format(n=n, bits=8 * size, loads=loads))
    parameters = ", ".join(f".param .s64 {name}" for name in names)
    return _MODULE.format(strings="\n".join(strings), parameters=parameters, loops="".join(loops), threads=_THREADS)


@functools.cache
def _launch(device: int, tensors: tuple[tuple[int, str], ...]) -> driver.Launch:
    signature = "P" * len(tensors) + "q" * len(_SCALARS) * len(tensors)
    return driver.Launch(driver.load(source(tensors).encode(), "check_indices", device, signature), _THREADS)


def launcher(checked: Sequence[Checked]) -> Callable[[Sequence[Any]], None]:
    """A function of a call's arguments, for tensors that are laid out like the examples, none of them empty."""
    places, examples, limits, messages = zip(*checked, strict=True)
    # The kernel walks two axes, so a view with more is copied.
    copies = any(x.ndim > 2 and not x.is_contiguous() for x in examples)
    scalars: list[int] = []
    for x, own in zip(examples, limits, strict=True):
        width = x.shape[-1] if x.ndim else 1
        outer, inner = (width, 1) if copies or x.is_contiguous() else (x.stride(0), x.stride(-1))
        scalars += x.numel(), width, outer * x.itemsize, inner * x.itemsize, *own
    launch = _launch(examples[0].get_device(), tuple((x.itemsize, m) for x, m in zip(examples, messages, strict=True)))
    blocks = min(_MOST_BLOCKS, -(-max(x.numel() for x in examples) // _THREADS))
    if copies:
        return lambda values: launch(blocks, [values[place].contiguous() for place in places], scalars)
    return lambda values: launch(blocks, [values[place] for place in places], scalars)
