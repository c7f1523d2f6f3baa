"""Carries plain values and tensors between two processes. Tensors keep their strides and the memory around them.

Their bytes cross through a window of shared memory, which is several times quicker than a socket.
"""

import io
import mmap
import os
import pickle
import socket
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NoReturn

import torch
from torch import Tensor

from popcorn.spec._case import dtype_name

_WINDOW_BYTES = 2**25
_ALIGNMENT, _HEADER_BYTES = 256, 4


def new_window() -> BinaryIO:
    # Not in /dev/shm, which containers keep small.
    anonymous = hasattr(os, "memfd_create")
    file = open(os.memfd_create("popcorn"), "r+b") if anonymous else tempfile.TemporaryFile()  # noqa: SIM115
    file.truncate(_WINDOW_BYTES)
    return file


def bytes_of(x: Tensor) -> Tensor:
    """All of the tensor's storage. Writing to it changes no version counter."""
    return torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())


class _Packer(pickle.Pickler):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.buffers: list[Tensor] = []

    def persistent_id(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return None
        self.buffers.append(bytes_of(x))
        layout = x.storage_offset(), tuple(x.shape), x.stride()
        return len(self.buffers[-1]), dtype_name(x.dtype), layout, x.requires_grad, x.is_inference()


class _Unpacker(pickle.Unpickler):
    def __init__(self, file: BinaryIO, device: torch.device) -> None:
        super().__init__(file)
        self.buffers: list[Tensor] = []
        self._device = device

    def find_class(self, module: str, name: str) -> NoReturn:
        """A message can name no code, so the candidate cannot make the parent run any."""
        raise pickle.UnpicklingError(f"a message names {module}.{name}")

    def persistent_load(self, form: Any) -> Tensor:
        size, dtype, layout, requires_grad, is_inference = form
        self.buffers.append(torch.empty(size, dtype=torch.uint8, device=self._device))
        with torch.inference_mode(is_inference):
            x = torch.empty(0, dtype=getattr(torch, dtype), device=self._device)
            return x.set_(self.buffers[-1].untyped_storage(), *layout).requires_grad_(requires_grad)


class Channel:
    """The two ends take turns. This one waits for the other for `seconds_left` in total."""

    def __init__(
        self, link: socket.socket, window: int, device: torch.device, seconds_left: float | None = None
    ) -> None:
        self._link, self._device, self.seconds_left = link, device, seconds_left
        self._window = torch.frombuffer(mmap.mmap(window, _WINDOW_BYTES), dtype=torch.uint8)

    def send(self, message: Any) -> None:
        text = io.BytesIO()
        packer = _Packer(text)
        packer.dump(message)
        for turn, pieces in enumerate(self._windowfuls(packer.buffers)):
            if turn:
                self._read()
            for own, shared in pieces:
                shared.copy_(own)
            self._write(b"" if turn else text.getvalue())

    def receive(self) -> Any:
        """Raises EOFError if the other end is gone, and TimeoutError once the time is used up."""
        unpacker = _Unpacker(io.BytesIO(self._read()), self._device)
        message = unpacker.load()
        for turn, pieces in enumerate(self._windowfuls(unpacker.buffers)):
            if turn:
                self._write(b"")
                self._read()
            for own, shared in pieces:
                own.copy_(shared)
        return message

    def _windowfuls(self, buffers: Sequence[Tensor]) -> Iterator[list[tuple[Tensor, Tensor]]]:
        """Pieces of the buffers, each with its place in the window."""
        pieces: list[tuple[Tensor, Tensor]] = []
        used = 0
        for piece in (piece for buffer in buffers if len(buffer) for piece in buffer.split(_WINDOW_BYTES)):
            if used + len(piece) > _WINDOW_BYTES:
                yield pieces
                pieces, used = [], 0
            pieces.append((piece, self._window[used : used + len(piece)]))
            used += -(-len(piece) // _ALIGNMENT) * _ALIGNMENT
        yield pieces

    def _write(self, data: bytes) -> None:
        self._link.sendall(len(data).to_bytes(_HEADER_BYTES) + data)

    def _read(self) -> bytes:
        return self._exactly(int.from_bytes(self._exactly(_HEADER_BYTES)))

    def _exactly(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            if self.seconds_left is not None and self.seconds_left <= 0:
                raise TimeoutError
            self._link.settimeout(self.seconds_left)
            start = time.monotonic()
            if not (more := self._link.recv(min(count - len(data), 2**20))):
                raise EOFError
            data += more
            if self.seconds_left is not None:
                self.seconds_left -= time.monotonic() - start
        return data
