"""The tile sizes of the products, and which of them a call gets."""

import functools
from typing import NamedTuple

from torch import Tensor

from popcorn._runtime.tuning import architecture
from popcorn.impls._layout import multiprocessors
from popcorn.impls.triton.products.operands import MOST_ROWS, Weights
from popcorn.impls.triton.products.schedule import Groups

# The kinds of call. The first two have one group. DESCRIPTORS are LARGE calls that use TMA and Hopper's shared memory.
FEW_ROWS, SOME_ROWS, SMALL_GROUPS, LARGE, DESCRIPTORS = range(5)

SKINNY = 64
LEAST_WORK_FOR_DESCRIPTORS = 2**32


class Tiling(NamedTuple):
    warps: int
    stages: int
    rows: int
    cols: int
    depth: int
    parts: int = 1  # of the epilogue
    tma: bool = False  # each multiprocessor then has one program, which loops over its tiles

    def programs(self, tiles: int, device: int) -> int:
        return min(tiles, multiprocessors(device)) if self.tma else tiles


@functools.cache
def _has_descriptors(device: int) -> bool:
    return architecture(device) in ("sm_90", "sm_100", "sm_103", "cpu")


def kind(x: Tensor, groups: Groups, inputs: int, outputs: int) -> int:
    if groups.rows <= SKINNY * groups.number:
        return SMALL_GROUPS if groups.number > 1 else SOME_ROWS if groups.rows > 16 else FEW_ROWS
    fits = x.element_size() == 2 and not (inputs % 8 or outputs % 8) and groups.rows <= MOST_ROWS
    worthwhile = groups.rows * inputs * outputs >= LEAST_WORK_FOR_DESCRIPTORS
    return DESCRIPTORS if fits and worthwhile and _has_descriptors(x.get_device()) else LARGE


def classify(x: Tensor, weights: Weights, groups: Groups) -> tuple[Weights, int, int]:
    """The weights to read, the kind of call and the larger item size. Weights that meet many rows are cast first."""
    found = kind(x, groups, weights.inputs, weights.outputs)
    if found >= LARGE and weights.first.dtype != x.dtype:
        weights = weights.to(x.dtype)
    return weights, found, max(x.element_size(), weights.first.element_size())


# By kind, for 16-bit items. On an H100, no other tile for descriptors that was tried did better on average.
_DESCRIBED = Tiling(8, 4, 128, 256, 64, 2, True)
_PRODUCT = Tiling(2, 6, 16, 16, 256), Tiling(4, 4, 64, 32, 128), Tiling(4, 4, 64, 64, 64), Tiling(4, 3, 128, 128, 64)
_GATE = Tiling(2, 3, 16, 16, 128), Tiling(4, 4, 64, 64, 64), Tiling(4, 4, 64, 64, 64), Tiling(4, 3, 128, 64, 64)
_OUTER = Tiling(4, 1, 64, 128, 16), Tiling(4, 2, 128, 128, 32), Tiling(4, 3, 64, 128, 32), Tiling(4, 3, 128, 128, 64)


def product(kind: int, itemsize: int) -> Tiling:
    if itemsize > 2:
        return Tiling(4, 3, 16, 32, 64) if kind == FEW_ROWS else Tiling(4, 3, 64, 64, 32)
    return (*_PRODUCT, _DESCRIBED)[kind]


def gate(kind: int, itemsize: int) -> Tiling:
    if itemsize > 2:
        return Tiling(4, 3, 16, 32, 64) if kind == FEW_ROWS else Tiling(4, 3, 64, 32, 32)
    return (*_GATE, _DESCRIBED)[kind]


def weight_gradient(kind: int, itemsize: int) -> Tiling:
    return Tiling(4, 3, 64, 64, 32) if itemsize > 2 else (*_OUTER, _DESCRIBED)[kind]
